"""A model with its tokenizer, and the cheap copies that keep the original safe."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qworkbench.core.errors import ModelError, SettingError, whole_number
from qworkbench.hardware.memory_maps import release_pages
from qworkbench.models.loading.source import Source, has_vision
from qworkbench.models.offload import apply_offload, bring, offload_of, set_offload
from qworkbench.models.structure.bases import Bases


@dataclass(frozen=True)
class LoadedModel:
    """`name` is a hub id or a folder's name; `folder` is where it was read from, if that is local."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    name: str
    stored_dtype: torch.dtype
    folder: Path | None = None
    trusted: bool = False  # whether the user lets its own code run
    bases: Bases | None = field(default_factory=Bases)  # None: it was transformed, and the record is not at hand
    location: str | None = None  # the hub id or folder that would give this very model again
    load_seconds: float | None = None  # None: it was not read from files
    max_memory: int | None = None  # the most that the user lets this process hold on the device
    source: Source | None = None  # whose other files go with it into a checkpoint
    unused: Mapping[str, torch.Tensor] = field(default_factory=dict)  # its source's tensors that it does not run
    base: str | None = None  # the name of the model that an adapter was merged into
    adapter: Source | None = None  # that adapter's files, if it was read from any; `source` is then the base's
    given_processor: Any = None  # for images, in place of its source's
    kept: list[Any] = field(default_factory=list, init=False, compare=False)  # its decoder, between turns

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "kept": []}  # a decoder holds addresses, which mean nothing in a copy

    @property
    def context(self) -> int | None:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)

    @property
    def processor(self) -> Any:
        """transformers' processor, which turns images into the model's inputs."""
        if not has_vision(self.model.config):
            raise ModelError(f"{self.name} has no vision tower, so it cannot be shown an image.", "Give only text.")
        if self.given_processor is not None:
            return self.given_processor
        if self.source is None:
            raise ModelError(f"{self.name} has no processor for images.", "Write Study(model, tokenizer=processor).")
        return self.source.processor

    @property
    def vocabulary(self) -> int:
        return vocabulary_of(self.model)

    @property
    def stored_bytes(self) -> int:
        """The float parameters as a checkpoint holds them. Tied ones count once."""
        return sum(p.numel() for p in self.model.parameters()) * self.stored_dtype.itemsize

    def window_length(self, usual: int, asked: int | None = None) -> int:
        """The length that was asked for, checked; or else the usual one, cut to the model's context."""
        if asked is None:
            return min(usual, self.context or usual)
        length = whole_number("seq_len", asked, 2)
        if self.context and length > self.context:
            raise SettingError(
                f"seq_len is {length}, and {self.name} reads at most {self.context} tokens.",
                f"Give {self.context} or less.",
            )
        return length

    def check_comparable(self, other: "LoadedModel") -> None:
        """Two models' predictions can be compared only if their token ids mean the same."""
        ours, theirs = self.tokenizer.get_vocab().items(), other.tokenizer.get_vocab().items()
        # Some tokenizer classes add a special token when they are loaded, which changes no other id.
        if not (ours <= theirs or theirs <= ours) or other.vocabulary != self.vocabulary:
            raise ModelError(
                f"{other.name} and {self.name} have different vocabularies, so they cannot be compared.",
                "Compare a variant with the model that it was made from.",
            )

    def has_same_norms(self, other: "LoadedModel") -> bool:
        """Quantizing leaves gains and biases alone, but for their dtype. Scaling and rotating do not."""
        theirs = dict(other.model.named_parameters())
        return all(
            (theirs[name].to(ours) - ours).norm() <= 0.01 * ours.norm()
            for name, ours in self.model.named_parameters()
            if ours.dim() == 1 and name in theirs and theirs[name].shape == ours.shape
        )


def vocabulary_of(model: PreTrainedModel) -> int:
    embeddings = model.get_input_embeddings()
    return getattr(embeddings, "num_embeddings", None) or len(embeddings.weight)


def shared_copy(model: PreTrainedModel, *, for_gradients: bool = False) -> PreTrainedModel:
    """New modules and new Parameters over the same storage, which costs no memory.

    Layers of the copy can be hooked, replaced, moved or cast, and the original stays as it was. Sharing
    the Parameters themselves would not do: `.to()` changes a Parameter in place.
    Gradients cannot pass tensors that were made in inference mode, so `for_gradients` copies those.
    """

    def alias(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone() if for_gradients and tensor.is_inference() else tensor.detach()

    shared: dict[int, object] = {id(buffer): alias(buffer) for buffer in model.buffers()}
    shared |= {id(p): nn.Parameter(alias(p), requires_grad=False) for p in model.parameters()}
    if not isinstance(model, PreTrainedModel):  # a block goes on reading its model's config
        shared |= {id(part.config): part.config for part in model.modules() if "config" in vars(part)}
    return copy.deepcopy(model, shared).eval()


def working_copy(block: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """A copy of a block that is all on `device`, wherever it is kept."""
    block = shared_copy(block)
    set_offload(block, None)
    bring(block, device, dtype)
    release_pages()
    return block


def moved_copy(model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    """A copy on `device`. Only parameters are cast: buffers such as rope's frequencies need float32.

    Streamed blocks stay in their files. Blocks on other GPUs stay there, unless the model itself changes device.
    """
    moved, apart = shared_copy(model), set[nn.Module]()
    for block in moved.modules():
        if (offload := offload_of(block)) and offload.streamed:
            set_offload(block, replace(offload, device=device, dtype=dtype))
        elif offload:
            set_offload(block, replace(offload, dtype=dtype) if device == model.device else None)
            apply_offload(block)
        apart.update(block.modules() if offload_of(block) else ())
    modules = [module for module in moved.modules() if module not in apart]
    replacements: dict[int, nn.Parameter] = {}
    slots = [(m, name, p) for m in modules for name, p in m.named_parameters(recurse=False)]
    for module, name, old in slots:
        if id(old) not in replacements:  # tied weights stay tied
            data = old.to(device, dtype if old.is_floating_point() else old.dtype)
            replacements[id(old)] = nn.Parameter(data, requires_grad=False)
        setattr(module, name, replacements[id(old)])
    for module in modules:
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))
    moved.config.dtype = dtype
    return moved
