"""Task files for lm-eval, with questions on disk, so that nothing is fetched."""

import json
import random
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import yaml

WORDS = ["river", "a", "stone", "the", "window", "of", "light", "engine", "and", "paper", "garden", "in"]
CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "{{question}}",
    "doc_to_choice": "choices",
    "doc_to_target": "label",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}


def questions(count, seed=0):
    draw = random.Random(seed)
    return [
        {"question": " ".join(draw.sample(WORDS, 5)), "choices": draw.sample(WORDS, 3), "label": draw.randrange(3)}
        for _ in range(count)
    ]


def write_task(folder, name, rows, **settings):
    """A multiple-choice task, unless `settings` has another `output_type`."""
    data, file = Path(folder) / f"{name}.jsonl", Path(folder) / f"{name}.yaml"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    file.write_text(
        yaml.safe_dump({"task": name, **source, **({} if "output_type" in settings else CHOICE), **settings})
    )
    return file


@contextmanager
def offline(cache):
    """`datasets` neither asks the hub nor writes to the user's cache."""
    from datasets import config

    with mock.patch.multiple(config, HF_HUB_OFFLINE=True, HF_DATASETS_CACHE=Path(cache)):
        yield


def run_a_task(study, variant):
    with TemporaryDirectory() as folder, offline(folder):
        return study.tasks(variant, tasks=write_task(folder, "quiz", questions(4)))
