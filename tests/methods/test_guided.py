"""The guided method: its rule for rows, the backward pass that guides it, and the text that the model writes."""

from dataclasses import replace

import pytest
import torch

import qworkbench as qw
from qworkbench.core.progress import silent
from qworkbench.grids.common.qparams import min_max_qparams
from qworkbench.grids.common.scheme import Scheme
from qworkbench.inference.self_calibration import opening_ids, write_windows
from qworkbench.layers.packed_linear import packed_layers
from qworkbench.methods import guided
from qworkbench.methods.guided import Guidance, solve_in_parts
from qworkbench.models.structure.bases import Bases
from tests.support.helpers import assert_same_weights, logits, random_ids, study_of
from tests.support.tiny import FAMILIES, tiny_model


def nearest(W):
    return min_max_qparams(W, Scheme(4, 16, False), torch.float32).round(W)


def curvature(size, generator):
    D = torch.randn(4, size, generator=generator)
    return D.T @ D + 0.05 * torch.eye(size)


def test_each_row_aims_at_the_best_answer_to_the_rows_before_it(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    W, F = torch.randn(12, 32, generator=generator), curvature(12, generator)
    monkeypatch.setattr(guided, "PARTS", 12)
    found = solve_in_parts(W, [F], 0.1, nearest).dequantize()

    order = (F.diagonal() * W.square().sum(1)).argsort(descending=True)
    F = F + torch.diag(0.1 * F.diagonal() + 1e-3 * F.diagonal().mean())
    for done in range(12):
        fixed, free = order[:done], order[done:]
        best = W[free] + torch.linalg.solve(F[free][:, free], F[free][:, fixed] @ (W - found)[fixed])
        torch.testing.assert_close(found[free[:1]], nearest(best[:1]).dequantize(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("sizes", [[64], [40, 3, 21]])
def test_rows_that_make_up_for_each_other_lose_less(sizes):
    generator = torch.Generator().manual_seed(0)
    W, curvatures = torch.randn(64, 32, generator=generator), [curvature(size, generator) for size in sizes]
    errors = [W - weight.dequantize() for weight in (nearest(W), solve_in_parts(W, curvatures, 0.1, nearest))]
    alone, together = (torch.trace(E.T @ torch.block_diag(*curvatures) @ E) for E in errors)
    assert together < 0.6 * alone


@pytest.mark.parametrize("F", [torch.zeros(5, 5), torch.diag(torch.arange(5.0))])
def test_outputs_that_never_meet_are_rounded_as_if_alone(F):
    W = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))
    assert torch.equal(solve_in_parts(W, [F], 0, nearest).dequantize(), nearest(W).dequantize())


def test_the_backward_pass_predicts_the_kl_of_a_small_error(study, monkeypatch):
    name, window, probes = "model.layers.0.self_attn.o_proj", random_ids(1, 6), 200
    gradients = []
    monkeypatch.setattr(Guidance, "_record", lambda self, name, number, gradient: gradients.append(gradient))
    Guidance(study.model, study.structure, [name], [window[0]] * probes, 0, silent)

    error = 0.02 * torch.randn(1, 6, 64, generator=torch.Generator().manual_seed(1))
    p = logits(study.model, window).double().log_softmax(-1)
    with study.model.get_submodule(name).register_forward_hook(lambda module, args, output: output + error):
        q = logits(study.model, window).double().log_softmax(-1)
    predicted = sum((D * error).sum() ** 2 for D in gradients) / probes / 2
    assert predicted == pytest.approx(float((p.exp() * (p - q)).sum()), rel=0.25)


def test_a_curvature_follows_its_layer_into_a_new_basis(study):
    layer = study.structure.layers["model.layers.0.mlp.down_proj"]
    rotated = study.quantize(qw.Recipe(method="quarot+float"))
    found = []
    for model, bases in [(study.model, rotated.loaded.bases), (rotated.model, Bases())]:
        traced = Guidance(model, study.structure, [layer.name], [*random_ids(1, 24)], 0, silent)
        found.append(traced.curvatures([layer], bases)[layer])
    assert (found[0] - found[1]).norm() < 1e-3 * found[1].norm()


def test_the_hidden_units_of_the_mlp_are_solved_apart(study):
    found = {name.split(".")[-1] for name in guided.curvatures_in(study.structure.blocks[0])}
    assert found == {"q_proj", "k_proj", "v_proj", "o_proj", "down_proj"}


@pytest.mark.parametrize("family", FAMILIES)
def test_guidance_lowers_kl_on_held_out_text(family):
    """In a random model all errors matter alike. So this one's head reads only a few directions."""
    model = tiny_model(family, tie_word_embeddings=False)
    directions = torch.linalg.qr(torch.randn(64, 4, generator=torch.Generator().manual_seed(0))).Q
    model.lm_head.weight.data = 4 * model.lm_head.weight.data @ directions @ directions.T
    study = study_of(model)
    windows = study.calibrate("builtin", samples=32, seq_len=64).windows
    study.calibrate([list(window) for window in windows[::2]])
    for method in ("corrected", "guided"):
        study.quantize(qw.Recipe(method=method, bits=3), name=method)
    scores = study.perplexity(text=[list(window) for window in windows[1::2]])  # unseen, and of the same kind
    assert scores["guided"].kl < 0.95 * scores["corrected"].kl


def test_rows_that_are_solved_apart_still_share_a_unit(study):
    variant = study.quantize(qw.Recipe(method="guided", grid="nvfp4"))
    layers = packed_layers(variant.model.model.layers[0].self_attn)
    assert len({layers[f"{name}_proj"].quantized_weight().qparams.unit for name in "qkv"}) == 1
    assert study.perplexity(windows=2)[variant.name].kl < 0.03


@pytest.mark.parametrize(("family", "chats"), [("llama", 2), ("gpt2", 0)])
def test_the_model_writes_chats_and_goes_on_from_the_calibration(family, chats):
    study = study_of(family)
    given, state = study.calibration.windows, torch.get_rng_state()
    windows = write_windows(study.original, given, 1024, 0, lambda tokens: None)
    assert [len(window) for window in windows] == [128] * 8 and len(set(windows)) == 8
    assert torch.equal(torch.get_rng_state(), state)
    assert sum(window[:48] in {own[:48] for own in given} for window in windows) == 8 - chats
    if chats:
        opening = opening_ids(study.tokenizer)
        assert study.tokenizer.decode(opening).strip() == "<s>user:"
        assert sum(list(window[: len(opening)]) == opening for window in windows) == chats


def test_the_best_recipe_reports_each_phase_and_can_be_made_again(study, tmp_path):
    study.calibrate([random_ids(1, length, length)[0].tolist() for length in (3, 40, 64, 40)])
    events = []
    variant = study.quantize(qw.Recipe.named("best", own_tokens=256), progress=events.append)
    assert list(dict.fromkeys(event.task for event in events)) == ["Writing text", "Tracing errors", "Quantizing"]
    assert all(0 <= event.done <= event.total for event in events)
    folder = variant.save(tmp_path / "best").path
    assert_same_weights(study.quantize(qw.Recipe.open(folder / "recipe.json")), variant)
    with pytest.raises(AssertionError):
        assert_same_weights(study.quantize(replace(variant.recipe, seed=1)), variant)
    assert all(parameter.grad is None for parameter in study.model.parameters())


@pytest.mark.parametrize("phase", ["Writing text", "Tracing errors"])
def test_a_job_can_be_cancelled_before_its_first_block(study, phase):
    job = study.start(qw.Recipe.named("best", own_tokens=256))
    with pytest.raises(qw.Cancelled):
        job.run(progress=lambda event: event.task == phase and job.cancel())
    assert (job.state, job.blocks_done) == ("cancelled", 0)


def test_a_broken_model_is_named_before_any_block_is_solved(study):
    study.plan()
    study.model.model.norm.weight[0] = torch.nan
    for own_tokens, message in [(128, "wrote calibration text"), (0, "The gradient at")]:
        with pytest.raises(qw.QWorkbenchError, match=message):
            study.quantize(qw.Recipe(method="guided", own_tokens=own_tokens))


@pytest.mark.parametrize("settings", [{"own_tokens": 256}, {"method": "autoround", "steps": 4}])
def test_gradients_are_taken_in_inference_mode_and_of_a_model_made_there(settings):
    recipe = qw.Recipe.named("best", **settings)
    expected = study_of("llama").quantize(recipe)
    with torch.inference_mode():
        study = study_of("llama")
        assert_same_weights(study.quantize(recipe), expected)
    assert_same_weights(study.quantize(recipe), expected)


BROKEN_TEMPLATES = [
    "{{ raise_exception('no') }}",
    "{% for m in messages %}{% for c in m.content %}{{ c.text }}{% endfor %}{% endfor %}",
    {"rag": "{{ messages }}"},
]


@pytest.mark.parametrize("template", BROKEN_TEMPLATES)
def test_the_default_calibration_has_plain_chats_if_the_template_will_not_take_them(template):
    study = study_of("llama")
    study.tokenizer.chat_template = template
    calibration = study.calibrate(samples=8)
    assert len(calibration.windows) == 8 and "Assistant: " in "".join(study.tokenizer.batch_decode(calibration.windows))
    assert any("used as plain text" in notice for notice in calibration.notices)


@pytest.mark.parametrize("template", [*BROKEN_TEMPLATES, "Be kind. " * 60 + "{{ messages[0].content }}"])
def test_the_model_writes_prose_alone_if_it_cannot_open_a_chat(template):
    study = study_of("llama")
    study.tokenizer.chat_template = template
    given = study.calibration.windows
    assert "will write no chats" in study.plan(qw.Recipe.named("best")).notices[0]
    windows = write_windows(study.original, given, 512, 0, lambda tokens: None)
    assert {window[:48] for window in windows} <= {own[:48] for own in given} and len(windows) == 4


def test_too_much_text_to_write_is_blamed_on_own_tokens(study):
    assert "lower own_tokens" in study.plan(qw.Recipe.named("best", own_tokens=10**10)).conflicts[0]


def test_a_named_recipe_drops_the_settings_of_a_method_that_is_replaced():
    assert qw.Recipe.named("best", method="gptq") == qw.Recipe(method="gptq")
    assert qw.Recipe.named("best", method="awq+guided").own_tokens == qw.Recipe.named("best").own_tokens
