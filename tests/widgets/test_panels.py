import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from ipywidgets.widgets.widget import _instances as live_widgets

import qworkbench as qw
from qworkbench import widgets as panels
from qworkbench.core.errors import SettingError
from qworkbench.pipeline.sequential import SequentialPipeline
from qworkbench.widgets.worker import Task
from tests.support.tiny import tiny_model, tiny_tokenizer
from tests.widgets.driving import (
    HOSTILE,
    PATIENCE,
    click,
    click_cell,
    control,
    figures,
    fill,
    python,
    showing,
    source,
    views,
    words,
    worker_held,
)

LAYER = "model.layers.1.mlp.down_proj"
PROSE = "The quick brown fox jumps over the lazy dog. " * 40
STEPS = [getattr(panels, name) for name in panels.__all__ if name.endswith("Panel")]


def run_shown_python(panel, study, **names):
    names |= {"qw": qw, "study": study}
    exec(python(panel), names)
    return names


def click_during(monkeypatch, panel, label, when, then=None):
    """Click a button in the middle of a task: at its first progress event for which `when` holds."""
    report = Task._report

    def report_after_click(task, event):
        if when(event) and not control(panel, label).disabled:
            monkeypatch.setattr(Task, "_report", report)
            for each in filter(None, (label, then)):
                control(panel, each).click()
        report(task, event)

    monkeypatch.setattr(Task, "_report", report_after_click)


# Every panel


@pytest.mark.parametrize("kind", STEPS)
def test_a_step_works_alone_and_all_its_controls_are_labelled(kind, quantized, opened):
    panel = opened(kind, quantized)
    assert panel.study is quantized and "qw-error" not in source(panel)
    compile(python(panel), "shown", "exec")
    inputs = [widget for widget in showing(panel) if hasattr(widget, "disabled")]
    assert inputs and all(widget.description and widget.tooltip for widget in inputs)


@pytest.mark.parametrize("given", [None, "gpt2"])
def test_a_step_without_a_study_says_how_to_make_one(given):
    with pytest.raises(SettingError, match=r"qw\.Study"):
        panels.ChatPanel(given)


def test_a_saved_notebook_gets_a_table_in_place_of_the_widget(quantized, opened):
    bundle = opened(qw.Workbench, quantized)._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in bundle
    assert "<table>" in bundle["text/html"] and "w4" in bundle["text/plain"]


# The workbench and the model


def test_loading_a_model_opens_the_other_steps(tiny_folder, opened):
    workbench = opened(qw.Workbench)
    assert workbench.study is None and control(workbench, "Quantize").disabled
    fill(workbench, {"Name or folder": str(tiny_folder)})
    click(workbench, "Check size")
    assert "It fits" in words(workbench) and workbench.study is None
    click(workbench, "Load model")
    assert workbench.study.summary.blocks == 2
    assert "Make it fit" in words(workbench)
    click(workbench, "Model")
    assert run_shown_python(workbench, None)["study"].summary.name == workbench.study.summary.name
    click(workbench, "Next: Goal")
    click(workbench, "Next: Calibrate")
    assert "Show it some text" in words(workbench)


def test_a_failed_load_keeps_the_study_and_its_error_goes_with_the_name(quantized, opened, tmp_path):
    panel = opened(panels.ModelPanel, quantized)
    fill(panel, {"Name or folder": str(tmp_path)})
    click(panel, "Load model")
    assert "with 2 variants and 0 results, is not all saved" in words(panel)
    click(panel, "Yes, leave it")
    assert 'role="alert"' in source(panel) and "Traceback" not in words(panel)
    assert panel.study is quantized
    fill(panel, {"Name or folder": "someone/else"})
    assert 'role="alert"' not in source(panel)


def test_consent_to_remote_code_is_for_one_model_only(opened):
    panel = opened(panels.ModelPanel)
    assert "trust_remote_code" not in python(panel)
    fill(panel, {"Run the model's own code": True})
    assert "trust_remote_code=True" in python(panel)
    fill(panel, {"Name or folder": "someone/else"})
    assert "trust_remote_code" not in python(panel)


