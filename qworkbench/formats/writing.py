"""Save a variant: write it out of sight, reload it, check it against the one in memory, then show it."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.errors import CheckpointError
from qworkbench.formats import default_format, find_format, obstacles
from qworkbench.formats.folder import check_destination, staged
from qworkbench.formats.format import Contents, Format, PackedFormat
from qworkbench.formats.provenance import Provenance
from qworkbench.formats.reading import read_checkpoint
from qworkbench.models.devices import explaining_memory_errors, free_memory
from qworkbench.models.finite import non_finite_error
from qworkbench.models.linear import is_linear
from qworkbench.models.loaded import LoadedModel, moved_copy, shared_copy
from qworkbench.models.source import in_library
from qworkbench.models.structure import Layer
from qworkbench.recipe import Recipe
from qworkbench.results.plan import Saved
from qworkbench.runtime.ends import HalfHead, Head, Lookup, name_of, restore_ends, swap
from qworkbench.runtime.packed_linear import PackedLinear, effective_weight, packed_layers
from qworkbench.text.tokens import encode

PROBE_TEXT = "A checkpoint is only saved once it has been loaded again and has read this sentence."
# The families whose packed checkpoints the tests load with stock transformers. Some others fail there.
READ_BY_TRANSFORMERS = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma2", "phi3", "gpt_neox", "opt")


def format_conflicts(loaded: LoadedModel, recipe: Recipe | None, name: str) -> list[str]:
    return obstacles(find_format(name), contents_of(loaded.model), recipe)


def write_checkpoint(
    loaded: LoadedModel, provenance: Provenance, folder: Path, format_name: str | None, overwrite: bool
) -> Saved:
    contents = contents_of(loaded.model)
    format = find_format(format_name) if format_name else default_format(contents)
    if conflicts := obstacles(format, contents, provenance.recipe):
        raise CheckpointError(f"This variant cannot be saved as {format.name}.", " ".join(conflicts))
    destination = check_destination(folder, loaded.folder, overwrite)
    kind = provenance.kind(packed=isinstance(format, PackedFormat))

    with staged(destination) as stage:
        _write_model(loaded, format, contents, stage)
        loaded.tokenizer.save_pretrained(stage)
        provenance.write(stage, format.name, kind)
        with explaining_memory_errors("Nothing was saved. Remove some variants, and save again."):
            _check(loaded, stage, packed=isinstance(format, PackedFormat))

    notices = format.cautions(contents)
    if format_name is None and format.name == "gptq":
        notices.append("Saved in the GPTQ layout, since compressed-tensors cannot hold Conv1D layers.")
    if format.name == "compressed-tensors" and (family := loaded.model.config.model_type) not in READ_BY_TRANSFORMERS:
        notices.append(
            f"qw.load reads this. transformers is not known to read a packed {family}: try it, or use 'dense'."
        )
    if kind == "simulated":
        notices.append("Simulated: the weights are rounded but stored as floats, so this is no smaller or faster.")
    if kind == "transformed":
        notices.append("Transformed only: the weights are scaled or rotated, and none of them is quantized.")
    total = sum(path.stat().st_size for path in destination.rglob("*") if path.is_file())
    return Saved(folder, format.name, kind, total, format.usage(str(folder), contents), tuple(notices))


def contents_of(model: PreTrainedModel) -> Contents:
    return {layer: module.scheme for layer, module in _stored_layers(model).items()}


def _stored_layers(model: PreTrainedModel) -> dict[Layer, PackedLinear]:
    """Each packed layer, under the name that a checkpoint gives it. A tied head goes by the embeddings'."""
    embeddings, stored = model.get_input_embeddings(), {}
    for name, module in packed_layers(model).items():
        end = "head" if module is model.get_output_embeddings() else None
        if isinstance(embeddings, Lookup) and module is embeddings.table:
            name, end = name_of(model, embeddings), "embeddings"
        stored[Layer(name, name, module.out_features, module.in_features, module.conv1d, end)] = module
    return stored


