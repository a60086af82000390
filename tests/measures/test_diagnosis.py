"""From a token to a layer, and into the layer: each figure is checked against a plainer way of getting it."""

import numpy as np
import pytest
import torch

import qworkbench as qw
from qworkbench.core.progress import silent
from qworkbench.layers.packed_linear import PackedLinear
from qworkbench.measures.common import swapping
from qworkbench.measures.common.layer_inputs import LayerInputs
from qworkbench.models.linear import weight_of
from qworkbench.models.loaded import shared_copy
from qworkbench.models.structure.bases import Bases
from qworkbench.pipeline.sensitivity import estimate_sensitivity
from tests.support.helpers import logits, study_of
from tests.support.tiny import tiny_model

TEXT = "A class definition is an executable statement, and so is a function's."
LAYER = "model.layers.1.mlp.down_proj"
RTN = qw.Recipe(method="rtn")


def kl(original, model, ids):
    log_p, log_q = (logits(each, torch.tensor(ids)).log_softmax(-1) for each in (original, model))
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def with_layers_of(model, other, names):
    mixed = shared_copy(model)
    for name in names:
        mixed.set_submodule(name, other.get_submodule(name))
    return mixed


def with_outliers():
    model = tiny_model()
    model.model.layers[1].post_attention_layernorm.weight.data[7] *= 30
    return study_of(model)


# Tokens


@pytest.mark.parametrize(
    ("family", "method", "damaged"),
    [
        ("llama", "rtn", "model.layers.0.self_attn.v_proj"),
        ("llama", "quarot+awq", LAYER),
        ("qwen2", "gptq", "model.layers.1.mlp.up_proj"),
        ("gpt2", "rtn", "transformer.h.0.mlp.c_fc"),
    ],
)
def test_a_layer_that_is_damaged_on_purpose_is_named_first(family, method, damaged):
    study = study_of(family)
    variant = study.quantize(qw.Recipe(method=method, bits=6))
    layer = variant.model.get_submodule(damaged)
    weight = layer.quantized_weight()
    weight.codes[::3] = weight.codes[::3].flip(1)
    variant.model.set_submodule(damaged, PackedLinear(weight, layer.bias, layer.conv1d))

    damage = study.tokens(TEXT)
    blame = study.blame()
    assert blame.token == damage.worst[0] and blame.kl == pytest.approx(damage.kl.max(), rel=0.01)
    assert blame.ranking[0] == damaged and blame.share(damaged) > 0.8
    assert (study.selection.layer, study.selection.token) == (damaged, blame.token)
    estimate = study.sensitivity().estimate
    assert max(estimate, key=estimate.get) == damaged


def test_each_token_has_its_kl_and_both_models_guesses(study):
    variant, text = study.quantize(RTN), f"{TEXT} 雪"
    damage = study.tokens(text)
    assert "".join(damage.pieces) == f"<s>{text}" and damage.kl[0] == 0
    assert damage.kl[1:] == pytest.approx(kl(study.model, variant.model, [damage.ids])[0, :-1].numpy(), abs=1e-5)
    for model, guesses in ((study.model, damage.expected), (variant.model, damage.found)):
        odds, tokens = logits(model, torch.tensor([damage.ids]))[0, 3].softmax(-1).topk(5)
        assert [piece for piece, _ in guesses[4]] == [study.tokenizer.decode([token]) for token in tokens]
        assert [each for _, each in guesses[4]] == pytest.approx(odds.tolist(), rel=1e-3)


def test_a_chat_answer_is_scored_after_its_prompt(study):
    study.quantize(RTN)
    replies = study.chat("Hello", max_new_tokens=6)
    damage = study.tokens(replies)
    assert damage.ids[damage.first :] == replies["original"].token_ids and min(damage.worst) == damage.first
    assert study.tokens(replies["original"].conversation).first == 1


def test_a_repair_is_what_restoring_that_layer_gives(study):
    variant = study.quantize(RTN)
    damage, blame = study.tokens(TEXT), study.blame(5)
    for layer in (blame.ranking[0], blame.ranking[-1]):
        left = kl(study.model, with_layers_of(variant.model, study.model, [layer]), [damage.ids])[0, 4]
        assert blame.kl - blame.repairs[layer] == pytest.approx(float(left), rel=0.01)


@pytest.mark.parametrize("grid", [{}, {"grid": "nf4"}])
def test_repair_widens_the_worst_layers_and_measures_the_new_variant(study, grid):
    old = study.quantize(qw.Recipe(method="rtn", overrides={"down_proj": {"grid": "int", "bits": 2}}, **grid))
    study.tokens(TEXT)
    ranking, repair = study.blame().ranking, study.repair(3)
    new = study.variants[repair.variant]
    assert repair.layers == ranking[:3] and repair.before == old.name
    assert {name for name, s in study.plan(new.recipe).layers.items() if s.bits == 8} == set(repair.layers)
    assert all(after < before for before, after in (repair.token_kl, repair.text_kl, repair.held_out_kl))
    assert repair.bytes == (old.bytes, new.bytes)
    assert repair.held_out_kl[1] == study.perplexity(new, seq_len=128, windows=8)[new.name].kl


