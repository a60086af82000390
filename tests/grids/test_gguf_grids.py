"""How scales and codes are found on GGUF's grids. tests/formats/test_gguf.py has their blocks."""

import itertools
from dataclasses import replace

import gguf
import pytest
import torch

from qworkbench.formats.gguf import blocks
from qworkbench.grids import GRIDS, Scheme
from qworkbench.grids.common import lattice, lattice_kernel
from qworkbench.grids.common.groups import Groups
from qworkbench.grids.common.levels import Table
from qworkbench.grids.common.scales import refit_scales
from qworkbench.methods.autoround import LearnedRounding
from qworkbench.methods.clip import search_qparams
from qworkbench.methods.common import group_kernel, group_search
from qworkbench.methods.common.hessian import damped, factor
from qworkbench.methods.common.problem import LayerProblem, Statistics
from qworkbench.methods.common.ranges import Fit
from qworkbench.methods.common.stack import Stack
from qworkbench.methods.corrected import solve_rows
from qworkbench.methods.descent import sweep
from qworkbench.methods.gptq import gptq
from tests.methods.test_solvers import loss, problem
from tests.support.helpers import python
from tests.support.kernel_cases import random

CPU, FLOAT = torch.device("cpu"), torch.float32
EVERY = list(blocks.gguf_grids())
LATTICES = [name for name in EVERY if GRIDS[name].dim > 1]
pytestmark = pytest.mark.filterwarnings("error:.*slower way")


def solved(name, W, H, damping=0.01):
    grid = GRIDS[name]
    return solve_rows(W, H, factor(H, damping, dim=grid.dim, group=grid.solved_together), Scheme.of_grid(name), FLOAT)


@pytest.mark.parametrize("name", EVERY)
def test_its_size_is_ggufs(name):
    assert (GRIDS[name].block, blocks.block_bytes(name, 1, GRIDS[name].block)) == gguf.GGML_QUANT_SIZES[
        gguf.GGMLQuantizationType[name.upper()]
    ]
    file_type = {"iq2_s": "IQ2_M", "q3_k": "Q3_K_S", "q4_k": "Q4_K_M", "q5_k": "Q5_K_M"}.get(name, name.upper())
    assert GRIDS[name].gguf[1] == gguf.LlamaFileType[f"MOSTLY_{file_type}"]
    assert GRIDS[GRIDS[name].fallback or name].block == 32


@pytest.mark.parametrize("name", LATTICES)
def test_a_lattice_finds_the_best_of_all_its_codes(name):
    levels = GRIDS[name].levels(2, CPU)
    x, importance = random(12, levels.dim) * levels.vectors.mean(), random(12, levels.dim, seed=1).exp()
    # By brute force over the signs. For each pattern, each part takes its best point.
    signs = torch.tensor(list(itertools.product([1.0, -1.0], repeat=levels.dim)))
    signs = signs[signs.prod(1) > 0] if levels.even else signs
    aims, costs = (
        (each).view(12, -1, levels.parts, 1, levels.vectors.shape[1]) for each in (x[:, None] * signs, importance)
    )
    least = ((aims - levels.vectors).square_() * costs).sum(-1).amin(-1).sum(-1).amin(-1)
    for search, slack in ((levels.nearest_plainly, 1e-4), (levels.nearest, 5e-3)):
        found = ((levels.values(search(x, importance)[:, None], x) - x).square() * importance).sum(1)
        torch.testing.assert_close(found, least, rtol=slack, atol=0)


