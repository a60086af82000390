"""A chat, and what each model answered."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Self

from qworkbench.core.csv_files import Records
from qworkbench.core.display import ORIGINAL, ByVariant, Table
from qworkbench.core.record import stored

Message = Mapping[str, Any]


@stored("content")
class Content(str):
    """The text of a message that was `given` something else: parts, a tool's result as data, or nothing."""

    given: Any

    def __new__(cls, given: Any) -> Self:
        if is_parts(given):
            text = "\n".join(str(part["text"]) for part in given if "text" in part)
        else:
            text = given or "" if isinstance(given, str | None) else json.dumps(given, ensure_ascii=False, default=str)
        content = super().__new__(cls, text)
        content.given = given
        return content

    def to_record(self) -> str:
        return json.dumps(self.given, default=str)

    @classmethod
    def from_record(cls, record: str) -> Self:
        return cls(json.loads(record))


def is_parts(content: Any) -> bool:
    """As in [{"type": "text", "text": "Hello"}]."""
    return isinstance(content, list) and all(isinstance(p, Mapping) and p.keys() & {"type", "text"} for p in content)


class Chat(list[Message]):
    """Messages, with the rest of what a chat template reads, such as `tools`. `row` says where in a data set it is."""

    def __init__(
        self, messages: Iterable[Message], template_kwargs: Mapping[str, Any] | None = None, row: str = ""
    ) -> None:
        super().__init__(messages)
        self.template_kwargs, self.row = dict(template_kwargs or {}), row


@stored("Reply")
@dataclass(frozen=True)
class Reply:
    """One model's answer to `messages`.

    mode: "chat" through the model's template, or "completion" for a base model that has none.
    pieces: the text that each of `token_ids` added; empty for a stop token or half a character.
    finish: "stop" at a stop token, "length" at the limit, or None while it is still being written.
    tokens_per_second: this model's own decoding rate, without the prompt or the other models' turns.
    path: what decoded it: "fused" on a CPU, "graph" on CUDA, "batched" or "stock". `path_note` says more, or why.
    template_kwargs: what the template was given beside the messages, such as `tools`.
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
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def text(self) -> str:
        """What the model wrote."""
        return "".join(self.pieces)

    @property
    def conversation(self) -> tuple[Message, ...]:
        """The messages, with this reply after them."""
        return (*self.messages, {"role": "assistant", "content": self.text})

    def __str__(self) -> str:
        return self.text


@stored("Replies")
@dataclass(frozen=True, repr=False, eq=False)
class Replies(ByVariant[Reply]):
    """A `Reply` from "original" and from each variant. The turns of a conversation share a `conversation_id`.

    sampling: those of `max_new_tokens`, `temperature`, `top_p` and `seed` that were not the default.
    """

    notices: tuple[str, ...] = ()
    conversation_id: str = ""
    sampling: Mapping[str, Any] = field(default_factory=dict)

    @property
    def protocol(self) -> str:
        """The conversation that this turn belongs to."""
        return f"conversation {self.conversation_id}"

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

    def records(self) -> Records:
        """The whole conversation so far, as each model has had it."""
        said = [(name, m["role"], str(m["content"])) for name, reply in self.items() for m in reply.conversation]
        return [("model", "role", "text"), *said]

    def to_html(self) -> str:
        asked = [message["content"] for reply in [*self.values()][:1] for message in reply.messages[-1:]]
        return Table((), [*(("prompt", str(text)) for text in asked), *self.table().rows], self.notices).html()
