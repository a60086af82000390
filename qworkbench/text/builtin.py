"""The built-in text: the prose of Python's own help topics, which every installation has."""

from functools import cache
from pydoc_data.topics import topics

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


def _is_prose(paragraph: str) -> bool:
    """Not a heading, a table, a grammar rule or a session at the prompt."""
    marks = ("***", "===", "---", "::=", ">>>")
    return len(paragraph.split()) >= 8 and not any(mark in paragraph for mark in marks)
