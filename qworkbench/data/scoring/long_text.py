"""One long text, with facts planted at several depths and asked for at its end: needles in a haystack."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

from qworkbench.data.builtin import read_builtin
from qworkbench.data.chats import bos_ids
from qworkbench.data.mixture.texts import labelled_pieces
from qworkbench.data.scoring.texts import FOLDER
from qworkbench.data.tokens import encode
from qworkbench.models.loaded import LoadedModel

# By how far into the text each is planted. A guess at five digits is all but never right.
FACTS = {
    0.05: ("lighthouse", "48271"),
    0.25: ("greenhouse", "90653"),
    0.5: ("observatory", "17938"),
    0.7: ("boathouse", "62504"),
    0.9: ("windmill", "35816"),
}
QUESTION = "\n\nThe door code of the {place} is"


@dataclass(frozen=True)
class Answer:
    """`ids[start:end]` of the long text give again the fact that was planted at `depth`."""

    depth: float
    start: int
    end: int


@dataclass(frozen=True)
class LongText:
    """`fresh` is how many of its tokens come before any paragraph is used a second time."""

    ids: list[int]
    answers: list[Answer]
    fresh: int


def long_text(loaded: LoadedModel, length: int) -> LongText:
    """`length` tokens. They have no facts if those would crowd out the text."""
    asked = {
        depth: (encode(loaded, QUESTION.format(place=place)), encode(loaded, f" {code}"))
        for depth, (place, code) in FACTS.items()
    }
    stop = encode(loaded, ".")
    facts = {depth: [*question, *code, *stop] for depth, (question, code) in asked.items()}
    if 4 * sum(map(len, facts.values())) > length:
        asked, facts = {}, {}
    ids, fresh, paragraphs = bos_ids(loaded.tokenizer), length, _paragraphs()
    room, seen = length - 2 * sum(map(len, facts.values())), set[str]()
    body = list[int]()
    while len(ids) + len(body) < room:
        if (paragraph := next(paragraphs)) in seen:
            fresh = min(fresh, len(body))
        seen.add(paragraph)
        body += encode(loaded, f"\n\n{paragraph}" if body else paragraph)
    body, used, answers = body[: room - len(ids)], 0, []
    for depth, fact in facts.items():
        place = _sentence_end(loaded, body, max(used, int(depth * len(body))))
        ids, used = [*ids, *body[used:place], *fact], place
    ids += body[used:]
    for depth, (question, code) in asked.items():
        answers.append(Answer(depth, len(ids) + len(question), len(ids) + len(question) + len(code)))
        ids += facts[depth]
    return LongText(ids, answers, fresh)


def _paragraphs() -> Iterator[str]:
    """All our prose in order, and then shuffled again and again."""
    texts = [read_builtin(for_calibration=False), *(piece for _, piece in labelled_pieces("prose", FOLDER))]
    paragraphs = [*dict.fromkeys(paragraph for text in texts for paragraph in text.split("\n\n"))]
    shuffler = random.Random(0)
    while True:
        yield from paragraphs
        shuffler.shuffle(paragraphs)


def _sentence_end(loaded: LoadedModel, ids: list[int], start: int) -> int:
    """The first place after a full stop, if one is near."""
    near = range(start, min(start + 48, len(ids)))
    return next((place + 1 for place in near if loaded.tokenizer.decode(ids[place]).strip().endswith(".")), start)
