"""Heavy use of a workbench, and what its kernel holds. A browser test and a benchmark run these in a live kernel."""

import gc
import json
import traceback
from pathlib import Path

import psutil
import torch
from ipywidgets.widgets.widget import _instances as live_widgets

import qworkbench as qw
from qworkbench.core.progress import silent
from qworkbench.hardware.devices import release_memory
from qworkbench.study.variant import Variant
from tests.widgets.driving import click, settle

VIEWS = ("Playground", "Microscope", "GPTQ", "Budget", "Sensitivity")


def churn(workbench, selections, variants):
    """It ends on the same selection whatever the counts, so that the same things are cached."""
    settle()
    study = workbench.study
    layers = list(study.structure.layers)[:14]
    click(workbench, "Diagnose")
    for made in range(variants):
        variant = study.quantize(qw.Recipe(method="rtn", bits=3 + made % 2), progress=silent)
        study.chat("Hello", variant, max_new_tokens=3, progress=silent)
        study.tokens("A class is a type.", variant)
        for left in range(selections // variants):
            click(workbench, VIEWS[left % len(VIEWS)])
            study.select(layer=layers[(5 * made + left) % len(layers)])
            settle()
        click(workbench, "Tokens")
        study.remove(variant)
    click(workbench, "Microscope")
    for layer in layers[:7]:
        study.select(layer=layer)
        settle()
    study.autosave().write()  # it holds the views' last results until its next write, which is up to a second away


def footprint():
    release_memory()
    things = gc.get_objects()
    tensors = [thing for thing in things if issubclass(type(thing), torch.Tensor) and not thing.is_meta]
    return {
        "widgets": len(live_widgets),
        "variants": sum(type(thing) is Variant for thing in things),
        "tensor_bytes": sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()),
        "resident": psutil.Process().memory_info().rss,
    }


def before_and_after(workbench, path, variants):
    """To a file, since Jupyter drops what a cell prints amid so many messages."""
    try:
        churn(workbench, selections=10, variants=2)  # fills the caches, which are bounded
        found = {"before": footprint()}
        churn(workbench, selections=5 * variants, variants=variants)
        found["after"] = footprint()
    except Exception:
        found = {"error": traceback.format_exc()}
    Path(f"{path}.part").write_text(json.dumps(found))
    Path(f"{path}.part").rename(path)
