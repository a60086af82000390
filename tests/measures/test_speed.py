"""What is measured and reported. No test here depends on how long anything takes."""

import csv
import gc
import json
import weakref
from itertools import count
from pathlib import Path

import pytest
import torch
import yaml

import qworkbench as qw
from qworkbench.compat.all_in_one import COLUMNS
from qworkbench.compat.low_bit import FLOATS, GRIDS
from qworkbench.core.errors import CheckpointError
from qworkbench.formats.common import load
from qworkbench.measures import speed
from qworkbench.measures.common.memory import most_added_by, tensor_bytes
from tests.support.helpers import study_of

QUICK = {"warm_up": 0, "trials": 1}


@pytest.mark.parametrize(
    ("family", "batch", "beams", "path"),
    [("llama", 1, 1, "fused"), ("gpt2", 2, 1, "batched"), ("llama", 3, 1, "fused"), ("qwen2", 2, 2, "stock")],
)
def test_the_figures_follow_from_the_clock_and_the_length_is_forced(family, batch, beams, path, monkeypatch):
    study, clocks, seconds = study_of(family), [], count()
    study.model.generation_config.eos_token_id = list(range(512))  # any token would end a reply

    def note(clock):  # the prompt takes 3 s, and each later token 0.5 s
        clocks.append(clock)
        clock.times.append(
            next(seconds) if not clock.times else clock.times[-1] + (3 if len(clock.times) == 1 else 0.5)
        )

    monkeypatch.setattr(speed._Clock, "note", note)
    (timing,) = study.speed(pairs="9-6", batch_sizes=batch, beams=beams, warm_up=2, trials=3)["original"]
    assert (timing.first_token_ms, timing.decode_tokens_per_s, timing.path) == (3000, 2 * batch, path)
    assert [len(clock.times) - 1 for clock in dict.fromkeys(clocks)] == [2, 6, 6, 6, 6, 6]
    assert len(timing.first_seconds) == 3


def test_every_variant_gets_every_workload_a_load_time_and_its_own_memory(tiny_folder):
    study, events = qw.Study(tiny_folder), []
    packed = study.quantize(qw.Recipe(method="rtn", head_bits=8))
    nf4 = study.quantize(qw.Recipe(method="rtn", grid="nf4"))
    speeds = study.speed(pairs=["4-2", "8-3"], batch_sizes=[1, 2], progress=events.append, **QUICK)
    assert list(speeds) == ["original", packed.name, nf4.name]
    assert [str(t.workload) for t in speeds[packed.name]][1:3] == ["4 in, 2 out, batch of 2", "8 in, 3 out"]
    assert all(timings[0].load_seconds > 0 for timings in speeds.values()) and len(speeds.table().rows) == 12
    assert speeds[packed.name][0].peak_bytes >= tensor_bytes(packed.model)
    timed = [event.done for event in events if event.task == "Timing"]
    assert timed == sorted(timed) and timed[-1] == events[-1].total == 24


def test_timing_loads_holds_one_copy_at_a_time(study, monkeypatch):
    copies, alive, read = [], [], load.read_packed

    def watched(*arguments):
        alive.append(sum(copy() is not None for copy in copies))
        loaded = read(*arguments)
        vars(loaded.model)["cycle"] = loaded.model  # as a model with held ends has, so only the collector frees it
        copies.append(weakref.ref(loaded.model))
        return loaded

    for bits in (3, 4):
        study.quantize(qw.Recipe(method="rtn", bits=bits))
    monkeypatch.setattr(load, "read_packed", watched)
    gc.disable()
    try:
        study.speed(pairs="4-2", **QUICK)
    finally:
        gc.enable()
    assert alive == [0, 0, 0, 0]


def test_a_variant_that_cannot_be_saved_is_timed_without_its_load(study, monkeypatch):
    def refuse(*args):
        raise CheckpointError("The disk is full.")

    monkeypatch.setattr("qworkbench.study.variant.write_checkpoint", refuse)
    name = study.quantize(qw.Recipe(method="rtn")).name
    speeds = study.speed(pairs="4-2", **QUICK)
    assert speeds[name][0].load_seconds is None and f"{name} has no load time. The disk is full." in speeds.notices


def test_memory_that_a_run_takes_is_seen():
    held = []
    assert 9e7 < most_added_by(lambda: held.append(torch.ones(25_000_000)), torch.device("cpu")) < 1.3e8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pairs": "32x128"}, "not a pair"),
        ({"pairs": [(32, 8)]}, "not a pair"),
        ({"pairs": []}, "empty"),
        ({"pairs": "8-1"}, "the output cannot be 1"),
        ({"pairs": "100-100"}, "longer than the 128 tokens"),
        ({"batch_sizes": [1, 0]}, "batch size cannot be 0"),
        ({"batch_sizes": "9" * 20}, "batch size cannot be 99"),
        ({"beams": 1.5}, "beams"),
        ({"trials": 0}, "trials"),
    ],
)
def test_bad_settings_are_explained(study, settings, message):
    with pytest.raises(qw.QWorkbenchError, match=message):
        study.speed(**{"pairs": "4-4"} | settings)


