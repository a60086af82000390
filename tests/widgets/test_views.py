"""The views of the Diagnose step, driven from the kernel's side."""

import pytest

import qworkbench as qw
from qworkbench import widgets as panels
from qworkbench.widgets.views.token_text import TokenText
from tests.widgets.driving import (
    HOSTILE,
    click,
    click_cell,
    control,
    figures,
    fill,
    python,
    settle,
    showing,
    source,
    views,
    words,
    worker_held,
)

LAYER = "model.layers.1.mlp.down_proj"


@pytest.fixture
def view(quantized, opened):
    def open_view(kind):
        panel = opened(kind, quantized)
        settle()
        return panel

    return open_view


def passage(panel):
    return next(widget for widget in showing(panel) if isinstance(widget, TokenText))


def click_token(panel, place):
    passage(panel)._handle_custom_msg({"clicked": place}, [])
    settle()


def shown_python_runs(panel, **names):
    exec(python(panel), {"qw": qw, "study": panel.study, **names})
    settle()


def test_a_token_leads_to_its_layers_and_to_a_repaired_variant(view, quantized):
    panel = view(panels.TokensPanel)
    fill(panel, {"Text": f"A class is {HOSTILE}"})
    click(panel, "Read this text")
    assert "<img" not in passage(panel).html and passage(panel).html.count('qw-guess"') > 100
    shown_python_runs(panel)
    click_token(panel, 3)
    blame = quantized.results.latest("blame")
    assert (blame.variant, blame.token, passage(panel).selected) == ("w2", 3, 3) and blame.ranking[0] in words(panel)
    assert quantized.selection.layer == blame.ranking[0]
    quantized.blame(5)
    click_token(panel, 3)
    assert quantized.results.latest("blame").token == 3
    click(panel, "Widen them and measure")
    assert "w2-repaired is w2 with these at 8 bits" in words(panel)
    assert python(panel).endswith(f"study.repair({[*quantized.results.latest('repair').layers]}, bits=8).plot()")

    fill(panel, {"Variant": "w4"})  # the same text and token, for another variant
    assert (quantized.results.latest("blame").variant, quantized.results.latest("blame").token) == ("w4", 3)
    quantized.remove("w4")
    settle()
    assert quantized.results.latest("tokens").variant == quantized.selection.variant != "w4"
    for name in [*quantized.variants]:
        quantized.remove(name)
    quantized.quantize(qw.Recipe(method="rtn"))
    assert "Read a text to see" in words(panel) and "qw-error" not in source(panel)


def test_a_chat_answer_can_be_read_once_there_is_one(view, quantized):
    panel = view(panels.TokensPanel)
    assert control(panel, "Read the last chat answer").disabled
    replies = quantized.chat("Hello", max_new_tokens=5)
    click(panel, "Read the last chat answer")
    assert len(quantized.results.latest("tokens").worst) == 5
    shown_python_runs(panel, replies=replies)


def test_one_selection_drives_every_view(view, quantized):
    sensitivity, errors = view(panels.SensitivityPanel), view(panels.ErrorsPanel)
    others = [view(kind) for kind in (panels.MicroscopePanel, panels.GptqPanel, panels.PlaygroundPanel)]
    click_cell(views(sensitivity)[0], "w2", LAYER)
    click(errors, "Measure")
    assert {control(panel, "Layer").value for panel in (sensitivity, errors, *others)} == {LAYER}
    assert {quantized.results.latest(kind).layer for kind in ("microscope", "gptq_step", "playground")} == {LAYER}
    click_cell(views(errors)[0], "w4", "model.layers.0.mlp.up_proj")
    assert (
        quantized.results.latest("sensitivity").variant == "w4"
        and "0.mlp.up_proj" in quantized.results.latest("microscope").layer
    )
    for panel in (sensitivity, *others):
        assert figures(panel) and "qw-error" not in source(panel)
        shown_python_runs(panel)


def test_only_the_view_in_sight_works(quantized, opened):
    workbench = opened(qw.Workbench, quantized)
    click(workbench, "Diagnose")
    click(workbench, "Microscope")
    first = quantized.results.latest("microscope")
    for elsewhere in ("Playground", "Chat"):
        click(workbench, elsewhere)
        quantized.select(layer=LAYER)
        settle()
        assert quantized.results.latest("microscope") is first and "sensitivity" not in quantized.results.overview()
    click(workbench, "Diagnose")
    click(workbench, "Microscope")
    assert quantized.results.latest("microscope").layer == LAYER


def test_the_playground_does_not_wait_and_other_views_skip_to_the_last_change(view, quantized):
    playground, microscope, heard = view(panels.PlaygroundPanel), view(panels.MicroscopePanel), []
    quantized.subscribe(heard.append)
    with worker_held():
        control(playground, "Clip").value = 0.5
        assert quantized.results.latest("playground").clip == 0.5
        for bits in (2, 3, 5, 6):
            control(microscope, "Bits").value = bits
    assert heard.count("microscope") == 2 and quantized.results.latest("microscope").scheme.bits == 6
    fill(playground, {"Levels": "nvfp4"})
    assert control(playground, "Bits").disabled and "NVFP4 in groups of 16" in words(playground)


