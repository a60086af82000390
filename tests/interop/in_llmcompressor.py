"""Runs in llm-compressor's environment: make some checkpoints, and read them with its own transformers."""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

job = json.load(sys.stdin)
folder, logits = Path(job["folder"]), {}
rows = Dataset.from_list([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in job["calibration"]])
tokenizer = AutoTokenizer.from_pretrained(folder / "original")
tokenizer.pad_token = tokenizer.eos_token
for name, settings in job["make"].items():
    model = AutoModelForCausalLM.from_pretrained(folder / "original")
    modifier = (GPTQModifier if name.startswith("gptq") else QuantizationModifier)(ignore=["lm_head"], **settings)
    oneshot(model=model, processor=tokenizer, recipe=[modifier], dataset=rows, num_calibration_samples=len(rows))
    model.save_pretrained(folder / name, save_compressed=True)
    tokenizer.save_pretrained(folder / name)
    # It expands 4-bit floats only to bfloat16.
    model = AutoModelForCausalLM.from_pretrained(folder / name, dtype="auto" if "FP4" in name else torch.float32)
    with torch.no_grad():
        logits[name] = model(input_ids=torch.tensor(job["ids"])).logits.float()
save_file(logits, folder / "logits.safetensors")
