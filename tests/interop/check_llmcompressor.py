"""We read llm-compressor's checkpoints as its own transformers does."""

import pytest
import torch

import qworkbench as qw
from qworkbench.layers.packed_linear import packed_layers
from tests.interop.tools import SIZES, gap, their_logits
from tests.support.helpers import logits
from tests.support.tiny import save_tiny, tiny_model

MIXED = {
    "attention": {"targets": ["re:.*self_attn.*"], "weights": {"num_bits": 8, "strategy": "channel"}},
    "mlp": {"targets": ["re:.*mlp.*"], "weights": {"num_bits": 3, "symmetric": False, "group_size": 64}},
}
# With how near the two have to be, as a share of what quantizing changed. A rounded activation that falls the other
# way changes all that follows it, so where they are rounded, only the size of the change can be compared.
SCHEMES = {"W4A16_ASYM": 0.01, "NVFP4A16": 0.15, "MXFP4A16": 0.15, "FP8": None, "FP8_DYNAMIC": None}
SCHEMES |= {"FP8_BLOCK": None, "W8A8": None, "NVFP4": None}
MAKE = {name: {"targets": "Linear", "scheme": name} for name in SCHEMES}
MAKE |= {"gptq-W4A16": {"targets": "Linear", "scheme": "W4A16"}, "mixed": {"config_groups": MIXED}}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llmcompressor")
    save_tiny(folder / "original", dtype=torch.bfloat16, **SIZES)
    return folder, their_logits("LLMCOMPRESSOR_PYTHON", "in_llmcompressor.py", folder, make=MAKE)


@pytest.mark.parametrize("name", MAKE)
def test_both_give_the_same_logits(results, name):
    model, theirs = qw.load(results[0] / name, device="cpu").model, results[1][name]
    ours, original = logits(model), logits(tiny_model(dtype=torch.bfloat16, **SIZES).float())
    print(name, gap(ours, theirs), gap(ours, original), gap(theirs, original))
    assert len(packed_layers(model)) == 14 and gap(ours, original) == pytest.approx(gap(theirs, original), rel=0.05)
    assert gap(ours, theirs) < (SCHEMES.get(name, 0.01) or 1) * gap(theirs, original)
