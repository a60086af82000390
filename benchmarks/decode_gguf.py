"""Decoding of GGUF files on the CPU, beside `llama-bench` on the same files, in one run.

    python benchmarks/decode_gguf.py FILE... --llama-cpp BIN [--avx2]

BIN holds a llama.cpp that was built for this CPU. With --avx2 we use nothing newer, so give it such a build.
The two take turns, since a machine's speed drifts. Leave it alone meanwhile.
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path
from statistics import median

PROMPT = 32
AVX2 = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")


def theirs(folder: Path, file: Path, new: int, threads: int) -> float:
    sizes = ["-p", 0, "-d", PROMPT, "-n", new, "-t", threads, "-r", 1, "-o", "json"]
    done = subprocess.run([folder / "llama-bench", "-m", file, *map(str, sizes)], capture_output=True, check=True)
    return json.loads(done.stdout)[0]["avg_ts"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--llama-cpp", type=Path, required=True)
    parser.add_argument("--avx2", action="store_true")
    parser.add_argument("--new", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    if args.avx2:  # torch and numba read these as they are imported
        features = ",".join(f"+{name}" for name in AVX2)
        os.environ.update(ATEN_CPU_CAPABILITY="avx2", NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=features)

    import torch

    import qworkbench as qw
    from qworkbench.hardware import jit
    from qworkbench.inference.engine import Engine
    from qworkbench.inference.generation import Sampling
    from qworkbench.inference.request import Request

    def ours(loaded: object, new: int) -> float:
        with Engine(loaded) as engine:
            assert engine.decoder.path == "fused", engine.decoder.note
            engine.add(Request(range(100, 100 + PROMPT), Sampling(1 + new)))
            engine.step_or_raise()
            began = time.perf_counter()
            while engine:
                engine.step_or_raise()
            return new / (time.perf_counter() - began)

    if args.avx2:
        jit.this_processor = lambda: jit.Processor("haswell", frozenset(AVX2))
    torch.set_num_threads(args.threads)
    print(f"| File, with {jit.this_processor().instructions} | Ours, tokens/s | llama.cpp | Ratio | Each round's |")
    print("|---|--:|--:|--:|--:|")
    for file in args.files:
        loaded = qw.load(file, device="cpu").loaded
        ours(loaded, 2)
        rounds = [
            (ours(loaded, args.new), theirs(args.llama_cpp, file, args.new, args.threads)) for _ in range(args.rounds)
        ]
        (one, other), each = map(median, zip(*rounds, strict=True)), ", ".join(f"{a / b:.2f}" for a, b in rounds)
        print(f"| {file.name} | {one:.1f} | {other:.1f} | {one / other:.2f} | {each} |", flush=True)


if __name__ == "__main__":
    main()
