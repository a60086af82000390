"""Save a variant: write it out of sight, reload it, check it against the one in memory, then show it."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.errors import CheckpointError
from qworkbench.formats.card import model_card
from qworkbench.formats.cargo import Cargo, cargo_of
from qworkbench.formats.folder import check_destination, staged
from qworkbench.formats.format import Format
from qworkbench.formats.gguf import GGUF
from qworkbench.formats.gguf.writing import float_ends, with_packed_ends, write_gguf
from qworkbench.formats.own import OWN
from qworkbench.formats.provenance import CARD_FILE, Provenance
from qworkbench.formats.reading import read_checkpoint
from qworkbench.formats.runtimes import Target, runs_in
from qworkbench.formats.tensors import expect, write_tensors
from qworkbench.models.devices import explaining_memory_errors, free_memory
from qworkbench.models.finite import non_finite_error
from qworkbench.models.loaded import LoadedModel, moved_copy
from qworkbench.models.seats import is_streamed
from qworkbench.results.plan import Saved
from qworkbench.runtime.ends import hold_ends
from qworkbench.runtime.packed_linear import bits_per_weight
from qworkbench.text.tokens import encode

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
) -> Saved:
    cargo, target = cargo_of(loaded), Target.named(format_name, runtime)
    format = target.format_for(cargo)
    if conflicts := target.conflicts(format, cargo):
        reader = f" for {target.runtime.title}" if target.runtime else ""
        raise CheckpointError(f"This variant cannot be saved as {format.name}{reader}.", " ".join(conflicts))
    destination = check_destination(folder, loaded.folder, overwrite)
    kind = saved_kind(provenance, format, cargo)
    notices = [*_choice_notices(format, cargo)] if format_name is None else []
    notices += format_notices(loaded, provenance, format, cargo)

    def summary(place: Path, name: str) -> Saved:
        total = sum(path.stat().st_size for path in place.rglob("*") if path.is_file())
        return Saved(
            folder, format.name, kind, total, format.usage(name, cargo), tuple(notices), runs_in(format, cargo)
        )

    remedy = "Nothing was saved. Remove some variants, and save again."
    with staged(destination) as stage, torch.no_grad(), explaining_memory_errors(remedy):
        if format is GGUF:
            loaded = with_packed_ends(loaded, provenance.recipe)
            write_gguf(loaded, stage)
        else:
            write_tensors(loaded, format, cargo, stage)
        bits = bits_per_weight(loaded.model) if format.kind == "packed" else None
        card = model_card(destination.name, summary(stage, destination.name), provenance, bits)
        provenance.write(stage, format.name, kind, card)
        _check_predictions(loaded, stage, exact=format.kind == "packed")
    if (destination / f"{CARD_FILE}.kept").exists():
        notices.append(f"{CARD_FILE} is a new model card. The one that you had written is {CARD_FILE}.kept.")
    return summary(destination, str(folder))


def format_notices(loaded: LoadedModel, provenance: Provenance, format: Format, cargo: Cargo) -> list[str]:
    """What there is to know of this variant in this format."""
    notices, kind = format.cautions(cargo), saved_kind(provenance, format, cargo)
    if kind in _UNPACKED and not (format.kind == "packed" and cargo.layers):
        notices.append(_UNPACKED[kind])
    if format is GGUF and cargo.layers and (ends := float_ends(loaded.model, provenance.recipe)):
        notices.append(
            f"The file holds the {' and the '.join(ends)} in Q8_0, GGUF's default, and the variant has them in float. "
            "To measure exactly what is saved, use one of GGUF's grids, such as grid='q4_0'."
        )
    return notices


def _choice_notices(format: Format, cargo: Cargo) -> Iterator[str]:
    if format.name == "gptq" and any(layer.conv1d for layer in cargo.layers):
        yield "Saved in the GPTQ layout, since compressed-tensors cannot hold Conv1D layers."
    if format is OWN:
        yield "No standard format holds this variant, so it is in our own layout. Only qworkbench reads it."


def saved_kind(provenance: Provenance, format: Format, cargo: Cargo) -> str:
    """Activations that are only simulated here are real in the runtimes that read a standard format."""
    packed = format.kind == "packed" and bool(cargo.layers)
    return "packed" if packed and format is not OWN else provenance.kind(packed)


def _check_predictions(loaded: LoadedModel, folder: Path, exact: bool) -> None:
    """Reload in the stored dtype, as other runtimes will: an overflow may appear there that float32 hides."""
    model = loaded.model
    on_disk = sum(path.stat().st_size for path in folder.iterdir())
    streamed = is_streamed(model)
    device = model.device if streamed or 2 * on_disk < free_memory(model.device) else torch.device("cpu")
    checkpoint, _ = read_checkpoint(folder, device, loaded.stored_dtype, loaded.trusted, streamed or None)
    reloaded, tokens = checkpoint.model, encode(loaded, PROBE_TEXT)
    expect(encode(checkpoint, PROBE_TEXT) == tokens, "its tokenizer")
    del checkpoint  # a tokenizer takes tens of megabytes, which the forward passes can use

    ids = torch.tensor([tokens[: loaded.window_length(16)]])
    if not _logits(reloaded, ids).isfinite().all():
        raise non_finite_error("The checkpoint", reloaded, ids)
    if exact:  # a wrong config shows only in the predictions
        hold_ends(reloaded, model.dtype)
        expected, found = _logits(model, ids), _logits(moved_copy(reloaded, device, model.dtype), ids)
        expect(bool((found - expected).norm() <= 0.05 * expected.norm()), "its predictions")


def _logits(model: PreTrainedModel, ids: Tensor) -> Tensor:
    return model(input_ids=ids.to(model.device), use_cache=False).logits.float().cpu()
