"""A set of prompts: the built-in ones, a list, or a file with one on each line."""

from os import PathLike
from typing import Any

from qworkbench.core.errors import TextError
from qworkbench.core.files import CONFIG_BYTES, decode, expanded, read_bytes

# A language model wrote these for this project. None is among the chats that calibrate a model.
BUILT_IN = (
    "Why do leaves change colour in autumn?",
    "Write a Python function that reverses a string.",
    "What is 17 times 23? Show your working.",
    "Suggest a name for a bakery, and explain it.",
    "Translate 'the library opens at nine' into French.",
    "Give three tips for sleeping better.",
    "Describe how a bicycle's gears work.",
    "Write a short poem about a lighthouse.",
    "What is the difference between a virus and a bacterium?",
    "Write a polite note to cancel a meeting.",
    "Which is further from the sun, Mars or Venus?",
    "Explain inflation to a ten-year-old.",
)


def read_prompts(source: Any) -> tuple[list[str], tuple[str, ...]]:
    """The prompts, and any notices."""
    notices: tuple[str, ...] = ()
    if isinstance(source, str | PathLike):
        if (path := expanded(source)).suffix.lower() not in (".txt", ".md"):
            raise TextError(
                f"{str(source)!r} is not a .txt or .md file.", "Give one with a prompt on each line, or a list."
            )
        text, notices = decode(read_bytes(path, CONFIG_BYTES), str(source))
        source = text.split("\n")
    if source is not None and not (isinstance(source, list | tuple) and all(isinstance(p, str) for p in source)):
        raise TextError("The prompts are not a list of strings.", "Give such a list, or a file with one on each line.")
    if not (prompts := [prompt.strip() for prompt in (BUILT_IN if source is None else source) if prompt.strip()]):
        raise TextError("There are no prompts.", "Give at least one.")
    return prompts, notices
