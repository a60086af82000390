"""`qworkbench quantize`: from a float model to a saved checkpoint."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from qworkbench.cli.distributed import join
from qworkbench.cli.options import TEXT_HELP, Device, Dtype, Json, Trust, print_json
from qworkbench.core.errors import QWorkbenchError, SettingError, warn
from qworkbench.core.files import expanded
from qworkbench.core.progress import reporting

CARD_SEQ_LEN = 512


def quantize(
    context: Context,
    model: Annotated[str, Argument(help="A hub id or a folder.")],
    out: Annotated[Path, Option(help="The folder to write.")],
    recipe: Annotated[str, Option(help="A recipe's name or file. Other flags override it.")] = "default",
    method: Annotated[str | None, Option(help="Such as gptq, or awq+gptq. `qworkbench list` has them all.")] = None,
    grid: Annotated[str | None, Option(help="Such as int (the default), nf4 or q4_k.")] = None,
    bits: Annotated[int | None, Option(help="2 to 8. By default, 4.")] = None,
    target_bits: Annotated[
        float | None, Option(help="A ceiling on bits per weight, spent where they help most.")
    ] = None,
    group_size: Annotated[str | None, Option(help="A number, 'channel' or 'auto' (the default).")] = None,
    asymmetric: Annotated[bool, Option("--asymmetric", help="Give each group a zero point.")] = False,
    skip: Annotated[list[str] | None, Option(help="Layers to leave in float. May be repeated.")] = None,
    settings: Annotated[list[str] | None, Option("--set", help="Any other setting of a recipe, as NAME=VALUE.")] = None,
    calibration: Annotated[str | None, Option(help=TEXT_HELP)] = None,
    samples: Annotated[int | None, Option(help="Calibration windows. By default, 32.")] = None,
    seq_len: Annotated[int | None, Option(help="Tokens in each. By default, 512.")] = None,
    format: Annotated[str | None, Option(help="Such as compressed-tensors or gguf.")] = None,
    runtime: Annotated[str | None, Option(help="Where it has to run: transformers, vllm or llama.cpp.")] = None,
    card_windows: Annotated[int, Option(min=0, help="Held-out windows to measure for the model card.")] = 4,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a checkpoint at --out.")] = False,
    stream: Annotated[bool | None, Option(help="Read one block at a time. By default, if it does not fit.")] = None,
    max_memory: Annotated[str | None, Option(help="The most to take of the device's memory, as in 8GB.")] = None,
    device_map: Annotated[str | None, Option(help="'auto' spreads the model over every GPU.")] = None,
    device: Device = None,
    dtype: Dtype = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Quantize a model and save it."""
    from qworkbench.recipe.recipe import amended

    flags: dict[str, Any] = {"method": method, "grid": grid, "bits": bits, "symmetric": False if asymmetric else None}
    flags["target_bits"] = target_bits
    flags["group_size"] = None if group_size is None else _value(group_size)
    flags = {name: value for name, value in flags.items() if value is not None}
    for name, value in map(_setting, settings or []):
        if flags.setdefault(name, value) != value:
            raise SettingError(f"{name} is given twice, as {flags[name]} and as {value}.", "Keep one of them.")
    chosen = amended(_named_or_file(recipe), flags)
    chosen = replace(chosen, skip=(*chosen.skip, *(skip or [])))

    from qworkbench.data.calibration import at_most
    from qworkbench.formats.common.folder import check_destination, check_place, claimed
    from qworkbench.formats.common.format import FORMATS
    from qworkbench.formats.common.runtimes import Target
    from qworkbench.models.loading.source import Source
    from qworkbench.pipeline.resume import discard
    from qworkbench.planning.suggestions import tailored
    from qworkbench.study import Study

    # Whatever would stop the save should stop us now, and not after the work.
    target = Target.named(format, runtime)
    process_group, work_dir = join(context, device), Path(f"{expanded(out).resolve()}.work")
    if process_group.leads:  # the claim lasts as long as the command, so it covers the work folder too
        source = Source.at(model).folder
        context.with_resource(claimed(check_place(out, source)))
        check_destination(out, source, overwrite)
    placing: dict[str, Any] = {"stream": stream, "max_memory": max_memory, "device_map": device_map}
    study = Study(model, device=process_group.device, dtype=dtype, trust_remote_code=trust_remote_code, **placing)

    started, tokens = time.perf_counter(), 0
    if chosen.calibrated:
        counts = {} if samples is None else {"samples": samples}
        tokens = at_most(study.calibrate(calibration, seq_len=seq_len, **counts), chosen.max_tokens).tokens
    elif (calibration, samples, seq_len) != (None, None, None):
        warn([f"The method {chosen.method!r} needs no calibration, so {calibration or 'the text'} is not read."])
    chosen = tailored(chosen, FORMATS[study.plan(chosen, format=format, runtime=runtime).format], target)
    plan = study.plan(chosen, format=format, runtime=runtime)
    plan.check()
    if chosen.target_bits and FORMATS[plan.format].adapt(chosen, study.model) != chosen:  # that is no part of a budget
        chosen = study.allocate(chosen).recipe
        plan = study.plan(chosen, format=format, runtime=runtime)
    chosen = replace(chosen, head_bits=plan.recipe.head_bits, embedding_bits=plan.recipe.embedding_bits)
    with reporting(None, delay=0) as bar:
        variant = study.quantize(chosen, work_dir=work_dir, progress=bar)
    seconds = time.perf_counter() - started
    if card_windows:
        try:
            study.perplexity(variant, seq_len=study.original.window_length(CARD_SEQ_LEN), windows=card_windows)
        except QWorkbenchError as error:  # no reason to lose the work
            warn([f"The model card has no figures. {error.cause}"])
    if not process_group.leads:
        return
    saved = variant.save(out, format=plan.format if runtime else format, overwrite=overwrite)
    discard(work_dir)

    if as_json:
        print_json(
            {
                "out": str(out),
                "format": saved.format,
                "kind": saved.kind,
                "runs_in": saved.runs_in,
                "not_checked": saved.not_checked,
                "recipe": variant.recipe.to_dict() if variant.recipe else None,
                "seconds": seconds,
                "bits_per_weight": variant.bits_per_weight,
                "share": variant.share,
                "bytes": saved.bytes,
                "calibration_tokens": tokens,
                "notices": [*variant.notices, *saved.notices],
            }
        )
    else:
        print(f"Quantized {variant.share:.0%} of the parameters ", end="")
        print(f"to {variant.bits_per_weight:.2f} bits per weight in {seconds:.0f} s", end="")
        own = f", and {chosen.own_tokens:,} that the model wrote" if chosen.own_tokens else ""
        print(f", on {tokens:,} tokens of {study.calibration.text}{own}." if study.calibration else ".")
        print(f"{replace(saved, notices=())}\n\nTo load it elsewhere:\n\n{saved.usage}")


def _value(text: str) -> Any:
    """A number, true or false if it reads as one, and otherwise the word itself."""
    with suppress(ValueError):
        return json.loads(text.lower() if text.lower() in ("true", "false", "null") else text)
    with suppress(ValueError):
        return float(text)  # JSON has no .05
    return text


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise SettingError(f"--set {text} gives no value.", "Write it as in --set damping=0.05.")
    return name.strip().replace("-", "_"), _value(value.strip())


def _named_or_file(recipe: str) -> Mapping[str, Any]:
    from qworkbench.recipe.recipe import NAMED_RECIPES, read_settings

    if recipe in NAMED_RECIPES:
        return NAMED_RECIPES[recipe]
    if not expanded(recipe).is_file():
        raise SettingError(
            f"{recipe!r} is neither a recipe's name nor a file.",
            f"Give {', '.join(NAMED_RECIPES)} or a JSON or YAML file.",
        )
    return read_settings(expanded(recipe))
