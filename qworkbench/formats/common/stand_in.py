"""A small random model with a checkpoint's architecture and layout, on which a reader can be tried in a second.

It has each kind of block that the model has, and each way in which a layer of that kind is stored.
"""

import copy
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeVar

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from qworkbench.formats.common.spec import CheckpointSpec
from qworkbench.grids.common.activations import Rounding
from qworkbench.grids.common.qparams import QuantizedWeight, min_max_qparams
from qworkbench.grids.common.scheme import Scheme
from qworkbench.layers.embeddings import pack_embeddings
from qworkbench.layers.packed_linear import PackedLinear
from qworkbench.layers.simulation import Preparation, prepare_input
from qworkbench.models.linear import bias_of, is_conv1d, set_weight, weight_of
from qworkbench.models.loaded import shared_copy
from qworkbench.models.structure.expert_split import with_split_experts

VOCABULARY = 256
EXPERTS = 4
MOST_PARAMETERS = 50_000_000
STATIC_PEAK = 8.0  # the stand-in's activations are of size 1

Storage = tuple[Scheme | None, Rounding | None]  # a layer's grid, and the rounding of its input
Item = TypeVar("Item", bound=Mapping)
_IN_A_BLOCK = re.compile(r"(?P<stack>\D+)\.(?P<block>\d+)\.(?P<layer>.+)")
_IN_AN_EXPERT = re.compile(r"(?P<experts>.*experts)\.(?P<expert>\d+)\.(?P<layer>.+)")


@dataclass(frozen=True)
class StandIn:
    """layers: how each is stored, by its name in the stand-in. by_role: the same for "embeddings" and "head"."""

    architecture: type[PreTrainedModel]
    config: PreTrainedConfig
    layers: Mapping[str, Storage]
    by_role: Mapping[str, Scheme]
    dtype: torch.dtype

    @classmethod
    def of(cls, spec: CheckpointSpec) -> "StandIn":
        depth, layers = _layout(spec)
        sizes = (scheme.kind.super_block or scheme.group_size or 1 for scheme in spec.layers.values())
        unit = math.lcm(64, *{size for size in sizes if size <= 256})
        config = type(spec.config).from_dict(_shrunk(spec.config, unit, depth))
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = spec.tied
        by_role = {layer.role: scheme for layer, scheme in spec.layers.items() if layer.role}
        return cls(spec.architecture, config, layers, by_role, spec.dtype)

    @property
    def key(self) -> tuple[object, ...]:
        """The same for any two that build the same model."""
        return self.architecture, self.config.to_json_string(), repr(self.layers), repr(self.by_role), self.dtype

    def build(self) -> tuple[PreTrainedModel, PreTrainedModel]:
        """The model with packed layers, and the same with ordinary layers that hold the rounded weights."""
        rounded = with_split_experts(self._random_model())
        packed, modules = shared_copy(rounded), dict(rounded.named_modules())
        for name, (scheme, rounding) in self.layers.items():
            if scheme and (layer := modules.get(name)):
                weight = self._round(layer, scheme)
                packed.set_submodule(name, PackedLinear(weight, bias_of(layer), is_conv1d(layer)))
                set_weight(layer, weight.dequantize().to(self.dtype))
                for model in (packed, rounded) if rounding else ():
                    prepare_input(model.get_submodule(name), Preparation(rounding=rounding))
        by_role = {"embeddings": rounded.get_input_embeddings(), "head": rounded.get_output_embeddings()}
        weights = {role: self._round(by_role[role], scheme) for role, scheme in self.by_role.items()}
        pack_embeddings(packed, weights.get("embeddings"), weights.get("embeddings" if self._tied else "head"))
        for role, weight in weights.items():
            by_role[role].weight.data = (
                weight.dequantize().to(self.dtype).float()
            )  # the same Parameter, so a tied head follows
        return packed, rounded

    @property
    def _tied(self) -> bool:
        return self.config.tie_word_embeddings

    def _random_model(self) -> PreTrainedModel:
        """Its weights are large enough for every layer to matter, and exact in the checkpoint's dtype."""
        with torch.device("meta"):
            if self.architecture(copy.deepcopy(self.config)).num_parameters() > MOST_PARAMETERS:
                raise ValueError("it cannot be made small")
        model = self.architecture._from_config(copy.deepcopy(self.config), dtype=self.dtype).eval().float()
        spread = self.config.get_text_config().hidden_size ** -0.5
        for parameter in model.requires_grad_(False).parameters():
            noise = torch.randn_like(parameter)
            parameter.copy_((spread * noise if parameter.dim() > 1 else parameter + 0.1 * noise).to(self.dtype))
        return model

    def _round(self, layer: torch.nn.Module, scheme: Scheme) -> QuantizedWeight:
        W = weight_of(layer)
        scheme = replace(scheme, group_size=scheme.group_size and math.gcd(scheme.group_size, W.shape[1]))
        weight = min_max_qparams(W, scheme, self.dtype).round(W)
        return replace(weight, order=torch.randperm(W.shape[1])) if scheme.scattered else weight


