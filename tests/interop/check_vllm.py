"""vLLM's own loaders make of a checkpoint the variant that was saved, exactly where `runs_in` says that it runs."""

import re

import pytest
from safetensors.torch import load_file

import qworkbench as qw
from qworkbench.layers.packed_linear import packed_layers
from qworkbench.models.linear import is_linear, weight_of
from qworkbench.models.structure.experts import is_expert
from tests.interop.tools import gap, run_in
from tests.interop.vllm_cases import CASES, RUN
from tests.support.helpers import plain_logits, study_of

SETTINGS = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "TORCHDYNAMO_DISABLE": "1"}
SETTINGS |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    folder, saves = tmp_path_factory.mktemp("vllm"), {}
    for name in (item.callspec.params["name"] for item in request.session.items if item.module is request.module):
        variant = study_of(CASES[name].model()).quantize(qw.Recipe(method="rtn", **CASES[name].settings))
        saves[name] = variant, variant.save(folder / name, format=CASES[name].format)
    run = [name for name in saves if CASES[name].family in RUN and "activations" not in CASES[name].settings]
    settings = SETTINGS | {"VLLM_CACHE_ROOT": str(folder / "cache")}
    run_in("VLLM_PYTHON", "in_vllm.py", folder, settings, read=[*saves], run=run)
    return folder, saves


def matrices(model):
    floats = {name: weight_of(module) for name, module in model.named_modules() if is_linear(module)}
    packed = {name: layer.quantized_weight().dequantize() for name, layer in packed_layers(model).items()}
    return {name: W.detach().float() for name, W in (floats | packed).items()}


def is_within(W, theirs):
    """vLLM joins layers, so ours may be any run of the rows of its. It holds scales in bfloat16."""
    if theirs.shape[1] != W.shape[1] or len(theirs) < len(W):
        return False
    start = int((theirs[: len(theirs) - len(W) + 1] - W[0]).norm(dim=1).argmin())
    return gap(theirs[start : start + len(W)], W) < 0.005


def fault(variant, folder, name):
    """In words, how what vLLM holds differs from the variant; or nothing."""
    if (error := folder / f"{name}.error").exists():
        return error.read_text()[-1500:]
    theirs = load_file(folder / f"{name}.safetensors")
    logits = theirs.pop("logits", None)
    for layer, W in matrices(variant.model).items():
        numbers = re.findall(r"\.(\d+)\.", layer)[: 1 + is_expert(layer)]  # of the block, and of the expert
        places = [matrix for key, matrix in theirs.items() if re.findall(r"\.(\d+)\.", key) == numbers]
        if variant.model.config.model_type == "llama4_text" and layer.endswith(("q_proj", "k_proj")):
            W = (
                W.unflatten(0, (-1, variant.model.config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
            )  # for its rope
        if is_expert(layer) and not layer.endswith("down_proj"):
            places = [place[-len(W) :] if layer.endswith(".up_proj") else place[: len(W)] for place in places]
        if not any(is_within(W, place) for place in places):
            return f"It does not hold the weights of {layer}."
    if logits is not None and (difference := gap(logits, plain_logits(variant.model))) > 0.02:  # it runs in bfloat16
        return f"Its logits differ by {difference:.1%}."
    return ""


@pytest.mark.parametrize("name", CASES)
def test_it_loads_the_variant_exactly_where_we_say_so(results, name):
    variant, saved = results[1][name]
    found = fault(variant, results[0], name)
    assert (not found, "vllm" in saved.runs_in) == (CASES[name].runs,) * 2, found
