"""What a measure is: a function of a study that returns a result. `@measure` registers it.

Once registered, it runs as `study.measure(name)`, as `qworkbench measure NAME` and in the workbench. Its results are
kept in `study.results`, so they are saved with the study and shown in its report.
"""

import inspect
import reprlib
from ast import literal_eval
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, TypeVar
from zlib import crc32

from qworkbench.core.display import Shown, Table
from qworkbench.core.errors import Cancelled, SettingError, choices, warn
from qworkbench.core.progress import Progress, reporting
from qworkbench.core.registry import Registry
from qworkbench.measures.common.figures import Figures

if TYPE_CHECKING:
    from qworkbench.study import Study

Function = TypeVar("Function", bound=Callable[..., Any])
BAR: Any = None  # the default of `progress`: the measure is then given a callback that draws a bar


@dataclass(frozen=True)
class Measure:
    """`function(study, ...)` returns a `Shown` of a `@stored` class, or {model's name: {figure's name: number}}."""

    name: str
    title: str
    function: Callable[..., Any]
    order: int = 100  # its place in a report
    leads: bool = False  # a report opens with it, and has its words before its plot
    extent: Callable[[Any], float] | None = None  # if given, a result holds all that a smaller one does
    exact: bool = False  # its protocol fixes its result, so the log keeps that once
    merges: bool = True  # results by variant share a table if their protocol is the same
    reused: bool = False  # it asks `study.earlier` for its old results, so they are kept with the models' checksums
    needs_variant: bool = False
    follows: str = ""  # the measure whose latest result it starts from
    calibrated: bool = False  # it describes the calibration, and so is out of date once that changes
    live: bool = False  # a slider may call it many times a second
    waits: bool = True  # for the study's other work

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.function) or self.title).splitlines()[0]

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @property
    def takes_variants(self) -> bool:
        return any(each.kind is each.VAR_POSITIONAL for each in self.signature.parameters.values())

    @property
    def defaults(self) -> dict[str, Any]:
        """Every setting. One that has to be given has `...`."""
        _, *parameters = self.signature.parameters.values()
        return {
            each.name: ... if each.default is each.empty else each.default
            for each in parameters
            if each.kind is not each.VAR_POSITIONAL and each.name != "progress"
        }

    def protocol_of(self, result: Any, settings: Mapping[str, Any]) -> str:
        """What makes results comparable: a result's own `protocol` if it has one, and otherwise the settings."""
        if hasattr(result, "protocol"):
            return str(result.protocol)
        # A setting may be a whole text, so a long one is named by its hash.
        texts = {key: ascii(value) for key, value in settings.items()}
        return ", ".join(
            f"{k}={t}" if len(t) <= 40 else f"{k} (hash {crc32(t.encode()):08x})" for k, t in texts.items()
        )

    def plan(self, study: "Study", /, *arguments: Any, **settings: Any) -> "MeasurePlan":
        """What `run` would do, and what would stop it. The values of the settings are checked only in `run`."""
        conflicts = [
            SettingError(f"The measure {self.name} has no setting {key!r}.", choices(key, [*self.defaults, "progress"]))
            for key in settings
            if key not in self.defaults
        ]
        given: dict[str, Any] = {}
        models = list(study.variants)
        try:
            given = self.signature.bind(study, *arguments, **settings).arguments
            if self.takes_variants:
                models = list(study.chosen(given.get("variants", ())))
        except TypeError as error:
            conflicts.append(SettingError(f"The measure {self.name} cannot run: {error}.", self.summary))
        except SettingError as error:
            conflicts.append(error)
        if self.needs_variant and not models:
            conflicts.append(SettingError("There is no variant to measure.", "Make one with study.quantize()."))
        if self.follows and study.results.latest(self.follows) is None:
            needed = ", ".join(key for key, value in MEASURES[self.follows].defaults.items() if value is ...)
            cause = f"This goes on from study.{self.follows}({needed}), and there is no result of that."
            conflicts.append(SettingError(cause, "Call it first."))
        used = {key: given.get(key, default) for key, default in self.defaults.items()}
        return MeasurePlan(self, tuple(models) if self.takes_variants else (), used, tuple(conflicts))

    def run(self, study: "Study", /, *arguments: Any, progress: Any = None, **settings: Any) -> Any:
        """Measure, and keep the result. If it is stopped, keep the last partial result that it reported."""
        so_far = None
        with study.lock if self.waits else nullcontext(), reporting(progress) as report:
            plan = self.plan(study, *arguments, **settings)
            plan.check()

            def noting(event: Progress) -> None:
                nonlocal so_far
                so_far = event.partial or so_far
                report(event)

            if "progress" in self.signature.parameters:
                settings["progress"] = noting
            try:
                result = self.function(study, *arguments, **settings)
            except (Cancelled, KeyboardInterrupt):
                if so_far:
                    study.keep(self, so_far, plan.settings, stopped=True)
                raise
            if isinstance(result, dict):
                result = Figures.of(result, study.colours)
            study.keep(self, result, plan.settings)
            warn(getattr(result, "notices", ()))
            return result


@dataclass(frozen=True, repr=False)
class MeasurePlan(Shown):
    """What a measure would do: on which variants and with which settings. `conflicts` would each stop it."""

    measure: Measure
    variants: tuple[str, ...]
    settings: Mapping[str, Any]
    conflicts: tuple[SettingError, ...]

    def check(self) -> None:
        """Raise the first conflict, if there is one."""
        if self.conflicts:
            raise self.conflicts[0]

    def table(self) -> Table:
        rows = [(self.measure.name, self.measure.summary), *(("variant", name) for name in self.variants)]
        rows += [(key, "needed" if value is ... else reprlib.repr(value)) for key, value in self.settings.items()]
        return Table((), rows, [str(conflict) for conflict in self.conflicts])


MEASURES: Registry[Measure] = Registry("measure", "qworkbench.measures", lambda each: each.order)


def measure(title: str, *, name: str = "", **traits: Any) -> Callable[[Function], Function]:
    """Register a function as a measure, under its own name. `traits` are fields of `Measure`."""

    def register(function: Function) -> Any:
        registered = MEASURES.add(Measure(name or function.__name__, title, function, **traits))
        return wraps(function)(lambda *arguments, **settings: registered.run(*arguments, **settings))

    return register


def typed_setting(text: str) -> Any:
    """A setting from a command line or a form: a Python literal if it is one, and otherwise the text."""
    try:
        return literal_eval(text.strip())
    except (ValueError, SyntaxError):
        return text
