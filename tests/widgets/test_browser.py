"""The real launcher, notebook and widgets in Chromium, on a tiny model."""

import json
import re
import time

import nbformat
import pytest
from playwright.sync_api import expect

from qworkbench.launch import copy_notebook
from tests.support.helpers import ROOT
from tests.widgets.driving import HOSTILE, PATIENCE

pytestmark = pytest.mark.slow


class Screen:
    """The workbench on a page. Only what is showing counts."""

    def __init__(self, page):
        self.page = page
        self.root = page.locator(".qw-workbench")

    def find(self, selector):
        return self.root.locator(selector).filter(visible=True)

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True).first

    def click(self, *names):
        for name in names:
            self.button(name).click()

    def field(self, label):
        return self.root.get_by_label(label, exact=True).filter(visible=True).first

    def sees(self, text):
        expect(self.root.get_by_text(text).filter(visible=True).first).to_be_visible()

    def load(self, folder):
        self.field("Name or folder").fill(str(folder))
        self.sees(f"qw.Study('{folder}')")
        self.click("Load model")
        self.sees("Where will it run?")


def run_cell(page, index):
    page.locator(".jp-CodeCell .cm-content").nth(index).click()
    page.keyboard.press("Control+Enter")


def press_shift_enter(page, address):
    """The one thing that the notebook asks of a newcomer."""
    page.goto(address)
    expect(page.get_by_text(re.compile(r"\| Idle"))).to_be_visible()
    page.keyboard.press("Shift+Enter")


def open_lab(page, address):
    press_shift_enter(page, address)
    screen = Screen(page)
    expect(screen.button("Load model")).to_be_in_viewport()
    return screen


def add_cells(folder, *sources):
    """Put cells right under the workbench, as a user's edits would."""
    path = copy_notebook(folder)
    notebook = nbformat.read(path, as_version=4)
    notebook.cells[1:] = map(nbformat.v4.new_code_cell, sources)
    nbformat.write(notebook, path)


def test_every_step_in_jupyterlab(page, serve, tiny_folder, tmp_path):
    add_cells(tmp_path, f"_ = workbench.study.quantize(qw.Recipe(method='rtn', bits=2), name={HOSTILE!r})")
    screen = open_lab(page, serve())
    screen.load(tiny_folder)

    screen.click("Next: Calibrate")
    screen.field("Text").select_option("Upload a file")
    with page.expect_file_chooser() as chooser:
        screen.find(".widget-upload").click()
    chooser.value.set_files({"name": "mine.txt", "mimeType": "text/plain", "buffer": f"{HOSTILE}\n".encode() * 200})
    screen.field("Samples").fill("4")
    screen.field("Samples").press("Tab")
    screen.sees("mine.txt', samples=4")
    screen.click("Use this text")
    expect(screen.find(".qw-sample")).to_contain_text("<img src=x")
    screen.sees("1 of 4 samples seen")
    screen.click("Play")
    screen.sees("4 of 4 samples seen")
    expect(screen.find(".hm image")).to_have_count(1)

    screen.click("Next: Quantize", "Step one block")
    screen.sees("Paused after 1 of 2 blocks")
    expect(screen.find(".scatterlayer .point")).to_have_count(1)
    screen.click("Resume")
    screen.sees("is ready")
    expect(screen.find(".scatterlayer .point")).to_have_count(2)
    run_cell(page, 1)
    expect(screen.find(".qw-variant input").nth(1)).to_have_value(HOSTILE)

    screen.click("Next: Scorecard", "Brief", "Score")
    expect(screen.find(".qw-verdicts b").last).to_have_text(HOSTILE)  # the heading of its verdict
    expect(screen.button("Score")).to_be_enabled()
    screen.find('[data-cell="1 code"] button').press("Enter")
    expect(screen.find(".qw-passage .qw-token").first).to_be_visible()
    screen.sees("'code')[0]")

    screen.click("Next: Errors")
    expect(screen.button("Errors")).to_be_in_viewport()
    expect(screen.find(".hm image")).to_have_count(2)
    expect(screen.find(".legendtext").last).to_have_text(HOSTILE)
    assert screen.find(".qw-figure .main-svg").first.bounding_box()["width"] == pytest.approx(
        screen.find(".qw-figure").bounding_box()["width"], abs=1
    )
    screen.find(".nsewdrag").first.click(position={"x": 20, "y": 8}, force=True)
    screen.sees("weight error")
    screen.sees("'model.layers.0.self_attn.q_proj').plot()")
    expect(screen.find(".barlayer .point").first).to_be_attached()
    expect(screen.find(".qw-card .qw-figure")).to_be_in_viewport(ratio=0.8)

    screen.click("Next: Perplexity", "Quick run")
    screen.sees("Partial run: 8 of")
    expect(screen.find(".qw-table tbody tr")).to_have_count(3)

    screen.click("Next: Chat")
    screen.click("Settings")
    screen.field("Longest reply").fill("6")
    for turn, message in enumerate(["<img src=x>", "And?"], start=1):
        screen.field("Message").fill(message)
        screen.field("Message").press("Enter")
        expect(screen.find(".qw-pane")).to_have_count(3 * turn)
        expect(screen.button("New chat")).to_be_enabled()
    expect(screen.find(".qw-prompt").first).to_have_text("<img src=x>")
    expect(screen.find(".qw-reply mark").first).to_be_visible()

    expect(screen.find(".qw-pane-foot").first).to_have_attribute("title", re.compile("fused path"))

    screen.click("Next: Diagnose", "Next: Speed")
    screen.field("Tokens in-out").fill("8-4")
    screen.sees("pairs='8-4'")
    screen.click("Time them")
    expect(screen.find(".barlayer .point")).to_have_count(9)
    expect(screen.find(".qw-table tbody tr").last).to_contain_text("8 in, 4 out")

    screen.click("Next: Save")
    screen.field("Folder").fill("saved")
    screen.sees(".save('saved'")
    screen.click("Save checkpoint")
    screen.sees("Saved and checked")
    assert (tmp_path / "saved" / "config.json").is_file()

    assert page.evaluate("window.hacked") is None and screen.root.locator("img").count() == 0
    assert page.locator(".jp-OutputArea-output[data-mime-type$='stderr']").count() == 0


