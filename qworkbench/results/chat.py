"""What each model answered."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest

from qworkbench.results.base import ORIGINAL, ByVariant, Table

Message = Mapping[str, str]


@dataclass(frozen=True)
class Reply:
    """One model's answer to `messages`.

    mode: "chat" through the model's template, or "completion" for a base model that has none.
    pieces: the text that each of `token_ids` added; empty for a stop token or half a character.
    finish: "stop" at a stop token, "length" at the limit, or None while it is still being written.
    tokens_per_second: this model's own decoding rate, without the prompt or the other models' turns.
    path: what decoded it: "fused" on a CPU, "graph" on CUDA, or "stock". `path_note` says more, or why.
    """

    messages: tuple[Message, ...]
    mode: str
    prompt_ids: tuple[int, ...]
    token_ids: tuple[int, ...] = ()
    pieces: tuple[str, ...] = ()
    finish: str | None = None
    tokens_per_second: float | None = None
    path: str | None = None
    path_note: str = ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def conversation(self) -> tuple[Message, ...]:
        return (*self.messages, {"role": "assistant", "content": self.text})

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, repr=False, eq=False)
class Replies(ByVariant[Reply]):
    """A `Reply` from "original" and from each variant."""

    notices: tuple[str, ...] = ()

    def first_difference(self, name: str) -> int | None:
        """The index of the first token at which a reply leaves the original's, or None so far."""
        pairs = zip(self[name].token_ids, self[ORIGINAL].token_ids, strict=False)
        return next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), None)

    def table(self) -> Table:
        rows = [
            (label, line)
            for name, reply in self.items()
            for label, line in zip_longest([name], reply.text.splitlines(), fillvalue="")
        ]
        return Table((), rows, self.notices)
