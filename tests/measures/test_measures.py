"""Perplexity, layer errors and activation sizes, against loops written by hand."""

import numpy as np
import pytest
import torch

import qworkbench as qw
from qworkbench.data.builtin import read_builtin
from tests.support.helpers import logits, random_ids, study_of, weights
from tests.support.tiny import VOCABULARY, tiny_model

RTN = qw.Recipe(method="rtn", bits=3)
TEXT = [read_builtin(False)[:2000]]


def ids_of(study):
    return torch.tensor(study.tokenizer(TEXT[0]).input_ids)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_the_papers_protocol_matches_a_plain_loop(study, batch_size):
    variant, ids = study.quantize(RTN), ids_of(study)
    scores = study.perplexity(text=TEXT, seq_len=50, batch_size=batch_size, protocol="papers")
    windows = ids[: len(ids) // 50 * 50].view(-1, 50)
    p, q = (logits(model, windows)[:, :-1].log_softmax(-1) for model in (study.model, variant.model))
    losses = -q.gather(2, windows[:, 1:, None]).mean((1, 2))
    kls = (p.exp() * (p - q)).sum(-1).mean(1)

    score = scores[variant.name]
    assert score.tokens == 49 * len(windows) and not scores.protocol.partial
    assert score.perplexity == pytest.approx(losses.mean().exp().item(), rel=1e-4)
    assert score.kl == pytest.approx(kls.mean().item(), rel=1e-3)
    assert score.kl_stderr == pytest.approx(kls.std().item() / len(kls) ** 0.5, rel=1e-3)
    assert score.top1_agreement == pytest.approx((p.argmax(-1) == q.argmax(-1)).float().mean().item(), abs=0.003)
    assert score.running_perplexity[[0, -1]] == pytest.approx([losses[0].exp().item(), score.perplexity], rel=1e-4)
    assert (scores["original"].kl, scores["original"].top1_agreement) == (0, 1)


@pytest.mark.parametrize("stride", [20, 49, 50])
def test_a_stride_scores_each_token_once_and_keeps_the_tail(study, stride):
    ids, losses, scored_until = ids_of(study), [], 0
    for start in range(0, len(ids), stride):
        window = ids[start : start + 50]
        each = torch.nn.functional.cross_entropy(
            logits(study.model, window[None])[0, :-1], window[1:], reduction="none"
        )
        losses += [loss for position, loss in enumerate(each.tolist(), start + 1) if position >= scored_until]
        scored_until = start + len(window)
    score = study.perplexity(text=TEXT, seq_len=50, stride=stride, batch_size=3, protocol="papers")["original"]
    assert score.tokens == len(losses) == len(ids) - (1 if stride < 50 else -(-len(ids) // 50))
    assert score.perplexity == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)


def test_the_interval_is_that_of_a_paired_t_test(study):
    name = study.quantize(RTN).name
    scores = study.perplexity(text=TEXT, seq_len=50, windows=10)
    gaps = (scores[name].window_loss - scores["original"].window_loss) / 49
    reach = 2.262 * gaps.std(ddof=1) / 10**0.5
    expected = scores["original"].perplexity * np.expm1([gaps.mean() - reach, gaps.mean() + reach])
    assert scores.difference(name).interval == pytest.approx(tuple(expected), abs=0.01 * (expected[1] - expected[0]))
    assert study.perplexity(text=TEXT, windows=1).difference(name).interval is None


def test_scores_from_different_protocols_are_not_compared(study):
    short, long = (study.perplexity(text=TEXT, seq_len=n)["original"] for n in (32, 64))
    with pytest.raises(qw.QWorkbenchError, match=r"cannot be compared.*32 tokens.*64 tokens"):
        short.minus(long)


def test_a_head_of_zeros_scores_the_vocabulary_size_and_the_run_is_labelled():
    model = tiny_model()
    model.lm_head.weight.data.zero_()
    scores = study_of(model).perplexity(text="builtin", windows=3, protocol="papers")
    assert scores["original"].perplexity == pytest.approx(VOCABULARY, rel=1e-5)
    for label in ("built-in text", "partial run, 3 of", "128 tokens", "per token, no BOS", "381 tokens scored"):
        assert label in repr(scores)


def test_sliced_logits_equal_whole_ones_with_a_capped_head(monkeypatch):
    study, ids = study_of("gemma2", head_dim=16, final_logit_softcapping=1.0), random_ids(1, 60)
    monkeypatch.setattr("qworkbench.measures.common.predictions.LOGITS_PER_SLICE", 7 * VOCABULARY)
    sizes = []
    study.model.lm_head.register_forward_hook(lambda _, args, output: sizes.append(output.shape[1]))
    found = study.perplexity(text=ids)["original"].perplexity
    assert max(sizes) == 7
    assert found == pytest.approx(study.model(ids, labels=ids).loss.exp().item(), rel=1e-4)


def test_a_text_shorter_than_a_window_is_scored_whole_and_says_so(study):
    with pytest.warns(qw.QWorkbenchWarning, match="scored whole"):
        scores = study.perplexity(text=["A few words."])
    assert scores["original"].tokens == len(study.tokenizer("A few words.").input_ids)  # the first follows BOS
    assert (
        study.perplexity(text=["A few words."], protocol="papers")["original"].tokens == scores["original"].tokens - 1
    )


@pytest.mark.parametrize(
    "settings",
    [{"stride": 0}, {"stride": 129}, {"seq_len": 999}, {"windows": 0}, {"batch_size": 0}, {"protocol": "paper"}],
)
def test_bad_protocol_settings_are_refused_by_name(study, settings):
    with pytest.raises(qw.QWorkbenchError, match=next(iter(settings))):
        study.perplexity(text=TEXT, **settings)


def test_progress_carries_the_scores_so_far(study):
    events = []
    scores = study.perplexity(text=TEXT, windows=3, progress=events.append)
    assert [event.partial["original"].perplexity for event in events[1:]] == pytest.approx(
        scores["original"].running_perplexity
    )


@pytest.mark.parametrize("original_too", [False, True])
def test_a_nan_names_the_layer_and_says_whether_the_original_has_it(original_too):
    study = study_of(tiny_model())
    variant = study.quantize(RTN)
    norm = variant.model.model.layers[1].input_layernorm
    if original_too:
        norm.weight[0] = torch.nan  # in the storage that the two share
    else:
        norm.weight.data = norm.weight * torch.nan
    verdict = "^original gives" if original_too else "The original does not"
    for measure in (lambda: study.perplexity(windows=1), lambda: study.chat("Hi"), study.layer_errors):
        with pytest.raises(qw.QWorkbenchError, match=r"first in model\.layers\.1\.input_layernorm") as caught:
            measure()
        caught.match(verdict)


def test_one_quantized_layer_has_local_error_only_there_and_accumulated_error_only_after(study):
    name = "model.layers.0.mlp.up_proj"
    others = [layer for layer in study.plan().layers if layer != name]
    variant = study.quantize(qw.Recipe(method="rtn", bits=3, skip=others))
    ids = random_ids(2, 32)
    errors = study.layer_errors(text=ids)[variant.name]
    assert [layer for layer, error in errors.local.items() if error > 1e-6] == [name]
    assert [layer for layer, error in errors.weight.items() if error > 0] == [name]
    order = list(errors.accumulated)
    assert [layer for layer in order if errors.accumulated[layer] > 1e-6] == order[order.index(name) :]

    def relative(found, expected):
        return ((found - expected).square().sum(-1) / expected.square().sum(-1)).mean().sqrt().item()

    inputs, layer = [], study.model.get_submodule(name)
    layer.register_forward_hook(lambda _, args, output: inputs.append(args[0]))
    theirs, ours = (m(ids, output_hidden_states=True).hidden_states[1] for m in (study.model, variant.model))
    X = inputs[0]
    assert errors.local[name] == pytest.approx(relative(X @ weights(variant)[name].T, X @ layer.weight.T), rel=1e-3)
    assert errors.stream[0] == pytest.approx(relative(ours, theirs), rel=1e-3)
    assert errors.accumulated["model.layers.0.mlp.down_proj"] == pytest.approx(errors.stream[0], rel=1e-3)

    detail = study.layer_detail(variant, "0.mlp.up_proj", text=ids)
    sizes = X.flatten(0, 1).square().mean(0).sqrt()
    expected = (weights(variant)[name] - layer.weight).square().mean(0).sqrt() * sizes
    assert detail.channel_error == pytest.approx(expected.numpy(), rel=1e-3)


@pytest.mark.parametrize("symmetric", [True, False])
def test_a_layers_detail_shows_its_weights_on_its_grid(study, symmetric):
    variant = study.quantize(qw.Recipe(bits=3, group_size=32, symmetric=symmetric, skip="o_proj"))
    detail = study.layer_detail(variant, "layers.1.mlp.down_proj")
    assert detail.counts.sum() == 64 * 128 and len(detail.levels) == 8 and len(detail.group) == 32
    assert np.isin(detail.rounded_group, detail.group_levels).all()
    skipped = study.layer_detail(variant, "layers.1.self_attn.o_proj")
    assert skipped.scheme is None and skipped.weight_error == 0
    with pytest.raises(qw.QWorkbenchError, match="matches 2 layers"):
        study.layer_detail(variant, "down_proj")


def test_activation_sizes_are_summed_a_sample_at_a_time_and_show_an_outlier():
    model = tiny_model()
    model.model.layers[0].input_layernorm.weight.data[5] = 50
    study = study_of(model)
    first, whole = study.activations(1), study.activations()
    block = study.model.model.layers[0]
    X = block.input_layernorm(study.model.model.embed_tokens(torch.tensor(study.calibration.windows)))
    name = whole.blocks[0]["self_attn.v_proj"]
    sizes = whole.layers[name]
    assert sizes.rms == pytest.approx(X.flatten(0, 1).square().mean(0).sqrt().numpy(), rel=1e-4)
    assert sizes.peak == pytest.approx(X.flatten(0, 1).abs().amax(0).numpy(), rel=1e-5)
    assert sizes.outliers.tolist() == [5] and len(sizes.changes) == 15
    assert (first.tokens, whole.tokens) == (64, 1024)
    assert study.activations(1).layers[name].rms == pytest.approx(first.layers[name].rms)
