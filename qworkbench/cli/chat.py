"""`qworkbench chat`: one prompt or a conversation, with one model or several."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

from qworkbench.cli.options import Device, Dtype, Json, Trust, print_json
from qworkbench.errors import SettingError, warn
from qworkbench.progress import Progress, reporting


def chat(
    models: Annotated[list[str], Argument(help="Hub ids or folders, quantized or not.")],
    prompt: Annotated[str | None, Option(help="Answer this and stop. Without it, read prompts line by line.")] = None,
    max_new_tokens: Annotated[int, Option(help="The longest reply.")] = 128,
    temperature: Annotated[float, Option(help="0 always takes the most likely token.")] = 0.0,
    seed: Annotated[int, Option(help="Shared by all the models.")] = 0,
    device: Device = None,
    dtype: Dtype = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Talk to one model, or to several side by side."""
    if as_json and prompt is None:
        raise SettingError("--json prints one object, so it needs --prompt.", "Add --prompt TEXT.")

    from qworkbench.runtime.chat import converse
    from qworkbench.runtime.generation import Sampling
    from qworkbench.variant import load

    sampling = Sampling(max_new_tokens, temperature, seed=seed)
    loaded = {
        name: load(name, device=device, dtype=dtype, trust_remote_code=trust_remote_code)._loaded
        for name in dict.fromkeys(models)
    }
    replies = None
    for text in _typed_prompts() if prompt is None else [prompt]:
        alone = len(loaded) == 1 and not as_json
        with reporting(_Typewriter() if alone else None, delay=0) as report:
            replies = converse(loaded, text, replies, sampling, {}, report)
        if as_json:
            fields = ("text", "mode", "finish", "tokens_per_second", "path")
            rows = [{"model": name} | {key: getattr(replies[name], key) for key in fields} for name in models]
            print_json({"replies": rows, "notices": replies.notices})
        else:
            print("" if alone else replace(replies, notices=()), flush=True)
        warn(replies.notices)


def _typed_prompts() -> Iterator[str]:
    print("Type a prompt and press Enter. Ctrl-D ends the conversation.", file=sys.stderr)
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


class _Typewriter:
    """Prints a single model's reply as it grows."""

    def __init__(self) -> None:
        self._printed = 0

    def __call__(self, event: Progress) -> None:
        (reply,) = event.partial.values()
        print(reply.text[self._printed :], end="", flush=True)
        self._printed = len(reply.text)
