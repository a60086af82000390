"""The passages and prompts to score on. The first few of each kind are a varied sample of them all."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from qworkbench.data.chats import bos_ids
from qworkbench.data.evaluation import Window
from qworkbench.data.mixture.texts import labelled_pieces
from qworkbench.data.tokens import encode
from qworkbench.models.loaded import LoadedModel

FOLDER = Path(__file__).parent
TEXT_KINDS = ("prose", "code", "mathematics", "languages")
WINDOW = 256


def scoring_windows(loaded: LoadedModel, kind: str) -> list[tuple[str, Window]]:
    """Each passage of one kind, cut to a window, after what its heading says."""
    lead, length = bos_ids(loaded.tokenizer), loaded.window_length(WINDOW)
    return [
        (heading, Window([*lead, *encode(loaded, piece)][:length], max(1, len(lead))))
        for heading, piece in labelled_pieces(kind, FOLDER)
    ]


@cache
def scoring_prompts() -> dict[str, Any]:
    """Under "chat" and "json" are strings. Under "tools", each is a "prompt" with the "tool" that it calls for."""
    return json.loads((FOLDER / "prompts.json").read_text(encoding="utf-8"))
