"""Real models' shapes on GPUs that are not here. Tensors on the meta device have sizes and no data."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, LlamaConfig

import qworkbench as qw
from benchmarks.gpu import SHAPES
from qworkbench.data.evaluation import Window
from qworkbench.grids import Scheme
from qworkbench.hardware import devices
from qworkbench.kernels.gpu import graphs
from qworkbench.layers.embeddings import HalfHead
from qworkbench.measures.common.predictions import window_sums
from qworkbench.methods import gptq
from qworkbench.methods.common import gradients, group_search
from qworkbench.methods.common.hessian import HessianSum, factor
from qworkbench.methods.corrected import move_weights, solve_rows
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.loading import placement
from qworkbench.models.offload import Offload, apply_offload, set_offload
from qworkbench.models.structure.probe import find_structure
from qworkbench.planning import memory
from tests.support.helpers import assert_same_weights, logits, study_of
from tests.support.tiny import tiny_model, tiny_tokenizer

META = torch.device("meta")
LLAMAS = SHAPES | {"3B": SHAPES["1B"] | {"hidden_size": 3072, "num_attention_heads": 24, "num_hidden_layers": 28}}
# What is free on each once torch has started, and whether it computes in bfloat16.
CARDS = {"T4": (15.6e9, False), "16 GB": (16.4e9, True), "24 GB": (23.4e9, True), "80 GB": (84.4e9, True)}


@pytest.fixture
def card(monkeypatch):
    def use(name, taken=0):
        total, has_bfloat16 = CARDS[name]
        monkeypatch.setattr(devices, "pick_device", lambda wanted=None: META)
        monkeypatch.setattr(devices, "_is_fast", lambda dtype, device: has_bfloat16)
        monkeypatch.setattr(devices, "total_memory", lambda device: int(total))
        monkeypatch.setattr(devices, "free_memory", lambda device: int(total - taken))

    return use


def skeleton(name):
    with META:
        return AutoModelForCausalLM.from_config(LlamaConfig(**LLAMAS[name]), dtype=torch.bfloat16)


def structure_of(model):
    """It is found by running a model, so a tiny one's is given these sizes."""
    small = find_structure(tiny_model(num_hidden_layers=model.config.num_hidden_layers))

    def grown(group):
        shapes = [model.get_submodule(layer.name).weight.shape for layer in group.layers]
        layers = (replace(layer, outputs=o, inputs=i) for layer, (o, i) in zip(group.layers, shapes, strict=True))
        return replace(group, layers=tuple(layers))

    blocks = (replace(block, linear_groups=tuple(map(grown, block.linear_groups))) for block in small.blocks)
    return replace(small, blocks=tuple(blocks), width=model.config.hidden_size)


@pytest.mark.parametrize(
    ("name", "where", "whole", "variant_is_whole"),
    [
        ("8B", "80 GB", True, True),
        ("8B", "24 GB", False, True),
        ("8B", "16 GB", False, True),
        ("8B", "T4", False, False),
        ("3B", "16 GB", True, True),
        ("3B", "T4", True, True),
        ("1B", "T4", True, True),
    ],
)
def test_a_model_is_placed_so_that_the_default_job_has_room(card, name, where, whole, variant_is_whole):
    card(where)
    model = skeleton(name)
    arrangement = placement.arrange(model, torch.bfloat16, placement.LoadOptions(), in_files=True)
    assert arrangement.streamed != whole

    card(where, taken=arrangement.bytes)
    structure, model = structure_of(model), model.to(arrangement.placement.dtype)
    for path, offload in arrangement.offloads.items():
        set_offload(model.get_submodule(path), offload)
    packed = sum(layer.size for layer in structure.layers.values()) * 33 // 64
    loaded = LoadedModel(model, tiny_tokenizer(), name, torch.bfloat16)
    need = memory.find_need(qw.Recipe(), loaded, structure, memory.Amount(32 * 512, 512), packed)
    assert not need.conflicts and (not arrangement.offloads or need.blocks_stay) == variant_is_whole


def test_a_model_that_is_only_to_be_run_needs_no_room_for_a_job(card):
    card("24 GB")
    options = placement.LoadOptions(for_jobs=False)
    assert not placement.arrange(skeleton("8B"), torch.bfloat16, options, in_files=True).offloads


def test_a_model_that_is_on_the_gpu_already_is_left_there(card):
    card("24 GB", taken=16e9)
    assert not placement.arrange(skeleton("8B"), torch.bfloat16, placement.LoadOptions(), in_files=False).offloads


def test_the_plan_counts_a_whole_batch_and_the_scores_of_a_plain_attention(card):
    card("80 GB")
    structure = structure_of(model := skeleton("1B"))
    loaded = LoadedModel(model, tiny_tokenizer(), "1B", torch.bfloat16)
    assert memory._batch_bytes(loaded, structure, memory.Amount(16384, 512)) == 4 * 4 * 8192 * 8192
    model.set_attn_implementation("eager")
    assert memory._batch_bytes(loaded, structure, memory.Amount(16384, 8192)) >= 4 * 32 * 8192**2


