"""Tensors that are views of a file. They take memory only while they are read, so they can outweigh it."""

import errno
import json
import mmap
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from weakref import WeakKeyDictionary

import torch
from safetensors import safe_open
from torch import Tensor

from qworkbench.core.errors import CheckpointError, ModelError

ALIGNMENT = 64
READ_AT_ONCE = 2**21  # values
_DTYPES = {
    **{"BOOL": torch.bool, "U8": torch.uint8, "BF16": torch.bfloat16},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
}
_NO_RESERVE = 0x4000  # or Linux would refuse a file that is larger than its memory
_starts: WeakKeyDictionary[mmap.mmap, int] = WeakKeyDictionary()  # a mapping lives as long as any view of it
_files: WeakKeyDictionary[mmap.mmap, tuple[Path, os.stat_result]] = WeakKeyDictionary()  # as each was when mapped


def scratch_folder() -> Path:
    """Where what does not fit in memory goes. It is not /tmp, which on many systems is memory too."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("QWORKBENCH_SCRATCH") or Path(cache) / "qworkbench").expanduser()


@contextmanager
def explaining_scratch() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"{scratch_folder()} cannot take what does not fit in memory: {error.strerror}.",
            "Remove some variants, or raise `ulimit -n`: each streamed block holds a file open."
            if error.errno == errno.EMFILE
            else "Free some space there, or set QWORKBENCH_SCRATCH to another folder.",
        ) from error


def scratch_file() -> IO[bytes]:
    """It has no name, so it is gone once nothing uses it, however the process ends."""
    scratch_folder().mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=scratch_folder())


def raw(tensor: Tensor) -> memoryview:
    """A tensor's bytes, without a copy if it is contiguous and on the CPU."""
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def mapped_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file. Its own reader checks the header, but keeps every page that is read."""
    with safe_open(path, "numpy") as checked, path.open("rb") as file:  # torch's would reserve the file's whole size
        length = int.from_bytes(file.read(8), "little")
        header, whole, tensors = json.loads(file.read(length)), _mapped(file, path), {}
        for name in checked.keys():  # noqa: SIM118 (it is no dict)
            start, end = (8 + length + offset for offset in header[name]["data_offsets"])
            if (dtype := _DTYPES.get(header[name]["dtype"])) is None:
                raise CheckpointError(
                    f"In {path}, {name} has the dtype {header[name]['dtype']}.", "Give another model."
                )
            data = whole[start:end].clone() if start % dtype.itemsize else whole[start:end]
            tensors[name] = data.view(dtype).view(header[name]["shape"])
    return tensors


def spilled(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The same tensors, moved out to a scratch file."""
    if not any(tensor.numel() for tensor in tensors):
        return list(tensors)
    with explaining_scratch(), scratch_file() as file:
        starts = []
        for tensor in tensors:
            starts.append(file.tell())
            file.write(raw(tensor))
            file.write(bytes(-tensor.nbytes % ALIGNMENT))
        file.flush()
        whole = _mapped(file)
    return [whole[at : at + t.nbytes].view(t.dtype).view(t.shape) for at, t in zip(starts, tensors, strict=True)]


def is_mapped(tensor: Tensor) -> bool:
    return tensor.is_cpu and any(0 <= tensor.data_ptr() - start < len(pages) for pages, start in [*_starts.items()])


def check_unchanged(tensors: Iterable[Tensor]) -> None:
    """A view changes with its file, if that is written over in place, as `cp` does. One that is replaced lives on."""
    spans = {}
    for pages, (path, then) in [*_files.items()]:
        with suppress(OSError):
            now = path.stat()
            if os.path.samestat(now, then) and (now.st_mtime_ns, now.st_size) != (then.st_mtime_ns, then.st_size):
                spans[range(_starts[pages], _starts[pages] + len(pages))] = path
    for tensor in tensors if spans else ():
        if changed := next((path for span, path in spans.items() if tensor.data_ptr() in span), None):
            raise ModelError(
                f"{changed} has been written over since the model was opened, and some weights are read from it.",
                "Open the model again. Put new weights in another folder while a study is open.",
            )


def in_parts(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching stretches of tensors of one size. What was read of a file is let go of after each."""
    for parts in zip(*(tensor.reshape(-1).split(READ_AT_ONCE) for tensor in tensors), strict=True):
        yield parts
        release_pages()


def in_memory(tensor: Tensor) -> Tensor:
    """The tensor itself, or if it is a view of a file, a copy. A large one is never in memory twice."""
    if not is_mapped(tensor):
        return tensor
    if tensor.numel() <= READ_AT_ONCE:
        return tensor.clone()
    copy = tensor.new_empty(tensor.shape)
    for target, source in in_parts(copy, tensor):
        target.copy_(source)
    return copy


def release_pages() -> None:
    """Let go of all that has been read. The system keeps it cached while it has room, and else reads it again."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for pages in [*_starts]:
            pages.madvise(mmap.MADV_DONTNEED)


@torch.inference_mode(False)
def _mapped(file: IO[bytes], path: Path | None = None) -> Tensor:
    if sys.platform == "linux":  # either way it is private, so a write can never reach the file
        pages = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    else:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    whole = torch.frombuffer(pages, dtype=torch.uint8)
    _starts[pages] = whole.data_ptr()
    if path:
        _files[pages] = path.resolve(), os.fstat(file.fileno())
    return whole
