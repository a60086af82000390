"""What a newcomer meets in Chromium at 1366 × 768: no scrolling for an answer, and six clicks to a file."""

import re

import pytest
from playwright.sync_api import expect

import qworkbench as qw
from qworkbench.core.errors import byte_count
from qworkbench.measures.scorecard.bands import BANDS
from qworkbench.widgets.diagnose import VIEWS
from qworkbench.widgets.workbench import STEPS
from tests.widgets.test_browser import Screen, open_lab

pytestmark = pytest.mark.slow

# A tiny model's work is over before its progress can be seen. In this kernel, it waits while the file "hold" exists.
HOLDING = """
import os, time
from qworkbench.widgets.worker import Task
advance = Task.advance
def held(task):
    while os.path.exists("hold"):
        time.sleep(0.05)
    return advance(task)
Task.advance = held
"""
# For each step and view: its main button, and what shows its answer. Those without a button answer by themselves.
ANSWERS = {
    "Goal": ("Make it", ".qw-outcome:has(.qw-download button)"),
    "Calibrate": ("Use this text", ".qw-answer:has-text('outliers')"),
    "Quantize": ("Run", ".qw-good:has-text('is ready')"),
    "Scorecard": ("Score", ".qw-scorecard table:has-text('prose')"),
    "Errors": (None, ".qw-answer"),
    "Perplexity": ("Quick run", ".qw-answer + .qw-table"),
    "Chat": ("Send", ".qw-transcript:has(.qw-pane)"),
    "Playground": (None, ".qw-answer"),
    "Arena": ("Ask", "button:text('Both are bad')"),
    "Tokens": ("Read this text", ".qw-worst"),
    "Sensitivity": ("Measure this layer", ".qw-answer"),
    "Budget": ("Plan the widths", ".qw-answer"),
    "Calibration": ("Measure", ".qw-answer"),
    "Microscope": (None, ".qw-answer"),
    "GPTQ": ("Round the next column", ".qw-answer"),
    "Speed": ("Time them", ".qw-answer"),
    "Save": ("Save checkpoint", ".qw-good:has-text('Saved and checked')"),
}
TYPED = {
    "Calibrate": {"Samples": "4"},
    "Chat": {"Message": "Hello"},
    "Arena": {"Longest reply": "4"},
    "Speed": {"Tokens in-out": "8-4"},
}
TERMS_OF_ART = re.compile(
    r"quantiz|variant|\bbits?\b|calibrat|perplexity|\bKL\b|token|recipe|layer|block|tensor|checkpoint|\bgrid|\bhub\b|"
    r"runtime|adapter|weight|(?<!\.)gguf",
    re.IGNORECASE,
)


def test_every_steps_button_progress_and_answer_show_without_scrolling(page, serve, tiny_folder, tmp_path):
    views = [view._step for view in VIEWS[:-1]]
    assert {*ANSWERS} == {*(step._step for step in STEPS), *views} - {"Model", "Diagnose"}
    (startup := tmp_path / ".ipython" / "profile_default" / "startup").mkdir(parents=True)
    (startup / "holding.py").write_text(HOLDING)
    screen, hold = open_lab(page, serve()), tmp_path / "hold"
    top = screen.root.bounding_box()["y"]

    def in_sight(part):
        expect(part.first).to_be_in_viewport(ratio=0.99)
        assert screen.root.bounding_box()["y"] == top, "The notebook has scrolled."

    def press(label):
        in_sight(screen.button(label))
        hold.touch()
        screen.click(label)
        in_sight(screen.find("[role=progressbar]"))
        hold.unlink()
        expect(screen.find(".qw-busy")).to_have_count(0)

    screen.field("Name or folder").fill(str(tiny_folder))
    press("Load model")
    for name, (button, answer) in ANSWERS.items():
        screen.click(*["Diagnose"] * (name in views), name)
        screen.sees(next(kind._title for kind in (*STEPS, *VIEWS) if kind._step == name))
        expect(screen.find(".qw-busy")).to_have_count(0)
        for label, value in TYPED.get(name, {}).items():
            screen.field(label).fill(value)
            screen.field(label).blur()
        if button:
            press(button)
        in_sight(screen.find(answer))
        for main in screen.find(".qw-main").all():
            in_sight(main)
        if name == "Scorecard":
            in_sight(screen.find(".qw-figure:has-text('Loss against size')"))


def test_six_clicks_and_no_term_of_art_lead_from_an_empty_app_to_a_gguf(page, serve, tiny_folder, tmp_path):
    page.add_init_script(
        "addEventListener('click', ({ isTrusted }) => (window.clicks = (window.clicks ?? 0) + isTrusted), true)"
    )
    page.goto(serve(app=True), wait_until="commit")
    screen = Screen(page)

    def is_plain():
        said, code = screen.find(".qw-body").inner_text(), screen.find(".qw-code").inner_text()
        assert TERMS_OF_ART.findall(said.replace(code, "")) == []

    screen.field("Name or folder").click()
    is_plain()
    screen.field("Name or folder").fill(str(tiny_folder))
    screen.click("Load model")
    screen.root.get_by_role("button", name="On my computer").click()
    (small := screen.root.get_by_role("button", name=re.compile(r"^Small \d"))).click()
    room = small.inner_text().split("\n")[1].strip()
    screen.sees(re.compile(rf"at most {room.split()[0]}"))
    is_plain()
    screen.click("Make it")
    expect(screen.find("[role=progressbar]")).to_be_visible()
    is_plain()
    with page.expect_download() as download:
        screen.click("Download")
    is_plain()
    assert page.evaluate("window.clicks") <= 6

    download.value.save_as(file := tmp_path / "got" / download.value.suggested_filename)
    assert file.suffix == ".gguf" and 0.95 < file.stat().st_size / byte_count("size", room) <= 1
    study = qw.Study(tiny_folder)
    verdict = study.scorecard(study.add(qw.load(file), name="got")).verdicts["got"]
    assert screen.find(".qw-outcome .qw-band").inner_text() == verdict.band in BANDS

    page.context.grant_permissions(["clipboard-read"])
    screen.click("Copy")
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied.startswith("import qworkbench as qw\n") and f"size='{room.replace(' ', '')}'" in copied