def test_blocks_that_wait_in_their_stored_dtype_compute_as_widened_ones():
    wide, narrow = (study_of(tiny_model().bfloat16()) for _ in range(2))
    for block in narrow.model.model.layers:
        set_offload(block, Offload(torch.device("cpu"), torch.float32, torch.bfloat16, streamed=False))
        apply_offload(block)
    assert {p.dtype for p in narrow.model.model.layers.parameters()} == {torch.bfloat16}
    assert torch.equal(logits(narrow.model), logits(wide.model))
    assert_same_weights(narrow.quantize(), wide.quantize())

    events = []  # a backward pass through the whole model would keep every widened block
    narrow.quantize(qw.Recipe(method="guided", max_tokens=256), progress=events.append)
    assert {event.unit for event in events if event.task == gradients.TASK} == {"blocks"}


class Counts(TorchDispatchMode):
    """`launches` are ops that do work, and `syncs` the times that the host waits for a value."""

    def __init__(self):
        super().__init__()
        self.seen, self.paused = Counter(), False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        to_host = op is torch.ops.aten._to_copy.default and (kwargs or {}).get("device") == torch.device("cpu")
        if (
            args
            and getattr(args[0], "is_meta", False)
            and (to_host or op is torch.ops.aten._local_scalar_dense.default)
        ):
            self.seen["syncs"] += 1
            # Checks that all is well pass, and no error is flagged.
            return torch.zeros(args[0].shape) if to_host else args[0].dtype == torch.bool
        self.seen["launches"] += not (self.paused or op.is_view or "empty" in op.name())
        return op(*args, **(kwargs or {}))


@pytest.fixture
def counted(monkeypatch):
    """As on CUDA, a batch of columns is one launch, and so is a graph. Recording one is done once in a job."""
    counts, launch = Counts(), lambda *_: torch.zeros(1, device=META)

    def capture(work, device, pool):
        counts.paused = True
        work()
        counts.paused = False
        return type("Graph", (), {"replay": launch, "pool": lambda self: None})()

    for module in (gptq, group_search):
        monkeypatch.setattr(module, "round_columns", launch)
    monkeypatch.setattr(graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(graphs, "_capture", capture)
    monkeypatch.setattr(graphs, "_kept", {})

    def count(work):
        counts.seen.clear()
        with counts:
            work()
        return Counter(counts.seen)

    return count


def solve_a_block(scheme):
    """The default method's work on an 8B model's four sets of layers, less the forward passes, which all share."""
    for outputs, inputs in ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)):
        W, hessian = torch.empty(outputs, inputs, device=META), HessianSum(inputs, META)
        for _ in range(2):
            hessian.add(torch.empty(8192, inputs, device=META))
        W = move_weights(W, W, factor(H := hessian.total(), 0.4))
        solve_rows(W, H, factor(H, 0.1, dim=scheme.kind.dim, group=scheme.kind.solved_together), scheme, torch.bfloat16)


@pytest.mark.parametrize("where", ["16 GB", "80 GB"])
def test_small_groups_cost_at_most_twice_the_launches(card, counted, where):
    card(where, taken=2e9)
    usual = counted(lambda: solve_a_block(Scheme(4, 128, True)))
    assert 1000 < usual["launches"] < 8000 and usual["syncs"] <= 16
    for scheme in (Scheme(4, 32, True), Scheme(4, 16, True), *map(Scheme.of_grid, ("q4_k", "q6_k"))):
        small = counted(lambda scheme=scheme: solve_a_block(scheme))
        assert small["launches"] <= 2 * usual["launches"] and small["syncs"] <= usual["syncs"], scheme


def test_a_window_is_scored_in_a_few_slices_and_waited_for_once(card, counted):
    card("16 GB", taken=8e9)
    model, slices = skeleton("8B"), []

    def head(stream):
        slices.append(stream.shape[1])
        return model.lm_head(stream)

    catchers = dict.fromkeys("ab", type("Catcher", (), {"model": model, "logits": staticmethod(head)}))
    streams = dict.fromkeys("ab", torch.empty(2048, 4096, device=META, dtype=torch.bfloat16))
    counts = counted(lambda: window_sums(catchers, streams, Window(list(range(2048)), 1)))
    assert counts["syncs"] == 1 and len(slices) <= 2 * 3


def test_a_head_is_widened_in_a_few_parts(counted):
    head = HalfHead(torch.empty(128256, 4096, device=META, dtype=torch.bfloat16), None)
    assert counted(lambda: head(torch.empty(1, 4096, device=META)))["launches"] <= 20
