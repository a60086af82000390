"""GPTQModel reads our GPTQ and AWQ checkpoints, and we read its."""

import pytest
import torch

import qworkbench as qw
from qworkbench.layers.packed_linear import packed_layers
from tests.interop.tools import SIZES, gap, their_logits
from tests.support.helpers import logits, study_of
from tests.support.tiny import save_tiny, tiny_model

OURS = {
    **{f"gptq-{bits}": ("llama", "gptq", {"bits": bits}) for bits in (2, 3, 4, 8)},
    "gptq-asymmetric": ("qwen2", "gptq", {"symmetric": False, "group_size": 32}),
    "gptq-mixed": ("llama", "gptq", {"skip": "0.self_attn.o_proj", "overrides": {"mlp": {"bits": 8}}}),
    "gptq-gpt2": ("gpt2", "gptq", {}),
    "awq": ("llama", "awq", {"method": "awq", "symmetric": False}),
    "awq-symmetric": ("qwen2", "awq", {"group_size": 64, "skip": "down_proj"}),
}
THEIRS = {
    "desc_act": {"bits": 4, "group_size": 64, "desc_act": True, "act_group_aware": False},
    "asymmetric-v1": {"bits": 2, "group_size": 32, "sym": False},
    "asymmetric-v2": {"bits": 3, "group_size": 128, "sym": False, "format": "gptq_v2"},
    "gemm": {"bits": 4, "group_size": 64, "sym": False, "quant_method": "awq", "format": "gemm"},
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, variants = tmp_path_factory.mktemp("gptqmodel"), {}
    save_tiny(folder / "original", dtype=torch.float16, **SIZES)
    for name, (family, format, settings) in OURS.items():
        variants[name] = study_of(tiny_model(family, dtype=torch.float16, **SIZES)).quantize(qw.Recipe(**settings))
        variants[name].save(folder / name, format=format)
    theirs = their_logits("GPTQMODEL_PYTHON", "in_gptqmodel.py", folder, make=THEIRS, read=[*OURS])
    return variants | {name: qw.load(folder / name, device="cpu") for name in THEIRS}, theirs


@pytest.mark.parametrize("name", [*OURS, *THEIRS])
def test_both_give_the_same_logits(results, name):
    variant, theirs = results[0][name], results[1][name]
    layers = packed_layers(variant.model).values()
    assert layers and all(layer.scheme.scattered == (name == "desc_act") for layer in layers)
    print(name, difference := gap(logits(variant.model), theirs))
    assert difference < 0.005  # it computes in float16
