"""Carry the source's other files into a checkpoint: its licence, its processor's settings, and whatever else it has."""

import re
import shutil
from contextlib import suppress
from pathlib import Path, PurePosixPath

from qworkbench.core.errors import ModelError, some
from qworkbench.core.files import MEGABYTE
from qworkbench.data.images import SUFFIXES as IMAGE_SUFFIXES
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.loading.file_checks import WEIGHT_FILES, read_index
from qworkbench.models.loading.source import Source

LARGEST_FILE = 100 * MEGABYTE
SOURCE_CARD = "README.source.md"
_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|ot|onnx|onnx_data|tflite|mlmodel|nemo)(\.index\.json)?$"
)
# Files that say how the source's weights are stored or were made, which is no longer so.
_REPLACED = re.compile(
    r"(config|generation_config|quantize_config|quant_config|adapter_config|recipe|qworkbench|simulation|hf_quant_config|params)\.json"
    r"|recipe\.yaml|Modelfile|.*\.kept"
)
_TOKENIZER = re.compile(
    r"(special_tokens_map|added_tokens|tekken|tokenizer\w*)\.json|vocab\.\w+|merges\.txt|.*\.(model|tiktoken)(\.v\d+)?"
    r"|chat_template\.\w+|additional_chat_templates/.*"
)
_OWN_WEIGHTS = re.compile(
    r"(\w*model|weights|qworkbench|simulation|consolidated|training_args|optimizer|scheduler|rng_state)(?![a-z])[^/]*"
)
_TERMS = re.compile(r"(?i)(licen[cs]e|notice|copying|use_policy|readme)[^/]*")
_USUAL = re.compile(r"(?i)(.*/)?(licen[cs]e|notice|copying|use_policy|readme).*|.*(config\.json|\.py)")
# A checkpoint is made to be shared, and a folder of one's own may hold what is not.
_PRIVATE = re.compile(
    r"(?i).*\.(jsonl|ndjson|csv|tsv|parquet|arrow|ipynb|log|pem|key|env)(\.\w+)?"
    r"|.*(secret|credential|password|tfevents|token(?![si])).*"
)


def copy_source_files(loaded: LoadedModel, folder: Path, calibration: str) -> list[str]:
    """Copy each file that the save has not written anew. Returns notices that name any that were left out.

    `calibration` is the name of that text, which a checkpoint never holds.
    """
    if (source := loaded.source) is None:
        return []
    names, complete = source.listing()
    # A folder inside that holds weights is another copy of the model: an export, or a step of its training.
    others = tuple({f"{name.split('/')[0]}/" for name in names if "/" in name and _WEIGHTS.search(name)})
    # An image may have been calibrated on, and a notice would put even its name on the card.
    names = [name for name in names if not (source.is_own_folder and name.lower().endswith(IMAGE_SUFFIXES))]
    names, left_out = [name for name in names if not (name.startswith(others) or _is_replaced(name))], {}
    shards = _indexed(source, names)
    for name in names:
        if _WEIGHTS.search(name):
            left_out[name] = (
                None if _OWN_WEIGHTS.fullmatch(name) or name in shards else "weights that the model does not load"
            )
        elif source.is_own_folder and not _USUAL.fullmatch(name) and not _TOKENIZER.fullmatch(name):
            left_out |= {name: "may be private"} if _PRIVATE.fullmatch(name) or Path(name).name in calibration else {}
    names = [name for name in names if name not in left_out]
    targets = {name: folder / (SOURCE_CARD if name == "README.md" else name) for name in names}
    if SOURCE_CARD in targets:  # the source is a save of ours, and its own card is replaced
        targets.pop("README.md", None)
    targets = {name: target for name, target in targets.items() if not target.exists()}
    if any(map(_TOKENIZER.fullmatch, targets)) and not _has_its_tokenizer(loaded, source):
        targets = {name: target for name, target in targets.items() if not _TOKENIZER.fullmatch(name)}
    left_out |= {name: why for name, target in targets.items() if (why := _copy(source, name, target))}
    if adapter := loaded.adapter:
        for name in filter(_TERMS.fullmatch, adapter.listing()[0]):
            left_out[f"adapter.{name}"] = _copy(adapter, name, folder / f"adapter.{name}")
    notices = [
        f"Left out of {source.name}'s files: {some([name for name in left_out if left_out[name] == why])} ({why})."
        for why in dict.fromkeys(filter(None, left_out.values()))
    ]
    copied = [name for name in targets if name not in left_out and source.is_own_folder]
    if unusual := [name for name in copied if not _USUAL.fullmatch(name) and not _TOKENIZER.fullmatch(name)]:
        notices.append(f"Copied from {source.name}: {some(unusual, 12)}. Look them over before you share it.")
    if not complete:
        notices.append(f"{source.name}'s files could not all be listed, so check that its licence is among the copies.")
    return notices


def _indexed(source: Source, names: list[str]) -> set[str]:
    """The shards that its index lists, whatever they are called."""
    with suppress(ModelError):
        paths = [source.file(name) for name in WEIGHT_FILES if name in names and name.endswith(".json")]
        return {shard for path in filter(None, paths) for shard in read_index(path, source.name)[0]}
    return set()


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


def _copy(source: Source, name: str, target: Path) -> str | None:
    """Returns why it was not copied, if it was not."""
    try:
        path = source.file(name)
    except ModelError:
        path = None
    if path is None:
        return "could not be fetched"
    if not source.holds(path):
        return "a link that leads outside its folder"
    if path.stat().st_size > LARGEST_FILE:
        return f"over {LARGEST_FILE // MEGABYTE} MB"
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(path, target)
    return None
