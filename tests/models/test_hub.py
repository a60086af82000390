"""Models and corpora from a local stand-in for the hub, and each way in which that goes wrong."""

import errno
import gzip
import io
import json
import shutil
import socket
import time
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import file_download

import qworkbench as qw
from qworkbench.data import calibration, web_corpora, wikitext
from qworkbench.data.builtin import read_builtin
from qworkbench.data.sources import documents
from qworkbench.models.loading.hub import hf_hub_download
from qworkbench.models.loading.source import Source
from tests.data.test_readers import PACKED, as_lines
from tests.support.helpers import logits
from tests.support.hub import mock_hub, point_at
from tests.support.tiny import save_tiny, tiny_model


@pytest.fixture
def hub(monkeypatch, tmp_path, tiny_folder):
    with mock_hub(monkeypatch, tmp_path / "cache") as server:
        server.repositories["own/tiny"] = {path.name: path.read_bytes() for path in tiny_folder.iterdir()}
        yield server


@pytest.fixture
def sharded(hub, tmp_path):
    tiny_model().save_pretrained(tmp_path / "sharded", max_shard_size="200kB")
    hub.repositories["own/sharded"] = {path.name: path.read_bytes() for path in (tmp_path / "sharded").iterdir()}
    return sorted(name for name in hub.repositories["own/sharded"] if name.endswith(".safetensors"))


