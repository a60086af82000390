"""What each format holds, read back by us and by readers that are not ours."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import qworkbench as qw
from qworkbench.formats.common.format import FORMATS
from qworkbench.grids.common.qparams import QParams, QuantizedWeight
from qworkbench.grids.common.scheme import Scheme
from tests.support.helpers import assert_same_weights, logits, plain_logits, random_ids, study_of, weights
from tests.support.tiny import tiny_model

MIXED = qw.Recipe(
    skip=["layers.0.self_attn.o_proj"], overrides={"mlp": {"bits": 3, "group_size": 32}, "down_proj": {"bits": 8}}
)


def every_code_and_zero(bits, symmetric=False):
    count = torch.arange(256 * 64)
    codes = ((count + count // 64) % 2**bits).to(torch.uint8).view(256, 64)
    zeros = None if symmetric else ((count[:512] // 2) % 2**bits).to(torch.uint8).view(256, 2)
    return QuantizedWeight(codes, QParams(Scheme(bits, 32, symmetric), torch.full((256, 2), -0.5), zeros))


def read_gptq_by_hand(tensors, bits, version):
    """The layout from its description, in Python's integers. Returns (outputs, inputs)."""

    def fields(words):
        stream = int.from_bytes(words.contiguous().numpy().tobytes(), "little")
        return [stream >> (i * bits) & (2**bits - 1) for i in range(len(words) * 32 // bits)]

    codes = torch.tensor([fields(column) for column in tensors["qweight"].T])
    zeros = torch.tensor([fields(row) for row in tensors["qzeros"]]) + (1 if version == "gptq" else 0)
    groups = tensors["g_idx"].long()
    return (codes - zeros[groups].T) * tensors["scales"].float()[groups].T


@pytest.mark.parametrize("bits", range(2, 9))
def test_compressed_tensors_own_unpacker_reads_every_code_and_zero_point(bits):
    from compressed_tensors.compressors import unpack_from_int32

    weight = every_code_and_zero(bits)
    tensors, middle = FORMATS["compressed-tensors"].encode(weight), 2 ** (bits - 1)
    codes = unpack_from_int32(tensors["weight_packed"], bits, weight.codes.shape)
    zeros = unpack_from_int32(tensors["weight_zero_point"], bits, weight.qparams.zeros.shape, packed_dim=0)
    assert torch.equal(codes.int() + middle, weight.codes.int())
    assert torch.equal(zeros.int() + middle, weight.qparams.zeros.int())


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
def test_the_gptq_layout_holds_every_code_and_zero_point(bits, symmetric):
    weight = every_code_and_zero(bits, symmetric)
    tensors = FORMATS["gptq"].encode(weight)
    assert torch.equal(read_gptq_by_hand(tensors, bits, "gptq" if symmetric else "gptq_v2"), weight.dequantize())
    if (bits, symmetric) == (4, True):
        assert (tensors["qzeros"] == 0x77777777).all()


@pytest.mark.parametrize(
    "recipe",
    [
        *(qw.Recipe(bits=bits, group_size=32, symmetric=bits % 2 == 0) for bits in range(2, 9)),
        qw.Recipe(bits=3, group_size="channel"),
        MIXED,
    ],
    ids=repr,
)
def test_stock_transformers_reads_what_was_measured(recipe, tmp_path):
    variant = study_of("qwen2", tie_word_embeddings=True).quantize(recipe)
    folder = variant.save(tmp_path / "out").path
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(folder)), plain_logits(variant.model))
    assert torch.equal(logits(qw.load(folder, device="cpu").model), logits(variant.model))


@pytest.mark.parametrize("act_order", [True, False])
@pytest.mark.parametrize("group_size", [32, "channel"])
@pytest.mark.parametrize("symmetric", [True, False])
def test_order_groups_and_symmetry_survive_a_reload(act_order, group_size, symmetric, tmp_path):
    model = tiny_model()
    model.model.layers[0].input_layernorm.weight.data *= torch.linspace(0.1, 5, 64)
    recipe = qw.Recipe(method="gptq", act_order=act_order, group_size=group_size, symmetric=symmetric)
    variant = study_of(model).quantize(recipe)
    for format in ("gptq", "compressed-tensors"):
        reloaded = qw.load(variant.save(tmp_path / format, format=format).path)
        assert_same_weights(reloaded, variant)
        assert reloaded.bits_per_weight == variant.bits_per_weight
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "compressed-tensors")
    torch.testing.assert_close(logits(stock), plain_logits(variant.model))


