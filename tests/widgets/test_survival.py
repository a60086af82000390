"""A reload, and then a killed kernel, in the middle of a job, in both front ends. And the files that come out."""

import re
import time
import zipfile
from urllib.parse import urlsplit

import psutil
import pytest
import torch
from playwright.sync_api import expect

import qworkbench as qw
from tests.support.helpers import assert_same_weights
from tests.support.tiny import save_tiny
from tests.widgets.conftest import ELSEWHERE
from tests.widgets.driving import PATIENCE
from tests.widgets.test_browser import Screen, press_shift_enter
from tests.widgets.test_private_files import get

pytestmark = pytest.mark.slow

# In each kernel, a block waits for as long as a file of its name exists, and says so once it has been kept.
HOLD_BLOCKS = """
import pathlib, time
from qworkbench.pipeline.sequential import SequentialPipeline

def held(self, index, *rest, work_on=SequentialPipeline._work_on):
    while pathlib.Path(f"hold-{index}").exists():
        pathlib.Path(f"waiting-{index}").touch()
        time.sleep(0.05)
    work_on(self, index, *rest)
    print(index, file=open("solved", "a"), flush=True)

SequentialPipeline._work_on = held
"""
MESSAGES = ["def f():\n    return 1", "And then?"]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def kernels():
    def is_kernel(process):
        try:
            return "ipykernel_launcher" in process.cmdline()
        except psutil.Error:
            return False

    return [*filter(is_kernel, psutil.Process().children(recursive=True))]


def downloaded(screen, button):
    with screen.page.expect_download() as download:
        screen.click(button)
    return download.value


@pytest.mark.parametrize("app", [False, True], ids=["lab", "app"])
def test_work_survives_a_reload_and_a_killed_kernel(page, serve, tmp_path, app):
    model = save_tiny(tmp_path / "model", num_hidden_layers=4, max_position_embeddings=512)
    (startup := tmp_path / ".ipython" / "profile_default" / "startup").mkdir(parents=True)
    (startup / "hold.py").write_text(HOLD_BLOCKS)
    address, screen = serve(app), Screen(page)
    page.on("dialog", lambda dialog: dialog.accept())  # JupyterLab asks before it leaves a notebook that is not saved

    def come_back():
        if app:
            page.reload()
        else:
            press_shift_enter(page, address)
        screen.click("Go on")

    page.goto(address) if app else press_shift_enter(page, address)
    screen.load(model)
    screen.click("Quantize", "Fast", "Run")
    screen.sees("is ready")
    screen.click("Perplexity", "Quick run")
    screen.sees("Partial run")
    screen.click("Chat")
    for turn, message in enumerate(MESSAGES, 1):
        screen.field("Message").fill(message)
        screen.field("Message").press("Enter")
        expect(screen.find(".qw-pane")).to_have_count(2 * turn)
        expect(screen.button("New chat")).to_be_enabled()
    for newest in (screen.find(".qw-pane-foot").last, screen.button("Stop"), screen.field("Message")):
        expect(newest).to_be_in_viewport(ratio=1)
    for name in ("hold-1", "hold-3"):
        (tmp_path / name).touch()
    (tmp_path / "solved").unlink()
    screen.click("Quantize", "Default", "Run")
    eventually((tmp_path / "waiting-1").exists)

    [first] = kernels()
    come_back()
    if app:
        eventually(lambda: first not in kernels())  # no page uses it
    (tmp_path / "hold-1").unlink()
    eventually((tmp_path / "waiting-3").exists)

    [second] = kernels()
    second.kill()
    (tmp_path / "hold-3").unlink()
    eventually(lambda: kernels() and second not in kernels())  # the server starts another
    come_back()
    screen.sees("2 variants")
    assert (tmp_path / "solved").read_text().split() == ["0", "1", "2", "3"]
    screen.click("Chat")
    expect(screen.find(".qw-prompt")).to_have_text(MESSAGES)
    screen.click("Perplexity")
    screen.sees("Partial run")

    screen.click("Save")
    report = downloaded(screen, "Write report")
    assert report.suggested_filename == "my-study.html" and MESSAGES[1] in report.path().read_text(encoding="utf-8")
    archive = downloaded(screen, "Save study")
    link = urlsplit(archive.url)
    assert link.scheme == "http" and get(link.port, link.path[1:])[0] in (302, 403)  # streamed, and behind the token
    assert page.request.get(re.sub(r"\w+$", "0" * 48, archive.url)).status == 404
    zipfile.ZipFile(archive.path()).extractall(tmp_path / "unzipped")
    study = qw.Study.open(tmp_path / "unzipped" / "my-study")
    assert [turn["original"].messages[-1]["content"] for turn in study.conversations[0]] == MESSAGES
    assert study.results.latest("perplexity") and len(qw.Study.recent()) == 1
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as the server has, since the order of a sum depends on it
    try:
        for variant in [*study.variants.values()]:
            assert_same_weights(variant, study.quantize(variant.provenance.asked))
    finally:
        torch.set_num_threads(threads)

    if app:  # another browser, with the same token
        other = page.context.browser.new_page()
        other.route(ELSEWHERE, lambda route: route.abort())
        other.goto(address)
        stranger = Screen(other)
        stranger.click("Check size")  # by its answer, the browser has said who it is
        expect(stranger.find(".qw-error, .qw-tiles").first).to_be_visible()
        expect(stranger.root.get_by_role("button", name="Go on")).to_have_count(0)
        other.close()