def test_changes_made_in_a_cell_show_in_every_step(study, opened):
    workbench = opened(qw.Workbench, study)
    study.quantize(qw.Recipe(method="rtn"), name="from a cell")
    assert control(workbench, "Rename").value == "from a cell"
    study.perplexity(text="builtin", windows=2)
    study.chat("Hello", max_new_tokens=2)
    study.rename("from a cell", "renamed")
    for step in ("Errors", "Perplexity", "Chat", "Save"):
        click(workbench, step)
        assert "renamed" in words(workbench) and "from a cell" not in words(workbench)
    study.remove("renamed")
    for step in ("Quantize", "Errors", "Perplexity", "Chat", "Save"):
        click(workbench, step)
        assert 'role="alert"' not in source(workbench)
        assert "renamed" not in words(workbench).split("The same in Python")[0]


def test_a_step_is_ticked_before_it_is_opened_and_opens_while_the_study_is_at_work(quantized, opened):
    workbench = opened(qw.Workbench, quantized)
    assert "qw-done" not in control(workbench, "Chat")._dom_classes
    quantized.chat("Hello", max_new_tokens=2)
    assert "qw-done" in control(workbench, "Chat")._dom_classes and panels.ChatPanel not in workbench._panels

    def open_every_step():
        for step in workbench._tabs:
            click(workbench, step._step, wait=False)

    with ThreadPoolExecutor() as pool, quantized.lock:
        pool.submit(open_every_step).result(PATIENCE)
    assert len(workbench._panels) == 11


def test_a_removed_variant_is_freed_and_a_closed_workbench_leaves_nothing(study):
    qw.Workbench(study).close()  # the first also makes the kernel's one copy of plotly.js
    before = set(live_widgets)
    workbench = qw.Workbench(study)
    click(workbench, "Run")
    click(workbench, "Errors")
    click(workbench, "Chat")
    fill(workbench, {"Message": "Hello", "Longest reply": 2})
    click(workbench, "Send")
    [name] = study.variants
    variant = weakref.ref(study.variants[name])
    study.remove(name)
    gc.collect()
    assert variant() is None
    workbench.close()
    assert set(live_widgets) == before and not study._listeners


# Calibrate


def test_the_mixture_is_the_first_choice_and_is_explained(tiny_folder, opened):
    panel = opened(panels.CalibratePanel, study := qw.Study(tiny_folder))
    assert control(panel, "Text").value == "Mixture" and "Model-written prose" in words(panel)
    click(panel, "Use this text")
    assert "mixture" in study.calibration.text
    fill(panel, {"Text": "WikiText-2"})
    assert "Model-written prose" not in words(panel)


def test_calibration_is_stepped_played_and_restarted(study, opened):
    panel = opened(panels.CalibratePanel, study)
    fill(panel, {"Text": "Built-in text", "Samples": 4, "Sample length": 32})
    click(panel, "Use this text")
    chosen = study.calibration
    assert chosen.tokens == 128 and "1 of 4 samples" in words(panel)
    assert all(notice in words(panel) for notice in chosen.notices)
    click(panel, "Step")
    assert "2 of 4 samples" in words(panel)
    click(panel, "Play")
    assert "4 of 4 samples" in words(panel) and control(panel, "Step").disabled
    click_cell(views(panel)[0], None, LAYER)
    assert LAYER in figures(panel)[0]["layout"]["annotations"][1]["text"]
    click(panel, "Restart")
    fill(panel, {"Read sample": 3})
    assert "1 of 4 samples" in words(panel)
    assert all(line.strip() in words(panel) for line in study.tokenizer.decode(chosen.windows[2]).splitlines())


def test_play_can_be_paused(study, opened, monkeypatch):
    panel = opened(panels.CalibratePanel, study)
    click_during(monkeypatch, panel, "Pause", lambda event: True)
    click(panel, "Play")
    assert study.results.latest("activations").samples == 1 and not control(panel, "Play").disabled


