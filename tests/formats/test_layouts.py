"""AWQ, compressed-tensors' floats and activations, our own layout, shards, and other tools' habits."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import qworkbench as qw
from qworkbench.formats.common import shards
from qworkbench.formats.common.format import FORMATS
from qworkbench.formats.compressed_tensors.activations import declared_rounding
from qworkbench.grids import GRIDS
from qworkbench.grids.common.packing import pack
from qworkbench.models.structure.blocks import Layer
from tests.formats.test_formats import edit, every_code_and_zero, read_gptq_by_hand
from tests.support.helpers import assert_same_weights, logits, plain_logits, study_of, weights
from tests.support.tiny import tiny_model

RTN = qw.Recipe(method="rtn", group_size=32)
LAYER = Layer("layer", "layer", 256, 64, conv1d=False)


def gap(found, expected):
    return float((found - expected).norm() / expected.norm())


def test_the_awq_layout_holds_every_code_and_zero_point():
    weight = every_code_and_zero(4)
    tensors = FORMATS["awq"].encode(weight)
    shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])
    codes, zeros = ((tensors[key][..., None] >> shifts & 15).flatten(1) for key in ("qweight", "qzeros"))
    by_hand = (codes - zeros.repeat_interleave(32, 0)) * tensors["scales"].float().repeat_interleave(32, 0)
    assert torch.equal(by_hand.T, weight.dequantize()) and tensors["scales"].dtype == torch.float16


@pytest.mark.parametrize(
    ("settings", "layout", "tolerance"),
    [
        ({"grid": "fp8"}, "naive-quantized", 1e-5),
        ({"grid": "nvfp4"}, "nvfp4-pack-quantized", 0.02),  # its reader expands these in bfloat16
        ({"grid": "mxfp4"}, "mxfp4-pack-quantized", 0.02),
        ({"overrides": {"mlp": {"grid": "fp8"}}}, "mixed-precision", 1e-5),
        ({"grid": "fp8", "activations": "fp8"}, "float-quantized", 0.02),
        ({"grid": "fp8", "activations": "fp8", "static_activations": True}, "float-quantized", 0.02),
        ({"bits": 8, "activations": "int8"}, "int-quantized", 0.04),  # it divides by 127.5, where vLLM and we use 127
        ({"bits": 8, "activations": "int8", "static_activations": True}, "int-quantized", 0.01),
        ({"bits": 4, "activations": "int8"}, "pack-quantized", 0.04),
    ],
    ids=str,
)
def test_stock_transformers_reads_floats_and_rounded_activations(study, settings, layout, tolerance, tmp_path):
    variant = study.quantize(qw.Recipe(method="rtn", **settings))
    saved = variant.save(tmp_path / "out")
    assert json.loads((saved.path / "config.json").read_text())["quantization_config"]["format"] == layout
    # Its reader expands 4-bit floats to bfloat16, and so stops at a float32 model unless it is given that dtype.
    assert saved.kind == "packed" and bool(saved.notices) == ("transformers" not in saved.runs_in) == ("fp4" in layout)
    dtype = torch.bfloat16 if "fp4" in layout else torch.float32
    stock = AutoModelForCausalLM.from_pretrained(saved.path, dtype=dtype)
    assert gap(logits(stock), plain_logits(variant.model)) < tolerance
    again = qw.load(saved.path, device="cpu")
    assert_same_weights(again, variant)
    assert gap(logits(again.model), logits(variant.model)) < 1e-3 and again.bytes == variant.bytes


@pytest.mark.parametrize(
    "settings",
    [
        {"type": "int", "num_bits": 8, "symmetric": False, "strategy": "token", "dynamic": True},
        {"type": "int", "num_bits": 8, "symmetric": False, "strategy": "tensor"},
        {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "dynamic": True},
        {"type": "float", "num_bits": 8, "strategy": "group", "group_size": 16, "dynamic": True},
        {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": True},
        "NVFP4",
        "MXFP4",
    ],
    ids=str,
)
def test_activations_that_other_tools_declare_are_rounded_by_their_own_rule(settings):
    from compressed_tensors.quantization import QuantizationArgs, QuantizationStatus, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    preset = isinstance(settings, str)
    args = preset_name_to_scheme(settings, ["Linear"]).input_activations if preset else QuantizationArgs(**settings)
    tensors = {"input_scale": torch.tensor([0.02]), "input_zero_point": torch.tensor([-9], dtype=torch.int8)}
    tensors |= {"input_global_scale": torch.tensor([700.0])} if settings == "NVFP4" else {}
    module = torch.nn.Module()
    vars(module).update(tensors, quantization_status=QuantizationStatus.COMPRESSED)
    x = torch.randn(2, 9, 64, generator=torch.Generator().manual_seed(0))
    theirs, ours = (
        forward_quantize(module, x, "input", args),
        declared_rounding(args.model_dump(mode="json"), tensors, 64)(x),
    )
    assert gap(ours, theirs) < 0.2 * gap(x, theirs)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(("llama", {"grid": grid}) for grid in GRIDS if not GRIDS[grid].super_block),
        ("llama", {"method": "hqq", "bits": 3, "embedding_bits": 5}),
        ("qwen2", {"method": "quarot", "online_rotations": True, "activations": "int4", "kv_cache": "int4"}),
        ("llama", {"method": "quarot+float", "online_rotations": True}),
        ("gpt2", {"bits": 5, "head_bits": 6, "activations": "int8", "static_activations": True}),
    ],
    ids=str,
)
def test_our_own_layout_holds_every_variant_and_transformers_refuses_it(family, settings, tmp_path):
    variant = study_of(tiny_model(family, dtype=torch.bfloat16)).quantize(qw.Recipe(**{"method": "rtn"} | settings))
    saved = variant.save(tmp_path / "out", format="qworkbench" if "grid" in settings else None)
    again = qw.load(saved.path, device="cpu")
    assert (saved.format, again.kind, again.bytes) == ("qworkbench", variant.kind, variant.bytes)
    torch.testing.assert_close(logits(again.model), logits(variant.model))
    with pytest.raises(OSError, match="no file named"):
        AutoModelForCausalLM.from_pretrained(saved.path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit(f / "config.json", '"version": 2', '"version": 3'), "version 3 of our layout.*Upgrade"),
        (lambda f: edit(f / "config.json", '"grid": "int"', '"grid": "fp4"'), "stand for no level"),
        (lambda f: edit(f / "config.json", '"group_size": 32', '"group_size": 24'), "do not divide"),
        (lambda f: (f / "simulation.json").unlink(), r"no file simulation\.json"),
        (lambda f: edit(f / "simulation.json", '"Rounding"', '"Path"'), r"simulation\.json is damaged"),
        (lambda f: edit(f / "simulation.json", '"int8"', '"words"'), r"simulation\.json is damaged"),
    ],
)
def test_a_damaged_checkpoint_of_our_own_is_refused(study, damage, message, tmp_path):
    folder = study.quantize(replace(RTN, kv_cache="int8")).save(tmp_path / "out").path
    damage(folder)
    with pytest.raises(qw.QWorkbenchError, match=message):
        qw.load(folder)


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq", "qworkbench", "dense"])
def test_a_model_larger_than_a_shard_is_written_in_several(format, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    variant = study_of("qwen2", tie_word_embeddings=True).quantize(RTN)
    folder = variant.save(tmp_path / "out", format=format).path
    files = [load_file(path) for path in folder.glob("*.safetensors")]
    assert len(files) > 3 and all(len(file) == 1 or sum(t.nbytes for t in file.values()) <= 20_000 for file in files)
    torch.testing.assert_close(plain_logits(qw.load(folder, device="cpu").model), plain_logits(variant.model))
    if format in ("compressed-tensors", "dense"):
        torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(folder)), plain_logits(variant.model))


@pytest.mark.parametrize("name", ["../x.safetensors", "{outside}", "..\\x.safetensors", "weights.bin", 7])
def test_an_index_cannot_name_a_file_outside_its_folder_or_a_pickle(study, name, tmp_path):
    folder = (
        study.quantize(RTN)
        .save(
            tmp_path / "out",
        )
        .path
    )
    outside = (folder / "model.safetensors").rename(tmp_path / "x.safetensors")
    torch.save(load_file(outside), folder / "weights.bin")
    index = {
        "metadata": {},
        "weight_map": dict.fromkeys(load_file(outside), outside.as_posix() if name == "{outside}" else name),
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(qw.QWorkbenchError, match=r"not a file in its own folder|no safetensors file"):
        qw.load(folder)


def as_autogptq_leaves_it(folder):
    """Scattered groups, the last of them short; biases of zeros; its own file name; and nothing in config.json."""
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [key.removesuffix(".g_idx") for key in tensors if key.endswith(".g_idx")]:
        tensors[f"{name}.g_idx"] = (torch.randperm(len(tensors[f"{name}.g_idx"]), generator=generator) // 48).int()
        tensors[f"{name}.bias"] = torch.zeros(tensors[f"{name}.scales"].shape[1])
    save_file(tensors, folder / "gptq_model-4bit-48g.safetensors")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 48, "desc_act": true, "sym": true}')
    for name in ("model.safetensors", "qworkbench.json", "recipe.json"):
        (folder / name).unlink()
    return tensors


def test_scattered_groups_are_read_run_kept_and_saved_again(study, tmp_path, recwarn):
    folder = study.quantize(RTN).save(tmp_path / "theirs", format="gptq").path
    tensors, name = as_autogptq_leaves_it(folder), "model.layers.1.mlp.down_proj"
    variant = study.add(qw.load(folder, device="cpu"))
    assert not [warning for warning in recwarn if "no place for" in str(warning.message)]
    own = {key: tensors[f"{name}.{key}"] for key in ("qweight", "qzeros", "scales", "g_idx")}
    W, x = read_gptq_by_hand(own, 4, "gptq"), torch.randn(3, 128, generator=torch.Generator().manual_seed(0))
    assert torch.equal(weights(variant)[name], W) and gap(variant.model.get_submodule(name)(x), x @ W.T) < 1e-3
    assert variant.chat("Hi", max_new_tokens=3).token_ids
    assert_same_weights(qw.Study.open(study.save(tmp_path / "study")).variants["theirs"], variant)
    for format in (None, "qworkbench"):
        assert_same_weights(qw.load(variant.save(tmp_path / str(format), format=format).path), variant)
    with pytest.raises(qw.QWorkbenchError, match="scattered by desc_act"):
        variant.save(tmp_path / "no", format="compressed-tensors")


def test_gptqmodels_first_version_borrows_between_zero_points():
    weight = every_code_and_zero(4)
    tensors = FORMATS["gptq"].encode(weight)
    tensors["qzeros"] -= 0x11111111
    config = {"bits": 4, "group_size": 32, "sym": False, "meta": {"quantizer": ["gptqmodel:7.7.0"]}}
    assert torch.equal(FORMATS["gptq"].decode(LAYER, tensors, config).dequantize(), weight.dequantize())


def test_compressed_tensors_older_packing_and_group_index_are_read():
    weight, groups = every_code_and_zero(3, symmetric=True), torch.arange(64) % 2
    scales = torch.arange(1.0, 513).view(256, 2)
    words = pack(torch.nn.functional.pad(weight.codes, (0, 6)).view(-1, 10), 3).view(256, 7)
    config = {"config_groups": {"a": {"targets": ["re:lay.*"], "weights": {"num_bits": 3, "group_size": 32}}}}
    tensors = {"weight_packed": words, "weight_scale": scales, "weight_g_idx": groups}
    found = FORMATS["compressed-tensors"].decode(LAYER, tensors, config).dequantize()
    assert torch.equal(found, (weight.codes - 4.0) * scales[:, groups])


@pytest.mark.parametrize("format", ["qworkbench", "gptq"])
def test_layers_that_share_one_order_of_columns_are_saved(study, format, tmp_path):
    variant = study.quantize(qw.Recipe(method="gptq", group_size=32, static_groups=False))
    assert_same_weights(qw.load(variant.save(tmp_path / "out", format=format).path), variant)
