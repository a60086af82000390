"""Read text, JSON and YAML files as people really save them: with a BOM, in UTF-16, with CRLF. Write them safely."""

import codecs
import errno
import io
import json
import re
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from os import PathLike
from os.path import expanduser
from pathlib import Path
from typing import IO, Any, NoReturn

from qworkbench.core.errors import SettingError, TextError, first_line

MEGABYTE = 10**6
CHUNK = 2**18
# The limits on a recipe or a config. The largest real ones give a setting to each of some ten thousand layers.
CONFIG_BYTES = 4 * MEGABYTE
CONFIG_DEPTH = 32
YAML_VALUES = 100_000

UNICODE = ["utf-8-sig", "utf-16", "utf-32"]  # with a byte-order mark
# What text was saved in before Unicode. With DOS's and the old Mac's too, short texts get taken for those.
CODE_PAGES = [*(f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949)), "gb18030", "big5", "euc-jp", "koi8-r"]
CLOSE_SECOND = 0.8  # an encoding that is this likely, beside the likeliest, leaves the choice open
HEAD_START = {"Windows-1252": 0.04}  # the commonest by far, so a stray letter or two cannot rule it out


def expanded(path: str | PathLike[str]) -> Path:
    """With ~ as the home folder. A name that only looks like someone's home is left as it is."""
    return Path(expanduser(path))  # noqa: PTH111


def unreadable(error: OSError) -> NoReturn:
    raise TextError(f"Cannot read {error.filename}: {error.strerror}.", "Check its path and permissions.") from error


