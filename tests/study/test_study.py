import gc
import threading
import weakref
from functools import partial

import pytest
import torch

import qworkbench as qw
from qworkbench.core import progress
from tests.support.helpers import assert_same_weights
from tests.support.tiny import save_tiny

RTN = qw.Recipe(method="rtn")


def test_results_follow_a_rename_and_a_variant_keeps_its_colour(study):
    first, second = study.quantize(RTN), study.quantize(RTN)
    before = study.perplexity(windows=1)
    study.rename(second, "mine")
    study.remove(first)
    assert second.name == "mine" and dict(study.variants) == {"mine": second}
    kept = study.results.latest("perplexity")
    assert list(kept) == ["original", "mine"] and kept["mine"] is before["rtn-w4g64-2"]
    assert study.layer_errors().colours["mine"] == before.colours["rtn-w4g64-2"] == 2


def test_a_removed_variant_is_freed(study):
    model = weakref.ref(study.quantize(name="gone").model)
    study.layer_errors(), study.perplexity(windows=1), study.chat("Hi", max_new_tokens=2)
    study.remove("gone")
    gc.collect()
    assert model() is None


def test_changes_are_announced(study):
    heard = []
    unsubscribe = study.subscribe(heard.append)
    study.calibrate("builtin", samples=2)
    study.quantize(RTN)
    study.layer_errors()
    unsubscribe()
    study.quantize(RTN)
    assert heard == ["calibration", "variants", "layer_errors"]


def test_mistakes_with_variants_are_explained(study, tmp_path):
    with pytest.raises(qw.QWorkbenchError, match="no variant to measure"):
        study.layer_errors()
    variant = study.quantize(RTN, name="mine")
    stranger = qw.load(save_tiny(tmp_path / "other", vocab_size=600))
    mistakes = {
        "Did you mean 'mine'": lambda: study.perplexity("mien"),
        "'original' is taken": lambda: study.rename(variant, "original"),
        "'mine' is taken": lambda: study.start(RTN, name="mine"),
        "already": lambda: study.add(variant),
        r"qw\.load": lambda: study.add("folder"),
        "not in this study": lambda: study.chat("Hi", stranger),
        "different vocabularies": lambda: study.add(stranger),
        "progress cannot be True": lambda: study.perplexity(progress=True),
        "cannot be written": lambda: RTN.save(tmp_path / "nowhere" / "recipe.json"),
        "neither a corpus nor a file": lambda: study.calibrate("~nobody-at-all/text.txt"),
        "not a recipe": lambda: study.quantize({"bits": 4}),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(qw.QWorkbenchError, match=message):
            mistake()


def test_quantizing_without_a_calibration_makes_the_default_one(tiny_folder):
    study = qw.Study(tiny_folder)
    study.quantize(RTN)
    assert study.calibration is None
    study.quantize()
    assert study.calibration.tokens == 32 * 128


def test_two_threads_can_work_on_one_study(study):
    threads = [threading.Thread(target=study.quantize) for _ in range(2)]
    for thread in threads:
        thread.start()
    study.perplexity(windows=2)
    for thread in threads:
        thread.join()
    assert_same_weights(*study.variants.values())


def test_nothing_depends_on_the_default_dtype(study):
    """transformers changes it for the whole process while another thread loads or saves a model."""
    recipes = [qw.Recipe(method="quarot+awq+corrected+descent"), qw.Recipe(method="awq+omniquant", steps=3)]
    expected = [study.quantize(recipe) for recipe in recipes]
    torch.set_default_dtype(torch.bfloat16)
    try:
        found = [study.quantize(recipe) for recipe in recipes]
        study.layer_errors(), study.perplexity(windows=1), study.chat("Hi", max_new_tokens=3, temperature=1)
    finally:
        torch.set_default_dtype(torch.float32)
    for pair in zip(found, expected, strict=True):
        assert_same_weights(*pair)


def test_measuring_never_hooks_a_model_that_another_thread_may_be_using(study):
    variant, hooked = study.quantize(RTN), []
    layer = variant.model.model.layers[0].mlp.up_proj
    layer.register_forward_pre_hook(lambda *args: hooked.append(len(layer._forward_hooks)))
    study.layer_errors()
    assert hooked and not any(hooked)


def test_what_results_show_is_escaped(study):
    variant = study.quantize(RTN, name="<img src=x>")
    results = [study, variant, study.perplexity(windows=2), study.layer_errors(), study.chat("Hi", max_new_tokens=2)]
    for result in results:
        assert "&lt;img src=x&gt;" in result._repr_html_() and "<img" not in result._repr_html_()
        assert "<img src=x>" in repr(result)


def test_a_notice_points_at_the_users_own_line(study):
    with pytest.warns(qw.QWorkbenchWarning, match="Simulated") as caught:
        study.quantize(qw.Recipe(method="rtn", activations="int8"))
    assert {each.filename for each in caught if each.category is qw.QWorkbenchWarning} == {__file__}


def test_work_goes_on_where_progress_bars_are_switched_off(study, monkeypatch):
    monkeypatch.setattr(progress, "tqdm", partial(progress.tqdm, disable=True))
    assert study.quantize(qw.Recipe(method="rtn", head_bits=8)).kind == "packed"
