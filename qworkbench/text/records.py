"""Find the text, the chat or the token ids in each record, whatever its fields are called."""

import json
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from qworkbench.errors import TextError, some
from qworkbench.files import plain_key

# Fields are spelt as `plain_key` leaves them, and tried in this order.
LISTS = ("inputids", "messages", "conversations", "conversation")
# What the user says and what the assistant answers. The first is Alpaca's, and the second Dolly's.
EXCHANGES = (
    *(("instruction", "output"), ("instruction", "response"), ("prompt", "completion"), ("prompt", "response")),
    ("question", "answer"),
)
TEXTS = ("content", "document", "article", "body", "passage", "paragraph", "sentence")
KNOWN_COLUMNS = {*LISTS, "text", *chain(*EXCHANGES), *TEXTS, "attentionmask", "system", "role"}
SHAREGPT_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"
)
RECORD_CHARACTERS = 64_000_000
MOST_EMPTY = 2_000_000  # a spreadsheet may save a million empty rows
MOST_IN_ONE = 2_000_000
SAMPLED_RECORDS = 20
MOST_WRAPPERS = 3

FORMS = (
    "Give a list of strings, of chats (each a list of messages with a role and a content), or of lists of "
    "token ids, all of one kind."
)
Item = str | list[dict[str, Any]] | list[int]
_key = lru_cache(maxsize=1024)(plain_key)


def kind_of(item: Item) -> str:
    return "text" if isinstance(item, str) else "token ids" if isinstance(item[0], int) else "chats"


def too_long(name: str) -> TextError:
    return TextError(
        f"A record in {name} is over the limit of {RECORD_CHARACTERS:,} characters.",
        "Save it as JSON Lines, with one document on each line.",
    )


def items(
    records: Iterable[Any], name: str, column: str | None, notify: Callable[[str], None], depth: int = 0
) -> Iterator[Item]:
    """Strings, chats or lists of ids, all of one kind. Empty records are left out."""
    numbered = _without_empty(records, name)
    head = list(islice(numbered, 1))
    if head and not isinstance(head[0][1], str):  # a string says what it is, and may be a whole book
        head += islice(numbered, SAMPLED_RECORDS - 1)
    sample = [record for _, record in head]
    if sample and column is None and (all(map(_is_id, sample)) or all(map(_message, sample))):
        head = [(1, [*sample, *(record for _, record in islice(numbered, MOST_IN_ONE))])]  # one window, or one chat
        if next(numbered, None):
            raise TextError(f"{name} is one window or chat of over {MOST_IN_ONE:,} items.", "Give a list of several.")
    elif len(sample) == 1 and depth < MOST_WRAPPERS and (inner := _inner_records(sample[0], column, name)) is not None:
        yield from items(inner, name, column, notify, depth + 1)
        return
    elif column is None:
        column = _guessed_column(sample, name, notify)

    kind = None
    for number, record in chain(head, numbered):
        value = _payload(record, column, name) if isinstance(record, Mapping) or column else record
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
            value = value[0]  # a tokenizer's output for one text is a batch of one
        if _is_empty(value):
            continue
        item = _item(value, name, notify)
        if item is None or kind_of(item) != (kind := kind or kind_of(item)):
            raise TextError(f"Item {number} of {name} cannot be used: {reprlib.repr(value)[:80]}.", FORMS)
        yield item


def _without_empty(records: Iterable[Any], name: str) -> Iterator[tuple[int, Any]]:
    last = 0
    for number, record in enumerate(map(_listed, records), 1):
        if not (all(map(_is_empty, record.values())) if isinstance(record, Mapping) else _is_empty(record)):
            last = number
            yield number, record
        elif number - last > MOST_EMPTY:
            raise TextError(f"{name} has over {MOST_EMPTY:,} empty records in a row.", "Check that it holds text.")


