"""Every tensor, file and setting of a source reaches its checkpoint, unless quantizing replaced it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import qworkbench as qw
from qworkbench.core.errors import CheckpointError, ModelError
from qworkbench.formats.common import shards
from tests.support.families import LLAMA_3_ROPE
from tests.support.helpers import logits, plain_logits
from tests.support.releases import release_model, vision_model
from tests.support.tiny import save_tiny, tiny_model, tiny_tokenizer

RTN = qw.Recipe(method="rtn")


def source_of(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def add_tensors(folder, tensors):
    save_file(tensors_in(folder) | tensors, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - {*without}}))


def assert_close(found, expected):
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
@pytest.mark.parametrize("settings", [{}, {"overrides": {"down_proj": {"bits": 8}}}])
def test_a_vision_tower_and_its_processor_are_kept(family, settings, tmp_path):
    original = vision_model(family)
    source = source_of(original, tmp_path / "source")
    (source / "preprocessor_config.json").write_text('{"size": 16}')
    variant = qw.Study(source).quantize(qw.Recipe(method="rtn", **settings))
    saved = variant.save(tmp_path / "out")

    exec(saved.usage, names := {})
    tower = {
        name: W for name, W in original.state_dict().items() if "language_model" not in name and "lm_head" not in name
    }
    assert len(tower) > 15 and type(names["model"]) is type(original)
    for model in (names["model"], qw.load(saved.path).model):
        torch.testing.assert_close({name: model.state_dict()[name] for name in tower}, tower, rtol=0, atol=0)
    for loader in (AutoModelForImageTextToText, AutoModelForCausalLM):
        assert_close(logits(loader.from_pretrained(saved.path)), plain_logits(variant.model))
    assert (saved.path / "preprocessor_config.json").read_text() == '{"size": 16}'


def test_a_rotation_that_would_blind_the_model_is_refused(tmp_path):
    source = source_of(vision_model("qwen3_5"), tmp_path)
    assert any("vision tower" in each for each in qw.Study(source).plan(qw.Recipe(method="quarot+rtn")).conflicts)


@pytest.mark.parametrize("format", [None, "gptq", "dense", "qworkbench"])
def test_tensors_that_the_model_does_not_run_are_kept_through_two_saves(format, tmp_path):
    source = save_tiny(tmp_path / "source", num_nextn_predict_layers=1)
    extras = {name: torch.randn(8, 64) for name in ("mtp.fc.weight", "model.layers.2.eh_proj.weight")}
    add_tensors(source, extras | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    qw.Study(source).quantize(RTN).save(tmp_path / "one", format=format)
    qw.load(tmp_path / "one").save(tmp_path / "two", format=format)
    held = tensors_in(tmp_path / "two")
    assert all(torch.equal(held[name], W) for name, W in extras.items()) and not any("inv_freq" in key for key in held)
    if format is None:
        assert "mtp.fc" in json.loads((tmp_path / "two/config.json").read_text())["quantization_config"]["ignore"]


@pytest.mark.parametrize(
    ("settings", "why"), [({"grid": "q8_0"}, "gguf has no"), ({"method": "quarot+rtn"}, "rotated")]
)
def test_tensors_that_cannot_go_along_are_named(settings, why, tmp_path):
    add_tensors(source := save_tiny(tmp_path / "source"), {"mtp.fc.weight": torch.ones(8, 64)})
    saved = qw.Study(source).quantize(qw.Recipe(**{"method": "rtn", **settings})).save(tmp_path / "out")
    assert any(why in notice and "mtp.fc.weight" in notice for notice in saved.notices)
    assert "mtp.fc.weight" not in tensors_in(saved.path)


def test_a_save_that_loses_a_tensor_of_its_source_fails(tmp_path, monkeypatch):
    add_tensors(source := save_tiny(tmp_path / "source"), {"mtp.a": torch.ones(2), "mtp.b": torch.ones(2)})
    monkeypatch.setattr(shards, "save_file", lambda tensors, *args: save_file({"mtp.a": tensors["mtp.a"]}, *args))
    with pytest.raises(CheckpointError, match=r"mtp\.b"):
        qw.Study(source).quantize(RTN).save(tmp_path / "out")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("made", "claimed", "named"),
    [({}, {"num_hidden_layers": 1}, "layers.1"), ({"attention_bias": True}, {"attention_bias": False}, "_proj.bias")],
)
def test_a_config_that_would_cut_the_model_is_refused(made, claimed, named, stream, tmp_path):
    edit_config(save_tiny(tmp_path, **made), **claimed)
    with pytest.raises(ModelError, match=f"no place for: .*{named}"):
        qw.Study(tmp_path, stream=stream)


@pytest.mark.parametrize("format", [None, "gguf"])
def test_other_files_are_copied_but_not_weights_hidden_files_or_links_to_elsewhere(format, tmp_path):
    source = save_tiny(tmp_path / "source")
    kept = {"LICENSE": "terms", "NOTICE": "credit", "assets/logo.svg": "<svg/>", "tokenizer.model": "pieces"}
    dropped = [".env", ".git/config", "training_args.bin", "step-5/optimizer.pt", "step-5/trainer_state.json"]
    named = ["hf_token.txt", "mine.txt", "rows.jsonl", "value_head.safetensors"]
    dropped += [*named, "hf_quant_config.json"]
    for name, text in (kept | dict.fromkeys(dropped, "private") | {"README.md": "its own card"}).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    (tmp_path / "secret").write_text("private")
    (source / "notes.txt").symlink_to(tmp_path / "secret")

    study = qw.Study(source)
    study.calibrate(source / "mine.txt")
    saved = study.quantize(qw.Recipe(method="gptq")).save(tmp_path / "out", format=format)
    assert all(name in " ".join(saved.notices) for name in [*named, "assets/logo.svg"])
    assert {name: (saved.path / name).read_text() for name in kept} == kept
    assert (saved.path / "README.source.md").read_text() == "its own card"
    assert not any((saved.path / name).exists() for name in [*dropped, "notes.txt"])
    assert any("notes.txt (a link" in notice for notice in saved.notices)


def test_an_object_brings_its_folders_files_and_a_new_tokenizer_is_not_undone_by_old_ones(tmp_path):
    source = save_tiny(tmp_path / "source")
    (source / "LICENSE").write_text("terms")
    (source / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    tokenizer = AutoTokenizer.from_pretrained(source, eos_token="<s>", chat_template=None)
    tokenizer.chat_template = None
    saved = (
        qw.Study(AutoModelForCausalLM.from_pretrained(source), tokenizer=tokenizer).quantize(RTN).save(tmp_path / "out")
    )
    theirs = AutoTokenizer.from_pretrained(saved.path)
    assert (saved.path / "LICENSE").exists() and (theirs.eos_token, theirs.chat_template) == ("<s>", None)


def test_settings_stand_where_older_readers_look_for_them(tmp_path):
    scaling = {**LLAMA_3_ROPE, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    del scaling["rope_theta"]
    source = save_tiny(tmp_path / "source")
    edit_config(source, without=["rope_parameters"], rope_theta=500000.0, rope_scaling=scaling)
    edited = AutoModelForCausalLM.from_pretrained(source)
    edited.config.rope_parameters = {"rope_type": "default", "rope_theta": 1000.0}
    made = tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 7.0})

    for name, model, expected in [
        ("a", source, (500000, scaling)),
        ("b", edited, (1000, None)),
        ("c", made, (7, None)),
    ]:
        study = qw.Study(model, tokenizer=tiny_tokenizer())
        study.quantize(RTN).save(tmp_path / name, format="dense" if model is edited else None)
        config = json.loads((tmp_path / name / "config.json").read_text())
        assert (config["rope_theta"], config.get("rope_scaling"), config["torch_dtype"]) == (*expected, "float32")
        assert AutoConfig.from_pretrained(tmp_path / name).rope_parameters == study.model.config.rope_parameters


@pytest.mark.parametrize("later", ['{"sliding_window": 8}', "{broken"])
def test_what_is_done_to_the_sources_config_after_loading_does_not_reach_a_save(later, tmp_path):
    variant = qw.Study(source := save_tiny(tmp_path / "source")).quantize(RTN)
    (source / "config.json").write_text(later)
    assert "sliding_window" not in (variant.save(tmp_path / "out").path / "config.json").read_text()


def test_a_card_has_no_figures_for_embeddings_that_were_rounded_only_as_they_were_saved(study, tmp_path):
    variant = study.quantize(qw.Recipe(method="rtn", group_size=32))
    kl = study.perplexity(windows=2)[variant.name].kl
    cards = [(variant.save(tmp_path / each, format=each).path / "README.md").read_text() for each in ("gptq", "gguf")]
    assert [f"{kl:.4f}" in card for card in cards] == [True, False]


def test_each_kind_of_blocks_rope_has_its_older_name_too(tmp_path):
    qw.Study(release_model("gemma3_text"), tokenizer=tiny_tokenizer()).quantize(RTN).save(tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["rope_theta"], config["rope_local_base_freq"]) == (1e6, 1e4)


@pytest.mark.parametrize("settings", [{}, {"head_bits": 8}])
def test_a_head_that_is_only_said_to_be_tied_is_saved_as_what_it_is(settings, tmp_path):
    edit_config(source := save_tiny(tmp_path / "source"), tie_word_embeddings=True)
    variant = qw.Study(source).quantize(qw.Recipe(method="rtn", **settings))
    saved = variant.save(tmp_path / "out")
    assert "transformers" in saved.runs_in and not AutoConfig.from_pretrained(saved.path).tie_word_embeddings
    assert_close(logits(AutoModelForCausalLM.from_pretrained(saved.path)), plain_logits(variant.model))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_writing_over_the_sources_file_changes_no_open_model(family, tmp_path):
    source, other = (source_of(release_model(family, seed=seed), tmp_path / str(seed)) for seed in (0, 1))
    study, streamed = qw.Study(source), qw.Study(source, stream=True)
    variant = study.quantize(RTN)
    loaded = qw.load(variant.save(tmp_path / "out").path)
    qw.Study(other).quantize(RTN).save(tmp_path / "other")
    before = [logits(each.model) for each in (study, variant, loaded)]

    shutil.copyfile(other / "model.safetensors", source / "model.safetensors")
    shutil.copyfile(tmp_path / "other/model.safetensors", tmp_path / "out/model.safetensors")
    torch.testing.assert_close([logits(each.model) for each in (study, variant, loaded)], before, rtol=0, atol=0)
    for use in (lambda: logits(streamed.model), lambda: streamed.quantize(RTN), lambda: streamed.save(tmp_path / "s")):
        with pytest.raises(ModelError, match="written over"):
            use()
