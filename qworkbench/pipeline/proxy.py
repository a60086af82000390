"""The quick quantization from which a budget or a size learns each layer's sensitivity."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from transformers import PreTrainedModel

from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.calibration import at_most
from qworkbench.data.calibration_set import Calibration
from qworkbench.formats.common.spec import Contents
from qworkbench.grids import Scheme
from qworkbench.hardware.process_group import process_group
from qworkbench.layers.embeddings import is_plain, is_tied, name_of
from qworkbench.models.loaded import LoadedModel, shared_copy
from qworkbench.models.structure.bases import Bases
from qworkbench.models.structure.blocks import Layer, Structure
from qworkbench.models.structure.catcher import BlockInputCatcher, batches
from qworkbench.pipeline.distortion import distortions
from qworkbench.pipeline.embeddings import head_statistics, quantize_embeddings
from qworkbench.pipeline.sensitivity import estimate_sensitivity
from qworkbench.pipeline.sequential import SequentialPipeline
from qworkbench.planning.budget import PROXY_BITS, PROXY_TOKENS, traced_windows
from qworkbench.planning.embeddings import table_layers, table_scheme
from qworkbench.planning.planner import make_plan
from qworkbench.planning.size import Loss, Unit
from qworkbench.recipe import Recipe

# So few tokens say little of any one expert, and it may have seen none. So this much of it is the mean of its kind.
EXPERT_PRIOR = 0.25


@dataclass(frozen=True)
class Sensitivities:
    """By name, the `kl` that each layer causes by itself on the proxy's scheme for it.

    The embeddings and the head are there by their own names, even if they are tied.
    """

    kl: Mapping[str, float]
    schemes: Mapping[str, Scheme]
    _distortions: dict[tuple[Layer, Scheme], float] = field(default_factory=dict)

    def on_other_grids(self, loaded: LoadedModel, units: Sequence[Unit], report: OnProgress) -> Loss:
        """From a layer and one of its unit's schemes, to the KL that it would cause there."""
        known, head = self._distortions, name_of(loaded.model, loaded.model.get_output_embeddings())
        tied = is_tied(loaded.model) and not any(unit.layers[0].role == "head" for unit in units)
        wanted = {
            layer: new
            for unit in units
            for layer in unit.layers
            if (
                new := [
                    s for s in dict.fromkeys([self.schemes[layer.name], *unit.schemes]) if s and (layer, s) not in known
                ]
            )
        }
        found = distortions(loaded, wanted, lambda done: report(Progress("Trying grids", 100 * done, 100, "%")))
        known.update(zip(found, _agreed([*found.values()]), strict=True))

        def loss(layer: Layer, scheme: Scheme) -> float:
            kl = self.kl[layer.name] + (self.kl[head] if tied and layer.role else 0)
            return kl * known[layer, scheme] / max(known[layer, self.schemes[layer.name]], 1e-30)

        return loss


def proxy_sensitivities(
    proxy: Recipe,
    corrected: bool,
    with_tables: bool,
    original: LoadedModel,
    structure: Structure,
    calibration: Calibration,
    report: OnProgress,
) -> Sensitivities:
    """Only calibration text is used, so the choice of widths owes nothing to the text that judges it."""
    little, blocks = at_most(calibration, PROXY_TOKENS), len(structure.blocks)
    plan = make_plan(proxy, original, structure, little, None)
    plan.check()
    pipeline = SequentialPipeline(original, structure, plan, little if proxy.calibrated else None)
    pipeline.prepare(report)
    for index in range(blocks):

        def tick(fraction: float, done: int = index) -> None:
            report(Progress(f"Trying {proxy.bits} bits", done + fraction, blocks, "blocks"))

        pipeline.quantize_block(index, tick)
    variant, windows = pipeline.loaded, traced_windows(calibration.windows)
    bases = variant.bases or Bases()
    schemes = _table_schemes(plan.recipe, original.model) if with_tables else {}
    tables = _with_tables(original, schemes, little, report) if schemes else None
    sensitivities = estimate_sensitivity(
        original.model, variant.model, bases, plan.layers, windows, report, corrected=corrected, tables=tables
    )
    for block in structure.blocks:
        for kind in {layer.projection.rpartition(".")[2] for layer in block.expert_layers}:
            names = [la.name for la in block.expert_layers if la.name.endswith(f".{kind}") and la.name in sensitivities]
            mean = sum(sensitivities[name] for name in names) / max(1, len(names))
            sensitivities |= {name: (1 - EXPERT_PRIOR) * sensitivities[name] + EXPERT_PRIOR * mean for name in names}
    kl = dict(zip(sensitivities, _agreed([*sensitivities.values()]), strict=True))
    of_tables = {layer.name: scheme for layer, scheme in schemes.items()}
    if schemes and is_tied(original.model):
        of_tables[name_of(original.model, original.model.get_output_embeddings())] = next(iter(schemes.values()))
    return Sensitivities(kl, {**plan.layers, **of_tables})


def _table_schemes(proxy: Recipe, model: PreTrainedModel) -> Contents:
    layers = [layer for layer in table_layers(Recipe(), model) if is_plain(model.get_submodule(layer.name))]
    if is_tied(model) and not is_plain(model.get_output_embeddings()):
        return {}
    return {layer: table_scheme(proxy, layer, PROXY_BITS) for layer in layers}


@torch.inference_mode(False)
@torch.no_grad()
def _with_tables(original: LoadedModel, schemes: Contents, text: Calibration, report: OnProgress) -> PreTrainedModel:
    def tick(done: float) -> None:
        report(Progress("Trying the vocabulary", 100 * done, 100, "%"))

    model, catcher = shared_copy(original.model), BlockInputCatcher(original.model)
    statistics = head_statistics(model, map(catcher.final_stream, batches(text.windows, model.device)))
    quantize_embeddings(model, schemes, None, statistics, original.stored_dtype, tick)
    return model


def _agreed(numbers: list[float]) -> list[float]:
    """One process's, or they might choose different grids."""
    return process_group().from_member(torch.tensor(numbers, dtype=torch.float64)).tolist()
