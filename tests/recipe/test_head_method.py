"""The setting that says what solves the head and the embeddings."""

import pytest

import qworkbench as qw
from qworkbench.core.errors import SettingError
from qworkbench.widgets.recipe_form import RecipeForm
from tests.support.helpers import assert_same_weights, study_of


def test_each_better_method_gives_a_better_head_and_the_default_is_clip_and_gptq():
    study = study_of(tie_word_embeddings=False)
    for method in ("rtn", "clip", "clip+gptq", None):
        study.quantize(qw.Recipe(method="gptq", bits=8, head_bits=3, head_method=method), name=method or "default")
    scores = study.perplexity(windows=4)
    assert scores["clip+gptq"].kl < scores["clip"].kl < scores["rtn"].kl
    assert scores["default"].kl == scores["clip+gptq"].kl
    assert_same_weights(study.variants["default"], study.variants["clip+gptq"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head_method": "gptq"}, "stays in float"),
        ({"head_method": "corrected", "head_bits": 4}, "more than one layer"),
        ({"head_method": "awq", "head_bits": 4}, "cannot be the head's method"),
        ({"head_method": "hqq", "head_bits": 4}, "cannot be the head's method"),
    ],
)
def test_a_method_that_cannot_solve_it_is_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        qw.Recipe(**settings)


@pytest.mark.parametrize("method", ["rtn", "clip+gptq+descent"])
def test_a_file_and_the_form_keep_it(method, tmp_path):
    form, recipe = RecipeForm(lambda: None), qw.Recipe(head_bits=4, head_method=method)
    form.write(qw.Recipe.open(recipe.save(tmp_path / "recipe.json")))
    assert form.read() == recipe and recipe.head_method == method
    form._plain["head_bits"].index = 0
    assert form.read() == qw.Recipe()
