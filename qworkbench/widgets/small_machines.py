"""Fit the widgets to a container: no more threads than it has cores, and less work by default if it is small."""

import math
import os
from typing import Any

import ipywidgets as widgets
import torch

from qworkbench.core.display import size
from qworkbench.hardware.containers import SMALL_MEMORY, container_limits, is_short_of_memory
from qworkbench.hardware.devices import release_memory
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.controls import descendants

SMALL_CORES = 1
SMALL_CALIBRATION, SMALL_TOKENS = {"samples": 32, "seq_len": 64}, 2048

# By step and label. With these, no step takes much over a minute for a 135M model on one core.
SMALL_DEFAULTS: dict[str, dict[str, Any]] = {
    "Calibrate": {"Samples": SMALL_CALIBRATION["samples"], "Sample length": SMALL_CALIBRATION["seq_len"]},
    "Quantize": {"Tokens to use": SMALL_TOKENS},
    "Scorecard": {"Depth": "Brief"},
    "Perplexity": {"Window": 128},
    "Chat": {"Longest reply": 64},
    "Speed": {"Tokens in-out": "32-32"},
    "Budget": {"Recipe": "fast"},
}


def fit_threads() -> None:
    """Threads beyond a container's quota only wait for each other. A number that the user has set is kept."""
    cores = container_limits().cores
    if cores and "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > math.ceil(cores):
        torch.set_num_threads(math.ceil(cores))


def fit_defaults(panel: widgets.Widget, step: str) -> None:
    """A menu that lacks the small value has nothing as large, since the model's context is shorter still."""
    defaults = SMALL_DEFAULTS.get(step, {}) if is_small() else {}
    for control in descendants(panel):
        if (value := defaults.get(getattr(control, "description", ""))) is not None:
            options = [each[1] if isinstance(each, tuple) else each for each in getattr(control, "options", [value])]
            if value in options:
                control.value = value


def make_room(study: Study | None) -> None:
    """Where memory is short, a task should not start on top of what the last one left behind.

    The study's models let go of their caches too, so their next turn in a chat reads the conversation again.
    """
    if is_short_of_memory():
        if study is not None:
            study.cache.clear()
            for loaded in study.models().values():
                loaded.kept.clear()
        release_memory()


def describe_limits() -> str:
    """A badge that says why the defaults are small, or nothing."""
    limits = container_limits()
    cores = limits.cores and f"{limits.cores:g} core{'s' * (limits.cores != 1)}"
    facts = " and ".join(each for each in (cores, limits.memory and size(limits.memory)) if each)
    return markup.badge(f"small defaults, for {facts}") if is_small() else ""


def is_small() -> bool:
    limits = container_limits()
    return (limits.memory or math.inf) <= SMALL_MEMORY or (limits.cores or math.inf) <= SMALL_CORES
