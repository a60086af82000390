"""A saved folder stands alone, and saving never loses anything."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch

import qworkbench as qw
from qworkbench.formats.common import save
from qworkbench.formats.common.format import FORMATS
from qworkbench.formats.common.provenance import Provenance
from tests.support.helpers import ROOT, assert_same_weights, logits, python, random_ids, study_of
from tests.support.tiny import TEMPLATE, save_tiny, tiny_model, tiny_tokenizer

RTN = qw.Recipe(method="rtn")


@pytest.mark.parametrize(("room", "streamed"), [(100, None), (2, True)])
def test_the_check_of_a_save_streams_what_would_not_fit(room, streamed, tmp_path, monkeypatch):
    """16-bit floats are reloaded and then widened, which takes three times their file."""
    tiny_model().bfloat16().save_pretrained(tmp_path / "source")
    tiny_tokenizer().save_pretrained(tmp_path / "source")
    floats, asked, read = qw.load(tmp_path / "source", device="cpu", dtype="float32"), [], save.read_checkpoint
    monkeypatch.setattr(save, "free_memory", lambda _: room * floats.bytes)
    monkeypatch.setattr(save, "read_checkpoint", lambda *given: asked.append(given[-1]) or read(*given))
    floats.save(tmp_path / "out", format="gguf")
    assert asked == [streamed]


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_an_export_stands_alone_in_a_new_process(tmp_path):
    source = save_tiny(tmp_path / "source")
    # Sampling settings without do_sample: many published models have this, and save_pretrained refuses it.
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 77], "temperature": 0.6}))
    variant = qw.Study(source, device="cpu").quantize(RTN)
    expected = variant.chat("Hello", max_new_tokens=6).token_ids
    usage = variant.save(tmp_path / "first").usage
    shutil.rmtree(source)
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    assert not any(str(tmp_path) in path.read_text() for path in moved.glob("*.json"))

    script = usage.replace(str(tmp_path / "first"), str(moved))
    script += f"""
