"""Quantize one model with our methods and with other tools, from the same tokens, and score every result alike.

    python benchmarks/quality.py [--bits 3] [--only NAME ...] [--chart FILE]

`scorer.py` does the scoring, and `peers/quantize.py` runs the other tools. Their requirements clash, so each has an
environment of its own: by default those that `make interop` installs.
Runs take turns, each in a new process, so that times and peaks can be compared.
With --keep, checkpoints and figures stay in a folder, and a run that was stopped goes on from there.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

Figures = dict[str, Any]

NAMED = ["fast", "default", "best"]
OURS = ["rtn", "hqq", "clip", "awq", "gptq", *NAMED]
PEERS = ["llm-compressor GPTQ", "llm-compressor AWQ", "GPTQModel", "AutoRound light", "AutoRound 200"]
HERE = Path(__file__).resolve().parent
ENVIRONMENTS = HERE.parent / "build" / "interop"
YARDSTICK = "llm-compressor GPTQ"


def run_ours(name: str, model: str, bits: int, calibration: Path, out: Path) -> Figures:
    import qworkbench as qw

    settings: dict[str, Any] = {"bits": bits, "group_size": 64}
    recipe = qw.Recipe.named(name, **settings) if name in NAMED else qw.Recipe(method=name, **settings)
    study = qw.Study(model)
    started = time.perf_counter()
    study.calibrate(calibration)
    variant = study.quantize(recipe)
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    # transformers reads neither fractional zero points nor, without another tool, a packed GPT-2.
    readable = name != "hqq" and variant.model.config.model_type != "gpt2"
    variant.save(out, format="compressed-tensors" if readable else "dense", overwrite=True)
    return {"seconds": seconds, "peak_rss_mb": peak}


def run_peer(name: str, args: argparse.Namespace, calibration: Path, out: Path) -> Figures:
    python = args.gptqmodel_python if name == "GPTQModel" else args.peer_python
    if not python.exists():
        sys.exit(f"{name} needs {python}. Run `make interop`, or name another environment.")
    command = [python, HERE / "peers" / "quantize.py", name, args.model, calibration, out, f"--bits={args.bits}"]
    with tempfile.TemporaryDirectory() as scratch:  # some tools leave logs in the current folder
        subprocess.run(command, cwd=scratch, stdout=sys.stderr, check=True)
    return json.loads((out / "cost.json").read_text())


def calibration_windows(model: str, samples: int) -> list[list[int]]:
    from scorer import wikitext_windows

    return wikitext_windows(model, "validation", samples)


def score(model: str, checkpoint: Path, windows: int, work: Path) -> Figures:
    """The scorer's figures on WikiText-2's test split, and its KL on each other kind of text."""
    from other_texts import other_texts
    from scorer import Scorer, load, wikitext_windows

    texts = kept(work / "texts.json", lambda: {kind: ids.tolist() for kind, ids in other_texts(model).items()})
    scorer, quantized = Scorer(model), load(checkpoint)
    others = {kind: scorer.score(quantized, ids)["kl"] for kind, ids in texts.items()}
    return scorer.score(quantized, wikitext_windows(model, "test", windows)) | {"others": others}


def kept(path: Path, measure: Callable[[], Any]) -> Any:
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def apart(function: Callable[..., Any], *args: object) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *args).result()


def table(rows: dict[str, Figures]) -> str:
    kinds = list(next(iter(rows.values()))["others"])
    heads = ["KL ± s.e.", "Perplexity", "Top-1", *(f"KL, {kind}" for kind in kinds), "Seconds", "Ratio", "Peak MiB"]
    lines = [["Method", *heads], ["---", *["--:"] * len(heads)]]
    for name, row in rows.items():
        kl = f"{row['kl']:.4f} ± {row['kl_stderr']:.4f}"
        quality = [kl, f"{row['perplexity']:.2f}", f"{row['top1_agreement']:.1%}"]
        ratio = f"{row['seconds'] / rows[YARDSTICK]['seconds']:.2f}" if YARDSTICK in rows else ""
        cost = [f"{row['seconds']:.0f}", ratio, str(row["peak_rss_mb"])]
        lines.append([name, *quality, *(f"{row['others'][kind]:.3f}" for kind in kinds), *cost])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def chart(rows: dict[str, Figures], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, row in rows.items():
        style = {"color": "#0072b2", "marker": "o"} if name in OURS else {"color": "#d55e00", "marker": "s"}
        axes.errorbar(row["seconds"], row["kl"], row["kl_stderr"], **style)
        axes.annotate(name, (row["seconds"], row["kl"]), xytext=(7, -3), textcoords="offset points")
    axes.set(xlabel="seconds to quantize", ylabel="KL from the original (lower is better)", xscale="log")
    axes.set(xlim=(None, 4 * max(row["seconds"] for row in rows.values())), ylim=(0, None))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def compare(args: argparse.Namespace, work: Path) -> dict[str, Figures]:
    calibration, rows = work / "calibration.json", {}
    work.mkdir(parents=True, exist_ok=True)
    kept(calibration, partial(apart, calibration_windows, args.model, args.samples))
    folders = {name: work / f"{name}, {args.bits} bits" for name in args.only}
    for name, out in folders.items():
        ours = partial(apart, run_ours, name, args.model, args.bits, calibration, out)
        quantize = ours if name in OURS else partial(run_peer, name, args, calibration, out)
        rows[name] = kept(Path(f"{out}, cost.json"), quantize)
    for name, out in folders.items():
        scoring = partial(apart, score, args.model, out, args.windows, work)
        rows[name] |= kept(Path(f"{out}, {args.windows} windows.json"), scoring)
        print(json.dumps(rows[name]), flush=True)
    return rows


def absolute(path: str) -> Path:
    return Path(path).absolute()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer-python", type=absolute, default=ENVIRONMENTS / "llmcompressor" / "bin" / "python")
    parser.add_argument("--gptqmodel-python", type=absolute, default=ENVIRONMENTS / "gptqmodel" / "bin" / "python")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or an absolute path")
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--samples", type=int, default=32, help="calibration windows of 512 tokens")
    parser.add_argument("--windows", type=int, default=32, help="windows of 512 tokens to score, at least 2")
    parser.add_argument("--only", nargs="+", choices=[*OURS, *PEERS], default=[*OURS, *PEERS])
    parser.add_argument("--keep", type=absolute)
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        rows = compare(args, (args.keep or Path(scratch)) / f"{Path(args.model).name}, {args.samples} samples")
    print(table(rows))
    if args.chart:
        chart(rows, args.chart)


if __name__ == "__main__":
    main()
