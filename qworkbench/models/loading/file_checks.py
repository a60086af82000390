"""Look over a model's files before transformers does: within limits, whole, and naming nothing outside their folder."""

import codecs
import json
from pathlib import Path
from typing import Any

from safetensors import safe_open

from qworkbench.core.display import size
from qworkbench.core.errors import ModelError, TextError
from qworkbench.core.files import MEGABYTE, is_bare_name, read_bytes, read_json, respelt

# In the order in which they are looked for.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_CONFIG = "adapter_config.json"
# A model with a trillion parameters has an index of about 15 MB, and under 200 shards and blocks.
HEADER_BYTES = 64 * MEGABYTE
MOST_SHARDS = 10_000
MOST_BLOCKS = 10_000

_AGAIN = "Fetch the model again."
_NAMING_FILES = ("transformers_weights", "configuration_files", "fast_tokenizer_files")


def check_settings(path: Path, model: str) -> None:
    """For config.json and its kin. transformers reads them itself, and takes nothing but UTF-8 with no mark."""
    try:
        data = read_bytes(path, HEADER_BYTES)
        if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise TextError(f"{path.name} starts with a byte-order mark.", "Save it as UTF-8 without one.")
        settings = respelt(json.loads(data.decode()), (), path.name)
    except TextError as error:
        raise ModelError(f"{model} cannot be read: {error.cause}", error.remedy) from error
    except UnicodeDecodeError as error:
        raise ModelError(f"{model} cannot be read: {path.name} is not UTF-8.", "Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{model} cannot be read: {path.name} is not valid JSON ({error}).", _AGAIN) from error
    if not isinstance(settings, dict):
        raise ModelError(f"{model} cannot be read: {path.name} does not hold settings.", _AGAIN)
    for key in _NAMING_FILES:
        named = settings.get(key) or []
        for name in named if isinstance(named, list) else [named]:
            _check_name(name, path, model)
    for part in (settings, settings.get("text_config")):
        blocks = part.get("num_hidden_layers", part.get("n_layer")) if isinstance(part, dict) else None
        if isinstance(blocks, int) and blocks > MOST_BLOCKS:
            raise ModelError(f"{model} claims {blocks:,} blocks, and the limit is {MOST_BLOCKS:,}.", _AGAIN)


def read_index(path: Path, model: str) -> tuple[list[str], int]:
    """The names of the shards, and the bytes that the index says they hold."""
    try:
        index = read_json(path, HEADER_BYTES)
        names, total = sorted(set(index["weight_map"].values())), int(index.get("metadata", {}).get("total_size", 0))
    except TextError as error:
        raise ModelError(error.cause, _AGAIN) from error
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise ModelError(f"{path.name} of {model} does not list the weights.", _AGAIN) from error
    if not 0 < len(names) <= MOST_SHARDS:
        raise ModelError(f"{model} lists {len(names):,} shards, and may have 1 to {MOST_SHARDS:,}.", _AGAIN)
    for name in names:
        _check_name(name, path, model)
    return names, total


def check_weights(path: Path, model: str, *, pickles: bool = False) -> None:
    """A safetensors file is the length of its header in 8 bytes, the header in JSON, and then the tensors."""
    if path.suffix != ".safetensors" and not (pickles and path.suffix == ".bin"):
        raise ModelError(f"{model} names {path.name} for its weights, which is no safetensors file.", _AGAIN)
    damaged, held = f"{path.name} of {model} is damaged", path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise ModelError(f"{path.name} of {model} is only a Git LFS pointer.", "Run `git lfs pull` in its folder.")
        if path.suffix == ".bin":
            return
        if (length := int.from_bytes(start, "little")) > HEADER_BYTES:
            limit = f"{HEADER_BYTES // MEGABYTE} MB"
            raise ModelError(f"{damaged}: its header claims {length:,} bytes, and the limit is {limit}.", _AGAIN)
        if held < 8 + length:
            raise ModelError(f"{damaged}: it is cut short after {size(held)}, inside its header.", _AGAIN)
        try:
            entries = [entry for name, entry in json.loads(file.read(length)).items() if name != "__metadata__"]
            whole = 8 + length + max((int(entry["data_offsets"][1]) for entry in entries), default=0)
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError, OverflowError) as error:
            raise ModelError(f"{damaged}: its header does not describe tensors.", _AGAIN) from error
    if held < whole:
        raise ModelError(f"{damaged}: it is cut short, at {held:,} of {whole:,} bytes.", _AGAIN)
    with safe_open(path, "numpy"):  # it checks each shape against its offsets
        pass


def no_weights(model: str) -> ModelError:
    return ModelError(
        f"{model} cannot be read: it has neither model.safetensors nor pytorch_model.bin, nor an index of either.",
        _AGAIN,
    )


def _check_name(name: Any, path: Path, model: str) -> None:
    if not is_bare_name(name):
        raise ModelError(
            f"{path.name} of {model} names {str(name)[:80]!r}, which is not a file in its own folder.",
            "Fetch the model from a source that you trust.",
        )
