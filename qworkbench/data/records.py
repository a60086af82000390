"""Find the text, the chat or the token ids in each record, whatever its fields are called."""

import json
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice, product
from typing import Any

from qworkbench.core.errors import TextError, some
from qworkbench.core.files import plain_key
from qworkbench.data.conversations import Chat, Content, is_parts

# Fields are spelt as `plain_key` leaves them, and tried in this order.
LISTS = ("inputids", "messages", "conversations", "conversation")
TEXTS = ("content", "document", "article", "body", "passage", "paragraph", "sentence")
QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input")
ANSWERS = ("output", "response", "completion", "solution", "answer", "reply", "chosen")
CHOICES = [*zip([*LISTS, "text"]), *product(QUESTIONS[:2], ANSWERS[:3]), ("question", "answer"), *zip(TEXTS)]
CHOICES += [*product(QUESTIONS, ANSWERS), *product(["user", "human"], ["assistant", "bot", "gpt"])]
FOR_TEMPLATE = {plain_key(name): name for name in ("tools", "documents", "enable_thinking", "chat_template_kwargs")}
KNOWN_COLUMNS = {*LISTS, "text", *QUESTIONS, *ANSWERS, *TEXTS, *FOR_TEMPLATE, "attentionmask", "system", "role"}
CHAT_ID = re.compile("(conv|conversation|chat|dialog|dialogue|thread|session)(id|idx|no|number|uuid)?")
SHAREGPT_ROLES = {"human": "user", "observation": "tool"}
SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant")
RECORD_CHARACTERS = 64_000_000
MOST_EMPTY = 2_000_000  # a spreadsheet may save a million empty rows
MOST_IN_ONE = 2_000_000
SAMPLED_RECORDS = 20
MOST_WRAPPERS = 3

FORMS = "Give a list of strings, of chats (lists of messages with text), or of lists of token ids, all of one kind."
Item = str | Chat | list[int]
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
    if sample and column is None and (all(map(_is_id, sample)) or all(map(as_message, sample))):
        head += islice(numbered, MOST_IN_ONE)
        if next(numbered, None):
            raise TextError(f"{name} is one window or chat of over {MOST_IN_ONE:,} items.", "Give a list of several.")
        head = [(1, [token for _, token in head])] if _is_id(sample[0]) else _chats_in_rows(head, sample)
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
        if isinstance(item, Chat):
            item.template_kwargs, item.row = template_kwargs_in(record), f"row {number} of {name}"
        yield item


def _chats_in_rows(rows: Sequence[tuple[int, Any]], sample: Sequence[Any]) -> list[tuple[int, Any]]:
    """A message in each row. A column may name its chat: by its own name, or as an id that the first two rows share."""
    shared = (key for key in sample[0] if _key(key).endswith("id") and len({str(r.get(key)) for r in sample[:2]}) == 1)
    column, chat_id = next(chain((key for key in sample[0] if CHAT_ID.fullmatch(_key(key))), shared), None), ""
    chats: dict[str, tuple[int, Any]] = {}
    for number, row in rows:
        if isinstance(row, Mapping) and not _is_empty(row.get(column)):
            chat_id = str(row[column])  # a spreadsheet may have it in a chat's first row only
        chats.setdefault(chat_id, (number, {"messages": []} | template_kwargs_in(row)))[1]["messages"].append(row)
    return list(chats.values())


def template_kwargs_in(record: Any) -> dict[str, Any]:
    """What a record has for the template beside its messages."""
    fields = record.items() if isinstance(record, Mapping) else ()
    found = {FOR_TEMPLATE[_key(key)]: from_cell(plain(value)) for key, value in fields if _key(key) in FOR_TEMPLATE}
    if not (isinstance(cited := found.get("documents"), list) and all(isinstance(each, Mapping) for each in cited)):
        found.pop("documents", None)  # some other column of that name
    found |= more if isinstance(more := found.pop("chat_template_kwargs", None), Mapping) else {}
    found = {key: value for key, value in found.items() if value == [] or not _is_empty(value)}
    return found | {key: bool(found[key]) for key in ["enable_thinking"] if found.get(key) in (0, 1)}  # pandas has 0.0


