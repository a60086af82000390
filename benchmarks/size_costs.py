"""What a size costs in time beside the plain default, and what sizes for transformers and vLLM gain on it.

    OMP_NUM_THREADS=1 python benchmarks/size_costs.py

Seconds are of the processor. The integer sizes are those of the plain default's own weight file.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM

import qworkbench as qw
from qworkbench.study.variant import Variant

VOCABULARY = "Quantizing the vocabulary"  # its second report comes once the head's Hessian is there


@torch.no_grad()
def gap_in_transformers(variant: Variant, folder: Path, ids: torch.Tensor) -> float:
    theirs, ours = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits,
        variant.model(ids).logits,
    )
    return float((theirs - ours).norm() / ours.norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the checkpoints")
    args = parser.parse_args()
    study, seconds = qw.Study(args.model, device="cpu"), {}
    ids = torch.tensor([study.calibrate().windows[0][:64]])

    def timed(name: str, recipe: qw.Recipe) -> Variant:
        """A first size pays for what all sizes share, before its first block."""
        began, job = time.process_time(), study.start(recipe, name=name)
        marks: list[float] = []
        job.run(progress=lambda event: marks.append(time.process_time()) if event.task == VOCABULARY else None)
        seconds[name] = time.process_time() - began
        shared = f"; {(time.process_time() - marks[1]) / seconds['plain']:.2f} without what is shared" if marks else ""
        print(f"{name}: {seconds[name]:.0f} s, {seconds[name] / seconds['plain']:.2f} of plain{shared}", flush=True)
        return study.variants[name]

    with TemporaryDirectory() as temporary:
        folder = args.keep or Path(temporary)
        ceiling = timed("plain", qw.Recipe()).save(folder / "plain").weight_bytes
        study.remove(timed("IQ4_XS", qw.Recipe(size="IQ4_XS")))
        for runtime in ("transformers", "vllm"):
            variant = timed(runtime, qw.Recipe(size=ceiling, runtime=runtime))
            saved = variant.save(folder / runtime)
            gap = gap_in_transformers(variant, saved.path, ids)
            print(f"  {saved.weight_bytes:,} of {ceiling:,} bytes; in transformers, logits differ by {gap:.1e}")
    print(study.perplexity(text="wikitext2", seq_len=512, windows=8))


if __name__ == "__main__":
    main()
