"""Text that is always at hand: the prose of Python's own help topics, and a few chats."""

import json
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

from qworkbench.results.chat import Message

# Neighbouring paragraphs resemble each other, so whole runs are held out and not single paragraphs.
RUN = 40
HELD_OUT_EVERY = 4


@cache
def read_builtin(for_calibration: bool) -> str:
    """Three quarters calibrate, and the rest is held out. Topics repeat each other, so repeats go first."""
    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    unique = dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs if _is_prose(paragraph))
    return "\n\n".join(
        paragraph for index, paragraph in enumerate(unique) if (index // RUN % HELD_OUT_EVERY > 0) == for_calibration
    )


def sample_chats() -> list[list[Message]]:
    """A language model wrote these for this project. Each ranges widely, so that even one does some good."""
    return json.loads(Path(__file__).with_name("sample_chats.json").read_text(encoding="utf-8"))


def _is_prose(paragraph: str) -> bool:
    """Not a heading, a table, a grammar rule or a session at the prompt."""
    marks = ("***", "===", "---", "::=", ">>>")
    return len(paragraph.split()) >= 8 and not any(mark in paragraph for mark in marks)