def _layout(spec: CheckpointSpec) -> tuple[int, dict[str, Storage]]:
    """How many blocks the stand-in needs, and how each of their layers is stored."""
    stored: dict[str, Storage] = dict.fromkeys(spec.floats, (None, None))
    for layer, scheme in spec.layers.items():
        rounding = spec.roundings.get(layer.name)
        stored[layer.name] = scheme, replace(rounding, peak=STATIC_PEAK) if rounding and rounding.peak else rounding
    found = [match for name in stored if (match := _IN_A_BLOCK.fullmatch(name))]
    stack = next((match["stack"] for match in found if stored[match[0]][0]), None)  # and not a vision tower's
    text = spec.config.get_text_config()
    blocks: list[dict[str, Storage]] = [{} for _ in range(text.num_hidden_layers)]
    for match in found:
        if match["stack"] == stack:
            blocks[int(match["block"])][match["layer"]] = stored[match[0]]

    blocks, types = [*map(_with_few_experts, blocks)], getattr(text, "layer_types", None) or [None] * len(blocks)
    kinds = [(kind, frozenset(block)) for kind, block in zip(types, blocks, strict=True)]
    waiting = {kind: [*_varied(b for k, b in zip(kinds, blocks, strict=True) if k == kind)] for kind in set(kinds)}
    layers, depth = dict[str, Storage](), 0
    while any(waiting.values()) or depth < min(2, len(blocks)):
        chosen = waiting[kinds[depth]].pop(0) if waiting[kinds[depth]] else blocks[depth]
        layers |= {f"{stack}.{depth}.{name}": storage for name, storage in chosen.items()}
        depth += 1
    return depth, layers


def _with_few_experts(block: Mapping[str, Storage]) -> dict[str, Storage]:
    experts: dict[str, dict[tuple[str, str], Storage]] = {}
    others = {}
    for name, storage in block.items():
        if match := _IN_AN_EXPERT.fullmatch(name):
            experts.setdefault(match["expert"], {})[match["experts"], match["layer"]] = storage
        else:
            others[name] = storage
    varied = [*_varied(experts[number] for number in sorted(experts, key=int))]
    for index in range(EXPERTS if varied else 0):
        others |= {f"{path}.{index}.{name}": each for (path, name), each in varied[index % len(varied)].items()}
    return dict(sorted(others.items()))


def _varied(layouts: Iterable[Item]) -> Iterator[Item]:
    """The first, and each later one that stores some layer in a way not yet seen."""
    seen: set[object] | None = None
    for layout in layouts:
        if seen is None or not seen >= set(layout.items()):
            seen = set(chain(seen or (), layout.items()))
            yield layout


def _shrunk(config: PreTrainedConfig, unit: int, depth: int) -> dict[str, Any]:
    """Widths go down to a multiple of `unit`. Heads get fewer but no narrower, since rope's settings depend on that."""
    settings, text = config.to_dict(), config.get_text_config()
    parts = {
        name: _shrunk(part, unit, depth) if part is text else _shrunk(part, 16, 1)
        for name in config.sub_configs
        if isinstance(part := getattr(config, name, None), PreTrainedConfig)
    }
    if not isinstance(getattr(config, "hidden_size", None), int):
        return settings | parts
    blocks = getattr(config, "num_hidden_layers", None) or settings.get("depth", depth)
    heads = getattr(config, "num_attention_heads", None) or settings.get("num_heads", 1)
    width = min(config.hidden_size, math.lcm(unit, settings.get("head_dim") or config.hidden_size // heads))

    def fewer(count: int) -> int:
        return math.ceil(count * width / config.hidden_size)

    def changed(key: str, value: Any) -> Any:
        if key == "per_layer_config" and value:
            return {at: {k: changed(k, v) for k, v in own.items()} for at, own in value.items() if int(at) < depth}
        if isinstance(value, list):
            return [changed(key, item) for item in value[: depth if len(value) == blocks else None]]
        if type(value) is not int:
            return value
        for pattern, new in (
            (r"^(hidden_size|n_embd|d_model)$", width),
            (r"^(num_hidden_layers|n_layers?|num_layers|depth)$", depth),
            (r"^num_kv_shared_layers$", max(0, value - (blocks - depth))),  # the last so many
            (r"^vocab_size", min(value, VOCABULARY)),
            (r"^(bos|eos|pad)_token_id$", value % VOCABULARY),
            (r"^n_inner$", fewer(value)),
            (r"intermediate_size|^ffn_dim$|_lora_rank$", min(value, 2 * unit)),
            (r"^(num|n)_(local_|routed_)?experts$", min(value, EXPERTS)),
            (r"experts_per_tok|^top_k_experts$", min(value, 2)),
            (r"n_groups?$|^topk_group$", 1),
            (r"key_value_heads$", math.gcd(fewer(value), fewer(heads))),
            (r"_heads?$", fewer(value)),
        ):
            if re.search(pattern, key):
                return new
        return value

    return {key: changed(key, value) for key, value in settings.items()} | parts
