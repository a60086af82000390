"""The mixture's model-written text, as lists of short pieces."""

import json
import re
from functools import cache
from pathlib import Path

from qworkbench.data.conversations import Chat

HEADING = re.compile(r"\n%% (.*)\n")


@cache
def labelled_pieces(kind: str, folder: Path = Path(__file__).parent) -> tuple[tuple[str, str], ...]:
    """Each piece of a file such as prose.txt, after what its heading says."""
    _about, *parts = HEADING.split((folder / f"{kind}.txt").read_text(encoding="utf-8").rstrip("\n"))
    return tuple(zip(parts[::2], parts[1::2], strict=True))


def pieces(kind: str) -> list[str]:
    return [piece for _, piece in labelled_pieces(kind)]


def sample_chats() -> list[Chat]:
    """Those with tool calls have their `tools` among the template's arguments."""
    return [Chat(chat.pop("messages"), chat) for chat in json.loads(_read("sample_chats.json"))["chats"]]


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
