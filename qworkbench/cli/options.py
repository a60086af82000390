"""What every subcommand shares."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import typer

Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, xpu or mps. By default, the best one here.")]
Dtype = Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. By default, a fast and safe one.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run Python code that comes with the model.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object. Progress goes to standard error.")]

TEXT_HELP = "wikitext2, c4, pileval, builtin, a folder, FILE or FILE#COLUMN. By default wikitext2, or else builtin."


def print_json(record: Mapping[str, Any]) -> None:
    print(json.dumps(record, indent=2))
