"""llama.cpp computes with each of GGUF's types what we do."""

import numpy as np
import pytest
import torch

import qworkbench as qw
from qworkbench.formats.gguf.blocks import gguf_grids
from tests.interop.tools import execute, found, gap
from tests.support.helpers import logits, study_of


@pytest.fixture(scope="module")
def study():
    return study_of(hidden_size=256, intermediate_size=256, num_hidden_layers=1, initializer_range=0.05)


@pytest.mark.parametrize("grid", gguf_grids())
def test_its_logits_are_ours(grid, study, tmp_path):
    variant = study.quantize(qw.Recipe(grid=grid, head_grid=grid, embedding_grid=grid))
    file = variant.save(tmp_path / "out").path / "model.gguf"
    options = ["-p", "It was a bright cold day", "-t", 1, "--save-logits", "--logits-output-dir", tmp_path]
    execute(found("LLAMA_CPP") / "llama-debug", "-m", file, *options, input="")
    ids = torch.from_numpy(np.fromfile(tmp_path / "llamacpp-model-tokens.bin", np.int32)).long()
    theirs = torch.from_numpy(np.fromfile(tmp_path / "llamacpp-model.bin", np.float32))
    assert gap(logits(variant.model, ids[None])[0, -1], theirs) < 0.04  # it rounds each layer's input to 8 bits
