"""A grid that is defined in one file, this one, works everywhere with no other edit."""

import json

import pytest
import torch

import qworkbench as qw
from qworkbench.core.errors import SettingError
from qworkbench.grids import GRIDS, Grid, QuantizedWeight, Scheme
from qworkbench.layers.packed_linear import PackedLinear, packed_layers
from qworkbench.methods.common.hessian import damped, factor
from qworkbench.methods.common.method import METHODS, Solver
from qworkbench.methods.descent import sweep
from qworkbench.methods.gptq import gptq
from qworkbench.widgets.recipe_form import RecipeForm
from tests.methods.test_solvers import loss, problem
from tests.support.helpers import assert_same_weights, logits, plain_logits


class Cubes(Grid):
    name = "cubes"
    summary = "Levels that crowd around zero"
    bits = 4
    table = torch.linspace(-1, 1, 16) + torch.linspace(-1, 1, 16) ** 3


class Checkerboard(Grid):
    """The D4 lattice: whole numbers with an even sum. 1,201 of them take codes of 11 bits."""

    name = "d4"
    summary = "One code for four weights"
    bits, group_size = 3, 32
    table = (cube := torch.cartesian_prod(*[torch.arange(-3.0, 4)] * 4))[cube.sum(1) % 2 == 0]


@pytest.fixture(autouse=True)
def registered():
    for kind in (Cubes, Checkerboard):
        GRIDS.add(kind)
    yield
    for kind in (Cubes, Checkerboard):
        GRIDS.remove(kind.name)


each_grid = pytest.mark.parametrize("grid", ["cubes", "d4"])


def in_runs(size):
    def solver(W, H, nearest):
        return torch.cat([nearest(W[:, j : j + size], j) for j in range(0, W.shape[1], size)], 1)

    return solver


@pytest.mark.parametrize(("grid", "bits"), [("cubes", 4 + 32 / 32), ("d4", 11 / 4 + 32 / 32)])
def test_it_is_planned_packed_and_saved(grid, bits, study, tmp_path):
    recipe = qw.Recipe(grid=grid, group_size=32)
    plan, variant = study.plan(recipe), study.quantize(recipe, name="new")
    assert not plan.conflicts and plan.format == "qworkbench"
    assert plan.bits_per_weight == variant.bits_per_weight == bits
    assert {layer.scheme.grid for layer in packed_layers(variant.model).values()} == {grid}
    torch.testing.assert_close(logits(variant.model), plain_logits(variant.model), rtol=0, atol=5e-3)
    assert len(variant.chat("Hello", max_new_tokens=3).token_ids) == 3

    folder = variant.save(tmp_path / "variant").path
    assert qw.Recipe.open(folder / "recipe.json") == variant.recipe and variant.recipe.grid == grid
    assert_same_weights(qw.load(folder, device="cpu"), variant)
    assert_same_weights(qw.Study.open(study.save(tmp_path / "study"), device="cpu").variants["new"], variant)


@each_grid
def test_the_command_line_lists_and_takes_it(grid, run, tiny_folder):
    assert json.loads(run("list", "--json").out)["grid"][grid] == GRIDS[grid].summary
    run("quantize", tiny_folder, "--out", "out", "--grid", grid, "--method", "rtn", "--card-windows", 0)
    assert {layer.scheme.grid for layer in packed_layers(qw.load("out", device="cpu").model).values()} == {grid}


@each_grid
def test_the_form_offers_and_keeps_it(grid):
    form, recipe = RecipeForm(lambda: None), qw.Recipe(grid=grid, overrides={"mlp": {"grid": "nf4"}})
    assert (grid.upper(), grid) in form._plain["grid"].options
    form.write(recipe)
    assert form.read() == recipe


@each_grid
def test_the_microscope_and_the_playground_take_it(grid, study):
    seen = study.microscope("layers.1.mlp.down_proj", methods=["rtn", "gptq"], grid=grid)
    W = study.model.model.layers[1].mlp.down_proj.weight.detach()
    errors = GRIDS[grid].min_max(W, seen.scheme, W.dtype).errors(W)
    assert seen.scheme.grid == grid and seen.trials["rtn"].weight_error == pytest.approx(errors.norm() / W.norm())
    assert seen.trials["gptq"].weight_error > seen.trials["rtn"].weight_error  # it moves weights on purpose
    group = study.playground("layers.1.mlp.down_proj", grid=grid, bits=GRIDS[grid].bits, group_size=32)
    assert len(group.levels) == {"cubes": 16, "d4": 7}[grid] and 0 < group.error < 0.4


