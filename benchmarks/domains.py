"""Why error feedback needs varied text: layers' output errors on text that is like their calibration, and unlike it.

    python benchmarks/domains.py

Every third block of the original gives its layers' Hessians on each text. The layers are rounded to 4 bits in groups
of 64, and each figure is the geometric mean of their errors over those of `clip`, which uses only the Hessian's
diagonal, as an importance matrix does. None of these texts is one that other benchmarks score on.
"""

import inspect
from importlib import import_module
from statistics import geometric_mean
from typing import Any

import torch
from other_texts import dealt, messages
from torch import Tensor

import qworkbench as qw
from qworkbench.grids import Scheme
from qworkbench.methods.clip import search_qparams
from qworkbench.methods.common.hessian import HessianSum, factor
from qworkbench.methods.corrected import solve_rows
from qworkbench.models.hooks import watching
from qworkbench.models.linear import weight_of

MODEL, SCHEME = "HuggingFaceTB/SmolLM2-135M-Instruct", Scheme(4, 64, True)
MODULES = ("tornado.httputil", "dateutil.rrule", "babel.numbers", "mistune.block_parser")  # JupyterLab brings them
DAMPINGS, ROWS, WINDOWS = (0.01, 0.2), 128, 6


def hessians(study: qw.Study, names: list[str], windows: Any, first: int) -> dict[str, Tensor]:
    sums = {name: HessianSum(study.structure.layers[name].inputs, study.model.device) for name in names}
    modules = {name: study.model.get_submodule(name) for name in names}
    with watching(modules, lambda name, given, output: sums[name].add(given[0, first:])):
        for window in windows:
            study.model.base_model(input_ids=torch.tensor([window]))
    return {name: each.total() for name, each in sums.items()}


def gather(study: qw.Study) -> tuple[dict[str, Tensor], dict[str, Any], dict[str, Any]]:
    """Some rows of each layer; its Hessians on each calibration; and those on each held-out text."""
    names = [group.layers[-1].name for block in study.structure.blocks[1::3] for group in block.linear_groups]
    prose = study.calibrate("wikitext2", samples=64).windows
    calibrations = {"WikiText-2": prose[:32], "The mixture": study.calibrate().windows}
    texts = {
        "code": dealt([inspect.getsource(import_module(name))[5000:] for name in MODULES], 1600),
        "languages": dealt([text[20_000:] for text in messages(["coreutils"])], 500),
    }
    held_out = {"prose": prose[34::5]}  # from other articles
    held_out |= {kind: study.calibrate([text[:40_000]], samples=WINDOWS).windows for kind, text in texts.items()}
    return (
        {name: weight_of(study.model.get_submodule(name))[:ROWS] for name in names},
        {kind: hessians(study, names, windows, 0) for kind, windows in calibrations.items()},
        # A first token has the same huge activations in any text, which would hide what differs.
        {kind: hessians(study, names, windows, 1) for kind, windows in held_out.items()},
    )


def errors(weights: dict[str, Tensor], rounded: dict[str, Tensor], on: dict[str, Tensor]) -> float:
    return geometric_mean(float(((E := W - rounded[name]) @ on[name] * E).sum()) for name, W in weights.items())


@torch.no_grad()
def report(weights: dict[str, Tensor], calibrations: dict[str, Any], held_out: dict[str, Any]) -> None:
    print(f"| Calibration | Method | {' | '.join(held_out)} |")
    reference: dict[str, float] = {}
    for text, H in calibrations.items():
        clipped = {n: search_qparams(W, H[n].diagonal(), SCHEME, W.dtype).round(W) for n, W in weights.items()}
        solved = {"clip": clipped} | {
            f"GPTQ, damping {damping}": {
                n: solve_rows(W, H[n], factor(H[n], damping), SCHEME, W.dtype) for n, W in weights.items()
            }
            for damping in DAMPINGS
        }
        for method, layers in solved.items():
            rounded = {name: weight.dequantize() for name, weight in layers.items()}
            found = {kind: errors(weights, rounded, on) for kind, on in held_out.items()}
            reference = reference or found
            print(f"| {text} | {method} | {' | '.join(f'{found[k] / reference[k]:.2f}' for k in found)} |", flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        report(*gather(qw.Study(MODEL, device="cpu")))
