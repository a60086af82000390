"""Jobs and methods, on whole tiny models."""

import gc

import pytest
import torch

import qworkbench as qw
from qworkbench.layers.packed_linear import packed_layers
from qworkbench.methods import corrected
from qworkbench.methods.common.hessian import factor
from qworkbench.methods.common.problem import LayerSolver
from qworkbench.models.linear import bias_of, float_layer, weight_of
from qworkbench.models.loaded import shared_copy
from qworkbench.pipeline import sequential
from tests.support.helpers import assert_same_weights, logits, random_ids, study_of, weights
from tests.support.tiny import FAMILIES, tiny_model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("symmetric", [True, False])
def test_each_method_beats_the_one_before_on_held_out_text(family, symmetric):
    study = study_of(family)
    for method in ("rtn", "gptq", "corrected"):
        study.quantize(qw.Recipe(method=method, bits=3, group_size=32, symmetric=symmetric), name=method)
    scores = study.perplexity(windows=8)
    assert scores["corrected"].kl < 0.8 * scores["gptq"].kl < 0.8**2 * scores["rtn"].kl


def test_every_extra_bit_helps(study):
    variants = [study.quantize(qw.Recipe(bits=bits)) for bits in range(2, 9)]
    scores = study.perplexity(windows=4)
    kls = [scores[variant.name].kl for variant in variants]
    assert kls == sorted(kls, reverse=True) and kls[-1] < 1e-3


@torch.no_grad()
def plain_corrected_layer(study, variant, name, before_at, after_at):
    """The default method for one layer as its description has it, from whole forward passes."""
    ids = torch.tensor(study.calibration.windows)

    def seen(model, module, output=False):
        model, kept = shared_copy(model), []
        model.get_submodule(module).register_forward_hook(lambda _, args, y: kept.append(y if output else args[0]))
        model(ids)
        return kept[0].flatten(0, 1)

    layer = study.model.get_submodule(name)
    W, X = weight_of(layer), seen(variant.model, name)
    Y = seen(study.model, name, output=True)
    if before_at:
        Y = seen(study.model, after_at) - seen(variant.model, before_at)
    H = X.T @ X
    bias = float_layer(W, bias_of(layer), False)(torch.zeros_like(X))
    target = corrected.textbook_move(W, X, Y - bias, variant.recipe.ridge)
    scheme = variant.model.get_submodule(name).scheme
    return corrected.solve_rows(target, H, factor(H, variant.recipe.damping), scheme, torch.float32)


@pytest.mark.parametrize(
    ("family", "name", "before_at", "after_at"),
    [
        ("qwen2", "model.layers.1.self_attn.k_proj", None, None),
        ("qwen2", "model.layers.1.mlp.down_proj", "model.layers.1.post_attention_layernorm", "model.norm"),
        ("gpt2", "transformer.h.1.attn.c_proj", "transformer.h.1.ln_1", "transformer.h.1.ln_2"),
        ("gpt2", "transformer.h.1.mlp.c_fc", None, None),
    ],
)
def test_the_pipelines_shortcuts_give_what_whole_forward_passes_do(family, name, before_at, after_at):
    study = study_of(family)
    variant = study.quantize(qw.Recipe(bits=3, group_size=32))
    expected = plain_corrected_layer(study, variant, name, before_at, after_at)
    found = variant.model.get_submodule(name).quantized_weight()
    assert (found.codes == expected.codes).float().mean() > 0.97


def test_statistics_do_not_depend_on_how_ragged_windows_are_batched(study, monkeypatch):
    study.calibrate([random_ids(1, length, seed)[0].tolist() for seed, length in enumerate([40, 9, 40, 9, 40, 23])])
    solve, hessians = LayerSolver.solve, []

    def recording(self, layers, schemes, statistics, clippable):
        hessians.append(statistics.H)
        return solve(self, layers, schemes, statistics, clippable)

    monkeypatch.setattr(LayerSolver, "solve", recording)
    recipe = qw.Recipe(method="gptq", bits=8)
    study.start(recipe).step()
    monkeypatch.setattr(sequential, "batches", lambda windows, device: [torch.tensor([window]) for window in windows])
    study.start(recipe).step()
    torch.testing.assert_close(hessians[:4], hessians[4:], rtol=1e-3, atol=0.05)


@pytest.mark.parametrize("pad_is_eos", [False, True])
def test_no_pad_token_is_needed_and_none_is_added(study, pad_is_eos, tmp_path):
    study.tokenizer.pad_token = study.tokenizer.eos_token if pad_is_eos else None
    size = len(study.tokenizer)
    study.calibrate([[5, 6, 7, 1], [8, 1, 9]])
    assert study.calibration.tokens == 7
    reloaded = qw.load(study.quantize().save(tmp_path / "out").path)
    assert reloaded.chat("Hi", max_new_tokens=3).token_ids
    assert len(reloaded.tokenizer) == size and (reloaded.tokenizer.pad_token is not None) == pad_is_eos


