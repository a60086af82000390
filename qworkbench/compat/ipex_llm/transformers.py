"""ipex-llm's stand-in for transformers' `AutoModelForCausalLM`, which rounds a model as it loads it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from qworkbench.compat.arguments import dtype_of, ignore, refuse
from qworkbench.compat.ipex_llm.optimize import IGNORED, converted, low_bit_recipe, low_bit_variant, with_saving
from qworkbench.compat.low_bit import FLOATS
from qworkbench.compat.pretrained import Where, float_study, source_of
from qworkbench.core.errors import SettingError, warn
from qworkbench.formats.common.load import quantization_of

__all__ = ["AutoModelForCausalLM"]

REFUSED = {
    **dict.fromkeys(["imatrix", "embedding_qtype", "quantization_config"]),
    **dict.fromkeys(["speculative", "load_in_8bit"], False),
    "pipeline_parallel_stages": 1,
}
MIXED_HEAD_BITS = 6


class AutoModelForCausalLM:
    """Both methods return an ordinary transformers model, on the CPU unless told otherwise, with `save_low_bit`."""

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: Where,
        *,
        load_in_4bit: bool = False,
        load_in_low_bit: str | None = None,
        modules_to_not_convert: Sequence[str] | None = None,
        mixed_precision: bool = False,
        **kwargs: Any,
    ) -> PreTrainedModel:
        refuse(kwargs, REFUSED)
        ignore(kwargs, IGNORED)
        low_bit = load_in_low_bit or ("sym_int4" if load_in_4bit else None)
        recipe = low_bit_recipe(low_bit, modules_to_not_convert) if low_bit else None
        source = source_of(pretrained_model_name_or_path, kwargs)
        rounding = {"modules_to_not_convert": modules_to_not_convert, "mixed_precision": mixed_precision or None}
        if quantization_of(source) or getattr(source.config, "bigdl_transformers_low_bit", None):
            variant = low_bit_variant(source, kwargs)
            if low_bit:
                warn([f"{source.name} is quantized already, so it keeps its grid, whatever {low_bit} says."])
            ignore(rounding, dict.fromkeys(rounding))
            return with_saving(variant)

        if recipe is None:
            ignore(rounding, dict.fromkeys(rounding))
        elif mixed_precision:
            recipe = replace(recipe, head_bits=max(MIXED_HEAD_BITS, recipe.head_bits or 0))
        if low_bit in FLOATS:
            if str(asked := dtype_of(kwargs)).removeprefix("torch.") not in ("None", "auto", FLOATS[low_bit]):
                raise SettingError(f"{low_bit} and the dtype {asked} contradict each other.", "Leave one out.")
            kwargs["dtype"] = FLOATS[low_bit]
        return with_saving(converted(float_study(source, kwargs, "cpu"), recipe))

    @classmethod
    def load_low_bit(cls, pretrained_model_name_or_path: Where, **kwargs: Any) -> PreTrainedModel:
        ignore(kwargs, {**IGNORED, "modules_to_not_convert": None})
        return with_saving(low_bit_variant(source_of(pretrained_model_name_or_path, kwargs), kwargs))
