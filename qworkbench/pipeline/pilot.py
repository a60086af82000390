"""The quick quantization from which a budget learns each layer's harm."""

from qworkbench.models.bases import Bases
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.structure import Structure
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
    return estimate_harm(original.model, variant.model, bases, plan.layers, windows, report, corrected=corrected)