@pytest.mark.parametrize("name", LATTICES)
def test_every_level_of_a_lattice_has_its_own_code_on_any_number_of_threads(name, monkeypatch):
    levels, zero = GRIDS[name].levels(2, CPU), torch.zeros(())
    codes = torch.randint(levels.top + 1, (3, 3001), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    assert torch.equal(levels.codes(levels.values(codes, zero), zero), codes)


def test_the_byte_table_rounds_as_a_search_does():
    levels, x = GRIDS["iq4_nl"].levels(4, CPU), torch.linspace(-200.01, 200, 4001)
    assert torch.equal(levels.snap_(x.clone(), x), Table(levels.levels).snap_(x.clone(), x))


@pytest.mark.parametrize("name", ["q2_k", "q4_1", "q6_k", "iq4_xs"])
@pytest.mark.parametrize("feedback", [False, True])
def test_a_refit_knows_the_loss_that_it_leaves_and_the_kernel_gives_it_the_same_sums(name, feedback):
    grid, start = GRIDS[name], group_search.widest(W := random(37, 256), Scheme.of_grid(name))
    x, R = W[:, : grid.group_size].T, factor(problem(inputs=grid.group_size)[2] / 600, 0.01, False).R
    R = R if feedback else R.diagonal().diag()
    groups = Groups(
        grid, x, *(each[:, 0] for each in start.super_steps), R.diagonal()[:, None], R if feedback else None
    )
    tries = grid.candidates(x)
    levels, sums = group_search.tried_plainly(groups, *tries)
    sizes, offsets, told = groups.refit(*tries, sums)
    left = torch.einsum("ij,itg->jtg", R, x[:, None] - (levels * sizes - offsets)).square().sum(0)
    torch.testing.assert_close(told, left, rtol=1e-3, atol=0)
    assert told.sum() < sums[0].sum()

    our_levels, our_sums = group_kernel.tried_quickly(groups, *tries, True)
    alike = (our_levels == levels).all(0)
    assert alike.float().mean() > 0.98
    torch.testing.assert_close(our_sums[:, alike], sums[:, alike], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("module", "kernel", "check"),
    [
        (lattice_kernel, "nearest_quickly", lambda: lattice._kernel_works.__wrapped__(GRIDS["iq2_s"].levels(2, CPU))),
        (group_kernel, "tried_quickly", lambda: group_search._kernel_works.__wrapped__(GRIDS["q4_0"])),
    ],
    ids=["lattice", "group"],
)
def test_a_wrong_kernel_is_not_trusted(module, kernel, check, monkeypatch):
    right = getattr(module, kernel)
    wrong = {
        "nearest_quickly": lambda levels, x, importance: right(levels, x, torch.ones_like(x)),
        "tried_quickly": lambda groups, *rest: right(replace(groups, R=None), *rest),
    }
    monkeypatch.setattr(module, kernel, wrong[kernel])
    with pytest.warns(UserWarning, match="disagrees with its reference"):
        assert not check()


@pytest.mark.parametrize("name", EVERY)
def test_each_step_of_the_solver_lowers_the_loss(name):
    (W, _, H), scheme = problem(32, 256), Scheme.of_grid(name)
    H, factored = damped(H, 0.01), factor(H, 0.01, dim=scheme.kind.dim, group=scheme.group_size)
    searched = search_qparams(W, H.diagonal(), scheme, FLOAT)
    plain = scheme.kind.min_max(W, scheme, FLOAT).round(W)
    static, in_turn = gptq(W, factored, search_qparams(W, factored.importance, scheme, FLOAT)), solved(name, W, H, 0)
    losses = [loss(W, H, weight).sum() for weight in (plain, searched.round(W, H.diagonal()), static, in_turn)]
    assert losses == sorted(losses, reverse=True)
    for weight in (static, in_turn):
        for better in (sweep(W, H, weight), refit_scales(W, H, weight)):
            assert (loss(W, H, better) <= 1.0001 * loss(W, H, weight)).all()
    shrunk = replace(in_turn, qparams=in_turn.qparams.resized(0.8 * in_turn.qparams.sizes))
    excess, left = (loss(W, H, weight).sum() - losses[3] for weight in (shrunk, refit_scales(W, H, shrunk)))
    assert left < excess / 3


@pytest.mark.parametrize("method", ["corrected", "clip+gptq"])
def test_solvers_that_search_do_so_as_they_reach_each_group(method):
    (W, _, H), fit = problem(8, 256), Fit(Scheme.of_grid("q3_k"), FLOAT)
    found = LayerProblem(Stack(method, {"damping": 0.01}), [], W, fit, Statistics(H), print).solve()
    assert torch.equal(found.dequantize(), solved("q3_k", W, H).dequantize())


def test_more_bits_lose_less():
    W, _, H = problem(32, 256)
    ladder = ["iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_xs", "q4_k", "q5_k", "q5_1", "q6_k", "q8_0"]
    losses = [float(loss(W, H, solved(name, W, H)).sum()) for name in ladder]
    assert losses == sorted(losses, reverse=True)


@pytest.mark.parametrize("name", ["q2_k", "iq4_nl", "iq3_xxs"])
def test_the_references_solve_as_well_as_the_kernels(name, monkeypatch):
    W, _, H = problem(32, 256)
    ours = float(loss(W, H, solved(name, W, H)).sum())
    for module in (lattice, group_search):
        monkeypatch.setattr(module, "_kernel_works", lambda _: False)
    assert float(loss(W, H, solved(name, W, H)).sum()) == pytest.approx(ours, rel=0.04)


@pytest.mark.parametrize("name", EVERY)
def test_rows_of_zeros_constants_and_outliers_stay_near_their_values(name):
    W, _, H = problem(6, 256)
    W[0], W[1], W[2], W[3, :32], W[4, 5], W[5] = 0, 0.25, W[2] * 1e-20, 0, 300, W[5].abs()
    H[:32], H[:, :32] = 0, 0
    importance = torch.ones(256).index_fill(0, torch.arange(64, 96), 0)
    for weight in (solved(name, W, H, 1), search_qparams(W, importance, Scheme.of_grid(name), FLOAT).round(W)):
        assert ((weight.dequantize() - W).norm(dim=1) <= 0.75 * W.norm(dim=1) + 1e-4).all()
        assert torch.equal(blocks.decode(name, blocks.encode(weight)).dequantize(), weight.dequantize())


@pytest.mark.parametrize("scheme", [Scheme(3, 32, True), *map(Scheme.of_grid, ["q2_k", "iq2_s"])], ids=str)
def test_each_row_may_have_an_importance_of_its_own(scheme):
    W, importance = random(2, 512), random(2, 512, seed=1).exp()
    both = search_qparams(W, importance, scheme, FLOAT).sizes
    by_first, by_second = (search_qparams(W, own, scheme, FLOAT).sizes for own in importance)
    assert torch.equal(both, torch.stack([by_first[0], by_second[1]])) and not torch.equal(by_first, by_second)


@pytest.mark.parametrize("name", ["q2_k", "q5_1", "iq4_xs", "iq2_xxs", "iq3_s"])
def test_tuning_starts_from_the_solvers_answer(name):
    W, _, H = problem(8, 256)
    start = solved(name, W, H)
    rounded, qparams, steps = LearnedRounding(W, start)(W)
    torch.testing.assert_close(qparams.tensors, start.qparams.tensors, rtol=0, atol=0)
    assert torch.equal(qparams.weight(steps).codes, start.codes)
    torch.testing.assert_close(rounded, start.dequantize())


WITHOUT_GGUF = """
import sys
sys.modules["gguf"] = None
import torch
from qworkbench.grids import GRIDS, Scheme

W = torch.ones(1, 256)
for name, grid in GRIDS.items():
    try:
        assert Scheme.of_grid(name).stored_bits(1, 256, 16) and grid.integer in (True, False)
        grid.min_max(W, Scheme.of_grid(name), W.dtype).round(W)
    except ValueError as error:
        print(name, "pip install gguf" in str(error))
"""


def test_without_the_gguf_package_only_its_tables_are_missing():
    assert python("-c", WITHOUT_GGUF).stdout.splitlines() == [f"{name} True" for name in sorted(EVERY) if "iq" in name]