def test_an_upload_is_read_and_shown_as_text(study, opened):
    panel = opened(panels.CalibratePanel, study)
    fill(panel, {"Text": "Upload a file", "Samples": 1, "Sample length": 128})
    click(panel, "Use this text")
    assert "No text is given yet" in words(panel)
    data = f"{HOSTILE} ".encode() * 40
    upload = {"name": "<b>mine.txt", "type": "", "size": len(data), "content": memoryview(data)}
    fill(panel, {"Choose a file": [{**upload, "last_modified": datetime.now(UTC)}]})
    click(panel, "Use this text")
    assert "<b>mine.txt" in words(panel) and "<img" in words(panel)
    assert "<b>" not in source(panel) and "<img" not in source(panel)


# Quantize


def test_the_form_makes_the_variant_that_its_python_makes(study, opened):
    panel = opened(panels.QuantizePanel, study)
    fill(panel, {"Method": "gptq", "Bits": 3, "Group size": 32, "Grid": False, "Damping": "0.05"})
    fill(panel, {"Leave in float": "layers.0.mlp, k_proj"})
    click(panel, "Add an override")
    fill(panel, {"For layers": "v_proj", "Their bits": 8})
    click(panel, "Run")
    [clicked] = study.variants.values()
    assert (clicked.recipe.bits, clicked.recipe.damping, clicked.recipe.symmetric) == (3, 0.05, False)
    assert clicked.recipe.skip == ("layers.0.mlp", "k_proj") and clicked.recipe.overrides["v_proj"]["bits"] == 8
    assert run_shown_python(panel, study)["variant"].recipe == clicked.recipe


def test_stacks_grids_and_named_recipes_are_within_the_forms_reach(study, opened):
    panel = opened(panels.QuantizePanel, study)
    fill(panel, {"Method": "awq", "Stack with": "descent, gptq", "Levels": "fp8", "Scale by": "both", "Sweeps": 1})
    fill(panel, {"Activations": "int8", "Static scales": True})
    assert "Simulated: int8 activations" in words(panel)
    click(panel, "Run")
    [clicked] = study.variants.values()
    settings = {"grid": "fp8", "awq_scales": "both", "sweeps": 1, "activations": "int8", "static_activations": True}
    assert clicked.recipe == study.plan(qw.Recipe(method="awq+gptq+descent", **settings)).recipe
    fill(panel, {"Stack with": "smoothquant"})
    assert "do the same job" in words(panel) and control(panel, "Run").disabled
    fill(panel, {"Levels": "int", "Activations": None})
    click(panel, "Fast")
    assert repr(qw.Recipe.named("fast")) in python(panel)
    assert control(panel, "Ridge").placeholder == str(study.plan().recipe.ridge) != "0.4"
    fill(panel, {"Method": "hqq"})
    assert "Recipe(method='hqq', bits=4)" in python(panel)


def test_a_named_recipe_changes_the_method_alone_and_is_lit_while_it_holds(study, opened):
    def lit():
        return [name for name in ("Fast", "Default", "Best") if "qw-current" in control(panel, name)._dom_classes]

    panel = opened(panels.QuantizePanel, study)
    assert lit() == ["Default"]
    fill(panel, {"Bits": 3, "Leave in float": "down_proj"})
    click(panel, "Best")
    assert repr(qw.Recipe.named("best", bits=3, skip=["down_proj"])) in python(panel)
    assert lit() == ["Best"]
    fill(panel, {"Sweeps": 3})
    assert lit() == []


def test_a_conflict_blocks_the_run_until_it_is_mended(study, opened):
    panel = opened(panels.QuantizePanel, study)
    fill(panel, {"Group size": 256})
    assert study.plan(qw.Recipe(group_size=256)).conflicts[0] in words(panel)
    assert control(panel, "Run").disabled
    click(panel, "Use the recipe that fits")
    assert not control(panel, "Run").disabled
    fill(panel, {"Leave in float": "a..b"})
    assert "not a layer pattern" in words(panel) and control(panel, "Run").disabled


def test_a_job_is_stepped_and_the_plot_grows(study, opened):
    panel = opened(panels.QuantizePanel, study)
    fill(panel, {"Name": "slowly"})
    click(panel, "Step one block")
    assert "Paused after 1 of 2 blocks" in words(panel) and not study.variants
    assert len(figures(panel)[0]["data"][-1]["y"]) == 1
    click(panel, "Resume")
    assert len(figures(panel)[0]["data"][-1]["y"]) == 2
    assert list(study.variants) == ["slowly"] and "slowly is ready" in words(panel)


