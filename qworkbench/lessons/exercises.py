"""The check of each lesson's exercise. They test what an answer must do, so reading them gives little away.

A check calls the answer, raises `Wrong` with a hint, or returns a closing remark.
"""

from collections.abc import Callable
from itertools import product
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

Answer = Callable[..., Any]


class Wrong(Exception):
    """Its message is a hint."""


def _expect(condition: object, hint: str) -> None:
    if not condition:
        raise Wrong(hint)


def _random(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def _tensor(found: Any, shape: torch.Size) -> Tensor:
    _expect(isinstance(found, Tensor) and found.shape == shape, f"Return a tensor of shape {tuple(shape)}.")
    _expect(found.isfinite().all(), "There is a NaN or an infinity in the result.")
    return found.float()


def _number(found: Any) -> float:
    _expect(isinstance(found, Real) or (isinstance(found, Tensor) and found.numel() == 1), "Return one number.")
    return float(found)


def _close(found: Any, expected: Any) -> bool:
    return torch.allclose(torch.as_tensor(found).float(), torch.as_tensor(expected).float(), rtol=1e-3, atol=1e-3)


def _inputs(tokens: int, channels: int) -> Tensor:
    """Like a real layer's: the channels are correlated, and of very different sizes."""
    shared = _random(tokens, 4, seed=1) @ _random(4, channels, seed=2)
    return (shared + 0.5 * _random(tokens, channels, seed=3)) * _random(channels, seed=4).exp()


def asymmetric_grid(answer: Answer) -> str:
    groups = _random(6, 64) + _random(6, 1, seed=1)
    low, high = groups.aminmax(dim=1, keepdim=True)
    for bits in (2, 4):
        found = _tensor(answer(groups, bits), groups.shape)
        _expect(
            _close(found.amin(1, keepdim=True), low) and _close(found.amax(1, keepdim=True), high),
            "Each row's own least and greatest weights are the ends of its grid, so they should come back unchanged.",
        )
        levels = low + (high - low) * torch.linspace(0, 1, 2**bits)
        nearest = (groups[..., None] - levels[:, None]).abs().amin(-1)
        strays = (found[..., None] - levels[:, None]).abs().amin(-1)
        _expect(_close(strays, 0), f"{bits} bits give {2**bits} evenly spaced levels. How many steps is that?")
        _expect(
            _close((found - groups).abs(), nearest), "The levels are right, but not every weight went to its nearest."
        )
    return "No level is wasted now. The price is a second number for each group, to say where its grid starts."


def error_from_the_hessian(answer: Answer) -> str:
    for outputs, channels in ((12, 12), (5, 20)):
        X, E = _inputs(100, channels), _random(outputs, channels)
        found, expected = _number(answer(E, X.T @ X)), (X @ E.T).square().sum()
        _expect(not _close(found, expected.sqrt()), "That is the root of it. Leave it squared.")
        _expect(not _close(found, (X.square() @ E.T.square()).sum()), "That uses only H's diagonal. Use all of H.")
        _expect(_close(found, expected), "For one row e of E, it is (X e)ᵀ(X e). Find XᵀX in that, and sum over rows.")
    return "So a method can sum up H as the text goes by, and forget the text."


def largest_inputs_first(answer: Answer) -> str:
    X, W, steps = _inputs(400, 32), _random(48, 32), torch.linspace(0.4, 0.6, 32)
    H, asked = X.T @ X, []

    def nearest(values: Tensor, column: int) -> Tensor:
        asked.append(int(column))
        return (values / steps[column]).round() * steps[column]

    found = _tensor(answer(W, H, nearest), W.shape)
    _expect(
        asked == H.diagonal().argsort(descending=True).tolist(),
        "nearest should be asked for each column once, by its place in W, starting with the largest of H's diagonal.",
    )
    _expect(_close(found / steps, (found / steps).round()), "Put the columns back in their own order at the end.")
    ours, plain = ((X @ (each - W).T).norm() for each in (found, (W / steps).round() * steps))
    _expect(ours < 0.8 * plain, "It is hardly better than plain rounding. Reorder W, and H's rows and columns both.")
    return f"Its output error is {ours / plain:.0%} of plain rounding's here. Recipes call this act_order."


def smoothing(answer: Answer) -> str:
    X, W = _inputs(50, 16), _random(24, 16)
    pair = answer(X, W)
    _expect(isinstance(pair, tuple | list) and len(pair) == 2, "Return two tensors: the new X and the new W.")
    new_X, new_W = _tensor(pair[0], X.shape), _tensor(pair[1], W.shape)
    _expect(_close(new_X @ new_W.T, X @ W.T), "The output has changed. What divides a channel of X must multiply W's.")
    _expect(
        _close(new_X.abs().amax(0), new_W.abs().amax(0)),
        "The output is kept, but the two sides' largest magnitudes differ. Solve max|X| / t = max|W| × t for t.",
    )
    return "That is SmoothQuant with α = 0.5."


def kl_divergence(answer: Answer) -> str:
    original, variant = 3 * _random(7, 30), _random(7, 30, seed=1)
    p, q = (torch.distributions.Categorical(logits=logits) for logits in (original, variant))
    expected, backward = torch.distributions.kl_divergence(p, q), torch.distributions.kl_divergence(q, p)
    found = _number(answer(original, variant))
    _expect(not _close(found, backward.mean()), "That is the other way round. The original's probabilities weigh it.")
    _expect(not _close(found, expected.sum()), "Sum over the vocabulary, but take the mean over tokens.")
    _expect(_close(found, expected.mean()), "Turn each row of logits into probabilities first, and use natural logs.")
    _expect(
        _close(_number(answer(100 * original, 100 * original)), 0),
        "It is right for small logits, but large ones overflow or give log(0). Try log_softmax.",
    )
    return "It needs no labels, and it is zero only where the two models agree."


def spending_bits(answer: Answer) -> str:
    for sensitivities, extra in (((1.0, 50.0, 7.0), 4), ((9.0, 2.0, 3.0, 30.0), 7), ((5.0, 6.0), 0)):
        found = answer(list(sensitivities), extra)
        _expect(
            isinstance(found, list | tuple)
            and len(found) == len(sensitivities)
            and all(isinstance(n, Integral) for n in found),
            "Return a list with a whole number for each layer.",
        )
        _expect(min(found) >= 0 and sum(found) == extra, f"With {extra} bits to give, it returned {found}.")
        left = {
            bits: sum(harm / 4**n for harm, n in zip(sensitivities, bits, strict=True))
            for bits in product(range(extra + 1), repeat=len(sensitivities))
            if sum(bits) == extra
        }
        _expect(
            _close(left[tuple(found)], min(left.values())),
            f"For {list(sensitivities)}, {found} is not the best. A layer that has just got a bit has less harm left.",
        )
    return "Real layers differ in size, so the budget divides each gain by the bytes that it costs."


def packing(answer: Answer) -> str:
    codes = torch.randint(16, (5, 12), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    found = answer(codes)
    _tensor(found, torch.Size((5, 6)))
    _expect(found.dtype == torch.uint8, "Keep it in bytes: torch.uint8.")
    unpacked = torch.stack([found % 16, found // 16], -1).flatten(1)
    _expect(torch.equal(unpacked, codes), "Code 0 goes in the low half of byte 0, and code 1 in its high half.")
    return "Formats differ in just this order, and a reader that guesses wrong gets noise with no error."


EXERCISES = (
    asymmetric_grid,
    error_from_the_hessian,
    largest_inputs_first,
    smoothing,
    kl_divergence,
    spending_bits,
    packing,
)
