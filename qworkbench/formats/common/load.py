"""Open a checkpoint. Packed layers are never expanded, so it takes about as much memory as disk."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from qworkbench.core.errors import CheckpointError, SettingError, warn
from qworkbench.core.files import expanded, read_json
from qworkbench.formats.common.format import FORMATS
from qworkbench.formats.common.packed import PackedFormat
from qworkbench.formats.common.provenance import Provenance
from qworkbench.formats.common.shards import shard_paths
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.loading.adapter import Adapter
from qworkbench.models.loading.expansion import release_kind
from qworkbench.models.loading.file_checks import HEADER_BYTES
from qworkbench.models.loading.original import FloatFile, open_original, open_source, preview
from qworkbench.models.loading.placement import Device, Dtype, LoadOptions
from qworkbench.models.loading.source import Source
from qworkbench.models.loading.summary import ModelSummary


def read_original(
    model: Any, tokenizer: Any, base: str | PathLike[str] | None, options: LoadOptions, trust_remote_code: bool
) -> tuple[LoadedModel, ModelSummary]:
    """The float model that a study starts from: an object, a folder, a hub id or a file."""
    if base is not None:
        named = isinstance(model, str | PathLike) and isinstance(base, str | PathLike)
        if not (named and Adapter.at(model := replace(Source.at(model, trust_remote_code), base=fspath(base)))):
            raise SettingError("base is a folder or a hub id, beside those of a LoRA adapter.", "Leave it out.")
    return open_original(_float_file(model) or model, tokenizer, options, trust_remote_code)


def preview_original(where: str, trust_remote_code: bool, device: Device) -> ModelSummary:
    """Its size and whether it fits, from its config or its header."""
    file = _float_file(where)
    return file.summary(LoadOptions(device)) if file else preview(where, trust_remote_code, device)


def place_of(where: str) -> tuple[str, Path | None]:
    """An original's name, and its folder if it is here. No weights are fetched."""
    if (path := expanded(where)).is_file() or (path.suffix and where.count("/") > 1 and not path.is_dir()):
        return path.stem, path.resolve().parent if path.is_file() else None
    source = Source.at(where)
    return source.name, source.folder


def _float_file(where: Any) -> FloatFile | None:
    named = isinstance(where, str | PathLike)
    return next(filter(None, (format.float_file(where) for format in FORMATS.values() if named)), None)


def read_checkpoint(
    where: str | PathLike[str], device: Device, dtype: Dtype, trust_remote_code: bool, stream: bool | None = None
) -> tuple[LoadedModel, Provenance]:
    began, options = time.perf_counter(), LoadOptions(device, dtype, stream, for_jobs=False)
    for format in FORMATS.values():
        if found := format.open(where, options):
            loaded, source, name = found
            held = _bytes_of(map(source.file, format.files_of(name)))
            provenance = replace(Provenance.read(source, name), file_bytes=held)
            return replace(loaded, load_seconds=time.perf_counter() - began), provenance
    source = Source.at(where, trust_remote_code)
    quantization, provenance = quantization_of(source), Provenance.read(source)
    if not quantization or (release_kind(source.config) and quantization.get("quant_method") not in FORMATS):
        loaded, summary = open_source(source, None, options)
        warn(summary.notices)
        return loaded, provenance
    loaded = replace(read_packed(source, quantization, options), load_seconds=time.perf_counter() - began)
    files = shard_paths(source, _packed_format(source, quantization).stems(quantization))
    return loaded, replace(provenance, file_bytes=_bytes_of(files))


def _bytes_of(files: Iterable[Path | None]) -> int:
    return sum(path.stat().st_size for path in files if path)


def read_packed(source: Source, quantization: dict[str, Any], options: LoadOptions) -> LoadedModel:
    return _packed_format(source, quantization).read(source, quantization, options)


def _packed_format(source: Source, quantization: dict[str, Any]) -> PackedFormat:
    if not isinstance(format := FORMATS.get(str(quantization.get("quant_method"))), PackedFormat):
        raise CheckpointError(
            f"{source.name} is quantized in the format {quantization.get('quant_method')!r}, which is not read.",
            "Start from its float original.",
        )
    return format


def quantization_of(source: Source) -> dict[str, Any]:
    """AutoGPTQ kept its settings in a file of their own, and at first in no other place."""
    if Adapter.at(source):
        return {}
    config = getattr(source.config, "quantization_config", None)
    for format in FORMATS.values():
        name = format.config_file if isinstance(format, PackedFormat) else None
        if not config and name and (path := source.file(name)):
            config = read_json(path, HEADER_BYTES)
            config = {"quant_method": format.name, **config} if isinstance(config, dict) else config
    if config and not isinstance(config, Mapping):
        raise CheckpointError(f"The quantization config of {source.name} is not an object.", "Copy it again.")
    return dict(config or {})
