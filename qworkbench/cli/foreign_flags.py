"""Let a command read another tool's command line: its flags, and argparse's habit of taking any clear start of one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from typer.core import TyperCommand

from qworkbench.core.errors import SettingError, warn


@dataclass(frozen=True)
class Foreign:
    """A flag that is not ours. By default it is ignored, with a notice.

    ours: our name for it. remedy: makes it an error. harmless: the values at which there is nothing to say.
    """

    ours: str | None = None
    remedy: str | None = None
    harmless: Sequence[str] = ()
    takes_value: bool = True


def also_reading(foreign: Mapping[str, Foreign]) -> type[TyperCommand]:
    """The class for a command that knows these flags too. In any flag, _ and - are the same."""

    class Command(TyperCommand):
        def parse_args(self, context: Any, args: list[str]) -> list[str]:
            options: list[Any] = [each for each in self.get_params(context) if each.param_type_name == "option"]
            own = {name: Foreign(name, takes_value=not each.is_flag) for each in options for name in each.opts}
            return super().parse_args(context, _translated(args, {**foreign, **own}))

    return Command


def _translated(args: Sequence[str], flags: Mapping[str, Foreign]) -> list[str]:
    rest, translated, ignored = iter(args), [], []
    for arg in rest:
        if arg == "--":
            translated += [arg, *rest]
            break
        given, equals, attached = arg.partition("=")
        if not arg.startswith("--") or (name := _full_name(given, flags)) is None:
            translated.append(arg)
            continue
        flag = flags[name]
        value = attached if equals else next(rest, None) if flag.takes_value else None
        if flag.ours:
            translated.append(flag.ours if value is None else f"{flag.ours}={value}")
        elif flag.takes_value and (value is None or value.startswith("--")):
            raise SettingError(f"{given} has no value.", "Give one, or leave the flag out.")
        elif value not in flag.harmless:
            if flag.remedy:
                raise SettingError(f"{given}{f' {value}' if value else ''} cannot be honoured.", flag.remedy)
            ignored.append(given)
    warn([f"These flags change nothing here: {', '.join(ignored)}."] if ignored else [])
    return translated


def _full_name(given: str, flags: Mapping[str, Foreign]) -> str | None:
    if (start := given.replace("_", "-")) in flags:
        return start
    names = [name for name in flags if name.startswith(start)]
    if len({flags[name].ours or name for name in names}) > 1:
        raise SettingError(f"{given} could be any of {', '.join(sorted(names))}.", "Write more of it.")
    return names[0] if names else None
