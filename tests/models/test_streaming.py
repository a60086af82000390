"""Models that do not fit: streamed from their files, with activations elsewhere, and short of memory midway."""

import json
import sys

import psutil
import pytest
import torch

import qworkbench as qw
from qworkbench.formats.common import assembly, shards
from qworkbench.hardware import devices
from qworkbench.hardware import memory_maps as mapped
from qworkbench.hardware.memory_maps import is_mapped, mapped_tensors
from qworkbench.measures.common.measure import MEASURES
from qworkbench.methods.common.problem import LayerSolver
from qworkbench.models.loading import placement
from qworkbench.models.structure.catcher import BlockInputCatcher, Call
from qworkbench.pipeline.hidden_states import HiddenStates
from qworkbench.planning import memory
from tests.support.families import family_model
from tests.support.helpers import assert_same_weights, logits, study_of, use_every_measure
from tests.support.tiny import tiny_tokenizer

OUT_OF_MEMORY = torch.OutOfMemoryError("CUDA out of memory.")


def saved(folder, family="llama", **config):
    family_model(family, **config).bfloat16().save_pretrained(folder / family, max_shard_size="100kB")
    tiny_tokenizer().save_pretrained(folder / family)
    return folder / family


def opened(folder, **options):
    study = qw.Study(folder, **{"device": "cpu"} | options)
    study.calibrate("builtin", samples=8, seq_len=32)
    return study


def in_files(model):
    blocks = BlockInputCatcher(model).blocks
    return all(is_mapped(tensor) for block in blocks for tensor in (*block.parameters(), *block.buffers()))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"head_bits": 8, "skip": "o_proj"}),
        ("llama", {"method": "quarot+awq+gptq", "online_rotations": True, "activations": "int8", "kv_cache": "int8"}),
        ("qwen2", {"method": "omniquant", "steps": 2}),
        ("qwen2", {"method": "smoothquant+float"}),
        ("gpt2", {"method": "rtn"}),
        ("gpt_neox", {}),
        ("mixtral", {}),
        ("qwen3_5_text", {}),
    ],
    ids=str,
)
def test_a_streamed_model_gives_what_a_resident_one_does(family, settings, tmp_path):
    folder = saved(tmp_path, family)
    streamed, resident = opened(folder, stream=True), opened(folder)
    assert streamed.summary.streamed and streamed.summary.bytes < resident.summary.bytes
    one, other = (study.quantize(qw.Recipe(**settings)) for study in (streamed, resident))
    assert_same_weights(one, other)
    torch.testing.assert_close(logits(one.model), logits(other.model))
    found, expected = (study.perplexity(seq_len=32, windows=3)[one.name] for study in (streamed, resident))
    assert (found.kl, found.perplexity) == pytest.approx((expected.kl, expected.perplexity), rel=1e-3, abs=1e-6)
    assert streamed.chat("Hi", max_new_tokens=3)[one.name].token_ids == other.chat("Hi", max_new_tokens=3).token_ids

    path = one.save(tmp_path / "out").path
    torch.testing.assert_close(logits(qw.load(path, device="cpu").model), logits(other.model))
    assert in_files(streamed.model) and in_files(one.model)


@pytest.mark.parametrize("grid", ["int", "q8_0"])
def test_a_checkpoint_that_does_not_fit_is_streamed_too(tmp_path, monkeypatch, grid):
    monkeypatch.setattr(assembly, "SPILLED_AT_ONCE", 50_000)
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    study = opened(saved(tmp_path, num_hidden_layers=8), stream=True)
    variant = study.quantize(qw.Recipe(method="rtn", bits=8, grid=grid))
    path = variant.save(tmp_path / "out").path
    monkeypatch.setattr(devices, "free_memory", lambda device: 400_000)
    with pytest.warns(qw.QWorkbenchWarning, match="streamed"):
        loaded = qw.load(path, device="cpu")
    torch.testing.assert_close(logits(loaded.model), logits(variant.model))
    assert in_files(loaded.model)


