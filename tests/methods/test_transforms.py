"""Scaling and rotating whole models."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import qworkbench as qw
from qworkbench.methods import quarot
from qworkbench.methods.common import block_edit
from qworkbench.models.loaded import moved_copy
from tests.models.test_structure import ALL
from tests.support.helpers import logits, plain_logits, study_of
from tests.support.tiny import tiny_model


def relative_change(variant, study):
    expected = logits(study.model)
    return (logits(variant.model) - expected).norm() / expected.norm()


def with_outliers(family="llama", **config):
    """A few channels of each norm are far larger than the rest, as in trained models."""
    model = tiny_model(family, **config)
    for name, parameter in model.named_parameters():
        if "layernorm" in name:
            parameter.data[::23] *= 12
        elif name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight", "gate_proj.weight", "up_proj.weight")):
            parameter.data[:, ::23] /= 6
    return model


# The inputs of how many linear groups can be scaled: GELU stands in the way of the last in GPT-2 and NeoX.
FOLDS = {family: 3 if family in ("gpt2", "gpt_neox") else 4 for family in ALL}


@pytest.mark.parametrize("family", ALL)
def test_every_fold_that_is_exact_is_found_and_keeps_the_logits(family, monkeypatch):
    study = study_of(family, **ALL[family])
    uneven = lambda layers, H, sizes, both, share: share(torch.linspace(0.3, 3, len(H)))  # noqa: E731
    monkeypatch.setattr("qworkbench.methods.awq.search_scales", uneven)
    variant = study.quantize(qw.Recipe(method="awq+float"))
    assert relative_change(variant, study) < 1e-5
    scaled = [
        linear_group.layers[0].name in variant.loaded.bases.inputs
        for linear_group in study.structure.blocks[1].linear_groups
    ]
    assert sum(scaled) == FOLDS[family]


@pytest.mark.parametrize("family", [family for family in ALL if family != "gemma2"])
@pytest.mark.parametrize("online", [False, True])
def test_rotating_keeps_the_logits_and_layer_errors_undo_it(family, online):
    study = study_of(family, **ALL[family])
    variant = study.quantize(qw.Recipe(method="quarot+smoothquant+float", online_rotations=online))
    assert relative_change(variant, study) < 1e-5
    embeddings = [model.get_input_embeddings().weight for model in (study.model, variant.model)]
    assert (embeddings[0] - embeddings[1]).norm() > embeddings[0].norm()
    errors = study.layer_errors()[variant.name]
    assert max(*errors.local.values(), *errors.accumulated.values(), *errors.weight.values(), *errors.stream) < 1e-4
    replies = study.chat("Hello", max_new_tokens=8)
    assert replies.first_difference(variant.name) is None


@pytest.mark.parametrize("width", [96, 120, 184])
def test_a_tied_model_of_any_width_is_rotated_saved_and_reloaded(width, tmp_path):
    study = study_of(hidden_size=width, tie_word_embeddings=True)
    recipe = qw.Recipe(method="quarot+float")
    plan, variant = study.plan(recipe), study.quantize(recipe)
    assert any("unties" in notice for notice in plan.notices)
    assert any("random" in notice for notice in plan.notices) == (width == 184)
    with pytest.warns(qw.QWorkbenchWarning, match="Transformed only"):
        saved = variant.save(tmp_path / "out")
    assert sum(tensor.nbytes for tensor in load_file(saved.path / "model.safetensors").values()) == plan.bytes
    stock = AutoModelForCausalLM.from_pretrained(saved.path)
    torch.testing.assert_close(logits(stock), logits(study.model), rtol=0, atol=1e-4)

    reloaded = study.add(qw.load(saved.path))
    assert variant.kind == saved.kind == reloaded.kind == "transformed"
    with pytest.raises(qw.QWorkbenchError, match="scaled or rotated"):
        study.layer_errors(reloaded)


@pytest.mark.parametrize("method", ["awq", "quarot+smoothquant+gptq", "omniquant"])
def test_a_transformed_and_packed_half_precision_model_reloads_as_it_was_measured(method, tmp_path):
    study = study_of(moved_copy(tiny_model("qwen2"), torch.device("cpu"), torch.bfloat16))
    before = logits(study.model)
    variant = study.quantize(qw.Recipe(method=method, skip="k_proj", steps=9 if method == "omniquant" else None))
    stock = AutoModelForCausalLM.from_pretrained(variant.save(tmp_path / "out").path, dtype=torch.float32)
    torch.testing.assert_close(logits(stock), plain_logits(variant.model))
    assert torch.equal(logits(study.model), before)


def test_a_fold_into_a_1_plus_w_norm_stays_exact_in_bfloat16():
    model = with_outliers("gemma2", **ALL["gemma2"])
    study = study_of(moved_copy(model, torch.device("cpu"), torch.bfloat16))
    errors = study.layer_errors(study.quantize(qw.Recipe(method="smoothquant+float")))["smoothquant+float"]
    assert max(errors.local.values()) < 0.003  # what rounding the scaled weights to bfloat16 costs


def test_a_transformed_checkpoint_from_elsewhere_is_left_out_of_layer_errors_aloud(study, tmp_path):
    for method in ("rtn", "smoothquant"):
        folder = study.quantize(qw.Recipe(method=method)).save(tmp_path / f"their-{method}").path
        (folder / "qworkbench.json").unlink()
        study.add(qw.load(folder))
    with pytest.warns(qw.QWorkbenchWarning, match="their-smoothquant has no layer errors"):
        assert list(study.layer_errors()) == ["rtn-w4g64", "their-rtn", "smoothquant-w4g64"]


def test_a_model_that_cannot_be_rotated_is_refused_in_the_plan():
    assert "through a norm" in study_of("gemma2", **ALL["gemma2"]).plan(qw.Recipe(method="quarot")).conflicts[0]


def test_a_wrong_transform_is_stopped_by_its_proof(study, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(block_edit.BlockEdit, "change_output", lambda *args: None)
        with pytest.raises(qw.QWorkbenchError, match=r"'quarot' changed what model\.layers\.0 computes"):
            study.quantize(qw.Recipe(method="quarot"))
    monkeypatch.setattr(quarot, "gain_offset", lambda norm: 1.0)
    with pytest.raises(qw.QWorkbenchError, match="changed what the head computes"):
        study.quantize(qw.Recipe(method="quarot"))


def kls(study, **recipes):
    for name, settings in recipes.items():
        study.quantize(qw.Recipe(**settings), name=name)
    return {name: score.kl for name, score in study.perplexity(windows=6).items()}


@pytest.mark.parametrize("scales", ["activations", "both"])
@pytest.mark.parametrize("clip", ["clamp", "range", "none"])
def test_awq_beats_rounding_where_there_are_outliers(scales, clip):
    awq = {"method": "awq", "awq_scales": scales, "awq_clip": clip}
    kl = kls(study_of(with_outliers()), rtn={"method": "rtn"}, awq=awq)
    assert kl["awq"] < 0.7 * kl["rtn"]


@pytest.mark.parametrize(
    ("widths", "better"),
    [
        ({"bits": 8, "activations": "int8"}, {"method": "smoothquant"}),
        ({"bits": 8, "activations": "int8", "static_activations": True}, {"method": "smoothquant"}),
        ({"bits": 4, "activations": "int4"}, {"method": "quarot", "online_rotations": True}),
        ({"bits": 8, "activations": "int4"}, {"method": "corrected"}),
    ],
)
def test_rounded_activations_do_better_with_the_right_method(widths, better):
    kl = kls(study_of(with_outliers()), plain={"method": "rtn", **widths}, better=better | widths)
    assert kl["better"] < 0.9 * kl["plain"]