def test_the_loop_from_a_token_to_a_repair_and_back_after_a_restart(page, serve, tiny_folder, tmp_path):
    make = (
        "_ = workbench.study.quantize(qw.Recipe(method='rtn', overrides={'1.mlp.down_proj': {'bits': 2}}), name='w4')"
    )
    add_cells(tmp_path, make)
    screen = open_lab(page, serve())
    screen.load(tiny_folder)
    run_cell(page, 1)
    expect(screen.button("Quantize")).to_have_class(re.compile("qw-done"))

    screen.click("Diagnose", "Tokens", "Read this text")
    worst = screen.find(".qw-worst .qw-token").first
    screen.find(f'.qw-passage [data-token="{worst.get_attribute("data-token")}"]').hover()
    expect(screen.find(".qw-guesses .qw-guess")).to_have_count(10)
    worst.press("Enter")
    expect(screen.find(".qw-card .qw-badge").first).to_contain_text("layers.1.mlp.down_proj")
    expect(screen.find(".qw-selected")).to_have_count(2)

    screen.click("Microscope")
    screen.sees("model.layers.1.mlp.down_proj at 2 bits")  # as the variant has it
    screen.click("4")
    screen.sees("model.layers.1.mlp.down_proj at 4 bits")
    expect(screen.find(".hm image")).to_have_count(9)
    screen.click("Playground")
    screen.find(".noUi-handle").first.press("ArrowLeft")
    screen.sees("3 bits in groups of 32")

    screen.click("Tokens", "Widen them and measure")
    screen.sees("w4-repaired is w4 with these at 8 bits: model.layers.1.mlp.down_proj")
    screen.click("Budget", "Plan the widths")
    screen.sees("Bits for each layer")
    screen.find(".nsewdrag").first.evaluate("map => map.scrollIntoView({block: 'center'})")
    screen.find(".nsewdrag").first.click(position={"x": 20, "y": 8}, force=True)
    screen.sees("with pins in brackets")
    screen.click("Arena")
    screen.field("Longest reply").fill("4")
    screen.click("Ask", "Tie")
    screen.sees("A was")

    screen.click("Save")
    screen.field("Send it to").select_option("The kernel's disk")
    screen.click("Save study")
    screen.sees("Written:")
    screen.click("Write report")
    screen.sees("my-study.html")
    assert page.locator(".jp-OutputArea-output[data-mime-type$='stderr']").count() == 0

    page.get_by_role("button", name=re.compile("^Restart the kernel$")).first.click()
    page.locator(".jp-Dialog .jp-mod-accept").click()
    expect(page.get_by_text(re.compile(r"\| Idle"))).to_be_hidden()
    expect(page.get_by_text(re.compile(r"\| Idle"))).to_be_visible()
    run_cell(page, 0)
    screen.field("Name or folder").fill("my-study")
    screen.click("Open study", "Diagnose")
    screen.sees("w4-repaired is w4")
    screen.click("Arena")
    screen.sees("Votes: 1")

    page.goto((tmp_path / "my-study.html").as_uri())  # the page can reach no other host
    expect(page.locator(".js-plotly-plot .main-svg").first).to_be_visible()
    expect(page.locator(".js-plotly-plot")).to_have_count(page.locator(".plotly-graph-div").count())