def test_pause_waits_for_the_end_of_the_block(study, opened, monkeypatch):
    panel = opened(panels.QuantizePanel, study)
    click_during(monkeypatch, panel, "Pause", lambda event: True)
    click(panel, "Run")
    assert "Paused after 1 of 2 blocks" in words(panel)


@pytest.mark.parametrize("moment", ["waiting", "running", "paused"])
def test_cancel_leaves_no_variant_and_a_study_that_still_works(study, opened, monkeypatch, moment):
    panel = opened(panels.QuantizePanel, study)
    if moment == "waiting":
        with worker_held():
            click(panel, "Run", wait=False)
            assert "waiting for other work" in words(panel)
            click(panel, "Cancel", wait=False)
    elif moment == "running":
        click_during(monkeypatch, panel, "Cancel", lambda event: event.done > 1, then="Yes, cancel")
        click(panel, "Run")
    else:
        click(panel, "Step one block")
        click(panel, "Cancel")
        click(panel, "No, keep it")
        assert "Paused after 1 of 2 blocks" in words(panel)
        click(panel, "Cancel")
        click(panel, "Yes, cancel")
    assert "was cancelled" in words(panel) and not study.variants and not figures(panel)
    click(panel, "Run")
    assert len(study.variants) == 1


def test_an_unexpected_failure_shows_with_its_traceback(study, opened, monkeypatch):
    def fail(*arguments):
        raise RuntimeError(HOSTILE)

    panel = opened(panels.QuantizePanel, study)
    with monkeypatch.context() as patch:
        patch.setattr(SequentialPipeline, "quantize_block", fail)
        click(panel, "Run")
    assert f"RuntimeError: {HOSTILE}" in words(panel)
    assert "<summary>Traceback" in source(panel) and "<img" not in source(panel)
    click(panel, "Run")
    assert len(study.variants) == 1 and "RuntimeError" not in words(panel)


def test_variants_are_renamed_and_removed(quantized, opened):
    panel = opened(panels.QuantizePanel, quantized)
    fill(panel, {"Rename": "w2"})
    assert "is taken" in words(panel) and control(panel, "Rename").value == "w4"
    fill(panel, {"Rename": "best"})
    click(panel, "Remove")
    assert list(quantized.variants) == ["best", "w2"]
    click(panel, "Yes, remove")
    assert list(quantized.variants) == ["w2"] and "best" not in words(panel)


# Errors and perplexity


def test_a_click_on_the_map_opens_that_layer(quantized, opened):
    panel = opened(panels.ErrorsPanel, quantized)
    click(panel, "Measure")
    assert [trace["type"] for trace in figures(panel)[0]["data"]].count("heatmap") == 2
    click_cell(views(panel)[0], "w2", LAYER)
    assert len(figures(panel)) == 2 and "2 bits" in words(panel)
    assert python(panel).endswith(f"study.layer_detail('w2', '{LAYER}').plot()")
    fill(panel, {"Error": "local", "w2": False})
    [maps] = figures(panel)
    assert "w4</b>: local error" in maps["layout"]["annotations"][0]["text"]


def test_a_quick_run_is_labelled_partial_and_matches_its_python(quantized, opened):
    panel = opened(panels.PerplexityPanel, quantized)
    fill(panel, {"Text": "Built-in text", "Quick windows": 3, "w2": False, "Stride": 2})
    click(panel, "Quick run")
    clicked = quantized.results.latest("perplexity")
    assert list(clicked) == ["original", "w4"] and clicked.protocol.stride == 64
    assert "Partial run: 3 of" in words(panel) and f"{clicked['w4'].kl:.4f}" in words(panel)
    assert run_shown_python(panel, quantized)["scores"].protocol == clicked.protocol


def test_the_full_run_scores_every_window(study, opened):
    panel = opened(panels.PerplexityPanel, study)
    fill(panel, {"Text": "Paste text", "Your text": PROSE, "Window": 32, "Quick windows": 1})
    click(panel, "Full test set")
    assert study.results.latest("perplexity").protocol.windows > 1 and "Whole text" in words(panel)