def test_gptq_steps_a_column_at_a_time(view):
    panel = view(panels.GptqPanel)
    for label in ("Round the next column", "Round the next column", "Step back"):
        click(panel, label)
    assert "Columns rounded: 2 of 64" in words(panel)


def test_sensitivity_measures_what_is_asked_for(view, quantized):
    panel = view(panels.SensitivityPanel)
    click(panel, "Measure this layer")
    assert list(quantized.results.latest("sensitivity").only) == [quantized.selection.layer]
    click(panel, "Measure every layer")
    assert "rank correlation is" in words(panel)


def test_what_a_cell_measured_is_shown_with_its_own_controls_and_is_not_thrown_away(view, quantized):
    quantized.sensitivity("w4", measure="layers", windows=3)
    sensitivity, microscope, gptq, playground = map(
        view, (panels.SensitivityPanel, panels.MicroscopePanel, panels.GptqPanel, panels.PlaygroundPanel)
    )
    click(sensitivity, "Measure every block")
    assert control(sensitivity, "Variant").value == "w4" and len(quantized.results.latest("sensitivity").only) == 16
    quantized.sensitivity("w2")
    assert len(quantized.sensitivity("w4", windows=3).only) == 16

    for panel, made in [
        (microscope, lambda: quantized.microscope(LAYER, bits=2, group_size=8)),
        (gptq, lambda: quantized.gptq_step("0.mlp.down_proj", columns=100, bits=2, group_size=8)),
        (playground, lambda: quantized.playground(LAYER, bits=2, group_size=8, group=15)),
    ]:
        result = made()
        settle()
        assert [control(panel, label).value for label in ("Layer", "Bits", "Group size")] == [result.layer, 2, 8]
        assert quantized.results.latest(panel._measures[0]) is result


def test_two_calibration_texts_are_compared(view, quantized):
    panel = view(panels.CalibrationCurvePanel)
    fill(panel, {"Compare another": True, "Text": "Paste text", "Your text": "1 2 3 " * 300})
    click(panel, "Measure")
    assert len(figures(panel)[0]["data"]) == 5
    shown_python_runs(panel)


def test_the_budget_follows_its_slider_and_pins_and_makes_a_variant(view, quantized):
    panel = view(panels.BudgetPanel)
    click(panel, "Plan the widths")
    fill(panel, {"Bits per weight": 5.5})
    click_cell(views(panel)[0], None, LAYER)
    allocation = quantized.results.latest("allocation")
    assert (allocation.pinned, allocation.widths[LAYER]) == ((LAYER,), 8) and 5 < allocation.bits_per_weight <= 5.5
    shown_python_runs(panel)
    click(panel, "Make this variant")
    made = list(quantized.variants.values())[-1]
    assert made.bits_per_weight == allocation.bits_per_weight and made.name in quantized.results.latest("frontier")
    click(panel, "Free this layer")
    assert not quantized.results.latest("allocation").pinned
    fill(panel, {"Bits per weight": 2.5})
    click_cell(views(panel)[0], None, LAYER)
    assert "the least possible is" in words(panel)


def test_the_arena_names_no_model_until_the_vote(view, quantized):
    quantized.rename("w4", HOSTILE)
    panel = view(panels.ArenaPanel)
    fill(panel, {"Longest reply": 4})
    click(panel, "Ask")
    assert not any(name in words(panel).replace("may be the original", "") for name in ("original", "w2", "onerror"))
    assert source(panel).count("qw-pane qw-colour-0") == 2
    click(panel, "Both are bad")
    vote = quantized.arena.votes[0]
    assert f"A was {vote.a}" in words(panel) and vote.choice == "both bad" and "<img" not in source(panel)
    click(panel, "Run them all")
    assert len(figures(panel)) == 2


def test_a_study_is_kept_from_the_save_step_and_opened_in_the_model_step(quantized, opened, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quantized.perplexity(windows=1)
    panel = opened(panels.SavePanel, quantized)
    fill(panel, {"Send it to": "disk"})
    for label in ("Save study", "Write report", "Export CSV"):
        click(panel, label)
    assert {path.name for path in tmp_path.iterdir()} == {"my-study", "my-study.html", "my-study-perplexity.csv"}
    click(panel, "Save study")
    assert "my-study exists" in words(panel) and control(panel, "Export votes").disabled

    workbench = opened(qw.Workbench)
    fill(workbench, {"Name or folder": "my-study"})
    click(workbench, "Open study")
    click(workbench, "Perplexity")
    assert list(workbench.study.variants) == ["w4", "w2"] and "Partial run: 1 of" in words(workbench)


def test_browsing_does_not_fill_the_log_or_lose_what_a_cell_measured(quantized, opened):
    first, *others = list(quantized.structure.dense_layers)[:5]
    panel = opened(panels.MicroscopePanel, quantized)
    settle()
    quantized.microscope(others[0], bits=3, methods=["rtn", "awq", "gptq", "clip"])
    for layer in (*others[1:], others[0], first):
        quantized.select(layer=layer)
        settle()
    assert [each.result.layer for each in quantized.results.of("microscope")] == [others[0], first]
    assert first in python(panel)