@pytest.fixture
def disconnect(monkeypatch, tmp_path):
    """To a port that is ours, and on which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield lambda: point_at(monkeypatch, f"http://127.0.0.1:{closed.getsockname()[1]}", tmp_path / "cache")


def refusal(name):
    with pytest.raises(qw.QWorkbenchError) as caught:
        Source.at(name).weight_files()
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_shards_are_downloaded_and_then_found_with_no_network(sharded, disconnect):
    paths = Source.at("own/sharded").weight_files()
    assert [path.name for path in paths] == sharded and len(paths) > 1
    disconnect()
    assert Source.at("own/sharded").weight_files() == paths
    paths[1].unlink()
    assert "hub cannot be reached" in refusal("own/sharded")


def test_no_network(hub, disconnect):
    assert Source.at("own/tiny").config.model_type == "llama"
    disconnect()
    assert "hub cannot be reached" in refusal("own/tiny") and "hub cannot be reached" in refusal("own/other")


def test_with_no_network_nothing_is_tried_again_and_a_cached_model_loads(hub, disconnect, monkeypatch):
    for name in hub.repositories["own/tiny"]:
        Source.at("own/tiny").file(name)
    disconnect()
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    monkeypatch.setattr(wikitext, "hf_hub_download", hf_hub_download)
    assert "built-in text" in qw.Study("own/tiny", device="cpu").perplexity(windows=1).protocol.text
    assert "hub cannot be reached" in refusal("own/other") and not waits


def test_a_typo_and_a_gated_model(hub):
    assert "nor a model on the hub. Check the spelling" in refusal("own/tinny")
    hub.gated.add("own/tiny")
    assert "own/tiny is gated" in refusal("own/tiny")


@pytest.mark.parametrize(
    ("status", "cause"), [(403, "refuses access"), (429, "too many requests"), (503, "out of service")]
)
def test_a_refusal_is_named_and_a_cached_model_loads_without_waiting(hub, status, cause, monkeypatch):
    expected = logits(qw.Study("own/tiny").model)
    hub.status, waits = status, []
    monkeypatch.setattr(time, "sleep", waits.append)
    assert f"{cause}" in (message := refusal("own/other")) and f"({status})" in message and "reached" not in message
    assert torch.equal(logits(qw.Study("own/tiny").model), expected) and not waits


def test_a_model_is_pinned_to_a_revision_and_a_study_to_the_commit_that_it_read(hub, tmp_path):
    older = {path.name: path.read_bytes() for path in save_tiny(tmp_path / "older", seed=1).iterdir()}
    hub.revisions["own/tiny", "v1"] = older | {"LICENSE": b"the older terms"}
    pinned, expected = qw.Study("own/tiny", revision="v1"), logits(tiny_model(seed=1))
    for model in (pinned.model, qw.Study("own/tiny@v1").model, qw.load("own/tiny", revision="v1").model):
        assert torch.equal(logits(model), expected)
    assert not torch.equal(logits(qw.Study("own/tiny").model), expected) and pinned.summary.name == "own/tiny"
    assert "no revision 'v2'" in refusal("own/tiny@v2")

    saved = pinned.quantize(qw.Recipe(method="rtn")).save(tmp_path / "out")
    assert (saved.path / "LICENSE").read_text() == "the older terms"
    pinned.save(tmp_path / "study")
    hub.revisions["own/tiny", "v1"] = hub.repositories["own/tiny"]
    assert torch.equal(logits(qw.Study.open(tmp_path / "study").model), expected)


def test_a_disk_that_fills_up(hub, monkeypatch):
    def full(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert Source.at("own/tiny").config.model_type == "llama"
    monkeypatch.setattr(file_download, "http_get", full)
    assert "is full" in refusal("own/tiny")


def test_a_model_that_will_not_fit_on_the_disk_is_refused_before_it_is_downloaded(hub, sharded, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    assert "is full: own/sharded needs 558.3 kB more, and 100.0 kB is free" in refusal("own/sharded")
    assert not hub.sent.keys() & sharded


def test_a_pickle_is_downloaded_only_if_there_is_nothing_else(hub):
    torch.save(tiny_model(seed=1).state_dict(), pickled := io.BytesIO())
    files = hub.repositories["own/tiny"]
    files["pytorch_model.bin"] = pickled.getvalue()
    assert torch.equal(logits(qw.Study("own/tiny").model), logits(tiny_model())) and "pytorch_model.bin" not in hub.sent
    hub.repositories["own/old"] = {name: data for name, data in files.items() if name != "model.safetensors"}
    assert torch.equal(logits(qw.Study("own/old").model), logits(tiny_model(seed=1)))


def test_c4_and_pileval_by_name(hub, study):
    rows = [{"text": text, "meta": {"set": "a"}} for text in read_builtin(True).split("\n\n")[:80]]
    texts, (train, validation), pileval = [row["text"] for row in rows], web_corpora.C4, web_corpora.PILEVAL[0]
    hub.repositories["allenai/c4"] = {
        "en/c4-train.00000-of-01024.json.gz": gzip.compress(as_lines(rows[:40]).encode()),
        "en/c4-validation.00000-of-00008.json.gz": gzip.compress(as_lines(rows[40:]).encode()),
    }
    hub.repositories["mit-han-lab/pile-val-backup"] = {"val.jsonl.zst": PACKED[".zst"](as_lines(rows).encode())}
    assert [list(documents("c4", part)) for part in (True, False)] == [texts[:40], texts[40:]]
    calibrating, held_out = (list(documents("pileval", part)) for part in (True, False))
    assert held_out == texts[3::4] and sorted(calibrating + held_out) == sorted(texts)
    assert study.calibrate("C4", samples=4).windows == study.calibrate(texts[:40], samples=4).windows
    assert study.perplexity(text="c4", windows=1).protocol.text == validation.name
    assert hub.sent.keys() == {train.path, validation.path, pileval.path}


def test_only_the_start_of_a_corpus_is_fetched_and_a_broken_connection_is_explained(hub, study, monkeypatch):
    data = gzip.compress(as_lines([{"text": read_builtin(True)[:2000]}] * 2000).encode(), compresslevel=0)
    hub.repositories["allenai/c4"], hub.breaks_after = {web_corpora.C4[0].path: data}, 1_000_000
    with pytest.raises(qw.QWorkbenchError, match="C4 train could not be fetched"):
        study.calibrate("c4", samples=4)
    monkeypatch.setattr(calibration, "READ_CHARACTERS", 10_000)
    assert study.calibrate("c4", samples=4).text == "the start of C4 train"


def test_a_corpus_that_is_out_of_reach_is_explained_or_taken_from_the_cache(hub, disconnect):
    with pytest.raises(qw.QWorkbenchError, match=r"status 404.*copy of val\.jsonl\.zst"):
        next(documents("pileval", True))
    file = web_corpora.C4[0]
    hub.repositories[file.repository] = {file.path: gzip.compress(json.dumps({"text": "Kept"}).encode())}
    file_download.hf_hub_download(file.repository, file.path, repo_type="dataset")
    disconnect()
    assert list(documents("c4", True)) == ["Kept"]
    with pytest.raises(qw.QWorkbenchError, match=r"C4 validation could not be fetched.*Connect"):
        next(documents("c4", False))
