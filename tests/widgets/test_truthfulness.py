"""The screen shows only what is so, asks before it discards, and does a thing once for a double click."""

import ipywidgets as widgets
import pytest

import qworkbench as qw
from qworkbench import widgets as panels
from qworkbench.widgets.controls import field
from qworkbench.widgets.diagnose import VIEWS
from qworkbench.widgets.wording import explained, for_the_screen
from qworkbench.widgets.workbench import STEPS
from tests.support.helpers import assert_same_weights
from tests.support.tiny import tiny_model, tiny_tokenizer
from tests.widgets.driving import (
    click,
    click_cell,
    control,
    figures,
    fill,
    python,
    script,
    settle,
    source,
    upload,
    views,
    words,
    worker_held,
)
from tests.widgets.test_panels import LAYER, PROSE
from tests.widgets.test_views import click_token

# The form


@pytest.mark.parametrize(("preset", "method"), [("Best", "rtn"), ("Fast", "gptq")])
def test_a_method_from_the_menu_keeps_nothing_of_the_last(study, opened, preset, method):
    panel = opened(panels.QuantizePanel, study)
    click(panel, preset)
    assert {"Best": "stack with descent", "Fast": "tokens to use 2,048"}[preset] in words(panel)
    fill(panel, {"Method": method})
    assert "Under “More settings”" not in words(panel)
    click(panel, "Run")
    assert next(iter(study.variants.values())).provenance.asked == qw.Recipe(method=method)


@pytest.mark.parametrize(
    "recipe",
    [qw.Recipe(memory="2MB", context=64, runtime="llama.cpp"), qw.Recipe(grid="q4_0", head_grid="q8_0")],
)
def test_the_form_holds_a_memory_and_a_heads_grid(study, opened, recipe):
    panel = opened(panels.QuantizePanel, study)
    panel._guarded(panel._take_recipe)(recipe)
    assert repr(recipe) in python(panel)


def test_a_menu_stays_on_an_option_whose_value_is_none():
    menu = field(widgets.Dropdown, "Device", "Where", options=[("Automatic", None), ("CPU", "cpu")], index=0)
    for index in (1, 0):
        menu.set_state({"index": index})  # as the browser does
    assert (menu.index, menu.label, menu.value) == (0, "Automatic", None)


# Results


def test_a_text_that_is_not_in_use_says_so_and_a_run_names_its_own(study, opened):
    calibrate, quantize = opened(panels.CalibratePanel, study), opened(panels.QuantizePanel, study)
    click(quantize, "Step one block")
    fill(calibrate, {"Text": "Paste text", "Your text": PROSE})
    assert "still learn from 1,024 tokens of the built-in text" in words(calibrate) and not figures(calibrate)
    click(calibrate, "Use this text")
    assert "the text given" in words(calibrate) and "the text given" not in words(quantize)
    click(quantize, "Resume")
    assert "from 1,024 tokens of the built-in text" in words(quantize)  # beside its variant


def test_a_result_goes_with_its_settings_and_comes_back_with_them(quantized, opened):
    for kind, go, label, first, other in [
        (panels.PerplexityPanel, "Quick run", "Window", 64, 32),
        (panels.SpeedPanel, "Time them", "Tokens in-out", "4-2", "4-3"),
        (panels.ScorecardPanel, "Score", "Depth", "Brief", "Quick"),
        (panels.CalibrationCurvePanel, "Measure", "Bits", 3, 2),
    ]:
        panel = opened(kind, quantized)
        fill(panel, {label: first})
        click(panel, go)
        shown = figures(panel)
        fill(panel, {label: other})
        assert shown and not figures(panel) and "qw-answer" not in source(panel), kind
        fill(panel, {label: first})
        assert figures(panel) == shown
        reopened = opened(kind, quantized)
        assert control(reopened, label).value == first and figures(reopened) == shown


def test_a_repair_is_shown_only_under_its_token(quantized, opened):
    panel = opened(panels.TokensPanel, quantized)
    fill(panel, {"Text": "A class is a type"})
    click(panel, "Read this text")
    click_token(panel, 3)
    click(panel, "Widen them and measure")
    assert "w2-repaired is w2" in words(panel)
    fill(panel, {"Text": "Another text"})
    assert not figures(panel) and "furthest off" not in words(panel)
    click(panel, "Read this text")
    click_token(panel, 3)
    assert "w2-repaired is w2" not in words(panel)


def test_a_stopped_estimate_leaves_no_other_variants_figures(quantized, opened):
    panel = opened(panels.SensitivityPanel, quantized)
    settle()
    with worker_held():
        control(panel, "Variant").value = "w4"
        click(panel, "Stop", wait=False)
    assert not figures(panel) and "was stopped" in words(panel)


def test_the_microscope_examines_the_bits_of_the_blamed_variant(quantized, opened):
    workbench = opened(qw.Workbench, quantized)
    for label in ("Diagnose", "Microscope", "Tokens"):
        click(workbench, label)
    fill(workbench, {"Text": "A class is a type", "Variant": "w2"})
    click(workbench, "Read this text")
    click_token(workbench, 3)
    click(workbench, "Microscope")
    assert quantized.results.latest("microscope").scheme.bits == control(workbench, "Bits").value == 2
    click(workbench, "GPTQ")
    assert "on the calibration that it fits" in words(workbench)


