"""Every Python example and `qworkbench` command in the first release's manual still runs, on a tiny model.

`fixtures/v1-manual.json` holds them, with each command's flags. It stays as it is when the manual is rewritten.
"""

import io
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

import qworkbench as qw
from tests.pipeline.test_resuming import launch
from tests.support.helpers import ROOT, logits
from tests.support.serving import Client
from tests.support.tiny import save_tiny
from tests.test_docs import taken_for_granted

MANUAL = json.loads((ROOT / "tests" / "fixtures" / "v1-manual.json").read_text(encoding="utf-8"))
PAGES = MANUAL["pages"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AWQ_CONFIG = "quant: {method: Awq, weight: {bit: 4, symmetric: False, granularity: per_group, group_size: 32}}"


@pytest.fixture(autouse=True)
def model_folder(tmp_path, monkeypatch):
    """A folder with the real model's name is found before the hub is asked."""
    monkeypatch.chdir(tmp_path)
    return save_tiny(tmp_path / MODEL)


def commands(page):
    """Each as its words, without comments and the brackets that mark what is optional."""
    return [shlex.split(re.sub(r"\[(--[^]]+)\]", r"\1", line), comments=True) for line in PAGES[page]["commands"]]


def examples(page):
    return ["\n".join(lines) for lines in PAGES[page]["python"]]


@contextmanager
def served(arguments):
    """On any free port, in place of the manual's."""
    command = [sys.executable, "-m", "qworkbench", *arguments, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(filter(None, (re.search(r"http://127\.0\.0\.1:(\d+)", line) for line in server.stdout)))
            yield Client(int(address[1]))
        finally:
            server.terminate()


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page) and page != "from-lightllm.md"])
def test_the_python_runs(page, tmp_path):
    names = {} if examples(page)[0].startswith(("import", "from")) else taken_for_granted(tmp_path)
    for example in examples(page):
        exec(example, names)
    assert logits(names["model"]).isfinite().all() if page.startswith("from-") else names["study"].variants


def test_quantizing_scoring_chatting_and_serving(run, monkeypatch):
    quantize, perplexity, chat, serve = commands("README.md")
    run(*quantize[1:])
    assert qw.load("smol-w4").kind == "packed"
    assert "KL" in run(*perplexity[1:]).out and run(*chat[1:]).out.strip()
    with served(serve[1:]) as client:
        assert client.generate(max_new_tokens=2)["generated_text"]
    for command in commands("from-fastchat.md"):
        monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n\n"))
        assert run(*command[1:]).out.strip()


def test_the_server_answers_curl_and_openais_client(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (serve, (_, url, _, body)), (example,) = commands("from-lightllm.md"), examples("from-lightllm.md")
    with served(serve[1:]) as client:
        assert client.ask(url.removeprefix("http://127.0.0.1:8000"), body.encode())["generated_text"]
        names = {}
        exec(example.replace("127.0.0.1:8000", f"127.0.0.1:{client.port}"), names)
    assert names["chunk"].choices[0].finish_reason in ("stop", "length")


def test_quantizing_to_gguf(run):
    (command,) = commands("formats.md")
    run(*command[1:])
    assert qw.load("smol/model.gguf").kind == "packed"


def test_a_dry_run_of_a_config(run):
    Path("awq_w4a16.yml").write_text(AWQ_CONFIG, encoding="utf-8")
    (command,) = commands("from-lightcompress.md")
    assert "awq" in run(*command[1:]).out and not Path("smol").exists()


def test_the_doctor(run):
    (command,) = commands("troubleshooting.md")
    assert json.loads(run(*["cpu" if word == "DEVICE" else word for word in command[1:]]).out)


def test_the_lessons_are_copied_and_jupyterlab_is_started(run):
    lessons, (_, folder), bare = commands("teaching.md")
    run(*lessons[1:])
    os.chdir(folder)
    assert len([*Path().glob("0*.ipynb")]) >= 7
    with mock.patch("subprocess.Popen") as start:  # the browser tests run the real one
        start.return_value.wait.return_value = 0
        run(*bare[1:])
    assert "jupyterlab" in start.call_args.args[0]


@pytest.mark.slow
def test_quantizing_and_scoring_in_two_processes(model_folder, tmp_path):
    places = {"MODEL": model_folder, "OUT": tmp_path / "out"}
    for command in commands("models.md"):
        launcher = launch(*[places.get(word, word) for word in command[command.index("qworkbench") :]])
        output, errors = launcher.communicate(timeout=600)
        assert launcher.returncode == 0, errors[-4000:]
    assert "KL" in output


@pytest.mark.parametrize("command", MANUAL["flags"])
def test_each_command_keeps_its_flags(command, run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    offered = re.findall(r"--[\w-]+", re.sub(r"\x1b\[[\d;]*m", "", run(*command.split(), "--help").out))
    assert set(MANUAL["flags"][command].split()) <= set(offered)
