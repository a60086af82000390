"""Perplexity, KL and top-1 agreement of any checkpoint that stock transformers can load.

    python benchmarks/scorer.py CHECKPOINT... [--original MODEL] [--windows N]

It imports nothing from qworkbench, so it judges our checkpoints and other tools' alike, and checks our own measures.
WikiText-2 comes from the folder that QWORKBENCH_WIKITEXT2 names, or else from the hub.
"""

import argparse
import json
import math
import os
from pathlib import Path
from statistics import fmean, stdev

import torch
from huggingface_hub import hf_hub_download
from pyarrow import parquet
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RAW_FILES = {"validation": "wiki.valid.raw", "test": "wiki.test.raw"}
Windows = list[list[int]]


def wikitext(split: str) -> str:
    """As the GPTQ paper's code reads it: the data set's rows, of which blank ones are empty, joined by a blank line."""
    if folder := os.environ.get("QWORKBENCH_WIKITEXT2"):
        lines = Path(folder, RAW_FILES[split]).expanduser().read_text(encoding="utf-8").splitlines(keepends=True)
    else:
        name = f"wikitext-2-raw-v1/{split}-00000-of-00001.parquet"
        lines = parquet.read_table(hf_hub_download("Salesforce/wikitext", name, repo_type="dataset"))[
            "text"
        ].to_pylist()
    return "\n\n".join("" if line.isspace() else line for line in lines)


def wikitext_windows(model: str, split: str, count: int = 32, length: int = 512, first: int = 0) -> Windows:
    """Cut the split into windows, with no BOS, and take `count` of them at even steps from the `first`."""
    ids = AutoTokenizer.from_pretrained(model).encode(wikitext(split), add_special_tokens=False, verbose=False)
    total = len(ids) // length
    places = range(first, total, max(1, total // count))[:count]
    if len(places) < count:
        raise SystemExit(f"The {split} split has room for only {len(places)} such windows.")
    return [ids[place * length : (place + 1) * length] for place in places]


class Scorer:
    """Holds the original. Both models run in float32, one window at a time."""

    def __init__(self, original: str) -> None:
        self.original = load(original)

    @torch.no_grad()
    def score(self, model: torch.nn.Module, windows: Windows) -> dict[str, float | None]:
        """Windows are equally long, so the mean over them is the mean over tokens. The error bar is between windows."""
        kls, agreements, losses, original_losses = [], [], [], []
        for window in windows:
            ids = torch.tensor(window)
            expected, found = (log_probabilities(each, ids) for each in (self.original, model))
            kls.append(torch.nn.functional.kl_div(found, expected, reduction="batchmean", log_target=True).item())
            agreements.append(fmean(found.argmax(1).eq(expected.argmax(1)).tolist()))
            losses.append(torch.nn.functional.nll_loss(found, ids[1:]).item())
            original_losses.append(torch.nn.functional.nll_loss(expected, ids[1:]).item())
        return {
            "kl": fmean(kls),
            "kl_stderr": stdev(kls) / math.sqrt(len(kls)) if len(kls) > 1 else None,
            "top1_agreement": fmean(agreements),
            "perplexity": math.exp(fmean(losses)),
            "original_perplexity": math.exp(fmean(original_losses)),
        }


def load(checkpoint: str | Path) -> torch.nn.Module:
    path = Path(checkpoint)
    if path.suffix == ".gguf":
        return AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    return AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)


def log_probabilities(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    """One row for each token but the first, which nothing predicts."""
    return model(input_ids=ids[None, :-1], use_cache=False).logits[0].float().log_softmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoints", nargs="+", help="hub ids, folders or GGUF files")
    parser.add_argument("--original", default=MODEL)
    parser.add_argument("--split", choices=RAW_FILES, default="test")
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--seq-len", type=int, default=512)
    args = parser.parse_args()
    scorer, windows = Scorer(args.original), wikitext_windows(args.original, args.split, args.windows, args.seq_len)
    for checkpoint in args.checkpoints:
        print(json.dumps({"checkpoint": checkpoint, **scorer.score(load(checkpoint), windows)}), flush=True)


if __name__ == "__main__":
    main()
