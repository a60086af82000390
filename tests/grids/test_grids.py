"""The grids other than integers, and the solvers that work on any grid."""

import pytest
import torch

import qworkbench as qw
from qworkbench.formats.common.stored_weight import tensors_of, weight_from
from qworkbench.formats.gguf import blocks
from qworkbench.grids import GRIDS
from qworkbench.grids.common import scales
from qworkbench.grids.common.activations import Rounding
from qworkbench.grids.common.qparams import QuantizedWeight, min_max_qparams
from qworkbench.grids.common.scheme import Scheme
from qworkbench.layers.packed_linear import PackedLinear, packed_layers
from qworkbench.methods import awq
from qworkbench.methods.autoround import LearnedRounding
from qworkbench.methods.clip import search_qparams
from qworkbench.methods.common.hadamard import has_hadamard, keeping_the_mean, mixing, random_rotation
from qworkbench.methods.common.hessian import damped, factor
from qworkbench.methods.common.ranges import Fit
from qworkbench.methods.descent import descend, sweep, textbook_sweep
from qworkbench.methods.gptq import gptq
from qworkbench.methods.omniquant import LearnedClipping
from qworkbench.methods.smoothquant import smoothing_scales
from tests.methods.test_solvers import loss, problem
from tests.support.helpers import ROOT
from tests.support.kernel_cases import hqq_grid

FLOAT = torch.float32
NF4, FP8 = Scheme(4, 32, True, "nf4"), Scheme(8, None, True, "fp8")
MXFP4, NVFP4 = Scheme(4, 32, True, "mxfp4"), Scheme(4, 16, True, "nvfp4")
INT3, ASYMMETRIC = Scheme(3, 32, True), Scheme(3, 32, False)
HQQ = Scheme(3, 32, False, float_zeros=True)
EVERY = [INT3, ASYMMETRIC, NF4, FP8, MXFP4, NVFP4]


def test_nf4_has_the_published_levels():
    below = [-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911]
    above = [0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1]
    assert GRIDS["nf4"].table.tolist() == pytest.approx([*below, 0, *above], abs=1e-4)


def test_fp8_rounds_as_torchs_own_cast_does():
    W = problem()[0]
    grid = min_max_qparams(W, FP8, FLOAT)
    expected = (W / grid.sizes).clamp(-448, 448).to(torch.float8_e4m3fn).float() * grid.sizes
    assert torch.equal(grid.round(W).dequantize(), expected)


def test_the_block_formats_follow_their_scale_rules():
    W = torch.zeros(1, 64)
    W[0, :3], W[0, 32:34] = torch.tensor([7.0, 2.4, -0.3]), torch.tensor([-0.24, 0.1])
    mx = min_max_qparams(W, MXFP4, FLOAT)
    assert mx.sizes.tolist() == [[1, 2**-5]]
    assert mx.round(W).dequantize()[0, [0, 1, 2, 32, 33]].tolist() == [6, 2, -0.5, -6 / 32, 3 / 32]
    nv = min_max_qparams(W, NVFP4, FLOAT)
    assert nv.unit == pytest.approx(7 / (6 * 448))
    assert nv.scales.float()[0, [0, 2]].tolist() == [448, 15]  # 0.24 / 7 × 448 = 15.36


@pytest.mark.parametrize(("scheme", "bits"), [(NF4, 4.5), (FP8, 8.1), (MXFP4, 4.25), (NVFP4, 4.5), (HQQ, 4)])
def test_every_grid_is_really_packed_and_survives_a_cast(scheme, bits):
    W = problem()[0]
    weight = (hqq_grid if scheme.float_zeros else min_max_qparams)(W, scheme, torch.bfloat16).round(W)
    layer = PackedLinear(weight, None).to(torch.float16)
    assert layer.stored_bits == bits * W.numel()
    padded = layer.stored_bits * 32 / len(W)  # to whole tiles
    assert padded <= 8 * sum(tensor.nbytes for tensor in layer.buffers()) <= 1.12 * padded
    assert torch.equal(layer.quantized_weight().dequantize(), weight.dequantize())