def plain(value: Any) -> Any:
    """A copy in lists and dicts. An array is how pandas holds what it had from Arrow."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [*map(plain, value)] if isinstance(value, list | tuple) else from_arrow(value, is_row=False)


def from_arrow(value: Any, kind: Any = None, is_row: bool = True) -> Any:
    """Arrow gives each struct all the others' fields, as nulls, or else holds it as JSON. Its `kind` says which."""
    if isinstance(value := _listed(value), Mapping):
        kinds = {field.name: field.type for field in kind} if isinstance(kind, Iterable) else {}
        return {k: from_arrow(item, kinds.get(k), False) for k, item in value.items() if is_row or item is not None}
    if isinstance(value, list) and value and not _is_id(value[0]):
        return [from_arrow(item, getattr(kind, "value_type", None), False) for item in value]
    return json.loads(value) if getattr(kind, "extension_name", "") == "arrow.json" and value else value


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
    if not isinstance(record, Mapping):
        return record if isinstance(record, list) and not (_is_id(record[0]) or as_message(record[0])) else None
    lists = {key: each for key, value in record.items() if isinstance(each := _listed(value), list) and each}
    wanted = (_fields_to_read(record) or ()) if column is None else [_key(column)]
    if not any(_key(key) in wanted for key in record):
        # One document with a list of tags is no wrapper.
        has_prose = column is None and any(isinstance(value, str) and _is_prose(value) for value in record.values())
        only = next(iter(lists.values())) if len(lists) == 1 and not has_prose else [None]
        return only if isinstance(only[0], Mapping if column else Mapping | list | str) else None
    cells = [each for key, each in lists.items() if _key(key) in wanted and isinstance(each[0], str | list)]
    if len(cells) < len(wanted):
        return None
    columns = {key: each for key, each in lists.items() if len(each) == len(cells[0])}
    return [{**record, **dict(zip(columns, row, strict=True))} for row in zip(*columns.values(), strict=True)]


def _fields_to_read(record: Mapping[Any, Any]) -> tuple[str, ...] | None:
    """A table gives every row every field, so one with something in it goes before one that is only there."""
    filled = {_key(key) for key, value in record.items() if not _is_empty(value)}
    return next((fields for keys in (filled, {*map(_key, record)}) for fields in CHOICES if keys >= {*fields}), None)


def _guessed_column(sample: Sequence[Any], name: str, notify: Callable[[str], None]) -> str | None:
    """Where no name is a known one: the only column with words in it."""
    if not sample or not all(isinstance(record, Mapping) and not _fields_to_read(record) for record in sample):
        return None
    cells = [(key, value) for record in sample for key, value in record.items() if isinstance(value, str)]
    wordy = {key for key, value in cells if _is_prose(value) or value.endswith(("?", "\uff1f"))}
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
    fields = {_key(key): _listed(value) for key, value in record.items()}
    if len(keys) == 2:
        return _with_system(_exchange(fields, *keys), fields)
    value = _listed(record[column]) if column in record else fields[keys[0]]
    if keys[0] in LISTS and isinstance(value := from_cell(value), str) and value.lstrip().startswith("["):
        raise TextError(
            f"In {name}, {spellings[0]} holds a list that is not JSON: {value[:60]}.", "Save the table as JSON Lines."
        )
    if keys[0] == "inputids":
        return _without_padding(value, from_cell(fields.get("attentionmask")), name)
    return _with_system(value, fields) if isinstance(value, list) else _as_text(value)


def from_cell(value: Any) -> Any:
    """A CSV file can hold a list, an object or a switch only as JSON. Spreadsheets write TRUE."""
    if isinstance(value, str) and re.match(r"\s*[\[{]|(true|false)$", value, re.IGNORECASE):
        with suppress(ValueError, RecursionError):
            return json.loads(value.lower() if value.isalpha() else value)
    return _listed(value)


