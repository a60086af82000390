"""Experts in the error map and the Diagnose views, and in what is built on their sensitivity."""

import pytest
import torch

import qworkbench as qw
from qworkbench.core.errors import TextError
from tests.support.families import family_model
from tests.support.helpers import study_of

EXPERTS = "model.layers.1.mlp.experts"
LOUD = f"{EXPERTS}.2.down_proj"


@pytest.fixture(scope="module")
def study():
    """Four experts, of which each token takes two. One's output is far larger than the others'."""
    model = family_model("mixtral")
    model.get_submodule(EXPERTS).down_proj.data[2] *= 8
    study = study_of(model)
    study.quantize(qw.Recipe(method="rtn", group_size=32, overrides={"experts.0": {"bits": 8}}), name="w4")
    return study


def test_the_error_map_has_each_expert_with_its_tokens(study):
    errors = study.layer_errors()
    local, counts = errors["w4"].local, [errors.expert_tokens[f"{EXPERTS}.{index}.up_proj"] for index in range(4)]
    assert sum(counts) == 2 * errors.tokens and len(set(counts)) > 1
    assert local[f"{EXPERTS}.0.up_proj"] < local[f"{EXPERTS}.1.up_proj"] / 8
    assert study.layer_errors().expert_tokens == errors.expert_tokens  # when nothing is measured again
    assert errors.records()[0][-1] == "tokens" and "8 experts saw from" in repr(errors)

    figure = errors.plot(metric="local", layer=LOUD)
    band, [box] = figure.data[3], figure.layout.shapes
    assert band.customdata[2][1][1] == LOUD and band.z[2][1] == local[LOUD]
    assert f"{counts[2]:,} tokens" in band.hovertext[2][1] and box.y0 < band.y0 + 2 * band.dy < box.y1


def test_each_expert_has_its_own_sensitivity_and_a_budget_follows_it(study):
    found = study.sensitivity("w4", measure="1.mlp.experts.*.down_proj", windows=4)
    assert max(found.only, key=found.estimate.get) == LOUD and found.agreement() >= 0.8
    assert found.estimate[LOUD] == pytest.approx(found.only[LOUD], rel=0.5)
    assert sum(count for name, count in found.expert_tokens.items() if name.endswith("up_proj")) == 4 * 4 * 128
    widths = study.allocate(qw.Recipe(method="rtn", target_bits=4)).widths
    assert widths[LOUD] > max(widths[f"{EXPERTS}.{index}.down_proj"] for index in (0, 1, 3))


def test_a_token_is_blamed_on_the_experts_that_it_was_sent_to(study):
    study.tokens("The Danube flows through Vienna.", "w4")
    blame = study.blame()
    assert sum(name.startswith(EXPERTS) for name in blame.repairs) == 2 * 3 and blame.plot().data
    assert study.repair([LOUD]).layers == (LOUD,)


def test_one_expert_is_examined_on_its_own_tokens(study):
    sizes = study.activations()
    sent, scope = sizes.expert_tokens[LOUD], study.microscope(LOUD, methods=["rtn", "gptq"])
    assert scope.calibration_tokens == sent < sizes.tokens and scope.activation == pytest.approx(
        sizes.layers[LOUD].rms, rel=1e-3
    )
    assert scope.held_out_tokens == study.layer_errors("w4").expert_tokens[LOUD]
    assert next(iter(study.calibration_curve(LOUD).curves.values()))[-1].tokens == sent
    assert study.gptq_step(LOUD).layer == study.playground(LOUD).layer == study.layer_detail("w4", LOUD).layer


def test_an_expert_that_sees_no_token_is_blank_and_says_so():
    model = family_model("mixtral", num_experts_per_tok=1)
    router = model.get_submodule("model.layers.1.mlp.gate").weight.data
    router[1], router[2] = -router[0], 0  # one of the first two always beats it
    study = study_of(model)
    variant = study.quantize(qw.Recipe(method="rtn"))
    errors = study.layer_errors()
    assert LOUD in errors[variant.name].weight and LOUD not in errors[variant.name].local and "saw none" in repr(errors)
    assert study.sensitivity(windows=1).estimate[LOUD] == 0 and study.activations(2).plot(layer=LOUD).data
    assert not study.layer_detail(variant, LOUD).activation.any() and len(errors.records()) > 1
    assert study.allocate(qw.Recipe(method="rtn", target_bits=4)).harm[LOUD] > 0
    with pytest.raises(TextError, match="no token of the calibration"):
        study.microscope(LOUD)


def test_guidance_reaches_the_experts():
    """In a random model all errors matter alike. So this one's head reads only a few directions."""
    model = family_model("mixtral", tie_word_embeddings=False)
    directions = torch.linalg.qr(torch.randn(64, 4, generator=torch.Generator().manual_seed(0))).Q
    model.lm_head.weight.data = 4 * model.lm_head.weight.data @ directions @ directions.T
    study, settings = study_of(model), {"bits": 3, "skip": ["self_attn", "gate_proj", "up_proj"]}
    plain, led = (study.quantize(qw.Recipe(method=method, **settings)) for method in ("corrected", "guided"))
    scores = study.perplexity(windows=4)
    assert scores[led.name].kl < 0.8 * scores[plain.name].kl