def _inner_records(record: Any, column: str | None, name: str) -> list[Any] | None:
    """What a lone record holds, if it is only a wrapper: {"data": [...]}, {"text": [...]} or a tokenizer's batch."""
    if isinstance(record, Mapping):
        if column is None and _fields_to_read(record) is None:
            lists = [value for value in map(_listed, record.values()) if isinstance(value, list) and value]
            if len(lists) == 1 and isinstance(lists[0][0], Mapping | list | str) and _is_wrapper(record):
                return lists[0]
            return None
        if column is not None and _key(column) not in map(_key, record):
            lists = [value for value in record.values() if isinstance(value, list) and value]
            return lists[0] if len(lists) == 1 and isinstance(lists[0][0], Mapping) else None
        value = _payload(record, column, name)
        is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
        return ([{column: each} for each in value] if column else value) if is_batch else None
    is_flat = not isinstance(record, list) or _is_id(record[0]) or _message(record[0])
    return None if is_flat else record


def _is_wrapper(record: Mapping[Any, Any]) -> bool:
    """Not one document with a list of tags."""
    return not any(isinstance(value, str) and _is_prose(value) for value in record.values())


def _fields_to_read(record: Mapping[Any, Any]) -> tuple[str, ...] | None:
    """A table gives every row every field, so one with something in it goes before one that is only there."""
    filled = {_key(key) for key, value in record.items() if not _is_empty(value)}
    choices = [*((key,) for key in (*LISTS, "text")), *EXCHANGES, *((key,) for key in TEXTS)]
    for keys in (filled, set(map(_key, record))):
        if found := next((fields for fields in choices if keys.issuperset(fields)), None):
            return found
    return None


def _guessed_column(sample: Sequence[Any], name: str, notify: Callable[[str], None]) -> str | None:
    """Where no name is a known one: the only column with words in it."""
    if not sample or not all(isinstance(record, Mapping) and not _fields_to_read(record) for record in sample):
        return None
    cells = [(key, value) for record in sample for key, value in record.items() if isinstance(value, str)]
    wordy = {key for key, value in cells if _is_prose(value)}
    if len(wordy) != 1:
        return None
    (column,) = map(str, wordy)
    notify(f"The text of {name} was taken from {column!r}, its only column of prose.")
    return column


def _is_prose(value: str) -> bool:
    """Some languages put no spaces between words."""
    return (len(value.split(None, 3)) > 2 or (len(value) > 12 and not value.isascii())) and any(map(str.isalpha, value))


def _payload(record: Any, column: str | None, name: str) -> Any:
    if not isinstance(record, Mapping):
        raise TextError(f"{name} has no columns, so none is {column!r}.", "Leave the column out.")
    keys = _fields_to_read(record) if column is None else (_key(column),)
    spellings = [key for key in record if keys and _key(key) in keys]
    if not keys or not spellings:
        wanted = "none is known to hold the text" if column is None else f"none is {column!r}"
        raise TextError(
            f"{name} has the columns {some([str(key)[:40] for key in record], 30)}, and {wanted}.",
            "Name the one to read: as in data.csv#review, or dataset['review'], or in the workbench under Column.",
        )
    if len(spellings) > len(keys) and column not in record:
        raise TextError(f"{name} has both {' and '.join(map(repr, spellings))}.", "Name the one to read after a #.")
    fields = {_key(key): value for key, value in record.items()}
    if len(keys) == 2:
        return _exchange(fields, *keys)
    value = _listed(record[column] if column in record else fields[keys[0]])
    if keys[0] in LISTS and isinstance(value := _from_cell(value), str) and value.lstrip().startswith("["):
        raise TextError(
            f"In {name}, {spellings[0]} holds a list that is not JSON: {value[:60]}.", "Save the table as JSON Lines."
        )
    if keys[0] == "inputids":
        return _without_padding(value, _from_cell(_listed(fields.get("attentionmask"))), name)
    if isinstance(value, list) and value and (first := _message(value[0])) and first["role"].lower() != "system":
        return [*_said("system", fields.get("system")), *value]
    return str(value) if type(value) in (int, float) and not _is_empty(value) else value


