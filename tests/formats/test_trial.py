"""`runs_in` is held to stock transformers itself: it reads a save rightly, or stops, and is never left to misread."""

import sys

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, CompressedTensorsConfig

import qworkbench as qw
from qworkbench.core.errors import CheckpointError
from qworkbench.formats.common import trial
from qworkbench.formats.common.format import FORMATS
from qworkbench.formats.common.spec import CheckpointSpec, float_layers
from qworkbench.formats.compressed_tensors import CompressedTensors
from qworkbench.grids.common.scheme import Scheme
from qworkbench.models.structure.blocks import ROUTERS_AND_GATES, Layer
from qworkbench.models.structure.experts import split_experts
from tests.support.families import family_model
from tests.support.helpers import assert_same_weights, logits, plain_logits, study_of
from tests.support.releases import RELEASES, release_model
from tests.support.tiny import tiny_tokenizer

RECIPES = {"default": {}, "budget": {"target_bits": 4.5}, "asymmetric": {"symmetric": False}, "head": {"head_bits": 8}}
NEVER_READ = ("gpt_oss", "granitemoehybrid", "mamba2")
EXPANDED = {"quantization_config": CompressedTensorsConfig(dequantize=True)}


def gap_in_transformers(variant, folder, **options):
    """None if it stops with an error."""
    try:
        found = logits(AutoModelForCausalLM.from_pretrained(folder, **options))
    except Exception:
        return None
    expected = plain_logits(variant.model)
    return float((found - expected).norm() / expected.norm())


def saved_and_tried(study, folder, **settings):
    variant = study.quantize(qw.Recipe(**{"method": "rtn", **settings}))
    saved = variant.save(folder)
    gap, expanded = gap_in_transformers(variant, folder), gap_in_transformers(variant, folder, **EXPANDED)
    assert (saved.format, saved.kind, saved.not_checked) == ("compressed-tensors", "packed", ())
    assert (gap is not None) == ("transformers" in saved.runs_in) == ("AutoModelForCausalLM" in saved.usage)
    assert (gap or 0) < 0.01 and (expanded or 0) < 0.01
    assert saved.usage.split("\n")[-1].split("(")[0] in (folder / "README.md").read_text()
    return variant, saved


@pytest.mark.parametrize("family", RELEASES)
def test_transformers_agrees_with_a_default_save_or_raises_and_runs_in_says_which(family, tmp_path):
    study = study_of(release_model(family))
    study.calibrate("builtin", samples=2, seq_len=32)
    for name, settings in RECIPES.items():
        planned = study.plan(qw.Recipe(**settings)).runs_in
        _, saved = saved_and_tried(study, tmp_path / name, **settings)
        if name == "budget":  # a plan answers for whatever widths may be chosen
            assert {*planned} <= {*saved.runs_in}
        else:
            assert planned == saved.runs_in
        if name == "default":
            assert ("transformers" in saved.runs_in) == (family not in NEVER_READ)


@pytest.mark.parametrize(
    ("settings", "runs"),
    [
        ({"overrides": {"self_attn": {"bits": 8}}}, True),
        ({"overrides": {"experts": {"bits": 8}}}, True),
        ({"skip": ["experts"]}, True),
        ({"overrides": {"down_proj": {"bits": 8}}}, False),
        ({"skip": ["down_proj"]}, False),
        ({"grid": "nvfp4"}, False),
    ],
)
def test_experts_that_differ_from_other_layers_are_read_and_from_each_other_are_refused(settings, runs, tmp_path):
    study = study_of(release_model("qwen3_moe"))
    variant, saved = saved_and_tried(study, tmp_path / "out", **settings)
    assert ("transformers" in saved.runs_in) == runs
    assert_same_weights(qw.load(tmp_path / "out"), variant)
    if not runs:
        with pytest.raises(CheckpointError, match="all experts on one symmetric grid"):
            variant.save(tmp_path / "other", runtime="transformers")


@pytest.mark.parametrize("other", [{"bits": 8}, {"bits": 2}, {"symmetric": False}, {"group_size": 32}, {"grid": "fp8"}])
def test_mixed_layers_load_plainly_and_are_never_expanded_wrongly(other, tmp_path):
    _, saved = saved_and_tried(study_of(release_model("llama")), tmp_path / "out", overrides={"down_proj": other})
    assert "transformers" in saved.runs_in


