from types import SimpleNamespace

import psutil
import pytest
import torch

import qworkbench as qw
from qworkbench.hardware import containers, devices
from qworkbench.hardware.attention import fused_attention
from qworkbench.hardware.devices import free_memory, pick_device, place
from qworkbench.models import images
from tests.support.device_checks import beyond_one_device, short_of_room, whole_pipeline
from tests.support.helpers import assert_same_weights, logits, python, random_ids, study_of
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
    short_of_room(str(GPU), tmp_path)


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


@pytest.mark.parametrize("words", ["CUDA error: CUBLAS_STATUS_ALLOC_FAILED", "CUSOLVER_STATUS_ALLOC_FAILED"])
def test_a_librarys_failure_to_allocate_is_a_lack_of_memory(words):
    assert devices.is_out_of_memory(RuntimeError(words))
    assert not devices.is_out_of_memory(RuntimeError(words.replace("ALLOC", "EXECUTION")))


@pytest.mark.parametrize("device", ["cpu", pytest.param(GPU, marks=[pytest.mark.gpu, needs_gpu])])
def test_a_job_keeps_its_precision_whatever_the_user_has_set(device):
    study, seen = study_of(device=device), set()
    expected = study.quantize()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(torch.device(device).type, torch.bfloat16):
            found = study.quantize(progress=lambda _: seen.add(torch.backends.cuda.matmul.allow_tf32))
        assert seen == {False, True} and torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_same_weights(found, expected)


@pytest.mark.parametrize(
    ("capability", "dtype", "repeats"),
    [((7, 5), torch.float16, True), ((9, 0), torch.float32, True), ((8, 0), torch.bfloat16, False)],
)
def test_keys_are_repeated_where_no_fused_attention_would_take_them(monkeypatch, capability, dtype, repeats):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(images, "fused_attention", lambda *_: fused_attention(torch.device("cuda"), dtype))
    model = tiny_model()
    with torch.no_grad(), torch.profiler.profile(record_shapes=True) as profile:
        found = images.run_model(model, random_ids()).logits
    heads = {each.input_shapes[1][1] for each in profile.events() if each.name == "aten::scaled_dot_product_attention"}
    assert heads == {4 if repeats else 2}
    torch.testing.assert_close(found, logits(model))


@pytest.mark.gpu
@pytest.mark.skipif(GPU.type != "cuda", reason="there is no CUDA device")
def test_float32_attention_holds_no_scores_and_a_removed_variant_gives_its_memory_back():
    study = study_of(device=GPU, max_position_embeddings=8192, hidden_size=1024, intermediate_size=4096)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        images.run_model(study.model, random_ids(1, 8192))
    assert torch.cuda.max_memory_allocated() - before < 4 * 4 * 8192**2

    name = study.quantize(qw.Recipe(method="rtn", bits=8)).name
    held = torch.cuda.memory_reserved()
    study.remove(name)
    assert torch.cuda.memory_reserved() < held - 2 * 3 * 1024 * 4096
