"""Real code to calibrate on, read from the packages that we need anyway. None of them is imported for it.

Python's standard library is left for scoring, and our own source would change the calibration with every release.
"""

import re
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

# By many authors, and on many subjects. Another version of a package may lack a file, and the others then stand in.
FILES = (
    "fsspec/caching.py",
    "fsspec/implementations/ftp.py",
    "fsspec/implementations/http.py",
    "huggingface_hub/lfs.py",
    "jinja2/lexer.py",
    "jinja2/loaders.py",
    "networkx/algorithms/shortest_paths/astar.py",
    "networkx/readwrite/gml.py",
    "numba/core/controlflow.py",
    "numpy/lib/_datasource.py",
    "numpy/lib/tests/test_io.py",
    "packaging/version.py",
    "psutil/_pslinux.py",
    "rich/markdown.py",
    "sympy/ntheory/primetest.py",
    "sympy/utilities/iterables.py",
    "torch/hub.py",
    "torch/optim/lr_scheduler.py",
    "torch/utils/collect_env.py",
    "tqdm/std.py",
    "transformers/models/gpt2/modeling_gpt2.py",
    "transformers/models/whisper/english_normalizer.py",
    "yaml/constructor.py",
    "yaml/emitter.py",
    # C, C++, JavaScript, CMake, YAML and HTML
    "numba/_helperlib.c",
    "torch/include/ATen/native/UpSample.h",
    "torch/include/c10/util/intrusive_ptr.h",
    "pyarrow/src/arrow/python/datetime.cc",
    "torch/utils/model_dump/code.js",
    "torch/share/cmake/Caffe2/public/utils.cmake",
    "torch/_export/serde/schema.yaml",
    "numba/core/annotations/template.html",
)
EXCERPT_CHARACTERS = 12_000
STARTS = (0.3, 0.0, 0.6, 0.45, 0.15)  # how far into a file: were all read from the top, we would see little but imports
LICENCE = re.compile(r"licen[cs]e|copyright|warrant|redistribut", re.IGNORECASE)


@cache
def code_pieces() -> tuple[str, ...]:
    """An excerpt of each file that is there."""
    excerpts = (_excerpt(_source(name), STARTS[index % len(STARTS)]) for index, name in enumerate(FILES))
    return tuple(filter(None, excerpts))


def _source(name: str) -> str:
    package, _, inside = name.partition("/")
    with suppress(OSError, ValueError):  # a missing file, one that is not UTF-8, or a module that has no spec
        if (spec := find_spec(package)) and spec.origin:
            return (Path(spec.origin).parent / inside).read_text(encoding="utf-8")
    return ""


def _excerpt(source: str, start: float) -> str:
    paragraphs = [paragraph for paragraph in source.split("\n\n") if not LICENCE.search(paragraph)]
    text = "\n\n".join(paragraphs[int(start * len(paragraphs)) :])
    return text[:EXCERPT_CHARACTERS].rpartition("\n")[0].strip("\n")
