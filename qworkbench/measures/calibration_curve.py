"""Is there enough calibration? Solve one layer on more and more of it, and watch its error on held-out text."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from transformers import PreTrainedModel

from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.calibration_set import Calibration, CalibrationCurve, CurvePoint
from qworkbench.data.evaluation import Evaluation
from qworkbench.grids.common.qparams import min_max_qparams
from qworkbench.measures.layer_errors import relative_error
from qworkbench.measures.layer_inputs import inputs_of, sampled_weight
from qworkbench.methods.common.hessian import HessianSum, factor
from qworkbench.methods.gptq import gptq
from qworkbench.models.structure.blocks import Layer
from qworkbench.planning.resolve import scheme_of
from qworkbench.recipe import Recipe

SEEN_TOKENS = 1024


@torch.no_grad()
def calibration_curve(
    model: PreTrainedModel,
    layer: Layer,
    calibrations: Mapping[str, Calibration],
    held_out: Evaluation,
    recipe: Recipe,
    dtype: torch.dtype,
    report: OnProgress,
) -> CalibrationCurve:
    W, scheme = sampled_weight(model, layer), scheme_of(recipe, layer)
    unseen = torch.cat(list(inputs_of(model, layer, [window.ids for window in held_out.windows])))
    qparams, curves = min_max_qparams(W, scheme, dtype), {}
    total, done = sum(len(calibration.windows) for calibration in calibrations.values()), 0
    for name, calibration in calibrations.items():
        windows = _mixed(calibration.windows)
        hessian, seen, points = HessianSum(layer.inputs, model.device), unseen[:0], []
        counts = zip(inputs_of(model, layer, windows), accumulate(map(len, windows)), strict=True)
        for samples, (X, tokens) in enumerate(counts, 1):
            hessian.add(X)
            seen = torch.cat([seen, X])[:SEEN_TOKENS]
            if samples.bit_count() == 1 or samples == len(windows):
                rounded = gptq(
                    W, factor(hessian.total(), recipe.damping or 0, dim=scheme.kind.dim), qparams
                ).dequantize()
                errors = (relative_error(text @ rounded.T, text @ W.T) for text in (unseen, seen))
                points.append(CurvePoint(samples, tokens, *errors))
            done += 1
            report(Progress("Reading", done, total, "samples"))
        curves[name] = tuple(points)
    plain = relative_error(unseen @ qparams.round(W).dequantize().T, unseen @ W.T)
    notices = (*held_out.notices, *(notice for each in calibrations.values() for notice in each.notices))
    return CalibrationCurve(layer.name, scheme, curves, plain, held_out.protocol.text, notices)


def _mixed(windows: Sequence[Sequence[int]]) -> list[Sequence[int]]:
    """In a fixed random order, so that the first few are not all of one article, or all prose before the chats."""
    return [windows[i] for i in torch.randperm(len(windows), generator=torch.Generator().manual_seed(0)).tolist()]
