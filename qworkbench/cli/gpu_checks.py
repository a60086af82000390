"""`qworkbench doctor --gpu`: do on a device what a job and a chat do, and compare each part with the CPU."""

import copy
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from tempfile import TemporaryDirectory

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from qworkbench.core.errors import first_line
from qworkbench.core.progress import silent
from qworkbench.grids import Scheme
from qworkbench.hardware.devices import dtype_name, place
from qworkbench.hardware.precision import full_float32
from qworkbench.hardware.trust import FALLBACK
from qworkbench.kernels.dispatch import BACKENDS, TOLERANCE
from qworkbench.kernels.gpu.graphs import can_capture, captured
from qworkbench.kernels.tiles import Tiles
from qworkbench.methods.common.hessian import factor
from qworkbench.methods.corrected import solve_rows
from qworkbench.study import Study
from qworkbench.study.variant import load

# Between them, they take every branch of the kernels.
INTEGERS = (Scheme(4, 128, True), Scheme(2, 32, True), Scheme(3, 64, False), Scheme(8, None, True))
GRIDS = ("nvfp4", "q4_k", "q6_k", "q2_k", "iq4_xs", "iq3_xxs")
SOLVED = ("nvfp4", "q4_k", "iq3_xxs")
OUTPUTS, INPUTS = 80, 512
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Outcome:
    """`difference` is from the CPU's result, as a share of it. It is None if the check did not get so far."""

    name: str
    difference: float | None
    limit: float
    seconds: float
    problem: str | None

    @property
    def passed(self) -> bool:
        return self.problem is None


def check_device(device: torch.device) -> Iterator[Outcome]:
    """A check that fails does not stop the others."""
    dtype = place(torch.bfloat16, 0, device, None).dtype
    dtype = torch.float16 if dtype == torch.float32 else dtype
    for scheme in (*INTEGERS, *map(Scheme.of_grid, GRIDS)):
        yield _run(f"products, {_label(scheme)}", TOLERANCE, partial(_products, scheme, device, dtype))
    yield _run("products, in float32", 1e-4, partial(_products, INTEGERS[0], device, torch.float32))
    for scheme in (INTEGERS[0], *map(Scheme.of_grid, SOLVED)):
        yield _run(f"solver, {_label(scheme)}", 0.05, partial(_solver, scheme, device))
    if can_capture(device):
        yield _run("graph replay", 1e-4, partial(_replay, device))
    yield _run(f"a whole job, in {dtype_name(dtype)}", 0.25, partial(_job, device, dtype))


def _run(name: str, limit: float, check: Callable[[], float]) -> Outcome:
    began, difference = time.perf_counter(), None
    with warnings.catch_warnings(record=True) as caught, full_float32():
        warnings.simplefilter("always")
        try:
            difference = check()
            problem = None if difference <= limit else "it differs from the CPU"
        except Exception as error:  # compilers and drivers raise errors of every kind
            problem = f"{type(error).__name__}: {first_line(error)}"
    fallbacks = (str(each.message) for each in caught if FALLBACK in str(each.message))
    return Outcome(name, difference, limit, time.perf_counter() - began, problem or next(fallbacks, None))


def _products(scheme: Scheme, device: torch.device, dtype: torch.dtype) -> float:
    """Every kernel that could be chosen, for any number of rows."""
    W, bias = _random(OUTPUTS, INPUTS), _random(OUTPUTS).to(dtype)
    weight = scheme.kind.full_range(W, scheme, torch.bfloat16).round(W)
    here = Tiles.of(weight)
    tiles = Tiles(here.layout, here.words.to(device), {name: n.to(device) for name, n in here.numbers.items()})
    backend, differences = import_module(BACKENDS[device.type]) if device.type in BACKENDS else None, []
    for rows in (1, 9, 100, 300):
        x = _random(rows, INPUTS).to(dtype)
        expected = x.float() @ weight.dequantize().T + bias.float()
        for product in [
            *(backend.candidates(tiles.layout, device, dtype, rows) if backend else ()),
            Tiles.plain_product,
        ]:
            differences.append(_difference(product(tiles, x.to(device), bias.to(device)), expected))
    return float(torch.tensor(differences).max())  # unlike Python's, this keeps a NaN


def _solver(scheme: Scheme, device: torch.device) -> float:
    """Near ties fall either way, so it is the losses that are compared."""
    W, X = _random(OUTPUTS, INPUTS), _random(2 * INPUTS, INPUTS).cumsum(1) / 8 + _random(2 * INPUTS, INPUTS).flip(0)
    H, losses = X.T @ X, []
    for where in (device, CPU):
        factored = factor(H.to(where), 0.01, dim=scheme.kind.dim, group=scheme.kind.solved_together)
        errors = W - solve_rows(W.to(where), H.to(where), factored, scheme, torch.bfloat16).dequantize().cpu()
        losses.append((errors @ H * errors).sum())
    return _difference(*losses)


def _replay(device: torch.device) -> float:
    """A graph has to outlive many later ones, as a chat's does while other variants' kernels are timed."""
    W, x = _random(INPUTS, 8 * INPUTS), _random(8, 8 * INPUTS)
    weights, given, y = W.to(device), torch.zeros_like(x, device=device), x.new_zeros(8, INPUTS, device=device)

    def work() -> None:
        y.copy_(given @ weights.T)

    replay = captured(work, device)
    for _ in range(40):
        captured(work, device)()
    torch.cuda.empty_cache()
    given.copy_(x)
    replay()
    return _difference(y, x @ W.T)


def _job(device: torch.device, dtype: torch.dtype) -> float:
    """Calibrate, quantize, save, load, score and chat. A decoding step checks itself against the stock forward."""
    model, tokenizer = _small_model(dtype)
    kls = []
    for where in (device, CPU):
        study = Study(copy.deepcopy(model), tokenizer=tokenizer, device=where)
        study.calibrate("builtin", samples=8, seq_len=256)
        variant = study.quantize(progress=silent)
        if where is device:
            with TemporaryDirectory() as folder:
                saved = variant.save(f"{folder}/saved", format="qworkbench")
                variant = study.add(load(saved.path, device=where))
            study.chat("Hello", max_new_tokens=8, progress=silent)
        kls.append(torch.tensor(study.perplexity(variant, text="builtin", windows=4, progress=silent)[variant.name].kl))
    return _difference(*kls)


def _small_model(dtype: torch.dtype) -> tuple[LlamaForCausalLM, PreTrainedTokenizerFast]:
    """A random Llama that reads bytes."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "max_position_embeddings": 256}
    config = LlamaConfig(vocab_size=256, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.05, **shape)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return LlamaForCausalLM(config).eval().to(dtype), PreTrainedTokenizerFast(tokenizer_object=backend)


def _label(scheme: Scheme) -> str:
    return f"{scheme.bits}-bit integers" if scheme in INTEGERS else scheme.grid


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float32, device="cpu")


def _difference(found: Tensor, expected: Tensor) -> float:
    return float((found.cpu().float() - expected).norm() / expected.norm())
