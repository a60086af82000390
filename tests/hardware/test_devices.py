from types import SimpleNamespace

import psutil
import pytest
import torch

import qworkbench as qw
from qworkbench.hardware import containers, devices
from qworkbench.hardware.devices import free_memory, pick_device, place
from tests.support.device_checks import beyond_one_device, whole_pipeline
from tests.support.helpers import python, study_of
from tests.support.tiny import FAMILIES, tiny_model

GPU = pick_device()
needs_gpu = pytest.mark.skipif(GPU.type == "cpu", reason="there is no GPU")


def test_the_whole_pipeline_runs_on_the_simulated_device(tmp_path):
    output = python("-m", "tests.support.device_checks", tmp_path, *FAMILIES).stdout
    assert output.count("passed") == len(FAMILIES)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_the_whole_pipeline_runs_on_the_gpu(family, tmp_path):
    whole_pipeline(str(GPU), family, tmp_path)


@pytest.mark.gpu
@needs_gpu
def test_a_model_is_streamed_to_the_gpu_or_partly_held_there(tmp_path):
    beyond_one_device(str(GPU), tmp_path)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_model_picks_the_gpu_and_survives_a_save(dtype, tmp_path):
    study = study_of(tiny_model().to(dtype), device=None)
    assert study.model.device.type == GPU.type
    rounded, corrected = study.quantize(qw.Recipe(method="rtn")), study.quantize()
    reloaded = study.add(qw.load(corrected.save(tmp_path / "out").path))
    scores = study.perplexity(windows=4)
    assert scores[reloaded.name].kl == pytest.approx(scores[corrected.name].kl, rel=0.02)
    assert scores[corrected.name].kl < scores[rounded.name].kl


@pytest.mark.parametrize(
    ("present", "expected"), [("cuda xpu mps", "cuda"), ("xpu mps", "xpu"), ("mps", "mps"), ("", "cpu")]
)
def test_the_best_device_present_is_chosen(monkeypatch, present, expected):
    for kind in ("cuda", "xpu", "mps"):
        monkeypatch.setattr(getattr(torch, kind), "is_available", lambda kind=kind: kind in present)
    tried = []
    monkeypatch.setattr(torch, "zeros", lambda size, device: tried.append(device) or torch.ones(1))
    pick_device()
    assert tried == [expected]


@pytest.mark.parametrize("device", ["cuda:99", "meta", "gpu"])
def test_an_unusable_device_is_refused(device):
    with pytest.raises(qw.QWorkbenchError, match=f"device '{device}' cannot be used"):
        pick_device(device)


@pytest.mark.parametrize(
    ("device", "capability", "source", "expected"),
    [
        ("cpu", None, torch.bfloat16, torch.float32),
        ("cuda", (9, 0), torch.bfloat16, torch.bfloat16),
        ("cuda", (7, 5), torch.bfloat16, torch.float32),  # a T4: float16 could overflow
        ("cuda", (7, 5), torch.float16, torch.float16),
        ("cuda", (9, 0), torch.float32, torch.float32),
    ],
)
def test_the_dtype_is_fast_and_safe_and_the_stored_one_is_kept(monkeypatch, device, capability, source, expected):
    monkeypatch.setattr(devices, "pick_device", torch.device)
    monkeypatch.setattr(devices, "free_memory", lambda device: 10**9)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    placement = place(source, 10**6, device, None)
    assert (placement.dtype, placement.stored_dtype) == (expected, source)


def test_a_model_too_large_for_float32_stays_in_half_and_says_so(monkeypatch):
    monkeypatch.setattr(devices, "free_memory", lambda device: 3 * 10**6)
    placement = place(torch.bfloat16, 10**6, "cpu", None)
    assert placement.dtype == torch.bfloat16
    assert "runs in bfloat16" in placement.notices[0]


def test_a_containers_limit_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(containers, "CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 400\nfile 500\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert free_memory(torch.device("cpu")) == 600
    (tmp_path / "memory.max").write_text("max\n")
    assert free_memory(torch.device("cpu")) > 10**6


def test_a_limit_that_is_only_announced_counts_too(monkeypatch, tmp_path):
    monkeypatch.setattr(containers, "CGROUP", tmp_path)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=700, shared=200))
    monkeypatch.setenv("MEM_LIMIT", "2000")
    assert free_memory(torch.device("cpu")) == 1500
    monkeypatch.setenv("MEM_LIMIT", "100")
    assert free_memory(torch.device("cpu")) == 0
