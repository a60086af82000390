"""The mathematics, on bare tensors."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from qworkbench.grids.common.packing import pack, unpack
from qworkbench.grids.common.qparams import min_max_qparams
from qworkbench.grids.common.scales import refit_scales
from qworkbench.grids.common.scheme import Scheme
from qworkbench.methods import corrected
from qworkbench.methods.clip import search_qparams
from qworkbench.methods.common.hessian import HessianSum, damped, factor
from qworkbench.methods.gptq import gptq, textbook_gptq

FLOAT = torch.float32
SCHEMES = [Scheme(4, 32, True), Scheme(3, 16, False), Scheme(2, None, True), Scheme(8, 32, False)]


def problem(outputs=24, inputs=160, tokens=600, seed=0):
    """Weights, and inputs that are correlated and uneven in size, as real ones are."""
    generator = torch.Generator().manual_seed(seed)

    def randn(*shape):
        return torch.randn(*shape, generator=generator)

    X = (randn(tokens, inputs) + randn(tokens, 8) @ randn(8, inputs) / 2) * (randn(inputs) / 2).exp()
    return randn(outputs, inputs), X, X.T @ X


def loss(W, H, weight):
    E = W - weight.dequantize()
    return ((E @ H) * E).sum(1)


def papers_gptq(W, H, qparams, damping, act_order):
    """The textbook version in float64, with the columns in the order of solving, and a scale for each."""
    order = H.diagonal().argsort(descending=True) if act_order else torch.arange(len(H))
    groups = order // (qparams.scheme.group_size or len(H))
    by_column = qparams.mapped(lambda tensor: tensor[:, groups])
    rounded = textbook_gptq(W.double()[:, order], damped(H.double(), damping)[order][:, order], by_column)
    return qparams.round(rounded[:, order.argsort()].float()).codes


@given(st.integers(2, 18), st.integers(1, 70), st.integers(1, 3), st.integers(0, 99))
def test_packing_is_a_little_endian_bit_stream_and_loses_nothing(bits, count, rows, seed):
    codes = torch.randint(2**bits, (rows, count), generator=torch.Generator().manual_seed(seed), dtype=torch.int32)
    codes = codes.to(torch.uint8) if bits <= 8 else codes
    words = pack(codes, bits)
    assert torch.equal(unpack(words, bits, count), codes)
    stream = sum(code << (i * bits) for i, code in enumerate(codes[-1].tolist()))
    assert int.from_bytes(words[-1].numpy().tobytes(), "little") == stream


@given(st.integers(2, 8), st.sampled_from([8, 32, None]), st.booleans(), st.floats(1e-3, 1e3))
@example(8, 8, False, 2.0**-8)  # scales below the normal range of float16
def test_rounding_to_nearest_is_within_half_a_step(bits, group_size, symmetric, size):
    W = problem(4, 64)[0] * size
    qparams = min_max_qparams(W, Scheme(bits, group_size, symmetric), FLOAT)
    errors = qparams.grouped(W - qparams.round(W).dequantize()).abs()
    # Storing a scale moves it by up to 2^-11, and so the furthest level by 2^(bits-11) steps.
    assert (errors <= qparams.scales[..., None] * (0.5 + 2.0 ** (bits - 11))).all()


@pytest.mark.parametrize("scheme", SCHEMES[:3])
@pytest.mark.parametrize("act_order", [True, False])
def test_gptq_matches_the_papers_algorithm_code_for_code(scheme, act_order):
    W, _, H = problem()
    qparams = min_max_qparams(W, scheme, FLOAT)
    ours = gptq(W, factor(H, 0.01, act_order), qparams)
    assert torch.equal(ours.codes, papers_gptq(W, H, qparams, 0.01, act_order))
    assert loss(W, H, ours).sum() < 0.7 * loss(W, H, qparams.round(W)).sum()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_uncorrelated_inputs_leave_nothing_to_make_up_for(scheme):
    W = problem()[0]
    qparams = min_max_qparams(W, scheme, FLOAT)
    assert torch.equal(gptq(W, factor(torch.eye(160), 0.01), qparams).codes, qparams.round(W).codes)


@pytest.mark.parametrize("silent", [slice(10, 40), slice(None)])
def test_columns_that_calibration_never_used_are_rounded_to_nearest(silent):
    W, X, _ = problem()
    X[:, silent] = 0
    qparams = min_max_qparams(W, SCHEMES[0], FLOAT)
    weight = gptq(W, factor(X.T @ X, 0.01), qparams)
    assert torch.equal(weight.codes[:, silent], qparams.round(W).codes[:, silent])


def test_damping_is_raised_only_as_far_as_needed():
    _, X, H = problem()
    assert factor(H, 0).damping == 0
    assert factor(X[:3].T @ X[:3], 0).damping == 0.01
    assert factor(torch.zeros_like(H), 0.01).damping is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scheme", SCHEMES[:2])
def test_zero_and_tiny_weights_stay_finite(scheme, dtype):
    W, _, H = problem()
    W[0], W[1, :32], W[2] = 0, 0, W[2] * 1e-9
    for weight in (
        min_max_qparams(W, scheme, dtype).round(W),
        corrected.solve_rows(W, H, factor(H, 0.1), scheme, dtype),
    ):
        rounded = weight.dequantize()
        assert rounded.isfinite().all() and (weight.qparams.scales != 0).all()
        assert (rounded[0] == 0).all()
        if dtype != torch.float16:  # which cannot hold such weights to begin with
            assert (rounded[2] - W[2]).norm() < 0.5 * W[2].norm()


def test_the_hessian_summed_in_strips_is_the_whole_product():
    _, X, H = problem(inputs=600)
    total = HessianSum(600, X.device)
    for batch in X.split(250):
        total.add(batch)
    torch.testing.assert_close(total.total(), H, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("scheme", SCHEMES[:3])
def test_the_scale_search_beats_its_starting_grid(scheme):
    W, _, H = problem()
    diagonal = torch.diag(H.diagonal())
    searched = loss(W, diagonal, search_qparams(W, H.diagonal(), scheme, FLOAT).round(W))
    start = loss(W, diagonal, scheme.kind.full_range(W, scheme, FLOAT).round(W))
    assert (searched <= start * 1.0001).all() and searched.sum() < 0.95 * start.sum()


@pytest.mark.parametrize("scheme", SCHEMES[:3])
def test_refitted_scales_are_the_least_squares_ones(scheme):
    W, X, H = problem()
    before = min_max_qparams(W, scheme, FLOAT).round(W)
    after = refit_scales(W, H, before)
    assert torch.equal(after.codes, before.codes)
    B = torch.block_diag(*before.steps()[0]).T
    best = torch.linalg.lstsq(X @ B, X @ W[0]).solution
    torch.testing.assert_close(after.qparams.scales[0], best, rtol=2e-3, atol=0)


def test_refitting_never_raises_a_rows_loss_even_in_bfloat16():
    W, _, H = problem(200)
    before = gptq(W, factor(H, 0.01), min_max_qparams(W, Scheme(8, 32, True), torch.bfloat16))
    assert (loss(W, H, refit_scales(W, H, before)) <= loss(W, H, before) * 1.001).all()


def test_the_moved_weights_are_the_ridge_regression():
    W, X, H = problem()
    Y = problem(seed=1)[1] @ W.T
    moved = corrected.move_weights(W, (Y - X @ W.T).T @ X, factor(H, 0.4))
    ridge = 0.4 * H.diagonal().mean()
    expected = torch.linalg.solve(H + ridge * torch.eye(160), X.T @ Y + ridge * W.T).T
    torch.testing.assert_close(moved, expected, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(moved, corrected.textbook_move(W, X, Y, 0.4), rtol=1e-3, atol=1e-3)
