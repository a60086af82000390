"""Checks on what a model writes: valid JSON and tool calls, loops, and whether it stops. Each is paired by prompt."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from qworkbench.core.errors import TextError
from qworkbench.core.record import stored
from qworkbench.data.chats import has_template
from qworkbench.data.conversations import Chat
from qworkbench.data.scoring.texts import scoring_prompts
from qworkbench.inference.batch import Continuation
from qworkbench.inference.prompts import prompt_ids, unread_by
from qworkbench.measures.common.statistics import mcnemar
from qworkbench.models.loaded import LoadedModel

CHECKS = {"json": "valid JSON", "tools": "valid tool calls", "no_loop": "no loop", "stop": "stops by itself"}
NAME_GAP = 16  # some families write a tool's name up to so many characters before the JSON of its arguments
RUN, SHORTEST_LOOP, LEAST_VARIETY = 4, 24, 0.5


@dataclass(frozen=True)
class Question:
    """A prompt, as it reads and as the original's template gives it. `tool` is the one that it calls for."""

    kind: str
    text: str
    ids: tuple[int, ...]
    tool: Mapping[str, Any] | None = None


@stored("Attempt")
@dataclass(frozen=True)
class Attempt:
    """Both models' replies to one prompt, and whether each passed a check. `kind` is the prompt's."""

    kind: str
    prompt: str
    original_reply: str
    reply: str
    original_passed: bool
    passed: bool


@stored("Check")
@dataclass(frozen=True)
class Check:
    """One check on some prompts. Only where the two models differ does it say anything of quantizing."""

    attempts: tuple[Attempt, ...]

    @property
    def passed(self) -> int:
        """How many of the variant's replies passed."""
        return sum(each.passed for each in self.attempts)

    @property
    def original_passed(self) -> int:
        """How many of the original's did."""
        return sum(each.original_passed for each in self.attempts)

    @property
    def lost(self) -> tuple[Attempt, ...]:
        """Those that only the original passed."""
        return tuple(each for each in self.attempts if each.original_passed and not each.passed)

    @property
    def p_value(self) -> float:
        """McNemar's: how likely so uneven a split is, if the variant is as good as the original."""
        return mcnemar(len(self.lost), len(self.lost) + self.passed - self.original_passed)


def built_in_questions(loaded: LoadedModel, kind: str) -> list[Question]:
    """`kind` is "chat", "json" or "tools". One that the model's template refuses is left out."""
    questions = []
    for each in scoring_prompts()[kind]:
        with suppress(TextError):
            text, tool = (each, None) if isinstance(each, str) else (each["prompt"], each["tool"])
            questions.append(question(loaded, kind, text, tool))
    return questions


def question(loaded: LoadedModel, kind: str, text: str, tool: Mapping[str, Any] | None = None) -> Question:
    """A template that does not read tools is given the tool in the prompt. Thinking would outlast the reply."""
    tokenizer, said = loaded.tokenizer, text
    variables = {"enable_thinking": False, "tools": [tool] if tool else None}
    unread = unread_by(tokenizer, variables) if has_template(tokenizer) else [*variables]
    if tool and "tools" in unread:
        function, form = tool["function"], '{"name": "<tool>", "arguments": {"<argument>": <value>}}'
        described = f"{function['name']}({', '.join(function['parameters']['properties'])}): {function['description']}"
        said = f"{text}\n\nYou can call this tool: {described}\nAnswer only with JSON, as {form}"
    read = {name: value for name, value in variables.items() if name not in unread and value is not None}
    return Question(kind, text, tuple(prompt_ids(tokenizer, Chat([{"role": "user", "content": said}], read))), tool)


def checks_of(loaded: LoadedModel, replies: Sequence[tuple[Question, Continuation, Continuation]]) -> dict[str, Check]:
    """`replies` has each question with the original's reply and the variant's."""

    def text(reply: Continuation) -> str:
        return str(loaded.tokenizer.decode(reply.ids[: len(reply.ids) - reply.stopped]))

    def check(passes: Callable[[Question, Continuation], bool], kind: str | None = None) -> Check:
        asked = [each for each in replies if kind in (None, each[0].kind)]
        return Check(tuple(Attempt(q.kind, q.text, text(a), text(b), passes(q, a), passes(q, b)) for q, a, b in asked))

    checks = {
        "json": check(lambda _, reply: has_json(text(reply)), "json"),
        "tools": check(lambda asked, reply: calls(asked.tool or {}, text(reply)), "tools"),
        "no_loop": check(lambda _, reply: not is_loop(reply)),
        "stop": check(lambda _, reply: reply.stopped),
    }
    return {name: each for name, each in checks.items() if each.attempts}


def has_json(reply: str) -> bool:
    """Whether the first bracket opens a whole JSON value that holds something. Words may stand around it."""
    bracket = re.search(r"[{\[]", reply)
    is_index = bracket and re.search(r"[\w)]\Z", reply[: bracket.start()])  # as in Python's row["name"]
    return bool(bracket and not is_index and _json_end(reply, bracket.start()))


def _json_end(text: str, start: int) -> int:
    """Where the JSON value at `start` ends; or 0 if it is empty or not valid."""
    with suppress(ValueError):
        value, end = json.JSONDecoder().raw_decode(text, start)
        return end if value else 0
    return 0


def calls(tool: Mapping[str, Any], reply: str) -> bool:
    """A call may be JSON, tags or Python. In each, it names the tool and gives its required arguments."""
    name, required = tool["function"]["name"], tool["function"]["parameters"].get("required", ())
    if opening := re.search(r'{\s*"', reply):
        end = _json_end(reply, opening.start())
        call = reply[max(0, opening.start() - len(name) - NAME_GAP) : end]
        repeats_the_schema = '"properties"' in call
        return name in call and all(f'"{each}"' in call for each in required) and not repeats_the_schema
    return name in reply and all(re.search(rf"{re.escape(each)}\"?\s*[=:<>]", reply) for each in required)


def is_loop(reply: Continuation) -> bool:
    """Whether most of the last runs of a few tokens, in a reply that did not end, are repeats."""
    ids = reply.ids[-2 * SHORTEST_LOOP :]
    runs = [ids[start : start + RUN] for start in range(len(ids) - RUN + 1)]
    return not reply.stopped and len(ids) >= SHORTEST_LOOP and len(set(runs)) < LEAST_VARIETY * len(runs)
