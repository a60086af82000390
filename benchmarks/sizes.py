"""Our file of each size against llama-quantize's best preset of as many bytes. llama.cpp scores them all.

    python benchmarks/sizes.py WORK --llama-cpp BIN --sizes Q5_K_M Q4_K_M IQ4_XS IQ2_M

The presets are made twice: with an importance matrix from WikiText-2, and with one from our own mixture. WORK keeps
every file and score, so a run that is stopped goes on from there. Use a new one for another model or a newer engine.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean

from gguf_speed import tokens_per_second
from other_texts import code_and_languages

import qworkbench as qw
from qworkbench.study.ladder import rung_name

CALIBRATIONS = ("wikitext2", "mixture")


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path
    work: Path
    floats: Path
    threads: int

    def run(self, program: str, *options: object) -> str:
        done = subprocess.run([self.programs / program, *map(str, options)], check=True, capture_output=True)
        return (done.stdout + done.stderr).decode(errors="replace")

    def read(self, program: str, model: Path, *options: object) -> str:
        return self.run(program, "-m", model, "-c", 512, "-b", 512, "-t", self.threads, *options)

    def preset(self, name: str, calibration: str) -> Path:
        matrix, path = self.work / f"{calibration}.imatrix.gguf", self.work / f"{name}-{calibration}.gguf"
        if not matrix.exists():
            text = self.work / f"{calibration}.calibration.txt"
            self.read("llama-imatrix", self.floats, "-f", text, "--chunks", 32, "--no-ppl", "-o", matrix)
        if not path.exists():
            self.run(
                "llama-quantize", "--imatrix", matrix, self.floats, draft := self.work / "draft", name, self.threads
            )
            draft.rename(path)
        return path

    def kl(self, model: Path, text: str) -> float:
        """On the second halves of 12 windows."""
        logits, kept = self.work / f"{text}.logits", self.work / f"{model.stem}.{text}.json"
        if not kept.exists():
            if not logits.exists():
                options = "-f", self.work / f"{text}.txt", "--chunks", 12, "--kl-divergence-base", self.work / "draft"
                self.read("llama-perplexity", self.floats, *options)
                (self.work / "draft").rename(logits)
            log = self.read("llama-perplexity", model, "--kl-divergence-base", logits, "--kl-divergence")
            kept.write_text(re.findall(r"Mean\s+KLD:\s+(\S+)", log)[0])
        return json.loads(kept.read_text())


def best_at(size: int, presets: list[tuple[int, float]]) -> float:
    """The least KL that the presets offer in so many bytes: between two of them, on the line that joins their logs."""
    frontier = [(count, kl) for count, kl in sorted(presets) if kl <= min(k for c, k in presets if c <= count)]
    for (low, worse), (high, better) in pairwise(frontier):
        if low <= size < high:
            return worse * math.pow(better / worse, (size - low) / (high - low))
    return frontier[0 if size < frontier[0][0] else -1][1]


def write_texts(study: qw.Study, wikitext: Path, work: Path) -> list[str]:
    """Returns the names of those to score on."""
    scored = {"prose": (wikitext / "wiki.test.raw").read_text(encoding="utf-8"), **code_and_languages()}
    windows = study.calibrate().windows
    texts = scored | {
        "wikitext2.calibration": (wikitext / "wiki.valid.raw").read_text(encoding="utf-8"),
        # Tokenized again it may come out a little short, so it goes on with its start.
        "mixture.calibration": "".join(study.tokenizer.batch_decode([*windows, windows[0]])),
    }
    for name, text in texts.items():
        (work / f"{name}.txt").write_text(text, encoding="utf-8")
    return [*scored]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder with llama-quantize")
    wikitext = os.environ.get("QWORKBENCH_WIKITEXT2")
    parser.add_argument("--wikitext", type=Path, default=wikitext, required=not wikitext, help="its raw files' folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sizes", nargs="+", default=["Q5_K_M", "Q4_K_M", "IQ4_XS", "IQ2_M"])
    parser.add_argument("--presets", nargs="*", default=[], help="more that may be better at those sizes")
    parser.add_argument("--speed", type=Path, help="the folder with a llama-bench that was built for this CPU")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    work, study = args.work, qw.Study(args.model, device="cpu")
    work.mkdir(parents=True, exist_ok=True)
    texts, llama = (
        write_texts(study, args.wikitext, work),
        LlamaCpp(args.llama_cpp, work, work / "float/model.gguf", args.threads),
    )
    del study
    if not llama.floats.exists():
        qw.load(args.model, device="cpu").save(llama.floats.parent, format="gguf")

    ours = {size: work / "ours" / (stem := rung_name(args.model, size)) / f"{stem}.gguf" for size in args.sizes}
    if not all(path.exists() for path in ours.values()):
        flags = ["--size", ",".join(args.sizes), "--out", work / "ours", "--card-windows", "0", "--overwrite"]
        subprocess.run([sys.executable, "-m", "qworkbench", "quantize", args.model, *flags], check=True)

    print(f"| Size of | MB | {' | '.join(f'KL, {text} | Share' for text in texts)} |{' Speed |' * bool(args.speed)}")
    shares: dict[tuple[str, str], list[float]] = {(text, each): [] for text in texts for each in CALIBRATIONS}
    for size, path in ours.items():
        cells = [size, f"{path.stat().st_size / 1e6:.1f}"]
        for text in texts:
            for calibration in CALIBRATIONS:
                files = [llama.preset(name, calibration) for name in {*args.sizes, *args.presets}]
                theirs = best_at(path.stat().st_size, [(file.stat().st_size, llama.kl(file, text)) for file in files])
                shares[text, calibration].append(llama.kl(path, text) / theirs)
            cells += [f"{llama.kl(path, text):.4f}", "; ".join(f"{shares[text, c][-1]:.2f}" for c in CALIBRATIONS)]
        if args.speed:
            pair = path, llama.preset(size, CALIBRATIONS[0])
            speeds = [[tokens_per_second(args.speed, file, args.threads, 32) for file in pair] for _ in range(2)]
            cells.append(f"{max(each[0] for each in speeds) / max(each[1] for each in speeds):.2f}")
        print(f"| {' | '.join(cells)} |", flush=True)
    means = ("; ".join(f"{geometric_mean(shares[text, each]):.2f}" for each in CALIBRATIONS) for text in texts)
    print(f"| Geometric mean | |{''.join(f' | {mean} |' for mean in means)}")


if __name__ == "__main__":
    main()
