"""What can go wrong. Every error names its cause and a remedy."""

import difflib
import inspect
import math
import re
import traceback
import warnings
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from numbers import Integral, Real


class QWorkbenchError(Exception):
    """A problem that the user can mend. `cause` says what happened and `remedy` what to do."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        separator = "\n" if "\n" in self.cause else " "
        return f"{self.cause}{separator}{self.remedy}".strip()


class SettingError(QWorkbenchError, ValueError):
    """An argument or a recipe is out of range, misspelt, or does not fit the model."""


class MissingError(SettingError, KeyError):
    """A result has no entry of this name."""


class TextError(QWorkbenchError):
    """A text cannot be found, read or used."""


class ModelError(QWorkbenchError):
    """A model cannot be loaded, placed or taken apart."""


class CheckpointError(QWorkbenchError):
    """A checkpoint cannot be written or read."""


class NumericalError(QWorkbenchError):
    """A NaN or an infinity appeared."""


class Cancelled(Exception):
    """Work was stopped on request. A progress callback raises this to stop whatever called it."""


class QWorkbenchWarning(UserWarning):
    """Something that the user should know. The same words stay in the result's `notices`."""


def warn(notices: Iterable[str]) -> None:
    for notice in notices:
        warnings.warn(notice, QWorkbenchWarning, stacklevel=_level_of_the_users_line())


def _level_of_the_users_line() -> int:
    """Under a widget there is none. The level is then the caller's caller, so a panel can tell its own calls' apart."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe())]
    if any(name.startswith("qworkbench.widgets.") for name in modules):
        # A measure is called through the code that all measures share, which does not count.
        return next(at for at, name in enumerate(modules) if at >= 3 and not name.endswith(".common.measure"))
    return 1 + max(depth for depth, name in enumerate(modules) if name.startswith("qworkbench."))


def choices(given: object, known: Iterable[str]) -> str:
    """A remedy for an unknown name: the nearest known one, or else a list of them."""
    names = {name.lower(): name for name in known}
    near = difflib.get_close_matches(str(given).lower(), names, n=1)
    return f"Did you mean {names[near[0]]!r}?" if near else f"Choose from: {some([*names.values()], 12)}."


def some(names: Sequence[str], most: int = 3) -> str:
    """The first few of a list that may be long."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of our sentences."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".: ") if lines else type(error).__name__


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    """Check a count. True and False are ints to Python, but never what was meant."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= least and (most is None or number <= most):
            return number
    span = f"of {least} or more" if most is None else f"from {least} to {most}"
    raise SettingError(f"{name} cannot be {value!r}.", f"Give a whole number {span}.")


def real_number(name: str, value: object, least: float, most: float = math.inf) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and least <= number <= most:
            return number
    span = f"of {least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
    raise SettingError(f"{name} cannot be {value!r}.", f"Give a number {span}.")


def byte_count(name: str, value: object) -> int:
    """From a number, or from words such as "90MB" or "1.5 GiB". A GB is 10⁹ bytes, as disks and model hubs count."""
    found = re.fullmatch(
        r"(\d{1,20}\.?\d{0,20}|\.\d{1,20})\s*(?:([kmgt])(i)?)?(?:b|bytes)?", str(value).strip().lower()
    )
    if found:
        count = Decimal(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
        if count >= 1 and (found[2] or count == int(count)):
            return int(count)
    raise SettingError(f"{name} cannot be {value!r}.", "Write it as in '8GB' or '90MB', or give a number of bytes.")


def switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise SettingError(f"{name} cannot be {value!r}.", "Give true or false, without quotes.")
    return value


def one_of(name: str, value: object, known: Collection[str]) -> str:
    """In any letter case: llama.cpp writes Q4_K."""
    if not isinstance(value, str) or value.strip().lower() not in known:
        raise SettingError(f"{name} cannot be {value!r}.", choices(value, known))
    return value.strip().lower()