@pytest.mark.parametrize("symmetric", [True, False])
def test_gpt2_is_saved_with_groups_along_its_inputs(symmetric, tmp_path):
    study = study_of("gpt2")
    recipe = qw.Recipe(
        method="rtn", bits=8, group_size=32, symmetric=symmetric, skip="h.0.mlp", overrides={"c_fc": {"bits": 3}}
    )
    variant = study.quantize(recipe)
    with pytest.warns(qw.QWorkbenchWarning, match="GPTQ layout"):
        saved = variant.save(tmp_path / "out")
    assert torch.equal(logits(qw.load(saved.path, device="cpu").model), logits(variant.model))

    name, config = "transformer.h.1.attn.c_proj", json.loads((saved.path / "quantize_config.json").read_text())
    tensors = load_file(saved.path / "model.safetensors")
    own = {key: tensors[f"{name}.{key}"] for key in ("qweight", "qzeros", "scales", "g_idx")}
    by_hand = read_gptq_by_hand(own, config["bits"], config["checkpoint_format"])
    assert own["scales"].dtype == torch.float16
    torch.testing.assert_close(by_hand, study.model.get_submodule(name).weight.T, rtol=0, atol=3e-3)

    dense = AutoModelForCausalLM.from_pretrained(variant.save(tmp_path / "dense", format="dense").path)
    torch.testing.assert_close(logits(dense), plain_logits(variant.model))
    with pytest.raises(qw.QWorkbenchError, match=r"Conv1D.*'gptq'"):
        variant.save(tmp_path / "no", format="compressed-tensors")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_config_scales_and_floats_agree_on_the_sources_dtype(dtype, tmp_path):
    folder = study_of(tiny_model("qwen2").to(dtype)).quantize().save(tmp_path / "out").path
    assert {t.dtype for t in load_file(folder / "model.safetensors").values() if t.is_floating_point()} == {dtype}
    ids, mask = random_ids(2, 6), torch.tensor([[1] * 6, [0, 0, 0, 1, 1, 1]])
    for model in (AutoModelForCausalLM.from_pretrained(folder), qw.load(folder, device="cpu", dtype=dtype).model):
        assert model.dtype == dtype
        options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 1}
        output = model.generate(ids, attention_mask=mask, max_new_tokens=3, **options)
        assert torch.stack(output.logits).isfinite().all()


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "gguf"])
@pytest.mark.parametrize("symmetric", [True, False])
def test_each_output_says_what_it_is_and_is_the_size_that_was_planned(study, format, symmetric, tmp_path):
    bits = 4 if format == "awq" else 3
    recipe = qw.Recipe(bits=bits, group_size=32, symmetric=symmetric, skip="k_proj")
    plan, variant = study.plan(recipe, format=format), study.quantize(recipe)
    saved = variant.save(tmp_path / "out", format=format)
    assert sum(tensor.nbytes for tensor in load_file(*saved.path.glob("*.safetensors")).values()) == plan.bytes
    assert saved.bytes == sum(path.stat().st_size for path in saved.path.iterdir())
    assert variant.bits_per_weight == plan.bits_per_weight == bits + (32 + (0 if symmetric else bits)) / 32

    kind, reloaded = "simulated" if format == "dense" else "packed", qw.load(saved.path)
    assert saved.kind == reloaded.kind == json.loads((saved.path / "qworkbench.json").read_text())["kind"] == kind
    assert kind in repr(saved) and kind in repr(reloaded)


@pytest.mark.parametrize("format", FORMATS)
def test_zero_and_tiny_weights_survive_a_reload(format, tmp_path):
    model = tiny_model().bfloat16()
    W = model.model.layers[0].mlp.up_proj.weight.data
    W[0], W[1, :32], W[2] = 0, 0, W[2] * 1e-8
    variant = study_of(model).quantize(qw.Recipe(group_size=32, skip=["embed_tokens", "lm_head"]))
    reloaded = qw.load(variant.save(tmp_path / "out", format=format).path, device="cpu")
    torch.testing.assert_close(logits(reloaded.model), logits(variant.model), rtol=0, atol=0.05)
    assert (weights(variant)["model.layers.0.mlp.up_proj"][2] - W[2]).norm() < 0.5 * W[2].float().norm()


def drop(folder, key):
    tensors = load_file(folder / "model.safetensors")
    del tensors[key]
    save_file(tensors, folder / "model.safetensors")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: drop(f, "model.norm.weight"), r"no weights for model\.norm\.weight"),
        (lambda f: drop(f, "model.layers.1.mlp.up_proj.weight_scale"), "up_proj cannot be read: 'weight_scale'"),
        (lambda f: drop(f, "model.layers.1.mlp.up_proj.weight_packed"), r"layers\.1\.mlp\.up_proj"),
        (lambda f: edit(f / "config.json", '"num_bits": 4', '"num_bits": 3'), "not that of 3-bit codes"),
        (lambda f: edit(f / "config.json", '"group_size": 64', '"group_size": 32'), "do not match the config"),
        (lambda f: edit(f / "config.json", '"compressed-tensors"', '"hqq"'), "'hqq', which is not read"),
        (lambda f: edit(f / "qworkbench.json", '"version": 1', '"version": 9'), "version 9.*Upgrade"),
        (lambda f: (f / "generation_config.json").write_text("{"), "not valid JSON"),
        (lambda f: (f / "qworkbench.json").write_text("{}"), "damaged"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut short"), "damaged"),
        (lambda f: (f / "model.safetensors").unlink(), r"no file model\.safetensors"),
        (
            lambda f: (f / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../x"}}'),
            "not a file in its own",
        ),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(study, tmp_path, damage, message):
    folder = study.quantize(qw.Recipe(method="rtn")).save(tmp_path / "out").path
    shutil.copy(folder / "model.safetensors", tmp_path / "x")
    damage(folder)
    with pytest.raises(qw.QWorkbenchError, match=message):
        qw.load(folder)
