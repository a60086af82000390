"""Windows of tokens that come with images, and how a vision-language model is run on them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.core.record import stored
from qworkbench.hardware.attention import fused_attention


@stored("ImageWindow")
@dataclass(frozen=True, eq=False)
class ImageWindow(Sequence[int]):
    """Token ids, some of which hold the place of an image. A slice is plain ids, so such a window is never cut.

    inputs: what else the processor gave, such as `pixel_values`. `digest` is a hash of them.
    token_types: those of its inputs that have a value for each token, which is 0 for text.
    """

    ids: tuple[int, ...]
    inputs: Mapping[str, Tensor]
    token_types: Mapping[str, Tensor]
    digest: str

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: Any) -> Any:
        return self.ids[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self.ids)

    def followed_by(self, ids: Sequence[int]) -> "ImageWindow":
        longer = replace(self, ids=(*self.ids, *ids))
        longer.seen.update(self.seen)
        return longer

    @cached_property
    def seen(self) -> dict[str, Any]:
        """The last tower that looked at its images, and what it made of them."""
        return {}


class ImageIds(Tensor):
    """The ids of one `window`. Whatever is computed from them, even a copy, is a plain tensor."""

    window: ImageWindow
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


def ids_of(window: Sequence[int], device: torch.device | None = None) -> Tensor:
    """A batch of one window, which keeps its images."""
    return _with_images(torch.tensor([tuple(window)], device=device), window)


def stacked(windows: Sequence[Sequence[int]]) -> Tensor:
    """A batch of windows of one length. One with images has to be alone."""
    return ids_of(windows[0]) if len(windows) == 1 else torch.tensor(windows)


def rows_of(ids: Tensor) -> list[Tensor]:
    """Each window of a batch, with its images."""
    return [_with_images(row, getattr(ids, "window", None)) for row in ids]


def identity(ids: Tensor) -> tuple[Any, ...]:
    """Equal only for batches of the same tokens and images."""
    return ids.tolist(), ids.window.digest if isinstance(ids, ImageIds) else None


def run_model(model: PreTrainedModel, ids: Tensor, **options: Any) -> Any:
    """A forward pass on a batch or a window. With images, no other thread may be using `model`."""
    given = torch.atleast_2d(ids).to(model.device)
    options = {"input_ids": given, "attention_mask": torch.ones_like(given), "use_cache": False, **options}
    if isinstance(ids, ImageIds):
        for name, tensor in ids.window.inputs.items():
            options[name] = tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
        for name, types in ids.window.token_types.items():
            options[name] = torch.nn.functional.pad(types, (0, given.shape[1] - types.shape[1])).to(model.device)
    images = _looking_once(model, ids.window) if isinstance(ids, ImageIds) else nullcontext()
    with images, fused_attention(model.device, model.dtype):
        return model(**options)


def _with_images(ids: Tensor, window: object) -> Tensor:
    if not isinstance(window, ImageWindow):
        return ids
    carrying = ids.as_subclass(ImageIds)
    carrying.window = window
    return carrying


@contextmanager
def _looking_once(model: PreTrainedModel, window: ImageWindow) -> Iterator[None]:
    """On a CPU a tower can take longer than the language model, and all variants share it. So its output is kept."""
    owner, decoder = model.base_model, {*model.get_decoder().parameters()}
    if model.device.type != "cpu" or not hasattr(owner, "get_image_features"):
        yield
        return
    look: Callable[..., Any] = owner.get_image_features
    weights = [each for each in owner.parameters() if each not in decoder]
    tower = [(each.data_ptr(), each.is_inference() or each._version) for each in weights]

    def remembered(*args: Any, **kwargs: Any) -> Any:
        if window.seen.get("tower") != tower:
            output = look(*args, **kwargs)
            if getattr(output, "pooler_output", None) is not None:  # all that is read, and far smaller than the rest
                output = replace(output, last_hidden_state=None, hidden_states=None)
            window.seen.update(tower=tower, output=output, held=weights)  # so that no others get their addresses
        return window.seen["output"]

    vars(owner)["get_image_features"] = remembered
    try:
        yield
    finally:
        del vars(owner)["get_image_features"]
