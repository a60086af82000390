"""A local server that answers as the hub does."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants, hf_api
from transformers.utils import hub

_PATH = re.compile(r"(?:/api/models|/datasets)?/([^/]+/[^/]+)(?:/(resolve|tree|revision)/([^/]+)/?(.*))?")


def commit_of(files):
    return hashlib.sha1(
        repr(sorted((name, hashlib.sha1(data).digest()) for name, data in files.items())).encode()
    ).hexdigest()


def point_at(monkeypatch, endpoint, cache):
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    for client in (hf_api.api, hub.hf_api()):
        monkeypatch.setattr(client, "endpoint", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)


@contextmanager
def mock_hub(monkeypatch, cache):
    """Fill the server's `repositories`, as {"owner/name": {"file": bytes}}. `sent` counts the bytes of each file.

    `revisions` has other files by name and revision, and a `status` answers every request.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name, asked, revision, file = _PATH.fullmatch(self.path.split("?")[0]).groups("")
            files = server.repositories.get(name)
            problem = "GatedRepo" if name in server.gated else "RepoNotFound" if files is None else None
            if not problem and revision not in ("", "main"):
                files = server.revisions.get((name, revision))
                problem = "RevisionNotFound" if files is None else None
            if files:
                server.revisions[name, commit_of(files)] = dict(files)
            commit = commit_of(files or {})
            if files and asked != "resolve" and not file:
                listing = [{"type": "file", "path": path, "size": 0, "oid": commit} for path in files]
                files = {"": json.dumps(listing if asked == "tree" else {"id": name, "sha": commit}).encode()}
            problem = None if server.status else problem or (None if file in files else "EntryNotFound")
            data = b"" if problem or server.status else files[file]
            self.send_response(server.status or {None: 200, "GatedRepo": 403}.get(problem, 404))
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
            self.send_header("Content-Length", str(len(data)))
            if problem:
                self.send_header("X-Error-Code", problem)
            self.end_headers()
            return file, data

        def do_GET(self):
            file, data = self.do_HEAD()
            with suppress(ConnectionError):
                for start in range(0, min(len(data), server.breaks_after), 2**14):
                    server.sent[file] = server.sent.get(file, 0) + self.wfile.write(data[start : start + 2**14])

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories, server.gated, server.sent, server.breaks_after = {}, set(), {}, 2**40
        server.revisions, server.status = {}, None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        point_at(monkeypatch, f"http://127.0.0.1:{server.server_port}", cache)
        yield server
        server.shutdown()
