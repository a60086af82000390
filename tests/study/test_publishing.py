"""Pushing checkpoints and ladders, to a mock of the hub on this machine."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, snapshot_download

import qworkbench as qw
from qworkbench.core.errors import CheckpointError, SettingError
from qworkbench.data.builtin import read_builtin
from qworkbench.study import publishing
from tests.support.helpers import assert_same_weights, logits
from tests.support.tiny import save_tiny
from tests.support.writable_hub import writable_hub
from tests.test_docs import DOCS, MODEL, run_commands, run_examples

REPO = "me/tiny-w4"
SOURCE_CARD = b"---\nlicense: other\nlicense_name: tiny-terms\nlicense_link: LICENSE\n---\n# Tiny"


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with writable_hub(monkeypatch, tmp_path / "cache") as server:
        yield server


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A study of a model from the hub, calibrated and scored on private files; and a ladder of two formats."""
    folder = tmp_path_factory.mktemp("publishing")
    files = {path.name: path.read_bytes() for path in save_tiny(folder / "source").iterdir()}
    (folder / "patients.txt").write_text(read_builtin(True)[:4000], encoding="utf-8")
    (folder / "patients-2.txt").write_text(read_builtin(False)[-4000:], encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch, writable_hub(patch, folder / "cache") as server:
        server.repositories["maker/tiny"] = files | {"README.md": SOURCE_CARD, "LICENSE": b"Share alike."}
        study = qw.Study("maker/tiny", device="cpu")
        study.calibrate(folder / "patients.txt", samples=64, seq_len=32)
        study.sweep(
            {"Q8_0": qw.Recipe(method="rtn", grid="q8_0"), "w4": qw.Recipe(method="gptq")}, out=folder / "ladder"
        )
        study.quantize(qw.Recipe(method="gptq"), name="w4", overwrite=True)  # or its card would keep the sweep's text
        study.perplexity("w4", text=folder / "patients-2.txt", seq_len=32, windows=2)
        study.variants["w4"].save(folder / "own name")
    return study, folder


def card_of(hub, repo=REPO, file="README.md"):
    return ModelCard(hub.repositories[repo][file].decode())


def follow(card):
    """Do as a card says, and give the models that it loads."""
    models = []
    for language, text in re.findall(r"```(sh|python)\n(.*?)\n```", card.text.split("## Recipe")[0], re.DOTALL):
        if language == "sh":
            _, _, repo, *flags = shlex.split(text)
            given = dict(zip(flags[::2], flags[1::2], strict=True))
            snapshot_download(repo, allow_patterns=given.get("--include"), local_dir=given["--local-dir"])
        else:
            assert all(Path(path).is_file() for path in re.findall(r" -[mf] (\S+)", text))
            exec(text, names := {})
            models.append(names["model"])
    return models


def test_a_pushed_ladder_loads_as_its_card_says(hub, made, run):
    study, folder = made
    shown = run("push", folder / "ladder", REPO, "--yes").out
    sent, card = hub.repositories[REPO], card_of(hub)
    assert not hub.public and "which is private" in shown and all(name in shown for name in sent if name[0] != ".")
    assert (card.data.license, card.data.license_name, card.data.base_model) == ("other", "tiny-terms", "maker/tiny")
    assert sent["LICENSE"] == b"Share alike." and card_of(hub, file="tiny-w4/README.md").data.license == "other"
    listed = re.findall("^## `tiny-(.*)`", card.text, re.MULTILINE)
    assert sorted(listed) == [*study.variants]
    for name, model in zip(listed, follow(card), strict=True):
        variant = study.variants[name]
        assert f"| {qw.load(folder / f'ladder/tiny-{name}').provenance.quality['kl']:.4f} ±" in card.text
        assert_same_weights(qw.load(f"tiny-{name}", device="cpu"), variant)
        torch.testing.assert_close(logits(model), logits(variant.model), atol=0.1, rtol=0.1)
    assert_same_weights(qw.load(f"{REPO}/tiny-Q8_0/tiny-Q8_0.gguf", device="cpu"), study.variants["Q8_0"])
    assert not qw.push("tiny-w4", "me/again", dry_run=True).notices  # what was fetched counts as unedited


def test_only_our_files_are_sent_and_nothing_names_the_makers(hub, made, tmp_path):
    folder = Path(shutil.copytree(made[1] / "own name", tmp_path / "out"))
    (folder / "notes.txt").write_text("mine")
    assert {*re.findall(r"patients\S*txt", (folder / "README.md").read_text())} == {"patients.txt", "patients-2.txt"}
    assert qw.push(folder, REPO).sent
    sent = hub.repositories[REPO]
    assert sent.keys() ^ {path.name for path in folder.iterdir()} == {".gitattributes", "notes.txt"}
    for private in ("patients", "own name", str(made[1])):
        assert not [name for name, data in sent.items() if private.encode() in data]
    assert f"from_pretrained('{REPO}')" in card_of(hub).text and follow(card_of(hub))
    assert_same_weights(qw.load(REPO, device="cpu"), made[0].variants["w4"])

    (folder / "README.md").write_text("My own words")
    assert "Edited since the save" in qw.push(folder, "me/edited").notices[0]
    assert hub.repositories["me/edited"]["README.md"] == b"My own words"
    (folder / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(CheckpointError, match="has changed since it was saved"):
        qw.push(folder, "me/broken")
    (folder / "LICENSE").unlink()
    (folder / "LICENSE").symlink_to(made[1] / "patients.txt")
    with pytest.raises(CheckpointError, match="only links to it"):
        qw.push(folder, "me/broken")


def test_a_variant_is_pushed_and_another_takes_its_place_only_if_asked(hub, made, capsys):
    study = qw.Study(made[1] / "source", device="cpu")
    packed, gguf = (study.quantize(qw.Recipe(method="rtn", grid=grid)) for grid in ("int", "q8_0"))
    assert not packed.push(REPO, dry_run=True).sent and not hub.repositories
    first = packed.push(REPO)
    assert "model.safetensors" in capsys.readouterr().out and "no licence" in first.notices[0]
    assert {fate for _, fate in packed.push(REPO).files.values()} == {"there already"}
    with pytest.raises(CheckpointError, match="holds other versions of"):
        gguf.push(REPO)
    hub.repositories[REPO]["paper.pdf"] = b"theirs"
    second = gguf.push(REPO, overwrite=True, public=True)
    assert second.files["model.safetensors"][1] == "deleted there" and not second.public and not hub.public
    assert {"paper.pdf", "tiny-w4.gguf"} <= hub.repositories[REPO].keys() and follow(card_of(hub))
    assert_same_weights(qw.load(REPO, device="cpu"), gguf)


def test_an_interrupted_push_leaves_nothing_and_can_be_run_again(hub, made, run):
    command, hub.takes = ["push", made[1] / "ladder", REPO, "--yes"], 1
    assert "Push again" in run(*command, status=2).err and [*hub.repositories[REPO]] == [".gitattributes"]
    hub.takes = 100
    run(*command)
    assert len(hub.uploads) == 2 and {*hub.uploads} <= {*hub.repositories[REPO].values()}


def test_nothing_is_sent_where_it_would_surprise(hub, made, run, monkeypatch):
    def refused(*args, folder=made[1] / "own name"):
        return run("push", folder, *args, status=2).err

    hub.repositories = {"me/open": {}, "me/used": {"notes.md": b"x"}, "me/model": {"big.safetensors": b"x"}}
    hub.public, before = {"me/open"}, repr(hub.repositories)
    assert "is public" in refused("me/open", "--yes") and "other files: notes.md" in refused("me/used", "--yes")
    assert "other weights" in refused("me/model", "--yes", "--overwrite")
    assert "Add --yes" in refused(REPO) and "owner/name" in refused("tiny", "--yes") and "REPO" in refused().upper()
    assert "no checkpoint that was saved here" in refused(REPO, "--yes", folder=made[1] / "source")
    assert "PUBLIC" in run("push", made[1] / "own name", "me/open", "--public", "--dry-run").out
    monkeypatch.setenv("HF_TOKEN", "hf_reader")
    assert "does not let your token write" in refused(REPO, "--yes")
    monkeypatch.setattr(publishing, "get_token", lambda: None)
    with pytest.raises(SettingError, match="hf auth login"):
        made[0].variants["w4"].push(REPO)
    assert repr(hub.repositories) == before and not hub.uploads


def test_the_manuals_examples(hub, run, tmp_path):
    save_tiny(tmp_path / MODEL)
    run_examples(DOCS / "publish.md", {})
    run_commands(DOCS / "publish.md", run)
    assert [len(follow(card_of(hub, repo))) for repo in hub.repositories] == [1, 2]


def test_a_new_repository_is_public_if_that_is_asked(hub, made):
    assert qw.push(made[1] / "own name", REPO, public=True).public and hub.public == {REPO}
