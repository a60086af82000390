"""Carry the source's other files into a checkpoint: its licence, its processor's settings, and whatever else it has."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from qworkbench.errors import ModelError, some
from qworkbench.files import MEGABYTE
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.source import Source

LARGEST_FILE = 100 * MEGABYTE
SOURCE_CARD = "README.source.md"
_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|ot|onnx|onnx_data|tflite|mlmodel|nemo)(\.index\.json)?$"
)
# Files that say how the source's weights are stored or were made, which is no longer so.
_REPLACED = re.compile(
    r"(config|generation_config|quantize_config|quant_config|adapter_config|recipe|qworkbench|simulation)\.json"
    r"|recipe\.yaml|Modelfile|.*\.kept"
)
_TOKENIZER = re.compile(
    r"(special_tokens_map|added_tokens|tekken|tokenizer\w*)\.json|vocab\.\w+|merges\.txt|.*\.(model|tiktoken)(\.v\d+)?"
    r"|chat_template\.\w+|additional_chat_templates/.*"
)


def copy_source_files(loaded: LoadedModel, folder: Path) -> list[str]:
    """Copy each file that the save has not written anew. Returns notices that name any that were left out."""
    if (source := loaded.source) is None:
        return []
    names, complete = source.listing()
    # A folder inside that holds weights is another copy of the model: an export, or a step of its training.
    others = tuple({f"{name.split('/')[0]}/" for name in names if "/" in name and _WEIGHTS.search(name)})
    names = [name for name in names if not (name.startswith(others) or _WEIGHTS.search(name) or _is_replaced(name))]
    targets = {name: folder / (SOURCE_CARD if name == "README.md" else name) for name in names}
    if SOURCE_CARD in targets:  # the source is a save of ours, and its own card is replaced
        targets.pop("README.md", None)
    targets = {name: target for name, target in targets.items() if not target.exists()}
    if any(map(_TOKENIZER.fullmatch, targets)) and not _has_its_tokenizer(loaded, source):
        targets = {name: target for name, target in targets.items() if not _TOKENIZER.fullmatch(name)}
    notices = [f"Left out of {source.name}'s files: {reason}." for reason in _copy(source, targets)]
    if not complete:
        notices.append(f"{source.name}'s files could not all be listed, so check that its licence is among the copies.")
    return notices


def _is_replaced(name: str) -> bool:
    return bool(_REPLACED.fullmatch(name)) or any(
        part.startswith((".", "__pycache__")) for part in PurePosixPath(name).parts
    )


def _has_its_tokenizer(loaded: LoadedModel, source: Source) -> bool:
    """If the user has given another, or edited this one, the source's files would undo that."""
    try:
        ours, theirs = loaded.tokenizer, source.tokenizer()
    except ModelError:
        return False
    alike = all(getattr(ours, name) == getattr(theirs, name) for name in ("chat_template", "special_tokens_map"))
    return alike and ours.get_vocab() == theirs.get_vocab()


def _copy(source: Source, targets: dict[str, Path]) -> Iterator[str]:
    left_out: dict[str, list[str]] = {}
    for name, target in targets.items():
        try:
            path = source.file(name)
        except ModelError:
            path = None
        if path is None:
            left_out.setdefault("could not be fetched", []).append(name)
        elif not source.holds(path):
            left_out.setdefault("a link that leads outside its folder", []).append(name)
        elif path.stat().st_size > LARGEST_FILE:
            left_out.setdefault(f"over {LARGEST_FILE // MEGABYTE} MB", []).append(name)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
    return (f"{some(names)} ({why})" for why, names in left_out.items())
