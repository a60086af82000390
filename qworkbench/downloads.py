"""A route of the Jupyter server that streams a kernel's files to the browser. A folder goes as a zip.

The server gives out only what a kernel has offered. An offer is a ticket: a private file with a random name, which
holds the path. So a download takes both the server's token and a ticket that only one page was told.
"""

import json
import secrets
import zipfile
from collections.abc import Iterator
from io import RawIOBase
from pathlib import Path
from typing import Any

from jupyter_core.paths import jupyter_runtime_dir

ROUTE = "qworkbench/download/"
PIECE = 2**20


def offer(path: Path) -> str:
    """Returns the ticket."""
    ticket = secrets.token_hex(24)
    _tickets().mkdir(mode=0o700, parents=True, exist_ok=True)
    (_tickets() / ticket).write_text(json.dumps(str(path.resolve())), encoding="utf-8")
    return ticket


def withdraw(ticket: str) -> None:
    (_tickets() / ticket).unlink(missing_ok=True)


def offered(ticket: str) -> Path | None:
    try:
        path = Path(json.loads((_tickets() / ticket).read_text(encoding="utf-8")))
    except (OSError, ValueError):
        return None
    return path if path.exists() else None


def download_name(path: Path) -> str:
    return f"{path.name}.zip" if path.is_dir() else path.name


def pieces(path: Path) -> Iterator[bytes]:
    """The bytes of a file, or of a folder's zip, a megabyte or so at a time. Weights do not compress."""
    if not path.is_dir():
        with path.open("rb") as file:
            yield from iter(lambda: file.read(PIECE), b"")
        return
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for member in sorted(each for each in path.rglob("*") if each.is_file() and not each.is_symlink()):
            entry = zipfile.ZipInfo.from_file(member, member.relative_to(path.parent), strict_timestamps=False)
            with archive.open(entry, "w") as inside:
                for piece in pieces(member):
                    inside.write(piece)
                    yield pipe.take()
    yield pipe.take()


class _Pipe(RawIOBase):
    def __init__(self) -> None:
        self._held: list[bytes] = []

    def write(self, data: Any) -> int:
        self._held.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        held, self._held = self._held, []
        return b"".join(held)


def _tickets() -> Path:
    return Path(jupyter_runtime_dir(), "qworkbench-downloads")


def route(base_url: str) -> tuple[str, type]:
    """The pattern and the handler. A kernel needs neither, so the server's packages are imported only here."""
    from asyncio import to_thread
    from urllib.parse import quote

    from jupyter_server.auth.decorator import authorized
    from jupyter_server.base.handlers import JupyterHandler
    from jupyter_server.utils import url_path_join
    from tornado import iostream, web

    class DownloadHandler(JupyterHandler):
        auth_resource = "contents"

        @web.authenticated
        @authorized
        def head(self, ticket: str) -> None:
            self._describe(ticket)

        @web.authenticated
        @authorized
        async def get(self, ticket: str) -> None:
            stream = pieces(self._describe(ticket))
            try:
                while (piece := await to_thread(next, stream, None)) is not None:
                    self.write(piece)
                    await self.flush()  # waits for the browser, so that one piece at most is held
            except (OSError, iostream.StreamClosedError):
                self.request.connection.close()  # type: ignore[union-attr]  # so the browser sees that it broke off

        def _describe(self, ticket: str) -> Path:
            if (path := offered(ticket)) is None:
                raise web.HTTPError(404)
            self.set_header("Content-Type", "application/octet-stream")
            self.set_header("Content-Disposition", f"attachment; filename*=utf-8''{quote(download_name(path))}")
            self.set_header("Cache-Control", "no-store")
            if path.is_file():
                self.set_header("Content-Length", path.stat().st_size)
            return path

        def compute_etag(self) -> None:
            return None

    return url_path_join(base_url, f"{ROUTE}([0-9a-f]{{48}})"), DownloadHandler


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    server.web_app.add_handlers(".*$", [route(server.base_url)])
