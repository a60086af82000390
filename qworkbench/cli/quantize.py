"""`qworkbench quantize`: from a float model to a saved checkpoint, or to a ladder of them."""

import hashlib
import json
import re
import shlex
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from qworkbench.cli.distributed import join
from qworkbench.cli.options import CALIBRATION_HELP, Device, Dtype, Json, Trust, print_json
from qworkbench.core.display import Table
from qworkbench.core.errors import QWorkbenchError, SettingError, warn
from qworkbench.core.files import expanded
from qworkbench.core.progress import reporting

if TYPE_CHECKING:
    from qworkbench.formats.common.saved import Saved
    from qworkbench.recipe import Recipe
    from qworkbench.study import Study
    from qworkbench.study.variant import Variant

CARD_SEQ_LEN = 512
# Commas part sizes, but not digits: "1,5GB" is left whole, to be refused as it was typed.
SIZES = re.compile(r"\s*(\d[\d.]*(?:,\d+)+[^,]*|[^,]+)")


def quantize(
    context: Context,
    model: Annotated[str, Argument(help="A hub id or a folder, of a model or a LoRA adapter; or a float GGUF file.")],
    out: Annotated[Path, Option(help="The folder to write.")],
    size: Annotated[
        list[str] | None, Option(help="A ceiling on the weight files, such as 4GB or Q4_K_M. Several make a ladder.")
    ] = None,
    memory: Annotated[str | None, Option(help="In place of --size: room for the weights and the KV cache.")] = None,
    tokens: Annotated[
        int | None, Option("--context", help="Tokens that --memory has to hold. By default, 4096.")
    ] = None,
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
    calibration: Annotated[str | None, Option(help=CALIBRATION_HELP)] = None,
    images: Annotated[str | None, Option(help="A folder of images to calibrate on too.")] = None,
    samples: Annotated[int | None, Option(help="Calibration windows. By default, 32.")] = None,
    seq_len: Annotated[int | None, Option(help="Tokens in each. By default, 512.")] = None,
    format: Annotated[str | None, Option(help="Such as compressed-tensors or gguf.")] = None,
    runtime: Annotated[str | None, Option(help="Where it has to run: transformers, vllm or llama.cpp.")] = None,
    card_windows: Annotated[int, Option(min=0, help="Windows of each kind of text to score for the card.")] = 4,
    base: Annotated[str | None, Option(help="An adapter's base, in place of the one that it names.")] = None,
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
    flags |= {"target_bits": target_bits, "memory": memory, "context": tokens}
    flags["group_size"] = None if group_size is None else _value(group_size)
    flags = {name: value for name, value in flags.items() if value is not None}
    for name, value in map(_setting, settings or []):
        if flags.setdefault(name, value) != value:
            raise SettingError(f"{name} is given twice, as {flags[name]} and as {value}.", "Keep one of them.")
    if size and "size" in flags:
        raise SettingError("size is given twice.", "Keep --size, and leave it out of --set.")
    sizes = [{"size": each} for text in size or [] for each in SIZES.findall(text) or [text]]
    recipes = [amended(_named_or_file(recipe), flags | own) for own in sizes or [{}]]
    recipes = [replace(each, skip=(*each.skip, *(skip or []))) for each in recipes]

    import torch

    from qworkbench.formats.common.folder import check_destination, check_place, claimed
    from qworkbench.formats.common.load import place_of
    from qworkbench.formats.common.runtimes import Target
    from qworkbench.pipeline.resume import discard
    from qworkbench.study import Study
    from qworkbench.study.ladder import Unfinished, check_ladder, is_ladder, rung_name, write_overview

    # Whatever would stop the save should stop us now, and not after the work.
    Target.named(format, runtime)
    process_group, (model_name, home) = join(context, device), place_of(model)
    # One more size joins a ladder that is there. Only the first process need have the folder.
    in_ladder = len(recipes) > 1 or bool(
        process_group.from_member(torch.tensor(int(bool(sizes) and is_ladder(expanded(out)))))
    )
    folders = [expanded(out) / rung_name(model_name, each.size) for each in recipes] if in_ladder else [out]
    unfinished = Unfinished(expanded(out)) if in_ladder and process_group.leads else None
    if process_group.leads:  # the claims last as long as the command, so they cover the work folders too
        if unfinished:
            check_ladder(expanded(out), [folder.name for folder in folders], home, overwrite, unfinished.made)
        for folder in folders:
            context.with_resource(claimed(check_place(folder, home)))
            check_destination(folder, home, overwrite or in_ladder)  # a ladder's are checked above
    placing: dict[str, Any] = {"stream": stream, "max_memory": max_memory, "device_map": device_map, "base": base}
    study = Study(model, device=process_group.device, dtype=dtype, trust_remote_code=trust_remote_code, **placing)

    started, reports = time.perf_counter(), []
    if recipes[0].calibrated:
        amount: dict[str, Any] = {} if samples is None else {"samples": samples}
        study.calibrate(calibration, seq_len=seq_len, images=images, **amount)
    elif (calibration, images, samples, seq_len) != (None,) * 4:
        warn([f"The method {recipes[0].method!r} needs no calibration, so {calibration or 'the text'} is not read."])
    checked = [_checked(study, each, format, runtime) for each in recipes]
    origins = [_origin(study, chosen, planned_format, card_windows) for chosen, planned_format in checked]
    earlier = unfinished.made if unfinished else {}
    done = [earlier.get(folder.name) == origin for folder, origin in zip(folders, origins, strict=True)]
    done, ladder = process_group.from_member(torch.tensor(done).int()).tolist(), None
    for folder, is_done in zip(folders, done, strict=True):
        if folder.name in earlier and not is_done:
            check_destination(folder, home, overwrite)
    for (chosen, planned_format), folder, origin, is_done in zip(checked, folders, origins, done, strict=True):
        if is_done:
            warn([f"{folder} was finished already."])
            ladder = write_overview(folder) if process_group.leads else None
            continue
        work_dir = Path(f"{expanded(folder).resolve()}.work")
        with reporting(None, delay=0) as bar:
            variant = study.quantize(chosen, work_dir=work_dir, progress=bar)
        seconds = time.perf_counter() - started
        if card_windows:
            _score_for_card(study, variant, card_windows, leads=process_group.leads)
        if process_group.leads:
            naming: dict[str, Any] = {"file_name": folder.name} if in_ladder else {}
            saved = variant.save(folder, format=planned_format if runtime else format, overwrite=overwrite, **naming)
            if unfinished:
                unfinished.note(folder.name, origin)
            discard(work_dir)
            ladder = write_overview(folder) if in_ladder else None
            reports.append(_report(variant, saved, seconds))
            if not as_json:
                _print_summary(model, variant, saved, seconds, with_usage=folder is folders[-1])
        study.remove(variant)  # the next needs its memory
        del variant
        started = time.perf_counter()

    if unfinished:
        unfinished.finish()
    if process_group.leads and as_json:
        print_json({"out": str(out), "checkpoints": reports} if in_ladder else reports[0])
    elif ladder:
        print(f"\n{ladder}\nThis table, and its plot, are in {out}.")


def _checked(study: "Study", recipe: "Recipe", format: str | None, runtime: str | None) -> tuple["Recipe", str]:
    """The recipe as the format and the runtime need it, and the format. It raises at any conflict."""
    from qworkbench.formats.common.format import FORMATS
    from qworkbench.formats.common.runtimes import Target
    from qworkbench.planning.suggestions import tailored

    recipe = tailored(
        recipe, FORMATS[study.plan(recipe, format=format, runtime=runtime).format], Target.named(format, runtime)
    )
    plan = study.plan(recipe, format=format, runtime=runtime)
    plan.check()
    if recipe.target_bits and FORMATS[plan.format].adapt(recipe, study.model) != recipe:  # that is no part of a budget
        recipe = study.allocate(recipe).recipe
        plan = study.plan(recipe, format=format, runtime=runtime)
    return replace(recipe, head_bits=plan.recipe.head_bits, embedding_bits=plan.recipe.embedding_bits), plan.format


def _score_for_card(study: "Study", variant: "Variant", windows: int, *, leads: bool) -> None:
    try:
        study.perplexity(variant, seq_len=study.original.window_length(CARD_SEQ_LEN), windows=windows)
        if leads:  # the other processes share the windows above, and have no part in this
            study.scorecard(variant, brief=True, windows=windows)
    except QWorkbenchError as error:  # no reason to lose the work
        warn([f"The model card {'has no verdict' if variant.provenance.quality else 'has no figures'}. {error.cause}"])


def _origin(study: "Study", recipe: "Recipe", format: str, card_windows: int) -> str:
    """A hash of what a checkpoint is asked to be."""
    text, original = study.calibration and study.calibration.hash, study.original
    facts = [original.location, original.stored_bytes, str(study.model.dtype), recipe.to_dict(), text]
    return hashlib.sha256(json.dumps([*facts, format, card_windows], sort_keys=True).encode()).hexdigest()


def _report(variant: "Variant", saved: "Saved", seconds: float) -> dict[str, Any]:
    made = variant.provenance
    return {
        "out": str(saved.path),
        "format": saved.format,
        "kind": saved.kind,
        "runs_in": saved.runs_in,
        "not_checked": saved.not_checked,
        "recipe": variant.recipe.to_dict() if variant.recipe else None,
        "seconds": seconds,
        "bits_per_weight": variant.bits_per_weight,
        "share": variant.share,
        "bytes": saved.bytes,
        "weight_bytes": saved.weight_bytes,
        "ceiling": made.fitted and made.fitted["bytes"],
        "kl": made.quality and made.quality["kl"],
        "band": made.scorecard and made.scorecard.band,
        "verdict": made.scorecard and made.scorecard.verdict,
        "calibration_tokens": made.calibration["tokens"] if made.calibration else 0,
        "notices": [*variant.notices, *saved.notices],
    }


def _print_summary(original: str, variant: "Variant", saved: "Saved", seconds: float, *, with_usage: bool) -> None:
    text, written = variant.provenance.calibration, variant.recipe and variant.recipe.own_tokens
    print(f"Quantized {variant.share:.0%} of the parameters ", end="")
    print(f"to {variant.bits_per_weight:.2f} bits per weight in {seconds:.0f} s", end="")
    own = f", and {written:,} that the model wrote" if written else ""
    print(f", on {text['tokens']:,} tokens of {text['text']}{own}." if text else ".")
    print(f"{replace(saved, notices=())}\n")
    if scores := variant.provenance.scorecard:
        print(f"{scores.verdict}\n{Table(('KL on', ''), [*scores.kl.items()]).text()}")
        print(f"For the rest of the scorecard: qworkbench compare {shlex.join([original, str(saved.path)])}\n")
    if with_usage:
        print(f"To load it elsewhere:\n\n{saved.usage}")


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
