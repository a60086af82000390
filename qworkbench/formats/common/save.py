"""Save a variant: write it out of sight, reload it, check it against the one in memory, then show it."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.core.display import size
from qworkbench.core.errors import CheckpointError, some
from qworkbench.core.progress import OnProgress, Progress, silent
from qworkbench.core.watching import watching
from qworkbench.data.tokens import encode
from qworkbench.formats.common.card import model_card
from qworkbench.formats.common.contents import WEIGHTS
from qworkbench.formats.common.folder import check_destination, staged
from qworkbench.formats.common.format import FORMATS, Format
from qworkbench.formats.common.load import read_checkpoint
from qworkbench.formats.common.packed import PackedFormat
from qworkbench.formats.common.provenance import Provenance
from qworkbench.formats.common.runtimes import TRANSFORMERS, Target, readers_of
from qworkbench.formats.common.saved import Saved
from qworkbench.formats.common.shards import UNSEEN_STEM
from qworkbench.formats.common.source_files import copy_source_files
from qworkbench.formats.common.spec import CheckpointSpec, spec_of
from qworkbench.formats.common.tensors import expect, same_floats
from qworkbench.formats.common.trial import is_installed, try_in_transformers
from qworkbench.formats.common.usage import usage
from qworkbench.hardware.devices import explaining_memory_errors, free_memory
from qworkbench.hardware.memory_maps import check_unchanged
from qworkbench.layers.embeddings import hold_embeddings
from qworkbench.layers.packed_linear import bits_per_weight
from qworkbench.models.finite import non_finite_error
from qworkbench.models.loaded import LoadedModel, moved_copy
from qworkbench.models.offload import is_streamed

PROBE_TEXT = "A checkpoint is only saved once it has been loaded again and has read this sentence."
_UNPACKED = {
    "simulated": "Simulated: the weights are rounded but stored as floats, so this is no smaller or faster.",
    "transformed": "Transformed only: the weights are scaled or rotated, and none of them is quantized.",
}


def write_checkpoint(
    loaded: LoadedModel,
    provenance: Provenance,
    folder: Path,
    format_name: str | None,
    overwrite: bool,
    runtime: str | None = None,
    stem: str = CheckpointSpec.stem,
    report: OnProgress = silent,
) -> Saved:
    """`report` may raise to stop it, and then nothing is left behind."""
    spec, target = replace(spec_of(loaded), stem=stem), Target.named(format_name, runtime)
    fitted = provenance.fitted and FORMATS.get(provenance.fitted["format"])
    if fitted and not target.format and not target.conflicts(fitted, spec):
        target = replace(target, format=fitted)
    format = target.format_for(spec)
    if conflicts := target.conflicts(format, spec):
        reader = f" for {target.runtime.title}" if target.runtime else ""
        raise CheckpointError(f"This variant cannot be saved as {format.name}{reader}.", " ".join(conflicts))
    destination = check_destination(folder, loaded.folder, overwrite)
    kind = saved_kind(provenance, format, spec)
    notices = format.why_chosen(spec) if format_name is None else []
    notices += format_notices(loaded, provenance, format, spec)
    check_unchanged((*loaded.model.parameters(), *loaded.unused.values()))
    if _strands_unused(provenance, format):
        loaded = replace(loaded, unused={})
        spec = replace(spec, carried=())
    tried = isinstance(format, PackedFormat) and format in TRANSFORMERS.formats
    notices += _transformers_notices(format, spec) if tried and target.runtime is None else []
    hidden = tried and try_in_transformers(format, spec).misread

    def summary(place: Path, name: str) -> Saved:
        total = sum(path.stat().st_size for path in place.rglob("*") if path.is_file())
        return Saved(
            folder,
            format.name,
            kind,
            total,
            usage(name, format, spec),
            tuple(notices),
            *readers_of(format, spec),
            weight_bytes(place),
        )

    remedy = "Nothing was saved. Remove some variants, and save again."
    with (
        staged(destination, overwrite=overwrite, notify=notices.extend) as stage,
        torch.no_grad(),
        explaining_memory_errors(remedy),
        watching(report),
    ):
        report(Progress("Saving", 0, 3, "steps"))
        measured, loaded = loaded, format.prepare(loaded, provenance.recipe)
        provenance = provenance if loaded is measured else replace(provenance, quality=None, scorecard=None)
        report(Progress("Saving", 1, 3, "steps"))
        notices += format.write(loaded, spec, stage, hidden)
        spec = format.as_written(spec, stage)
        if provenance.fitted and (taken := weight_bytes(stage)) > provenance.fitted["bytes"]:
            over, made = size(taken - provenance.fitted["bytes"]), provenance.fitted["format"]
            notices.append(f"As {format.name} the weights take {over} more than the size that they fit as {made}.")
        (loaded.given_processor or loaded.tokenizer).save_pretrained(stage)
        notices += copy_source_files(loaded, stage, str((provenance.calibration or {}).get("text", "")))
        bits = bits_per_weight(loaded.model) if format.kind == "packed" else None
        card = model_card(destination.name, summary(stage, destination.name), provenance, bits)
        provenance.write(stage, format.name, kind, card)
        report(Progress("Saving", 2, 3, "steps"))
        _check_predictions(loaded, stage, exact=format.kind == "packed")
        report(Progress("Saving", 3, 3, "steps"))
    return summary(destination, str(folder))


def weight_bytes(folder: Path) -> int:
    """What a size is a ceiling on."""
    return sum(path.stat().st_size for path in folder.iterdir() if path.suffix in WEIGHTS)


def format_notices(loaded: LoadedModel, provenance: Provenance, format: Format, spec: CheckpointSpec) -> list[str]:
    """What there is to know of this variant in this format."""
    notices, kind = [], saved_kind(provenance, format, spec)
    if loaded.unused and (why := _strands_unused(provenance, format)):
        notices.append(f"Left out of the source's tensors, since {why}: {some(sorted(loaded.unused))}.")
    if kind in _UNPACKED and not (format.kind == "packed" and spec.layers):
        notices.append(_UNPACKED[kind])
    return notices + format.notices(loaded, provenance.recipe)


def _strands_unused(provenance: Provenance, format: Format) -> str:
    """Why the tensors that the model does not run cannot go with it; or nothing."""
    if provenance.recipe and provenance.recipe.stack.rotation:
        return "they would not fit the rotated model"
    return "" if format.holds_unused else f"{format.name} has no place for them"


def _transformers_notices(format: Format, spec: CheckpointSpec) -> list[str]:
    verdict = try_in_transformers(format, spec)
    if verdict.misread:
        return [f"{verdict.reason} So the weights' files are named {UNSEEN_STEM}*, and it stops. qw.load reads them."]
    untried = verdict.runs is None and all(map(is_installed, format.readers))
    return [f"{verdict.reason} qw.load reads it."] if verdict.runs is False or untried else []


def saved_kind(provenance: Provenance, format: Format, spec: CheckpointSpec) -> str:
    """Activations that are only simulated here are real in the runtimes that read a standard format."""
    packed = format.kind == "packed" and bool(spec.layers)
    return "packed" if packed and format.runtimes else provenance.kind(packed)


def _check_predictions(loaded: LoadedModel, folder: Path, exact: bool) -> None:
    """Reload in the stored dtype, as other runtimes will: an overflow may appear there that float32 hides."""
    model = loaded.model
    on_disk = sum(path.stat().st_size for path in folder.iterdir())
    # To compare predictions, what was reloaded in floats is copied in the model's own dtype.
    copied = exact and model.dtype != loaded.stored_dtype
    needed, cpu = on_disk + copied * sum(parameter.nbytes for parameter in model.parameters()), torch.device("cpu")
    device = model.device if is_streamed(model) or on_disk + needed < free_memory(model.device) else cpu
    streamed = is_streamed(model) or needed > free_memory(device)
    checkpoint, _ = read_checkpoint(folder, device, loaded.stored_dtype, loaded.trusted, streamed or None)
    reloaded, tokens = checkpoint.model, encode(loaded, PROBE_TEXT)
    expect(encode(checkpoint, PROBE_TEXT) == tokens, "its tokenizer")
    for name, tensor in loaded.unused.items():
        expect(name in checkpoint.unused and same_floats(tensor, checkpoint.unused[name]), name)
    del checkpoint  # a tokenizer takes tens of megabytes, which the forward passes can use

    ids = torch.tensor([tokens[: loaded.window_length(16)]])
    if not _logits(reloaded, ids).isfinite().all():
        raise non_finite_error("The checkpoint", reloaded, ids)
    if exact:  # a wrong config shows only in the predictions
        hold_embeddings(reloaded, model.dtype)
        expected, found = _logits(model, ids), _logits(moved_copy(reloaded, device, model.dtype), ids)
        expect(bool((found - expected).norm() <= 0.05 * expected.norm()), "its predictions")


def _logits(model: PreTrainedModel, ids: Tensor) -> Tensor:
    return model(input_ids=ids.to(model.device), use_cache=False).logits.float().cpu()
