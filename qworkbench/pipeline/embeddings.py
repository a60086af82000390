"""Quantize a model's embeddings and head. They go first, so that its blocks can make up for the embeddings' error."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.formats.common.spec import Contents
from qworkbench.grids import QuantizedWeight, Scheme
from qworkbench.hardware.devices import at_once
from qworkbench.hardware.memory_maps import release_pages
from qworkbench.layers.embeddings import is_tied, pack_embeddings
from qworkbench.methods.common.hessian import HessianSum
from qworkbench.methods.common.problem import LayerProblem, Statistics
from qworkbench.methods.common.ranges import Fit
from qworkbench.methods.common.stack import Stack
from qworkbench.models.finite import finite
from qworkbench.models.hooks import input_of, rows
from qworkbench.models.linear import weight_of
from qworkbench.models.structure.catcher import BlockInputCatcher

HEAD_TOKENS_PER_INPUT = 8
WEIGHTS_AT_ONCE = 2**22
DAMPING = 0.1
WIDEST_CLIPPED = 6  # bits; with more levels, clipping never pays


def head_statistics(model: PreTrainedModel, final_states: Iterable[Tensor]) -> Statistics:
    """Of the head's input. It stops reading once it has enough tokens."""
    catcher, width, tokens = BlockInputCatcher(model), weight_of(model.get_output_embeddings()).shape[1], 0
    hessian = HessianSum(width, model.device)
    for stream in final_states:
        X = rows(input_of(catcher.model.get_output_embeddings(), partial(catcher.logits, stream)))
        hessian.add(X)
        if (tokens := tokens + len(X)) >= HEAD_TOKENS_PER_INPUT * width:
            break
    return Statistics(hessian.total())


def quantize_embeddings(
    model: PreTrainedModel,
    schemes: Contents,
    method: str | None,
    of_head: Statistics | None,
    dtype: torch.dtype,
    tick: Callable[[float], None],
) -> list[str]:
    """Each is a layer's problem like any other, solved some rows at a time. Returns any notices."""
    tied, solved, notices = is_tied(model), {}, list[str]()
    for done, (layer, scheme) in enumerate(schemes.items()):
        W = weight_of(model.get_submodule(layer.name))
        seen = of_head if tied or layer.role == "head" else None
        # With no input to go by, every column's error counts alike.
        statistics = seen or Statistics(torch.eye(layer.inputs, device=W.device, dtype=torch.float32))
        stack, fit = _stack(method, scheme, bool(seen)), Fit(scheme, dtype)
        pieces, parts = W.split(max(1, at_once(WEIGHTS_AT_ONCE, W.device, growth=2) // layer.inputs)), list[Any]()
        for piece in pieces:
            tick((done + len(parts) / len(pieces)) / len(schemes))
            part = finite(piece.float(), f"The weight of {layer.name}")
            parts.append(LayerProblem(stack, [layer], part, fit, statistics, notices.append, full_range=True).solve())
            release_pages()  # a streamed model's are read from a file
        solved[layer.role] = QuantizedWeight.stacked(parts)
    pack_embeddings(model, solved.get("embeddings"), solved.get("embeddings" if tied else "head"))
    return [*dict.fromkeys(notices)]


def _stack(method: str | None, scheme: Scheme, calibrated: bool) -> Stack:
    usual = [*(["clip"] if scheme.bits <= WIDEST_CLIPPED else []), "gptq" if calibrated else "rtn"]
    return Stack(method or "+".join(usual), {"damping": DAMPING})
