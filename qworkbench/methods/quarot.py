"""QuaRot (Ashkboos et al., 2024): rotate the residual stream, so that no channel stands out any more.

A norm with a gain of 1 commutes with a rotation S. So once each gain is moved into the layers that read
it, the embeddings can write h S in place of h, every reader takes W S, every writer gives Sᵀ W, and the
model computes what it did. Each head's values are rotated likewise. All that is folded into the weights.

Three more rotations cannot be folded, and have to run with the model ("online"): of the MLP's hidden
units, across the attention's heads, and of queries and keys after rope.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.layers.simulation import Preparation, prepare_attention, prepare_input
from qworkbench.methods.common.block_edit import BlockEdit, Probe, set_parameter
from qworkbench.methods.common.hadamard import (
    has_hadamard,
    keeping_the_mean,
    mixing,
    random_orthogonal,
    random_rotation,
)
from qworkbench.methods.common.method import METHODS, RotationMethod, seed_setting, setting
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.loading.source import has_vision
from qworkbench.models.structure.basis import Basis, OnPart, Scaling
from qworkbench.models.structure.blocks import Structure
from qworkbench.models.structure.folds import Fold, gain_offset


def can_rotate(structure: Structure) -> bool:
    """Every linear group has to read the stream through a norm, or add to it directly."""
    groups = [group for block in structure.blocks for group in block.outline]
    unknown = structure.unsupported or any(block.routed and not block.mixture for block in structure.blocks)
    return not unknown and all(group.norm or group.writes_stream for group in groups)


@METHODS.add
@dataclass(frozen=True)
class QuaRot(RotationMethod):
    name = "quarot"
    summary = "Rotate the residual stream, which spreads outliers over all channels"
    paper = "Ashkboos et al., 2024"

    rotation: str = setting(
        "hadamard",
        "Rotation",
        "A Hadamard matrix with random signs, or any orthogonal one",
        choices=("hadamard", "random"),
    )
    online_rotations: bool = setting(
        False, "Online rotations", "Also those that must run with the model. No standard format holds them"
    )
    seed: int = seed_setting()

    @property
    def simulations(self) -> list[str]:
        return ["online rotations"] if self.online_rotations else []

    def conflicts(self, loaded: LoadedModel, structure: Structure) -> Iterator[str]:
        if not can_rotate(structure):
            yield (
                "'quarot' needs blocks whose layers all read the residual stream through a norm or add to it "
                "directly, and this model's do not. Leave it out."
            )
        if has_vision(loaded.model.config):
            yield (
                "'quarot' would turn the language model away from what its vision tower writes. Leave it out, or give "
                "Study the language model alone, as AutoModelForCausalLM loads it."
            )

    def notices(self, loaded: LoadedModel, structure: Structure) -> Iterator[str]:
        if not has_hadamard(structure.width):
            yield f"No Hadamard matrix of size {structure.width} is at hand, so part of the rotation is random."

    def start(self, model: PreTrainedModel, structure: Structure) -> "Rotator":
        return Rotator(model, structure, self)


class Rotator:
    def __init__(self, model: PreTrainedModel, structure: Structure, method: QuaRot) -> None:
        hadamard, self._online = method.rotation == "hadamard", method.online_rotations
        self._model = model
        self._structure = structure
        self.generator = torch.Generator().manual_seed(method.seed)
        self.stream = (random_rotation if hadamard else random_orthogonal)(structure.width, self.generator)
        if any(isinstance(module, nn.LayerNorm) for module in model.modules()):
            self.stream = keeping_the_mean(self.stream, structure.width)
        self._head = mixing(structure.head_size, self.generator)

    def rotated_embeddings(self) -> dict[str, Tensor]:
        """New values for the embeddings, the last norm and the head, by parameter name."""
        model, width = self._model, self._structure.width
        blocks = tuple(f"{block.path}." for block in self._structure.blocks)
        outside = {name: module for name, module in model.named_modules() if not f"{name}.".startswith(blocks)}
        tensors = {}
        for name, module in outside.items():
            own = {key: p.detach().float() for key, p in module.named_parameters(name, recurse=False)}
            if isinstance(module, nn.Embedding) and module.embedding_dim == width:
                tensors[f"{name}.weight"] = self.stream.apply(own[f"{name}.weight"])
            elif module is model.get_output_embeddings():
                head, W = name, own[f"{name}.weight"]
            elif f"{name}.weight" in own and own[f"{name}.weight"].shape == (width,):
                norm, last = name, own
        tensors |= last
        tensors[f"{head}.weight"] = self._absorb(tensors, norm, gain_offset(outside[norm])).reader(W)
        return tensors

    def install_embeddings(self, tensors: dict[str, Tensor]) -> None:
        """The head has absorbed a gain that the embeddings have not, so they can no longer be one matrix."""
        self._model.config.tie_word_embeddings = False
        for name, tensor in tensors.items():
            set_parameter(self._model, name, tensor)

    def rotate_block(self, edit: BlockEdit, before: Probe) -> None:
        folds = edit.folds(before, self._structure.head_size)
        values = [fold for fold in folds if self._can_rotate(edit, fold, before)]
        readers: dict[str, Basis] = {}  # parallel branches may share one norm
        for group in edit.block.outline:
            if group.norm and group.norm not in readers:
                offset = gain_offset(edit.module.get_submodule(group.norm))
                readers[group.norm] = self._absorb(edit.tensors, group.norm, offset)
            for layer in group.layers:
                if group.norm:
                    edit.change_input(layer, readers[group.norm])
                else:
                    edit.change_output(layer, self.stream)
        for fold in values:
            self._rotate_values(edit, fold)
        if self._online:
            self._add_online_rotations(edit)

    def _add_online_rotations(self, edit: BlockEdit) -> None:
        size, attention = self._structure.head_size, edit.block.attention
        for layer in (group.layers[0] for group in edit.block.linear_groups if group.writes_stream):
            stride = size if layer.projection.startswith(f"{attention}.") else 1
            rotation = mixing(layer.inputs // stride, self.generator, stride)
            # The layer's input stays in its basis and is rotated on the way in, so there is no change to record.
            edit.set_weight(layer, rotation.reader(edit.weight(layer)))
            prepare_input(edit.module.get_submodule(layer.projection), Preparation(rotation))
        prepare_attention(edit.module.get_submodule(attention), Preparation(self._head))

    def _absorb(self, tensors: dict[str, Tensor], norm: str, offset: float) -> Basis:
        """Set a norm's gain to 1, and return the basis in which its readers then get their input."""
        gain = tensors[f"{norm}.weight"] + offset
        basis = Basis((Scaling(gain),)).then(self.stream)
        tensors[f"{norm}.weight"] = torch.full_like(gain, 1 - offset)
        if f"{norm}.bias" in tensors:
            tensors[f"{norm}.bias"] = basis.apply(tensors[f"{norm}.bias"])
        return basis

    def _can_rotate(self, edit: BlockEdit, fold: Fold, probe: Probe) -> bool:
        """A gate on the attention's output lets a scale through, but not a rotation."""
        if not fold.is_value:
            return False
        self._rotate_values(trial := edit.copy(), fold)
        return trial.keeps_function(probe)

    def _rotate_values(self, edit: BlockEdit, fold: Fold) -> None:
        """One rotation serves all heads, so it does not matter which query heads share which values."""
        edit.change_output(edit.layer(fold.producer), Basis((OnPart(fold.rows.unique(), self._head),)))
        for layer in fold.linear_group.layers:
            edit.change_input(layer, self._head)