def test_bench_times_checkpoints(run, tiny_folder):
    qw.Study(tiny_folder).quantize(qw.Recipe(method="rtn")).save("w4")
    rows = json.loads(run("bench", tiny_folder, "w4", "--pairs", "4-3,5-2", "--trials", 1, "--json").out)["rows"]
    assert [(row["model"], row["new_tokens"]) for row in rows] == [
        (m, n) for m in (str(tiny_folder), "w4") for n in (3, 2)
    ]
    assert all(row[key] > 0 for row in rows for key in ("first_token_ms", "decode_tokens_per_s", "peak_memory_gb"))
    assert "4 in, 3 out, batch of 2" in run("bench", "w4", "--pairs", "4-3", "--batch-size", 2).out
    Path("config.yaml").write_text("low_bit: bf16")
    assert "quantized already" in run("bench", "config.yaml", tiny_folder, "w4", "--pairs", "4-3", status=2).err
    run("bench", "config.yaml", tiny_folder, "--pairs", "4-3", "--dtype", "float32", "--csv", "out.csv")
    assert ",float32," in Path("out.csv").read_text()
    assert "no folder ./typo" in run("bench", "w4", "./typo", "--pairs", "4-3", status=2).err


@pytest.fixture
def config(tiny_folder, tmp_path):
    def write(encoding="utf-8", **changes):
        settings = {"repo_id": ["someone/tiny"], "local_model_hub": str(tiny_folder.parent), "warm_up": 0}
        settings |= {"num_trials": 1, "in_out_pairs": ["4-3"], "test_api": ["transformer_int4"]} | changes
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings), encoding=encoding, newline="\r\n")
        return "config.yaml"

    return write


def test_an_all_in_one_config_gives_its_csv_and_a_second_run_adds_to_it(run, config, tmp_path):
    settings = {"in_out_pairs": ["4-3", "6-2"], "batch_size": [1, 2], "exclude": ["someone/tiny:6:2"], "task": "QA"}
    output = run("bench", config("utf-16", low_bit="asym_int4", **settings), "--json")
    assert "change nothing here: task" in output.err
    run("bench", config(), "--pairs", "5-5")
    (file,) = tmp_path.glob("transformer_int4-results-20??-??-??.csv")
    rows = list(csv.DictReader(file.read_text().splitlines()))
    assert tuple(rows[0]) == COLUMNS and {row["model"] for row in rows} == {"someone/tiny"}
    assert [(row[""], row["input/output tokens"], row["batch_size"], row["low_bit"]) for row in rows] == [
        ("0", "4-3", "1", "asym_int4"),
        ("1", "4-3", "2", "asym_int4"),
        ("2", "6-2", "1", "asym_int4"),
        ("3", "5-5", "1", "sym_int4"),
    ]
    batched = json.loads(output.out)["rows"][1]
    assert float(rows[1]["2+ avg latency (ms/token)"]) == pytest.approx(2000 / batched["decode_tokens_per_s"], abs=0.01)


@pytest.mark.parametrize("low_bit", [*GRIDS, *FLOATS])
def test_each_low_bit_name_runs(run, config, low_bit):
    assert json.loads(run("bench", config(low_bit=low_bit), "--json").out)["rows"][0]["load_seconds"] > 0


def test_an_api_that_names_its_width_is_timed_at_that(run, config, tmp_path):
    run("bench", config(test_api=["bigdl_ipex_int8"], low_bit="nf4"))
    (file,) = tmp_path.glob("bigdl_ipex_int8-results-*.csv")
    assert [row["low_bit"] for row in csv.DictReader(file.read_text().splitlines())] == ["sym_int8"]


def test_a_named_model_and_a_device_stand_in_for_a_configs_placeholders(run, config, tiny_folder):
    name = config(local_model_hub="path to your local model hub", test_api=["transformer_int4_fp16_gpu"])
    assert "name a model after the config" in run("bench", name, status=2).err
    if not torch.accelerator.is_available():
        assert "Add --device cpu" in run("bench", name, tiny_folder, status=2).err
    assert "added to mine.csv" in run("bench", name, tiny_folder, "--device", "cpu", "--csv", "mine.csv").out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("num_trial: 3", "Did you mean 'num_trials'"),
        ("low_bit: nf3", "low_bit cannot be 'nf3'"),
        ("test_api: [speculative_cpu]", "no counterpart"),
        ("repo_id: [1]", "list of names"),
        ("exclude: [tiny]", "model:input"),
        ("warm_up: 1\nwarm_up: 2", "'warm_up' twice"),
        ("repo_id: &a [*a]", "alias inside its own anchor"),
        ("repo_id:\n\t- x", "not valid YAML"),
        ("repo_id: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("", "does not hold settings"),
    ],
)
def test_a_bad_config_is_explained(run, tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    assert message in run("bench", "config.yaml", status=2).err


def test_another_file_is_never_added_to(run, config, tmp_path):
    (tmp_path / "mine.csv").write_text("a,b\n1,2\n")
    assert "holds something other" in run("bench", config(), "--csv", "mine.csv", status=2).err
    assert (tmp_path / "mine.csv").read_text() == "a,b\n1,2\n"
