"""What cannot be done yet is refused with its true cause, and with a remedy that works."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import qworkbench as qw
from tests.support.helpers import logits, study_of
from tests.support.releases import release_model
from tests.support.tiny import save_tiny, tiny_model, tiny_tokenizer


def refusal(*args, open=qw.Study, **options):
    with pytest.raises(qw.QWorkbenchError) as caught:
        open(*args, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("family", "cause"), [*((f, "vision-language") for f in ("smolvlm", "mistral3", "qwen3_vl")), ("vit", "no causal")]
)
def test_a_family_that_transformers_knows_is_not_blamed_on_its_version(family, cause, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    assert cause in (message := refusal(tmp_path)) and family in message and "upgrade" not in message.lower()


def test_an_adapter_is_named_as_one(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    model, adapted = tiny_model(), nn.Module()
    adapted.base_layer, adapted.lora_A = model.model.layers[0].self_attn.q_proj, nn.Linear(64, 2)
    model.model.layers[0].self_attn.q_proj = adapted
    given = [refusal(tmp_path), refusal(tmp_path, open=qw.load), refusal(model, tokenizer=tiny_tokenizer())]
    assert all("LoRA adapter" in message and "merge_and_unload" in message for message in given)


@pytest.mark.parametrize(("method", "expanding"), [("fp8", "FineGrainedFP8Config"), ("mxfp4", "Mxfp4Config")])
def test_a_release_in_fp8_or_mxfp4_is_not_sent_from_one_refusal_to_another(method, expanding, tmp_path):
    config = json.loads((save_tiny(tmp_path) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": method}}))
    assert (message := refusal(tmp_path)) == refusal(tmp_path, open=qw.load)
    assert f"{expanding}(dequantize=True)" in message and "qw.load" not in message


def test_an_fp8_release_can_be_quantized_by_its_remedy(tmp_path):
    save_tiny(tmp_path, hidden_size=128)
    tensors, config = load_file(tmp_path / "model.safetensors"), json.loads((tmp_path / "config.json").read_text())
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= {name: (8 * tensors[name]).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.full((1, 1), 1 / 8)}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config))

    expanding = transformers.FineGrainedFP8Config(dequantize=True)
    study = qw.Study(AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=expanding), tokenizer=tmp_path)
    saved = study.quantize(qw.Recipe(method="rtn", bits=8)).save(tmp_path / "out")
    found, expected = logits(AutoModelForCausalLM.from_pretrained(saved.path)), logits(study.model)
    assert (found - expected).norm() < 0.1 * expected.norm()


def test_gemma_4_has_two_head_sizes_and_is_quantized(tmp_path):
    study = study_of(release_model("gemma4_text"))
    rounded, solved = study.quantize(qw.Recipe(method="rtn")), study.quantize()
    scores = study.perplexity(windows=4)
    assert scores[solved.name].kl < scores[rounded.name].kl
    assert "transformers" in solved.save(tmp_path / "out").runs_in


def test_names_may_be_written_in_capitals(study):
    assert qw.Recipe(grid="Q4_K", overrides={"mlp": {"grid": "Q8_0"}}) == qw.Recipe(
        grid="q4_k", overrides={"mlp": {"grid": "q8_0"}}
    )
    assert qw.Recipe(method="AWQ+GPTQ") == qw.Recipe(method="awq+gptq")
    assert study.plan(qw.Recipe(grid="Q4_0"), format="GGUF", runtime="Llama.cpp").format == "gguf"


def test_a_budget_means_the_same_in_every_format(study):
    recipe = qw.Recipe(method="rtn", target_bits=5.5, widths=[4, 5, 8], group_size=32)
    plain, for_gguf = study.plan(recipe), study.plan(recipe, format="gguf")
    assert not for_gguf.conflicts and plain.layers.items() <= for_gguf.layers.items()
    assert for_gguf.recipe == plain.recipe
    assert "the head at 8 bits" in study.plan(qw.Recipe(target_bits=3, head_bits=8)).conflicts[0]


def test_a_budget_for_transformers_is_refused_before_the_work_unless_the_experts_are_pinned():
    study = study_of(release_model("mixtral"))
    assert "all experts on one" in study.plan(qw.Recipe(target_bits=4.5), runtime="transformers").conflicts[0]
    pinned = qw.Recipe(target_bits=4.5, overrides={"experts": {"bits": 4}})
    assert not study.plan(pinned, runtime="transformers").conflicts
