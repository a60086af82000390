"""Compute the study that demo.ipynb opens. On the way, the model is fetched, and the kernels compiled."""

from pathlib import Path

import qworkbench as qw

study = qw.Study("HuggingFaceTB/SmolLM2-135M-Instruct")
study.calibrate(samples=32, seq_len=64)
study.activations(8)

study.quantize(qw.Recipe(method="rtn"), name="nearest")
print(study.scorecard(brief=True))
study.layer_errors()
print(study.perplexity(seq_len=128, windows=8))
replies = study.chat("Why is the sky blue?", max_new_tokens=64)
study.tokens(replies["original"].text)
study.sensitivity(windows=8, seq_len=48)  # short, so that the demo has room to measure more
print(study.save(Path(__file__).with_name("demo-study"), overwrite=True))
