"""A local server that takes uploads as the hub does, with large files by git-lfs, and serves them again."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants

from tests.support.hub import commit_of, point_at

TOKEN = "hf_dummy"
LARGE = (".gguf", ".safetensors")
_PATH = re.compile(
    r"(?:/api/models)?/([^/]+/[^/]+?)(?:\.git)?(?:/(resolve|tree|revision|preupload|commit|info)/[^/]+/?(.*))?"
)


def _described(path, data):
    entry = {"type": "file", "path": path, "size": len(data)}
    if path.endswith(LARGE):
        return entry | {
            "oid": "0" * 40,
            "lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 1},
        }
    return entry | {"oid": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()}


class Handler(BaseHTTPRequestHandler):
    def answer(self, content=None, status=200, **headers):
        data = content if isinstance(content, bytes) else json.dumps(content or {} if content != [] else []).encode()
        self.send_response(status)
        for name, value in {
            "Content-Length": len(data),
            "ETag": f'"{hashlib.sha256(data).hexdigest()}"',
            **headers,
        }.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def do_GET(self):
        hub, found = self.server, _PATH.fullmatch(unquote(self.path.split("?")[0]))
        name, asked, file = found.groups("") if found else ("", "", "")
        if (files := hub.repositories.get(name)) is None:
            return self.answer(status=404, X_Error_Code="RepoNotFound")
        commit = commit_of(files)
        if asked in ("", "revision"):
            return self.answer({"id": name, "sha": commit, "private": name not in hub.public})
        if asked == "tree" and not file:
            return self.answer([_described(path, data) for path, data in files.items()])
        if file not in files:
            return self.answer(status=404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self.answer(files[file], X_Repo_Commit=commit)

    do_HEAD = do_GET

    def do_PUT(self):
        hub, data = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        with hub.lock:
            if len(hub.uploads) >= hub.takes:
                return self.answer(status=400)
            hub.uploads.append(data)
        return self.answer()

    def do_POST(self):
        hub, body, path = self.server, self.rfile.read(int(self.headers["Content-Length"])), self.path.split("?")[0]
        blobs = {hashlib.sha256(data).hexdigest(): data for data in hub.uploads}
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(status=403)
        if path == "/api/validate-yaml":
            return self.answer()
        if path == "/api/repos/create":
            asked = json.loads(body)
            if (name := f"{asked['organization']}/{asked['name']}") in hub.repositories:
                return self.answer(status=409)
            hub.repositories[name] = {".gitattributes": b"*.gguf filter=lfs"}
            hub.public |= set() if asked.get("private") or asked.get("visibility") == "private" else {name}
            return self.answer({"url": f"{hub.url}/{name}"})
        name, asked, _ = _PATH.fullmatch(path).groups()
        if asked == "preupload":
            modes = {
                file["path"]: "lfs" if file["path"].endswith(LARGE) else "regular" for file in json.loads(body)["files"]
            }
            return self.answer(
                {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
            )
        if asked == "info":
            wanted = {"actions": {"upload": {"href": f"{hub.url}/upload"}}}
            return self.answer(
                {"objects": [o | ({} if o["oid"] in blobs else wanted) for o in json.loads(body)["objects"]]}
            )
        files = hub.repositories[name]
        for key, value in ((line["key"], line["value"]) for line in map(json.loads, body.splitlines())):
            if key == "deletedFile":
                del files[value["path"]]
            elif key != "header":
                files[value["path"]] = blobs[value["oid"]] if key == "lfsFile" else base64.b64decode(value["content"])
        return self.answer({"commitUrl": f"{hub.url}/{name}/commit/{commit_of(files)}", "commitOid": commit_of(files)})

    def log_message(self, *args):
        pass


@contextmanager
def writable_hub(monkeypatch, cache):
    """`repositories` are {"owner/name": {"file": bytes}}, and `public` has the names of those that anyone can see.

    `uploads` are the large files that have arrived. It `takes` only so many.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories, server.public, server.uploads, server.takes = {}, set(), [], 100
        server.url, server.lock = f"http://127.0.0.1:{server.server_port}", threading.Lock()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        point_at(monkeypatch, server.url, cache)
        for name, value in {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        yield server
        server.shutdown()
