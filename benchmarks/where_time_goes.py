"""Profile a recipe on a few blocks, and say what share of its time each kind of work takes.

python benchmarks/where_time_goes.py [NAMED RECIPE]
"""

import sys
from collections import Counter

import torch

import qworkbench as qw

BLOCKS = 3
KINDS = {
    "matrix products": ("aten::mm", "aten::addmm", "aten::bmm", "aten::addmv"),
    "attention": ("aten::_scaled_dot_product",),
    "factoring and triangular solves": ("aten::linalg",),
    "copies and casts": ("aten::copy_", "aten::cat", "aten::index"),
}


def main() -> None:
    study = qw.Study("HuggingFaceTB/SmolLM2-135M-Instruct")
    study.calibrate("wikitext2")
    job = study.start(qw.Recipe.named(sys.argv[1] if sys.argv[1:] else "default", group_size=64))
    job.step()
    with torch.profiler.profile() as profile:
        for _ in range(BLOCKS):
            job.step()

    times: Counter[str] = Counter()
    for event in profile.key_averages():
        kind = next((kind for kind, names in KINDS.items() if event.key.startswith(names)), "element-wise work")
        times[kind] += event.self_cpu_time_total
    for kind, time in times.most_common():
        print(f"{time / times.total():4.0%} {kind}")


if __name__ == "__main__":
    main()
