"""C4 and pileval. Each is a file of hundreds of megabytes on the hub, of which only the start is fetched."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from qworkbench.errors import TextError, first_line

SECONDS = 30


@dataclass(frozen=True)
class HubFile:
    name: str
    repository: str
    path: str


# For calibration, and for evaluation.
C4 = (
    HubFile("C4 train", "allenai/c4", "en/c4-train.00000-of-01024.json.gz"),
    HubFile("C4 validation", "allenai/c4", "en/c4-validation.00000-of-00008.json.gz"),
)
PILEVAL = (
    HubFile("pileval (calibration part)", "mit-han-lab/pile-val-backup", "val.jsonl.zst"),
    HubFile("pileval (held-out part)", "mit-han-lab/pile-val-backup", "val.jsonl.zst"),
)


def cached(file: HubFile) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(file.repository, file.path, repo_type="dataset")
    return Path(path) if isinstance(path, str) else None


@contextmanager
def opened(file: HubFile) -> Iterator[IO[bytes]]:
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    if path := cached(file):
        with path.open("rb") as stream:
            yield stream
        return
    try:
        session, url = get_session(), hf_hub_url(file.repository, file.path, repo_type="dataset")
        request = session.build_request("GET", url, headers=build_hf_headers(), timeout=SECONDS)
        response = session.send(request, stream=True, follow_redirects=True)
    except Exception as error:  # the hub's client passes on its HTTP library's errors as they are
        raise _unavailable(file, first_line(error).split(". ")[0]) from error
    try:
        if response.status_code != 200:
            raise _unavailable(file, f"status {response.status_code}")
        yield io.BufferedReader(_Download(response.iter_bytes(), file))
    finally:
        response.close()


def _unavailable(file: HubFile, reason: str) -> TextError:
    return TextError(
        f"{file.name} could not be fetched from the hub ({reason}).",
        f"Connect to the network, or give the path of a copy of {file.path} from {file.repository}.",
    )


class _Download(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes], file: HubFile) -> None:
        self._pieces, self._file, self._waiting = pieces, file, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            waiting = self._waiting or next(self._pieces, b"")
        except Exception as error:
            raise _unavailable(self._file, first_line(error)) from error
        count = min(len(buffer), len(waiting))
        buffer[:count], self._waiting = waiting[:count], waiting[count:]
        return count
