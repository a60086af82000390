"""The CUDA paths, on random models of real shapes. It needs no network, and keeps to ten minutes.

    python benchmarks/gpu.py [--only kernels decode grids quantize] [--shapes 1B 8B]

Goals on an H100, at 8B: the 4-bit kernel at 70% of a copy's bandwidth, decoding at 3 times stock transformers'
rate, and quantizing on 128 × 2,048 tokens in 5 minutes. Quantizing that would overrun the time is stopped, and its
time for all blocks is then projected from those that were done, and marked as such.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from statistics import median

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import qworkbench as qw
from qworkbench.core.progress import silent
from qworkbench.grids.common.scheme import Scheme
from qworkbench.hardware.devices import free_memory
from qworkbench.inference.decoder import without_defaults
from qworkbench.kernels.dispatch import product_for
from qworkbench.kernels.gpu.products import seconds
from qworkbench.kernels.tiles import Tiles
from qworkbench.measures.common.workloads import Workload
from qworkbench.measures.speed import Schedule, time_model

# Those of Llama 3.2 1B and Llama 3.1 8B.
COMMON = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
SHAPES = {
    "1B": {
        **COMMON,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "8B": {**COMMON, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
SCHEMES = [
    *(Scheme(4, group, True) for group in (128, 32, 16)),
    *(Scheme(bits, 128, True) for bits in (2, 3, 8)),
    *map(Scheme.of_grid, ("q4_k", "q6_k", "iq4_xs", "iq3_xxs")),
]
GRIDS = [{"group_size": group} for group in (128, 32, 16)] + [{"grid": name} for name in ("q4_k", "q6_k", "iq3_xxs")]
PARTS = ("kernels", "decode", "grids", "quantize")
SAMPLES, SEQ_LEN, PROMPT, NEW = 128, 2048, 32, 128
LIMIT_SECONDS = 540  # leaves a minute for imports
BEYOND_CACHE = 400 * 10**6  # each timing cycles through this many bytes of weights, or it would time the L2 cache


def kernel_rows(shape: dict, device: torch.device, dtype: torch.dtype, schemes: list[Scheme]) -> Iterator[str]:
    source = torch.empty(BEYOND_CACHE, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    copy = 2 * BEYOND_CACHE / seconds(lambda: target.copy_(source), device)  # it reads and writes
    yield f"device copy: {copy / 1e9:.0f} GB/s"
    width, hidden = shape["hidden_size"], shape["intermediate_size"]
    for scheme in schemes:
        for outputs, inputs in (
            [(hidden, width), (width, hidden), (width, width)] if scheme is schemes[0] else [(hidden, width)]
        ):
            W = torch.randn(outputs, inputs, device=device)
            tiles = Tiles.of(scheme.kind.full_range(W, scheme, dtype).round(W))
            size = tiles.words.nbytes + sum(each.nbytes for each in tiles.numbers.values())
            layers = [
                replace(tiles, words=tiles.words.clone(), numbers={k: n.clone() for k, n in tiles.numbers.items()})
                for _ in range(BEYOND_CACHE // size + 1)
            ]
            for rows in (1, 16):
                x = torch.randn(rows, inputs, device=device, dtype=dtype)
                product = product_for(tiles, x)

                def through_all(product: Callable = product, layers: list = layers, x: torch.Tensor = x) -> None:
                    for layer in layers:
                        product(layer, x, None)

                rate = size * len(layers) / seconds(through_all, device)
                what = f"{scheme.grid}, {scheme.bits} bits in groups of {scheme.group_size}, {outputs} × {inputs}"
                yield f"{what}, {rows} rows, {product.__name__}: {rate / 1e9:.0f} GB/s, {rate / copy:.0%} of the copy"


def random_study(shape: dict, device: torch.device, dtype: torch.dtype) -> qw.Study:
    words = Tokenizer(models.WordLevel({"?": 0, "the": 1}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    with device:
        model = AutoModelForCausalLM.from_config(LlamaConfig(**shape), dtype=dtype).eval()
    return qw.Study(model, tokenizer=PreTrainedTokenizerFast(tokenizer_object=words), device=device)


def stock_rate(study: qw.Study) -> float:
    model, ids = (
        without_defaults(study.model, stops=()),
        torch.ones(1, PROMPT, dtype=torch.long, device=study.model.device),
    )

    def time_for(tokens: int) -> float:
        began = time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens).cpu()
        return time.perf_counter() - began

    time_for(4)
    return median((NEW - 1) / (time_for(NEW) - time_for(1)) for _ in range(3))


def decode_rows(study: qw.Study) -> Iterator[str]:
    theirs = stock_rate(study)
    yield f"decode, stock transformers: {theirs:.1f} tokens/s"
    for name, settings in {"4 bits": {}, "q4_k": {"grid": "q4_k"}}.items():
        variant = study.quantize(qw.Recipe(method="rtn", **settings), progress=silent)
        (timing,) = time_model(name, variant.loaded, Schedule([Workload(PROMPT, NEW)]), lambda _: None)
        study.remove(variant)
        rate = timing.decode_tokens_per_s
        yield f"decode, {name}, {timing.path} path: {rate:.1f} tokens/s, {rate / theirs:.1f} × stock"


def grid_rows(study: qw.Study, samples: int, seq_len: int, grids: list[dict]) -> Iterator[str]:
    """The second block is timed, since the first compiles kernels and records graphs."""
    study.calibrate(torch.randint(study.model.config.vocab_size, (samples, seq_len)).tolist())
    for settings in grids:
        job = study.start(qw.Recipe(**settings))
        job.step()
        before = job.seconds
        job.step()
        yield f"quantize, {settings}, {samples} × {seq_len} tokens: {job.seconds - before:.2f} s a block"
        job.cancel()


def quantize_row(study: qw.Study, samples: int, seq_len: int, deadline: float) -> str:
    study.calibrate(torch.randint(study.model.config.vocab_size, (samples, seq_len)).tolist())
    what = f"quantize, default recipe, {samples} × {seq_len} tokens"
    if conflicts := study.plan().conflicts:
        return f"{what}: not measured. {conflicts[0]}"
    job = study.start()

    def watch(event: object) -> None:
        if time.monotonic() > deadline:
            raise qw.Cancelled

    with suppress(qw.Cancelled):
        job.run(progress=watch)
    if job.variant:
        return f"{what}: {job.seconds:.0f} s"
    if job.seconds_left is None:
        return f"{what}: not measured, for lack of time"
    return f"{what}: projected {job.seconds + job.seconds_left:.0f} s, from {job.blocks_done} of {job.blocks} blocks"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, help="By default, the largest that fits")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        print("Kernel bandwidth, decoding and time to quantize: not measured, as there is no CUDA device.")
        return
    began, device = time.monotonic(), torch.device("cuda", torch.cuda.current_device())
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    print(f"{torch.cuda.get_device_name()}, {dtype}, torch {torch.__version__}")
    for name in args.shapes or ["8B" if free_memory(device) > 30e9 else "1B"]:
        print(f"\n{name}")
        study = random_study(SHAPES[name], device, dtype)
        parts = {
            "kernels": kernel_rows(SHAPES[name], device, dtype, SCHEMES),
            "decode": decode_rows(study),
            "grids": grid_rows(study, 32, 512, GRIDS),
        }
        for row in chain.from_iterable(rows for part, rows in parts.items() if part in args.only):
            print(row, flush=True)
        if "quantize" in args.only:
            print(quantize_row(study, SAMPLES, SEQ_LEN, began + LIMIT_SECONDS), flush=True)
        del study, parts


if __name__ == "__main__":
    main()
