import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from qworkbench.cli import main
from qworkbench.data import calibration, evaluation, tokens, wikitext
from qworkbench.data.builtin import read_builtin
from tests.support.helpers import WIKITEXT, study_of, unavailable
from tests.support.tiny import save_tiny

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Wider fixtures, and the servers that they start, keep their studies out of the user's home too."""
    folder = tempfile.TemporaryDirectory(prefix="qworkbench-studies-")
    config.add_cleanup(folder.cleanup)
    os.environ["QWORKBENCH_STUDIES"] = folder.name
    os.environ["QWORKBENCH_SCRATCH"] = str(Path(folder.name, "scratch"))


def pytest_collection_finish():
    gc.freeze()  # what has been imported need not be searched by each collection, which the engine often asks for


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def no_wikitext(monkeypatch):
    """Unless a test asks for WikiText-2, the default text to score is the built-in one, on any machine."""

    def offline(*args, **kwargs):
        raise ConnectionError("tests do not reach the hub for data")

    monkeypatch.delenv(wikitext.VARIABLE, raising=False)
    monkeypatch.setattr(wikitext, "hf_hub_download", offline)


@pytest.fixture(autouse=True, scope="session")
def builtin_text_tokenized_once():
    """Most tests read it, and that takes longer than to quantize a tiny model."""
    known = {}

    def encode(loaded, text):
        if text not in (read_builtin(True), read_builtin(False)):
            return tokens.encode(loaded, text)
        if (key := (loaded.tokenizer.backend_tokenizer.to_str(), text)) not in known:
            known[key] = tokens.encode(loaded, text)
        return list(known[key])

    with pytest.MonkeyPatch.context() as patch:
        for module in (calibration, evaluation):
            patch.setattr(module, "encode", encode)
        yield


@pytest.fixture(autouse=True)
def scratch(monkeypatch, tmp_path_factory):
    """What does not fit in memory goes here, and not into the user's cache."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setenv("QWORKBENCH_SCRATCH", str(folder))
    return folder


@pytest.fixture(autouse=True)
def studies(monkeypatch, tmp_path_factory):
    """Each test starts with no recent study, and leaves nothing in Jupyter's own folders."""
    folder = tmp_path_factory.mktemp("studies")
    monkeypatch.setenv("QWORKBENCH_STUDIES", str(folder))
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path_factory.mktemp("runtime")))
    monkeypatch.delenv("QWORKBENCH_STUDIES_LIMIT", raising=False)
    return folder


@pytest.fixture
def wikitext_folder(monkeypatch):
    if not WIKITEXT or not Path(WIKITEXT).is_dir():
        unavailable(f"set {wikitext.VARIABLE} to a folder with wiki.test.raw and wiki.valid.raw")
    monkeypatch.setenv(wikitext.VARIABLE, WIKITEXT)
    return Path(WIKITEXT)


@pytest.fixture
def study():
    return study_of("llama")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run the `qworkbench` command in a fresh folder."""
    monkeypatch.chdir(tmp_path)

    def run(*args, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["qworkbench", *map(str, args)])
        with pytest.raises(SystemExit) as exit:
            main()
        output = capsys.readouterr()
        assert exit.value.code == status, output.err
        return output

    return run
