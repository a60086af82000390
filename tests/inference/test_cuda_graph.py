"""The graph decoder. Without a GPU, a traced recording stands in for the graph."""

import math
import warnings

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import qworkbench as qw
from qworkbench.inference import cuda_graph
from qworkbench.inference.batch import greedy_batch
from qworkbench.inference.cuda_graph import GraphDecoder
from qworkbench.inference.decoder_choice import choose_decoder
from qworkbench.inference.generation import Sampling
from qworkbench.inference.logits_processors import LogitsProcessors
from qworkbench.inference.request import Request, draw
from tests.inference.models import MODELS, interleaved_logits, model_of
from tests.support.helpers import decoded_logits, logits, random_ids, study_of
from tests.support.tiny import tiny_model

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
DENSE = [name for name in MODELS if "moe" not in name and name != "mixtral"]


@pytest.fixture
def captures(monkeypatch):
    """As a CUDA graph does, each keeps the ops and the tensors of one run, and cannot look at a value."""
    made = []

    def recorded(work, device):
        work()
        made.append(make_fx(lambda: work())())
        return made[-1]

    monkeypatch.setattr(cuda_graph, "captured", recorded)
    return made


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(cuda_graph, "captured", lambda work, device: work)


@pytest.mark.parametrize("name", ["llama", "gemma2, eager", "gemma3", "phi3", "smollm3", "granite", "gpt2"])
def test_a_step_is_recorded_once_for_each_size_of_batch(name, captures):
    model, ids = model_of(name), random_ids(3, 80)
    expected = logits(model, ids)
    assert GraphDecoder.obstacle(model) is None
    for (row, position), found in interleaved_logits(GraphDecoder(model), ids).items():
        torch.testing.assert_close(found, expected[row, position], rtol=0, atol=2e-4)
    assert len(captures) == 4  # 2 rows; then in the cache of 4 rows, 4, 2 and 1


def test_a_capture_that_fails_leaves_the_same_step_without_a_graph(monkeypatch):
    def failing(work, device):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(cuda_graph, "captured", failing)
    model, ids = tiny_model(), random_ids(1, 8)
    with pytest.warns(qw.QWorkbenchWarning, match="Recording a CUDA graph failed"):
        found = decoded_logits(decoder := GraphDecoder(model), ids, 2)
    torch.testing.assert_close(found, logits(model, ids)[0, 1:], rtol=0, atol=1e-4)
    assert decoder.path == "batched" and "could not be recorded" in decoder.note


def test_experts_are_not_recorded():
    assert all("experts" in GraphDecoder.obstacle(model_of(name)) for name in {*MODELS} - {*DENSE})


def test_the_cache_follows_the_rows_and_tokens_in_use(captures):
    model, ids = tiny_model(max_position_embeddings=512), random_ids(1, 262)
    decoder = GraphDecoder(model)
    torch.testing.assert_close(decoded_logits(decoder, ids, 250), logits(model, ids)[0, 249:], rtol=0, atol=1e-4)
    assert len(captures) == 2 and decoder.cache.shape == (2, 2, 1, 2, 512, 16)
    slots = [decoder.open() for _ in range(7)]
    decoder.forward([(slot, [5, 6]) for slot in slots])
    assert decoder.cache.shape == (2, 2, 8, 2, 256, 16) and decoder.cache.nbytes == decoder.cache_bytes([2] * 7)
    for slot in slots:
        decoder.close(slot)
    decoder.trim()
    assert decoder.cache.shape == (2, 2, 1, 2, 256, 16)


def test_a_step_copies_no_cache_and_drawing_its_tokens_reads_one_tensor(eager, monkeypatch):
    decoder, made, read, tolist = GraphDecoder(tiny_model()), [], [], torch.Tensor.tolist

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if any(word in str(op) for word in ("_local_scalar_dense", "nonzero", "unique")):
                read.append(op)
            if isinstance(result, torch.Tensor) and not op.is_view and not op._schema.is_mutable:
                made.append(result.numel())
            return result

    slots = [decoder.open() for _ in range(4)]
    decoder.forward([(slot, [5, 6]) for slot in slots])
    processors = LogitsProcessors(1.2, 1, 1, True, stop_after=4, bias={3: 1.0}, allowed=(3, 4, 5))
    samplings = [Sampling(), Sampling(temperature=1, top_k=9, top_p=0.9), Sampling(processors=processors), Sampling()]
    requests = [Request([5, 6, 7], sampling, [1], rivals=n or None) for n, sampling in enumerate(samplings)]
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: read.append("tolist") or tolist(tensor))
    with Watching():
        drawn = draw(requests, decoder.forward([(slot, [7]) for slot in slots]))
    assert read == ["tolist"] and [len(each.rivals) for each in drawn] == [0, 1, 2, 3]
    assert max(made) < decoder.cache[0, 0].numel()


def test_an_overflow_spoils_neither_its_neighbour_nor_the_next_in_its_row(eager):
    model = tiny_model()
    model.get_input_embeddings().weight.data[10] = math.inf
    decoder = GraphDecoder(model)
    bad, good = decoder.open(), decoder.open()
    decoder.forward([(bad, [5, 6, 7]), (good, [5])])
    decoder.forward([(bad, [10])])
    assert [bool(each.isfinite().all()) for each in decoder.forward([(bad, [8]), (good, [8])])] == [False, True]
    decoder.rewind(bad, 1)
    assert decoder.forward([(bad, [8])])[0].isfinite().all() and not decoder.forward([(bad, [10])])[0].isfinite().all()
    for slot in (good, bad):
        decoder.close(slot)
    assert decoded_logits(decoder, torch.tensor([[5, 6]]), 1).isfinite().all()


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("name", MODELS)
def test_cuda_decodes_each_family_in_a_batch(name):
    model, ids = model_of(name), random_ids(3, 80)
    expected, decoder = logits(model, ids), choose_decoder(model.cuda())
    assert decoder.path == ("graph" if name in DENSE else "batched")
    for (row, position), found in interleaved_logits(decoder, ids).items():
        torch.testing.assert_close(found, expected[row, position], rtol=0, atol=2e-3)


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_cuda_quantizes_and_decodes_with_no_fallback(dtype):
    study, ids = study_of(tiny_model(hidden_size=128).to(dtype), device="cuda"), random_ids(1, 20)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(slower way|Triton is not)")
        variant = study.quantize(qw.Recipe(method="gptq+descent", head_bits=8))
        assert {reply.path for reply in study.chat("Hello", max_new_tokens=8, temperature=1).values()} == {"graph"}
        assert len(greedy_batch(variant.loaded, [[5] * n for n in range(1, 20)], 8, lambda: None)) == 19
        found, expected = decoded_logits(variant.loaded.kept[0].decoder, ids, 5), logits(variant.model, ids)[0, 4:]
    assert (found - expected.float().cpu()).norm() < 0.05 * expected.norm()
