"""Quantize one model with our methods and with other tools, from the same tokens, and score every result alike.

    python benchmarks/quality.py --tools FOLDER --peer-python PYTHON [--bits 3] [--only NAME ...] [--chart FILE]

FOLDER holds `referee.py`, a scorer that uses none of this project's code, and in `peers/` a script for each
other tool. PYTHON is an environment with those tools, which cap the version of transformers.
Runs take turns, each in a new process, so that times and peaks can be compared.
With --keep, checkpoints and figures stay in a folder, and a run that was stopped goes on from there.
"""

import argparse
import io
import json
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

Figures = dict[str, Any]

NAMED = ["fast", "default", "best"]
OURS = ["rtn", "hqq", "clip", "awq", "gptq", *NAMED]
# float32, as ours runs: on a CPU without bfloat16 instructions the peer's own choice would be several times slower.
PEERS = {
    "llm-compressor GPTQ": ["run_llmcompressor.py", "--dtype", "float32"],
    "llm-compressor AWQ": ["run_llmcompressor.py", "--dtype", "float32", "--method", "awq"],
    "GPTQModel": ["run_gptqmodel.py"],
    "AutoRound light": ["run_autoround.py"],
    "AutoRound 200": ["run_autoround.py", "--iters", "200"],
}
# llm-compressor's AWQ pins memory for an accelerator even when there is none, and fails. Pinning changes no result.
WITHOUT_PINNING = """
import runpy, sys, torch
torch.Tensor.pin_memory = lambda tensor: tensor
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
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
    script, *options = PEERS[name]
    options += ["--bits", str(args.bits), "--model", args.model]
    scripts, gptq_layout = args.tools / "peers", name == "GPTQModel"
    python, saved = (args.gptqmodel_python, f"{out} packed") if gptq_layout else (args.peer_python, out)
    launcher = [python, "-c", WITHOUT_PINNING] if name == "llm-compressor AWQ" else [python]
    cost = json.loads(output_of(*launcher, scripts / script, calibration, saved, *options).splitlines()[-1])
    if gptq_layout:
        output_of(sys.executable, scripts / "unpack_gptq.py", saved, out)
    return cost


def score(referee: Path, model: str, checkpoint: Path, work: Path) -> Figures:
    """The referee's figures on WikiText-2's test split, and its KL on each other kind of text."""
    import torch
    from other_texts import other_texts

    def judged(windows: torch.Tensor) -> Figures:
        with redirect_stdout(io.StringIO()) as printed:
            tool["score"]([str(checkpoint)], model, windows)
        return json.loads(printed.getvalue().splitlines()[-1])

    tool = runpy.run_path(str(referee))
    texts = kept(work / "texts.json", lambda: {kind: ids.tolist() for kind, ids in other_texts(model).items()})
    others = {kind: judged(torch.tensor(ids))["kl"] for kind, ids in texts.items()}
    return judged(tool["spread_windows"](model, tool["WIKITEXT"] / "wiki.test.raw", 32)) | {"others": others}


def kept(path: Path, measure: Callable[[], Figures]) -> Figures:
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def apart(function: Callable[..., Figures], *args: object) -> Figures:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *args).result()


def output_of(*command: object) -> str:
    with tempfile.TemporaryDirectory() as scratch:  # some tools leave logs in the current folder
        return subprocess.check_output([str(part) for part in command], cwd=scratch, text=True)


def table(rows: dict[str, Figures]) -> str:
    kinds = list(next(iter(rows.values()))["others"])
    heads = ["KL ± s.e.", "Perplexity", "Top-1", *(f"KL, {kind}" for kind in kinds), "Seconds", "Ratio", "Peak MiB"]
    lines = [["Method", *heads], ["---", *["--:"] * len(heads)]]
    for name, row in rows.items():
        quality = [f"{row['kl']:.4f} ± {row['kl_stderr']:.4f}", f"{row['ppl']:.2f}", f"{row['top1_agreement']:.1%}"]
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
    referee, calibration, rows = args.tools / "referee.py", work / "calibration.json", {}
    work.mkdir(parents=True, exist_ok=True)
    if not calibration.exists():
        output_of(
            sys.executable, referee, "--reference", args.model, "--windows", args.samples, "calibration", calibration
        )
    folders = {name: work / f"{name}, {args.bits} bits" for name in args.only}
    for name, out in folders.items():
        ours = partial(apart, run_ours, name, args.model, args.bits, calibration, out)
        quantize = ours if name in OURS else partial(run_peer, name, args, calibration, out)
        rows[name] = kept(Path(f"{out}, cost.json"), quantize)
    for name, out in folders.items():
        rows[name] |= kept(Path(f"{out}, scores.json"), partial(apart, score, referee, args.model, out, work))
        print(json.dumps(rows[name]), flush=True)
    return rows


def absolute(path: str) -> Path:
    return Path(path).absolute()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tools", type=absolute, required=True)
    parser.add_argument("--peer-python", type=absolute, default=sys.executable)
    parser.add_argument("--gptqmodel-python", type=absolute, default=sys.executable)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id")
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--samples", type=int, default=32, help="calibration windows of 512 tokens")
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
