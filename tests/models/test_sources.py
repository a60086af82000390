"""FP8 and MXFP4 releases, adapters and pickled weights are originals like any other."""

import json

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import qworkbench as qw
from qworkbench.formats.common.load import preview_original
from qworkbench.formats.gguf.writer import write_gguf
from qworkbench.hardware.memory_maps import is_mapped
from qworkbench.layers.packed_linear import packed_layers
from qworkbench.models.loading import spool
from qworkbench.models.loading.original import preview
from tests.support.helpers import logits
from tests.support.hub import mock_hub
from tests.support.releases import release_model
from tests.support.tiny import save_tiny, tiny_model, tiny_tokenizer

RTN = qw.Recipe(method="rtn")
STREAMS = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(autouse=True)
def spilling_at_once(monkeypatch):
    monkeypatch.setattr(spool, "SPILLED_AT_ONCE", 20_000)


def refusal(*args, **options):
    with pytest.raises(qw.QWorkbenchError) as caught:
        qw.Study(*args, **options)
    return str(caught.value)


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def integers(study):
    study.calibrate("builtin", samples=4, seq_len=48)
    layers = packed_layers(study.quantize(qw.Recipe(method="gptq")).model)
    return {name: layer.quantized_weight().codes for name, layer in layers.items()}


def assert_same(ours, theirs):
    assert ours
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def weights(model):
    return {name: tensor.float() for name, tensor in model.state_dict().items()}


def assert_streamed(study):
    assert study.summary.streamed and all(map(is_mapped, study.model.model.layers.parameters()))


