"""Naming a format or a runtime, and what a checkpoint then says of itself."""

import json

import pytest
import yaml

import qworkbench as qw
from tests.support.helpers import study_of
from tests.support.tiny import VOCABULARY

AWKWARD = [
    {"bits": 3, "symmetric": False, "group_size": 16, "activations": "int4", "kv_cache": "int8"},
    {"method": "quarot+hqq", "online_rotations": True, "skip": "k_proj", "head_bits": 3},
    {"grid": "nf4", "overrides": {"up_proj": {"grid": "fp8"}}, "embedding_bits": 4},
    {"grid": "q4_k", "overrides": {"q_proj": {"grid": "q6_k"}}},
    {"method": "rtn", "symmetric": False, "grid_options": "float_zeros", "activations": "int8+asymmetric"},
    {"target_bits": 6.5},
]
TARGETS = [
    *({"format": format} for format in ("compressed-tensors", "gptq", "awq", "gguf", "dense")),
    *({"runtime": runtime} for runtime in ("transformers", "vllm", "llama.cpp")),
    {"format": "gptq", "runtime": "vLLM"},
]


@pytest.fixture(scope="module")
def shared():
    return study_of()


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_every_target_offers_a_recipe_that_fits(shared, target):
    for settings in AWKWARD:
        plan = shared.plan(qw.Recipe(**settings), **target)
        assert not plan.conflicts or plan.suggestion, (settings, plan.conflicts)
        assert not shared.plan(plan.suggestion or plan.recipe, **target).conflicts


def test_a_runtimes_conflicts_come_in_one_error(shared):
    recipe = qw.Recipe(symmetric=False, group_size=16, activations="int8", damping=0.3)
    plan = shared.plan(recipe, format="gptq", runtime="vllm")
    with pytest.raises(
        qw.QWorkbenchError, match=r"(?s)rounded activations.*groups of 32, 64 or 128.*only with symmetric"
    ):
        plan.check()
    assert plan.suggestion == qw.Recipe(damping=0.3)


@pytest.mark.parametrize(
    ("settings", "runtime", "nearest"),
    [
        ({"skip": "k_proj"}, "vllm", {"skip": ["k_proj", "q_proj", "v_proj"]}),
        ({"bits": 8, "group_size": 32, "activations": "int8"}, "vllm", {"bits": 8, "activations": "int8"}),
        ({"embedding_bits": 8, "bits": 3}, "transformers", {"bits": 3}),
        ({"symmetric": False}, "llama.cpp", {"grid": "q4_1", "embedding_bits": 8, "head_bits": 8}),
    ],
)
def test_the_recipe_that_is_offered_changes_no_more_than_it_must(shared, settings, runtime, nearest):
    assert shared.plan(qw.Recipe(**settings), runtime=runtime).suggestion == qw.Recipe(**nearest)


def test_k_grids_stay_where_the_width_allows():
    study = study_of(intermediate_size=256)
    plan = study.plan(qw.Recipe(grid="q4_k"))
    assert "multiples of 256" in plan.conflicts[0]
    grids = {name.rpartition(".")[2]: scheme.grid for name, scheme in study.plan(plan.suggestion).layers.items()}
    assert (grids["down_proj"], grids["up_proj"], grids["embed_tokens"]) == ("q4_k", "q4_0", "q8_0")


@pytest.mark.parametrize(
    ("target", "message"),
    [({"runtime": "vlm"}, "Did you mean 'vllm'"), ({"format": "vllm"}, "a runtime, not a format")],
)
def test_a_target_that_is_misnamed_is_refused(shared, target, message):
    with pytest.raises(qw.QWorkbenchError, match=message):
        shared.plan(**target)


def test_what_gguf_is_not_written_for_is_a_conflict():
    assert "and not for olmo2" in study_of("olmo2").plan(runtime="llama.cpp").conflicts[0]
    assert "hidden_act='gelu'" in study_of(hidden_act="gelu").plan(format="gguf").conflicts[0]