# Sensitivity


@pytest.mark.parametrize("method", ["rtn", "quarot+smoothquant"])
def test_the_estimate_agrees_with_the_measured_kl(study, method):
    variant = study.quantize(qw.Recipe(method=method, bits=5, overrides={"layers.0.mlp": {"bits": 4}}))
    study.sensitivity(measure="blocks", windows=4)
    result = study.sensitivity(measure="layers", windows=4)
    assert len(result.only) == len(result.all_but) == 16 and result.agreement() > 0.9
    assert result.agreement("blocks") is None  # two are too few
    with pytest.raises(qw.QWorkbenchError, match="'layers' or 'blocks'"):
        result.agreement("block")
    assert all(0.6 < result.estimate[name] / result.only[name] < 1.6 for name in result.estimate)
    assert all(0.6 < kl / result.only[name] < 1.6 for name, kl in result.block_estimate.items())
    assert result.whole == pytest.approx(study.perplexity(variant, seq_len=128, windows=4)[variant.name].kl, rel=0.03)


def test_an_error_that_is_the_same_for_every_token_is_left_to_the_correcting_solver():
    study, name = study_of(mlp_bias=True), "model.layers.0.mlp.down_proj"
    shifted = shared_copy(study.model)
    shifted.get_submodule(name).bias = torch.nn.Parameter(study.model.get_submodule(name).bias + 0.1)
    plain, corrected = (
        estimate_sensitivity(study.model, shifted, Bases(), [name], [range(5, 60)], silent, corrected=corrected)[name]
        for corrected in (False, True)
    )
    assert corrected < 1e-6 * plain


def test_trials_match_whole_passes_and_run_no_block_before_their_own(study):
    variant, ids, runs = study.quantize(RTN), [list(range(5, 40))], []
    study.sensitivity(text=ids)
    study.model.model.layers[0].mlp.register_forward_hook(lambda *_: runs.append(1))
    result = study.sensitivity(text=ids, measure="layers.1")
    assert len(result.only) == 7 and len(runs) < 7
    alone, without = (
        with_layers_of(study.model, variant.model, [LAYER]),
        with_layers_of(variant.model, study.model, [LAYER]),
    )
    assert result.only[LAYER] == pytest.approx(float(kl(study.model, alone, ids).mean()), rel=1e-3)
    assert result.all_but[LAYER] == pytest.approx(float(kl(study.model, without, ids).mean()), rel=1e-3)


def test_short_of_memory_the_originals_predictions_are_made_again_and_the_kl_is_the_same(study, monkeypatch):
    model, structure, windows = study.quantize(RTN).model, study.structure, [range(5, 40), range(50, 70)]
    trials, found = [{}, {LAYER: study.model.get_submodule(LAYER)}], []
    for free, kept in ((10**9, 2), (10**5, 0)):
        monkeypatch.setattr(swapping, "free_memory", lambda device, free=free: free)
        judge = swapping.Judge(study.model, windows, slice(None))
        assert len(judge._kept) == kept
        found.append(list(swapping.run_trials("rtn", model, structure, judge, trials)))
    assert found[0] == found[1] and min(found[0]) > 0


def test_a_stopped_measurement_keeps_what_it_has(study):
    study.quantize(RTN)

    def stop(event):
        if event.task == "Swapping layers" and event.done == 3:
            raise qw.Cancelled

    with pytest.raises(qw.Cancelled):
        study.sensitivity(measure="layers", progress=stop)
    assert len(study.sensitivity().only) == 3


# One group, and one layer


@pytest.mark.parametrize("settings", [{"bits": 3}, {"symmetric": False}, {"grid": "nf4"}, {"grid": "mxfp4"}])
@pytest.mark.parametrize(("family", "layer"), [("llama", LAYER), ("gpt2", "transformer.h.1.mlp.c_proj")])
def test_the_playground_rounds_as_rtn_does_and_needs_no_calibration(family, layer, settings):
    study = study_of(family)
    study._calibration = None
    group = study.playground(layer, row=5, group=2, group_size=32, **settings)
    variant = study.quantize(qw.Recipe(method="rtn", group_size=32, **settings))
    assert np.array_equal(group.weights, weight_of(study.model.get_submodule(layer))[5, 64:96])
    assert np.array_equal(group.rounded, variant.model.get_submodule(layer).quantized_weight().dequantize()[5, 64:96])
    assert set(group.rounded) <= set(group.levels) and study.calibration is None


def test_clipping_narrows_the_grid_and_pays_at_two_bits(study):
    whole, clipped = (study.playground(LAYER, bits=2, group_size="channel", clip=clip) for clip in (1, 0.6))
    assert clipped.levels == pytest.approx(0.6 * whole.levels, rel=2e-3) and clipped.error < whole.error
    assert not whole.clipped.any() and clipped.clipped.any() and dict(whole.error_by_clip)[0.6] == clipped.error


