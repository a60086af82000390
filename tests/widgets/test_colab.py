"""Under Colab's own versions of the kernel and the widgets, in the classic notebook that goes with them.

Colab's page cannot be run here. What it lacks is held instead: no update comes from a thread, and none is binary.
"""

import json
import re
import sysconfig

import nbformat
import pytest
from playwright.sync_api import expect

from tests.support.helpers import ROOT, python
from tests.support.tiny import save_tiny
from tests.test_install import pip_install
from tests.widgets.conftest import free_port, running
from tests.widgets.test_browser import Screen

pytestmark = pytest.mark.slow

# As in pip-freeze.txt of googlecolab/backend-info, at commit 003ff57.
COLAB = {
    "anywidget": "0.9.21",
    "ipykernel": "6.17.1",
    "ipython": "7.34.0",
    "ipywidgets": "7.7.1",
    "jupyter_client": "7.4.9",
    "jupyter_core": "5.9.1",
    "jupyter_server": "2.20.0",
    "jupyterlab_widgets": "3.0.17",
    "nbclassic": "1.3.3",
    "notebook": "6.5.7",
    "plotly": "5.24.1",
    "pyzmq": "27.0.2",
    "tornado": "6.6",
    "traitlets": "5.7.1",
    "widgetsnbextension": "3.6.10",
}
AS_IN_COLAB = """
import sys, importlib.machinery, importlib.util
sys.modules["google.colab"] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("google.colab", None))
"""
REPORT = """
import ipykernel, ipywidgets, plotly, threading
has_worker = any(thread.name == "qworkbench" for thread in threading.enumerate())
print("Ran on", ipykernel.__version__, ipywidgets.__version__, plotly.__version__, "with a thread:", has_worker)
"""


@pytest.fixture(scope="module")
def colab(tmp_path_factory):
    """The Python of an environment with those versions. All else is borrowed from this one."""
    environment = tmp_path_factory.mktemp("colab")
    python("-m", "venv", "--without-pip", environment)
    packages = next(environment.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(f"{ROOT}\n{sysconfig.get_path('purelib')}\n")
    pins = [f"{name}=={version}" for name, version in COLAB.items()]
    # Those that this environment has too must still be installed, since they bring files for the browser.
    pip = ["--python", environment / "bin" / "python", "install", "--no-compile"]
    pip_install(*pip, "--ignore-installed", "--no-deps", *pins)
    pip_install(*pip, *pins)
    return environment / "bin" / "python"


def test_installing_changes_none_of_them(colab):
    done = python("-m", "pip", "--python", colab, "install", "--dry-run", "--quiet", "--report", "-", ROOT)
    added = {each["metadata"]["name"].lower().replace("-", "_") for each in json.loads(done.stdout)["install"]}
    assert "qworkbench" in added and not added & COLAB.keys()


def test_the_notebook_and_the_steps_work(colab, page, tmp_path):
    save_tiny(tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct", max_position_embeddings=512)
    notebook = nbformat.read(ROOT / "notebooks" / "colab.ipynb", 4)
    install, *rest = (cell.source for cell in notebook.cells if cell.cell_type == "code")
    assert "%pip install" in install
    main = "\n".join(rest).replace('"90MB"', '"200kB"')  # for the tiny model
    notebook.cells = [*map(nbformat.v4.new_code_cell, [f"{AS_IN_COLAB}\n{main}", REPORT])]
    nbformat.write(notebook, tmp_path / "colab.ipynb")
    binary = []
    page.on(
        "websocket",
        lambda socket: [
            socket.on(event, lambda frame: binary.append(isinstance(frame, bytes)))
            for event in ("framesent", "framereceived")
        ],
    )

    def run_cell(index):
        page.locator(".code_cell .CodeMirror").nth(index).click()
        page.keyboard.press("Control+Enter")

    command = [colab, "-m", "notebook", "--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={free_port()}"]
    with running(command, tmp_path) as (port, token, _):
        page.goto(f"http://127.0.0.1:{port}/notebooks/colab.ipynb?token={token}")
        page.wait_for_function("window.Jupyter?.notebook?.kernel?.info_reply?.status")
        page.locator("#menubar .dropdown-toggle", has_text="Widgets").wait_for()
        run_cell(0)
        screen = Screen(page)
        screen.click("Goal", "Finish")
        with page.expect_download() as download:
            screen.click("Download")
        [saved] = tmp_path.glob("my-model/*.gguf")
        assert download.value.path().stat().st_size == saved.stat().st_size
        assert download.value.path().read_bytes()[-50_000:] == saved.read_bytes()[-50_000:]

        screen.click("Calibrate")
        screen.field("Text").select_option("Upload a file")
        with page.expect_file_chooser() as chooser:
            screen.find(".widget-upload").click()
        chooser.value.set_files({"name": "mine.txt", "mimeType": "text/plain", "buffer": "Café 雪.\n".encode() * 200})
        screen.sees("mine.txt")
        screen.click("Use this text")
        expect(screen.find(".qw-sample")).to_contain_text("Café 雪.")
        expect(screen.find(".hm image")).to_have_count(1)
        screen.click("Errors")
        expect(screen.find(".hm image")).to_have_count(1)
        screen.click("Perplexity", "Quick run")
        expect(screen.find(".qw-table tbody tr")).to_have_count(2)
        expect(screen.find(".scatterlayer .trace").first).to_be_visible()
        screen.click("Chat")
        screen.field("Message").fill("Hello")
        screen.field("Message").press("Enter")
        expect(screen.find(".qw-pane-foot")).to_have_text([re.compile("tokens")] * 2)
        expect(screen.button("New chat")).to_be_enabled()
        expect(screen.find(".qw-error")).to_have_count(0)

        run_cell(1)
        expect(page.get_by_text("Ran on 6.17.1 7.7.1 5.24.1 with a thread: False")).to_be_visible()
    assert binary and not any(binary)
