"""What every subcommand shares."""

import json
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from qworkbench.core.errors import QWorkbenchWarning

Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, xpu or mps. By default, the best one here.")]
Dtype = Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. By default, a fast and safe one.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run Python code that comes with the model.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object. Progress goes to standard error.")]

TEXT_HELP = "wikitext2, c4, pileval, builtin, a folder, FILE or FILE#COLUMN. By default wikitext2, or else builtin."
CALIBRATION_HELP = "mixture (the default), wikitext2, c4, pileval, builtin, a folder, FILE or FILE#COLUMN."


_shown: list[str] = []


@contextmanager
def showing_notices() -> Iterator[None]:
    """Print each notice once, on standard error, and keep it for `print_json`."""
    _shown.clear()
    with warnings.catch_warnings():
        show_others = warnings.showwarning

        def show(message: Any, category: type[Warning], *where: Any, **options: Any) -> None:
            if not issubclass(category, QWorkbenchWarning):
                show_others(message, category, *where, **options)
            elif str(message) not in _shown:
                _shown.append(str(message))
                print(f"Notice: {message}", file=sys.stderr)

        warnings.showwarning = show
        warnings.simplefilter("always", QWorkbenchWarning)
        yield


def print_json(record: Mapping[str, Any]) -> None:
    """Its `notices` gain all that have been shown."""
    print(json.dumps({**record, "notices": [*dict.fromkeys([*_shown, *record.get("notices", ())])]}, indent=2))
