import re

import qworkbench as qw
from qworkbench import widgets as panels
from qworkbench.widgets.scorecard_table import ScorecardTable
from qworkbench.widgets.views.token_text import TokenText
from tests.widgets.driving import HOSTILE, click, control, figures, fill, python, settle, showing, source, words


def shown(panel, kind):
    return next((widget for widget in showing(panel) if isinstance(widget, kind)), None)


def press(panel, cell):
    shown(panel, ScorecardTable)._handle_custom_msg({"clicked": cell}, [])
    settle()


def test_every_cell_opens_its_evidence_and_its_python_runs(opened, quantized):
    quantized.rename("w2", HOSTILE)
    panel = opened(panels.ScorecardPanel, quantized)
    assert "Press Score" in words(panel)
    click(panel, "Score")
    card, table = quantized.results.latest("scorecard"), shown(panel, ScorecardTable)
    assert python(panel).startswith("card = study.scorecard()") and figures(panel)
    assert card.verdicts["w4"].reasons[0] in words(panel) and "<img" not in table.html

    cells = set(re.findall(r'data-cell="(1 \w+)"', "".join(each.html for each in panel._tables)))
    assert cells == {f"1 {key}" for key in (*card.kinds, "all", *card.behaviours)}
    for cell in cells:
        press(panel, cell)
        assert "qw-error" not in source(panel) and "<img" not in source(panel)
        assert bool(shown(panel, TokenText)) == (cell[2:] not in card.behaviours)

    press(panel, "1 code")
    fill(panel, {"Passage": 2})
    third = card.passages(HOSTILE, "code")[2]
    assert quantized.results.latest("tokens").ids == tuple(third.ids) and quantized.selection.variant == HOSTILE
    exec(python(panel), names := {"study": quantized})
    assert names["passage"] is third


def test_evidence_goes_with_its_figure(opened, quantized):
    quantized.scorecard(brief=True)
    panel = opened(panels.ScorecardPanel, quantized)
    press(panel, "1 prose")
    quantized.tokens("Some other text", "w4")
    assert shown(panel, TokenText) is None and control(panel, "Passage")
    quantized.remove("w2")
    assert "w2" not in words(panel) + shown(panel, ScorecardTable).html and not shown(panel, ScorecardTable).selected


def test_a_workbench_opens_on_a_scorecard_and_needs_a_variant_for_one(opened, study):
    panel = opened(panels.ScorecardPanel, study)
    assert control(panel, "Score").disabled and "Make a variant" in words(panel)
    study.quantize(qw.Recipe(method="rtn"))
    fill(panel, {"Depth": "Brief"})
    click(panel, "Score")
    assert "brief=True" in python(panel) and "Can I trust it?" in words(opened(panels.Workbench, study))
