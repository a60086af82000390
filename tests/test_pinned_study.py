"""A study of version 1, with every kind of result and every class that such a study can hold, opens whole.

The release that wrote it also read the figures in `pinned/v1-full-study.json` from it. Neither is ever written again.
"""

import html
import re

import pytest

import qworkbench as qw
from qworkbench.grids import QuantizedWeight
from tests.support import pinned

EXPECTED = pinned.recorded("v1-full-study")
KINDS, VARIANTS = ([key.removeprefix(of) for key in EXPECTED if key.startswith(of)] for of in ("result: ", "variant: "))


def opened():
    return qw.Study.open(pinned.FIXTURES / "v1-full-study", device="cpu")


@pytest.fixture(scope="module", params=["as it is", "saved again"])
def old(request, tmp_path_factory):
    if request.param == "as it is":
        return opened()
    return qw.Study.open(opened().save(tmp_path_factory.mktemp("again") / "study"), device="cpu")


def stored_result(study, kind):
    return study.results.latest(kind)


@pytest.mark.parametrize("kind", KINDS)
def test_each_result_has_its_figures(old, kind):
    found, expected = pinned.figures(kind, stored_result(old, kind)), EXPECTED[f"result: {kind}"]
    pinned.assert_same_figures(found, expected, 1e-5)


def test_the_report_shows_each_results_figures(old, tmp_path):
    page = old.report(tmp_path / "report.html").read_text(encoding="utf-8")
    cells = {html.unescape(cell) for cell in re.findall(r"<td[^>]*>(.*?)</td>", page, re.DOTALL)}
    lost = {kind: {*map(html.unescape, shown)} - cells for kind, shown in EXPECTED["report"].items()}
    assert {kind: figures for kind, figures in lost.items() if figures} == {}


def test_the_votes_the_calibration_and_the_selection_are_kept(old):
    assert [[vote.a, vote.b, vote.choice, vote.match.a, vote.match.b] for vote in old.arena.votes] == EXPECTED["votes"]
    pinned.assert_same_figures(pinned.figures("ratings", old.arena.ratings()), EXPECTED["result: ratings"], 1e-5)
    assert [list(window) for window in old.calibration.windows] == pinned.CALIBRATION
    assert [old.selection.variant, old.selection.layer, old.selection.token] == EXPECTED["selection"]


def as_the_release_expanded(weight, today=QuantizedWeight.dequantize):
    """It took scale × (code − zero) on grids with offsets too, which may differ from llama.cpp in the last bit."""
    W = weight.in_place(weight.steps().mul_(weight.qparams.sizes[..., None]).flatten(1))
    assert (W - today(weight)).abs().max() <= 2**-21 * W.abs().max()
    return W


def test_each_variant_is_the_same_model(old, tmp_path, monkeypatch):
    assert list(old.variants) == VARIANTS
    fresh = qw.Study(old.model, tokenizer=old.tokenizer, device="cpu")  # it has no stored score to answer with
    for name, variant in old.variants.items():
        expected = EXPECTED[f"variant: {name}"]
        assert (variant.kind, variant.bits_per_weight) == (expected["kind"], pytest.approx(expected["bits_per_weight"]))
        settings = {key: value for key, value in (expected["recipe"] or {}).items() if key != "version"}
        recipe = variant.recipe.to_dict() if variant.recipe else {}
        assert pinned.plain({key: recipe[key] for key in settings}) == pinned.plain(settings), name
        if "digest" in expected:  # scale × (code − zero) is the same on every machine
            with monkeypatch.context() as patch:
                patch.setattr(QuantizedWeight, "dequantize", as_the_release_expanded)
                saved = variant.save(tmp_path / name, format="dense")
            assert pinned.digest(pinned.saved_tensors(saved.path)) == expected["digest"], name
        fresh.add(variant, name=name)
    scores = fresh.perplexity(text=pinned.HELD_OUT)
    for name in VARIANTS:
        assert scores[name].kl == pytest.approx(EXPECTED[f"variant: {name}"]["kl"], rel=0.03), name


def test_work_goes_on_from_what_was_stored():
    study = opened()
    study.select(variant="w3")
    expected = EXPECTED["result: blame"]
    pinned.assert_same_figures(pinned.figures("blame", study.blame(expected["token"])), expected, 0.01)
    errors = pinned.figures("layer_errors", study.layer_errors("w3", "rotated", text=pinned.HELD_OUT))
    pinned.assert_same_figures(errors, EXPECTED["result: layer_errors"], 0.03)  # these undo the stored transforms
