"""What it costs to score a third variant beside two scored ones, as a multiple of its own forward passes.

python benchmarks/rescoring.py [MODEL]
"""

import sys
import time

import torch

import qworkbench as qw
from qworkbench.core.progress import silent
from qworkbench.data.evaluation import make_evaluation

WINDOWS, SEQ_LEN = 8, 512


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    study = qw.Study(model, device="cpu")
    settings = {"seq_len": SEQ_LEN, "windows": WINDOWS, "progress": silent}
    for bits in (8, 3):
        study.quantize(qw.Recipe(method="rtn", bits=bits), progress=silent)
    study.perplexity(**settings)
    third = study.quantize(qw.Recipe(method="rtn", bits=4), progress=silent)
    windows = [
        torch.tensor([each.ids]) for each in make_evaluation(None, study.original, SEQ_LEN, None, WINDOWS).windows
    ]

    with torch.no_grad():
        third.model(windows[0], use_cache=False)  # its kernels are compiled here
        started = time.process_time()
        for ids in windows:
            third.model(ids, use_cache=False)
        forward = time.process_time() - started
    started = time.process_time()
    scores = study.perplexity(**settings)
    scoring = time.process_time() - started
    print(scores)
    print(f"CPU seconds: forward passes {forward:.1f}, scoring {scoring:.1f}. Ratio {scoring / forward:.2f}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