def test_streaming_is_chosen_when_the_model_does_not_fit(tmp_path, monkeypatch):
    folder = saved(tmp_path, num_hidden_layers=8)
    assert not qw.Study(folder).summary.streamed
    monkeypatch.setattr(devices, "free_memory", lambda device: 10**6)
    with pytest.warns(qw.QWorkbenchWarning, match="1.4 MB of the 1.0 MB free on cpu, so it is streamed"):
        assert "streamed" in repr(qw.Study(folder, device="cpu").summary)
    with pytest.raises(qw.QWorkbenchError, match="even a block at a time"):
        qw.Study(folder, device="cpu", max_memory="1 MB")


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_a_backward_pass_block_by_block_gives_the_figures_of_the_whole_one(family, tmp_path):
    folder, found = saved(tmp_path, family), []
    for study in (opened(folder, stream=True), opened(folder)):
        best = study.quantize(qw.Recipe.named("best", own_tokens=32))
        traced = study.sensitivity(best, measure="blocks", windows=2, seq_len=32)
        size = study.allocate(qw.Recipe(size=best.bytes, runtime="transformers" if family == "mixtral" else None))
        budget = study.allocate(qw.Recipe(method="rtn", target_bits=4.5, widths=[2, 4, 8]))
        found.append(
            (best, size.grids, budget.widths, [traced.estimate, traced.block_estimate, traced.only, size.harm])
        )
    (best, *choices, figures), (whole, *expected_choices, expected) = found
    assert_same_weights(best, whole)
    assert in_files(best.model) and choices == expected_choices and all(min(each.values()) > 0 for each in expected)
    assert figures == [pytest.approx(each, rel=1e-3) for each in expected]


def test_the_plan_counts_the_backward_pass_which_grows_with_depth_unless_it_is_streamed(tmp_path):
    def needs(blocks, stream):
        study = opened(saved(tmp_path / f"{blocks}{stream}", num_hidden_layers=blocks), stream=stream)
        study.calibrate("builtin", samples=1, seq_len=128)
        return [study.plan(qw.Recipe(method="rtn", **own)).memory for own in ({}, {"target_bits": 4})]

    (plain, whole), shallow, deep = needs(12, False), needs(2, True), needs(12, True)
    assert whole > 3 * plain and shallow == deep and deep[0] < deep[1] < whole / 3


def test_a_streamed_model_is_measured_fitted_to_a_size_and_kept_in_a_study(tmp_path):
    study = opened(saved(tmp_path), stream=True)
    fitted = study.quantize(qw.Recipe(size="120kB"))
    assert 0.97 * 120_000 < fitted.save(tmp_path / "out").weight_bytes <= 120_000
    study.remove(fitted)
    variant = study.quantize()
    assert study.layer_errors()[variant.name].stream and study.microscope(methods=["rtn"]) and study.activations(1)
    again = qw.Study.open(study.save(tmp_path / "study"), stream=True)
    torch.testing.assert_close(logits(again.variants[variant.name].model), logits(variant.model))
    assert in_files(again.variants[variant.name].model)


def test_every_measure_works_on_a_mixture_of_experts():
    study = study_of(family_model("mixtral"))
    use_every_measure(study, study.quantize(), part="0.self_attn")
    assert set(study.results.overview()) == set(MEASURES) - {"tasks"}


def test_activations_go_to_disk_when_they_do_not_fit_and_nothing_changes(study, monkeypatch):
    study.calibrate("builtin", samples=64, seq_len=64)
    roomy, expected = study.plan(), study.quantize()
    monkeypatch.setattr(memory, "room", lambda *args: roomy.memory - 1)
    tight = study.plan()
    assert (roomy.activations, tight.activations) == ("device", "disk") and tight.memory < roomy.memory
    assert not tight.conflicts and "disk" in repr(tight)
    assert_same_weights(study.quantize(), expected)


def test_a_scratch_folder_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    study = opened(saved(tmp_path), stream=True)
    (tmp_path / "file").touch()
    monkeypatch.setenv("QWORKBENCH_SCRATCH", str(tmp_path / "file" / "scratch"))
    with pytest.raises(qw.QWorkbenchError, match=r"file.scratch.*QWORKBENCH_SCRATCH"):
        study.quantize(work_dir=tmp_path / "work")


@pytest.mark.parametrize("method", ["corrected", "guided", "quarot+awq+gptq"])
def test_running_out_of_memory_halves_the_batch_and_goes_on(study, monkeypatch, method):
    recipe, call, calls = qw.Recipe(method=method, bits=8), Call.__call__, []
    expected = study.quantize(recipe)
    job = study.start(recipe)
    job.step()

    def short_of_memory(self, block, stream):
        calls.append(len(stream))
        if len(stream) > 4 and sum(size > 4 for size in calls) > 3:  # once some layers of the block are rounded
            raise OUT_OF_MEMORY
        return call(self, block, stream)

    monkeypatch.setattr(Call, "__call__", short_of_memory)
    with pytest.warns(qw.QWorkbenchWarning, match="ran out of memory.*halved, to 256 tokens"):
        variant = job.run()
    scores = study.perplexity(windows=4)
    assert scores[variant.name].kl == pytest.approx(scores[expected.name].kl, rel=0.2)
    errors = study.layer_errors()
    assert errors[variant.name].local == pytest.approx(errors[expected.name].local, rel=0.2)


