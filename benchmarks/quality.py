"""Quantize one model with our methods and with other tools, from the same tokens, and score every result alike.

    python benchmarks/quality.py --tools FOLDER --peer-python PYTHON [--bits 3] [--only NAME ...] [--chart FILE]

FOLDER holds `referee.py`, a scorer that uses none of this project's code, and in `peers/` a script for each
other tool. PYTHON is an environment with those tools, which cap the version of transformers.
Runs take turns, each in a new process, so that times and peaks can be compared.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

OURS = ["rtn", "hqq", "clip", "awq", "gptq", "fast", "default"]
# float32, as ours runs: on a CPU without bfloat16 instructions the peer's own choice would be several times slower.
PEERS = {
    "llm-compressor GPTQ": ["run_llmcompressor.py", "--dtype", "float32"],
    "llm-compressor AWQ": ["run_llmcompressor.py", "--dtype", "float32", "--method", "awq"],
    "AutoRound light": ["run_autoround.py"],
}
YARDSTICK = "llm-compressor GPTQ"


def run_ours(name: str, model: str, bits: int, calibration: Path, out: Path) -> dict[str, Any]:
    import qworkbench as qw

    settings: dict[str, Any] = {"bits": bits, "group_size": 64}
    recipe = qw.Recipe.named(name, **settings) if name in ("fast", "default") else qw.Recipe(method=name, **settings)
    study = qw.Study(model)
    started = time.perf_counter()
    study.calibrate(calibration)
    variant = study.quantize(recipe)
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    variant.save(out, format="dense" if name == "hqq" else None)
    return {"seconds": seconds, "peak_rss_mb": peak}


def last_json(*command: object) -> dict[str, Any]:
    output = subprocess.run([str(part) for part in command], check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1]) if output.strip() else {}


def table(rows: dict[str, dict[str, Any]]) -> str:
    lines = ["| Method | KL ± s.e. | Perplexity | Top-1 | Seconds | Time ratio | Peak MiB |", "|---" + "|--:" * 6 + "|"]
    for name, row in rows.items():
        ratio = f"{row['seconds'] / rows[YARDSTICK]['seconds']:.2f}" if YARDSTICK in rows else ""
        quality = f"{row['kl']:.3f} ± {row['kl_stderr']:.3f} | {row['ppl']:.2f} | {row['top1_agreement']:.1%}"
        lines.append(f"| {name} | {quality} | {row['seconds']:.0f} | {ratio} | {row['peak_rss_mb']} |")
    return "\n".join(lines)


def chart(rows: dict[str, dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, row in rows.items():
        style = {"color": "#0072b2", "marker": "o"} if name in OURS else {"color": "#d55e00", "marker": "s"}
        axes.errorbar(row["seconds"], row["kl"], row["kl_stderr"], **style)
        axes.annotate(name, (row["seconds"], row["kl"]), xytext=(7, -3), textcoords="offset points")
    axes.set(xlabel="seconds to quantize", ylabel="KL from the original (lower is better)", ylim=(0, None))
    axes.set_xlim(0, 1.4 * max(row["seconds"] for row in rows.values()))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tools", type=Path, required=True)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--only", nargs="+", choices=[*OURS, *PEERS], default=[*OURS, *PEERS])
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()

    rows = {}
    referee = [sys.executable, args.tools / "referee.py", "--reference", args.model]
    with tempfile.TemporaryDirectory() as scratch:
        calibration = Path(scratch, "calibration.json")
        last_json(*referee, "calibration", calibration)
        for name in args.only:
            out = Path(scratch, name)
            if name in OURS:
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    cost = process.submit(run_ours, name, args.model, args.bits, calibration, out).result()
            else:
                script, *options = PEERS[name]
                options += ["--bits", str(args.bits), "--model", args.model]
                cost = last_json(args.peer_python, args.tools / "peers" / script, calibration, out, *options)
            rows[name] = cost | last_json(*referee, "score", out)
            print(json.dumps(rows[name]), flush=True)
    print(table(rows))
    if args.chart:
        chart(rows, args.chart)


if __name__ == "__main__":
    main()
