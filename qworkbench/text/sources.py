"""Work out what the user means by a text: a corpus name, a file, strings, chats or token ids."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from qworkbench.errors import TextError
from qworkbench.files import decode, expanded, parse_json, read_bytes
from qworkbench.results.chat import Message
from qworkbench.text.builtin import read_builtin
from qworkbench.text.chats import is_message
from qworkbench.text.wikitext import RAW_FILES, WikiTextUnavailable, join_lines, read_wikitext

# Read as plain text, these would calibrate on their markup without a word of complaint.
_UNREAD = (".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zst", ".zip", ".pdf", ".docx", ".xlsx", ".rtf")
_FORMS = (
    "Give a list of strings, of chats (each a list of messages with a role and a content), or of lists of "
    "token ids, all of one kind."
)


@dataclass(frozen=True)
class TextFile:
    """A file that is in memory, such as an upload."""

    name: str
    data: bytes


@dataclass(frozen=True)
class Corpus:
    """Exactly one of `text`, `chats` and `ids` is filled."""

    name: str
    text: str = ""
    chats: tuple[list[Message], ...] = ()
    ids: tuple[list[int], ...] = ()
    notices: tuple[str, ...] = ()


def open_corpus(source: Any, for_calibration: bool) -> Corpus:
    """A named corpus has one part for calibration and another for evaluation."""
    if source is None:
        return _default(for_calibration)
    if isinstance(source, str) and source.lower().replace("-", "") == "wikitext2":
        return _wikitext(for_calibration)
    if isinstance(source, str) and source.lower().replace("-", "") == "builtin":
        return _builtin(for_calibration)
    if isinstance(source, str | PathLike):
        return _from_path(source, for_calibration)
    if isinstance(source, TextFile):
        return _from_file(source, for_calibration)
    return _from_records(source, "the text given")


def _default(for_calibration: bool) -> Corpus:
    try:
        return _wikitext(for_calibration)
    except WikiTextUnavailable:
        notice = (
            "WikiText-2 is out of reach, so the built-in text (Python's help topics) is used, and figures will "
            "not match published ones. Connect to the network or set QWORKBENCH_WIKITEXT2 to change that."
        )
        return replace(_builtin(for_calibration), notices=(notice,))


def _wikitext(for_calibration: bool, folder: Path | None = None) -> Corpus:
    split, text = read_wikitext(for_calibration, folder)
    return Corpus(f"WikiText-2 {split}", text)


def _builtin(for_calibration: bool) -> Corpus:
    part = "calibration" if for_calibration else "held-out"
    return Corpus(f"the built-in text ({part} part)", read_builtin(for_calibration))


def _from_path(source: str | PathLike[str], for_calibration: bool) -> Corpus:
    path = expanded(source)
    try:
        found = source != "" and path.exists()
    except OSError:  # a paragraph is too long for a file name
        found = False
    if not found:
        raise TextError(
            f"{str(source)[:200]!r} is neither a corpus nor a file.",
            "Give 'wikitext2', 'builtin' or a path. To pass the text itself in Python, put it in a list.",
        )
    if path.is_dir():
        return _wikitext(for_calibration, path)
    return _from_file(TextFile(path.name, read_bytes(path)), for_calibration)


def _from_file(file: TextFile, for_calibration: bool) -> Corpus:
    name, suffix = file.name, Path(file.name).suffix.lower()
    if suffix in _UNREAD:
        raise TextError(f"{name} is a {suffix} file, which is not read.", "Save it as .txt, .json or .jsonl.")
    text, notices = decode(bytes(file.data), name)
    if not text.strip():
        raise TextError(f"{name} is empty.", "Give a file with some text in it.")
    if suffix == ".json":
        return replace(_from_records(parse_json(text, name), name), notices=notices)
    if suffix in (".jsonl", ".ndjson"):
        lines = enumerate(text.split("\n"), 1)
        records = [parse_json(line, name, number) for number, line in lines if line.strip()]
        return replace(_from_records(records, name), notices=notices)
    if name in RAW_FILES.values():
        text = join_lines(text)
        if for_calibration and name == RAW_FILES["test"]:
            notices += ("This is WikiText-2's test split: calibrating on it flatters every score measured on it.",)
    return Corpus(name, text, notices=notices)


def _from_records(source: Any, name: str) -> Corpus:
    source = _unwrapped(source, name)
    if isinstance(source, str):
        source = [source]
    if not isinstance(source, Iterable) or isinstance(source, Mapping | bytes):
        raise TextError(f"{name} is not a list.", _FORMS)
    records = [_unwrapped(record, name) for record in source]
    if records and (all(map(is_message, records)) or all(map(_is_id, records))):
        records = [records]  # one chat, or one window
    # A tokenizer's output for one text is a batch of one.
    records = [r[0] if _is_list_of(r, list) and len(r) == 1 else r for r in records]
    records = [record for record in records if record != [] and not (isinstance(record, str) and not record.strip())]
    if not records:
        raise TextError(f"There is nothing in {name}.", "Give some text.")

    kinds = [_kind(record) for record in records]
    for number, kind in enumerate(kinds, 1):
        if kind is None or kind != kinds[0]:
            raise TextError(f"Item {number} of {name} cannot be used: {str(records[number - 1])[:80]}.", _FORMS)
    if kinds[0] == "text":
        return Corpus(name, "\n\n".join(records))
    return Corpus(name, chats=tuple(records)) if kinds[0] == "chat" else Corpus(name, ids=tuple(records))


def _unwrapped(record: Any, name: str) -> Any:
    """Plain lists for tensors and tuples, and the payload for a record such as {"text": ...}."""
    if hasattr(record, "tolist"):
        return record.tolist()
    if isinstance(record, tuple):
        return list(record)
    if not isinstance(record, Mapping) or is_message(record):
        return record
    fields = {str(key).strip().lower(): _unwrapped(value, name) for key, value in record.items() if _is_field(key)}
    if "input_ids" in fields:
        return _without_padding(fields["input_ids"], fields.get("attention_mask"), name)
    for key in ("messages", "text"):
        if key in fields:
            return fields[key]
    raise TextError(
        f"A record in {name} has the keys {', '.join(map(str, record)) or '(none)'}.",
        "Name the one to read 'text', 'messages' or 'input_ids'.",
    )


def _is_field(key: Any) -> bool:
    return str(key).strip().lower() in ("text", "messages", "input_ids", "attention_mask")


def _without_padding(ids: Any, mask: Any, name: str) -> Any:
    if mask is None:
        return ids
    if not isinstance(ids, list) or not isinstance(mask, list) or len(ids) != len(mask):
        raise TextError(f"In {name}, an attention_mask does not match its input_ids.", "Give them one shape.")
    if _is_list_of(ids, list):
        return [_without_padding(row, row_mask, name) for row, row_mask in zip(ids, mask, strict=True)]
    return [token for token, kept in zip(ids, mask, strict=True) if kept]


def _is_id(item: Any) -> bool:
    return type(item) is int


def _is_list_of(record: Any, kind: type) -> bool:
    return isinstance(record, list) and all(isinstance(item, kind) for item in record)


def _kind(record: Any) -> str | None:
    if isinstance(record, str):
        return "text"
    if isinstance(record, list) and all(map(is_message, record)):
        return "chat"
    return "ids" if isinstance(record, list) and all(map(_is_id, record)) else None
