"""ipex-llm's way with a model that is loaded already: it is changed in place, and gains `save_low_bit`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from qworkbench.compat.arguments import ignore, refuse_the_rest
from qworkbench.compat.low_bit import FLOATS, recipe_for
from qworkbench.compat.pretrained import Pretrained, Where, save, saved_variant, study_of
from qworkbench.compat.recipe_fit import rounded_at_load
from qworkbench.core.errors import CheckpointError, ModelError, SettingError
from qworkbench.formats.common.load import quantization_of
from qworkbench.formats.common.provenance import PROVENANCE_FILE, Provenance
from qworkbench.hardware.devices import DTYPES
from qworkbench.layers.packed_linear import packed_layers
from qworkbench.models.loaded import moved_copy
from qworkbench.models.loading.source import Source
from qworkbench.recipe import Recipe
from qworkbench.study import Study
from qworkbench.study.variant import Variant

__all__ = ["load_low_bit", "low_memory_init", "optimize_model"]

# ipex-llm's choices of kernels and of where things are kept, with their defaults.
IGNORED = {
    **dict.fromkeys(["optimize_model", "optimize_llm"], True),
    **dict.fromkeys(["cpu_embedding", "disk_embedding", "lightweight_bmm"], False),
}


def optimize_model(
    model: PreTrainedModel,
    low_bit: str = "sym_int4",
    optimize_llm: bool = True,
    modules_to_not_convert: Sequence[str] | None = None,
    cpu_embedding: bool = False,
    **kwargs: Any,
) -> PreTrainedModel:
    recipe = low_bit_recipe(low_bit, modules_to_not_convert)
    kwargs |= {"optimize_llm": optimize_llm, "cpu_embedding": cpu_embedding}
    ignore(kwargs, IGNORED)
    refuse_the_rest(kwargs, "optimize_model")
    study = study_of(_checked(model))
    if low_bit in FLOATS:
        dtype = DTYPES[FLOATS[low_bit]]
        study.original = replace(study.original, model=moved_copy(model, model.device, dtype), stored_dtype=dtype)
    return with_saving(converted(study, recipe), model)


def load_low_bit(model: PreTrainedModel, model_path: Where) -> PreTrainedModel:
    """Turn `model` into the one that was saved. Only its class is kept, so it need have no weights."""
    # If the model's class comes with code of its own, that code is running already.
    source = Pretrained.at(model_path, not type(_checked(model)).__module__.startswith("transformers."))
    if source.config.model_type != model.config.model_type:
        raise ModelError(
            f"{source.name} is a {source.config.model_type}, and the model given is a {model.config.model_type}.",
            "Use AutoModelForCausalLM.load_low_bit(folder), which needs no model.",
        )
    return with_saving(low_bit_variant(source, {}), model)


@contextmanager
def low_memory_init() -> Iterator[None]:
    """Meanwhile, transformers' `from_pretrained` reads no weights, and gives an empty model for `load_low_bit`."""

    def empty(cls: type, where: Where, *args: Any, **kwargs: Any) -> PreTrainedModel:
        return Source.at(where, not cls.__module__.startswith("transformers.")).skeleton()

    usual = vars(PreTrainedModel)["from_pretrained"]
    PreTrainedModel.from_pretrained = classmethod(empty)
    try:
        yield
    finally:
        PreTrainedModel.from_pretrained = usual


def low_bit_recipe(low_bit: str, skip: Sequence[str] | None) -> Recipe | None:
    if (recipe := recipe_for(low_bit)) is None and skip:
        raise SettingError(f"{low_bit} is the dtype of the whole model.", "Leave out modules_to_not_convert.")
    return recipe and replace(recipe, skip=skip or ())


def converted(study: Study, recipe: Recipe | None) -> Variant:
    return rounded_at_load(study, recipe) if recipe else Variant(study.summary.name, study.original, Provenance())


def low_bit_variant(source: Source, given: dict[str, Any]) -> Variant:
    if source.file("bigdl_config.json") or getattr(source.config, "bigdl_transformers_low_bit", None):
        raise CheckpointError(
            f"{source.name} was saved by ipex-llm itself, whose layout is not read.",
            "Load its float original with from_pretrained, and save that again.",
        )
    if not (quantization := quantization_of(source)) and not source.file(PROVENANCE_FILE):
        raise CheckpointError(f"{source.name} is not a low-bit model.", "Use from_pretrained(..., load_in_4bit=True).")
    return saved_variant(source, quantization, given, "cpu")


def with_saving(variant: Variant, model: PreTrainedModel | None = None) -> PreTrainedModel:
    """The variant's model, with `save_low_bit`. A `model` that is given takes its place, and lets its weights go."""
    if model is not None:
        model.__dict__ = vars(variant.model)
        variant.loaded = replace(variant.loaded, model=model)

    def save_low_bit(save_directory: Where, **kwargs: Any) -> None:
        ignore(kwargs, {"safe_serialization": True, "max_shard_size": None})
        refuse_the_rest(kwargs, "save_low_bit")
        # On GGUF's grids the usual format is GGUF, which has no config.json for `load_low_bit`.
        on_gguf = any(layer.scheme.kind.gguf for layer in packed_layers(variant.model).values())
        save(variant, save_directory, "qworkbench" if on_gguf else None)

    variant.model.save_low_bit = save_low_bit
    return variant.model


def _checked(model: Any) -> PreTrainedModel:
    if not isinstance(model, PreTrainedModel):
        raise ModelError(f"A {type(model).__name__} is not a transformers model.", "Give a causal language model.")
    return model
