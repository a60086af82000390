"""Text that is always at hand: Python's help topics to calibrate on, and other prose to score."""

import re
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

# The first of every four runs of paragraphs is left out. Checkpoints record this text by its hash, so it stays so.
RUN = 40
HELD_OUT_EVERY = 4
NOT_PROSE = re.compile(r"\*\*\*|===|---|::=|>>>")  # a heading, a table, a grammar rule or a session at the prompt


@cache
def read_builtin(for_calibration: bool) -> str:
    """Text like the calibration would flatter a variant. So a language model wrote articles and tales to score."""
    if not for_calibration:
        return Path(__file__).with_name("held_out.txt").read_text(encoding="utf-8").strip()
    paragraphs = (" ".join(paragraph.split()) for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    unique = dict.fromkeys(each for each in paragraphs if len(each.split()) >= 8 and not NOT_PROSE.search(each))
    return "\n\n".join(paragraph for index, paragraph in enumerate(unique) if index // RUN % HELD_OUT_EVERY)
