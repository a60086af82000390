"""llama-quantize's presets, such as Q4_K_M: which type each gives each tensor. Here they only name sizes.

A preset is one type, and rules that give some tensors another. Where an importance matrix changes its choice, this is
the smaller one. tests/interop holds the table against the program.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """A tensor. `kind` is what `kind_of` says, such as "attn_v".

    shared_values: four or more query heads read each value head. large: the model is of the 70B class.
    number, count: it is this one of so many tensors of its kind.
    """

    kind: str
    inputs: int
    block: int = 0
    blocks: int = 1
    shared_values: bool = False
    large: bool = False
    experts: int = 0
    number: int = 0
    count: int = 1

    @property
    def depth(self) -> tuple[int, int]:
        """How far along it is, and of how many. Where blocks differ, the program counts tensors and not blocks."""
        if self.kind == V:
            return self.number, self.count
        return self.block if self.experts > 1 else self.number, self.blocks


def _always(place: Place) -> bool:
    return True


def _early(place: Place) -> bool:
    return place.depth[0] < place.depth[1] // 8


def _middle(place: Place) -> bool:
    at, of = place.depth
    return of // 8 <= at < 7 * of // 8


def _favoured(place: Place) -> bool:
    """The first and the last eighth of the blocks, and every third between them."""
    at, of = place.depth
    return not _middle(place) or (at - of // 8) % 3 == 2


def _eight_experts(place: Place) -> bool:
    """Attention is then a small part of the model, and gets more bits."""
    return place.experts == 8


def _shared(place: Place) -> bool:
    return place.shared_values


Rule = tuple[str, Callable[[Place], bool], str]  # for these kinds, where this holds, this type; later rules win
V, DOWN, OUT, QK, HEAD, EMBEDDINGS = (
    "attn_v",
    "ffn_down",
    "attn_output",
    "attn_q attn_k",
    "output",
    "token_embd",
)
_SHARED_V: Rule = (V, _shared, "q4_k")
_MIXTRALS_DOWN: Rule = (DOWN, lambda place: _eight_experts(place) and _favoured(place), "q4_k")


def _two_bits(wider: str) -> list[Rule]:
    return [
        (f"{V} {EMBEDDINGS}", _always, wider),
        (V, lambda place: place.shared_values or place.experts >= 4, "q4_k"),
        (DOWN, lambda place: place.number < place.blocks // 8, wider),
        (HEAD, _always, "q5_k"),
    ]


_IQ2_S = [*_two_bits("iq3_s"), (OUT, _always, "iq3_s")]
PRESETS: dict[str, tuple[str, Sequence[Rule]]] = {
    "Q8_0": ("q8_0", [(HEAD, _always, "q8_0")]),
    "Q6_K": ("q6_k", []),
    "Q5_1": ("q5_1", []),
    "Q5_K_M": ("q5_k", [(f"{V} {DOWN}", _favoured, "q6_k")]),
    "Q5_K_S": ("q5_k", []),
    "Q5_0": ("q5_0", []),
    "Q4_1": ("q4_1", []),
    "Q4_K_M": ("q4_k", [(f"{V} {DOWN}", _favoured, "q6_k")]),
    "Q4_K_S": ("q4_k", [(V, lambda place: place.number < 4, "q5_k"), (DOWN, _early, "q5_k")]),
    "Q4_0": ("q4_0", []),
    "IQ4_NL": ("iq4_nl", [(V, _shared, "q5_k")]),
    "IQ4_XS": ("iq4_xs", [(V, _shared, "q5_k")]),
    "Q3_K_L": ("q3_k", [(f"{V} {DOWN} {OUT}", _always, "q5_k")]),
    "Q3_K_M": (
        "q3_k",
        [
            (f"{V} {DOWN} {OUT}", _always, "q4_k"),
            (V, lambda place: place.number < 2, "q5_k"),
            (DOWN, lambda place: place.depth[0] < place.blocks // 16, "q5_k"),
        ],
    ),
    "IQ3_M": ("iq3_s", [(f"{V} {OUT}", _always, "q4_k"), (DOWN, _early, "q4_k"), _MIXTRALS_DOWN]),
    "Q3_K_S": ("q3_k", []),
    "IQ3_S": ("iq3_s", [_SHARED_V]),
    "IQ3_XS": ("iq3_s", [_SHARED_V, (QK, _always, "iq3_xxs"), ("ffn_gate ffn_up", _middle, "iq3_xxs")]),
    "IQ3_XXS": (
        "iq3_xxs",
        [_SHARED_V, (QK, _always, "iq2_s"), (f"{OUT} {EMBEDDINGS}", _always, "iq3_s"), (HEAD, _always, "q5_k")],
    ),
    "Q2_K": ("q2_k", [(f"{V} {DOWN} {OUT}", _always, "q3_k"), _SHARED_V]),
    "Q2_K_S": ("q2_k", [_SHARED_V, (DOWN, _early, "q4_k")]),
    "IQ2_M": ("iq2_s", _IQ2_S),
    "IQ2_S": ("iq2_xs", _IQ2_S),
    "IQ2_XS": ("iq2_xs", _two_bits("q2_k")),
    "IQ2_XXS": ("iq2_xxs", _two_bits("q2_k")),
}
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
# What takes a type's place where rows are not whole blocks of 256.
_NARROW = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
_SIMPLE = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q6_K", "Q8_0")
_WIDER_VALUES = {"q3_k": "q5_k", "q4_k": "q5_k"}
_KINDS = {
    V: r"attn_(v|qkv|kv_b)\.",
    **{kind: rf"{kind}\." for kind in ("attn_q", "attn_k", OUT, EMBEDDINGS)},
    **{kind: kind for kind in ("ffn_up", "ffn_gate", DOWN)},
    HEAD: r"^output\.",
}


def kind_of(name: str, tied: bool) -> str | None:
    """By which rules a matrix goes, from its GGUF name. None for those that the program never rounds."""
    if re.search("altup|laurel|per_layer_model_proj", name):
        return None
    kind = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name)), "other")
    return HEAD if tied and kind == EMBEDDINGS else kind


def _beside_eight_experts(preset: str, kind: str, grid: str) -> str:
    if preset.startswith("IQ2"):
        return {"attn_k": "q4_k", OUT: "q5_k"}.get(kind, grid)
    if kind == OUT:
        return PRESETS[preset][0] if preset in ("Q3_K_L", "Q2_K_S", *_SIMPLE) else "q5_k"
    return "q8_0" if kind in (V, "attn_k") else grid


def preset_grid(preset: str, place: Place) -> str | None:
    """None where the tensor stays in 16-bit floats."""
    grid, rules = PRESETS[preset]
    for kinds, applies, other in [(HEAD, _always, "q6_k"), *rules]:
        grid = other if place.kind in kinds.split() and applies(place) else grid
    if place.large and place.kind == V and not preset.startswith("IQ2"):
        grid = _WIDER_VALUES.get(grid, grid)
    if _eight_experts(place):
        grid = _beside_eight_experts(preset, place.kind, grid)
    if place.inputs % 256 and place.kind == HEAD:
        grid = "q8_0"
    elif place.inputs % 256:
        grid = "iq4_nl" if grid.startswith("iq") else _NARROW.get(grid, grid)
    return None if place.inputs % 32 else grid
