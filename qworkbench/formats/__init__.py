"""Checkpoint formats. Each is one file that fills in a `Format`; `reading` and `writing` do the rest."""

from qworkbench.errors import SettingError, choices
from qworkbench.formats.compressed_tensors import COMPRESSED_TENSORS
from qworkbench.formats.dense import DENSE
from qworkbench.formats.format import Contents, Format, PackedFormat
from qworkbench.formats.gptq import GPTQ
from qworkbench.recipe import Recipe

FORMATS = {format.name: format for format in (COMPRESSED_TENSORS, GPTQ, DENSE)}


def find_format(name: str) -> Format:
    if name not in FORMATS:
        raise SettingError(f"There is no format {name!r}.", choices(name, FORMATS))
    return FORMATS[name]


def default_format(contents: Contents) -> Format:
    if not contents:
        return DENSE
    return GPTQ if any(layer.conv1d for layer in contents) else COMPRESSED_TENSORS


def obstacles(format: Format, contents: Contents, recipe: Recipe | None) -> list[str]:
    """Each reason why a format cannot hold these packed layers, made by this recipe, with its remedy."""
    if recipe and recipe._simulations:
        return [
            f"No format here holds {' or '.join(recipe._simulations)}. Leave that out of a recipe that is to be saved."
        ]
    if not isinstance(format, PackedFormat):
        return []
    if not contents:
        return ["There are no packed layers. Use the format 'dense'."]
    if any(scheme.grid != "int" or scheme.float_zeros for scheme in contents.values()):
        return [f"{format.name} is written only for integer grids with whole zero points. Use the format 'dense'."]
    return format.conflicts(contents)
