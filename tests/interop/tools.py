"""Where the other tools are, and how to have one of them make or read checkpoints."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.helpers import random_ids

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.05}


def found(variable):
    if not Path(os.environ.get(variable) or "/nowhere").exists():
        pytest.fail(f"{variable} does not name anything here. Run these checks with `make interop`.")
    return Path(os.environ[variable]).absolute()


def execute(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace", **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done


def run_in(variable, script, folder, settings=None, **job):
    """Run a script in the tool's own Python, with `settings` in its environment."""
    job |= {"folder": str(folder), "ids": random_ids().tolist(), "calibration": random_ids(16, 64, seed=1).tolist()}
    environment = {**os.environ, "PYTHONPATH": "", "HF_HUB_OFFLINE": "1", **(settings or {})}
    execute(found(variable), Path(__file__).with_name(script), input=json.dumps(job), cwd=folder, env=environment)


def their_logits(variable, script, folder, **job):
    """The script gives logits for `random_ids()`, by the name of each checkpoint."""
    run_in(variable, script, folder, **job)
    return load_file(folder / "logits.safetensors")


def gap(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())
