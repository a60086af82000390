import codecs
import json

import pytest

from qworkbench import QWorkbenchError, Recipe
from qworkbench.models.structure.patterns import matches
from qworkbench.recipe.recipe import amended


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 16}, "bits cannot be 16.*from 2 to 8"),
        ({"bits": 1}, "bits cannot be 1"),
        ({"bits": 4.5}, "bits cannot be 4.5"),
        ({"bits": True}, "bits cannot be True"),
        ({"bitz": 4}, "no setting 'bitz'.*Did you mean 'bits'"),
        ({"method": "gtpq"}, "Did you mean 'gptq'"),
        ({"group_size": 0}, "group_size cannot be 0.*channel"),
        ({"symmetric": "false"}, "symmetric cannot be 'false'"),
        ({"damping": float("nan")}, "damping cannot be nan"),
        ({"method": "rtn", "damping": 0.1}, "'rtn' has no use for damping"),
        ({"method": "gptq", "ridge": 1}, "'gptq' has no use for ridge"),
        ({"skip": [""]}, "not a layer pattern"),
        ({"skip": 3}, "not a layer pattern"),
        ({"overrides": {"mlp": 8}}, "overrides cannot be"),
        ({"overrides": {"mlp": {"method": "rtn"}}}, "override for 'mlp' has no setting 'method'"),
        ({"overrides": {"mlp": {"bits": 9}}}, "bits cannot be 9"),
    ],
)
def test_bad_settings_fail_by_name(settings, message):
    with pytest.raises(QWorkbenchError, match=message):
        Recipe(**settings)


def test_one_spelling_is_kept_for_each_idea():
    assert Recipe(group_size=-1) == Recipe(group_size=None) == Recipe(group_size="channel")
    assert Recipe(skip="mlp") == Recipe(skip=["mlp"])


def test_a_recipe_comes_back_from_its_file_and_from_its_repr(tmp_path):
    recipe = Recipe(method="gptq", bits=3, symmetric=False, skip=["o_proj"], overrides={"mlp": {"bits": 8}}, damping=0)
    recipe.save(tmp_path / "recipe.json")
    assert Recipe.open(tmp_path / "recipe.json") == recipe == eval(repr(recipe))
    assert repr(Recipe()) == "Recipe(bits=4)"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"grid": "fp8"}, (8, 64, True)),
        ({"grid": "q4_1"}, (4, "auto", False)),
        ({"method": "hqq"}, (3, 64, False)),
        ({"grid": "int"}, (3, 64, True)),
    ],
    ids=str,
)
def test_a_change_of_grid_or_method_drops_only_what_that_fixes(changes, expected):
    recipe = amended({"grid": "int", "bits": 3, "group_size": 64, "symmetric": True}, changes)
    assert (recipe.bits, recipe.group_size, recipe.symmetric) == expected


def test_saving_replaces_a_file_only_when_asked(tmp_path):
    path = Recipe(bits=3).save(tmp_path / "recipe.json")
    with pytest.raises(QWorkbenchError, match="overwrite=True"):
        Recipe(bits=8).save(path)
    assert Recipe.open(path).bits == 3
    assert Recipe.open(Recipe(bits=8).save(path, overwrite=True)).bits == 8


def test_a_recipe_does_not_share_the_callers_dictionary():
    overrides = {"mlp": {"bits": 8}}
    recipe = Recipe(overrides=overrides)
    overrides["mlp"]["bits"] = 99
    assert recipe.overrides["mlp"]["bits"] == 8


@pytest.mark.parametrize("encode", [lambda s: codecs.BOM_UTF8 + s.encode(), lambda s: s.encode("utf-16")])
def test_a_recipe_saved_on_windows_reads_the_same(tmp_path, encode):
    (tmp_path / "r.json").write_bytes(encode('{\r\n "bits": 3\r\n}'))
    assert Recipe.open(tmp_path / "r.json") == Recipe(bits=3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"version": 99}), "version 99.*Upgrade"),
        ('{"bits": 3,\n}', "not valid JSON.*line 2"),
        ('{"bits": 3, "bits": 4}', "'bits' twice"),
        ("[4]", "does not hold a recipe"),
        ("[" * 100_000, "nested too deeply"),
    ],
)
def test_a_bad_recipe_file_is_explained(tmp_path, text, message):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(QWorkbenchError, match=message):
        Recipe.open(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("down_proj", True),
        ("mlp", True),
        ("layers.10", True),
        ("layers.1", False),
        ("layers.1?.mlp", True),
        ("*.down_proj", True),
        ("down", False),
        ("*_proj", True),
        ("layers.mlp", False),
        ("down_proj.weight", False),
    ],
)
def test_patterns_match_whole_components(pattern, expected):
    assert matches(pattern, "model.layers.10.mlp.down_proj") == expected
