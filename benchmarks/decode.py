"""Decoding and prefill on the CPU, beside stock transformers and llama.cpp, in one run.

    python benchmarks/decode.py --peer-python PYTHON

`peers/timing.py` times the other runtimes. PYTHON has llama-cpp-python, which pip builds for this machine's CPU.
Leave the machine alone meanwhile: it takes about ten minutes on two cores.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch

import qworkbench as qw
from qworkbench.core.progress import silent
from qworkbench.data.evaluation import make_evaluation
from qworkbench.inference.decoder_choice import choose_decoder
from qworkbench.kernels.cpu.products import float_product
from qworkbench.layers.embeddings import Head, restore_embeddings
from qworkbench.layers.packed_linear import packed_layers
from qworkbench.measures.common.memory import tensor_bytes
from qworkbench.measures.common.workloads import Workload
from qworkbench.measures.speed import Schedule, time_model
from qworkbench.models.loaded import LoadedModel, moved_copy

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
THREADS, PROMPT, NEW, PREFILL = 2, 32, 128, 512
RECIPES = {
    "ours, 4 bits as Q4_0, 8-bit head": qw.Recipe.named("fast", group_size=32, head_bits=8),
    "ours, 4 bits, 16-bit head": qw.Recipe.named("fast"),
}
Row = dict[str, Any]


def peer(python: str, *arguments: object) -> Row:
    sizes = [f"--threads={THREADS}", f"--prompt={PROMPT}", f"--new={NEW}", f"--prefill={PREFILL}"]
    command = [python, Path(__file__).with_name("peers") / "timing.py", *map(str, arguments), *sizes]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return json.loads(done.stdout.splitlines()[-1])


def ours(study: qw.Study, recipe: qw.Recipe, folder: Path) -> Row:
    variant = study.quantize(recipe, progress=silent)
    saved = variant.save(folder / "ours", overwrite=True)
    loaded = qw.load(saved.path, device="cpu").loaded
    decode, prefill = time_model(
        "ours", loaded, Schedule([Workload(PROMPT, NEW), Workload(PREFILL, 2)]), lambda _: None
    )
    assert decode.path == "fused", decode.path
    (in_study,) = time_model("ours", variant.loaded, Schedule([Workload(PROMPT, NEW)]), lambda _: None)
    print(f"In its study, {variant.name} decodes {1 / median(in_study.next_seconds):.1f} tokens a second.")
    return {
        "decode_tokens_per_s": 1 / median(decode.next_seconds),
        "prefill_tokens_per_s": PREFILL / median(prefill.first_seconds),
        "kl": added_kl(loaded),
        "bytes": tensor_bytes(loaded.model),
        "file_bytes": (saved.path / "model.safetensors").stat().st_size,
    }


@torch.no_grad()
def added_kl(loaded: LoadedModel) -> float:
    """From the same weights as ordinary float32 layers, to the fast path fed real text through its cache."""
    plain = moved_copy(loaded.model, loaded.model.device, torch.float32)
    restore_embeddings(plain, torch.float32, Head)
    for name, layer in packed_layers(plain).items():
        plain.set_submodule(name, layer.to_float(torch.float32))
    divergences = []
    decoder = choose_decoder(loaded.model)
    for window in make_evaluation(None, loaded, PROMPT + NEW, None, 8).windows:
        ids, slot = list(window.ids), decoder.open()
        log_p = plain(torch.tensor([ids])).logits[0, PROMPT:].double().log_softmax(-1)
        decoder.forward([(slot, ids[:PROMPT])])
        fast = [decoder.forward([(slot, [token])])[0].clone() for token in ids[PROMPT:]]
        divergences.append((log_p.exp() * (log_p - torch.cat(fast).double().log_softmax(-1))).sum(-1))
    return float(torch.cat(divergences).mean())


def read_bandwidth() -> float:
    """Bytes a second, for the faster of two ways to do next to nothing with a gigabyte."""
    W, x = torch.ones(2**18, 2**10), torch.ones(1, 2**10)
    times = []
    for read in [W.sum, lambda: float_product(W, x)] * 4:
        began = time.perf_counter()
        read()
        times.append(time.perf_counter() - began)
    return W.nbytes / min(times)


def print_table(model: str, rows: dict[str, Row]) -> None:
    best = {
        key: max(row[key] for name, row in rows.items() if name.startswith("transformers"))
        for key in ("decode_tokens_per_s", "prefill_tokens_per_s")
    }
    theirs = rows["llama.cpp, Q4_0"]["decode_tokens_per_s"]
    print(f"\n{model}\n")
    print(
        "| | Decode, tokens/s | × stock | × llama.cpp | GB/s | Prefill, tokens/s | × stock | MB | × file | Added KL |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|")
    for name, row in rows.items():
        decode, prefill = (row[key] for key in best)
        own = f"{row['bytes'] / row['file_bytes']:.2f} | {row['kl']:.0e}" if "kl" in row else " | "
        print(
            f"| {name} | {decode:.1f} | {decode / best['decode_tokens_per_s']:.1f} | {decode / theirs:.2f} "
            f"| {decode * row['bytes'] / 1e9:.1f} | {prefill:.0f} | {prefill / best['prefill_tokens_per_s']:.2f} "
            f"| {row['bytes'] / 1e6:.0f} | {own} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--models", nargs="+", default=MODELS)
    args = parser.parse_args()
    torch.set_num_threads(THREADS)
    for model in args.models:
        with tempfile.TemporaryDirectory() as name:
            folder, study = Path(name), qw.Study(model, device="cpu")
            rows = {
                f"transformers, {dtype}": peer(sys.executable, "transformers", model, "--dtype", dtype)
                for dtype in ("float32", "bfloat16", "float16")
            }
            floats = qw.load(model, device="cpu").save(folder / "float", format="gguf").path / "model.gguf"
            rows["llama.cpp, Q4_0"] = peer(args.peer_python, "llama.cpp", floats)
            rows |= {label: ours(study, recipe, folder) for label, recipe in RECIPES.items()}
        print_table(model, rows)
    print(f"\n{THREADS} threads read memory at {read_bandwidth() / 1e9:.1f} GB/s.")


if __name__ == "__main__":
    main()
