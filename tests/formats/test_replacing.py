"""Saves cannot destroy each other, or a file that the user edited, and a rerun tidies up after a kill."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import qworkbench as qw
from qworkbench.formats.common.folder import check_destination, claimed, staged
from qworkbench.formats.common.provenance import Provenance
from tests.support.helpers import ROOT

RTN = qw.Recipe(method="rtn")
FIXTURES = ROOT / "tests" / "fixtures"


def names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def save(folder, weights, overwrite=True):
    """The least that is a checkpoint of ours."""
    with staged(check_destination(folder, None, overwrite), overwrite=overwrite) as stage:
        (stage / "inner").mkdir()
        (stage / "inner" / "weights").write_text(weights)
        Provenance().write(stage, "dense", "float", "A card")


def elsewhere(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def test_a_second_save_stops_and_leaves_the_first_alone(tmp_path):
    with staged(tmp_path / "out") as stage:
        Provenance().write(stage, "dense", "float", "The first")
        with pytest.raises(qw.QWorkbenchError, match="Another save or command is writing"):
            elsewhere(save, tmp_path / "out", "second")
    assert (tmp_path / "out" / "README.md").read_text() == "The first" and os.listdir(tmp_path) == ["out"]  # noqa: PTH208


def test_folders_whose_long_names_start_alike_are_saved_side_by_side(tmp_path):
    first, second = (tmp_path / f"{'model' * 10}-w{bits}" for bits in (4, 8))
    with staged(first) as stage:
        Provenance().write(stage, "dense", "float", "The first")
        elsewhere(save, second, "second")
    assert (first / "README.md").read_text() == "The first" and (second / "inner" / "weights").read_text() == "second"


def test_a_save_that_ends_after_another_was_checked_is_not_replaced(study, tmp_path, monkeypatch):
    def check_and_lose_the_race(*args):
        checked = check_destination(*args)
        save(checked, "first")
        return checked

    monkeypatch.setattr("qworkbench.formats.common.save.check_destination", check_and_lose_the_race)
    with pytest.raises(qw.QWorkbenchError, match="exists"):
        study.quantize(RTN).save(tmp_path / "out")
    assert (tmp_path / "out" / "inner" / "weights").read_text() == "first"


def test_a_command_holds_its_folder_while_it_works(run, tiny_folder, tmp_path, monkeypatch):
    def quantize_in_company(study, *args, **kwargs):
        variant = quantize(study, *args, **kwargs)
        work = names(tmp_path / "out.work")
        assert "Another save" in elsewhere(lambda: run("quantize", "no-such-model/x", "--out", "out", status=2)).err
        assert work and names(tmp_path / "out.work") == work
        return variant

    quantize = qw.Study.quantize
    monkeypatch.setattr(qw.Study, "quantize", quantize_in_company)
    run("quantize", tiny_folder, "--out", "out", "--method", "rtn", "--card-windows", 0)
    assert [path.name for path in tmp_path.iterdir()] == ["out"] and qw.load(tmp_path / "out").recipe.method == "rtn"


@pytest.mark.parametrize("kind", ["checkpoint", "study"])
def test_every_file_that_was_edited_is_kept_and_no_other(study, tmp_path, kind):
    variant, out = study.quantize(RTN), tmp_path / "out"
    saver = variant if kind == "checkpoint" else study
    saver.save(out)
    written = names(out)
    saver.save(out, overwrite=True)
    assert names(out) == written

    for name in written:
        if name in ("qworkbench.json", "study.json"):
            (out / name).write_text(json.dumps(json.loads((out / name).read_text()) | {"note": "mine"}))
        else:
            (out / name).write_bytes((out / name).read_bytes()[:-1] + b"!")
    edited = {f"{name}.kept": (out / name).read_bytes() for name in written}
    with pytest.warns(qw.QWorkbenchWarning, match=r"are now .*\.kept"):
        saver.save(out, overwrite=True)
    saver.save(out, overwrite=True)
    assert names(out) == sorted([*written, *edited])
    assert {name: (out / name).read_bytes() for name in edited} == edited


def test_an_edited_file_that_the_new_format_lacks_is_set_aside(study, tmp_path):
    variant, out = study.quantize(RTN), tmp_path / "out"
    variant.save(out, format="gptq")
    (out / "quantize_config.json").write_text("Mine")
    variant.save(out, overwrite=True)
    assert (out / "quantize_config.json.kept").read_text() == "Mine" and not (out / "quantize_config.json").exists()


@pytest.mark.parametrize(("fixture", "inner"), [("v1-awq", ""), ("v1-study", "original")])
@pytest.mark.parametrize("weights_edited", [False, True])
def test_a_folder_saved_without_hashes_is_replaced_and_loses_nothing(study, tmp_path, fixture, inner, weights_edited):
    out = Path(shutil.copytree(FIXTURES / fixture, tmp_path / "out"))
    (out / inner / "generation_config.json").write_text('{"temperature": 0.1}')
    for name in names(out):
        os.utime(out / name, (0, 200 if weights_edited and name.endswith("model.safetensors") else 100))
    (study if inner else study.quantize(RTN)).save(out, overwrite=True)
    assert (out / inner / "generation_config.json.kept").read_text() == '{"temperature": 0.1}'
    assert (out / inner / "model.safetensors.kept").exists() == weights_edited
    assert qw.Study.open(out).model if inner else qw.load(out).recipe.method == "rtn"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("moment", ["writing", ".new", "weights", "notes.txt", ".old", "deleting"])
def test_a_rerun_puts_right_what_a_killed_save_left(tmp_path, moment):
    """A moment that is the end of a name is just before that file or folder is renamed."""
    out = tmp_path / "out"
    save(out, "first")
    (out / "notes.txt").write_text("Mine")
    (out / "inner" / "weights").write_text("Edited")
    if not (child := os.fork()):
        try:
            rename, die = Path.rename, lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            Path.rename = lambda path, to: die() if path.name.endswith(moment) else rename(path, to)
            if moment == "writing":
                Provenance.write = die
            if moment == "deleting":
                remove = shutil.rmtree
                shutil.rmtree = lambda path, **options: (
                    die((path / "qworkbench.json").unlink())
                    if [*Path(path).glob("*.json")]
                    else remove(path, **options)
                )
            save(out, "second")
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL

    with pytest.raises(qw.QWorkbenchError, match="exists"):
        save(out, "third", overwrite=False)
    assert [path.name for path in tmp_path.iterdir()] == ["out"] and (out / "notes.txt").read_text() == "Mine"
    save(out, "third")
    assert names(out) == ["README.md", "inner/weights", "inner/weights.kept", "notes.txt", "qworkbench.json"]
    assert [(out / "inner" / name).read_text() for name in ("weights", "weights.kept")] == ["third", "Edited"]


def test_left_overs_are_found_under_any_tag(tmp_path):
    save(tmp_path / "out", "first")
    (tmp_path / "out").rename(tmp_path / ".out.0123abcd.old")
    for name in (".out.0123abcd.new", ".out.4567abcd.new", ".out.mine.new"):
        (tmp_path / name).mkdir()
    with claimed(tmp_path / "out"):
        assert (tmp_path / "out" / "inner" / "weights").read_text() == "first"
    assert sorted(path.name for path in tmp_path.iterdir()) == [".out.mine.new", "out"]


@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_every_file_gets_the_mode_that_the_umask_gives(study, tmp_path, umask):
    variant, usual = study.quantize(RTN), os.umask(umask)
    try:
        variant.save(tmp_path / "checkpoint")
        study.save(tmp_path / "study")
    finally:
        os.umask(usual)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


def test_a_full_disk_is_named_whichever_library_meets_it(tiny_folder, tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise Exception("No space left on device (os error 28)")  # as tokenizers does

    study = qw.Study(tiny_folder)
    monkeypatch.setattr(type(study.tokenizer), "save_pretrained", fail)
    with pytest.raises(qw.QWorkbenchError, match=r"No space left.*Free some space"):
        study.save(tmp_path / "study")
    assert not list(tmp_path.iterdir())
