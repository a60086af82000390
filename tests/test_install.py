"""The package as users get it: from a wheel or a git URL, far from the checkout, with no WikiText."""

import json
import os
import shutil
import subprocess
import sysconfig
import tomllib
from pathlib import Path

import pytest

from tests.support.helpers import ROOT, python, unavailable

pytestmark = pytest.mark.slow

RUN_NOTEBOOK = """
import nbclient, nbformat, qworkbench
from importlib.resources import files

assert "site-packages" in qworkbench.__file__, qworkbench.__file__
notebook = nbformat.reads((files("qworkbench") / "notebooks" / "workbench.ipynb").read_text("utf-8"), 4)
nbclient.execute(notebook, kernel_name="python3", store_widget_state=False)
print([kind for cell in notebook.cells for output in cell.get("outputs", []) for kind in output.get("data", [])])
"""


def pip_install(*args):
    done = python("-m", "pip", *args, check=False)
    if "No matching distribution" in done.stderr:
        unavailable("pip cannot reach a package index")
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("qworkbench", "notebooks"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_package_works_by_itself(origin, repository, tiny_folder, tmp_path):
    # Dependencies are borrowed from this environment by path, which leaves out its link to the checkout.
    environment = tmp_path / "environment"
    python("-m", "venv", "--without-pip", environment)
    next(environment.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    target = f"git+{repository.as_uri()}"
    if origin == "wheel":
        pip_install("wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
        target = next(tmp_path.glob("*.whl"))
    pip_install("--python", environment / "bin" / "python", "install", "--no-deps", "--ignore-installed", target)

    def run(program, *args):
        env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "no-cache")}
        done = subprocess.run(
            [environment / "bin" / program, *args], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return done

    run("qworkbench", "lessons", "--solutions")
    assert len([*tmp_path.glob("lessons/*.ipynb")]) == len([*tmp_path.glob("lessons/solutions/*.py")]) == 7
    if origin == "git":  # pip builds the same wheel from it
        return
    done = run("qworkbench", "quantize", tiny_folder, "--out", "w4", "--json")
    assert json.loads(done.stdout)["calibration_tokens"] == 32 * 128 and "built-in text" in done.stderr
    assert "application/vnd.jupyter.widget-view+json" in run("python", "-c", RUN_NOTEBOOK).stdout


BARE_HOST = """
import sys

for absent in ("pydantic", "plotly", "ipywidgets", "anywidget", "compressed_tensors"):
    sys.modules[absent] = None

import pytest, transformers
print("transformers", transformers.__version__)
tests = ["tests/inference/test_chat.py", "tests/study/test_study.py"]
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *tests, *sys.argv[1:]]))
"""


def test_the_engine_works_on_the_oldest_transformers_and_without_the_widget_libraries(tmp_path):
    dependencies = tomllib.loads(Path(ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = next(line for line in dependencies if line.startswith("transformers")).split(">=")[1].split(",")[0]
    pip_install("install", "--no-compile", "--target", tmp_path, f"transformers=={oldest}.0")
    saving = "tests/formats/test_saving.py::test_a_loaded_variant_saves_again_with_its_history"
    done = python(
        "-c", BARE_HOST, saving, env={"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, check=False
    )
    assert done.returncode == 0 and f"transformers {oldest}.0" in done.stdout, done.stdout[-4000:] + done.stderr[-2000:]
