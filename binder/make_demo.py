"""Compute the study that demo.ipynb opens. On the way, the model and the text are fetched, and the kernels compiled."""

from pathlib import Path

import qworkbench as qw

study = qw.Study("HuggingFaceTB/SmolLM2-135M-Instruct")
study.calibrate("wikitext2")  # asked for by name, so that a build which cannot fetch it stops here
study.calibrate(samples=32, seq_len=64)
study.activations()

study.quantize(qw.Recipe(method="rtn"), name="nearest")
study.layer_errors()
print(study.perplexity(seq_len=128, windows=8))
replies = study.chat("Why is the sky blue?", max_new_tokens=64)
study.tokens(replies["original"])
study.sensitivity()
print(study.save(Path(__file__).with_name("demo-study"), overwrite=True))
