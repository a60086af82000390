import json
import subprocess
import sys

import nbformat
import pytest

from qworkbench import launch as launcher
from qworkbench.core.errors import SettingError


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """The servers that `launch` would start. Each of them exits with status 7."""
    started = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launcher, "_serve", lambda command, environment: started.append(command) or 7)
    return started


@pytest.mark.parametrize(("app", "server"), [(False, "jupyterlab"), (True, "qworkbench.launch")])
def test_this_interpreter_serves_a_copy_of_the_notebook(commands, tmp_path, app, server):
    assert launcher.launch(app, ["--port=1234"]) == 7
    [command] = commands
    assert command[0] == sys.executable and command[-1] == "--port=1234"
    assert server in command and "workbench.ipynb" in command
    assert "qw.Workbench()" in (tmp_path / "workbench.ipynb").read_text(encoding="utf-8")


def test_edits_are_never_overwritten(commands, tmp_path):
    (tmp_path / "workbench.ipynb").write_text("mine")
    launcher.launch()
    assert (tmp_path / "workbench.ipynb").read_text() == "mine"


@pytest.mark.parametrize("user", [0, 1000])
def test_only_root_is_given_the_root_flag(commands, monkeypatch, user):
    monkeypatch.setattr("os.geteuid", lambda: user, raising=False)
    launcher.launch()
    assert ("--allow-root" in commands[0]) == (user == 0)


def test_a_place_that_cannot_be_written_is_explained(commands, tmp_path):
    (tmp_path / "workbench.ipynb").mkdir()
    with pytest.raises(SettingError, match="a folder that you can write to"):
        launcher.launch()
    assert not commands


def test_a_missing_server_is_explained(commands, monkeypatch):
    monkeypatch.setattr(launcher, "find_spec", lambda name: None)
    with pytest.raises(SettingError, match="pip install voila"):
        launcher.launch(app=True)


def test_the_servers_status_is_passed_on():
    assert launcher._serve([sys.executable, "-c", "raise SystemExit(3)"], None) == 3


def test_the_notebook_is_valid_and_holds_nothing_from_a_run(tmp_path):
    notebook = json.loads(launcher.copy_notebook(tmp_path).read_text(encoding="utf-8"))
    nbformat.validate(notebook)
    assert "widgets" not in notebook["metadata"]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook["cells"])


def test_launching_does_not_wait_for_torch():
    script = "import sys, qworkbench.launch; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
