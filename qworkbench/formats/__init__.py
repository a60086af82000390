"""Checkpoint formats. Each is one file that fills in a `Format`; `reading` and `writing` do the rest."""

from qworkbench.core.errors import SettingError, choices
from qworkbench.formats.awq import AWQ
from qworkbench.formats.compressed_tensors import COMPRESSED_TENSORS
from qworkbench.formats.dense import DENSE
from qworkbench.formats.format import Format
from qworkbench.formats.gguf import GGUF
from qworkbench.formats.gguf.blocks import TYPES
from qworkbench.formats.gptq import GPTQ
from qworkbench.formats.own import OWN
from qworkbench.formats.spec import CheckpointSpec

FORMATS = {format.name: format for format in (COMPRESSED_TENSORS, GPTQ, AWQ, GGUF, OWN, DENSE)}


def find_format(name: str) -> Format:
    if not isinstance(name, str) or name.lower() not in FORMATS:
        raise SettingError(f"There is no format {name!r}.", choices(name, FORMATS))
    return FORMATS[name.lower()]


def default_format(spec: CheckpointSpec) -> Format:
    """The first standard format that holds all of it, or else our own."""
    on_its_grids = any(scheme.grid in TYPES for scheme in spec.layers.values())
    standard = (GGUF,) if on_its_grids else (COMPRESSED_TENSORS, GPTQ) if spec.layers else (DENSE,)
    return next((format for format in standard if not format.conflicts(spec)), OWN)
