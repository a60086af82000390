"""Which tokens a model's routers send to each of its experts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.models.hooks import rows, watching
from qworkbench.models.images import ids_of
from qworkbench.models.structure.blocks import Structure
from qworkbench.models.structure.catcher import BlockInputCatcher


def routed(given: Tensor) -> Tensor:
    """The rows that an expert was really sent. Some families send every token, and zero those that were not chosen."""
    X = rows(given)
    return X[X.any(1)]


def expert_tokens(model: PreTrainedModel, structure: Structure, windows: Sequence[Sequence[int]]) -> dict[str, int]:
    """For each layer of each expert. With no experts, nothing is run."""
    counts = {layer.name: 0 for block in structure.blocks for layer in block.expert_layers}

    def observe(name: str, given: Tensor, output: Any) -> None:
        counts[name] += len(routed(given))

    if counts:
        catcher = BlockInputCatcher(model)
        with watching({name: catcher.model.get_submodule(name) for name in counts}, observe):
            for window in filter(len, windows):
                catcher.final_stream(ids_of(window))
    return counts


def tokens_in_words(name: str, counts: Mapping[str, int] | None) -> str:
    """To follow what a map says of a layer, if it is an expert's."""
    return f"<br>its router sent it {counts[name]:,} tokens" if counts and name in counts else ""


def routing_notes(counts: Mapping[str, int] | None) -> Iterator[str]:
    if by_expert := {name.rpartition(".")[0]: count for name, count in (counts or {}).items()}:
        idle = sum(not count for count in by_expert.values())
        note = f"The {len(by_expert):,} experts saw from {min(by_expert.values()):,} to {max(by_expert.values()):,}"
        yield f"{note} of these tokens each" + (f", and {idle:,} saw none." if idle else ".")
