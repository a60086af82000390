"""What a GGUF file says of where it came from: the original's licence, languages and name on the hub."""

import re
from contextlib import suppress
from typing import Any

import yaml

from qworkbench.core.errors import QWorkbenchError
from qworkbench.formats.common.provenance import CARD_FILE
from qworkbench.formats.common.source_files import SOURCE_CARD
from qworkbench.formats.gguf.header import read_header
from qworkbench.models.loaded import LoadedModel

# By their names in a model card.
TEXTS = {"license": "license", "license_name": "license.name", "license_link": "license.link"}
LISTS = {"language": "languages", "tags": "tags"}
# Those keys of an original that is a GGUF file which stay true of a variant.
INHERITED = re.compile(r"general\.(license|languages|tags|author|organization|description|base_model|dataset|source)")


def describe_source(loaded: LoadedModel) -> dict[str, Any]:
    if loaded.folder and (original := loaded.folder / f"{loaded.name}.gguf").is_file():
        with suppress(QWorkbenchError):
            return {key: value for key, value in read_header(original)[0].items() if INHERITED.match(key) and value}
    card, keys = _card(loaded), dict[str, Any]()
    for name, key in (TEXTS | LISTS).items():
        given = card[name] if isinstance(card.get(name), list) else [card.get(name)]
        if values := [value for value in given if value and isinstance(value, str)]:
            keys[key] = values if name in LISTS else ",".join(values)
    if loaded.source and not loaded.source.folder:
        owner, _, name = loaded.source.repository.rpartition("/")
        keys |= {"base_model.count": 1, "base_model.0.name": name, "base_model.0.organization": owner}
    return {f"general.{key}": value for key, value in keys.items() if value}


def _card(loaded: LoadedModel) -> dict[str, Any]:
    """The settings at the top of the original's model card, if it has one that can be read."""
    with suppress(QWorkbenchError, OSError, ValueError, yaml.YAMLError):
        if loaded.source and (path := loaded.source.file(SOURCE_CARD) or loaded.source.file(CARD_FILE)):
            front = re.match(r"\s*---\n(.*?)\n---", path.read_text(encoding="utf-8-sig"), re.DOTALL)
            settings = yaml.safe_load(front[1]) if front else None
            return settings if isinstance(settings, dict) else {}
    return {}
