"""C4 and pileval. Each is a file of hundreds of megabytes on the hub, of which only the start is fetched."""

import io
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from huggingface_hub import get_session, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers

from qworkbench.core.errors import TextError, first_line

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
    path = try_to_load_from_cache(file.repository, file.path, repo_type="dataset")
    return Path(path) if isinstance(path, str) else None


def opened(file: HubFile) -> IO[bytes]:
    return path.open("rb") if (path := cached(file)) else io.BufferedReader(_Download(file))


def _pieces(file: HubFile) -> Generator[bytes, None, None]:
    url, headers = hf_hub_url(file.repository, file.path, repo_type="dataset"), build_hf_headers()
    try:
        with get_session().stream("GET", url, headers=headers, timeout=SECONDS, follow_redirects=True) as response:
            if response.status_code != 200:
                raise ConnectionError(f"status {response.status_code}")
            yield from response.iter_bytes()
    except Exception as error:  # the hub's client passes on its HTTP library's errors as they are
        raise TextError(
            f"{file.name} could not be fetched from the hub ({first_line(error).split('. ')[0]}).",
            f"Connect to the network, or give the path of a copy of {file.path} from {file.repository}.",
        ) from error


class _Download(io.RawIOBase):
    def __init__(self, file: HubFile) -> None:
        self._pieces, self._waiting = _pieces(file), b""

    def close(self) -> None:
        self._pieces.close()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        waiting = self._waiting or next(self._pieces, b"")
        count = min(len(buffer), len(waiting))
        buffer[:count], self._waiting = waiting[:count], waiting[count:]
        return count