def _exchange(fields: Mapping[str, Any], question: str, answer: str) -> list[Any]:
    sides = [from_cell(fields[question]), from_cell(fields[answer])]
    if all(isinstance(side, list) and side and as_message(side[0]) for side in sides):
        return [*sides[0], *sides[1]]
    asked = [_as_text(fields.get(key)) for key in dict.fromkeys([question, "input", "context"])]
    parts: list[Any] = [part for part in asked if not _is_empty(part)]
    history = plain(from_cell(fields.get("history")))
    turns = [pair for pair in history if isinstance(pair, list)] if isinstance(history, list) else []
    turns.append(["\n\n".join(parts) if all(isinstance(part, str) for part in parts) else parts, fields[answer]])
    said = (pair for turn in turns for pair in zip(("user", "assistant"), turn, strict=False))
    return [{"role": role, "content": content} for role, content in said if not _is_empty(content)]


def _with_system(turns: list[Any], fields: Mapping[str, Any]) -> list[Any]:
    system = _as_text(fields.get("system") or fields.get("systemprompt"))
    lacks_one = turns and (first := as_message(turns[0])) and first["role"].lower() != "system"
    return [{"role": "system", "content": system}, *turns] if lacks_one and not _is_empty(system) else turns


def _as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) and not _is_empty(value) else value


def as_message(turn: Any) -> dict[str, Any] | None:
    """A new {"role", "content"} message from one of that form, or from ShareGPT's {"from", "value"}."""
    if not isinstance(turn, Mapping):
        return None
    has_content = "content" in map(_key, turn)
    turn = {key: value for key, value in plain(turn).items() if value is not None and value == value}  # nor NaN
    fields = {_key(key): value for key, value in turn.items()}
    role, content = fields.get("role"), fields.get("content", fields.get("message"))
    if role is None and isinstance(speaker := fields.get("from"), str):
        role, content = SHAREGPT_ROLES.get(speaker.strip().lower(), speaker), fields.get("value")
    rest = {key: value for key, value in turn.items() if _key(key) not in ("role", "content", "from", "value")}
    if isinstance(rest.get("tool_calls"), str) and (calls := from_cell(rest.pop("tool_calls"))):
        rest["tool_calls"] = calls
    is_text = has_content or "tool_calls" in rest if content is None else isinstance(content, str | int | float)
    if isinstance(content, list) and is_parts(content):
        is_text = not any(re.search("image|audio|video|file", str(part.get("type"))) for part in content)
    if not isinstance(role, str) or not (is_text or role == "tool"):
        return None
    return {"role": role, "content": content if isinstance(content, str) else Content(content), **rest}


def _item(value: Any, name: str, notify: Callable[[str], None]) -> Item | None:
    def whole(text: str) -> str:
        """JSON can hold half of a character, which no tokenizer takes."""
        if text.isascii() or not re.search("[\ud800-\udfff]", text):
            return text
        notify(f"{name} has broken characters (lone surrogates), which were replaced.")
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    if not isinstance(value, list):
        return whole(value) if isinstance(value, str) else None
    if all(map(_is_id, value := value if _is_id(value[0]) else list(map(_listed, value)))):
        return list(value)
    if len(messages := [message for message in map(as_message, value) if message]) < len(value):
        return None
    if {each["role"].lower() for each in messages} - {"system"} == {"assistant"}:
        notify(f"{name} has answers with no question, which were read as chats in which only the assistant speaks.")
    return Chat(each | {"content": whole(each["content"])} for each in messages)


def _without_padding(ids: Any, mask: Any, name: str) -> Any:
    if mask is None or ids is None:
        return ids
    if not isinstance(ids, list) or not isinstance(mask, list) or len(ids) != len(mask):
        raise TextError(f"In {name}, an attention_mask does not match its input_ids.", "Give them one shape.")
    if all(isinstance(row, list) for row in ids):
        return [_without_padding(row, row_mask, name) for row, row_mask in zip(ids, mask, strict=True)]
    return [token for token, kept in zip(ids, mask, strict=True) if kept]


def _listed(value: Any) -> Any:
    """Plain lists for tensors, arrays and tuples, and None for pandas' NA."""
    value = None if type(value).__name__ == "NAType" else value
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value


def _is_id(item: Any) -> bool:
    return type(item) is int


def _is_empty(value: Any) -> bool:
    """pandas has NaN or NA for an empty cell."""
    if isinstance(value, str):
        return not value or value.isspace()
    return (value := _listed(value)) is None or value == [] or (isinstance(value, float) and value != value)
