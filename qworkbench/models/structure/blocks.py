"""What a model is made of: blocks, their stages, and their layers. `finding` works it out."""

from dataclasses import dataclass
from functools import cached_property

from qworkbench.models.structure.patterns import one_layer

PROBE_TOKENS = 8
STREAM_MIXERS = ("modality_router", "prediction_coefs", "correction_coefs")  # Gemma 3n's, a few numbers wide
ROUTERS_AND_GATES = ("router", "gate", "shared_expert_gate", "in_proj_a", "in_proj_b", *STREAM_MIXERS)


def is_router_or_gate(name: str) -> bool:
    return name.rpartition(".")[2] in ROUTERS_AND_GATES or name.endswith("router.proj")


@dataclass(frozen=True)
class Layer:
    """`name` is its path in the model, and `projection` its path in its block.

    `role` is "embeddings" or "head" for those two, which lie outside the blocks.
    """

    name: str
    projection: str
    outputs: int
    inputs: int
    conv1d: bool
    role: str | None = None

    @property
    def size(self) -> int:
        return self.outputs * self.inputs

    @property
    def is_router_or_gate(self) -> bool:
        """Routers and the narrow gates of linear attention are tiny, and a slip in them is costly. They stay float."""
        return is_router_or_gate(self.projection)


@dataclass(frozen=True)
class Branch:
    """A child of a block, such as its attention. It returns a tensor, or one with `extra_outputs` after it."""

    name: str
    extra_outputs: int | None


@dataclass(frozen=True)
class LinearGroup:
    """Layers that read one input, such as q, k and v. They share a Hessian, and are solved together.

    branch: the branch whose output is simply this stage's, if there is one.
    writes_stream: whether that output is added to the residual stream as it is.
    norm: the norm whose output is this stage's input, if there is one.
    """

    layers: tuple[Layer, ...]
    norm: str | None = None
    branch: Branch | None = None
    writes_stream: bool = False


@dataclass(frozen=True)
class Block:
    """`linear_groups` are in the order in which they run, and see every token.

    `routed` has the stages of experts, which see only some: first those that read the stream, then those that follow.
    `mixture` sees their branch as a whole: one stage of all that read its norm, and one of all that end it.
    """

    path: str
    linear_groups: tuple[LinearGroup, ...]
    routed: tuple[tuple[LinearGroup, ...], ...] = ()
    mixture: tuple[LinearGroup, ...] = ()

    @property
    def layers(self) -> list[Layer]:
        return [layer for linear_group in self.linear_groups for layer in linear_group.layers]

    @property
    def expert_layers(self) -> list[Layer]:
        return [layer for wave in self.routed for linear_group in wave for layer in linear_group.layers]

    @property
    def all_layers(self) -> list[Layer]:
        return [*self.layers, *self.expert_layers]

    @property
    def outline(self) -> tuple[LinearGroup, ...]:
        """The stages as a change of basis sees them, with a mixture of experts as one wide MLP."""
        within = {layer for linear_group in self.mixture for layer in linear_group.layers}
        return (
            *(linear_group for linear_group in self.linear_groups if linear_group.layers[0] not in within),
            *self.mixture,
        )

    @property
    def attention(self) -> str:
        """The child of the block that holds its first stage."""
        return self.linear_groups[0].layers[0].projection.split(".")[0]


@dataclass(frozen=True)
class Structure:
    """`unsupported` names the weight matrices in blocks that cannot be quantized."""

    blocks: tuple[Block, ...]
    unsupported: tuple[str, ...]
    width: int
    head_size: int

    @cached_property
    def dense_layers(self) -> dict[str, Layer]:
        """Those that see every token."""
        return {layer.name: layer for block in self.blocks for layer in block.layers}

    @cached_property
    def viewed_layers(self) -> dict[str, Layer]:
        """Those and the experts', block by block. Views of single layers go by these."""
        return {layer.name: layer for block in self.blocks for layer in block.all_layers}

    @cached_property
    def layers(self) -> dict[str, Layer]:
        """Those that can be quantized: with the experts', and without those that steer."""
        return {
            layer.name: layer
            for linear_group in self.all_linear_groups
            for layer in linear_group.layers
            if not layer.is_router_or_gate
        }

    @cached_property
    def all_linear_groups(self) -> list[LinearGroup]:
        return [
            linear_group
            for block in self.blocks
            for wave in (block.linear_groups, *block.routed)
            for linear_group in wave
        ]

    @cached_property
    def layout(self) -> tuple[dict[str, str], ...]:
        return tuple({layer.projection: layer.name for layer in block.all_layers} for block in self.blocks)

    def layer(self, pattern: str) -> Layer:
        return self.viewed_layers[one_layer(pattern, self.viewed_layers)]

    @property
    def widest_input(self) -> int:
        return max((layer.inputs for layer in self.layers.values()), default=self.width)
