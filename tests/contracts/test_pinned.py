"""The outputs that a refactoring must not change. `tests/support/pinned.py` has the cases, and records them.

CPUs round float32 sums differently, and one code that falls the other way changes those after it. So tensors are
compared bit for bit where they need no sum, or where a probe shows the arithmetic that they were recorded with.
Elsewhere, most of a sample of the first layers' weights must agree, and the KL must be within 15%.
"""

import json
import re

import numpy as np
import pytest
import torch

from tests.support import pinned
from tests.support.pinned import assert_same_figures

RECORDED = {group: pinned.recorded(group) for group in pinned.GROUPS}


@pytest.fixture(autouse=True)
def one_thread():
    """The order of a sum depends on how many threads share it."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def recorded_alike(expected):
    return pinned.arithmetic() == expected["arithmetic"]


def assert_same_tensors(found, expected, case):
    assert found["layout"] == expected["layout"], "the tensors' names, dtypes or shapes have changed"
    same = np.isclose(found["sample"], expected["sample"], rtol=0.01).mean()
    rows_interact = re.search("guided|omniquant|autoround", case.get("method", ""))  # so one code moves many
    assert same >= (0.5 if rows_interact else 0.9), f"{same:.0%} of the first layers' sample is within 1%"
    needs_no_sum = case.get("method") == "rtn" and "static" not in str(case)
    if needs_no_sum or recorded_alike(expected):
        assert found["digest"] == expected["digest"]


def recipe_file(content, folder):
    (folder / "recipe.json").write_text(json.dumps(content), encoding="utf-8")
    return folder / "recipe.json"


def assert_made_again(case, expected, folder, from_file=True):
    found = pinned.observe_weights(case, folder, recipe_file(expected["recipe.json"], folder) if from_file else None)
    assert found["kind"] == expected["kind"]
    assert found["bits_per_weight"] == pytest.approx(expected["bits_per_weight"])
    assert_same_tensors(found, expected, case)
    assert found["kl"] == pytest.approx(expected["kl"], rel=0.01 if recorded_alike(expected) else 0.15, abs=1e-6)


@pytest.mark.parametrize("name", pinned.WEIGHTS)
def test_a_saved_recipe_gives_the_same_weights(name, tmp_path):
    assert_made_again(pinned.WEIGHTS[name], RECORDED["weights"][name], tmp_path)


@pytest.mark.parametrize("name", [name for name, case in pinned.WEIGHTS.items() if "target_bits" in case])
def test_a_budget_is_spent_alike(name, tmp_path):
    """Its saved recipe only lists the widths that it chose."""
    assert_made_again(pinned.WEIGHTS[name], RECORDED["weights"][name], tmp_path, from_file=False)


@pytest.mark.parametrize("name", pinned.HEADS)
def test_a_saved_recipe_gives_the_same_head(name, tmp_path):
    assert_made_again(pinned.HEADS[name], RECORDED["heads"][name], tmp_path)


@pytest.mark.parametrize("name", pinned.HEADS)
def test_a_new_recipes_head_is_no_worse(name):
    model, recipe, _ = pinned.split(pinned.HEADS[name])
    study, expected = pinned.study_of(model), RECORDED["heads"][name]
    variant = study.quantize(recipe)
    noise = 1e-4 if recorded_alike(expected) else 0.1
    assert study.perplexity(text=pinned.HELD_OUT)[variant.name].kl <= expected["kl"] * (1 + noise)


@pytest.mark.parametrize("name", pinned.FILES)
def test_a_format_writes_the_same_tensors(name, tmp_path):
    found, expected = pinned.observe_file(pinned.FILES[name], tmp_path), RECORDED["files"][name]
    assert found["quantization_config"] == expected["quantization_config"]
    assert_same_tensors(found, expected, pinned.FILES[name])


@pytest.mark.parametrize("name", pinned.PLANS)
def test_a_plan_is_the_same(name):
    found, expected = pinned.observe_plan(pinned.PLANS[name]), dict(RECORDED["plans"][name])
    for key in ("recipe", "suggestion"):  # a later recipe may spell out more settings, and must keep these
        settings, now = expected.pop(key) or {}, json.loads(json.dumps(found.pop(key) or {}))
        assert bool(now) == bool(settings), key
        assert {setting: now.get(setting) for setting in settings} | {"version": 1} == settings | {"version": 1}
    assert_same_figures(found, expected, 1e-9)


@pytest.mark.parametrize("name", pinned.MEASURES)
def test_a_measure_gives_the_same_figures(name):
    noise = 0.05 if name == "blame" else 2e-3  # a repair is a small difference between two KLs
    assert_same_figures(pinned.observe_measure(name), RECORDED["measures"][name], noise)


def test_the_cases_differ_from_each_other():
    """A setting that changed nothing on these models would not be pinned."""
    digests = [case["digest"] for group in ("weights", "heads", "files") for case in RECORDED[group].values()]
    assert len(set(digests)) == len(digests)