def open_bytes(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except OSError as error:
        unreadable(error)


def read_bytes(path: Path, most: int | None = None) -> bytes:
    with open_bytes(path) as file:
        data = file.read(-1 if most is None else most + 1)
    if most is not None and len(data) > most:
        raise TextError(f"{path} is over the limit of {most // MEGABYTE} MB.", "Check that it is the file you meant.")
    return data


def is_disk_full(error: BaseException) -> bool:
    """Libraries that are written in Rust say so only in words."""
    words = ("No space left on device", "Disk quota exceeded", "not enough space on the disk")
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or any(each in str(error) for each in words)


def is_bare_name(name: object) -> bool:
    """Whether a name that a file gives can only be that of something in its own folder, on any system."""
    return isinstance(name, str) and name not in ("", ".", "..") and not any(mark in name for mark in "/\\:\0")


def write_text(path: str | PathLike[str], text: str, overwrite: bool) -> Path:
    return write_bytes(path, text.encode("utf-8", errors="replace"), overwrite)


def write_bytes(path: str | PathLike[str], data: bytes, overwrite: bool, *, make_folder: bool = False) -> Path:
    """The file appears whole or not at all, and replaces another only if `overwrite` says so."""
    if not isinstance(path, str | PathLike) or not expanded(path).name:
        raise SettingError(f"{path!r} is not a file's path.", "Give a name for the file.")
    target = expanded(path)
    draft = target.with_name(f".{target.name[:40]}.{uuid.uuid4().hex[:8]}")
    try:
        if target.exists() and not overwrite:
            raise SettingError(f"{path} exists.", "Choose another name, or pass overwrite=True.")
        if make_folder:
            target.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(data)
        draft.replace(target)
    except OSError as error:
        remedy = "The disk is full: make room, or choose another." if is_disk_full(error) else "Check the path."
        raise SettingError(f"{path} cannot be written: {error.strerror}.", remedy) from error
    finally:
        with suppress(OSError):
            draft.unlink()
    return target


def decode(data: bytes, name: str) -> tuple[str, tuple[str, ...]]:
    """The text in `data` with Unix line ends, and a notice if its encoding had to be guessed."""
    notices: list[str] = []
    return "".join(decoded(io.BytesIO(data), name, notices.append)), tuple(notices)


def decoded(stream: IO[bytes], name: str, notify: Callable[[str], None]) -> Iterator[str]:
    """`decode`, a piece at a time. The first piece that is not ASCII settles the encoding."""
    decoder, line_ends, line = None, io.IncrementalNewlineDecoder(None, translate=True), 1
    for data in chain(iter(lambda: stream.read(CHUNK), b""), [b""]):
        if decoder is None and not data.isascii():
            data += stream.read(CHUNK)
            decoder = codecs.getincrementaldecoder(_encoding(data, name, notify))()
        try:
            text = line_ends.decode(decoder.decode(data, not data) if decoder else data.decode(), not data)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            cause = f"{name} is not text in one encoding: it breaks off, or changes, at line {line}."
            raise TextError(cause, "Save it as UTF-8.") from error
        if "\0" in text:
            raise TextError(f"{name} is not text, or is UTF-16 with no byte-order mark.", "Save it as UTF-8.")
        yield text
        line += text.count("\n")


def _encoding(data: bytes, name: str, notify: Callable[[str], None]) -> str:
    # Text that starts as UTF-8 is UTF-8, but a few letters of Chinese or Korean may pass for it by chance.
    if not re.match(r"[\0-\x7f]*+[^\0-\x7f\ufeff]{0,3}[\udc80-\udcff]", data.decode(errors="surrogateescape")):
        return "utf-8-sig"
    import chardet

    if [int(part) for part in chardet.__version__.split(".")[:2]] < [7, 8]:  # as lm-eval's requirements leave it
        cause = f"{name} is not UTF-8, and chardet {chardet.__version__} is too old to tell its encoding."
        raise TextError(cause, "Save it as UTF-8, or run pip install --upgrade chardet.")
    sample = b"\n".join(line for line in data.splitlines() if not line.isascii())
    best, *others = chardet.detect_all(sample, ignore_threshold=True, include_encodings=UNICODE + CODE_PAGES)
    if (found := best["encoding"] or "").lower() in UNICODE:
        return found
    odds = {str(each["encoding"]): each["confidence"] + HEAD_START.get(str(each["encoding"]), 0) for each in others}
    likely = (each for each in odds if odds[each] >= CLOSE_SECOND * best["confidence"])
    rivals = (each for each in likely if sample.decode(each, "replace") != sample.decode(found, "replace"))
    if not found or (rival := next(rivals, None)):
        reason = f"it may as well be {found} as {rival}" if found else "is not text in any other encoding"
        raise TextError(f"{name} is not UTF-8, and {reason}.", "Save it as UTF-8.")
    notify(f"{name} is not UTF-8, and was read as {found}. Save it as UTF-8 if that is wrong.")
    return found


def json_decoder(name: str) -> json.JSONDecoder:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(record := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise TextError(f"{name} gives {key!r} twice in one object.", "Keep one of them.")
        return record

    return json.JSONDecoder(object_pairs_hook=without_repeats)


def json_error(error: Exception, name: str, start_line: int = 1) -> TextError:
    """Our words for the ValueError or RecursionError of a JSON decoder."""
    if not isinstance(error, json.JSONDecodeError):
        return TextError(f"{name} is nested too deeply or holds a huge number.", "Check the file.")
    line, rest = error.lineno + start_line - 1, error.doc[error.pos :]
    if not rest.strip() or error.msg.startswith("Unterminated string"):
        return TextError(
            f"{name} is not valid JSON: it is empty, or ends in the middle of a value (line {line}).",
            "If it was cut short, fetch it again.",
        )
    return TextError(
        f"{name} is not valid JSON: {error.msg.removesuffix(' at')} at {rest[:20]!r} (line {line}).",
        "JSON has no comments, and no comma before a closing bracket. A .jsonl file has one record on each line.",
    )


def read_json(path: Path, most: int | None = None) -> Any:
    text, _ = decode(read_bytes(path, most), str(path))
    try:
        return json_decoder(str(path)).decode(text)
    except (RecursionError, ValueError) as error:
        raise json_error(error, str(path)) from error


def read_config(path: Path, keys: Iterable[str] = ()) -> Any:
    """A recipe or a config, in JSON or, if its name says so, in YAML. For `keys`, see `respelt`."""
    if path.suffix.lower() in (".yaml", ".yml"):
        return read_yaml(path, keys)
    return respelt(read_json(path, CONFIG_BYTES), keys, str(path))


def plain_key(key: object) -> str:
    """One spelling for "Group Size", "group-size", "groupSize" and "GROUP_SIZE"."""
    return re.sub(r"[\s_\ufeff-]", "", str(key)).lower()


def respelt(data: Any, keys: Iterable[str], name: str) -> Any:
    """A copy in which any of `keys`, however it was typed and at any depth, is spelt as it is in `keys`."""
    exact = set(keys)
    spellings = {plain_key(key): key for key in sorted(exact)}

    def copy(value: Any, depth: int) -> Any:
        if not isinstance(value, dict | list):
            return value
        if depth > CONFIG_DEPTH:
            raise _too_deep(name)
        if isinstance(value, list):
            return [copy(item, depth + 1) for item in value]
        record = {}
        for typed, item in value.items():
            key = typed if typed in exact else spellings.get(plain_key(typed), typed)
            if key in record:
                raise TextError(f"{name} gives {key!r} twice, in two spellings.", "Keep one of them.")
            record[key] = copy(item, depth + 1)
        return record

    return copy(data, 1)


def _too_deep(name: object) -> TextError:
    return TextError(f"{name} is nested more than {CONFIG_DEPTH} deep, which is the limit.", "Check the file.")


def _odd_space_remedy(text: str) -> str:
    """Text copied from a web page may hold spaces that look plain, but that YAML takes for letters."""
    found = re.search(r"(?m)(^ *-?|:)[^\S\x00-\x7f]", text)
    if not found:
        return ""
    line = text.count("\n", 0, found.end()) + 1
    return f"Line {line} has a special space (U+{ord(found[0][-1]):04X}): type a plain one in its place. "


def read_yaml(path: Path, keys: Iterable[str] = ()) -> Any:
    """Plain data only. A few nested aliases can stand for billions of values, so each counts as all that it repeats."""
    import yaml

    class Loader(yaml.SafeLoader):
        values = characters = 0

        def compose_node(self, parent: Any, index: Any) -> Any:
            is_alias, values, characters = self.check_event(yaml.AliasEvent), self.values, self.characters
            node: Any = super().compose_node(parent, index)
            if is_alias and node not in sizes:
                raise TextError(f"{path} has an alias inside its own anchor.", "Write the value out.")
            more = sizes[node] if is_alias else (1, len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
            self.values, self.characters = self.values + more[0], self.characters + more[1]
            if self.values > YAML_VALUES or self.characters > CONFIG_BYTES:
                raise TextError(
                    f"With any aliases written out, {path} is over the limit of {YAML_VALUES:,} values or "
                    f"{CONFIG_BYTES // MEGABYTE} MB.",
                    "Use fewer aliases.",
                )
            sizes[node] = self.values - values, self.characters - characters
            if isinstance(node, yaml.MappingNode):
                given = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
                if repeated := [key for key, count in Counter(given).items() if count > 1]:
                    raise TextError(f"{path} gives {repeated[0]!r} twice.", "Keep one of them.")
            return node

    sizes: dict[Any, tuple[int, int]] = {}
    # To YAML 1.1, which PyYAML follows, 1e-3 is a string.
    exponent = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, list("-+0123456789"))
    text, _ = decode(read_bytes(path, CONFIG_BYTES), str(path))
    try:
        return respelt(yaml.load(text, Loader), keys, str(path))
    except RecursionError as error:
        raise _too_deep(path) from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # `!!bool 7` and such
        if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
            raise TextError(f"{path} cannot be read as YAML: {first_line(error)}.", "Check the file.") from error
        cause = f"{path} is not valid YAML: {error.problem} (line {error.problem_mark.line + 1})."
        raise TextError(cause, _odd_space_remedy(text) + "Indent with spaces, and close every quote.") from error