def test_the_microscope_shows_why_methods_beat_rounding():
    study, layer = with_outliers(), "model.layers.1.mlp.up_proj"
    seen = study.microscope(layer, bits=3, methods=["rtn", "awq", "gptq", "hqq"])
    errors = {name: trial.output_error for name, trial in seen.trials.items()}
    name = study.quantize(qw.Recipe(method="rtn", bits=3)).name
    assert errors["rtn"] == pytest.approx(study.layer_errors()[name].local[layer], rel=1e-3)
    assert errors["hqq"] < errors["rtn"] and errors["awq"] < 0.8 * errors["rtn"]
    plain, solved = study.microscope("1.self_attn.o_proj", methods=["rtn", "gptq"]).trials.values()
    assert solved.output_error < plain.output_error and solved.weight_error > plain.weight_error
    assert seen.salient == (7,) and seen.protection["none"] == pytest.approx(errors["rtn"], rel=1e-4)
    assert seen.protection["salient"] < 0.6 * seen.protection["random"] <= 0.6 * seen.protection["none"]
    assert seen.spectrum.sum() == pytest.approx((seen.activation**2).sum(), rel=1e-3)


def test_a_layers_inputs_are_read_once_and_only_a_few_are_kept(study):
    def reads(layer, **settings):
        events = []
        study.microscope(layer, methods="rtn", progress=events.append, **settings)
        return bool(events)

    assert [reads("0.self_attn.q_proj"), reads("0.self_attn.v_proj", bits=2)] == [True, False]
    assert all(reads(f"{block}.mlp.{name}_proj") for block in (0, 1) for name in ("up", "down"))
    assert reads("0.self_attn.q_proj")
    study.calibrate("builtin", samples=4, seq_len=64)
    assert reads("0.self_attn.q_proj")


def test_stepping_through_gptq_is_the_papers_update(study):
    layer = "model.layers.1.mlp.up_proj"
    first, later, last = (study.gptq_step(layer, columns=done) for done in (0, 10, 64))
    assert np.array_equal(first.now, first.before) and last.now == pytest.approx(last.now.round(), abs=1e-3)
    assert later.now[:, :10] == pytest.approx(last.now[:, :10], abs=1e-3)
    # With the rounded columns fixed, the others lie where the damped loss is least.
    (inputs,) = study.calibration_cache[LayerInputs].values()
    H = (inputs.H + 0.01 * inputs.H.diagonal().mean() * torch.eye(64))[later.channels][:, later.channels].numpy()
    moves = later.now - later.before
    assert moves[:, 10:] == pytest.approx(-moves[:, :10] @ H[:10, 10:] @ np.linalg.inv(H[10:, 10:]), abs=2e-3)
    assert np.abs(moves[:, 10:]).max() > 0.05 and last.gptq_error[-1] < last.rtn_error[-1]


def test_too_little_calibration_fits_itself_and_the_wrong_text_stays_worse(study):
    curve = study.calibration_curve(LAYER, against=["1 2 3 " * 900], bits=3)
    prose, digits = curve.curves.values()
    assert [point.samples for point in prose] == [1, 2, 4, 8, 16] and prose[-1].tokens == study.calibration.tokens
    assert prose[0].seen < 0.6 * prose[0].held_out and prose[-1].held_out < 0.7 * prose[0].held_out
    assert prose[-1].held_out < digits[-1].held_out and curve.rtn < prose[0].held_out


# The selection


def test_the_selection_stands_in_for_arguments_and_follows_its_variant(study):
    first, second = study.quantize(RTN, name="first"), study.quantize(RTN, name="second")
    assert study.selection.variant == "second"
    study.select(variant=first, layer="1.mlp.down_proj")
    assert study.playground().layer == LAYER and study.tokens(TEXT).variant == "first"
    study.select(token=4)
    assert study.blame().token == 4
    study.rename(first, "renamed")
    assert study.selection.variant == study.results.latest("blame").damage.variant == "renamed"
    study.remove(first)
    assert (study.selection.variant, study.selection.token) == (second.name, None)
    assert not {"tokens", "blame"} & set(study.results.overview())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda study: study.tokens(""), "no token to predict"),
        (lambda study: study.tokens("word " * 200), "at most 128"),
        (lambda study: study.tokens(7), "neither a string"),
        (lambda study: study.tokens(TEXT, "original"), "no error to trace"),
        (lambda study: study.blame(), r"study\.tokens\(text\)"),
        (lambda study: (study.tokens(TEXT), study.blame(0)), "token cannot be 0"),
        (lambda study: study.repair(), r"study\.blame\(\)"),
        (lambda study: (study.tokens(TEXT), study.blame(), study.repair(bits=4)), "No layer below 4 bits"),
        (lambda study: study.select(layer="mlp"), "matches 6 layers"),
        (lambda study: study.sensitivity(measure="block"), "Did you mean 'blocks'"),
        (lambda study: study.playground(row=64), "row cannot be 64"),
        (lambda study: study.playground(group_size=48), "do not divide"),
        (lambda study: study.microscope(methods=["corrected"]), "needs more than one layer"),
        (lambda study: study.gptq_step(columns=65), "from 0 to 64"),
    ],
)
def test_mistakes_are_explained(study, mistake, message):
    study.quantize(RTN)
    with pytest.raises(qw.QWorkbenchError, match=message):
        mistake(study)
