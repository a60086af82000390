"""The quick quantization from which a budget learns each layer's harm."""

import torch

from qworkbench.models.bases import Bases
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure import Structure
from qworkbench.models.team import team
from qworkbench.pipeline.allocate import PILOT_TOKENS, traced_windows
from qworkbench.pipeline.harm import estimate_harm
from qworkbench.pipeline.plan import make_plan
from qworkbench.pipeline.walk import Walk
from qworkbench.progress import OnProgress, Progress
from qworkbench.recipe import Recipe
from qworkbench.results.calibration import Calibration
from qworkbench.text.calibration import at_most


def pilot_harms(
    pilot: Recipe,
    corrected: bool,
    original: LoadedModel,
    structure: Structure,
    calibration: Calibration,
    report: OnProgress,
) -> dict[str, float]:
    """Only calibration text is used, so the choice of widths owes nothing to the text that judges it."""
    little, blocks = at_most(calibration, PILOT_TOKENS), len(structure.blocks)
    plan = make_plan(pilot, original, structure, little, None)
    plan.check()
    walk = Walk(original, structure, plan, little if pilot._calibrated else None)
    walk.prepare(report)
    for index in range(blocks):

        def tick(fraction: float, done: int = index) -> None:
            report(Progress(f"Trying {pilot.bits} bits", done + fraction, blocks, "blocks"))

        walk.quantize_block(index, tick)
    variant, windows = walk.loaded, traced_windows(calibration.windows)
    bases = variant.bases or Bases()
    harms = estimate_harm(original.model, variant.model, bases, plan.layers, windows, report, corrected=corrected)
    for block in structure.blocks:
        # So few tokens say little of any one expert, so each counts as the mean of its kind.
        for kind in {layer.projection.rpartition(".")[2] for layer in block.expert_layers}:
            names = [la.name for la in block.expert_layers if la.name.endswith(f".{kind}") and la.name in harms]
            harms |= dict.fromkeys(names, sum(harms[name] for name in names) / max(1, len(names)))
    agreed = team().from_member(torch.tensor([*harms.values()], dtype=torch.float64))  # or widths might differ
    return dict(zip(harms, agreed.tolist(), strict=True))
