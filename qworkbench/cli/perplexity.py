"""`qworkbench perplexity`: score a checkpoint, alone or against its original."""

from dataclasses import asdict, replace
from typing import Annotated, Any

from typer import Argument, Context, Option

from qworkbench.cli.distributed import join
from qworkbench.cli.options import TEXT_HELP, Device, Dtype, Json, Trust, print_json
from qworkbench.core.errors import warn
from qworkbench.core.progress import reporting


def perplexity(
    context: Context,
    model: Annotated[str, Argument(help="A hub id or a folder, quantized or not.")],
    against: Annotated[str | None, Option(help="The original, for KL and top-1 agreement.")] = None,
    text: Annotated[str | None, Option(help=TEXT_HELP)] = None,
    images: Annotated[str | None, Option(help="A folder of images. The answers about them are scored.")] = None,
    seq_len: Annotated[int | None, Option(help="The window. By default 2048, or the model's context.")] = None,
    stride: Annotated[int | None, Option(help="Slide the window by this much, and keep the tail.")] = None,
    windows: Annotated[int | None, Option(help="Score only this many, spread through the text.")] = None,
    protocol: Annotated[
        str, Option(help="model starts each window with BOS if the model's prompts have it. papers never does.")
    ] = "model",
    batch_size: Annotated[int, Option(help="Windows in each forward pass.")] = 1,
    device: Device = None,
    dtype: Dtype = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Measure perplexity, and KL from the original."""
    from qworkbench.core.display import ORIGINAL
    from qworkbench.measures.perplexity import evaluation_of, score
    from qworkbench.study.variant import load

    device = join(context, device).device
    name = f"./{model}" if model == ORIGINAL else model
    sources = ({} if against is None else {ORIGINAL: against}) | {name: model}
    loaded = {
        label: load(source, device=device, dtype=dtype, trust_remote_code=trust_remote_code).loaded
        for label, source in sources.items()
    }
    reference = loaded.get(ORIGINAL, loaded[name])
    reference.check_comparable(loaded[name])
    with reporting(None, delay=0) as bar:
        evaluation = evaluation_of(reference, text, images, seq_len, stride, windows, protocol, {}, bar)
        warn(evaluation.notices)
        scores = score({label: each.model for label, each in loaded.items()}, evaluation, batch_size, {}, bar)

    warn(scores.notices)
    if not as_json:
        print(replace(scores, notices=()))
        return
    own, used = scores[name], scores.protocol
    record: dict[str, Any] = {
        "model": model,
        "perplexity": own.perplexity,
        "perplexity_stderr": own.perplexity_stderr,
        "tokens": own.tokens,
        "protocol": {**asdict(used), "partial": used.partial, "description": str(used)},
        "notices": scores.notices,
    }
    if against is not None:
        record |= {
            "original_perplexity": scores[ORIGINAL].perplexity,
            "difference_interval": scores.difference(name).interval,
            "kl": own.kl,
            "kl_stderr": own.kl_stderr,
            "top1_agreement": own.top1_agreement,
            "top1_stderr": own.top1_stderr,
        }
    print_json(record)
