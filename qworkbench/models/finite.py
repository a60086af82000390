"""Find the layer at which a NaN or an infinity first appears."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.core.errors import NumericalError
from qworkbench.hardware.devices import dtype_name
from qworkbench.models.hooks import watching
from qworkbench.models.loaded import shared_copy


@torch.no_grad()
def first_bad_layer(model: PreTrainedModel, ids: Tensor) -> str | None:
    bad: list[str] = []

    def observe(name: str, given: Tensor, output: Any) -> None:
        if not bad and isinstance(output, Tensor) and not output.isfinite().all():
            bad.append(name)

    model = shared_copy(model)
    with watching(dict(model.named_modules()), observe):
        model(input_ids=ids.to(model.device), use_cache=False)
    return bad[0] if bad else None


def non_finite_error(
    name: str, model: PreTrainedModel, ids: Tensor, original: PreTrainedModel | None = None
) -> NumericalError:
    """The error to raise when a model's logits for `ids` are not finite."""
    layer = first_bad_layer(model, ids) or "the logits"
    cause = f"{name} gives NaN or infinite values in {dtype_name(model.dtype)}, first in {layer}."
    remedy = "Skip that layer, or give it more bits."
    if original is None or original is model:
        remedy = "Check that layer's weights."
    elif first_bad_layer(original, ids):
        cause += " The original does too, so quantizing is not the cause."
        remedy = "Check that layer's weights."
    else:
        cause += " The original does not."
    if model.dtype == torch.float16:
        remedy = "float16 overflows above 65,504: load the model with dtype='bfloat16'."
    return NumericalError(cause, remedy)


def finite(statistic: Tensor, what: str) -> Tensor:
    if not statistic.isfinite().all():
        raise NumericalError(
            f"{what} holds NaN or infinite values.",
            "If the model runs in float16, load it with dtype='bfloat16'. Otherwise check the layers before it.",
        )
    return statistic
