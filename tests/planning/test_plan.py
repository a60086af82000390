from unittest import mock

import pytest
import torch

import qworkbench as qw
from qworkbench.grids.common.scheme import Scheme
from qworkbench.planning import memory
from qworkbench.planning.conflicts import find_conflicts
from tests.support.helpers import study_of


@pytest.mark.parametrize(("width", "expected"), [(128, 128), (192, 64), (96, 32), (80, "channel")])
def test_the_default_group_size_fits_the_model(width, expected):
    plan = study_of(hidden_size=width).plan()
    assert plan.recipe.group_size == expected and not plan.conflicts
    assert bool(plan.notices) == (expected == "channel")


def test_8_bits_go_without_groups_unless_some_layers_are_narrower(study):
    assert study.plan(qw.Recipe(bits=8)).recipe.group_size == "channel"
    mixed = study.plan(qw.Recipe(bits=8, overrides={"mlp": {"bits": 3}}))
    assert mixed.layers["model.layers.0.mlp.up_proj"] == Scheme(3, 64, True)


def test_few_tokens_are_trusted_less_unless_the_recipe_says_otherwise(study):
    study.calibrate("builtin", samples=64)
    ample, few = (study.plan(qw.Recipe(max_tokens=n)).recipe for n in (1280, 160))
    assert (ample.ridge, ample.damping, few.ridge, few.damping) == (0.4, 0.1, 1.6, 0.28)
    plan = study.plan(qw.Recipe(max_tokens=100, ridge=0.4))
    assert plan.recipe.ridge == 0.4 and "fewer than the 128 inputs" in plan.notices[0]


def test_a_group_size_that_does_not_divide_is_refused_at_once():
    with pytest.raises(qw.QWorkbenchError, match=r"Groups of 64 do not divide the 96 inputs.*These fit: 16, 32"):
        study_of(hidden_size=96).start(qw.Recipe(group_size=64))


def test_all_conflicts_come_in_one_error_with_a_recipe_that_works():
    study = study_of(hidden_size=96, num_key_value_heads=4)
    plan = study.plan(qw.Recipe(bits=5, group_size=64, skip=["downproj"]), format="gptq")
    assert len(plan.conflicts) == 3
    with pytest.raises(qw.QWorkbenchError, match=r"(?s)downproj.*'down_proj'.*Groups of 64.*not 5.*Recipe\(bits=4\)"):
        plan.check()
    assert not study.plan(plan.suggestion, format="gptq").conflicts


def test_a_fused_set_that_is_not_uniform_is_named(study):
    (notice,) = study.plan(qw.Recipe(skip=["k_proj"])).notices
    assert "self_attn.q_proj, self_attn.k_proj, self_attn.v_proj" in notice and "vLLM" in notice


def test_skips_and_overrides_pick_their_layers(study):
    overrides = {"mlp": {"bits": 8, "group_size": "channel"}, "layers.1.mlp.down_proj": {"bits": 3, "symmetric": False}}
    plan = study.plan(qw.Recipe(group_size=32, skip=["layers.0.self_attn", "lm_head"], overrides=overrides))
    assert not plan.conflicts and len(plan.skipped) == 4 and len(plan.layers) == 10
    assert plan.layers["model.layers.1.self_attn.q_proj"] == Scheme(4, 32, True)
    assert plan.layers["model.layers.0.mlp.down_proj"] == Scheme(8, None, True)
    assert plan.layers["model.layers.1.mlp.down_proj"] == Scheme(3, None, False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"overrides": {"lm_head": {"bits": 8}}}, "override pattern 'lm_head'"),
        ({"skip": "layers"}, "every layer"),
        ({"skip": "mlp", "overrides": {"up_proj": {"bits": 8}}}, "override pattern"),
    ],
)
def test_a_recipe_that_would_not_do_what_it_says_is_a_conflict(study, settings, message):
    assert message in study.plan(qw.Recipe(**settings)).conflicts[0]


def test_gpt2_is_planned_for_the_layout_that_holds_it():
    study = study_of("gpt2")
    assert study.plan().format == "gptq"
    assert "Conv1D" in study.plan(format="compressed-tensors").conflicts[0]
    assert "our own layout" in study.plan(qw.Recipe(bits=5)).notices[0]


def test_too_little_memory_fails_early_with_advice(study, monkeypatch):
    small = study.plan().memory
    study.calibrate("builtin", samples=64)
    monkeypatch.setattr(memory, "room", lambda *args: small // 4)
    with pytest.raises(qw.QWorkbenchError, match="fewer or shorter samples"):
        study.start()


def test_groups_that_follow_the_order_of_solving_are_foreseen(study):
    recipe = qw.Recipe(method="gptq", group_size=32, static_groups=False)
    assert "scattered" in study.plan(recipe, format="awq").conflicts[0]
    assert study.plan(recipe).format == "gptq"
    variant = study.quantize(recipe)
    detail = study.layer_detail(variant, "layers.0.mlp.up_proj")
    assert set(detail.rounded_group.round(5)) <= set(detail.group_levels.round(5))


@pytest.mark.parametrize(
    "settings",
    [
        {"activations": "fp8"},
        {"activations": "fp8+per=32"},
        {"kv_cache": "fp8_e5m2"},
        {"overrides": {"down_proj": {"activations": "fp8"}}},
    ],
)
def test_mps_refuses_8_bit_floats_however_they_are_asked_for(study, settings):
    def conflicts(recipe):
        with mock.patch.object(type(study.model), "device", torch.device("mps")):
            return find_conflicts(recipe, study.original, study.structure, {layer: Scheme(4, 32, True)})

    layer = study.structure.layer("0.mlp.down_proj")
    assert "MPS lacks" in conflicts(qw.Recipe(**settings))[0]
    assert conflicts(qw.Recipe(activations="int8")) == []


def test_only_the_experts_own_rounding_decides_whether_they_need_a_range():
    def conflicts(activations, of_experts, **settings):
        overrides = {"experts": {"activations": of_experts}}
        return study.plan(qw.Recipe(activations=activations, overrides=overrides, **settings)).conflicts

    study = study_of("mixtral")
    assert "An expert may see no token" in conflicts("int8", "int8+centred")[0]
    assert not conflicts("int8+centred", "int8")
    assert not conflicts("int8", "float", static_activations=True)
