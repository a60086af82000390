"""Mixtures of experts: split into linear layers, solved on their own tokens, saved and read again."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import qworkbench as qw
from qworkbench.layers.packed_linear import packed_layers
from qworkbench.pipeline import experts as routed
from tests.support.families import family_model
from tests.support.helpers import assert_same_weights, logits, plain_logits, study_of
from tests.support.tiny import tiny_model, tiny_tokenizer

TOP_2 = {"num_experts_per_tok": 2, "head_dim": 16}
# Not in the list of families: transposed and interleaved with biases; multiplied all at once; with a shared expert.
OTHERS = {
    "gpt_oss": {"num_local_experts": 4, **TOP_2},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 128, "head_dim": 16},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, **TOP_2},
}


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", *OTHERS])
def test_split_experts_compute_and_save_as_the_stock_ones_do(family, tmp_path):
    model = family_model(family, **OTHERS.get(family, {}))
    study = study_of(model)
    torch.testing.assert_close(logits(study.model), logits(model))
    assert any(parameter.dim() == 3 for parameter in model.parameters())  # the user's own is as it was
    study.model.save_pretrained(tmp_path / "float")
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "float")), logits(model))

    variant = study.quantize(qw.Recipe(group_size=32))
    assert sum(".experts." in name for name in packed_layers(variant.model)) >= 8
    assert torch.equal(logits(qw.load(variant.save(tmp_path / "packed").path).model), logits(variant.model))
    dense = AutoModelForCausalLM.from_pretrained(variant.save(tmp_path / "dense", format="dense").path)
    torch.testing.assert_close(logits(dense), plain_logits(variant.model))
    assert_same_weights(qw.Study.open(study.save(tmp_path / "study")).variants[variant.name], variant)


def test_no_group_of_an_expert_has_more_values_than_its_bits_allow_and_the_share_is_shown():
    study = study_of(family_model("mixtral"))
    variant = study.quantize(qw.Recipe(bits=2, group_size=32))
    experts = [layer for name, layer in packed_layers(variant.model).items() if ".experts." in name]
    groups = torch.cat([layer.quantized_weight().dequantize().view(-1, 32) for layer in experts])
    assert len(experts) == 2 * 4 * 3 and max(len(group.unique()) for group in groups) == 4
    share = 2 * (64 * 192 + 4 * 3 * 64 * 128) / study.model.num_parameters()
    assert study.plan().share == pytest.approx(share) and f"{share:.0%}" in repr(variant)


def test_starved_experts_are_rounded_to_nearest_and_named():
    study = qw.Study(family_model("mixtral", num_local_experts=16, num_experts_per_tok=1), tokenizer=tiny_tokenizer())
    study.calibrate([[*range(2, 10)]])
    with pytest.warns(qw.QWorkbenchWarning, match="too few tokens"):
        variant = study.quantize(qw.Recipe(method="gptq"))
    nearest = packed_layers(study.quantize(qw.Recipe(method="rtn")).model)
    experts = {name: layer for name, layer in packed_layers(variant.model).items() if ".experts." in name}
    assert len(experts) == 2 * 16 * 3 and logits(variant.model).isfinite().all()
    assert all(torch.equal(layer.words, nearest[name].words) for name, layer in experts.items())
    listed = re.findall(r"(\d+) \((\d+)\)", next(n for n in variant.notices if n.startswith("In model.layers.0")))
    assert [int(expert) for expert, _ in listed] == [*range(16)] and sum(int(tokens) for _, tokens in listed) == 8


def test_calibration_helps_the_experts_however_many_passes_it_takes(monkeypatch):
    study = study_of(family_model("mixtral"))
    rounded, solved = (study.quantize(qw.Recipe(method=m, bits=3, skip="self_attn")) for m in ("rtn", "corrected"))
    scores = study.perplexity(windows=8)
    assert scores[solved.name].kl < 0.8 * scores[rounded.name].kl and not solved.notices
    monkeypatch.setattr(routed, "HESSIAN_BYTES", 1)
    assert_same_weights(study.quantize(solved.recipe), solved)


def test_some_experts_can_be_skipped_or_given_more_bits(tmp_path):
    study = study_of(family_model("mixtral"))
    variant = study.quantize(qw.Recipe(skip=["layers.0.mlp", "experts.1"], overrides={"experts.2": {"bits": 8}}))
    bits = {name: layer.scheme.bits for name, layer in packed_layers(variant.model).items() if "down_proj" in name}
    assert bits == {f"model.layers.1.mlp.experts.{index}.down_proj": 8 if index == 2 else 4 for index in (0, 2, 3)}
    assert torch.equal(logits(qw.load(variant.save(tmp_path / "out").path).model), logits(variant.model))


def test_experts_that_are_used_in_an_unknown_way_are_refused_by_name():
    class Summed(torch.nn.Module):
        def __init__(self, experts):
            super().__init__()
            self.gate_up_proj, self.down_proj = experts.gate_up_proj, experts.down_proj

        def forward(self, x, *routing):
            return x @ self.gate_up_proj.sum(0)[:128].T @ self.down_proj.sum(0).T

    model = tiny_model("mixtral", num_local_experts=2)
    for block in model.model.layers:
        block.mlp.experts = Summed(block.mlp.experts)
    study = study_of(model)
    assert torch.equal(logits(study.model), logits(model))
    assert "model.layers.1.mlp.experts cannot be quantized" in study.plan().conflicts[0]
    assert "model.layers.1.mlp.experts" in study.plan(study.plan().suggestion).skipped


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_stock_transformers_reads_packed_experts_or_the_save_says_that_it_does_not(family, tmp_path):
    study = study_of(family_model(family))
    for settings in ({}, {"skip": "experts"}, {"overrides": {"self_attn": {"bits": 8}}}):
        variant = study.quantize(qw.Recipe(method="rtn", group_size=32, **settings))
        saved = variant.save(tmp_path / "out", overwrite=True)
        assert "transformers" in saved.runs_in and not saved.notices
        torch.testing.assert_close(
            logits(AutoModelForCausalLM.from_pretrained(saved.path)), plain_logits(variant.model)
        )
    for settings in ({"symmetric": False}, {"skip": "experts.1"}):
        recipe = qw.Recipe(method="rtn", **settings)
        saved = study.quantize(recipe).save(tmp_path / "out", overwrite=True)
        assert "transformers" not in study.plan(recipe).runs_in + saved.runs_in
        with pytest.raises((RuntimeError, OSError)):
            AutoModelForCausalLM.from_pretrained(saved.path)


def test_the_experts_of_another_stack_of_blocks_are_not_taken_for_the_models(tmp_path):
    model = family_model("qwen3_moe", mlp_only_layers=[])
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    extra = {k.replace("model.", "mtp."): -t for k, t in tensors.items() if k.startswith("model.layers.0.mlp.experts")}
    save_file({name: t.clone() for name, t in (tensors | extra).items()}, tmp_path / "model.safetensors")
    torch.testing.assert_close(logits(qw.Study(tmp_path, stream=True).model), logits(model))


def test_a_blocks_sensitivity_includes_its_experts():
    study = study_of(family_model("mixtral"))
    result = study.sensitivity(study.quantize(qw.Recipe(method="rtn", skip="self_attn")), measure="blocks", windows=1)
    assert sum(result.only.values()) == pytest.approx(result.whole, rel=0.5)
    assert all(estimate > 0 for estimate in result.block_estimate.values())