import json, qworkbench as qw
ours = qw.load({str(moved)!r}, device="cpu")
configs = [[m.generation_config.eos_token_id, m.generation_config.temperature] for m in (model, ours.model)]
written = model.generate(**tokenizer("Hi", return_tensors="pt"), min_new_tokens=3, max_new_tokens=3).shape[1]
print(json.dumps([ours.chat("Hello", max_new_tokens=6).token_ids, configs, tokenizer.chat_template, written]))
"""
    output = python("-c", script, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"}).stdout.splitlines()[-1]
    assert json.loads(output) == [list(expected), [[[1, 77], 0.6]] * 2, TEMPLATE, 5]


def test_the_saved_recipe_makes_the_same_integers_again(study, tmp_path):
    variant = study.quantize(qw.Recipe(bits=3, overrides={"mlp": {"group_size": "auto"}}))
    folder = variant.save(tmp_path / "out").path
    settings, record = (json.loads((folder / name).read_text()) for name in ("recipe.json", "qworkbench.json"))
    assert None not in settings.values() and "auto" not in json.dumps(settings)
    assert record["calibration"]["hash"] == study.calibration.hash and record["made_with"]["torch"]
    assert_same_weights(study_of().quantize(qw.Recipe.open(folder / "recipe.json")), qw.load(folder))


def test_a_loaded_variant_saves_again_with_its_history(study, tmp_path):
    variant = study.quantize()
    again = qw.load(qw.load(variant.save(tmp_path / "a").path).save(tmp_path / "b", format="gptq").path)
    assert_same_weights(again, variant)
    assert again.recipe == variant.recipe and again.name == "b"


def test_save_pretrained_refuses_rather_than_write_a_broken_checkpoint(study, tmp_path):
    with pytest.raises(qw.QWorkbenchError, match=r"variant\.save"):
        study.quantize(RTN).model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_nothing_is_replaced_unasked_and_some_things_never(tmp_path, monkeypatch):
    source = save_tiny(tmp_path / "models" / "source")
    study = qw.Study(source)
    variant = study.quantize(RTN)
    variant.save(tmp_path / "out")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "thesis.txt").write_text("years of work")
    (tmp_path / "notes" / "config.json").write_text('{"port": 8080}')
    (tmp_path / "link").symlink_to(source)
    before = snapshot(tmp_path)
    with pytest.raises(qw.QWorkbenchError, match="overwrite=True"):
        variant.save(tmp_path / "out")
    refusals = {
        source: "came from",
        source.parent: "came from",
        tmp_path / "link": "came from",
        tmp_path / "notes": "not a checkpoint",
        tmp_path / "notes" / "thesis.txt": "is a file",
        tmp_path / "notes" / "thesis.txt" / "inner": "is a file",
        Path(): "working directory",
        tmp_path / ("long" * 80): "cannot be written",
    }
    for folder, message in refusals.items():
        with pytest.raises(qw.QWorkbenchError, match=message):
            variant.save(folder, overwrite=True)
    assert snapshot(tmp_path) == before

    with pytest.raises(qw.QWorkbenchError, match="not a checkpoint saved here"):
        qw.load(tmp_path / "out").save(source, overwrite=True)

    (tmp_path / "out" / "README.md").write_text("my notes")
    variant.save(tmp_path / "out" / "inner")
    variant.save(tmp_path / "out", format="gptq", overwrite=True)
    study.quantize(qw.Recipe(method="rtn", bits=8)).save(tmp_path / "out", overwrite=True)
    assert (tmp_path / "out" / "README.md.kept").read_text() == "my notes" and qw.load(tmp_path / "out" / "inner")
    assert not (tmp_path / "out" / "quantize_config.json").exists()
    assert qw.load(tmp_path / "out").recipe.bits == 8
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "models", "notes", "out"]


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("when", ["writing", "renaming"])
def test_a_failed_save_leaves_the_old_folder_whole(study, tmp_path, monkeypatch, failure, when):
    variant = study.quantize(RTN)
    variant.save(tmp_path / "out")
    before, rename = snapshot(tmp_path), Path.rename

    def fail(*args):
        raise failure

    if when == "writing":
        monkeypatch.setattr(Provenance, "write", fail)
    else:
        monkeypatch.setattr(Path, "rename", lambda path, to: fail() if path.suffix == ".new" else rename(path, to))
    with pytest.raises(qw.QWorkbenchError if isinstance(failure, OSError) else KeyboardInterrupt):
        variant.save(tmp_path / "out", format="dense", overwrite=True)
    assert snapshot(tmp_path) == before


def test_a_checkpoint_that_reloads_wrongly_is_not_called_saved(study, tmp_path, monkeypatch):
    format = FORMATS["compressed-tensors"]
    encode = format.encode
    monkeypatch.setattr(
        format, "encode", lambda weight, _: encode(weight) | {"weight_scale": weight.qparams.scales * 1.01}
    )
    with pytest.raises(qw.QWorkbenchError, match=r"differs from the variant in model\.layers\.0"):
        study.quantize(RTN).save(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_overflow_in_the_export_dtype_is_caught_and_named(tmp_path):
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight.data *= 1e5
    variant = study_of(model.half()).quantize(RTN)
    assert logits(variant.model).isfinite().all()  # it runs in float32 here
    with pytest.raises(qw.QWorkbenchError, match=r"float16, first in model\.layers\.1\.mlp\.up_proj.*bfloat16"):
        variant.save(tmp_path / "out")


@pytest.mark.parametrize(
    "folder",
    sorted(path.parent for path in (ROOT / "tests" / "fixtures").glob("*/recipe.json")),
    ids=lambda path: path.name,
)
def test_checkpoints_of_every_format_version_still_open(folder):
    variant = qw.load(folder, device="cpu")
    expected = json.loads((folder.parent / "expected.json").read_text())[folder.name]
    assert variant.recipe == qw.Recipe(**expected["recipe"])
    found = logits(variant.model, random_ids(1, 4) % 8)[0, -1, :4]
    torch.testing.assert_close(found, torch.tensor(expected["logits"]), rtol=1e-4, atol=1e-4)
