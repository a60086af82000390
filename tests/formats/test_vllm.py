"""What vLLM needs of a checkpoint's config and names, and where we say that it runs. tests/interop asks vLLM itself."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import qworkbench as qw
from qworkbench.formats.common.format import FORMATS
from qworkbench.formats.common.spec import spec_of
from qworkbench.formats.common.vllm import vllm_limits
from tests.interop.vllm_cases import CASES, CT
from tests.support.helpers import logits, plain_logits
from tests.support.releases import release_model
from tests.support.tiny import tiny_tokenizer


def variant_of(model, **settings):
    study = qw.Study(model, tokenizer=tiny_tokenizer(), device="cpu")
    study.calibrate("builtin", samples=1, seq_len=8)
    return study.quantize(qw.Recipe(method="rtn", **settings))


def config_of(family, format, **settings):
    return FORMATS.find(format).config(spec_of(variant_of(release_model(family), **settings).loaded))


def covers(entries, name):
    return any(re.match(entry[3:], name) if entry.startswith("re:") else entry == name for entry in entries)


def rule_for(config, name):
    """The first entry of `dynamic` that matches; False if it leaves the layer in float."""
    rules = (rule or False for pattern, rule in config["dynamic"].items() if re.match(pattern[2:], name))
    return next(rules, None)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (f"embeddings-llama-{CT}", None),
        (f"embeddings-mixtral-{CT}", "packed embeddings in a mixtral"),
        (f"6-bit-embeddings-llama-{CT}", "2, 4 or 8 bits"),
        (f"tied-head-llama-{CT}", "cannot tie"),
        (f"head-opt-{CT}", "packed head"),
        (f"group-256-llama-{CT}", None),
        ("group-256-llama-gptq", "32, 64 or 128"),
        (f"w4a8-llama-{CT}", None),
        (f"w4a8-static-llama-{CT}", "rounds activations only"),
        (f"w4a8-mixtral-{CT}", "experts' activations"),
        (f"fp8-mixtral-{CT}", "FP8 experts"),
        ("channel-mixtral-awq", "only in groups"),
        (f"wider-block-mixtral-{CT}", None),
        (f"wider-down-qwen3_moe-{CT}", "a block's experts"),
        (f"default-gpt_oss-{CT}", "Skip 'experts'"),
        (f"asymmetric-llama4_text-{CT}", "wrong weights"),
        (f"part-of-a-set-qwen3_5_text-{CT}", "joins in_proj_qkv, in_proj_z"),
        (f"part-of-a-set-deepseek_v3-{CT}", "joins q_a_proj, kv_a_proj_with_mqa"),
    ],
)
def test_its_limits_are_those_of_its_loaders(name, words):
    case = CASES[name]
    limits = [*vllm_limits(FORMATS.find(case.format), spec_of(variant_of(case.model(), **case.settings).loaded))]
    assert [words in limit for limit in limits] == [True] * (not case.runs) and case.runs == (words is None)


def test_routers_are_named_among_the_float_layers():
    router = "model.layers.1.mlp.gate"
    assert router in config_of("qwen3_moe", CT)["ignore"]
    awq = config_of("qwen3_moe", "awq")
    assert router in awq["modules_to_not_convert"] and rule_for(awq, router) is False


def test_mixtrals_experts_are_targeted_by_the_names_of_their_tensors():
    experts, wider = "model.layers.0.block_sparse_moe.experts", {"overrides": {"0.mlp.experts": {"bits": 8}}}
    groups = config_of("mixtral", CT, **wider)["config_groups"].values()
    for block, bits in ((experts, 8), (experts.replace("0", "1"), 4)):
        assert [group["weights"]["num_bits"] for group in groups if covers(group["targets"], f"{block}.0.w1")] == [bits]
    gptq = config_of("mixtral", "gptq", **wider)
    assert [(rule_for(gptq, name) or gptq)["bits"] for name in (experts, experts.replace("0", "1"))] == [8, 4]


def test_a_joined_matrix_has_its_parts_rule_in_the_gptq_layout():
    config = config_of("qwen3_5_text", "gptq", overrides={"in_proj_qkv": {"bits": 8}, "in_proj_z": {"bits": 8}})
    assert rule_for(config, "model.layers.0.linear_attn.in_proj_qkvz")["bits"] == 8


@pytest.mark.parametrize(
    ("family", "experts", "layer"),
    [("mixtral", "block_sparse_moe.experts", "w1"), ("qwen3_moe", "mlp.experts", "up_proj")],
)
def test_skipped_experts_are_saved_one_by_one_and_everyone_reads_them(family, experts, layer, tmp_path):
    variant, experts = variant_of(release_model(family), skip="experts"), f"model.layers.0.{experts}"
    saved = variant.save(tmp_path / "out")
    names = load_file(saved.path / "model.safetensors").keys()
    assert f"{experts}.3.{layer}.weight" in names and not any(name.endswith("gate_up_proj") for name in names)
    ignored = json.loads((saved.path / "config.json").read_text())["quantization_config"]["ignore"]
    assert covers(ignored, f"{experts}.0.{layer}") and saved.runs_in == ("qworkbench", "transformers", "vllm")
    expected = plain_logits(variant.model)
    for found in (logits(AutoModelForCausalLM.from_pretrained(saved.path)), plain_logits(qw.load(saved.path).model)):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
    awq = FORMATS.find("awq").config(spec_of(variant.loaded))
    assert experts in awq["modules_to_not_convert"] and rule_for(awq, experts) is False


def test_granites_router_and_mamba_layers_go_by_vllms_names(tmp_path):
    saved = variant_of(release_model("granitemoehybrid"), skip="mamba").save(tmp_path / "out")
    (weights,) = saved.path.glob("*.safetensors")
    assert "model.layers.0.block_sparse_moe.router.layer.weight" in load_file(weights)
    ignored = json.loads((saved.path / "config.json").read_text())["quantization_config"]["ignore"]
    assert {"model.layers.0.mamba.in_proj", "model.layers.0.mixer.in_proj"} <= {*ignored}


def test_a_budget_for_vllm_gives_a_blocks_experts_one_width():
    budget = {"target_bits": 6.5, "fused_alike": True, "overrides": {"0.mlp.experts.0.down_proj": {"bits": 8}}}
    spec = spec_of(variant_of(release_model("mixtral"), **budget).loaded)
    assert len({*spec.layers.values()}) > 1 and not [*vllm_limits(FORMATS.find(CT), spec)]
