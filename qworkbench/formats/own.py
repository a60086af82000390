"""Our own layout, for what no standard format holds: every grid, and all that a variant simulates.

transformers only warns of a `quant_method` that it does not know, and goes on with random weights. So the tensors
are in files of another name, where it finds no weights at all and stops.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.core import record
from qworkbench.core.errors import CheckpointError, first_line
from qworkbench.core.files import read_json
from qworkbench.formats.common.format import FORMATS
from qworkbench.formats.common.packed import PackedFormat
from qworkbench.formats.common.shards import needed_file, read_shard
from qworkbench.formats.common.spec import CheckpointSpec, simulate, simulation_of
from qworkbench.formats.common.stored_weight import tensors_of, weight_from
from qworkbench.grids.common.activations import Rounding
from qworkbench.grids.common.packing import words_for
from qworkbench.grids.common.qparams import QuantizedWeight
from qworkbench.grids.common.scheme import Scheme
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.loading.placement import LoadOptions
from qworkbench.models.loading.source import Source
from qworkbench.models.structure.blocks import Layer

LAYOUT_VERSION = 2  # `stored_weight` reads version 1 too
SIMULATION = "simulation"  # the stem of the two files that say how the model runs


class Own(PackedFormat):
    name = "qworkbench"
    summary = "Our own layout, which holds every variant. Only qworkbench reads it"
    markers = ("codes",)
    stem = "qworkbench"
    rank, scatters = 30, True

    def unheld(self, spec: CheckpointSpec) -> list[str]:
        return []

    def is_usual(self, spec: CheckpointSpec) -> bool:
        return True

    def why_chosen(self, spec: CheckpointSpec) -> list[str]:
        return ["No standard format holds this variant, so it is saved in our own layout, for qw.load alone."]

    def write_weights(self, loaded: LoadedModel, spec: CheckpointSpec, folder: Path, hidden: bool = False) -> None:
        super().write_weights(loaded, spec, folder)
        if spec.simulations:
            write_simulation(loaded.model, folder)

    def read(self, source: Source, config: dict[str, Any], options: LoadOptions) -> LoadedModel:
        check_version(source, config)
        loaded = super().read(source, config, options)
        if config.get("simulates"):
            read_simulation(source, loaded.model)
        return loaded

    def layer_bytes(self, layer: Layer, scheme: Scheme, dtype: torch.dtype) -> int:
        groups, kind = scheme.groups(layer.inputs), scheme.kind
        scale = (kind.scale_dtype or dtype).itemsize
        zero = 0 if scheme.symmetric else scale if kind.offsets or scheme.float_zeros else 1
        steps = (4 if kind.offsets else 2) * layer.inputs // kind.super_block if kind.super_block else 0
        codes = 4 * words_for(layer.inputs // kind.dim, scheme.code_bits)
        return layer.outputs * (codes + groups * (scale + zero) + steps) + 8 * kind.has_unit

    def config(self, spec: CheckpointSpec) -> dict[str, Any]:
        members: dict[Scheme, list[str]] = {}
        for layer, scheme in spec.layers.items():
            members.setdefault(scheme, []).append(layer.name)
        return {
            "quant_method": self.name,
            "version": LAYOUT_VERSION,
            "groups": [{"scheme": asdict(scheme), "layers": names} for scheme, names in members.items()],
            "simulates": spec.simulations,
        }

    def encode(self, weight: QuantizedWeight, rounding: Rounding | None = None) -> dict[str, Tensor]:
        return tensors_of(weight)

    def decode(self, layer: Layer, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> QuantizedWeight:
        schemes = [Scheme(**group["scheme"]) for group in config["groups"] if layer.name in group["layers"]]
        if not schemes:
            raise ValueError("no group of the config covers it")
        return weight_from(schemes[0], tensors, layer.inputs)


def check_version(source: Source, config: Mapping[str, Any]) -> None:
    if (version := config.get("version")) not in range(1, LAYOUT_VERSION + 1):
        raise CheckpointError(
            f"{source.name} is in version {version} of our layout, and this release reads up to {LAYOUT_VERSION}.",
            "Upgrade qworkbench.",
        )


def write_simulation(model: PreTrainedModel, folder: Path) -> None:
    writer = record.Writer()
    (folder / f"{SIMULATION}.json").write_text(json.dumps(writer.write(simulation_of(model))), encoding="utf-8")
    save_file(writer.tensors, folder / f"{SIMULATION}.safetensors")


@torch.no_grad()
def read_simulation(source: Source, model: PreTrainedModel) -> None:
    path, tensors = needed_file(source, f"{SIMULATION}.json"), needed_file(source, f"{SIMULATION}.safetensors")
    try:
        simulate(model, record.read(read_json(path), read_shard(tensors)))
        model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=model.device))  # a misfit shows only in use
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        raise CheckpointError(
            f"{path} is damaged, or from a later release: {first_line(error)}.", "Copy it again, or upgrade qworkbench."
        ) from error


FORMATS.add(Own())
