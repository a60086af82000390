"""The ladder that the verdict's bands come from, the scorecard's time, and its KL beside llama.cpp's own.

python benchmarks/scorecard.py ladder --model openai-community/gpt2
python benchmarks/scorecard.py time
python benchmarks/scorecard.py llama.cpp --llama-cpp BIN --work DIR
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
from sizes import LlamaCpp

import qworkbench as qw
from qworkbench.data.tokens import encode
from qworkbench.measures.scorecard.result import Scorecard

PRESETS = ("Q4_K_M", "IQ4_XS", "Q2_K")
WINDOWS, LENGTH = 12, 512  # as `LlamaCpp.kl` reads a text


def print_rungs(card: Scorecard) -> None:
    for name, row in card.items():
        prose, overall, replies = row.columns["prose"], row.overall, row.checks["stop"].attempts
        assert overall is not None
        cells = [name, f"{min(row.kl.values()):#.2g} to {max(row.kl.values()):#.2g}"]
        cells += [f"{prose.perplexity_change.value:+.1%}", f"{overall.top1_agreement.value:.0%}"]
        cells += [f"{sum(each.reply == each.original_reply for each in replies)} of {len(replies)}"]
        print(f"| {' | '.join(cells)} | {card.verdicts[name].band} |", flush=True)


def ladder(study: qw.Study, args: argparse.Namespace) -> None:
    print("| Variant | KL, best to worst kind | Perplexity | Top-1 agreement | The same reply | Band |")
    for bits in args.bits:
        study.quantize(qw.Recipe(method="rtn", bits=bits), name=f"rtn, {bits} bits")
    for checkpoint in args.checkpoints:
        study.add(qw.load(checkpoint, device="cpu"))
    print_rungs(card := study.scorecard(brief=args.brief, context=0))
    print(card)


def timed(study: qw.Study, args: argparse.Namespace) -> None:
    began = time.process_time()
    variant = study.quantize(name="default")
    between = time.process_time()
    card = study.scorecard()
    making, scoring = between - began, time.process_time() - between
    print(card)
    print_rungs(card)
    print(f"Quantizing took {making:.0f} CPU seconds, and the scorecard {scoring:.0f}: {scoring / making:.2f} of that.")
    if args.work:
        variant.save(args.work / "default", overwrite=True)


def beside_llama_cpp(study: qw.Study, args: argparse.Namespace) -> None:
    """llama.cpp scores the second half of each window, so the same tokens are taken of ours."""
    work, wikitext = args.work, Path(os.environ["QWORKBENCH_WIKITEXT2"])
    llama = LlamaCpp(args.llama_cpp, work, work / "float" / "model.gguf", args.threads)
    if not llama.floats.exists():
        qw.load(args.model, device="cpu").save(llama.floats.parent, format="gguf")
    for name, split in (("prose", "test"), ("wikitext2.calibration", "valid")):
        (work / f"{name}.txt").write_bytes((wikitext / f"wiki.{split}.raw").read_bytes())
    ids = encode(study.original, (work / "prose.txt").read_text(encoding="utf-8")[: 8 * WINDOWS * LENGTH])
    windows = [ids[start : start + LENGTH] for start in range(0, WINDOWS * LENGTH, LENGTH)]
    print("| File | llama.cpp's KL | The scorecard's | Ratio |")
    for preset in PRESETS:
        study.add(qw.load(file := llama.preset(preset, "wikitext2"), device="cpu"), name=preset)
        passages = study.scorecard(preset, brief=True, windows=WINDOWS, text=windows)[preset].columns["text"].passages
        ours, theirs = np.mean([each.kl[LENGTH // 2 :] for each in passages]), llama.kl(file, "prose")
        print(f"| {preset} | {theirs:.4f} | {ours:.4f} | {ours / theirs:.3f} |", flush=True)
    print_rungs(study.results.latest("scorecard"))


def main() -> None:
    parts = {"ladder": ladder, "time": timed, "llama.cpp": beside_llama_cpp}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bits", type=int, nargs="*", default=[8, 6, 5, 4, 3, 2], help="plainly rounded rungs")
    parser.add_argument("--checkpoints", nargs="*", default=[], help="further rungs")
    parser.add_argument("--brief", action="store_true", help="score the ladder on half as much")
    parser.add_argument("--llama-cpp", type=Path, help="the folder with llama-quantize")
    parser.add_argument("--work", type=Path, help="a folder for the files that it makes")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    parts[args.part](qw.Study(args.model, device="cpu"), args)


if __name__ == "__main__":
    main()
