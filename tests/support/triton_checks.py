"""The Triton kernels against their references. Run on a real GPU, and by `test_gpu.py` under Triton's interpreter."""

import pytest
import torch

from qworkbench.grids.common.groups import Groups
from qworkbench.methods import descent, gptq
from qworkbench.methods.common import column_loop, group_search
from qworkbench.methods.common.hessian import damped, factor
from tests.support.kernel_cases import CASES, error_of, random, weight_of

pytest.importorskip("triton")
from qworkbench.kernels.gpu import triton_products
from qworkbench.kernels.gpu.triton_products import expanded_product, triton_product
from qworkbench.methods.common.column_kernel import round_in_one_launch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


@pytest.fixture(autouse=True)
def hardware(monkeypatch):
    if DEVICE == "cpu":  # the interpreter cannot compute in bfloat16, and nor can a T4
        monkeypatch.setattr(triton_products, "card_of", lambda device: triton_products.Card(2, 7))


@pytest.mark.parametrize("rows", [1, 3, 70])
@pytest.mark.parametrize("case", CASES)
def test_the_kernels_match_the_plain_product(case, rows):
    assert error_of(triton_product, case, rows, torch.float32, DEVICE, with_bias=rows != 3) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 16, 17, 260])
@pytest.mark.parametrize("product", [triton_product, expanded_product])
def test_half_precision(product, rows, dtype):
    assert error_of(product, "int4", rows, dtype, DEVICE) < LIMITS[dtype]


@pytest.mark.parametrize("case", CASES)
def test_expanding_gives_the_weight(case):
    assert error_of(expanded_product, case, 5, torch.float32, DEVICE) < 1e-5


@pytest.mark.parametrize("case", ["int4", "int3-zeros", "int4-g16-float-zeros", "nf4", "fp8"])
def test_the_solvers_choose_the_same_codes_through_the_kernel(case, monkeypatch):
    weight = weight_of(*CASES[case], DEVICE)
    W, X = random(*weight.codes.shape).to(DEVICE), random(200, weight.codes.shape[1], seed=3).to(DEVICE)
    H, found = X.T @ X, []
    for loop in (round_in_one_launch, column_loop.round_in_turn):
        for solver in (gptq, descent):
            monkeypatch.setattr(solver, "round_columns", loop)
        solved = gptq.gptq(W, factor(H, 0.01), weight.qparams), descent.sweep(W, damped(H, 0.01), weight)
        found.append(torch.stack([each.codes for each in solved]))
    assert (found[0] == found[1]).all(-1).float().mean() > 0.95
    assert all((codes != weight.codes).any() for codes in found[0])


@pytest.mark.parametrize("case", ["q2_k", "iq4_xs"])
def test_a_groups_scales_are_tried_through_the_kernel(case, monkeypatch):
    grid, x = CASES[case][0].kind, random(CASES[case][0].group_size, 8).to(DEVICE)
    R, found = factor(x @ x.T, 0.1).R, []
    for loop in (round_in_one_launch, column_loop.round_in_turn):
        monkeypatch.setattr(group_search, "round_columns", loop)
        groups = Groups(grid, x, x[0], x[0], R.diagonal()[:, None], R)
        found.append(group_search.tried_plainly(groups, *(each[:4] for each in grid.candidates(x)))[0])
    assert (found[0] == found[1]).all(0).float().mean() > 0.9


@pytest.mark.parametrize("table", [False, True])
def test_the_solvers_kernel_passes_its_first_use_check_and_a_wrong_one_does_not(table, monkeypatch):
    check = column_loop._kernel_works.__wrapped__
    assert check(table, torch.device(DEVICE))

    def forgetful(batch):
        column_loop.round_in_turn(column_loop.replace(batch, feedback=0 * batch.feedback))

    monkeypatch.setattr("qworkbench.methods.common.column_kernel.round_in_one_launch", forgetful)
    with pytest.warns(UserWarning, match="disagrees with its reference kernel"):
        assert not check(table, torch.device(DEVICE))
