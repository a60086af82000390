"""Stacked methods, tuning, and what is only simulated."""

import pytest
import torch

import qworkbench as qw
from qworkbench.grids import GRIDS
from qworkbench.layers.packed_linear import packed_layers
from qworkbench.methods.common.method import METHODS
from tests.methods.test_transforms import kls, with_outliers
from tests.support.helpers import assert_same_weights, logits, plain_logits, random_ids, study_of


def test_a_stack_has_one_spelling():
    assert qw.Recipe(method="descent + gptq+awq").method == "awq+gptq+descent"
    assert qw.Recipe(method="awq+rtn") == qw.Recipe(method="awq")
    assert not qw.Recipe(method="hqq").symmetric and qw.Recipe(grid="fp8").bits == 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "gptq+corrected"}, "do the same job"),
        ({"method": "awq+gtpq"}, "Did you mean 'gptq'"),
        ({"method": "clip+corrected"}, "searches for its own ranges"),
        ({"method": "gptq+omniquant"}, "rounding to nearest"),
        ({"method": "float"}, "Put a transform first"),
        ({"method": "hqq", "symmetric": True}, "asymmetric integer grid"),
        ({"method": "awq+corrected", "awq_clip": "clamp"}, "no use for awq_clip"),
        ({"method": "rtn", "max_tokens": 9}, "no use for max_tokens"),
        ({"grid": "nf4", "bits": 3}, "has 4 bits, not 3"),
        ({"grid": "mxfp4", "group_size": 64}, "groups of 32"),
        ({"grid": "fp8", "symmetric": False}, "no zero points"),
        ({"grid": "nf4", "overrides": {"mlp": {"bits": 8}}}, "has 4 bits, not 8"),
        ({"activations": "int17"}, "activations cannot be 'int17'"),
        ({"static_activations": True}, "activations is not"),
    ],
)
def test_contradictions_are_explained(settings, message):
    with pytest.raises(qw.QWorkbenchError, match=message):
        qw.Recipe(**settings)


@pytest.mark.parametrize("method", [name for name in METHODS if METHODS[name].standalone])
def test_every_method_gives_a_working_checkpoint_that_its_recipe_makes_again(study, method, tmp_path):
    recipe = qw.Recipe(method=method, bits=8, steps=3 if "steps" in METHODS[method].settings() else None)
    variant = study.quantize(recipe)
    assert study.perplexity(windows=2)[variant.name].kl < 1e-3
    folder = variant.save(tmp_path / "out", format="dense" if method == "hqq" else None).path
    assert_same_weights(study.quantize(qw.Recipe.open(folder / "recipe.json")), variant)


@pytest.mark.parametrize("grid", [name for name in GRIDS if not (GRIDS[name].integer or GRIDS[name].gguf)])
def test_other_grids_are_planned_measured_and_saved_as_dense(study, grid, tmp_path):
    recipe = qw.Recipe(grid=grid, overrides={"down_proj": {"grid": "fp8"}})
    plan, variant = study.plan(recipe), study.quantize(recipe)
    assert plan.bits_per_weight == variant.bits_per_weight
    assert {layer.scheme.grid for layer in packed_layers(variant.model).values()} == {grid, "fp8"}
    detail = study.layer_detail(variant, "0.mlp.up_proj")
    assert set(detail.rounded_group) <= set(detail.group_levels) and detail.plot()
    reloaded = qw.load(variant.save(tmp_path / "out", format="dense").path, device="cpu")
    torch.testing.assert_close(logits(reloaded.model), plain_logits(variant.model))


@pytest.mark.parametrize("symmetric", [True, False])
def test_tuning_beats_its_starting_point_on_held_out_text(symmetric):
    shared = {"bits": 3, "symmetric": symmetric}
    tuned = shared | {"steps": 40, "learning_rate": 0.025}
    kl = kls(
        study_of(with_outliers()),
        rtn=shared | {"method": "rtn"},
        autoround=tuned | {"method": "autoround"},
        clipping=tuned | {"method": "omniquant", "learning_rate": 0.1, "learn_scales": False},
        scales_too=tuned | {"method": "omniquant", "learning_rate": 0.1},
    )
    assert kl["autoround"] < 0.8 * kl["rtn"]
    assert kl["scales_too"] < kl["clipping"] < 0.95 * kl["rtn"]


def test_tuning_that_makes_it_worse_is_dropped_aloud(study):
    with pytest.warns(qw.QWorkbenchWarning, match=r"did not improve model\.layers\.0"):
        wild = study.quantize(qw.Recipe(method="corrected+autoround", steps=2, learning_rate=5))
    assert_same_weights(wild, study.quantize())


def test_the_fast_recipe_uses_part_of_the_calibration(study):
    study.calibrate(random_ids(64, 128))
    variant = study.quantize(qw.Recipe.named("fast"))
    assert variant.provenance.calibration["tokens"] == 2048 < study.calibration.tokens


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_perplexity_goes_through_the_same_rounded_cache_as_decoding(family, attention):
    study = study_of(family, attn_implementation=attention)
    weights = {"method": "rtn", "bits": 8, "group_size": 32}
    kl = kls(study, none=weights, int8=weights | {"kv_cache": "int8"}, int4=weights | {"kv_cache": "int4"})
    assert kl["int4"] > 10 * kl["int8"] > 10 * kl["none"]

    model = study.variants["int4"].model
    options = {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(random_ids(1, 5), min_new_tokens=6, max_new_tokens=6, **options)
    torch.testing.assert_close(torch.cat(output.logits), logits(model, output.sequences)[0, 4:-1], rtol=0, atol=1e-3)


def test_a_cache_that_cannot_be_rounded_is_refused(study, monkeypatch):
    monkeypatch.setattr(type(study.model), "set_attn_implementation", lambda *args: None)
    with pytest.raises(qw.QWorkbenchError, match="KV cache cannot be rounded"):
        study.quantize(qw.Recipe(method="rtn", kv_cache="int4"))


@pytest.mark.parametrize("settings", [{"activations": "fp8"}, {"kv_cache": "int8"}, {"online_rotations": True}])
def test_what_is_simulated_says_so_and_is_not_saved_without_it(study, settings, tmp_path):
    recipe = qw.Recipe(method="quarot", **settings)
    variant = study.quantize(recipe)
    assert variant.kind == "simulated" and variant.notices[0].startswith("Simulated")
    assert "dense cannot hold" in study.plan(recipe, format="dense").conflicts[0]
    with pytest.raises(qw.QWorkbenchError, match="dense cannot hold"):
        variant.save(tmp_path / "out", format="dense")
