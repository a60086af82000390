import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

import qworkbench as qw
from qworkbench.hardware import containers
from qworkbench.widgets.worker import BLOCKING
from tests.support.helpers import unavailable
from tests.widgets.driving import PATIENCE, settle

ELSEWHERE = re.compile(r"^https?://(?!127\.0\.0\.1[:/])")
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(autouse=True)
def no_container(monkeypatch, tmp_path):
    """The widgets have their usual defaults and their thread, wherever the tests run."""
    monkeypatch.setattr(containers, "CGROUP", tmp_path)
    for variable in ("MEM_LIMIT", "CPU_LIMIT", BLOCKING):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def quantized(study):
    """A tiny study with the variants "w4" and "w2"."""
    study.quantize(qw.Recipe(method="rtn", bits=4), name="w4")
    study.quantize(qw.Recipe(method="rtn", bits=2), name="w2")
    return study


@pytest.fixture
def opened():
    """Makes widgets, and closes them after the test."""
    made = []

    def open_widget(kind, *arguments):
        made.append(kind(*arguments))
        return made[-1]

    yield open_widget
    for widget in made:
        widget.close()
    settle()


@pytest.fixture
def page():
    with browser_page() as opened_page:
        yield opened_page


@contextmanager
def browser_page():
    """A Chromium page that can reach this machine only."""
    from playwright.sync_api import expect, sync_playwright

    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        unavailable("there is no Chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.route(ELSEWHERE, lambda route: route.abort())
        page.set_default_timeout(PATIENCE * 1000)
        expect.set_options(timeout=PATIENCE * 1000)
        yield page
        browser.close()


@pytest.fixture
def serve(tmp_path):
    """Runs the real launcher in `tmp_path`, and returns the address to open."""
    with ExitStack() as servers:
        yield lambda app=False: servers.enter_context(served(tmp_path, app))


@contextmanager
def served(folder, app, threads=1, python=(sys.executable,)):
    options = [f"--port={free_port()}"]
    if app:
        options += ["--Voila.ip=127.0.0.1", "--theme=dark"]
    else:
        options += ["--no-browser"]
        options += ["--ip=127.0.0.1", "--LabApp.extension_manager=readonly"]
        options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    script = f"from qworkbench.launch import launch; raise SystemExit(launch({app}, {options}))"
    with running([*python, "-c", script], folder, threads) as (port, token, logged):
        if app:
            yield logged(r"opening (\S+)\s")[0]  # what the user's browser would have been given
        else:
            yield f"http://127.0.0.1:{port}/lab/tree/workbench.ipynb?token={token}"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def running(command, folder, threads=1):
    """A Jupyter server's port and token, and a function that waits for a pattern in its log."""
    private = {f"JUPYTER_{kind}_DIR": str(folder / ".jupyter" / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    environment = {**os.environ, **private, "IPYTHONDIR": str(folder / ".ipython"), "HF_HUB_OFFLINE": "1"}
    environment["OMP_NUM_THREADS"] = str(threads)  # by default, the browser gets a core too
    environment["BROWSER"] = "echo opening %s"
    environment["PATH"] = os.defpath  # as if the virtual environment were not activated
    environment.setdefault("QWORKBENCH_STUDIES", str(folder / ".studies"))
    log = folder / ".server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + PATIENCE

        def once(condition):
            while not (found := condition()):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            return found

        def logged(pattern):
            return once(lambda: re.search(pattern, log.read_text())).groups()

        port, token = logged(r"http://127\.0\.0\.1:(\d+)/\S*token=(\w+)\s")
        once(lambda: _listening(int(port)))
        yield port, token, logged
    finally:
        _stop(server)


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _stop(server):
    if server.poll() is not None:
        return
    family = psutil.Process(server.pid).children(recursive=True)
    server.terminate()
    with suppress(subprocess.TimeoutExpired):
        server.wait(20)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    server.wait()