def _from_cell(value: Any) -> Any:
    """A CSV file can hold a list only as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _exchange(fields: Mapping[str, Any], question: str, answer: str) -> list[Any]:
    asked, answered = _listed(fields[question]), _listed(fields[answer])
    sides = [_from_cell(asked), _from_cell(answered)]
    if all(isinstance(side, list) and side and _message(side[0]) for side in sides):
        return [*sides[0], *sides[1]]
    parts: list[Any] = [part for part in (asked, fields.get("input"), fields.get("context")) if not _is_empty(part)]
    history = _from_cell(_listed(fields.get("history")))
    earlier = [pair for pair in history if isinstance(pair, list)] if isinstance(history, list) else []
    turns = [*earlier, ["\n\n".join(parts) if all(isinstance(part, str) for part in parts) else parts, answered]]
    said = [each for turn in turns for pair in zip(("user", "assistant"), turn, strict=False) for each in _said(*pair)]
    return said and [*_said("system", fields.get("system")), *said]


def _said(role: str, content: Any) -> list[dict[str, Any]]:
    content = str(content) if type(content) in (int, float) and not _is_empty(content) else content
    return [] if _is_empty(content) else [{"role": role, "content": content}]


def _message(turn: Any) -> dict[str, Any] | None:
    """A new {"role", "content"} message from one of that form, or from ShareGPT's {"from", "value"}."""
    if not isinstance(turn, Mapping):
        return None
    fields = {_key(key): value for key, value in turn.items()}
    role, content = fields.get("role"), fields.get("content")
    if role is None and isinstance(speaker := fields.get("from"), str):
        role, content = SHAREGPT_ROLES.get(speaker.strip().lower(), speaker), fields.get("value")
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    if content is None and fields.get("toolcalls"):
        content = ""
    if not isinstance(role, str) or not isinstance(content, str):
        return None
    ours = ("role", "content", "from", "value")
    rest = {key: value for key, value in turn.items() if value is not None and _key(key) not in ours}
    return {"role": role, "content": content, **rest}


def _item(value: Any, name: str, notify: Callable[[str], None]) -> Item | None:
    def whole(text: str) -> str:
        """JSON can hold half of a character, which no tokenizer takes."""
        try:
            text.encode()
        except UnicodeEncodeError:
            notify(f"{name} has broken characters (lone surrogates), which were replaced.")
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return text

    if isinstance(value, str):
        return whole(value)
    if not isinstance(value, list):
        return None
    if all(map(_is_id, value := value if _is_id(value[0]) else list(map(_listed, value)))):
        return list(value)
    messages = [message for message in map(_message, value) if message]
    if len(messages) != len(value):
        return None
    if {each["role"].lower() for each in messages} - {"system"} == {"assistant"}:
        notify(f"{name} has answers with no question, which were read as chats in which only the assistant speaks.")
    return [each | {"content": whole(each["content"])} for each in messages]


def _without_padding(ids: Any, mask: Any, name: str) -> Any:
    if mask is None or ids is None:
        return ids
    if not isinstance(ids, list) or not isinstance(mask, list) or len(ids) != len(mask):
        raise TextError(f"In {name}, an attention_mask does not match its input_ids.", "Give them one shape.")
    if all(isinstance(row, list) for row in ids):
        return [_without_padding(row, row_mask, name) for row, row_mask in zip(ids, mask, strict=True)]
    return [token for token, kept in zip(ids, mask, strict=True) if kept]


def _listed(value: Any) -> Any:
    """Plain lists for tensors, arrays and tuples."""
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value


def _is_id(item: Any) -> bool:
    return type(item) is int


def _is_empty(value: Any) -> bool:
    """pandas has NaN for an empty cell."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, list) and not value) or (isinstance(value, float) and value != value)
