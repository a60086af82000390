import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import qworkbench as qw
from qworkbench.measures.budget import Frontier, Point
from qworkbench.planning.budget import spend
from tests.support.helpers import assert_same_weights, study_of
from tests.support.tiny import tiny_model

TOUCHY = "model.layers.1.self_attn.o_proj"


@pytest.fixture(scope="module")
def uneven():
    """One small layer's output is far larger than the others', and so is its error."""
    model = tiny_model()
    model.get_submodule(TOUCHY).weight.data *= 12
    return study_of(model)


@pytest.mark.parametrize("method", ["rtn", "corrected"])
def test_a_budget_beats_one_width_at_the_same_size_and_its_recipe_makes_it_again(uneven, method):
    even, spent = (uneven.quantize(qw.Recipe(method=method, **own)) for own in ({"bits": 4}, {"target_bits": 4.5}))
    scores = uneven.perplexity(even, spent, windows=8)
    assert spent.bytes <= even.bytes and scores[spent.name].kl < 0.85 * scores[even.name].kl
    assert spent.recipe.target_bits is None and uneven.plan(spent.recipe).layers[TOUCHY].bits > 4
    assert_same_weights(uneven.quantize(spent.recipe), spent)


@given(st.floats(3.2, 9), st.booleans(), st.sampled_from([None, 8]), st.randoms(use_true_random=False))
def test_the_target_is_a_ceiling_that_is_nearly_reached(uneven, target, alike, head_bits, random):
    recipe = qw.Recipe(
        target_bits=target + 2 * bool(head_bits), fused_alike=alike, head_bits=head_bits, skip="0.mlp.up_proj"
    )
    sensitivities = {name: 10 ** random.uniform(-6, 0) for name in uneven.structure.layers}
    plan = uneven.plan(spend(recipe, uneven.original, uneven.structure, sensitivities))
    assert min(recipe.target_bits, 8.5) - 0.5 < plan.bits_per_weight <= recipe.target_bits
    if alike:
        assert not any("q_proj" in notice for notice in plan.notices)


def test_pins_hold_and_carry_their_fused_set_and_the_estimate_is_made_once(uneven):
    uneven.allocate(qw.Recipe(target_bits=4.5))
    events, pins = [], {"0.self_attn.k_proj": {"bits": 8}, TOUCHY: {"bits": 2}}
    found = uneven.allocate(
        qw.Recipe(target_bits=5, widths=[4, 6], fused_alike=True, overrides=pins), progress=events.append
    )
    assert not events and found.pinned == ("model.layers.0.self_attn.k_proj", TOUCHY)
    assert [found.widths[f"model.layers.0.self_attn.{name}_proj"] for name in "qkv"] == [8, 8, 8]
    assert found.widths[TOUCHY] == 2 and {*found.widths.values()} <= {2, 4, 6, 8}
    assert uneven.quantize(found.recipe).bits_per_weight == found.bits_per_weight <= 5


def test_a_plan_does_no_work_and_lists_a_budgets_conflicts(study):
    plan = study.plan(qw.Recipe(target_bits=3.9))
    assert not study._budget_sensitivities and plan.bits_per_weight <= 3.9 == plan.recipe.target_bits
    assert plan.notices[-1].endswith("set fused_alike=True.")
    assert "least possible is 2.500" in study.plan(qw.Recipe(target_bits=2.2)).conflicts[0]
    plan = study.plan(qw.Recipe(target_bits=4), format="gptq")
    assert "only some of the budget's widths" in plan.conflicts[0] and plan.suggestion.widths == (2, 3, 4, 8)


def test_a_budgets_job_steps_and_cancels_as_any_other(study):
    job = study.start(qw.Recipe(method="rtn", target_bits=4))
    assert job.name == "rtn-b4g64" and not job.layer_errors()[job.name].stream
    assert job.step() and job.plan.recipe.target_bits is None and job.layer_errors()[job.name].stream[0] > 0
    job.cancel()
    assert not study.variants


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_bits": 4, "bits": 4}, "cannot be set too"),
        ({"target_bits": 4, "grid": "nf4"}, "integer widths"),
        ({"target_bits": "4"}, "target_bits cannot be"),
        ({"widths": [4, 8]}, "Add target_bits"),
        ({"target_bits": 4, "widths": [4, 9]}, "width cannot be 9"),
    ],
)
def test_contradictions_are_refused(settings, message):
    with pytest.raises(qw.QWorkbenchError, match=message):
        qw.Recipe(**settings)


def test_a_budget_survives_its_file_and_its_repr(tmp_path):
    recipe = qw.Recipe.named("fast", target_bits=3.75, widths=[8, 3], fused_alike=False)
    recipe.save(tmp_path / "recipe.json")
    assert qw.Recipe.open(tmp_path / "recipe.json") == eval(f"qw.{recipe!r}") == recipe


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq"])
def test_the_command_keeps_to_the_budget_and_to_its_formats_widths(run, tiny_folder, format):
    qw.Recipe(method="rtn", bits=3).save("mine.json")
    flags = ["--recipe", "mine.json", "--target-bits", 5.6, "--format", format, "--samples", 4, "--json"]
    report = json.loads(run("quantize", tiny_folder, "--out", "out", *flags).out)
    assert 5.2 < report["bits_per_weight"] == qw.load("out").bits_per_weight <= 5.6
    assert any("not all stored alike" in notice for notice in report["notices"]) == (format != "gptq")


def test_the_frontier_scores_each_variant_once(study):
    names = [study.quantize(qw.Recipe(method="rtn", bits=bits)).name for bits in (2, 8)]
    first, events = study.frontier(), []
    assert first.best == (*names, "original") and first[names[0]].bytes == study.variants[names[0]].bytes
    assert study.frontier(progress=events.append)[names[0]] == first[names[0]] and not events


def test_a_point_that_is_larger_and_worse_is_off_the_frontier():
    points = {
        "small": Point(1, 0.5, None),
        "poor": Point(2, 0.6, None),
        "twin": Point(3, 0.2, None),
        "good": Point(3, 0.1, None),
    }
    assert Frontier(points, {}, None).best == ("small", "good")