def test_pins_that_leave_no_budget_are_listed_and_can_be_freed(quantized, opened):
    panel = opened(panels.BudgetPanel, quantized)
    click(panel, "Plan the widths")
    click_cell(views(panel)[0], None, LAYER)
    fill(panel, {"Bits per weight": 2.5})
    assert "least possible" in words(panel) and "down_proj at 8 bits" in words(panel) and not figures(panel)
    click(panel, "Free all")
    assert figures(panel) and 'role="alert"' not in source(panel)


def test_a_checkpoint_of_another_shape_leaves_the_others_their_maps(quantized, opened):
    other = qw.Study(tiny_model(intermediate_size=192), tokenizer=tiny_tokenizer())
    quantized.add(other.quantize(qw.Recipe(method="rtn")), name="wider")
    panel = opened(panels.ErrorsPanel, quantized)
    click(panel, "Measure")
    assert [trace["type"] for trace in figures(panel)[0]["data"]].count("heatmap") == 2
    assert "wider has no layer like" in words(panel) and "so w4 keeps closest" in words(panel)


def test_a_renamed_variant_keeps_its_plot_and_loses_its_message(study, opened):
    panel = opened(panels.QuantizePanel, study)
    fill(panel, {"Name": "three"})
    click(panel, "Run")
    assert "three is ready" in words(panel)
    fill(panel, {"Rename": "four"})
    assert "three" not in words(panel) and "four" in figures(panel)[0]["layout"]["annotations"][0]["text"]


def test_the_scorecard_takes_prompts_and_says_which_variant_to_take(quantized, opened):
    panel = opened(panels.ScorecardPanel, quantized)
    fill(panel, {"Depth": "Brief", "Own prompts": True})
    fill(panel, {"Your prompts": "Name a river.\n\nName a town."})
    click(panel, "Score")
    card = quantized.results.latest("scorecard")
    assert len(card.passages("w4", "prompts")) == 2 and "w4 loses least" in words(panel)
    points = {trace["name"]: (*trace["x"], *trace["y"]) for trace in figures(panel)[0]["data"]}
    assert points == {name: (row.bytes, max(row.kl.values())) for name, row in card.items()}
    assert control(opened(panels.ScorecardPanel, quantized), "Your prompts").value == "Name a river.\nName a town."


# Clicks and messages


def test_a_double_click_saves_once_and_the_message_goes_with_the_variant(quantized, opened, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    panel = opened(panels.SavePanel, quantized)
    with worker_held():
        for _ in range(2):
            control(panel, "Save checkpoint").click()
    assert "Saved and checked" in words(panel) and control(panel, "Download").path.name.endswith("compressed-tensors")
    click(panel, "Save checkpoint")
    assert "tick “Overwrite”" in words(panel) and "overwrite=" not in words(panel)
    fill(panel, {"Format": "gptq"})
    click(panel, "Save checkpoint")
    assert "Saved and checked" in words(panel)
    fill(panel, {"Variant": "w4"})
    assert "Saved and checked" not in words(panel) and "not scored yet" in words(panel)


def test_another_model_asks_before_it_stops_a_run(study, tiny_folder, opened):
    workbench = opened(qw.Workbench, study)
    for label in ("Step one block", "Model"):
        click(workbench, label)
    fill(workbench, {"Name or folder": str(tiny_folder)})
    for label in ("Load model", "No, keep it", "Quantize", "Resume"):
        click(workbench, label)
    assert workbench.study is study and len(study.variants) == 1


def test_a_study_whose_original_has_moved_is_told_where_it_is(opened, tmp_path):
    tiny_model().save_pretrained(tmp_path / "here")
    tiny_tokenizer().save_pretrained(tmp_path / "here")
    qw.Study(tmp_path / "here").save(tmp_path / "study")
    (tmp_path / "here").rename(tmp_path / "there")
    panel = opened(panels.ModelPanel)
    fill(panel, {"Name or folder": str(tmp_path / "study")})
    click(panel, "Open study")
    assert "Say where it is in “Its original”." in words(panel)
    fill(panel, {"Its original": str(tmp_path / "there")})
    click(panel, "Open study")
    assert panel.study.original.folder == tmp_path / "there"


def test_messages_name_controls_and_terms_explain_themselves():
    assert for_the_screen("For vLLM, set fused_alike=True.") == "For vLLM, tick “Fit for vLLM”."
    assert for_the_screen("Set group_size='channel'.") == "Set “Group size” to channel."
    assert explained("KL, and KL again").count("<abbr") == 1
    assert explained("model.embed_tokens, my-tokens.txt") == "model.embed_tokens, my-tokens.txt"


# The same in Python


def test_every_steps_script_runs_as_it_stands(tiny_folder, opened, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workbench = opened(qw.Workbench, study := qw.Study(tiny_folder))
    click(workbench, "Calibrate")
    fill(workbench, {"Text": "Upload a file", "Samples": 4, "Sample length": 32})
    upload(workbench, "Choose a file", "mine.txt", PROSE.encode())
    for label in ("Use this text", "Quantize", "Step one block", "Resume"):
        click(workbench, label)
    fill(workbench, {"Rename": "mine"})
    study.scorecard(brief=True)
    study.speed(pairs="4-2", trials=1)
    study.tokens(study.chat("Hello", max_new_tokens=3))
    study.blame()
    for step in STEPS:
        for kind in VIEWS[:-1] if step._step == "Diagnose" else [step]:
            click(workbench, step._step)
            click(workbench, kind._step)
            exec(script(workbench), names := {})
            assert names["study"] is not study
            if kind._needs == "variants":
                assert_same_weights(names["study"].variants["mine"], study.variants["mine"])
