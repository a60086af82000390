"""FastChat's 8-bit loading, and its conversations, with the JSON files that `!!save` and `!!load` use."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from qworkbench.compat.recipe_fit import rounded_at_load
from qworkbench.core.errors import QWorkbenchError, SettingError, TextError
from qworkbench.core.files import CONFIG_BYTES, expanded, read_json, write_text
from qworkbench.data.conversations import Message
from qworkbench.formats.common.load import quantization_of
from qworkbench.formats.gguf.reader import find_gguf
from qworkbench.models.loading.source import Source
from qworkbench.recipe import Recipe
from qworkbench.study import Study
from qworkbench.study.variant import Variant

VERSION = 1
# FastChat needs the name of one of its templates to load a file. This is its plainest, and these are its roles.
TEMPLATE, ROLES = "zero_shot", ("Human", "Assistant")
EIGHT_BITS = Recipe(method="rtn", bits=8, group_size=256, head_bits=8)


def load_in_8_bits(where: str, **options: Any) -> Variant:
    if find_gguf(where) or quantization_of(Source.at(where, options["trust_remote_code"])):
        raise SettingError(f"{where} is quantized already.", "Leave out --load-8bit.")
    return rounded_at_load(Study(where, **options), EIGHT_BITS)


class Conversation:
    """Each model has its own side of it, since each goes on from its own replies. The user's words are shared."""

    def __init__(self, models: Iterable[str], system: str | None = None) -> None:
        self.system = self._first_system = system
        self.sides: dict[str, list[Message]] = {name: [] for name in models}

    def messages(self, model: str, prompt: str) -> list[Message]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *self.sides[model], {"role": "user", "content": prompt}]

    def add(self, model: str, prompt: str, reply: str) -> None:
        exchange = {"role": "user", "content": prompt}, {"role": "assistant", "content": reply}
        self.sides = {**self.sides, model: [*self.sides[model], *exchange]}

    def reset(self) -> None:
        self.system, self.sides = self._first_system, {name: [] for name in self.sides}

    def remove(self) -> str:
        """Drop the last exchange, and return its prompt."""
        first = next(iter(self.sides.values()))
        asked = [index for index, message in enumerate(first) if message["role"] == "user"]
        if not asked:
            raise SettingError("There is no exchange yet.", "Write a prompt first.")
        self.sides = {name: side[: asked[-1]] for name, side in self.sides.items()}
        return first[asked[-1]]["content"]

    def save(self, name: str) -> Path:
        """FastChat reads the first model's side. An older conversation is replaced, and any other file is not."""
        path = expanded(name if name.endswith(".json") else f"{name}.json")
        try:
            if path.exists():
                _read(path)
        except OSError as error:
            raise SettingError(f"{path} cannot be written: {error.strerror}.", "Choose another name.") from error
        except QWorkbenchError:
            raise SettingError(f"{path} exists, and is not a conversation.", "Choose another name.") from None
        sides = {
            model: [[ROLES[message["role"] == "assistant"], message["content"]] for message in side]
            for model, side in self.sides.items()
        }
        record = {
            "version": VERSION,
            "template_name": TEMPLATE,
            "system_message": self.system or "",
            "roles": ROLES,
            "messages": next(iter(sides.values())),
            "offset": 0,
            **({"models": sides} if len(sides) > 1 else {}),
        }
        return write_text(path, json.dumps(record, indent=2, ensure_ascii=False) + "\n", overwrite=True)

    def load(self, name: str) -> None:
        """A model that the file does not name takes up its first side."""
        path = expanded(name if name.endswith(".json") else f"{name}.json")
        with suppress(OSError):  # reading it will say what is wrong
            path = expanded(name) if expanded(name).is_file() and not path.is_file() else path
        self.system, first, others = _read(path)
        self.sides = {model: others.get(model, first) for model in self.sides}


def _read(path: Path) -> tuple[str | None, list[Message], dict[str, list[Message]]]:
    record = read_json(path, CONFIG_BYTES)
    try:
        if record.get("version", VERSION) > VERSION:
            raise TextError(f"{path} is a conversation of version {record['version']}.", "Upgrade qworkbench.")
        # FastChat's first `offset` messages are its template's examples.
        first = _side(record["messages"][record.get("offset", 0) :], record["roles"])
        others = {model: _side(pairs, record["roles"]) for model, pairs in record.get("models", {}).items()}
        system = record.get("system_message") or None
        if not isinstance(system, str | None) or any(len(side) != len(first) for side in others.values()):
            raise ValueError
    except (AttributeError, LookupError, TypeError, ValueError):
        raise TextError(
            f"{path} is not a conversation.",
            'Give a file from !!save. It has two "roles", and "messages" as pairs of a role and a text.',
        ) from None
    return system, first, others


def _side(pairs: Any, roles: Sequence[str]) -> list[Message]:
    if not isinstance(pairs, list) or not all(isinstance(p, list) and isinstance(p[1], str | None) for p in pairs):
        raise ValueError
    ours = {roles[0]: "user", roles[1]: "assistant"}
    side: list[Message] = [{"role": ours[role], "content": text} for role, text in pairs if text is not None]
    return side[:-1] if side and side[-1]["role"] == "user" else side  # a prompt that was never answered