CHURN = f"""
import sys; sys.path.insert(0, {str(ROOT)!r})
from tests.widgets.churn import before_and_after
before_and_after(workbench, "footprints.json", variants={{variants}})
"""


def footprints(page, folder, seconds):
    """Run the cell that holds CHURN, and wait for what it finds."""
    run_cell(page, 1)
    deadline, path = time.monotonic() + seconds, folder / "footprints.json"
    while not path.exists():
        assert time.monotonic() < deadline, "The cell never finished."
        page.wait_for_timeout(500)
    found = json.loads(path.read_text())
    assert "error" not in found, found["error"]
    return found["before"], found["after"]


def test_memory_and_widgets_are_back_where_they_were_after_much_use(page, serve, tiny_folder, tmp_path):
    add_cells(tmp_path, CHURN.format(variants=10))
    screen = open_lab(page, serve())
    screen.load(tiny_folder)
    before, after = footprints(page, tmp_path, 3 * PATIENCE)
    assert (after["widgets"], after["variants"]) == (before["widgets"], before["variants"])
    assert after["tensor_bytes"] <= before["tensor_bytes"] and after["resident"] < 1.03 * before["resident"]


def test_voila_shows_the_workbench_alone_and_follows_a_dark_theme(page, serve, tiny_folder):
    page.goto(serve(app=True), wait_until="commit")
    screen = Screen(page)
    screen.load(tiny_folder)
    screen.click("Quantize", "Run")
    screen.sees("is ready")
    expect(screen.find(".hm image")).to_have_count(1)
    expect(screen.find(".annotation-text").first).to_have_css("fill", re.compile(r"255, 255, 255"))
    assert page.get_by_text("Go on in Python").count() == 0
    page.context.clear_cookies()
    assert page.request.get(page.url.split("?")[0], max_redirects=0).status in (302, 403)  # without the token


NEVER_ENDING = """
import time
from qworkbench.pipeline.sequential import SequentialPipeline
sound = SequentialPipeline.quantize_block
def never_ending(self, block, tick):
    while True: tick(0.5); time.sleep(0.01)
SequentialPipeline.quantize_block = never_ending
print("slowed", "down")
"""
FAILING = """
def failing(self, block, tick):
    SequentialPipeline.quantize_block = sound
    raise RuntimeError("the disk is on fire")
SequentialPipeline.quantize_block = failing
print("set to", "fail")
"""


def test_cancel_and_failures_leave_the_workbench_usable(page, serve, tiny_folder, tmp_path):
    add_cells(tmp_path, NEVER_ENDING, FAILING)
    screen = open_lab(page, serve())
    screen.field("Name or folder").fill(str(tmp_path))
    screen.field("Name or folder").press("Enter")
    expect(screen.find(".qw-error")).to_contain_text("config.json")
    screen.load(tiny_folder)

    run_cell(page, 1)
    expect(page.get_by_text("slowed down")).to_be_attached()
    screen.click("Quantize", "Run")
    screen.sees("Quantizing: 0 of 2 blocks")
    screen.click("Chat")  # the page answers while the job runs
    screen.sees("Hear the difference")
    screen.click("Quantize", "Cancel")
    screen.sees("The run was cancelled")

    run_cell(page, 2)
    expect(page.get_by_text("set to fail")).to_be_attached()
    screen.click("Run")
    expect(screen.find(".qw-error strong")).to_have_text("RuntimeError: the disk is on fire")
    expect(screen.root.locator(".qw-error pre")).to_be_hidden()
    screen.find(".qw-error summary").click()
    expect(screen.find(".qw-error pre")).to_contain_text("in failing")

    screen.click("Run")
    screen.sees("is ready")
    expect(screen.find(".qw-variant")).to_have_count(1)