def test_skipped_layers_stay_as_they_were(study):
    variant = study.quantize(qw.Recipe(skip=["o_proj", "k_proj"], overrides={"down_proj": {"bits": 8}}))
    layers = packed_layers(variant.model)
    assert len(layers) == 10 and layers["model.layers.1.mlp.down_proj"].scheme.bits == 8
    name = "model.layers.1.self_attn.o_proj.weight"
    assert variant.model.get_parameter(name).data_ptr() == study.model.get_parameter(name).data_ptr()


def test_a_singular_hessian_gets_more_damping_and_a_notice(study):
    study.calibrate([[7] * 32])
    with pytest.warns(qw.QWorkbenchWarning, match="damping was raised from 0 to 0.01"):
        variant = study.quantize(qw.Recipe(method="gptq", damping=0))
    assert logits(variant.model).isfinite().all()
    assert any("model.layers.0.self_attn.q_proj" in notice for notice in variant.notices)


@pytest.mark.parametrize("method", ["gptq", "corrected"])
def test_a_layer_with_no_input_at_all_is_rounded_to_nearest_and_named(method):
    model = tiny_model()
    model.model.layers[0].input_layernorm.weight.data.zero_()
    variant = study_of(model).quantize(qw.Recipe(method=method))
    name = "model.layers.0.self_attn.q_proj"
    W = model.get_submodule(name).weight
    assert (weights(variant)[name] - W).norm() < 0.15 * W.norm()
    assert name in variant.notices[0] and "rounded to nearest" in variant.notices[0]


@pytest.mark.parametrize(
    ("damaged", "method", "message"),
    [
        ("post_attention_layernorm", "gptq", r"input of model\.layers\.1\.mlp\.gate_proj"),
        ("post_attention_layernorm", "corrected", r"input of model\.layers\.1\.mlp\.gate_proj"),
        ("mlp.up_proj", "rtn", r"weights of model\.layers\.1\.mlp\.up_proj"),
    ],
)
def test_an_infinity_fails_the_job_and_names_the_layer(damaged, method, message):
    model = tiny_model()
    model.model.layers[1].get_submodule(damaged).weight.data.view(-1)[3] = torch.inf
    study = study_of(model)
    job = study.start(qw.Recipe(method=method))
    with pytest.raises(qw.QWorkbenchError, match=message):
        job.run()
    assert job.state == "failed" and not study.variants
    with pytest.raises(qw.QWorkbenchError, match="has failed"):
        job.step()


def test_stepping_gives_the_same_variant_as_running_whatever_happens_between_steps(study):
    whole = study.quantize()
    job = study.start()
    assert job.step() and (job.state, job.blocks_done, job.variant) == ("ready", 1, None)
    assert job.seconds_left > 0 and torch.is_grad_enabled()
    assert len(job.layer_errors()[job.name].stream) == 1
    study.calibrate(["Another text altogether."])
    assert not job.step() and job.state == "finished" and not job.step()
    assert_same_weights(job.variant, whole)
    assert list(study.variants) == ["corrected-w4g64", "corrected-w4g64-2"]
    assert job.layer_errors()[job.name] == study.layer_errors(job.variant)[job.name]


@pytest.mark.parametrize("how", ["interrupt", "callback", "cancel"])
def test_a_job_stopped_inside_a_block_leaves_the_study_usable(study, how):
    expected, before = study.quantize(), logits(study.model)
    job = study.start()

    def stop(event):
        if event.done > 1.4:
            if how != "cancel":
                raise KeyboardInterrupt if how == "interrupt" else qw.Cancelled
            job.cancel()

    with pytest.raises(KeyboardInterrupt if how == "interrupt" else qw.Cancelled):
        job.run(progress=stop)
    assert job.state == "cancelled" and len(study.variants) == 1 and torch.is_grad_enabled()
    assert torch.equal(logits(study.model), before)
    assert_same_weights(study.quantize(), expected)


def test_a_paused_job_can_be_cancelled(study):
    job = study.start()
    job.step()
    job.cancel()
    assert job.state == "cancelled"
    with pytest.raises(qw.Cancelled):
        job.run()


def test_live_memory_does_not_grow_with_depth():
    def float_bytes():
        gc.collect()
        tensors = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.dim() == 3 and not t.is_meta]
        tensors = [t for t in tensors if t.is_floating_point()]
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())

    def peak(blocks):
        study, seen = study_of(num_hidden_layers=blocks), []
        job, before = study.start(), float_bytes()
        while job.blocks_done < blocks - 1:
            job.step()
        job.step(progress=lambda event: seen.append(float_bytes() - before) if 0.6 < event.done % 1 < 0.7 else None)
        return max(seen)

    assert 0 < peak(8) <= 1.05 * peak(2)


def test_the_head_never_sees_the_calibration_text(study):
    study.plan()
    calls = []
    study.model.lm_head.register_forward_hook(lambda *args: calls.append(1))
    study.quantize()
    study.activations()
    assert not calls
    study.perplexity(windows=1)
    assert calls
