"""The log of results: nothing in it is lost, and nothing in it is computed again."""

from collections import Counter

import numpy as np
import pytest
import torch

import qworkbench as qw
from qworkbench.measures import perplexity
from qworkbench.measures.common import predictions
from tests.support.helpers import random_ids

WINDOWS = 8
TEXT = {"text": random_ids(WINDOWS, 24).tolist()}


@pytest.fixture
def passes(study):
    """The variants "a", "b" and "c", and how many real inputs each model's last block has read."""
    for name, bits in zip("abc", (4, 3, 2), strict=True):
        study.quantize(qw.Recipe(method="rtn", bits=bits), name=name)
    counts = Counter()
    for name, loaded in study.models().items():
        loaded.model.model.layers[-1].mlp.counted_as = name

    def count(module, given, output):
        if hasattr(module, "counted_as"):
            counts.update([module.counted_as] * len(given[0]) * (given[0].shape[1] > 2))

    with torch.nn.modules.module.register_module_forward_hook(count):  # on a model, it would rule out any reuse
        yield counts


def stop_after(done):
    def progress(event):
        if event.done >= done:
            raise qw.Cancelled("stopped")

    return progress


def assert_as_if_fresh(study, scores):
    study.forget(*study.results)
    study.cache.clear()
    for name, fresh in study.perplexity(*scores, **TEXT).items():
        for sums in ("window_loss", "window_kl", "window_agreements"):
            np.testing.assert_allclose(getattr(scores[name], sums), getattr(fresh, sums), rtol=1e-6)


def test_a_third_variant_costs_only_its_own_passes_and_joins_the_table(study, passes):
    study.perplexity("a", "b", **TEXT)
    passes.clear()
    study.perplexity("c", **TEXT)
    assert list(study.results.latest("perplexity")) == ["original", "a", "b", "c"]
    scores = study.perplexity(**TEXT)
    assert passes == {"c": WINDOWS}
    assert_as_if_fresh(study, scores)


def test_the_cache_of_the_original_follows_the_free_memory(study, passes, monkeypatch):
    window = 24 * study.model.config.hidden_size * 4
    monkeypatch.setattr(predictions, "free_memory", lambda _: 3.5 * window / predictions.CACHE_SHARE_OF_FREE_MEMORY)
    study.perplexity("a", **TEXT)
    passes.clear()
    scores = study.perplexity("b", **TEXT)
    assert passes == {"original": WINDOWS - 3, "b": WINDOWS}
    assert_as_if_fresh(study, scores)


def test_a_short_run_replaces_a_longer_one_nowhere(study, passes, tmp_path):
    long = study.perplexity("a", **TEXT)
    passes.clear()
    short = study.perplexity("a", windows=2, **TEXT)
    assert not passes and short["a"].window_kl.tolist() == long["a"].window_kl[[0, 4]].tolist()
    assert [each.protocol.windows for each in study.results.tables("perplexity")] == [2, WINDOWS]
    assert study.variants["a"].provenance.quality["kl"] == long["a"].kl
    assert long.table().html() in study.report(tmp_path / "report.html").read_text(encoding="utf-8")
    study.activations(2), study.activations(3), study.activations(1)
    assert [each.samples for each in study.results.tables("activations")] == [1, 3]


def test_a_stopped_run_keeps_what_it_scored_and_goes_on_from_there(study, passes):
    with pytest.raises(qw.Cancelled):
        study.perplexity("a", progress=stop_after(3), **TEXT)
    [kept] = study.results
    assert kept.stopped and "the first 3 of a run of 8" in kept.protocol
    with pytest.raises(qw.QWorkbenchError, match="cannot be compared"):  # those are three other windows
        kept.result["a"].minus(
            qw.Study(study.model, tokenizer=study.tokenizer).perplexity(windows=3, **TEXT)["original"]
        )
    passes.clear()
    scores = study.perplexity("a", **TEXT)
    assert passes == {"original": WINDOWS - 3, "a": WINDOWS - 3}
    assert_as_if_fresh(study, scores)


