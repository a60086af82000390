"""lm-eval is written as a program: it seeds the global generators, draws bars and prints. This keeps that in."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib import import_module
from unittest.mock import patch

import numpy as np
import torch
from tqdm import tqdm

from qworkbench.inference.harness import harness_warnings

WITH_BARS = ("lm_eval.api.model", "lm_eval.api.task", "lm_eval.models.huggingface")  # no setting turns theirs off
PYTHON_SEED, SEED = 0, 1234  # the harness's defaults


@contextmanager
def isolated() -> Iterator[list[str]]:
    """Yields the list of the harness's warnings. Whatever a task's own code prints goes to standard error."""
    import datasets

    with ExitStack() as stack:
        warnings = stack.enter_context(harness_warnings())
        stack.enter_context(redirect_stdout(sys.stderr))
        for module in WITH_BARS:
            stack.enter_context(patch.object(import_module(module), "tqdm", _no_bar))
        if datasets.is_progress_bar_enabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        stack.enter_context(_seeded())
        yield warnings


def _no_bar(*args: object, **options: object) -> tqdm:
    return tqdm(*args, **options | {"disable": True})  # type: ignore[call-overload]


@contextmanager
def _seeded() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        random.seed(PYTHON_SEED)
        np.random.seed(SEED)
        torch.manual_seed(SEED)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
