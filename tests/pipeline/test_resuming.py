"""A job goes on from its last finished block: after a cancel, a kill, or the death of one of its processes."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch

import qworkbench as qw
from qworkbench.methods.common.problem import LayerSolver
from tests.support.families import family_model
from tests.support.helpers import ROOT, assert_same_weights, logits, study_of
from tests.support.tiny import save_tiny

BLOCKS = 12


def stopped_after_one_block(study, recipe, work):
    job = study.start(recipe, work_dir=work)
    job.step()
    job.cancel()


@pytest.fixture
def solved(monkeypatch):
    """The names of the layers that have been solved."""
    names, solve = [], LayerSolver.solve
    monkeypatch.setattr(
        LayerSolver, "solve", lambda *args: names.extend(layer.name for layer in args[1]) or solve(*args)
    )
    return names


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"head_bits": 8}),
        ("llama", {"method": "guided", "own_tokens": 64}),
        ("gpt2", {"method": "hqq"}),
        ("qwen2", {"method": "quarot+awq+gptq", "grid": "nvfp4", "online_rotations": True, "kv_cache": "int8"}),
        ("qwen2", {"method": "omniquant", "steps": 2, "activations": "int8"}),
        ("mixtral", {"method": "awq"}),
    ],
    ids=str,
)
def test_a_job_goes_on_with_identical_codes(family, settings, tmp_path, solved):
    study, recipe = study_of(family_model(family).bfloat16()), qw.Recipe(**settings)
    expected = study.quantize(recipe)
    stopped_after_one_block(study, recipe, tmp_path)
    solved.clear()
    with pytest.warns(qw.QWorkbenchWarning, match="1 of 2 blocks"):
        resumed = study.quantize(recipe, work_dir=tmp_path)
    assert solved and all(".1." in name for name in solved)
    assert_same_weights(resumed, expected)
    assert torch.equal(logits(resumed.model), logits(expected.model))
    errors = study.layer_errors()
    assert errors[resumed.name].local == errors[expected.name].local


@pytest.mark.parametrize("change", ["model", "config", "recipe", "text"])
def test_nothing_is_reused_after_a_change(change, tmp_path, solved):
    stopped_after_one_block(study_of(), qw.Recipe(), tmp_path)
    model = family_model("llama", **{"rms_norm_eps": 1e-4} if change == "config" else {})
    if change == "model":  # one bit, in a block that is still to come
        model.model.layers[1].mlp.up_proj.weight.data.view(torch.int32)[3, 5] ^= 1
    study = study_of(model)
    if change == "text":
        study.calibrate("builtin", samples=16, seq_len=63)
    solved.clear()
    with pytest.warns(qw.QWorkbenchWarning, match="another model, recipe or text"):
        study.quantize(qw.Recipe(damping=0.2 if change == "recipe" else None), work_dir=tmp_path)
    assert len(solved) == 14


def test_overrides_in_another_order_are_another_recipe(study, tmp_path):
    overrides = {"mlp": {"bits": 8}, "down_proj": {"bits": 2}}
    study.quantize(qw.Recipe(method="rtn", overrides=overrides), work_dir=tmp_path)
    other = study.quantize(qw.Recipe(method="rtn", overrides=dict(reversed(overrides.items()))), work_dir=tmp_path)
    assert other.model.model.layers[0].mlp.down_proj.scheme.bits == 8


@pytest.mark.parametrize("pattern", ["block-*", "streams-*"])
def test_damaged_work_is_named(study, tmp_path, pattern):
    stopped_after_one_block(study, qw.Recipe(), tmp_path)
    (file,) = tmp_path.glob(f"*/{pattern}")
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(qw.QWorkbenchError, match=r"job-\w+ cannot be read.*Delete that folder"):
        study.quantize(work_dir=tmp_path)


def test_a_streamed_job_keeps_its_work_unasked_until_it_is_done(tiny_folder, scratch):
    study = qw.Study(tiny_folder, stream=True)
    stopped_after_one_block(study, qw.Recipe(method="rtn"), None)
    with pytest.warns(qw.QWorkbenchWarning, match="1 of 2 blocks"):
        study.quantize(qw.Recipe(method="rtn"))
    assert not [path for path in scratch.rglob("*") if path.is_file()]


def arguments(folder, out):
    text = ("--calibration", "builtin", "--samples", "16", "--seq-len", "64")
    return ["quantize", str(folder), "--out", str(out), "--device", "cpu", "--json", "--card-windows", "2", *text]


def wait_for_block(process, out, block):
    deadline = time.monotonic() + 300
    while not [*out.parent.glob(f"{out.name}.work/*/block-{block}.safetensors")]:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("deep") / "model", num_hidden_layers=BLOCKS, initializer_range=0.05)


@pytest.mark.slow
def test_a_job_that_is_killed_three_times_gives_the_same_bytes(deep, tmp_path, run):
    command, chance = [sys.executable, "-m", "qworkbench", *arguments(deep, tmp_path / "out")], random.Random(0)
    for block in (chance.randrange(2), chance.randrange(3, 5), chance.randrange(6, 8)):
        process = subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL)
        wait_for_block(process, tmp_path / "out", block)
        time.sleep(chance.uniform(0, 0.03))
        process.kill()
        assert process.wait() == -signal.SIGKILL and not (tmp_path / "out").exists()
    assert f"of {BLOCKS} blocks" in run(*arguments(deep, "out")).err
    run(*arguments(deep, "whole"))
    ours, theirs = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("out", "whole"))
    assert ours == theirs and sorted(path.name for path in tmp_path.iterdir()) == ["out", "whole"]


def launch(*args):
    """Two processes, which meet through gloo on the loopback interface."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = f"--multi_gpu --num_processes 2 --num_machines 1 --main_process_ip 127.0.0.1 --main_process_port {port}"
    command = [sys.executable, "-m", "accelerate.commands.launch", *options.split(), "-m", *map(str, args)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    return subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


@pytest.mark.slow
def test_when_one_of_two_processes_dies_the_job_fails_and_then_goes_on(deep, tmp_path, run):
    launcher = launch("qworkbench", *arguments(deep, tmp_path / "out"))
    wait_for_block(launcher, tmp_path / "out", 2)
    psutil.Process(launcher.pid).children()[-1].kill()
    launcher.communicate(timeout=120)
    assert launcher.returncode and not (tmp_path / "out").exists()

    output, errors = launch("qworkbench", *arguments(deep, tmp_path / "out")).communicate(timeout=300)
    assert json.loads(output)["calibration_tokens"] == 1024 and errors.count(f"of {BLOCKS} blocks were") == 1, errors
    run(*arguments(deep, "alone"))
    scoring = ("--against", deep, "--text", "builtin", "--windows", 64, "--json")
    together, alone = (json.loads(run("perplexity", name, *scoring).out)["kl"] for name in ("out", "alone"))
    assert together == pytest.approx(alone, rel=0.02)


@pytest.mark.slow
def test_two_processes_share_each_method_and_perplexity():
    output, errors = launch("tests.support.process_checks").communicate(timeout=600)
    assert output.count("passed") == 2, errors[-4000:]