def test_a_stopped_run_keeps_what_it_scored_and_says_so(study, opened, monkeypatch):
    panel = opened(panels.PerplexityPanel, study)
    fill(panel, {"Text": "Built-in text"})
    click_during(monkeypatch, panel, "Stop", lambda event: event.done >= 3)
    click(panel, "Full test set")
    assert "was stopped" in words(panel) and "Still running" not in words(panel) and "Stopped run: 3 of" in words(panel)


# Save


def test_a_saved_variant_can_be_added_again(quantized, opened, tmp_path):
    panel, folder = opened(panels.SavePanel, quantized), tmp_path / "out"
    fill(panel, {"Variant": "w2", "Folder": str(folder)})
    click(panel, "Save checkpoint")
    assert "Saved and checked" in words(panel) and "from_pretrained" in words(panel)
    click(panel, "Save checkpoint")
    assert 'role="alert"' in source(panel)
    fill(panel, {"Overwrite": True})
    click(panel, "Save checkpoint")
    assert "Saved and checked" in words(panel)

    quantize = opened(panels.QuantizePanel, quantized)
    fill(quantize, {"Checkpoint": str(folder)})
    click(quantize, "Add")
    assert quantized.variants["out"].recipe.bits == 2


def test_the_variant_to_save_stays_chosen_through_a_rename_and_says_what_it_is(quantized, opened):
    quantized.quantize(qw.Recipe(method="quarot+float"), name="rotated")
    quantized.quantize(qw.Recipe(method="rtn"), name="newest")
    panel = opened(panels.SavePanel, quantized)
    assert control(panel, "Variant").value == "newest"
    fill(panel, {"Variant": "rotated"})
    quantized.rename("rotated", "turned")
    assert control(panel, "Variant").value == "turned" and "Transformed only" in words(panel)


def test_the_form_is_locked_while_a_job_is_paused(study, opened):
    panel = opened(panels.QuantizePanel, study)
    click(panel, "Step one block")
    assert control(panel, "Bits").disabled
    click(panel, "Cancel")
    click(panel, "Yes, cancel")
    assert not control(panel, "Bits").disabled


def test_a_format_that_cannot_hold_the_variant_says_why(opened):
    study = qw.Study(tiny_model("gpt2"), tokenizer=tiny_tokenizer())
    study.quantize(qw.Recipe(method="rtn"))
    panel = opened(panels.SavePanel, study)
    assert control(panel, "Format").value == "gptq"
    fill(panel, {"Format": "compressed-tensors"})
    assert "Conv1D" in words(panel) and control(panel, "Save checkpoint").disabled


@pytest.mark.parametrize("kind", ["PerplexityPanel", "SpeedPanel"])
def test_the_python_of_a_new_panel_includes_the_ticked_variants(quantized, opened, kind):
    assert "original" not in python(opened(getattr(qw.widgets, kind), quantized))


def test_a_workbench_opens_on_the_results_that_its_study_has(quantized, opened):
    quantized.layer_errors()
    quantized.chat("Hello there", max_new_tokens=2)
    quantized.tokens("A class is a type")
    workbench = opened(qw.Workbench, quantized)
    assert "Find the damage" in words(workbench) and figures(workbench)
    click(workbench, "Chat")
    assert "Hello there" in words(workbench)
    click(workbench, "Diagnose")
    assert "study.tokens('A class is a type', 'w2')" in python(workbench)


def test_a_size_takes_the_place_of_bits_in_the_form(study, opened):
    panel = opened(panels.QuantizePanel, study)
    fill(panel, {"Size": "1 kb"})
    assert "the smallest possible for llama.cpp" in words(panel)
    fill(panel, {"Size": "330 kb", "Runs in": "vllm"})
    assert "qw.Recipe(size='330kB', runtime='vllm')" in python(panel)
    click(panel, "Run")
    assert study.variants["corrected-330kB"].provenance.fitted == {"bytes": 330_000, "format": "compressed-tensors"}
