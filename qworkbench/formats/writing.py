"""Save a variant: write it out of sight, reload it, check it against the one in memory, then show it."""

from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.errors import CheckpointError
from qworkbench.formats import default_format, find_format
from qworkbench.formats.cargo import Cargo, cargo_of
from qworkbench.formats.folder import check_destination, staged
from qworkbench.formats.format import Format
from qworkbench.formats.own import OWN
from qworkbench.formats.provenance import Provenance
from qworkbench.formats.reading import read_checkpoint
from qworkbench.formats.tensors import expect, write_tensors
from qworkbench.models.devices import explaining_memory_errors, free_memory
from qworkbench.models.finite import non_finite_error
from qworkbench.models.loaded import LoadedModel, moved_copy
from qworkbench.results.plan import Saved
from qworkbench.text.tokens import encode

PROBE_TEXT = "A checkpoint is only saved once it has been loaded again and has read this sentence."
_UNPACKED = {
    "simulated": "Simulated: the weights are rounded but stored as floats, so this is no smaller or faster.",
    "transformed": "Transformed only: the weights are scaled or rotated, and none of them is quantized.",
}


def write_checkpoint(
    loaded: LoadedModel, provenance: Provenance, folder: Path, format_name: str | None, overwrite: bool
) -> Saved:
    cargo = cargo_of(loaded)
    format = default_format(cargo) if format_name is None else find_format(format_name)
    if conflicts := format.conflicts(cargo):
        raise CheckpointError(f"This variant cannot be saved as {format.name}.", " ".join(conflicts))
    destination = check_destination(folder, loaded.folder, overwrite)
    kind, packed = saved_kind(provenance, format, cargo), format.kind == "packed" and bool(cargo.layers)

    remedy = "Nothing was saved. Remove some variants, and save again."
    with staged(destination) as stage, torch.no_grad(), explaining_memory_errors(remedy):
        write_tensors(loaded, format, cargo, stage)
        provenance.write(stage, format.name, kind)
        _check_predictions(loaded, stage, exact=format.kind == "packed")

    notices = format.cautions(cargo)
    if format_name is None and format.name == "gptq" and any(layer.conv1d for layer in cargo.layers):
        notices.append("Saved in the GPTQ layout, since compressed-tensors cannot hold Conv1D layers.")
    if format_name is None and format is OWN:
        notices.append("No standard format holds this variant, so it is in our own layout. Only qworkbench reads it.")
    if kind in _UNPACKED and not packed:
        notices.append(_UNPACKED[kind])
    total = sum(path.stat().st_size for path in destination.rglob("*") if path.is_file())
    return Saved(folder, format.name, kind, total, format.usage(str(folder), cargo), tuple(notices))


def saved_kind(provenance: Provenance, format: Format, cargo: Cargo) -> str:
    """Activations that are only simulated here are real in the runtimes that read a standard format."""
    packed = format.kind == "packed" and bool(cargo.layers)
    return "packed" if packed and format is not OWN else provenance.kind(packed)


def _check_predictions(loaded: LoadedModel, folder: Path, exact: bool) -> None:
    """Reload in the stored dtype, as other runtimes will: an overflow may appear there that float32 hides."""
    model = loaded.model
    on_disk = sum(path.stat().st_size for path in folder.iterdir())
    device = model.device if 2 * on_disk < free_memory(model.device) else torch.device("cpu")
    reloaded, _ = read_checkpoint(folder, device, loaded.stored_dtype, loaded.trusted)
    tokens = encode(loaded, PROBE_TEXT)
    expect(encode(reloaded, PROBE_TEXT) == tokens, "its tokenizer")

    ids = torch.tensor([tokens[: loaded.window_length(16)]])
    if not _logits(reloaded.model, ids).isfinite().all():
        raise non_finite_error("The checkpoint", reloaded.model, ids)
    if exact:  # a wrong config shows only in the predictions
        expected, found = _logits(model, ids), _logits(moved_copy(reloaded.model, device, model.dtype), ids)
        expect(bool((found - expected).norm() <= 0.05 * expected.norm()), "its predictions")


def _logits(model: PreTrainedModel, ids: Tensor) -> Tensor:
    return model(input_ids=ids.to(model.device), use_cache=False).logits.float().cpu()
