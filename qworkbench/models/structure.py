"""What a model is made of: blocks, their stages, and their layers. `finding` works it out."""

from dataclasses import dataclass
from functools import cached_property

from qworkbench.recipe.patterns import one_layer

PROBE_TOKENS = 8
STEERING = ("router", "gate", "shared_expert_gate", "in_proj_a", "in_proj_b")


@dataclass(frozen=True)
class Layer:
    """`name` is its path in the model, and `projection` its path in its block.

    `end` is "embeddings" or "head" for those two, which lie outside the blocks.
    """

    name: str
    projection: str
    outputs: int
    inputs: int
    conv1d: bool
    end: str | None = None

    @property
    def size(self) -> int:
        return self.outputs * self.inputs

    @property
    def steers(self) -> bool:
        """Routers and the narrow gates of linear attention are tiny, and a slip in them is costly. They stay float."""
        return self.projection.rpartition(".")[2] in STEERING


@dataclass(frozen=True)
class Branch:
    """A child of a block, such as its attention. It returns a tensor, or one with `extra_outputs` after it."""

    name: str
    extra_outputs: int | None


@dataclass(frozen=True)
class Stage:
    """Layers that read one input, such as q, k and v. They share a Hessian, and are solved together.

    ends: the branch whose output is simply this stage's, if there is one.
    writes_stream: whether that output is added to the residual stream as it is.
    norm: the norm whose output is this stage's input, if there is one.
    """

    layers: tuple[Layer, ...]
    norm: str | None = None
    ends: Branch | None = None
    writes_stream: bool = False


@dataclass(frozen=True)
class Block:
    """`stages` are in the order in which they run, and see every token.

    `routed` has the stages of experts, which see only some: first those that read the stream, then those that follow.
    `mixture` sees their branch as a whole: one stage of all that read its norm, and one of all that end it.
    """

    path: str
    stages: tuple[Stage, ...]
    routed: tuple[tuple[Stage, ...], ...] = ()
    mixture: tuple[Stage, ...] = ()

    @property
    def layers(self) -> list[Layer]:
        return [layer for stage in self.stages for layer in stage.layers]

    @property
    def expert_layers(self) -> list[Layer]:
        return [layer for wave in self.routed for stage in wave for layer in stage.layers]

    @property
    def all_layers(self) -> list[Layer]:
        return [*self.layers, *self.expert_layers]

    @property
    def outline(self) -> tuple[Stage, ...]:
        """The stages as a change of basis sees them, with a mixture of experts as one wide MLP."""
        within = {layer for stage in self.mixture for layer in stage.layers}
        return (*(stage for stage in self.stages if stage.layers[0] not in within), *self.mixture)

    @property
    def attention(self) -> str:
        """The child of the block that holds its first stage."""
        return self.stages[0].layers[0].projection.split(".")[0]


@dataclass(frozen=True)
class Structure:
    """`unsupported` names the weight matrices in blocks that cannot be quantized."""

    blocks: tuple[Block, ...]
    unsupported: tuple[str, ...]
    width: int
    head_size: int

    @cached_property
    def dense_layers(self) -> dict[str, Layer]:
        """Those that see every token. Views of single layers go by these."""
        return {layer.name: layer for block in self.blocks for layer in block.layers}

    @cached_property
    def layers(self) -> dict[str, Layer]:
        """Those that can be quantized: with the experts', and without those that steer."""
        return {layer.name: layer for stage in self.all_stages for layer in stage.layers if not layer.steers}

    @cached_property
    def all_stages(self) -> list[Stage]:
        return [stage for block in self.blocks for wave in (block.stages, *block.routed) for stage in wave]

    @cached_property
    def layout(self) -> tuple[dict[str, str], ...]:
        return tuple({layer.projection: layer.name for layer in block.layers} for block in self.blocks)

    def layer(self, pattern: str) -> Layer:
        return self.dense_layers[one_layer(pattern, self.dense_layers)]

    @property
    def widest_input(self) -> int:
        return max((layer.inputs for layer in self.layers.values()), default=self.width)