def in_fp8(folder, block, scale="weight_scale_inv", **settings):
    """Rewrites a folder's projections. Returns its tensors as they are meant, worked out one block at a time."""
    tensors = load_file(folder / "model.safetensors")
    meant, generator = dict(tensors), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        W, (high, wide) = tensors[name], block
        scales = (1 + torch.rand(-(-W.shape[0] // high), -(-W.shape[1] // wide), generator=generator)) / 64
        codes, meant[name] = (64 * W).to(torch.float8_e4m3fn), torch.empty_like(W)
        for row, column in scales.nonzero().tolist():
            place = slice(row * high, (row + 1) * high), slice(column * wide, (column + 1) * wide)
            meant[name][place] = codes[place].float() * scales[row, column]
        tensors |= {name: codes, name.replace("weight", scale): scales.squeeze() if scales.numel() == 1 else scales}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit(folder / "config.json", quantization_config={"quant_method": "fp8", **settings})
    return meant


@pytest.mark.parametrize(("family", "stream"), [("llama", False), ("llama", True), ("mixtral", True)])
def test_an_fp8_release_gives_the_integers_of_its_expansion_by_transformers(family, stream, tmp_path):
    source = save_tiny(tmp_path / "fp8", family, **({"num_local_experts": 2} if family == "mixtral" else {}))
    in_fp8(source, (32, 32), weight_block_size=[32, 32])
    expanding = transformers.FineGrainedFP8Config(dequantize=True, weight_block_size=(32, 32))
    expanded = AutoModelForCausalLM.from_pretrained(source, quantization_config=expanding)
    study = qw.Study(source, stream=stream)
    assert_same(integers(study), integers(qw.Study(expanded, tokenizer=source)))
    assert "expanded from FP8" in str(study.summary) and preview(source).origin == study.summary.origin
    if stream:
        assert_streamed(study)
    else:
        saved = next(iter(study.variants.values())).save(tmp_path / "out", format="dense")
        assert "quantization_config" not in (saved.path / "config.json").read_text()
        assert_same(weights(qw.load(source).model), weights(expanded))
        assert qw.Study.open(study.save(tmp_path / "study")).variants.keys() == study.variants.keys()


@pytest.mark.parametrize(
    ("block", "scale", "settings"),
    [
        ((48, 48), "weight_scale_inv", {"weight_block_size": [48, 48]}),  # the last block is cut short
        ((999, 999), "weight_scale_inv", {"weight_block_size": None}),
        ((1, 999), "weight_scale", {"quant_method": "compressed-tensors", "format": "float-quantized"}),
    ],
)
def test_fp8_scales_may_serve_a_short_block_a_matrix_or_a_row(block, scale, settings, tmp_path):
    meant = in_fp8(save_tiny(tmp_path), block, scale, **settings)
    assert_same(weights(qw.Study(tmp_path).model), meant)


def test_fp8_weights_without_their_scales_or_with_too_few_are_refused(tmp_path):
    in_fp8(save_tiny(tmp_path), (32, 32), weight_block_size=[16, 16])
    assert "scales do not cover" in refusal(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({name: t for name, t in tensors.items() if "scale" not in name}, tmp_path / "model.safetensors")
    assert "its scales are missing" in refusal(tmp_path)


@STREAMS
def test_an_mxfp4_release_is_what_transformers_expands_it_to(stream, tmp_path):
    release_model("gpt_oss").bfloat16().save_pretrained(tmp_path)
    tensors, generator = load_file(tmp_path / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups, draw = (experts, outputs, inputs // 32), {"generator": generator, "dtype": torch.uint8}
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), **draw)
        tensors[f"{name}_scales"] = torch.randint(119, 123, groups, **draw)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    edit(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"}, dtype=None)
    expanding = transformers.Mxfp4Config(dequantize=True)
    expanded = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=expanding, dtype=torch.bfloat16)
    study = qw.Study(tmp_path, tokenizer=tiny_tokenizer(), stream=stream)
    assert_same(weights(study.model), weights(qw.Study(expanded, tokenizer=tiny_tokenizer()).model))
    assert study.summary.stored_dtype == "bfloat16" and study.summary.streamed == stream


def adapted(base, **settings):
    """As if it had been trained: all that an adapter trains has noise in it."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        base = base if isinstance(base, torch.nn.Module) else AutoModelForCausalLM.from_pretrained(base)
        model = get_peft_model(base, LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings))
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    return model.eval()


@pytest.fixture
def adapter(tmp_path):
    save_tiny(tmp_path / "base", dtype=torch.bfloat16)
    adapted(tmp_path / "base").save_pretrained(tmp_path / "tuned")
    return tmp_path / "tuned"


def test_an_adapter_gives_the_integers_of_its_merged_model_and_its_base_is_unchanged(adapter, tmp_path):
    def loaded():
        return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)

    base = tmp_path / "base"
    files, peft_model = (base / "model.safetensors").read_bytes(), loaded()
    before = {name: tensor.clone() for name, tensor in peft_model.state_dict().items()}
    expected = integers(qw.Study(loaded().merge_and_unload(), tokenizer=base))
    streamed, of_object = qw.Study(adapter, stream=True), qw.Study(peft_model, tokenizer=base)
    for study in (qw.Study(adapter), streamed, of_object):
        assert_same(integers(study), expected)
    assert_streamed(streamed)
    assert not all(torch.equal(codes, expected[name]) for name, codes in integers(qw.Study(base)).items())
    assert_same(peft_model.state_dict(), before)
    assert (base / "model.safetensors").read_bytes() == files
    assert qw.Study.open(of_object.save(tmp_path / "study")).summary.name == "base with an adapter"


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("qwen2", {}, {"use_dora": True, "bias": "all", "rank_pattern": {"q_proj": 2}}),
        ("gpt2", {}, {"fan_in_fan_out": True, "use_rslora": True}),
        ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["lm_head", "norm"]}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens", "v_proj"]}),
        ("mixtral", {"num_local_experts": 2}, {"target_modules": ["q_proj"]}),
        ("mixtral", {"num_local_experts": 2}, {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
    ],
)
def test_a_merged_adapter_predicts_as_the_unmerged_one_does(family, config, settings, tmp_path):
    model = adapted(save_tiny(tmp_path / "base", family, **config), **settings)
    model.save_pretrained(tmp_path / "tuned")
    expected, study = logits(model), qw.Study(tmp_path / "tuned", stream=True)
    assert (logits(qw.load(tmp_path / "base").model) - expected).abs().max() > 0.05
    saved = study.quantize(qw.Recipe(method="rtn", bits=8)).save(tmp_path / "out", format="dense")
    for merged in (study.model, qw.Study(model, tokenizer=tiny_tokenizer()).model):
        torch.testing.assert_close(logits(merged), expected, atol=2e-4, rtol=0)
    assert (logits(AutoModelForCausalLM.from_pretrained(saved.path)) - expected).norm() < 0.15 * expected.norm()


def test_an_adapter_brings_its_own_tokens(tmp_path):
    base, tokenizer = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base")), tiny_tokenizer()
    tokenizer.add_tokens([f"<new{number}>" for number in range(5)])
    base.resize_token_embeddings(len(tokenizer))
    (model := adapted(base)).save_pretrained(tmp_path / "tuned")
    tokenizer.save_pretrained(tmp_path / "tuned")
    base.config.save_pretrained(tmp_path / "tuned")  # some trainers leave one there
    study = qw.Study(tmp_path / "tuned", stream=True)
    assert len(study.tokenizer) == study.original.vocabulary == 516
    torch.testing.assert_close(logits(study.model), logits(model), atol=2e-4, rtol=0)


def test_a_study_knows_an_adapter_and_its_base_again_at_their_commits(adapter, monkeypatch, tmp_path):
    def files(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    edit(adapter / "adapter_config.json", base_model_name_or_path="own/base")
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.repositories["own/base"] = files(tmp_path / "base") | {"LICENSE": b"the base's terms"}
        hub.repositories["own/tuned"] = files(adapter) | {"LICENSE": b"the adapter's terms"}
        study = qw.Study("own/tuned")
        out = study.quantize(RTN).save(tmp_path / "out").path
        study.save(tmp_path / "study")
        hub.repositories["own/base"] = files(save_tiny(tmp_path / "newer", seed=1))
        assert not torch.equal(logits(qw.load("own/tuned").model), logits(study.model))
        assert torch.equal(logits(qw.Study.open(tmp_path / "study").model), logits(study.model))
    assert "merged into own/base" in str(study.summary) and not (tmp_path / "study" / "original").exists()
    assert [(out / name).read_text()[4:8] for name in ("LICENSE", "adapter.LICENSE")] == ["base", "adap"]
    assert not (out / "adapter_config.json").exists()


def test_work_on_one_adapter_is_not_resumed_for_another(adapter, tmp_path):
    for alpha in (8, 8, 16):
        edit(adapter / "adapter_config.json", lora_alpha=alpha)
        qw.Study(adapter).quantize(RTN, work_dir=tmp_path / "work")
    assert len([*(tmp_path / "work").iterdir()]) == 2


def test_a_base_that_has_moved_is_named_with_base(adapter, run, tmp_path):
    study = qw.Study(adapter)
    study.save(tmp_path / "study")
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    assert "base of the adapter tuned cannot be read" in (message := refusal(adapter)) and "--base" in message
    for again in (qw.Study(adapter, base=moved), qw.Study.open(tmp_path / "study", base=moved)):
        assert torch.equal(logits(again.model), logits(study.model))
    run("quantize", adapter, "--base", moved, "--method", "rtn", "--out", "out", "--card-windows", 0)
    made = qw.load(tmp_path / "out").provenance
    assert (made.original, made.base) == ("tuned", "moved") and "`moved`" in (tmp_path / "out/README.md").read_text()
    assert "beside those of a LoRA adapter" in refusal(moved, base=moved)


def test_an_adapter_that_does_not_fit_or_is_no_lora_is_refused(adapter, tmp_path):
    adapted(tmp_path / "base", target_modules=["q_proj"]).save_pretrained(adapter)
    for number, (config, cause) in enumerate(
        [({"num_hidden_layers": 1}, "no place for"), ({"num_hidden_layers": 3}, "lacks"), ({"hidden_size": 32}, "size")]
    ):
        assert cause in refusal(adapter, base=save_tiny(tmp_path / str(number), **config))
    (adapter / "adapter_model.safetensors").unlink()
    assert "has no adapter_model" in refusal(adapter)
    edit(adapter / "adapter_config.json", megatron_config={"a": 1})
    assert "megatron_config" in refusal(adapter)
    edit(adapter / "adapter_config.json", peft_type="PREFIX_TUNING")
    assert "only LoRA" in refusal(adapter)


@STREAMS
def test_a_float_gguf_gives_the_integers_of_the_model_that_it_was_made_from(stream, run, tmp_path):
    source = qw.Study(save_tiny(tmp_path / "source", dtype=torch.bfloat16))
    write_gguf(source.original, file := tmp_path / "tiny-bf16.gguf")
    study = qw.Study(file, stream=stream)
    assert_same(integers(study), integers(source))
    assert preview_original(str(file), False, None).parameters == source.summary.parameters
    if stream:
        assert_streamed(study)
        return
    assert qw.Study.open(study.save(tmp_path / "study")).variants.keys() == study.variants.keys()
    assert not (tmp_path / "study" / "original").exists()
    run("quantize", file, "--method", "rtn", "--format", "gguf", "--out", "out", "--card-windows", 0)
    assert qw.load(tmp_path / "out").provenance.original == "tiny-bf16"
    assert "quantized already" in refusal(tmp_path / "out" / "model.gguf")


def test_a_float_gguf_on_the_hub_is_known_again_at_its_commit(monkeypatch, tmp_path):
    def file_of(seed):
        write_gguf(qw.Study(tiny_model(seed=seed), tokenizer=tiny_tokenizer()).original, tmp_path / "made.gguf")
        return {"f32.gguf": (tmp_path / "made.gguf").read_bytes()}

    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.repositories["own/tiny"] = file_of(0)
        qw.Study("own/tiny/f32.gguf").save(tmp_path / "study")
        hub.repositories["own/tiny"] = file_of(1)
        torch.testing.assert_close(logits(qw.Study.open(tmp_path / "study").model), logits(tiny_model()))


@pytest.mark.parametrize("layout", ["one", "shards", "before torch 1.6"])
def test_pickled_weights_are_read(layout, tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    (save_tiny(tmp_path, tie_word_embeddings=True) / "model.safetensors").unlink()
    tensors = model.state_dict()
    places = {name: f"part-{'mlp' in name}.bin" if layout == "shards" else "pytorch_model.bin" for name in tensors}
    for file in set(places.values()):
        part = {name: tensor for name, tensor in tensors.items() if places[name] == file}
        torch.save(part, tmp_path / file, _use_new_zipfile_serialization=layout != "before torch 1.6")
    if layout == "shards":
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    study = qw.Study(tmp_path, stream=layout == "shards")
    assert_same(weights(study.model), weights(model))
    assert study.model.num_parameters() == model.num_parameters()
    assert not [*study.quantize(RTN).save(tmp_path / "out").path.glob("*.bin*")]


class Touching:
    """Unpickled by any other loader, this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_that_holds_code_or_is_cut_short_is_refused(adapter, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    for folder, stem, name in [
        (adapter, "adapter_model", "adapter_model"),
        (tmp_path / "base", "model", "pytorch_model"),
    ]:
        (folder / f"{stem}.safetensors").unlink()
        torch.save({"weight": Touching(tmp_path / "ran")}, file := folder / f"{name}.bin")
        assert "a pickle can run code" in refusal(folder) and not (tmp_path / "ran").exists()
    file.write_bytes(file.read_bytes()[:200])
    assert "damaged" in refusal(folder)
    torch.save({"model": {"weight": torch.ones(2)}}, file)
    assert "does not hold named tensors" in refusal(folder)