def test_results_belong_to_a_variant_and_not_to_its_name(study, passes):
    old = study.perplexity("a", "b", **TEXT)
    study.rename("b", "mine")
    study.remove("a")
    study.rename("c", "a")
    passes.clear()
    new = study.perplexity(**TEXT)
    assert passes == {"c": WINDOWS} and new["mine"].kl == old["b"].kl and new["a"].kl > old["a"].kl
    assert study.results[0].result["a (removed)"] is old["a"]
    assert list(study.results.latest("perplexity")) == ["original", "mine", "a"]


def test_a_model_that_was_edited_is_scored_again(study, passes):
    before = study.perplexity("a", **TEXT)
    study.model.model.layers[0].input_layernorm.weight.data *= 3
    scores = study.perplexity("a", **TEXT)
    assert scores["original"].perplexity != before["original"].perplexity
    assert_as_if_fresh(study, scores)


@pytest.mark.parametrize("edit", ["one weight", "one code", "signs", "two columns", "hook", "forward", "module"])
def test_any_edit_is_measured(study, passes, edit):
    mlp, packed = (each.model.model.layers[1].mlp for each in (study, study.variants["a"]))
    W, strength = mlp.down_proj.weight.data, [1.0]
    if edit == "hook":
        packed.register_forward_hook(lambda module, given, output: strength[0] * output)
    before = study.perplexity("a", **TEXT)
    strength[0] = 0.0
    if edit == "one weight":
        W[37, 91] += 1
    elif edit == "one code":
        packed.down_proj.words.view(-1)[201] ^= 8
    elif edit == "signs":
        W *= -1
    elif edit == "two columns":
        W[:, [20, 21]] = W[:, [21, 20]]
    elif edit == "forward":
        packed.forward = torch.zeros_like
    elif edit == "module":
        packed.act_fn = torch.nn.Tanh()
    assert study.perplexity("a", **TEXT)["a"].kl != before["a"].kl


def test_a_reopened_study_does_not_score_again(study, passes, tmp_path, monkeypatch):
    scores = study.perplexity(**TEXT)
    again = qw.Study.open(study.save(tmp_path / "study"), device="cpu")
    monkeypatch.delattr(perplexity, "final_streams")
    assert again.perplexity(**TEXT).records() == scores.records()


@pytest.mark.parametrize(
    ("name", "settings"), [("layer_errors", TEXT), ("partings", {"prompts": ["Hello"], "max_new_tokens": 3})]
)
def test_other_measures_run_only_the_variants_that_are_new(study, passes, name, settings):
    first = study.measure(name, "a", **settings)
    both = study.measure(name, "a", "b", **settings)
    assert both["a"] is first["a"] and list(both) == ["a", "b"]
    study.measure(name, "c", **settings)
    assert list(study.results.latest(name)) == ["a", "b", "c"]


def test_a_new_calibration_leaves_the_old_ones_results_in_the_log_only(study):
    study.activations(1)
    study.calibrate("builtin", samples=2, seq_len=32)
    assert study.results.latest("activations") is None and [each.measure for each in study.results] == ["activations"]


def test_conversations_are_kept_whole_and_a_forgotten_one_is_gone(study, tmp_path):
    study.quantize(qw.Recipe(method="rtn"))
    private = study.chat("My secret", max_new_tokens=2)
    study.chat("Another topic", max_new_tokens=2)
    study.tokens(study.chat("Tell me more", after=private, max_new_tokens=2))
    study.blame()
    folder = study.save(tmp_path / "study")
    again = qw.Study.open(folder)
    prompts = [[turn["original"].messages[-1]["content"] for turn in turns] for turns in again.conversations]
    assert prompts == [["Another topic"], ["My secret", "Tell me more"]]
    assert "My secret" in again.report(tmp_path / "report.html").read_text(encoding="utf-8")
    again.forget_chat(private)
    assert [each.measure for each in again.results] == ["chat"] and again.selection.token is None
    saved = b"".join(path.read_bytes() for path in again.save(folder, overwrite=True).rglob("*.json"))
    assert b"Another topic" in saved and b"My secret" not in saved
