"""`qworkbench chat`: one prompt or a conversation, with one model or several. It takes FastChat's flags too."""

import os
from typing import Annotated

from typer import Argument, Option

from qworkbench.cli.foreign_flags import Foreign
from qworkbench.cli.options import Device, Dtype, Json, Trust, print_json
from qworkbench.cli.terminal import STYLES
from qworkbench.core.errors import SettingError, choices, real_number, warn
from qworkbench.core.progress import reporting

_KERNEL_SETTINGS = ("exllama-max-seq-len", "exllama-gpu-split", "xft-max-seq-len", "xft-dtype")
_SWITCHES = ("mouse", "gptq-act-order", "enable-exllama", "exllama-cache-8bit", "enable-xft")
FASTCHAT = {
    "--num-gpus": Foreign(remedy="A chat runs on one device.", harmless=["1"]),
    "--cpu-offloading": Foreign(remedy="Give --device cpu, or a smaller checkpoint.", takes_value=False),
    "--conv-template": Foreign(remedy="Leave it out: each model is prompted through its tokenizer's own template."),
    "--judge-sent-end": Foreign(remedy="Leave it out: a reply ends at the model's stop token.", takes_value=False),
    **dict.fromkeys(["--gptq-ckpt", "--awq-ckpt"], Foreign(remedy="Give the quantized folder as the model.")),
    # A checkpoint says these itself.
    **dict.fromkeys(["--gptq-wbits", "--awq-wbits"], Foreign(harmless=["16"])),
    **dict.fromkeys(["--gptq-groupsize", "--awq-groupsize"], Foreign(harmless=["-1"])),
    **{f"--{name}": Foreign() for name in ("max-gpu-memory", *_KERNEL_SETTINGS)},
    **{f"--{name}": Foreign(takes_value=False) for name in _SWITCHES},
}


def chat(
    models: Annotated[list[str] | None, Argument(help="Hub ids or folders, quantized or not.")] = None,
    model_path: Annotated[list[str] | None, Option(help="Another way to name a model. May be repeated.")] = None,
    revision: Annotated[str, Option(help="A branch, tag or commit of each hub id.")] = "main",
    prompt: Annotated[str | None, Option(help="Answer this and stop. Without it, hold a conversation.")] = None,
    image: Annotated[list[str] | None, Option(help="An image for the first prompt. May be repeated.")] = None,
    max_new_tokens: Annotated[int, Option(help="The longest reply.")] = 512,
    temperature: Annotated[float, Option(help="0 always takes the most likely token.")] = 0.0,
    top_p: Annotated[float, Option(help="Sample from the likeliest tokens that add up to this.")] = 1.0,
    repetition_penalty: Annotated[float, Option(help="Above 1, tokens that have appeared are less likely.")] = 1.0,
    seed: Annotated[int, Option(help="Shared by all the models.")] = 0,
    system: Annotated[str | None, Option("--conv-system-msg", help="The system message.")] = None,
    tools: Annotated[str | None, Option(help="A JSON file with a list of tools, for the chat template.")] = None,
    thinking: Annotated[bool | None, Option(help="The template's enable_thinking. By default, its own.")] = None,
    chat_template_kwargs: Annotated[str | None, Option(help="Its other variables, as a JSON object.")] = None,
    no_history: Annotated[bool, Option("--no-history", help="Answer each prompt by itself.")] = False,
    style: Annotated[str, Option(help="simple, rich (Markdown) or programmatic.")] = "simple",
    multiline: Annotated[bool, Option("--multiline", help="Ctrl-D sends a prompt, and Enter does not.")] = False,
    debug: Annotated[bool, Option("--debug", help="Show what each model read, and its speed.")] = False,
    load_8bit: Annotated[bool, Option("--load-8bit", help="Round each model to 8 bits as it is loaded.")] = False,
    gpus: Annotated[str | None, Option(hidden=True)] = None,
    device: Device = None,
    dtype: Dtype = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Talk to one model, or to several side by side."""
    if not (names := [*(models or []), *(model_path or [])]):
        raise SettingError("There is no model to talk to.", "Write `qworkbench chat MODEL`.")
    if as_json and prompt is None:
        raise SettingError("--json prints one object, so it needs --prompt.", "Add --prompt TEXT.")
    if style not in STYLES:
        raise SettingError(f"There is no style {style!r}.", choices(style, STYLES))
    if gpus:  # this has to come before torch
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["ZE_AFFINITY_MASK"] = gpus

    from qworkbench.cli.chat_loop import Talk
    from qworkbench.compat.fastchat import Conversation, load_in_8_bits
    from qworkbench.core.files import CONFIG_BYTES, expanded, read_json
    from qworkbench.data.images import Image
    from qworkbench.data.records import from_cell
    from qworkbench.inference.generation import Sampling
    from qworkbench.inference.logits_processors import STRONGEST, LogitsProcessors
    from qworkbench.inference.prompts import as_chat, template_kwargs_of
    from qworkbench.models.loading.source import at_revision
    from qworkbench.study.variant import load

    real_number("repetition_penalty", repetition_penalty, 1 / STRONGEST, STRONGEST)
    processors = None if repetition_penalty == 1 else LogitsProcessors(repetition_penalty, counts_prompt=True)
    sampling = Sampling(max_new_tokens, temperature, top_p, seed, processors=processors)
    if prompt is not None:
        as_chat(prompt)
    images = tuple(map(Image.of, image or ()))
    schemas = None if tools is None else read_json(expanded(tools), CONFIG_BYTES)
    variables = template_kwargs_of(schemas, thinking, from_cell(chat_template_kwargs))
    opened = load_in_8_bits if load_8bit else load
    places = {name: str(at_revision(name, None if revision == "main" else revision)) for name in names}
    loaded = {
        name: opened(place, device=device, dtype=dtype, trust_remote_code=trust_remote_code).loaded
        for name, place in places.items()
    }
    conversation = Conversation(loaded, system)
    talk = Talk(loaded, sampling, STYLES[style](multiline), conversation, not no_history, debug, variables, images)
    if prompt is None:
        talk.run()
    elif not as_json:
        talk.show_answer(prompt)
    else:
        with reporting(None, delay=0) as report:
            replies = talk.answer(prompt, report)
        fields = ("text", "mode", "finish", "tokens_per_second", "path")
        rows = [{"model": name} | {key: getattr(replies[name], key) for key in fields} for name in names]
        print_json({"replies": rows, "notices": replies.notices})
        warn(replies.notices)
