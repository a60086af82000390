"""The CUDA paths, on random models of real shapes. It needs no network, and keeps to 8 minutes.

    python benchmarks/gpu.py

Goals on an H100, at 8B: the 4-bit kernel at 70% of a copy's bandwidth, decoding at 3 times stock transformers'
rate, and quantizing on 128 × 2,048 tokens in 5 minutes. Quantizing that would overrun the time is stopped, and its
time for all blocks is then projected from those that were done, and marked as such.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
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
SCHEMES = [*(Scheme(bits, 128, True) for bits in (4, 2, 3, 8)), Scheme(4, 64, True, "nf4")]
SAMPLES, SEQ_LEN, PROMPT, NEW = 128, 2048, 32, 128
LIMIT_SECONDS = 420  # leaves a minute for imports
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
            size = tiles.words.nbytes + tiles.numbers["scales"].nbytes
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
                what = f"{scheme.grid} {scheme.bits} bits, {outputs} × {inputs}, {rows} rows, {product.__name__}"
                yield f"{what}: {rate / 1e9:.0f} GB/s, {rate / copy:.0%} of the copy"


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
    variant = study.quantize(qw.Recipe(method="rtn"), progress=silent)
    (timing,) = time_model("4 bits", variant.loaded, Schedule([Workload(PROMPT, NEW)]), lambda _: None)
    study.remove(variant)
    rate = timing.decode_tokens_per_s
    yield f"decode, 4 bits, {timing.path} path: {rate:.1f} tokens/s, {rate / theirs:.1f} × stock"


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
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    if not torch.cuda.is_available():
        print("Kernel bandwidth, decoding and time to quantize: not measured, as there is no CUDA device.")
        return
    began, device = time.monotonic(), torch.device("cuda", torch.cuda.current_device())
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    print(f"{torch.cuda.get_device_name()}, {dtype}, torch {torch.__version__}")
    for (name, shape), needs, share in zip(SHAPES.items(), (6e9, 30e9), (0.25, 1.0), strict=True):
        print(f"\n{name}")
        if free_memory(device) < needs:
            print("not measured, as it does not fit this device")
            continue
        for row in kernel_rows(shape, device, dtype, SCHEMES if name == "8B" else SCHEMES[:1]):
            print(row, flush=True)
        study = random_study(shape, device, dtype)
        for row in decode_rows(study):
            print(row, flush=True)
        print(quantize_row(study, SAMPLES, SEQ_LEN, began + share * LIMIT_SECONDS), flush=True)
        del study


if __name__ == "__main__":
    main()
