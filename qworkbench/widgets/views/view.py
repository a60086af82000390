"""What the views share: the selection's menus, calls on the study, and boards that show its latest results."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from dataclasses import field as data_field
from operator import attrgetter
from typing import Any

import ipywidgets as widgets

from qworkbench.core.display import Plotted
from qworkbench.core.progress import OnProgress
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.controls import field, offer, show, styled
from qworkbench.widgets.figure import FigureView
from qworkbench.widgets.panel import StudyPanel, call


@dataclass(frozen=True)
class Call:
    """A call of one of the study's methods. It can be compared with the last, shown as Python, and made."""

    method: str
    arguments: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = data_field(default_factory=dict)

    def __str__(self) -> str:
        return call(f"study.{self.method}", *self.arguments, **self.keywords)

    def on(self, study: Study, progress: OnProgress) -> Any:
        method = attrgetter(self.method)(study)
        reports = {"progress": progress} if "progress" in inspect.signature(method).parameters else {}
        return method(*self.arguments, **self.keywords, **reports)


class Board(widgets.Box):
    """A result's plot, and under it whatever `describe` says of it: by default its table."""

    def __init__(
        self, invitation: str, on_click: Callable[..., None] | None = None, describe: Callable[[Any], str] | None = None
    ) -> None:
        self._figure, self._words = FigureView(on_click), styled(widgets.HTML(), "scrolls")
        super().__init__([self._figure, self._words])
        styled(self, "column", "tight")
        self.invitation, self._describe = invitation, describe or markup.result
        self._drawn: tuple[Any, Mapping[str, Any]] | None = None

    def draw(self, result: Any, **options: Any) -> None:
        if self._drawn is not None and self._drawn[0] is result and self._drawn[1] == options and result:
            return
        self._drawn = result, options
        self._figure.draw(result.plot(**options) if result and isinstance(result, Plotted) else None, str(id(result)))
        self._words.value = self._describe(result) if result else self.invitation and markup.empty(self.invitation)
        show(self, result or self.invitation)


class View(StudyPanel):
    """A view does its work, and draws, only while it is in sight."""

    _follows_views = True
    _kind = ""  # the result that its controls describe, if they describe one

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._in_sight: Callable[[], bool] = lambda: True
        self._asked: Call | None = None
        self._menus: dict[str, widgets.Dropdown] = {}

    # What a view fills in

    def _wanted(self) -> Call | None:
        """The call that its controls and the selection now describe, if that is to be made without a click."""

    def _adopt(self, result: Any) -> None:
        """Set the controls to those of a result of its `_kind` that a cell has made."""

    def _draw(self) -> None:
        raise NotImplementedError

    # What a view uses

    def _latest(self, kind: str) -> Any:
        return self._study.results.latest(kind)

    def _menu(self, what: str) -> widgets.Dropdown:
        """The menu of the selection's "variant" or "layer"."""

        def choose() -> None:
            self._study.select(**{what: menu.value})

        menu = field(widgets.Dropdown, what.capitalize(), "All the views follow this choice", self._guarded(choose))
        self._menus[what] = menu
        return styled(menu, "wide" if what == "layer" else "medium")

    def _pick_layer(self, variant: str | None, layer: str) -> None:
        """A click on a map."""
        if layer:
            self._study.select(layer=layer)

    def _ask(self, label: str, *calls: Call) -> None:
        def work(progress: OnProgress) -> None:
            for each in calls:
                each.on(self._study, progress)

        self._show_calls(*calls)
        self._run(label, work)

    def _show_calls(self, *calls: Call) -> None:
        self._show_python(*map(str, calls[:-1]), f"{calls[-1]}.plot()")

    def _hear(self, change: str) -> None:
        if change == "calibration":
            self._asked = None
        elif change == self._kind and not self._busy and self._latest(change):
            with self._quietly():
                self._study.select(layer=self._latest(change).layer)
                self._adopt(self._latest(change))
                self._asked = self._wanted()

    def _refresh(self) -> None:
        if not self._in_sight():
            return
        options = {"variant": self._study.variants, "layer": self._study.structure.dense_layers}
        for what, menu in self._menus.items():
            chosen = getattr(self._study.selection, what)
            offer(menu, [(name, name) for name in options[what]])
            menu.value = chosen if chosen in options[what] else None
        # While one call runs, the controls may move many times. Only where they end up is asked for next.
        if not self._busy and (wanted := self._wanted()) is not None and wanted != self._asked:
            self._asked = wanted
            self._ask("Working", wanted)
        self._draw()


def group_sizes(menu: widgets.Dropdown, study: Study, chosen: int | str | None = None) -> None:
    """Offer the group sizes that divide the selected layer's inputs. A menu that loses its choice takes the first."""
    inputs = study.structure.dense_layers[str(study.selection.layer)].inputs
    wanted = sorted({16, 32, 64, 128, 256} | {size for size in (chosen or menu.value,) if isinstance(size, int)})
    offer(menu, [("Automatic", "auto"), *((str(n), n) for n in wanted if inputs % n == 0), ("Per channel", "channel")])
    menu.value = chosen or menu.value


def bits_field(on_change: Callable[[], None]) -> widgets.ToggleButtons:
    return field(widgets.ToggleButtons, "Bits", "Bits for each weight", on_change, options=list(range(2, 9)), value=4)


def group_field(on_change: Callable[[], None]) -> widgets.Dropdown:
    return styled(field(widgets.Dropdown, "Group size", "How many weights share a scale", on_change), "narrow")
