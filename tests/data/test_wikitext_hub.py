"""The hub path for WikiText-2, against a local server that answers as the hub does."""

import hashlib
import io
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow
import pytest
from huggingface_hub import hf_hub_download
from pyarrow import parquet

import qworkbench as qw
from qworkbench.data import wikitext

PREFIX = "/datasets/Salesforce/wikitext/resolve/main/wikitext-2-raw-v1/"


def as_parquet(raw_file):
    """The hub has one row for each line, and an empty row for a blank one."""
    with raw_file.open(encoding="utf-8") as lines:
        table = pyarrow.table({"text": [line if line.strip() else "" for line in lines]})
    buffer = io.BytesIO()
    parquet.write_table(table, buffer)
    return buffer.getvalue()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The splits that the server holds, by name."""
    splits = {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            data = splits.get(self.path.removeprefix(PREFIX).removesuffix("-00000-of-00001.parquet"), b"")
            self.send_response(200 if data else 404)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
            self.send_header("Content-Length", str(len(data)))
            if not data:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        local = partial(
            hf_hub_download, endpoint=f"http://127.0.0.1:{server.server_port}", cache_dir=tmp_path, token=False
        )
        monkeypatch.setattr(wikitext, "hf_hub_download", local)
        yield splits
        server.shutdown()


def test_the_hubs_parquet_gives_the_same_text_as_the_raw_files(hub, wikitext_folder, monkeypatch, study):
    monkeypatch.delenv(wikitext.VARIABLE)
    hub["test"] = as_parquet(wikitext_folder / "wiki.test.raw")
    hub["validation"] = as_parquet(wikitext_folder / "wiki.valid.raw")
    assert wikitext.wikitext_rows(False) == wikitext.wikitext_rows(False, wikitext_folder)

    calibration = study.calibrate("wikitext2")
    assert calibration.text == "WikiText-2 validation"
    assert calibration.windows == study.calibrate(wikitext_folder / "wiki.valid.raw").windows
    assert study.perplexity(windows=2).protocol.text == "WikiText-2 test"

    hub["train"] = hub["validation"]
    assert study.calibrate("wikitext2").text == "WikiText-2 train"


def test_a_damaged_download_is_explained(hub, study):
    hub["train"] = b"not parquet"
    with pytest.raises(qw.QWorkbenchError, match="damaged"):
        study.calibrate("wikitext2")