@each_grid
def test_every_solver_runs_on_it_and_those_that_calibrate_beat_rounding(grid, study):
    solvers = {name: kind for name, kind in METHODS.items() if issubclass(kind, Solver) and kind.rounds}
    for name, kind in solvers.items():
        own = {"solver": in_runs(GRIDS[grid].dim)} if kind.takes_function else {}
        study.quantize(qw.Recipe(method=name, grid=grid), name=name, **own)
    stacks = {"clip": {}, "awq": {}, "descent": {}, "omniquant": {"steps": 8}, "autoround": {"steps": 8}}
    for name, settings in stacks.items():
        study.quantize(qw.Recipe(method=name, grid=grid, **settings), name=name)
    kl = {name: score.kl for name, score in study.perplexity(windows=4).items()}
    assert kl["own"] == pytest.approx(kl["rtn"])
    for name in {*solvers, "clip", "awq", "descent"} - {"rtn", "own"}:
        assert kl[name] < kl["rtn"], name
    assert max(kl["omniquant"], kl["autoround"]) < 1.1 * kl["rtn"]


@pytest.mark.parametrize("act_order", [False, True])
def test_gptq_gives_each_vector_the_best_code_once_later_columns_make_up_for_it(act_order):
    W, _, H = problem(outputs=6)
    qparams, factored = GRIDS["d4"].min_max(W, Scheme.of_grid("d4"), W.dtype), factor(H, 0.01, act_order, dim=4)
    solved = gptq(W, factored, qparams)
    assert loss(W, H, solved).sum() < 0.7 * loss(W, H, qparams.round(W)).sum()

    # By brute force: the inverse Hessian of the columns that are left says what an error costs, and where it goes.
    aims, left, H = W.double(), factored.order, damped(H.double(), 0.01)
    while len(left):
        inverse, now = H[left][:, left].inverse(), left[:4]
        errors = aims[:, None, now] - Checkerboard.table * qparams.sizes[:, now[0] // 32, None, None]
        codes = (errors @ inverse[:4, :4].inverse() * errors).sum(-1).argmin(1)
        assert codes.tolist() == solved.codes[:, now[0] // 4].tolist()
        aims[:, left] -= errors[range(6), codes] @ inverse[:4, :4].inverse() @ inverse[:4]
        left = left[4:]


def test_a_sweep_over_vectors_lowers_every_rows_loss():
    W, _, H = problem()
    start = GRIDS["d4"].min_max(W, Scheme.of_grid("d4"), W.dtype).round(W)
    once = sweep(W, H, start)
    assert (loss(W, H, once) < loss(W, H, start)).all()
    assert (loss(W, H, sweep(W, H, once)) <= 1.0001 * loss(W, H, once)).all()


def test_vectors_survive_parting_stacking_and_packing():
    W = problem(inputs=256)[0]
    weight = GRIDS["d4"].min_max(W, Scheme.of_grid("d4"), torch.bfloat16).round(W)
    assert weight.codes.shape == (24, 64) and weight.shape == W.shape and weight.codes.max() > 255
    layer = PackedLinear(QuantizedWeight.stacked(weight.split([5, 19])), None)
    assert layer.words.nbytes == 32 * 64 * 11 // 8  # in whole tiles
    torch.testing.assert_close(layer(torch.eye(256)).T, weight.dequantize(), rtol=0, atol=0)


def test_a_solver_that_rounds_one_column_of_a_vector_is_told_what_to_do(study):
    with pytest.raises(SettingError, match=r"W\[:, j : j \+ 4\]"):
        study.quantize(qw.Recipe(method="own", grid="d4"), solver=in_runs(1))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"bits": None}, "Set its bits"),
        ({"bits": 3}, "2 to 8 rising levels"),
        ({"table": torch.tensor([1.0, -1])}, "rising levels"),
        ({"table": torch.eye(4)}, "group_size"),
    ],
)
def test_a_grid_that_cannot_work_is_refused_as_it_is_added(fault, message):
    with pytest.raises(SettingError, match=message):
        GRIDS.add(type("Faulty", (Cubes,), {"name": "faulty", **fault}))
    assert "faulty" not in GRIDS
