"""Read text, JSON and YAML files as people really save them: with a BOM, in UTF-16, with CRLF. Write them safely."""

import codecs
import json
import uuid
from collections import Counter
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from qworkbench.errors import SettingError, TextError, first_line

# UTF-32's little-endian mark starts with UTF-16's, so it has to be tried first.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]


def expanded(path: str | PathLike[str]) -> Path:
    """With ~ as the home folder. A name that only looks like someone's home is left as it is."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        return Path(path)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise TextError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error


def write_text(path: str | PathLike[str], text: str, overwrite: bool) -> Path:
    """The file appears whole or not at all, and replaces another only if `overwrite` says so."""
    if not isinstance(path, str | PathLike) or not expanded(path).name:
        raise SettingError(f"{path!r} is not a file's path.", "Give a name for the file.")
    target = expanded(path)
    draft = target.with_name(f".{target.name[:40]}.{uuid.uuid4().hex[:8]}")
    try:
        if target.exists() and not overwrite:
            raise SettingError(f"{path} exists.", "Choose another name, or pass overwrite=True.")
        draft.write_bytes(text.encode("utf-8", errors="replace"))
        draft.replace(target)
    except OSError as error:
        raise SettingError(f"{path} cannot be written: {error.strerror}.", "Check the path.") from error
    finally:
        with suppress(OSError):
            draft.unlink()
    return target


def decode(data: bytes, name: str) -> tuple[str, tuple[str, ...]]:
    """The text in `data` with Unix line ends, and a notice if its encoding had to be guessed."""
    marked = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    for encoding in [marked] if marked else ["utf-8", "windows-1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            guess = f"{name} is not UTF-8, so it was read as Windows-1252. Save it as UTF-8 if that is wrong."
            notices = (guess,) if encoding == "windows-1252" else ()
            return text.replace("\r\n", "\n").replace("\r", "\n"), notices
    raise TextError(f"{name} is not text in an encoding that can be recognised.", "Save it as UTF-8.")


def parse_json(text: str, name: str, first_line: int = 1) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        record: dict[str, Any] = {}
        for key, value in pairs:
            if key in record:
                raise TextError(f"{name} gives {key!r} twice in one object.", "Keep one of them.")
            record[key] = value
        return record

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno + first_line - 1}, column {error.colno}"
        found = f"at {text[error.pos : error.pos + 20]!r}" if text[error.pos :].strip() else "where the text ends"
        raise TextError(
            f"{name} is not valid JSON: {error.msg} {found} ({place}).",
            "JSON has no comments, and no comma before a closing bracket. A .jsonl file has one record on each line.",
        ) from error
    except (RecursionError, ValueError) as error:
        raise TextError(f"{name} is nested too deeply or holds a huge number.", "Check the file.") from error


def read_json(path: Path) -> Any:
    text, _ = decode(read_bytes(path), str(path))
    return parse_json(text, str(path))


def read_yaml(path: Path) -> Any:
    """Plain data only. Aliases are refused, since a few nested ones can stand for billions of values."""
    import yaml

    class Loader(yaml.SafeLoader):
        def compose_node(self, parent: Any, index: Any) -> Any:
            if self.check_event(yaml.AliasEvent):
                line = self.peek_event().start_mark.line + 1
                raise TextError(f"{path} has an alias on line {line}.", "Write the value out.")
            return super().compose_node(parent, index)

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            if repeated := [key for key, count in Counter(keys).items() if count > 1]:
                raise TextError(f"{path} gives {repeated[0]!r} twice.", "Keep one of them.")
            return super().construct_mapping(node, deep)

    text, _ = decode(read_bytes(path), str(path))
    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        place = f" (line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise TextError(
            f"{path} is not valid YAML: {error.problem}{place}.", "Indent with spaces, and close every quote."
        ) from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise TextError(f"{path} cannot be read as YAML: {first_line(error)}.", "Check the file.") from error
