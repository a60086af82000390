"""The quick quantization from which a budget learns each layer's sensitivity."""

import torch

from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.calibration import at_most
from qworkbench.data.calibration_set import Calibration
from qworkbench.hardware.process_group import process_group
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure.bases import Bases
from qworkbench.models.structure.blocks import Structure
from qworkbench.pipeline.sensitivity import estimate_sensitivity
from qworkbench.pipeline.sequential import SequentialPipeline
from qworkbench.planning.budget import PROXY_TOKENS, traced_windows
from qworkbench.planning.planner import make_plan
from qworkbench.recipe import Recipe


def proxy_sensitivities(
    proxy: Recipe,
    corrected: bool,
    original: LoadedModel,
    structure: Structure,
    calibration: Calibration,
    report: OnProgress,
) -> dict[str, float]:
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
    sensitivities = estimate_sensitivity(
        original.model, variant.model, bases, plan.layers, windows, report, corrected=corrected
    )
    for block in structure.blocks:
        # So few tokens say little of any one expert, so each counts as the mean of its kind.
        for kind in {layer.projection.rpartition(".")[2] for layer in block.expert_layers}:
            names = [la.name for la in block.expert_layers if la.name.endswith(f".{kind}") and la.name in sensitivities]
            sensitivities |= dict.fromkeys(names, sum(sensitivities[name] for name in names) / max(1, len(names)))
    own = torch.tensor([*sensitivities.values()], dtype=torch.float64)
    agreed = process_group().from_member(own)  # or widths might differ
    return dict(zip(sensitivities, agreed.tolist(), strict=True))
