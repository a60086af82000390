"""Every control has a label and a tooltip, and works by keyboard. Colours stay apart for colour-blind readers."""

from itertools import combinations

import numpy as np
import pytest
from playwright.sync_api import expect

from qworkbench.measures.plots import theme
from qworkbench.widgets import DiagnosePanel, TokensPanel
from qworkbench.widgets.diagnose import VIEWS
from qworkbench.widgets.workbench import STEPS
from tests.support.helpers import ROOT
from tests.widgets.test_browser import add_cells, open_lab, run_cell

FILL_THE_STUDY = f"""
import sys; sys.path.insert(0, {str(ROOT)!r})
from tests.support.helpers import use_every_measure
workbench.study.calibrate("builtin", samples=4, seq_len=64)
use_every_measure(workbench.study, workbench.study.quantize(qw.Recipe(method="rtn")))
from qworkbench.measures.common.measure import measure
measure("Letters", name="letters")(lambda study, *variants, text="Hi": {{"original": {{"letters": len(text)}}}})
print("filled", "up")
"""
OTHER_STOPS = 8  # boxes that scroll, and the buttons of plots
# Each control that shows, with whether Tab has reached it.
CONTROLS = """
(root) => [...root.querySelectorAll(
  "button, input, select, textarea, [role=slider], [contenteditable=true], .jupyter-widget-Collapse-header"
)].filter((each) => each.checkVisibility() && !each.closest(".js-plotly-plot")).map((each) => ({
  html: each.outerHTML.slice(0, 160),
  label: (each.getAttribute("aria-label") || each.labels?.[0]?.textContent
    || (each.matches("select, textarea") ? "" : each.textContent)).trim(),
  tooltip: each.querySelector("template")?.content.textContent // a token shows a card of its own
    ?? each.closest("[title]")?.title.replace(each.labels?.[0]?.textContent.trim(), ""),
  reached: Boolean(each.disabled || each.closest("[disabled]") || each.dataset.reached),
}))
"""


def faults(screen):
    """Open every fold and press Tab through the page, as someone without a mouse would."""
    for fold in screen.find(".jupyter-widget-Collapse-header").all():  # none is inside another
        fold.press("Enter")
        expect(fold).to_have_attribute("aria-expanded", "true")
    screen.button(STEPS[-1]._step).focus()
    for _ in range(len(screen.root.evaluate(CONTROLS)) + OTHER_STOPS - len(STEPS)):
        screen.page.keyboard.press("Tab")
    found = screen.root.evaluate(CONTROLS)
    assert len(found) > len(STEPS) + 2
    return [(what, each["html"]) for each in found for what in ("label", "tooltip", "reached") if not each[what]]


@pytest.mark.slow
def test_every_control_has_a_label_and_a_tooltip_and_works_by_keyboard(page, serve, tiny_folder, tmp_path):
    add_cells(tmp_path, FILL_THE_STUDY)
    screen = open_lab(page, serve())
    screen.load(tiny_folder)
    run_cell(page, 1)
    expect(page.get_by_text("filled up")).to_be_attached()
    screen.root.evaluate("root => root.addEventListener('focusin', ({target}) => (target.dataset.reached = 1))")
    screen.button("Model").focus()
    for _ in STEPS:
        page.keyboard.press("Tab")

    found = []
    for step in STEPS:
        for panel in [step, *(VIEWS if step._step == "Diagnose" else ())]:
            screen.button(panel._step).press("Enter")
            screen.sees(TokensPanel._title if panel is DiagnosePanel else panel._title)
            expect(screen.button(panel._step)).to_have_attribute("aria-current", "true")
            expect(screen.find(".qw-busy")).to_have_count(0)
            if panel._step != "Diagnose":  # it shows its first view, which comes next
                found += [(panel._step, *fault) for fault in faults(screen)]
    assert not found, "\n".join(map(str, found))

    screen.button("Diagnose").press("Space")
    screen.button("Playground").press("Space")
    screen.root.get_by_role("slider", name="Bits").press("ArrowDown")
    screen.sees("3 bits in groups of 32")
    screen.field("Symmetric").press("Space")
    screen.sees("symmetric=False")
    menu = screen.field("Layer")
    for key in ("ArrowDown", "ArrowUp", "ArrowDown"):
        before = menu.input_value()
        menu.press(key)
        expect(menu).not_to_have_value(before)
        screen.sees(f"study.playground('{menu.input_value()}'")  # the kernel has answered this very press
        page.wait_for_timeout(500)  # time for the notebook to move the focus, if it took the key too
        focused = page.evaluate("document.activeElement.outerHTML.slice(0, 160)")
        assert menu.evaluate("menu => menu === document.activeElement"), f"{key} moved the focus to {focused}"


# Machado, Oliveira and Fernandes (2009), at full severity, on linear RGB.
EYES = {
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def as_seen(colour, eye):
    """In CIELAB, where a distance of about 2 can just be noticed."""
    rgb = np.array([int(colour[at : at + 2], 16) for at in (1, 3, 5)]) / 255
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    x, y, z = np.cbrt(TO_XYZ @ (np.array(EYES[eye]) @ linear).clip(0, 1) / TO_XYZ.sum(1))
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize("eye", EYES)
def test_the_models_colours_stay_apart_for_colour_blind_readers(eye):
    assert np.linalg.norm(as_seen("#d62728", "deuteranopia") - as_seen("#2ca02c", "deuteranopia")) < 12  # red and green
    apart = {
        pair: np.linalg.norm(as_seen(pair[0], eye) - as_seen(pair[1], eye)) for pair in combinations(theme.PALETTE, 2)
    }
    assert {pair: distance for pair, distance in apart.items() if distance < 12} == {}
