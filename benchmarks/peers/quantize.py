"""Quantize with another tool, to symmetric integers in groups of 64, and leave what stock transformers can load.

    PYTHON benchmarks/peers/quantize.py TOOL MODEL WINDOWS.json OUT [--bits 4]

`quality.py` runs this. PYTHON is the tool's own environment, which `make interop` installs. WINDOWS.json holds the
calibration's token ids. OUT/cost.json gets the seconds, without loading and saving, and the peak memory until then.
"""

import argparse
import json
import os
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUP_SIZE = 64


class Job:
    def __init__(self, args: argparse.Namespace) -> None:
        self.model, self.bits, self.out = args.model, args.bits, str(args.out)
        self.windows = json.loads(args.windows.read_text())
        self.samples = [{"input_ids": window, "attention_mask": [1] * len(window)} for window in self.windows]
        self.tokenizer = AutoTokenizer.from_pretrained(args.model)
        self.cost: dict[str, float] = {}

    @contextmanager
    def timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        self.cost = {"seconds": time.perf_counter() - began, "peak_rss_mb": peak}


def llm_compressor(job: Job, awq: bool) -> None:
    """In float32, as ours runs: without bfloat16 instructions, the model's own dtype is several times slower."""
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier

    grid = QuantizationArgs(num_bits=job.bits, symmetric=True, group_size=GROUP_SIZE)
    layers = {"config_groups": {"blocks": QuantizationScheme(targets=["Linear"], weights=grid)}, "ignore": ["lm_head"]}
    if awq:
        # It pins memory for an accelerator even when there is none, and fails. Pinning changes no result.
        torch.Tensor.pin_memory = lambda tensor: tensor
    steps = [AWQModifier(), QuantizationModifier(**layers)] if awq else [GPTQModifier(**layers)]
    model, dataset = (
        AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32),
        Dataset.from_list(job.samples),
    )
    sizes = {"num_calibration_samples": len(job.windows), "max_seq_length": max(map(len, job.windows))}
    with job.timed():
        oneshot(model=model, processor=job.tokenizer, dataset=dataset, recipe=steps, **sizes)
    model.save_pretrained(job.out, save_compressed=True)


def autoround(job: Job, iterations: int) -> None:
    from auto_round import AutoRound

    model = AutoModelForCausalLM.from_pretrained(job.model)
    grid = {"bits": job.bits, "group_size": GROUP_SIZE, "sym": True}
    text = {"dataset": [torch.tensor([window]) for window in job.windows], "nsamples": len(job.windows)}
    tuning = {"iters": iterations, "lr": 0.005, "seqlen": len(job.windows[0])}  # the rate of both its presets
    tool = AutoRound(model, job.tokenizer, device_map="cpu", **grid, **text, **tuning)
    with job.timed():
        tool.quantize()
    tool.save_quantized(job.out, format="fake")  # the rounded weights, as floats


def gptqmodel(job: Job) -> None:
    """transformers needs GPTQModel itself to read its layout, so its own reader expands the weights here."""
    if (os.cpu_count() or 1) <= 2:  # there it chooses one worker, and needs two
        os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    tool = GPTQModel.load(job.model, QuantizeConfig(bits=job.bits, group_size=GROUP_SIZE, sym=True))
    with job.timed():
        tool.quantize(job.samples)
    plain = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    with TemporaryDirectory() as packed:
        tool.save(packed)
        reader = GPTQModel.load(packed, backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)
        layers = {name: layer for name, layer in reader.model.named_modules() if hasattr(layer, "qweight")}
        assert layers, "GPTQModel packed no layer"
        for name, layer in layers.items():
            layer.scales = layer.scales.float()  # so that scale × code is not rounded again
            plain.get_submodule(name).weight.data.copy_(layer.dequantize_weight().T)
    plain.save_pretrained(job.out)


TOOLS = {
    "llm-compressor GPTQ": partial(llm_compressor, awq=False),
    "llm-compressor AWQ": partial(llm_compressor, awq=True),
    "GPTQModel": gptqmodel,
    "AutoRound light": partial(autoround, iterations=50),
    "AutoRound 200": partial(autoround, iterations=200),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tool", choices=TOOLS)
    parser.add_argument("model")
    parser.add_argument("windows", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--bits", type=int, default=4)
    args = parser.parse_args()
    job = Job(args)
    TOOLS[args.tool](job)
    (args.out / "cost.json").write_text(json.dumps(job.cost))


if __name__ == "__main__":
    main()
