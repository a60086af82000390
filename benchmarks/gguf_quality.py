"""Our Q4_0 file against llama-quantize's, which is given an importance matrix from the same text.

    python benchmarks/gguf_quality.py --llama-cpp build/interop/llama/bin

Both files are opened with qw.load, and scored on the same windows of WikiText-2's test split.
"""

import argparse
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import qworkbench as qw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder with llama-quantize")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--recipe", default="default", help="fast, default or best")
    parser.add_argument("--threads", default="2", help="for llama.cpp")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the files")
    args = parser.parse_args()

    def llama(program: str, *options: object) -> None:
        subprocess.run([args.llama_cpp / program, *map(str, options)], check=True, capture_output=True)

    study = qw.Study(args.model, device="cpu")
    windows = study.calibrate("wikitext2", samples=32, seq_len=512).windows
    with TemporaryDirectory() as temporary:
        folder = args.keep or Path(temporary)
        ours = study.quantize(qw.Recipe.named(args.recipe, grid="q4_0")).save(folder / "ours").path / "model.gguf"
        floats = qw.load(args.model, device="cpu").save(folder / "float", format="gguf").path / "model.gguf"
        text, matrix, theirs = folder / "calibration.txt", folder / "imatrix.gguf", folder / "theirs.gguf"
        text.write_text("".join(study.tokenizer.decode(window) for window in windows), encoding="utf-8")
        llama("llama-imatrix", "-m", floats, "-f", text, "-o", matrix, "-c", 512, "--no-ppl", "-t", args.threads)
        llama("llama-quantize", "--imatrix", matrix, floats, theirs, "Q4_0", args.threads)

        files = {"qworkbench": ours, "llama-quantize": theirs}
        variants = [study.add(qw.load(path, device="cpu"), name=name) for name, path in files.items()]
        scores = study.perplexity(*variants, text="wikitext2", seq_len=512, windows=32)
        print(scores)
        for name, path in files.items():
            print(f"{name}: {path.stat().st_size:,} bytes")
        print(f"KL ratio: {scores['qworkbench'].kl / scores['llama-quantize'].kl:.3f}")


if __name__ == "__main__":
    main()