@pytest.mark.parametrize(
    ("settings", "runs_in"),
    [
        ({}, ("transformers", "vllm")),
        ({"skip": "k_proj"}, ("transformers",)),
        ({"embedding_bits": 8}, ("vllm",)),
        ({"embedding_bits": 6}, ()),
        ({"grid": "q4_0"}, ("transformers", "llama.cpp")),
        ({"bits": 8, "activations": "int8+asymmetric"}, ()),
        ({"bits": 8, "activations": "int8+centred"}, ()),
        ({"grid_options": "down=32", "group_size": "channel"}, ("transformers", "vllm")),
    ],
    ids=str,
)
def test_the_plan_foresees_the_format_and_where_it_runs(shared, settings, runs_in, tmp_path):
    recipe = qw.Recipe(method="rtn", **settings)
    plan, saved = shared.plan(recipe), shared.quantize(recipe).save(tmp_path / "out")
    assert plan.format == saved.format and plan.runs_in == saved.runs_in == ("qworkbench", *runs_in)


def test_a_save_takes_a_runtime_as_a_plan_does(study, tmp_path):
    variant = study.quantize(qw.Recipe(method="rtn", group_size=32, skip="k_proj"))
    assert variant.save(tmp_path / "one", runtime="llama.cpp").format == "gguf"
    with pytest.raises(qw.QWorkbenchError, match=r"for vLLM\. vLLM joins q_proj"):
        variant.save(tmp_path / "other", runtime="vllm")
    assert not (tmp_path / "other").exists()


def test_what_was_saved_under_a_tilde_is_named_in_full(study, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    saved = study.quantize(qw.Recipe(method="rtn")).save("~/out")
    assert saved.path == tmp_path / "out" and "~" not in saved.usage


def test_the_model_card_has_the_recipe_and_the_measured_quality(study, tmp_path):
    variant = study.quantize(qw.Recipe(bits=3))
    assert "not measured" in (variant.save(tmp_path / "out").path / "README.md").read_text()
    score = study.perplexity(windows=3)[variant.name]
    again = qw.load(variant.save(tmp_path / "out", overwrite=True).path).save(tmp_path / "again", format="gptq")
    for folder in (tmp_path / "out", again.path):
        card = (folder / "README.md").read_text()
        assert f"{score.kl:.4f}" in card and str(score.protocol) in card and repr(variant.recipe) in card
        assert "qworkbench" in yaml.safe_load(card.split("---")[1])["tags"] and str(tmp_path) not in card
        assert not (folder / "README.md.kept").exists()


@pytest.mark.parametrize(("target", "runtime"), [("--format=gguf", "llama.cpp"), ("--runtime=vllm", "vllm")])
def test_the_command_line_spends_a_budget_within_the_target(run, tiny_folder, target, runtime):
    flags = ["--method", "rtn", "--target-bits", 7, "--samples", 2, "--card-windows", 0, "--json"]
    report = json.loads(run("quantize", tiny_folder, "--out", "out", target, *flags).out)
    # GGUF's embeddings and head, at 8.5 bits, are no part of the budget.
    blocks, ends = 2 * 64 * (64 + 32 + 32 + 64 + 3 * 128), 2 * 64 * VOCABULARY * (runtime == "llama.cpp")
    spent = (report["bits_per_weight"] * (blocks + ends) - 8.5 * ends) / blocks
    assert runtime in report["runs_in"] and 6.5 < round(spent, 6) <= 7


def test_the_command_line_chooses_ggufs_own_grid_and_measures_for_the_card(run, tiny_folder, tmp_path):
    flags = ["--method", "rtn", "--asymmetric", "--runtime", "llama.cpp", "--json"]
    report = json.loads(run("quantize", tiny_folder, "--out", "out", *flags).out)
    assert (report["format"], report["recipe"]["grid"], report["recipe"]["embedding_bits"]) == ("gguf", "q4_1", 8)
    assert "| This one |" in (tmp_path / "out" / "README.md").read_text()


def test_the_save_panel_says_where_each_variant_runs(study):
    study.quantize(qw.Recipe(method="rtn", embedding_bits=6, bits=3))
    panel = qw.widgets.SavePanel(study)
    panel._more.selected_index = 0
    assert "only as dense" in panel._overview.value and panel._verdicts.value.count(">No<") == 3
    study.quantize(qw.Recipe(method="rtn"), name="plain")
    panel._variant.value = "plain"
    panel._refresh()
    assert "compressed-tensors, gptq, awq" in panel._overview.value and panel._verdicts.value.count(">No<") == 1
    panel.close()
