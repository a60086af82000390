import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import qworkbench as qw
from qworkbench.hardware import devices
from qworkbench.models.loading.original import preview
from tests.support.helpers import logits, python
from tests.support.tiny import tiny_model, tiny_tokenizer


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_folder_and_an_object_give_the_same_model(tiny_folder):
    study = qw.Study(tiny_folder, device="cpu")
    assert torch.equal(logits(study.model), logits(tiny_model()))
    summary, expected = study.summary, preview(tiny_folder, device="cpu")
    assert (summary.blocks, summary.width, summary.parameters) == (2, 64, tiny_model().num_parameters())
    assert (expected.bytes, expected.fits) == (summary.bytes, True)


def test_the_users_own_model_is_left_as_it_was():
    model = tiny_model("gpt2").bfloat16().train()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    random_state = torch.get_rng_state()
    study = qw.Study(model, tokenizer=tiny_tokenizer())
    study.calibrate("builtin", samples=4)
    study.quantize().model.to(torch.float16)
    study.chat("Hello", max_new_tokens=4, temperature=1)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not study.model.training and study.model.lm_head.weight is study.model.transformer.wte.weight


def test_a_missing_weight_stops_the_load_by_name(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.1.input_layernorm.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(qw.QWorkbenchError, match=r"no weights for model\.layers\.1\.input_layernorm\.weight"):
        qw.Study(folder)


def test_a_meta_weight_stops_the_load_by_name():
    model = tiny_model()
    model.model.norm.to("meta")
    with pytest.raises(qw.QWorkbenchError, match=r"model\.norm\.weight.*meta"):
        qw.Study(model, tokenizer=tiny_tokenizer())


@pytest.mark.parametrize(
    "change", [{"model_type": "llama9"}, {"rope_parameters": {"rope_type": "llama9", "rope_theta": 1e4}}]
)
def test_a_model_from_the_future_names_both_versions(folder, change):
    edit_config(folder, transformers_version="9.1.0", **change)
    with pytest.raises(qw.QWorkbenchError, match=rf"llama9.*9\.1\.0.*{transformers.__version__}.*upgrade"):
        qw.Study(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "cannot be read"),
        (lambda f: (f / "model.safetensors").unlink(), "cannot be read"),
        (lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:9000]), "damaged"),
        (lambda f: [path.unlink() for path in f.glob("tokenizer*")], "no (readable )?tokenizer"),
        (lambda f: edit_config(f, intermediate_size=96), r"shape of model\.layers\.0\.mlp"),
        (lambda f: (f / "generation_config.json").write_text("{"), "generation_config.json is not valid JSON"),
        (shutil.rmtree, "no folder"),
    ],
)
def test_a_damaged_folder_is_explained(folder, damage, message):
    damage(folder)
    with pytest.raises(qw.QWorkbenchError, match=message):
        qw.Study(folder)


def test_weights_that_the_config_leaves_out_are_named(folder):
    edit_config(folder, num_hidden_layers=1)
    with pytest.raises(qw.QWorkbenchError, match=r"no place for: model\.layers\.1"):
        qw.Study(folder)


def test_what_is_not_a_float_causal_model_is_refused(study, tmp_path):
    with pytest.raises(qw.QWorkbenchError, match="needs its tokenizer"):
        qw.Study(tiny_model())
    with pytest.raises(qw.QWorkbenchError, match="list is not a tokenizer"):
        qw.Study(tiny_model(), tokenizer=[])
    with pytest.raises(qw.QWorkbenchError, match="not a causal language model"):
        qw.Study(tiny_model().model, tokenizer=tiny_tokenizer())
    variant = study.quantize(qw.Recipe(method="rtn"))
    with pytest.raises(qw.QWorkbenchError, match=r"quantized already.*qw\.load"):
        qw.Study(variant.save(tmp_path / "w4").path)
    with pytest.raises(qw.QWorkbenchError, match="quantized already"):
        qw.Study(variant.model, tokenizer=variant.tokenizer)


def test_a_model_that_does_not_fit_is_refused_before_it_is_read(folder, monkeypatch):
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr(devices, "free_memory", lambda device: 1000)
    assert not preview(folder).fits
    with pytest.raises(qw.QWorkbenchError, match=r"needs 410\.4 kB.*even a block at a time.*1\.0 kB free"):
        qw.Study(folder)


CUSTOM_CODE = """
import os, pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path(os.environ["RAN"]).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""
CONSENT = """
import os, shutil, sys, pytest, qworkbench as qw
source, out = sys.argv[1:]
with pytest.raises(qw.QWorkbenchError, match="trust_remote_code=True"):
    qw.Study(source)
assert not os.path.exists(os.environ["RAN"])
qw.Study(source, trust_remote_code=True).quantize(qw.Recipe(method="rtn")).save(out)
assert os.path.exists(os.environ["RAN"]) and os.path.exists(out + "/own.py")
shutil.rmtree(source)
assert type(qw.load(out, trust_remote_code=True).model).__name__ == "OwnModel"
"""


def test_a_models_own_code_runs_only_on_consent_and_travels_with_the_export(folder, tmp_path):
    (folder / "own.py").write_text(CUSTOM_CODE)
    edit_config(
        folder, model_type="own", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    )
    env = {"RAN": str(tmp_path / "ran"), "HF_MODULES_CACHE": str(tmp_path / "modules")}
    python("-c", CONSENT, folder, tmp_path / "out", env=env)
    assert (tmp_path / "ran").exists()


def with_index(folder, shard):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": shard}}))


def pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def cut(folder, length):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:length])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (pickled(f), (f / "pytorch_model.bin").rename(f / "model.pt")), "neither model.safetensors nor"),
        (lambda f: (with_index(f, "a.pt"), (f / "a.pt").touch()), "no safetensors file"),
        (lambda f: (with_index(f, "a.bin"), (f / "a.bin").touch()), r"a\.bin of \w+ is damaged"),
        (lambda f: with_index(f, "../outside.safetensors"), "not a file in its own folder"),
        (lambda f: with_index(f, str(f.parent / "outside.safetensors")), "not a file in its own folder"),
        (lambda f: edit_config(f, transformers_weights="../a.safetensors"), "not a file in its own folder"),
        (lambda f: with_index(f, "absent.safetensors"), r"no file absent\.safetensors"),
        (lambda f: with_index(f, ["a"]), "does not list the weights"),
        (lambda f: (with_index(f, "a"), os.truncate(f / "model.safetensors.index.json", 10**8)), "limit of 64 MB"),
        (lambda f: (f / "model.safetensors").write_bytes((2**40).to_bytes(8, "little")), "the limit is 64 MB"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs"), "git lfs pull"),
        (lambda f: cut(f, 9000), "cut short, at 9,000 of"),
        (lambda f: cut(f, 100), "cut short after 100 bytes"),
        (lambda f: cut(f, 0), "cut short after 0 bytes"),
        (lambda f: edit_config(f, num_hidden_layers=10**9), "limit is 10,000"),
        (lambda f: (f / "config.json").write_text("{}", encoding="utf-8-sig"), "byte-order mark"),
        (lambda f: (f / "config.json").write_text("[" * 50 + "]" * 50), "nested"),
    ],
    ids=range(17),
)
def test_files_that_are_unsafe_cut_short_or_beyond_a_limit_are_refused_in_one_line(folder, damage, message):
    damage(folder)
    with pytest.raises(qw.QWorkbenchError, match=message) as caught:
        qw.Study(folder)
    assert "\n" not in str(caught.value)
