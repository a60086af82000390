"""Small containers, and hosts that show no updates from a thread."""

import sys
import threading
import warnings

import pytest
import torch

import qworkbench as qw
from qworkbench.hardware import containers as limits
from qworkbench.hardware.containers import Limits, container_limits
from qworkbench.hardware.memory_maps import is_mapped
from qworkbench.pipeline.sequential import SequentialPipeline
from qworkbench.widgets import small_machines
from qworkbench.widgets.diagnose import VIEWS
from qworkbench.widgets.workbench import STEPS
from qworkbench.widgets.worker import BLOCKING, is_blocking
from tests.support.helpers import logits
from tests.support.tiny import tiny_model, tiny_tokenizer
from tests.widgets.driving import click, control, figures, fill, python, settle, words


@pytest.fixture
def container(tmp_path, monkeypatch):
    def limit(files, **variables):
        monkeypatch.setattr(limits, "CGROUP", tmp_path)
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return limit


V1 = ("memory/memory.limit_in_bytes", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")


@pytest.mark.parametrize(
    ("files", "variables", "expected"),
    [
        ({}, {}, (None, None)),
        ({"memory.max": "max", "cpu.max": "max 100000"}, {}, (None, None)),
        ({"memory.max": 2**31, "cpu.max": "150000 100000"}, {}, (2**31, 1.5)),
        (dict(zip(V1, (2**63 - 4096, -1, 100000), strict=True)), {}, (None, None)),
        (dict(zip(V1, (2**30, 50000, 100000), strict=True)), {}, (2**30, 0.5)),
        ({"memory.max": 2**31, "cpu.max": "4 1"}, {"MEM_LIMIT": str(2**30), "CPU_LIMIT": "1.0"}, (2**30, 1)),
        ({"cpu.max": "1 0"}, {"MEM_LIMIT": "nan", "CPU_LIMIT": "lots"}, (None, None)),
    ],
)
def test_limits_are_read(container, files, variables, expected):
    container(files, **variables)
    assert container_limits() == Limits(*expected)


@pytest.mark.parametrize(("quota", "asked", "expected"), [(1.5, None, [2]), (16, None, []), (1.5, "8", [])])
def test_threads_fit_the_quota_unless_the_user_chose(container, opened, monkeypatch, quota, asked, expected):
    container({"cpu.max": f"{quota} 1"})
    monkeypatch.setenv("OMP_NUM_THREADS", asked or "")
    if not asked:
        monkeypatch.delenv("OMP_NUM_THREADS")
    calls = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: calls[-1] if calls else 8)
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    opened(qw.Workbench)
    assert calls == expected


def test_a_small_container_gets_small_defaults_and_says_so(container, opened):
    study = qw.Study(tiny_model(max_position_embeddings=1024), tokenizer=tiny_tokenizer())
    panels = {kind._step: kind for kind in (*STEPS, *VIEWS)}
    usual = {step: opened(panels[step], study) for step in small_machines.SMALL_DEFAULTS}
    assert "small defaults" not in words(opened(qw.Workbench))

    container({"memory.max": 2**31, "cpu.max": "1 1"})
    assert "small defaults, for 1 core and 2.1 GB" in words(opened(qw.Workbench))
    for step, defaults in small_machines.SMALL_DEFAULTS.items():
        panel = opened(panels[step], study)
        assert {label: control(panel, label).value for label in defaults} == defaults
        assert any(control(usual[step], label).value != value for label, value in defaults.items())
    assert "seq_len=64" in python(opened(panels["Calibrate"], study))


def test_a_small_container_traces_short_windows_and_measures_on_the_same(container, opened, study):
    container({"memory.max": 2**31})
    study.quantize(qw.Recipe(method="rtn"))
    panel = opened(qw.widgets.SensitivityPanel, study)
    settle()
    click(panel, "Measure this layer")
    result = study.results.latest("sensitivity")
    assert (result.protocol.seq_len, len(result.only)) == (48, 1)


@pytest.mark.parametrize("small", [False, True])
def test_a_small_container_keeps_a_chats_caches_only_until_other_work_starts(container, opened, study, small):
    container({"memory.max": 2**31 if small else "max"})
    models = study.original, study.quantize(qw.Recipe(method="rtn")).loaded
    chat, decoders = opened(qw.widgets.ChatPanel, study), []
    for message in ("Hello", "And then?"):
        fill(chat, {"Message": message, "Longest reply": 3})
        click(chat, "Send")
        decoders.append([loaded.kept[0].decoder for loaded in models])
    assert decoders[0] == decoders[1]
    click(opened(qw.widgets.PerplexityPanel, study), "Quick run")
    assert [len(loaded.kept) for loaded in models] == [0 if small else 1] * 2


def test_a_small_container_saves_with_the_original_on_disk_and_gets_it_back(container, tiny_folder, tmp_path):
    container({"memory.max": 2**31})
    study = qw.Study(tiny_folder)
    variant, before = study.quantize(qw.Recipe(method="rtn")), logits(study.model)
    said, weight = study.chat("Hello", max_new_tokens=4), study.model.model.layers[0].mlp.up_proj.weight
    other = study.model.model.layers[1].mlp.up_proj.weight
    alias = other.detach()
    with pytest.raises(qw.Cancelled), study.original_on_disk():
        assert is_mapped(weight) and not is_mapped(study.model.lm_head.weight)  # the variant has that too
        variant.save(tmp_path / "out")
        raise qw.Cancelled("Stopped.")
    assert other.data_ptr() == alias.data_ptr()
    assert not is_mapped(weight) and torch.equal(logits(study.model), before)
    assert study.chat("Hello", max_new_tokens=4)["original"].token_ids == said["original"].token_ids


def test_a_panel_shows_a_measures_notices_and_raises_no_warning(study, opened):
    panel = opened(qw.widgets.PerplexityPanel, study)
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        click(panel, "Quick run")
    ours = [each.filename for each in raised if each.category is qw.QWorkbenchWarning]
    assert "built-in text" in words(panel) and ours and all("widgets" in name for name in ours)  # which are silenced


def test_in_the_blocking_mode_a_click_does_its_own_work(study, opened, monkeypatch):
    monkeypatch.setenv(BLOCKING, "1")
    threads = set()
    study.subscribe(lambda _: threads.add(threading.current_thread()))
    workbench = opened(qw.Workbench, study)
    click(workbench, "Step one block", wait=False)
    assert "Paused after 1 of 2 blocks" in words(workbench)
    click(workbench, "Resume", wait=False)
    click(workbench, "Errors", wait=False)  # turning to it starts work too
    assert figures(workbench) and threads == {threading.current_thread()}


def test_in_the_blocking_mode_an_interrupt_stands_in_for_stop(study, opened, monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setenv(BLOCKING, "1")
    panel = opened(qw.widgets.QuantizePanel, study)
    with monkeypatch.context() as patch:
        patch.setattr(SequentialPipeline, "quantize_block", interrupted)
        click(panel, "Run", wait=False)
    assert "The run was cancelled" in words(panel)
    click(panel, "Run", wait=False)
    assert len(study.variants) == 1


def test_colab_blocks_unless_told_not_to(monkeypatch):
    assert not is_blocking()
    monkeypatch.setitem(sys.modules, "google.colab", sys)
    assert is_blocking()
    monkeypatch.setenv(BLOCKING, "0")
    assert not is_blocking()
    monkeypatch.setenv(BLOCKING, "maybe")
    with pytest.raises(qw.QWorkbenchError, match="Set it to 1 or 0"):
        qw.Workbench()