@pytest.mark.parametrize("scheme", EVERY, ids=str)
def test_every_solver_works_on_every_grid(scheme):
    W, _, H = problem()
    W[0] = 0
    H = damped(H, 0.01)
    grid = min_max_qparams(W, scheme, FLOAT)
    clipped = search_qparams(W, H.diagonal(), scheme, FLOAT)
    solved = gptq(W, factor(H, 0), clipped)
    descended = descend(W, H, solved, 2)
    losses = [loss(W, H, weight).sum() for weight in (grid.round(W), clipped.round(W), solved, descended)]
    assert losses[0] > losses[1] > losses[2] > losses[3]
    assert (loss(W, H, descended) <= loss(W, H, solved) * 1.0001).all()


def test_a_sweep_matches_plain_coordinate_descent():
    W, _, H = problem()
    start = min_max_qparams(W, ASYMMETRIC, FLOAT).round(W)
    assert torch.equal(sweep(W, H, start).dequantize(), textbook_sweep(W, H, start))


def test_refitting_a_few_rows_at_a_time_changes_nothing(monkeypatch):
    W, _, H = problem()
    weight = min_max_qparams(W, ASYMMETRIC, torch.bfloat16).round(W)
    whole = scales.refit_scales(W, H, weight)
    monkeypatch.setattr(scales, "REFIT_ELEMENTS", 7 * 5**2)
    assert torch.equal(scales.refit_scales(W, H, weight).dequantize(), whole.dequantize())


def test_hqq_keeps_its_fractions_in_a_bfloat16_model():
    zeros = hqq_grid(problem()[0], Scheme(8, 32, False, float_zeros=True), torch.bfloat16).zero_codes
    assert (zeros * 2 != (zeros * 2).round()).float().mean() > 0.6


def test_hqq_beats_whole_zero_points_on_its_own_loss():
    W = problem(100)[0] * 0.05
    fitted, plain = hqq_grid(W, HQQ, FLOAT), min_max_qparams(W, ASYMMETRIC, FLOAT)
    assert torch.equal(fitted.sizes, plain.sizes) and (fitted.zeros != fitted.zeros.round()).any()
    assert fitted.errors(W).abs().pow(0.7).mean() < 0.96 * plain.errors(W).abs().pow(0.7).mean()


@pytest.mark.parametrize("by_weights_too", [False, True])
@pytest.mark.parametrize("misleading", [False, True])
def test_awq_helps_and_is_never_worse_than_no_scaling(by_weights_too, misleading):
    W, X, H = problem()
    sizes = X.abs().mean(0) ** (-40 if misleading else 1)
    t = awq.search_scales([(W, Fit(INT3, FLOAT))], H, sizes, by_weights_too, lambda values: values)

    def error(t):
        E = W - min_max_qparams(W * t, INT3, FLOAT).round(W * t).dequantize() / t
        return ((E @ H) * E).sum()

    assert t.isfinite().all() and error(t) <= (1 if misleading else 0.9) * error(torch.ones(160))


def test_awq_clips_each_group_by_its_own_share_of_the_output():
    W, _, H = problem()
    within_groups = H * torch.block_diag(*[torch.ones(32, 32)] * 5)
    grid = min_max_qparams(W, INT3, FLOAT)
    clipped = awq.clipped_qparams(W, H, grid, torch.arange(24) >= 4)
    assert torch.equal(clipped.sizes[:4], grid.sizes[:4])
    assert (loss(W, within_groups, clipped.round(W))[4:] < loss(W, within_groups, grid.round(W))[4:]).all()
    cut = awq.clamped(W, clipped)
    assert torch.equal(clipped.round(cut).codes, clipped.round(W).codes)
    assert (clipped.errors(cut).abs() <= 0.501 * clipped.sizes[..., None]).all()


