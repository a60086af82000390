"""The scales with which LightLLM holds its KV cache in FP8, in the JSON that it reads."""

import json
from typing import Any

import torch
from transformers import DynamicCache

from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.calibration_set import Calibration
from qworkbench.grids.common.activations import LARGEST
from qworkbench.inference.decoder import cache_argument
from qworkbench.models.finite import finite
from qworkbench.models.structure.catcher import batches


@torch.no_grad()
def cache_scales(model: Any, calibration: Calibration, per_head: bool, report: OnProgress) -> bytes:
    """A row for each block: its keys' scales, and then its values'. Each reaches the mean of the samples' peaks."""
    peaks, all_ids = [], batches(calibration.windows, model.device)
    for done, ids in enumerate(all_ids):
        report(Progress("Calibrating the KV cache", done, len(all_ids), "batches"))
        cache = DynamicCache()
        model(input_ids=ids, use_cache=True, logits_to_keep=1, **{cache_argument(model): cache})
        blocks = [torch.stack([layer.keys, layer.values]) for layer in cache.layers]
        peaks.append(torch.stack([both.abs().amax((-2, -1)).float().cpu() for both in blocks]))
    found = finite(torch.cat(peaks, 2), "The KV cache")  # (blocks, 2, samples, heads)
    scales = (found if per_head else found.amax(-1, keepdim=True)).mean(2).flatten(1) / LARGEST["fp8"]
    record = {
        "version": "1.0",
        "architectures": type(model).__name__,
        "quant_type": "per_head" if per_head else "per_tensor",
        "qmin": -LARGEST["fp8"],
        "qmax": LARGEST["fp8"],
        "num_layers": len(found),
        "num_head": found.shape[-1],
        "scales_shape": list(scales.shape),
        "scales": scales.tolist(),
    }
    return (json.dumps(record, indent=2) + "\n").encode()
