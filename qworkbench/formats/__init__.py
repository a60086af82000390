"""Checkpoint formats. Each is one file that fills in a `Format`; `reading` and `writing` do the rest."""

from qworkbench.errors import SettingError, choices
from qworkbench.formats.compressed_tensors import COMPRESSED_TENSORS
from qworkbench.formats.dense import DENSE
from qworkbench.formats.format import Contents, Format
from qworkbench.formats.gptq import GPTQ

FORMATS = {format.name: format for format in (COMPRESSED_TENSORS, GPTQ, DENSE)}


def find_format(name: str) -> Format:
    if name not in FORMATS:
        raise SettingError(f"There is no format {name!r}.", choices(name, FORMATS))
    return FORMATS[name]


def default_format(contents: Contents) -> Format:
    return GPTQ if any(layer.conv1d for layer in contents) else COMPRESSED_TENSORS
