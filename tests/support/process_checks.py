"""Run by two processes at once: what they make together against what each makes alone."""

import pytest
import torch

import qworkbench as qw
from qworkbench.hardware.process_group import joining
from tests.support.families import family_model
from tests.support.helpers import logits, study_of

RECIPES = [
    ("llama", {"head_bits": 8}),
    ("llama", {"method": "guided+descent", "sweeps": 1, "symmetric": False}),
    ("llama", {"method": "awq+gptq", "grid": "nvfp4"}),
    ("llama", {"method": "smoothquant", "activations": "int8", "static_activations": True}),
    ("llama", {"method": "omniquant", "steps": 4}),
    ("llama", {"target_bits": 4}),
    ("mixtral", {}),
]


def results():
    for family, settings in RECIPES:
        study = study_of(family_model(family))
        variant = study.quantize(qw.Recipe(**settings))
        yield logits(variant.model), study.perplexity(windows=15)


if __name__ == "__main__":
    alone = list(results())
    with joining("cpu") as process_group:
        for recipe, (_, expected), (ours, found) in zip(RECIPES, alone, results(), strict=True):
            assert torch.equal(ours, process_group.from_member(ours)), recipe  # both hold the same model
            assert found.protocol == expected.protocol
            assert found["original"].window_loss == pytest.approx(expected["original"].window_loss)
            kl, expected_kl = ([*scores.values()][1].kl for scores in (found, expected))
            assert kl == pytest.approx(expected_kl, rel=0.1), (recipe, kl, expected_kl)
    print("passed")