def _write_model(loaded: LoadedModel, format: Format, contents: Contents, folder: Path) -> None:
    """Swap each packed layer for a module that holds the format's tensors, and let transformers save that."""
    model = moved_copy(loaded.model, torch.device("cpu"), loaded.stored_dtype)
    restore_ends(model, loaded.stored_dtype, HalfHead if isinstance(format, PackedFormat) else Head)
    if isinstance(format, PackedFormat):
        config = format.config(contents, [name for name, module in model.named_modules() if is_linear(module)])
        model.config.quantization_config = config
        if format.config_file:
            (folder / format.config_file).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        for layer, module in _stored_layers(model).items():
            if layer.end == "embeddings" and module is model.get_output_embeddings():
                swap(model, module, _holder({}, module.bias))
            bias = None if layer.end == "embeddings" else module.bias
            model.set_submodule(layer.name, _holder(format.encode(module.quantized_weight()), bias))
    for name, module in packed_layers(model).items():
        model.set_submodule(name, module.to_float(loaded.stored_dtype))

    # Saving refuses a generation config with idle sampling settings, though many published models have one.
    generation, model.generation_config = model.generation_config, type(model.generation_config)()
    with in_library():
        # The variant's own method refuses, on purpose. A packed config names layers as the model does,
        # so their tensors must not go back to the older names that some families have on disk.
        type(model).save_pretrained(model, folder, save_original_format=not isinstance(format, PackedFormat))
    generation.to_json_file(folder / "generation_config.json")


def _holder(tensors: Mapping[str, Tensor], bias: nn.Parameter | None) -> nn.Module:
    holder = nn.Module()
    holder.register_parameter("bias", bias)
    for key, tensor in tensors.items():
        holder.register_buffer(key, tensor.contiguous())
    return holder


@torch.no_grad()
def _check(loaded: LoadedModel, folder: Path, packed: bool) -> None:
    """Reload in the stored dtype, as other runtimes will: an overflow may appear there that float32 hides."""
    model, stored = loaded.model, loaded.stored_dtype
    on_disk = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    device = model.device if 2 * on_disk < free_memory(model.device) else torch.device("cpu")
    reloaded, _ = read_checkpoint(folder, device, stored, loaded.trusted)

    def expect(same: bool, what: str) -> None:
        if not same:
            raise CheckpointError(
                f"Reloaded, the checkpoint differs from the variant in {what}, so it was not saved.",
                "Try another format, and please report this.",
            )

    for layer, module in _stored_layers(model).items():
        other = reloaded.model.get_submodule(layer.name)
        ours, theirs = effective_weight(module).to(device), effective_weight(getattr(other, "table", other))
        expect(torch.equal(ours if packed else ours.to(stored).float(), theirs), layer.name)
    floats = shared_copy(model)
    restore_ends(floats, stored, HalfHead)
    for name, parameter in floats.named_parameters():
        if parameter.numel():
            expect(torch.allclose(parameter.to(device, stored), reloaded.model.get_parameter(name), 0, 0, True), name)
    tokens = encode(loaded, PROBE_TEXT)
    expect(encode(reloaded, PROBE_TEXT) == tokens, "its tokenizer")

    ids = torch.tensor([tokens[: loaded.window_length(16)]])
    if not _logits(reloaded.model, ids).isfinite().all():
        raise non_finite_error("The checkpoint", reloaded.model, ids)
    if packed:  # a wrong config shows only in the predictions
        expected, found = _logits(model, ids), _logits(moved_copy(reloaded.model, device, model.dtype), ids)
        expect(bool((found - expected).norm() <= 0.05 * expected.norm()), "its predictions")


def _logits(model: PreTrainedModel, ids: Tensor) -> Tensor:
    return model(input_ids=ids.to(model.device), use_cache=False).logits.float().cpu()
