"""Every family that is promised × every method × every format, on tiny models."""

import re
from functools import cache
from unittest import mock

import pytest
import torch

import qworkbench as qw
from qworkbench.formats.common.format import FORMATS
from qworkbench.kernels import dispatch
from qworkbench.layers.packed_linear import packed_layers
from qworkbench.methods.common.method import METHODS
from tests.support.families import FAMILIES, family_model
from tests.support.helpers import assert_same_weights, logits, random_ids, study_of, use_every_measure
from tests.support.tiny import tiny_model, tiny_tokenizer

# A norm after a branch stands between the rotation and the stream.
CANNOT_ROTATE = ("gemma2", "gemma3_text", "olmo2")
CANNOT_SMOOTH = ("olmo2",)  # no layer reads a norm's output
BRIEF_TUNING = {
    "omniquant": {"steps": 32, "learning_rate": 0.2, "scale_rate": 0.05},
    "autoround": {"steps": 10, "learning_rate": 0.05},
}
# Most of the others have a setting here that llama.cpp would run wrongly. test_releases.py has them as released.
IN_GGUF = ("llama", "llama3", "qwen2", "qwen3", "gpt2", "mixtral", "phi3", "gpt_neox")


@cache
def shared_study(family):
    study = study_of(family_model(family))
    study.calibrate("builtin", samples=8, seq_len=48)
    return study


@pytest.mark.parametrize("family", FAMILIES)
@mock.patch.dict(dispatch.BACKENDS, clear=True)  # kernels take long to compile, and the next test runs them
def test_each_method_that_applies_keeps_the_model_and_survives_a_save(family, tmp_path):
    study = shared_study(family)
    for method in [name for name in METHODS if METHODS[name].standalone]:
        quick = {name: 1 for name in ("steps", "sweeps") if name in METHODS[method].settings()}
        recipe = qw.Recipe(method=method, bits=8, group_size=32, **quick)
        if method == "quarot" and family in CANNOT_ROTATE:
            assert "'quarot' needs" in study.plan(recipe).conflicts[0]
            continue
        variant = study.quantize(recipe)
        assert {*packed_layers(variant.model)} == {*study.structure.layers}, method
        assert study.perplexity(variant, text=random_ids())[variant.name].kl < 0.01, method
        reloaded = qw.load(variant.save(tmp_path / method).path, device="cpu")
        torch.testing.assert_close(logits(reloaded.model), logits(variant.model), msg=method)


def with_outliers(model):
    """A few weights and a few of each norm's gains are large, as in trained models.

    On weights and inputs that are all alike, scaling and rotation have nothing to gain.
    """
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.shape == (64,) and re.search(r"(norm|ln_\d)\.weight", name):
            parameter.data[::23] = 5
        elif parameter.dim() > 1 and re.search(r"\.\d+\.", name):
            parameter.data *= torch.where(torch.rand(parameter.shape, generator=generator) < 0.02, 3, 0.4)
    return model


@pytest.mark.parametrize("family", FAMILIES)
@mock.patch.dict(dispatch.BACKENDS, clear=True)
def test_each_method_beats_plain_rounding_at_3_bits_on_held_out_tokens(family):
    study = qw.Study(with_outliers(family_model(family)), tokenizer=tiny_tokenizer(), device="cpu")
    study.calibrate(random_ids(32, 48))

    def kl(method, **settings):
        tuning = BRIEF_TUNING.get(method, {})
        variant = study.quantize(qw.Recipe(method=method, group_size=32, **settings, **tuning))
        return study.perplexity(variant, text=random_ids(48, 48, seed=1), batch_size=48)[variant.name].kl

    others = [name for name in METHODS if name not in ("rtn", "float", "own", "smoothquant")]
    rounded = kl("rtn", bits=3)
    ratios = {name: kl(name, bits=3) / rounded for name in others if name != "quarot" or family not in CANNOT_ROTATE}
    if family not in CANNOT_SMOOTH:  # it makes weights harder to round, for the sake of the activations
        narrow = {"bits": 4, "activations": "int3"}
        ratios["smoothquant"] = kl("smoothquant", **narrow) / kl("rtn", **narrow)
    assert {name: ratio for name, ratio in ratios.items() if not ratio < 0.98} == {}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_format_gives_the_model_back_or_is_refused_in_the_plan(family, tmp_path):
    study = shared_study(family)
    variant = study.quantize(qw.Recipe(group_size=32))
    assert study.layer_errors(variant)[variant.name].stream[-1] < 0.5
    reply = study.chat("Hello", variant, max_new_tokens=10)[variant.name]
    cached = torch.tensor([reply.prompt_ids + reply.token_ids])
    assert logits(variant.model, cached)[0, len(reply.prompt_ids) - 1 : -1].argmax(-1).tolist() == [*reply.token_ids]
    for format in FORMATS:
        conv1d = family == "gpt2" and format in ("compressed-tensors", "awq")
        refused = family not in IN_GGUF if format == "gguf" else conv1d
        assert bool(study.plan(variant.recipe, format=format).conflicts) == refused, format
        if not refused:
            own = study.quantize(qw.Recipe(grid="q4_0")) if format == "gguf" else variant  # with its Q8_0 ends
            reloaded = qw.load(own.save(tmp_path / format, format=format).path, device="cpu")
            torch.testing.assert_close(logits(reloaded.model), logits(own.model), rtol=0, atol=2e-3, msg=format)
            if format != "dense":
                assert_same_weights(reloaded, own)


def test_the_narrow_gates_of_linear_attention_stay_in_float():
    study = study_of(family_model("qwen3_5_text"))
    use_every_measure(study, study.quantize(qw.Recipe(method="rtn")))
    layers = study.plan().layers
    assert {name.split(".")[-1] for name in layers if "linear_attn" in name} == {"in_proj_qkv", "in_proj_z", "out_proj"}


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_model_with_vision_has_its_language_blocks_quantized(family, tmp_path):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = family_model(f"{family}_text").config.to_dict()
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 28, "patch_size": 14} if family == "gemma3" else {"depth": 2, "num_heads": 2}
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision, mm_tokens_per_image=4)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "float")
    tiny_tokenizer().save_pretrained(tmp_path / "float")
    for stream in (False, True):
        study = qw.Study(tmp_path / "float", stream=stream)
        study.calibrate("builtin", samples=8, seq_len=48)
        variant = study.quantize(qw.Recipe(bits=8))
        assert packed_layers(variant.model) and not any("vis" in name for name in packed_layers(variant.model))
        assert (
            study.perplexity(text=random_ids())[variant.name].kl < 0.01
            and variant.chat("Hi", max_new_tokens=2).token_ids
        )
        reloaded = qw.load(variant.save(tmp_path / "out", overwrite=True).path)
        torch.testing.assert_close(logits(reloaded.model), logits(variant.model))


@pytest.mark.parametrize("family", ["granite", "starcoder2", "stablelm", "cohere", "phi", "bloom"])
def test_other_decoders_go_through_the_generic_path(family, tmp_path):
    study = study_of(tiny_model(family))
    variant = study.quantize(qw.Recipe(bits=8))
    assert study.perplexity(text=random_ids())[variant.name].kl < 0.01 and study.plan().share > 0.4
    torch.testing.assert_close(logits(qw.load(variant.save(tmp_path / "out").path).model), logits(variant.model))
