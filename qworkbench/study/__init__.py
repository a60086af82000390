"""A study: one original model, its quantized variants, and the log of what was measured.

`state` holds them, `variants` makes variants, and `storage` saves and opens. Each measure is in `qworkbench.measures`.
"""

from typing import Any

from qworkbench.measures import (
    activations,
    budget,
    calibration_curve,
    chat,
    gptq_step,
    layer_detail,
    layer_errors,
    microscope,
    partings,
    perplexity,
    playground,
    repair,
    scorecard,
    sensitivity,
    speed,
    tasks,
    tokens,
)
from qworkbench.measures.common.measure import MEASURES, MeasurePlan
from qworkbench.study import making_room, sweep
from qworkbench.study.storage import StorageMethods
from qworkbench.study.variants import VariantMethods


class Study(VariantMethods, StorageMethods):
    """One original model, given by hub id, folder or object, and any number of variants of it.

    The original is never changed. Methods that take `*variants` accept variants or their names, and use
    all of them when none is given. Where a `variant`, `layer` or `token` is left out, the selection stands in for it.
    Methods that take `progress` draw a bar unless given a callback.
    """

    def measure(self, name: str, /, *arguments: Any, **settings: Any) -> Any:
        """Run any registered measure, and keep its result in `results`. `qworkbench list` names them."""
        return MEASURES.find(name).run(self, *arguments, **settings)

    def plan_measure(self, name: str, /, *arguments: Any, **settings: Any) -> MeasurePlan:
        """What `measure` would do with these arguments, and what would stop it, without running a model."""
        return MEASURES.find(name).plan(self, *arguments, **settings)

    activations = activations.activations
    allocate = budget.allocate
    blame = tokens.blame
    calibration_curve = calibration_curve.calibration_curve
    conversations = property(chat.conversations)
    forget_chat = chat.forget_chat
    chat = chat.chat
    frontier = budget.frontier
    gptq_step = gptq_step.gptq_step
    layer_detail = layer_detail.layer_detail
    layer_errors = layer_errors.layer_errors
    microscope = microscope.microscope
    original_on_disk = making_room.original_on_disk
    partings = partings.partings
    perplexity = perplexity.perplexity
    playground = playground.playground
    repair = repair.repair
    scorecard = scorecard.scorecard
    sensitivity = sensitivity.sensitivity
    speed = speed.speed
    sweep = sweep.sweep
    tasks = tasks.tasks
    tokens = tokens.tokens
