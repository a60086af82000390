"""Save a variant: write it out of sight, reload it, check it against the one in memory, then show it."""

import json
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel

from qworkbench.errors import CheckpointError
from qworkbench.formats import default_format, find_format, obstacles
from qworkbench.formats.folder import check_destination, staged
from qworkbench.formats.format import Contents, Format, PackedFormat
from qworkbench.formats.provenance import Provenance
from qworkbench.formats.reading import read_checkpoint
from qworkbench.models.finite import non_finite_error
from qworkbench.models.linear import is_linear
from qworkbench.models.loaded import LoadedModel, moved_copy
from qworkbench.models.source import no_library_bars
from qworkbench.models.structure import Layer
from qworkbench.recipe import Recipe
from qworkbench.results.plan import Saved
from qworkbench.runtime.packed_linear import effective_weight, packed_layers
from qworkbench.text.tokens import encode

PROBE_TEXT = "A checkpoint is only saved once it has been loaded again and has read this sentence."
# Packed layers must come back exactly. This leaves room for `dense`, which rounds to the stored dtype.
LOGIT_TOLERANCE = 0.1


def format_conflicts(loaded: LoadedModel, recipe: Recipe | None, name: str) -> list[str]:
    return obstacles(find_format(name), _contents(loaded.model), recipe)


def write_checkpoint(
    loaded: LoadedModel, provenance: Provenance, folder: Path, format_name: str | None, overwrite: bool
) -> Saved:
    contents = _contents(loaded.model)
    format = find_format(format_name) if format_name else default_format(contents)
    if conflicts := obstacles(format, contents, provenance.recipe):
        raise CheckpointError(f"This variant cannot be saved as {format.name}.", " ".join(conflicts))
    destination = check_destination(folder, loaded.folder, overwrite)
    kind = provenance.kind(packed=isinstance(format, PackedFormat))

    with staged(destination) as stage:
        _write_model(loaded, format, contents, stage)
        loaded.tokenizer.save_pretrained(stage)
        provenance.write(stage, format.name, kind)
        _check(loaded, stage, exact=isinstance(format, PackedFormat))

    notices = []
    if format_name is None and format.name == "gptq":
        notices.append("Saved in the GPTQ layout, since compressed-tensors cannot hold Conv1D layers.")
    if kind == "simulated":
        notices.append("Simulated: the weights are rounded but stored as floats, so this is no smaller or faster.")
    if kind == "transformed":
        notices.append("Transformed only: the weights are scaled or rotated, and none of them is quantized.")
    total = sum(path.stat().st_size for path in destination.rglob("*") if path.is_file())
    return Saved(folder, format.name, kind, total, format.usage(str(folder)), tuple(notices))


def _contents(model: PreTrainedModel) -> Contents:
    return {
        Layer(name, name, layer.out_features, layer.in_features, layer.conv1d): layer.scheme
        for name, layer in packed_layers(model).items()
    }


def _write_model(loaded: LoadedModel, format: Format, contents: Contents, folder: Path) -> None:
    """Swap each packed layer for a module that holds the format's tensors, and let transformers save that."""
    model = moved_copy(loaded.model, torch.device("cpu"), loaded.stored_dtype)
    if isinstance(format, PackedFormat):
        config = format.config(contents, [name for name, module in model.named_modules() if is_linear(module)])
        model.config.quantization_config = config
        if format.config_file:
            (folder / format.config_file).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    for name, layer in packed_layers(model).items():
        if isinstance(format, PackedFormat):
            holder = nn.Module()
            holder.register_parameter("bias", layer.bias)
            for key, tensor in format.encode(layer.quantized_weight()).items():
                holder.register_buffer(key, tensor.contiguous())
        else:
            holder = layer.to_float(loaded.stored_dtype)
        model.set_submodule(name, holder)

    # Saving refuses a generation config with idle sampling settings, though many published models have one.
    generation, model.generation_config = model.generation_config, type(model.generation_config)()
    with no_library_bars():
        type(model).save_pretrained(model, folder)  # the variant's own method refuses, on purpose
    generation.to_json_file(folder / "generation_config.json")


@torch.no_grad()
def _check(loaded: LoadedModel, folder: Path, exact: bool) -> None:
    model = loaded.model
    # Any code in the folder is the model's own, which the user has consented to and is running already.
    reloaded, _ = read_checkpoint(folder, model.device, model.dtype, model.is_remote_code())

    def mismatch(what: str) -> CheckpointError:
        return CheckpointError(
            f"Reloaded, the checkpoint differs from the variant in {what}, so it was not saved.",
            "Try the format 'dense', and please report this.",
        )

    if exact:
        for name, layer in packed_layers(model).items():
            if not torch.equal(effective_weight(layer), effective_weight(reloaded.model.get_submodule(name))):
                raise mismatch(name)
    tokens = encode(loaded, PROBE_TEXT)
    if encode(reloaded, PROBE_TEXT) != tokens:
        raise mismatch("its tokenizer")
    ids = torch.tensor([tokens[: loaded.window_length(16)]], device=model.device)

    # Other runtimes compute in the stored dtype, where an overflow may appear that float32 hides.
    as_stored = moved_copy(reloaded.model, model.device, loaded.stored_dtype)
    if not as_stored(input_ids=ids).logits.isfinite().all():
        raise non_finite_error("The checkpoint", as_stored, ids)
    expected, found = (m(input_ids=ids).logits.float().log_softmax(-1) for m in (model, reloaded.model))
    if not (found - expected).norm() <= LOGIT_TOLERANCE * (expected - expected.mean(-1, keepdim=True)).norm():
        raise mismatch("its predictions")
