"""AutoGPTQ's and ipex-llm's Python interfaces."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, LlamaForCausalLM, TextGenerationPipeline

import qworkbench as qw
from qworkbench.compat.auto_gptq import AutoGPTQForCausalLM, BaseQuantizeConfig
from qworkbench.compat.ipex_llm.optimize import load_low_bit, low_memory_init, optimize_model
from qworkbench.compat.ipex_llm.transformers import AutoModelForCausalLM
from qworkbench.grids.common.scheme import Scheme
from qworkbench.layers.packed_linear import packed_layers
from tests.support.helpers import ROOT, assert_same_weights, logits, python, random_ids
from tests.support.tiny import save_tiny, tiny_model, tiny_tokenizer

EXAMPLES = [{"input_ids": row} for row in random_ids(6, 40)]
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def notice(words):
    return pytest.warns(qw.QWorkbenchWarning, match=words)


def quantized(folder, **settings):
    model = AutoGPTQForCausalLM.from_pretrained(folder, BaseQuantizeConfig(**settings))
    model.quantize(EXAMPLES)
    return model


def assert_same_logits(one, other):
    torch.testing.assert_close(logits(one), logits(other), rtol=0, atol=1e-4)


@pytest.mark.parametrize("page", ["from-autogptq.md", "from-ipex-llm.md"])
def test_the_manuals_examples_run(page):
    save_tiny(Path("HuggingFaceTB", "SmolLM2-135M-Instruct"))
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL):
        exec(example, names)
    assert packed_layers(names["model"]) and logits(names["model"]).isfinite().all()


def test_the_names_are_imported_only_when_they_are_used():
    assert python("-c", "import sys, qworkbench.compat; print('torch' in sys.modules)").stdout == "False\n"


@pytest.mark.parametrize("family", ["opt", "gpt2"])
def test_autogptqs_quick_start_leaves_a_folder_that_stands_alone(family):
    sizes = {"ffn_dim": 128, "word_embed_proj_dim": 64, "pad_token_id": 1} if family == "opt" else {}
    source = str(save_tiny(Path("source"), family, **sizes, max_position_embeddings=512))
    tokenizer = AutoTokenizer.from_pretrained(source, use_fast=True)
    model = AutoGPTQForCausalLM.from_pretrained(source, BaseQuantizeConfig(bits=4, group_size=128, desc_act=False))
    with notice("groups of 64 are used"), notice("fewer than the"):
        model.quantize([tokenizer("A single short sentence.")])
    assert model.quantized and model.quantize_config.group_size == 64
    model.save_quantized("out")
    model.save_quantized("out", use_safetensors=True)
    shutil.rmtree(source)

    loaded = AutoGPTQForCausalLM.from_quantized("out", device="cuda:0")
    assert_same_logits(loaded.to("cpu"), model.to("cpu"))
    written = tokenizer.decode(loaded.generate(**tokenizer("It is", return_tensors="pt"), max_new_tokens=6)[0])
    pipeline = TextGenerationPipeline(model=loaded, tokenizer=AutoTokenizer.from_pretrained("out"))
    assert pipeline("It is", do_sample=False, max_new_tokens=6)[0]["generated_text"] == written
    assert pipeline("It is")[0]["generated_text"].startswith("It is")


def test_the_config_is_the_recipe_and_padding_is_not_calibrated_on(tiny_folder):
    config = BaseQuantizeConfig(bits=3, group_size=32, damp_percent=0.1, desc_act=False, sym=False)
    config.true_sequential = False
    model, ids = AutoGPTQForCausalLM.from_pretrained(tiny_folder, config, use_cache=False), random_ids(4, 40)
    with notice("change nothing here: use_triton, batch_size"):
        model.quantize([{"input_ids": ids, "attention_mask": torch.arange(40).expand(4, -1) < 35}], 2, use_triton=True)
    study = qw.Study(tiny_folder)
    study.calibrate(ids[:, :35])
    recipe = qw.Recipe(method="gptq", bits=3, group_size=32, damping=0.1, act_order=False, symmetric=False)
    assert_same_weights(model, study.quantize(replace(recipe, static_groups=False, propagate="between_blocks")))
    assert model.config.use_cache is False
    model.save_pretrained("out")
    assert_same_weights(model, AutoGPTQForCausalLM.from_quantized("out", device_map={"": "cpu"}))


def test_a_folder_in_autogptqs_own_layout_opens(tiny_folder, run):
    with notice("static_groups=False changes nothing"):
        model = quantized(tiny_folder, group_size=32)
    model.save_quantized("ours")
    theirs, config = Path("theirs"), json.loads(Path("ours/config.json").read_text())
    theirs.mkdir()
    del config["quantization_config"]
    (theirs / "config.json").write_text(json.dumps(config))
    weights = Path(shutil.copy("ours/model.safetensors", theirs / "gptq_model-4bit-32g.safetensors"))
    with pytest.raises(qw.QWorkbenchError, match="pass quantize_config"):
        AutoGPTQForCausalLM.from_quantized(theirs)
    assert_same_weights(model, AutoGPTQForCausalLM.from_quantized(theirs, quantize_config=model.quantize_config))
    (theirs / "quantize_config.json").write_text('{"w_bit": 4, "q_group_size": 32, "other": 1}')
    weights.rename(theirs / "mine.safetensors")
    assert_same_weights(model, AutoGPTQForCausalLM.from_quantized(theirs, model_basename="mine"))
    with notice("skips them: other"):
        assert BaseQuantizeConfig.from_pretrained(theirs) == BaseQuantizeConfig(group_size=32)
    for command in (["quantize", "--out", "again"], ["chat", "--load-8bit"]):
        assert "quantized already" in run(*command, theirs, status=2).err


def test_saving_loses_nothing_of_the_users(tiny_folder):
    model = quantized(tiny_folder)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "Mine"
    tokenizer.save_pretrained("out")
    model.save_quantized("out")
    assert Path("out/chat_template.jinja").read_text() == "Mine"
    assert_same_weights(qw.load("out"), model)
    Path("out/notes.txt").write_text("mine")
    with notice("has been replaced"), notice("now chat_template.jinja.kept"):
        model.save_quantized("out")
    assert Path("out/chat_template.jinja.kept").read_text() == "Mine"
    with notice("that is kept"):
        BaseQuantizeConfig(bits=8).save_pretrained("out")
    assert Path("out/notes.txt").read_text() == "mine" and BaseQuantizeConfig.from_pretrained("out").bits == 4
    for folder in (tiny_folder, save_tiny(Path("another"))):
        with pytest.raises(qw.QWorkbenchError, match="Choose another"):
            model.save_quantized(folder)


@pytest.mark.parametrize(
    "settings",
    [{"bits": 5}, {"group_size": 0}, {"damp_percent": 0}, {"sym": "no"}, {"quant_method": "awq"}],
    ids=str,
)
def test_a_bad_quantize_config_is_a_value_error(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        BaseQuantizeConfig(**settings)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda folder: AutoGPTQForCausalLM(), "from_pretrained or from_quantized"),
        (lambda folder: AutoGPTQForCausalLM.from_pretrained(folder, None), "Give a BaseQuantizeConfig"),
        (lambda folder: AutoGPTQForCausalLM.from_pretrained(folder, BaseQuantizeConfig()).save_quantized("a"), "yet"),
        (lambda folder: AutoGPTQForCausalLM.from_quantized(folder, trainable=True), "trainable=True cannot"),
        (lambda folder: quantized(folder).quantize(EXAMPLES), "quantized already"),
        (lambda folder: quantized(folder, group_size=48), "Groups of 48 do not divide"),
        (lambda folder: AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit="sym_in4"), "mean 'sym_int4'"),
        (lambda folder: AutoModelForCausalLM.from_pretrained(folder, load_in4bit=True), "no use for load_in4bit"),
        (lambda folder: AutoModelForCausalLM.from_pretrained(folder, imatrix="a.dat"), "imatrix='a.dat' cannot"),
        (lambda folder: AutoModelForCausalLM.from_pretrained(folder, device_map={"a": 0, "b": 1}), "one device"),
        (lambda folder: AutoModelForCausalLM.load_low_bit(folder), "not a low-bit model"),
        (lambda folder: load_low_bit(tiny_model("gpt2"), folder), "is a llama"),
        (lambda folder: optimize_model(torch.nn.Linear(4, 4)), "not a transformers model"),
        (lambda folder: optimize_model(optimize_model(tiny_model())), "quantized already"),
        (lambda folder: optimize_model(tiny_model(), modules_to_not_convert=["nothing"]), "matches no layer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_explained(tiny_folder, call, message):
    with pytest.raises(qw.QWorkbenchError, match=message):
        call(tiny_folder)


@pytest.mark.parametrize(
    ("low_bit", "scheme"),
    [
        ("sym_int4", Scheme(4, 64, True)),
        ("asym_int4", Scheme(4, 64, False)),
        ("sym_int5", Scheme(5, 32, True)),
        ("asym_int5", Scheme.of_grid("q5_1")),
        ("sym_int8", Scheme(8, 64, True)),
        ("nf4", Scheme(4, 64, True, "nf4")),
        ("fp4", Scheme(4, 64, True, "fp4")),
        ("fp8", Scheme(8, None, True, "fp8_e5m2")),
        ("fp8_e4m3", Scheme(8, None, True, "fp8")),
    ],
)
def test_each_low_bit_name_has_its_grid_and_is_saved_packed(tiny_folder, low_bit, scheme):
    model = AutoModelForCausalLM.from_pretrained(tiny_folder, load_in_4bit=True, load_in_low_bit=low_bit)
    model.save_low_bit("out")
    loaded = AutoModelForCausalLM.load_low_bit("out", trust_remote_code=True, use_cache=True)
    assert packed_layers(loaded)[UP].scheme == scheme and loaded.lm_head.scheme.bits == scheme.bits
    assert isinstance(loaded, LlamaForCausalLM)
    assert_same_logits(loaded, model)


@pytest.mark.parametrize(("low_bit", "grid"), [("gguf_iq2_xxs", "iq2_xxs"), ("q2_k", "q2_k")])
def test_a_name_of_ggufs_falls_back_where_a_layer_is_too_narrow(low_bit, grid, tmp_path):
    folder = save_tiny(tmp_path / "wide", intermediate_size=256)
    with pytest.warns(qw.QWorkbenchWarning, match="so those are in iq4_nl"):
        model = AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit=low_bit)
    model.save_low_bit("out")
    loaded = AutoModelForCausalLM.load_low_bit("out")
    grids = [packed_layers(loaded)[name].scheme.grid for name in (UP.replace("up", "down"), UP, "lm_head")]
    assert grids == [grid, "iq4_nl", "q8_0"]
    assert_same_logits(loaded, model)


def test_from_pretrained_follows_its_other_arguments(tiny_folder):
    load = AutoModelForCausalLM.from_pretrained
    assert not packed_layers(load(tiny_folder))
    load(tiny_folder, load_in_low_bit="bf16").save_low_bit("half")
    assert qw.load("half").bits_per_weight == 16 and not packed_layers(AutoModelForCausalLM.load_low_bit("half"))
    with notice("change nothing here: cpu_embedding"):
        model = load(tiny_folder.parent, subfolder="tiny", load_in_4bit=True, mixed_precision=True, cpu_embedding=True)
    assert (model.lm_head.scheme.bits, packed_layers(model)[UP].scheme.bits) == (6, 4)
    model.save_low_bit("out")
    with notice("keeps its grid"):
        assert_same_logits(load("out", load_in_low_bit="sym_int8"), model)
    model = load(tiny_folder, load_in_4bit=True, modules_to_not_convert=["lm_head", "mlp"], torch_dtype=torch.bfloat16)
    assert all("self_attn" in name for name in packed_layers(model)) and model.dtype == torch.bfloat16


@pytest.mark.parametrize(("family", "config"), [("llama", {}), ("qwen2", {"tie_word_embeddings": True}), ("gpt2", {})])
def test_optimize_model_works_in_place_and_needs_no_tokenizer(family, config):
    model = tiny_model(family, **config)
    before = logits(model)
    assert optimize_model(model, "sym_int8") is model and packed_layers(model)
    assert 0 < (logits(model) - before).norm() < 0.05 * before.norm()
    with notice("No tokenizer was found"):
        model.save_low_bit("out")
    assert not list(Path("out").glob("token*"))
    with low_memory_init():
        empty = type(model).from_pretrained("out", torch_dtype="auto")
    assert empty.device.type == "meta" and load_low_bit(empty, "out") is empty
    assert_same_logits(empty, model)

    tiny_tokenizer().save_pretrained("out")
    model.save_low_bit("out")
    assert qw.load("out").chat("Hi", max_new_tokens=2).mode == "chat"


def test_optimize_model_casts_for_a_float_name_and_leaves_an_unusual_head_alone():
    assert optimize_model(tiny_model(), "bf16").dtype == torch.bfloat16

    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = tiny_model()
    model.lm_head.__class__ = Doubling
    with notice("stays in float"):
        optimize_model(model)
    assert UP in packed_layers(model) and "lm_head" not in packed_layers(model)