def test_a_tied_head_in_8_bits_is_shown_with_a_way_that_works(tmp_path):
    study = study_of(tie_word_embeddings=True)
    variant, saved = saved_and_tried(study, tmp_path / "out", head_bits=8)
    exec(saved.usage, names := {})
    assert "transformers" not in saved.runs_in and torch.equal(logits(names["model"]), logits(variant.model))
    plan = study.plan(variant.recipe, runtime="transformers")
    assert "in float" in plan.conflicts[0] and plan.suggestion.head_bits is None


def test_a_writer_that_goes_wrong_is_caught_by_the_trial(study, monkeypatch):
    encode = CompressedTensors.encode

    def with_scales_reversed(self, weight, rounding=None):
        tensors = encode(self, weight, rounding)
        return tensors | {"weight_scale": tensors["weight_scale"].flip(0)}

    monkeypatch.setattr(trial, "_verdicts", {})
    monkeypatch.setattr(CompressedTensors, "encode", with_scales_reversed)
    monkeypatch.setattr("qworkbench.formats.common.tensors._check_tensors", lambda *args: None)
    assert "another model" in study.plan(runtime="transformers").conflicts[0]


def test_a_layout_is_tried_once_and_only_when_asked(study, monkeypatch):
    tried, real = [], trial._trial
    monkeypatch.setattr(trial, "_verdicts", {})
    monkeypatch.setattr(trial, "_trial", lambda *args: tried.append(1) or real(*args))
    before = torch.get_rng_state()
    study.quantize(qw.Recipe(method="rtn"))
    assert not tried
    assert study.plan().runs_in == study.plan(qw.Recipe(method="gptq")).runs_in and tried == [1]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("family", "unknown"), [("llama", True), ("mixtral", True), ("gpt_oss", False)])
def test_without_its_reader_a_format_stays_and_is_not_checked(family, unknown, tmp_path, monkeypatch):
    variant = study_of(release_model(family)).quantize(qw.Recipe(method="rtn"))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "compressed_tensors", None)
        saved = variant.save(tmp_path / "out")
    assert saved.format == "compressed-tensors" and "transformers" not in saved.runs_in and "qw.load" in saved.usage
    assert saved.not_checked == (("transformers",) if unknown else ())
    gap = gap_in_transformers(variant, tmp_path / "out")
    assert gap < 0.01 if unknown else gap is None


@pytest.mark.parametrize(
    ("family", "config", "runs"),
    [("llama", {}, True), ("llama3", {}, False), ("llama", {"attention_bias": True}, False), ("qwen3", {}, False)],
)
def test_transformers_is_promised_a_gguf_file_only_if_it_reads_all_its_settings(family, config, runs, tmp_path):
    variant = study_of(family_model(family, **config)).quantize(qw.Recipe(method="rtn", grid="q8_0"))
    saved = variant.save(tmp_path / "out")
    gap = gap_in_transformers(variant, tmp_path / "out", gguf_file="model.gguf")
    assert ("transformers" in saved.runs_in) == (gap is not None and gap < 0.01) == runs
    exec(saved.usage, names := {})
    assert (logits(names["model"]) - plain_logits(variant.model)).abs().max() < 0.01


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3_moe", "qwen3_next", "gemma3", "qwen3_5"])
def test_a_model_of_billions_is_tried_on_a_stand_in_of_a_few_millions(family):
    config = AutoConfig.for_model(family, **({"num_experts": 16} if family in ("qwen3_moe", "qwen3_next") else {}))
    loader = "AutoModelForImageTextToText" if hasattr(config, "vision_config") else "AutoModelForCausalLM"
    with torch.device("meta"):
        model = getattr(transformers, loader).from_config(config)
    split_experts(model)
    names = [n for n in float_layers(model) if "model.layers" in n and n.split(".")[-1] not in ROUTERS_AND_GATES]
    layers = {Layer(name, name, *model.get_submodule(name).weight.shape, False): Scheme(4, 128, True) for name in names}
    floats = sorted({*float_layers(model)} - {*names})
    spec = CheckpointSpec(config, tiny_tokenizer(), layers, floats, {}, (), type(model), torch.bfloat16)
    assert model.num_parameters() > 2e9 and trial.StandIn.of(spec).build()[1].num_parameters() < 1e7
    assert trial.try_in_transformers(FORMATS["compressed-tensors"], spec) == trial.Verdict(True, loader=loader)
