"""Runs in GPTQModel's environment: make some checkpoints, and then read those and ours."""

import json
import os
import sys
from pathlib import Path

os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # on two cores it picks one, and then refuses to start
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # compiling would take minutes

import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from safetensors.torch import save_file

job = json.load(sys.stdin)
folder, logits = Path(job["folder"]), {}
rows = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in job["calibration"]]
for name, settings in job["make"].items():
    model = GPTQModel.load(str(folder / "original"), QuantizeConfig(**settings, device="cpu"))
    model.quantize(rows, backend=BACKEND.TORCH)
    model.save(str(folder / name))
for name in [*job["make"], *job["read"]]:
    # Its plain torch kernels: the others are built with a C++ compiler as they are loaded.
    model = GPTQModel.load(str(folder / name), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16)
    with torch.no_grad():
        logits[name] = model(input_ids=torch.tensor(job["ids"])).logits.float()
save_file(logits, folder / "logits.safetensors")
