"""`qworkbench compare`: the scorecard of some checkpoints, against the model that they were made from."""

import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from qworkbench.cli.options import Device, Dtype, Json, Trust, print_json
from qworkbench.core.errors import SettingError, real_number, warn
from qworkbench.core.progress import reporting

if TYPE_CHECKING:
    from qworkbench.measures.scorecard.result import Scorecard


def compare(
    original: Annotated[str, Argument(help="The float model: a hub id, a folder or a GGUF file.")],
    checkpoints: Annotated[list[str], Argument(help="Its quantized checkpoints, from any tool.")],
    max_kl: Annotated[
        float | None, Option(help="Exit with status 1 if a checkpoint's KL on any kind of text is over this.")
    ] = None,
    thorough: Annotated[bool, Option("--thorough", help="Go on until the intervals are narrow.")] = False,
    brief: Annotated[bool, Option("--brief", help="Only a few passages and chats.")] = False,
    windows: Annotated[int | None, Option(help="Passages and prompts of each kind. By default, 8.")] = None,
    context: Annotated[int | None, Option(help="Tokens in the long text: by default up to 4096. 0 for none.")] = None,
    text: Annotated[str | None, Option(help="A further column: wikitext2, c4, a folder, FILE or FILE#COLUMN.")] = None,
    prompts: Annotated[str | None, Option(help="A further column: a file with a prompt on each line.")] = None,
    tasks: Annotated[str | None, Option(help="lm-eval's tasks, with commas. It needs the tasks extra.")] = None,
    include_path: Annotated[str | None, Option(help="A folder of your own task files.")] = None,
    limit: Annotated[int | None, Option(help="The most questions of each task.")] = None,
    device: Device = None,
    dtype: Dtype = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Can I trust it? Score checkpoints against their original, and give a verdict on each."""
    if max_kl is not None:
        real_number("--max-kl", max_kl, 0)
    if twice := [each for each in checkpoints if checkpoints.count(each) > 1]:
        raise SettingError(f"{twice[0]} is given twice.", "Name each checkpoint once.")

    from qworkbench.core.display import ORIGINAL
    from qworkbench.study import Study
    from qworkbench.study.variant import load

    loading: dict[str, Any] = {"device": device, "dtype": dtype, "trust_remote_code": trust_remote_code}
    study = Study(original, **loading)
    for checkpoint in checkpoints:
        study.add(load(checkpoint, **loading), name=f"./{checkpoint}" if checkpoint == ORIGINAL else checkpoint)
    with reporting(None, delay=0) as bar:
        card = study.scorecard(
            thorough=thorough,
            brief=brief,
            windows=windows,
            context=context,
            text=text,
            prompts=prompts,
            tasks=tasks,
            include_path=include_path,
            limit=limit,
            progress=bar,
        )
    warn(card.notices)
    over = {} if max_kl is None else _over(card, max_kl)
    if as_json:
        rows = [card.summary(name) for name in card]
        print_json({"original": original, "protocol": card.protocol, "rows": rows, "over": [*over]})
    else:
        print(replace(card, notices=()))
    if over:
        print(*(f"{name} {why}." for name, why in over.items()), sep="\n", file=sys.stderr)
        raise Exit(1)


def _over(card: "Scorecard", most: float) -> dict[str, str]:
    """One that gives NaN is over any limit."""
    over = {name: "could not be scored" for name, row in card.items() if row.failure}
    for name, row in card.items():
        if (kind := row.worst_kind) and row.kl[kind] > most:
            over[name] = f"has a KL of {row.kl[kind]:.4g} on {kind}, which is over {most:g}"
    return over
