"""A method that is defined in one file, this one, works everywhere with no other edit."""

import json
from dataclasses import dataclass

import pytest
import torch

import qworkbench as qw
from qworkbench.core.errors import SettingError
from qworkbench.methods.common.method import METHODS, Solver, setting
from qworkbench.methods.gptq import textbook_gptq
from qworkbench.widgets.recipe_form import RecipeForm
from tests.support.helpers import assert_same_weights


@dataclass(frozen=True)
class Wary(Solver):
    name = "wary"
    summary = "GPTQ, with less trust in what calibration says of pairs of inputs"

    trust: float = setting(0.5, "Trust", "A factor on the Hessian, off its diagonal", most=1)

    def round(self, W, H, qparams):
        return qparams.round(textbook_gptq(W, torch.lerp(H.diag().diag(), H, self.trust), qparams))


@pytest.fixture(autouse=True)
def registered():
    METHODS.add(Wary)
    yield
    METHODS.remove(Wary.name)


def test_it_is_planned_and_its_setting_reaches_it(study):
    assert study.plan(qw.Recipe(method="wary")).recipe.trust == 0.5
    plain, idle, trusting = (
        study.quantize(qw.Recipe(bits=3, **settings))
        for settings in ({"method": "rtn"}, {"method": "wary", "trust": 0}, {"method": "wary"})
    )
    assert_same_weights(idle, plain)
    scores = study.perplexity(windows=4)
    assert scores[trusting.name].kl < scores[plain.name].kl


def test_its_setting_is_checked_and_belongs_to_it():
    with pytest.raises(SettingError, match="trust"):
        qw.Recipe(method="wary", trust=2)
    with pytest.raises(SettingError, match="no use for trust"):
        qw.Recipe(method="gptq", trust=0.75)


def test_it_stacks_and_comes_back_from_a_saved_recipe_and_study(study, tmp_path):
    variant = study.quantize(qw.Recipe(method="awq+wary+descent", trust=0.75), name="new")
    recipe = qw.Recipe.open(variant.recipe.save(tmp_path / "recipe.json"))
    assert recipe == variant.recipe and recipe.trust == 0.75
    again = qw.Study.open(study.save(tmp_path / "study"), device="cpu").variants["new"]
    assert again.recipe == recipe
    assert_same_weights(again, variant)


@pytest.mark.parametrize("settings", [{}, {"trust": 0.75}])
def test_its_checkpoint_loads_where_it_is_not_defined(settings, study, tmp_path):
    variant = study.quantize(qw.Recipe(method="wary", **settings))
    folder = variant.save(tmp_path / "out").path
    METHODS.remove("wary")
    with pytest.warns(qw.QWorkbenchWarning, match="without their recipe.*(wary|trust)"):
        loaded = qw.load(folder, device="cpu")
    assert loaded.recipe is None
    assert_same_weights(loaded, variant)


def test_the_command_line_lists_and_takes_it(run, tiny_folder):
    assert json.loads(run("list", "--json").out)["method"]["wary"] == Wary.summary
    little = ("--samples", 4, "--seq-len", 64, "--card-windows", 0)
    run("quantize", tiny_folder, "--out", "out", "--method", "wary", "--set", "trust=0.25", *little)
    recipe = qw.load("out", device="cpu").recipe
    assert (recipe.method, recipe.trust) == ("wary", 0.25)


def test_the_form_offers_it_and_keeps_its_setting():
    form, recipe = RecipeForm(lambda: None), qw.Recipe(method="wary", trust=0.25)
    form.write(recipe)
    assert form.read() == recipe


def test_the_microscope_tries_it(study):
    trials = study.microscope("layers.1.mlp.up_proj", methods=["rtn", "wary"]).trials
    assert trials["wary"].output_error < trials["rtn"].output_error


def test_it_can_solve_the_head(study):
    heads = [
        study.quantize(qw.Recipe(method="gptq", head_bits=3, head_method=method)).model.lm_head.weight
        for method in ("rtn", "wary")
    ]
    assert not torch.equal(*heads)