def test_when_no_batch_is_small_enough_the_error_says_what_to_change_and_the_study_is_whole(study, monkeypatch):
    before, first = logits(study.model), study.quantize()

    def fail(*args):
        raise OUT_OF_MEMORY

    with monkeypatch.context() as patch, pytest.raises(qw.QWorkbenchError, match=r"ran out of memory.*shorter samples"):
        patch.setattr(LayerSolver, "solve", fail)
        study.quantize()
    assert [*study.variants] == [first.name] and torch.equal(logits(study.model), before)
    assert_same_weights(study.quantize(), first)


def test_perplexity_halves_its_batch_too(study, monkeypatch):
    expected, final_stream = study.perplexity(windows=8)["original"].perplexity, BlockInputCatcher.final_stream
    study.forget(*study.results), study.cache.clear()

    def short_of_memory(self, ids):
        if len(ids) > 2:
            raise OUT_OF_MEMORY
        return final_stream(self, ids)

    monkeypatch.setattr(BlockInputCatcher, "final_stream", short_of_memory)
    with pytest.warns(qw.QWorkbenchWarning, match="batch_size became 2"):
        assert study.perplexity(windows=8, batch_size=8)["original"].perplexity == pytest.approx(expected)


def test_an_automatic_device_map_fills_each_device_in_turn_and_streams_the_rest(monkeypatch):
    model, gpus = family_model("llama", num_hidden_layers=8), [torch.device("cuda", index) for index in range(2)]
    monkeypatch.setattr(devices, "all_devices", lambda: gpus)
    monkeypatch.setattr(devices, "free_memory", lambda device: 600_000 if device.index else 1_500_000)
    for module in (devices, placement):
        monkeypatch.setattr(module, "pick_device", torch.device)
    offloads = placement.arrange(model, torch.float32, placement.LoadOptions(device_map="auto"), in_files=True).offloads
    places = [offload and ("streamed" if offload.streamed else offload.device.index) for offload in offloads.values()]
    assert places == [1, 1, 1, "streamed", "streamed", "streamed"]  # two blocks stay beside the ends


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": "balance"}, "Give 'auto'"),
        ({"device_map": {"model.layer": "cpu"}}, "Did you mean 'model.layers'"),
        ({"device_map": {"model.layers.0": "cpu"}}, "no device for model.embed_tokens, model.layers.1"),
        ({"device_map": {"": "cpu", "model.layers.0.mlp": "disk"}}, "splits a block"),
        ({"device_map": "auto", "device": "cpu"}, "Leave out device"),
        ({"max_memory": "lots"}, "as in '8GB'"),
        ({"stream": "yes"}, "True or False"),
    ],
)
def test_a_wish_that_makes_no_sense_is_explained(tiny_folder, options, message):
    with pytest.raises(qw.QWorkbenchError, match=message):
        qw.Study(tiny_folder, **options)


def test_an_edit_to_a_loaded_variant_lasts(study, tmp_path):
    path = study.quantize(qw.Recipe(method="rtn")).save(tmp_path / "out").path
    gain = qw.load(path, device="cpu").model.model.norm.weight
    doubled = gain.data.mul_(2).clone()
    qw.load(path, device="cpu")
    assert torch.equal(gain, doubled)


def test_a_narrower_dtype_means_the_same_whether_streamed_or_not(tiny_folder, tmp_path):
    resident = qw.Study(tiny_folder, dtype="bfloat16")
    streamed = qw.Study.open(resident.save(tmp_path / "study"), stream=True)
    assert torch.equal(logits(streamed.model), logits(resident.model)) and in_files(streamed.model)


def test_masks_are_held_once_however_many_batches_there_are():
    streams = HiddenStates([[*range(2, 66)]] * 64, torch.device("cpu"), torch.float32, "device")
    streams.enter(family_model("gemma2"), None)
    masks = [call.kwargs["attention_mask"] for call in streams.calls(0)]
    assert len(masks) == 4 and masks[0] is not None and all(mask is masks[0] for mask in masks)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs sparse files")
def test_one_file_may_be_larger_than_all_memory(tmp_path):
    count = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    header = json.dumps({"w": {"dtype": "U8", "shape": [count], "data_offsets": [0, count]}}).encode()
    with (tmp_path / "w.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + count)
    tensor = mapped_tensors(tmp_path / "w.safetensors")["w"]
    (tmp_path / "w.safetensors").unlink()
    assert tensor.shape == (count,) and tensor[-1] == 0


@pytest.mark.parametrize("at_once", [7, 100])
def test_a_view_of_a_file_is_copied_whole_and_any_other_tensor_is_kept(at_once, monkeypatch):
    monkeypatch.setattr(mapped, "READ_AT_ONCE", at_once)
    tensor = torch.arange(60.0).view(5, 12)
    (view,) = mapped.spilled([tensor])
    for given, expected in ((view, tensor), (view.T, tensor.T)):
        copy = mapped.in_memory(given)
        assert torch.equal(copy, expected) and not is_mapped(copy)
    assert mapped.in_memory(tensor) is tensor