def test_smoothquant_at_one_half_makes_both_sides_equally_hard():
    activations, weights = torch.tensor([100.0, 1, 0]), torch.tensor([0.25, 1, 1])
    assert smoothing_scales(activations, weights, 0.5).tolist() == [20, 1, 1]


@pytest.mark.parametrize("width", [1, 9, 64, 96, 120, 576, 896, 92])
def test_rotations_of_any_width_are_orthogonal(width):
    generator, identity = torch.Generator().manual_seed(0), torch.eye(width)
    rotation = random_rotation(width, generator)
    for basis in (rotation, keeping_the_mean(rotation, width)):
        S = basis.apply(identity)
        torch.testing.assert_close(S @ S.T, identity, rtol=0, atol=1e-5)
        torch.testing.assert_close(basis.undo(S), identity, rtol=0, atol=1e-5)
    torch.testing.assert_close(S.sum(0), torch.ones(width), rtol=0, atol=1e-4)
    is_flat = torch.allclose(mixing(width, generator).apply(identity).abs(), torch.tensor(width**-0.5))
    assert is_flat == has_hadamard(width) == (width not in (9, 92))


@pytest.mark.parametrize("scheme", EVERY, ids=str)
def test_learned_rounding_starts_from_the_solvers_answer_and_has_gradients(scheme):
    W, _, H = problem()
    start = gptq(W, factor(H, 0.01), min_max_qparams(W, scheme, torch.bfloat16))
    assert torch.equal(LearnedRounding(W, start)(W)[0], start.dequantize())
    for learned in (LearnedRounding(W, start), LearnedClipping(W, start)):
        rounded, grid, steps = learned(W)
        assert torch.equal(grid.weight(steps).dequantize(), rounded)
        (rounded - W).square().sum().backward()
        assert all(p.grad.isfinite().all() and p.grad.any() for p in learned.parameters)


def test_activations_are_rounded_for_each_token_or_by_a_static_scale():
    x = torch.tensor([[7.0, 3.4, -0.6], [0.7, 0.34, -0.06], [0, 0, 0]])
    torch.testing.assert_close(Rounding("int4")(x), torch.tensor([[7, 3, -1], [0.7, 0.3, -0.1], [0, 0, 0]]))
    assert Rounding("int4", peak=3.5)(x).tolist() == [[3.5, 3.5, -0.5], [0.5, 0.5, 0], [0, 0, 0]]
    assert torch.equal(Rounding("fp8", peak=448)(x), x.to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize(("grid", "bits"), [("q4_k", 4.625), ("q6_k", 6.5625), ("q4_1", 5)])
def test_ggufs_parameters_are_kept_as_its_blocks_hold_them(grid, bits):
    W = problem(32, 512)[0]
    weight = search_qparams(W, torch.ones(512), Scheme.of_grid(grid), FLOAT).round(W)
    layer = PackedLinear(QuantizedWeight.stacked(weight.split([7, 25])), None).to(torch.bfloat16)
    assert 8 * sum(tensor.nbytes for tensor in layer.buffers()) == bits * W.numel()
    kept = layer.quantized_weight()
    for found in (kept, blocks.decode(grid, blocks.encode(kept)), weight_from(layer.scheme, tensors_of(kept), 512)):
        torch.testing.assert_close(found.qparams.tensors, weight.qparams.tensors, rtol=0, atol=0)
        assert torch.equal(found.codes, weight.codes)


def test_the_first_layouts_k_quants_are_read_as_the_second_stores_them():
    folders = (ROOT / "tests" / "fixtures" / f"v{version}-qworkbench-k-quants" for version in (1, 2))
    old, new = (packed_layers(qw.load(folder, device="cpu").model) for folder in folders)
    assert {layer.scheme.grid for layer in new.values()} == {"q4_1", "q5_0", "q4_k", "q6_k"}
    for name, layer in new.items():
        assert torch.equal(blocks.encode(old[name].quantized_weight()), blocks.encode(layer.quantized_weight()))
