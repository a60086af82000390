"""Two hidden models answer, and a person votes."""

import json
import math
import random
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qworkbench.core.display import ORIGINAL
from qworkbench.core.errors import SettingError, choices, warn
from qworkbench.core.files import write_text
from qworkbench.core.progress import OnProgress, reporting
from qworkbench.inference.chat import converse
from qworkbench.inference.generation import Sampling
from qworkbench.inference.prompts import Prompt, as_chat, template_kwargs_of
from qworkbench.measures.common.measure import MEASURES
from qworkbench.measures.ratings import CHOICES, Match, Ratings, Vote, rate
from qworkbench.study.variant import Variant

if TYPE_CHECKING:
    from qworkbench.study.state import StudyState

FASTCHAT_TYPES = {"a": "leftvote", "b": "rightvote", "tie": "tievote", "both bad": "bothbad_vote"}


class BallotBox:
    """The arena's state. It does not point back at its study, so a study that is dropped frees its memory at once."""

    def __init__(self) -> None:
        self.votes: tuple[Vote, ...] = ()
        self.waiting: Vote | None = None  # with no choice yet
        self.random = random.Random()

    @property
    def names(self) -> set[str]:
        return {name for vote in self.votes for name in (vote.a, vote.b)}

    def rename(self, old: str, new: str) -> None:
        def moved(vote: Vote) -> Vote:
            return replace(vote, a=new if vote.a == old else vote.a, b=new if vote.b == old else vote.b)

        self.votes, self.waiting = tuple(map(moved, self.votes)), self.waiting and moved(self.waiting)


class Arena:
    """It is `study.arena`. `match` is the pair of answers that waits for a vote, if there is one."""

    def __init__(self, study: "StudyState") -> None:
        self._study = study
        self._box = study._ballots

    @property
    def match(self) -> Match | None:
        """The pair of answers that waits for a vote, or None."""
        return self._box.waiting.match if self._box.waiting else None

    @property
    def votes(self) -> tuple[Vote, ...]:
        """Every vote, oldest first."""
        return self._box.votes

    def ask(
        self,
        prompt: Prompt,
        *models: Variant | str,
        tools: Sequence[Any] | None = None,
        enable_thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_new_tokens: int = Sampling.max_new_tokens,
        temperature: float = Sampling.temperature,
        top_p: float = Sampling.top_p,
        seed: int = Sampling.seed,
        progress: OnProgress | None = None,
    ) -> Match:
        """Answers from two of `models`, by default the original and all variants: a pair that has met least."""
        study, sampling = self._study, Sampling(max_new_tokens, temperature, top_p, seed)
        chat = as_chat(prompt, template_kwargs_of(tools, enable_thinking, chat_template_kwargs))
        with study.lock, reporting(progress) as report:
            entrants = study.models(models)
            if models and ORIGINAL not in models:
                del entrants[ORIGINAL]
            if len(entrants) < 2:
                raise SettingError("An arena needs two models.", "Make a variant, or name another model.")
            met = Counter(frozenset((vote.a, vote.b)) for vote in self._box.votes)
            pairs = self._box.random.sample(list(combinations(entrants, 2)), math.comb(len(entrants), 2))
            a, b = self._box.random.sample(min(pairs, key=lambda pair: met[frozenset(pair)]), 2)

            def hidden(replies: Any) -> Match:
                return Match(replies[a].messages, replies[a].text, replies[b].text)

            def tell(event: Any) -> None:
                report(replace(event, partial=hidden(event.partial)))

            replies = converse({a: entrants[a], b: entrants[b]}, chat, None, sampling, {}, tell)
            self._box.waiting = waiting = Vote(hidden(replies), a, b, "", 0)
        study.announce("arena")
        warn(replies.notices)
        return waiting.match

    def vote(self, choice: str) -> Vote:
        """Give "a", "b", "tie" or "both bad". The vote that comes back reveals the models."""
        word = str(choice).strip().lower()
        if word not in CHOICES:
            raise SettingError(f"A vote cannot be {choice!r}.", choices(choice, CHOICES))
        with self._study.lock:
            if self._box.waiting is None:
                raise SettingError("No answers wait for a vote.", "Call study.arena.ask(prompt) first.")
            vote = replace(self._box.waiting, choice=word, time=time.time())
            self._box.votes, self._box.waiting = (*self._box.votes, vote), None
        self._study.keep(MEASURES["ratings"], self.ratings())
        self._study.announce("arena")
        return vote

    def ratings(self) -> Ratings:
        """Each model's rating from the votes so far."""
        return rate(self._box.votes, self._study.colours)

    def export(self, path: str | PathLike[str], *, overwrite: bool = False) -> Path:
        """The votes as FastChat logs them, one JSON object on each line."""
        return write_text(path, "".join(json.dumps(_fastchat(vote)) + "\n" for vote in self._box.votes), overwrite)


def _fastchat(vote: Vote) -> dict[str, Any]:
    """FastChat counts a vote as blind if `models` is blank, and then takes the names from `states`."""
    said = vote.match.messages
    system = "\n".join(message["content"] for message in said if message["role"] == "system")
    turns = [[message["role"], message["content"]] for message in said if message["role"] != "system"]
    states = [
        {
            "template_name": "qworkbench",
            "system_message": system,
            "roles": ["user", "assistant"],
            "messages": [*turns, ["assistant", answer]],
            "offset": 0,
            "conv_id": f"{round(vote.time * 1e6):x}{side}",
            "model_name": name,
        }
        for side, name, answer in (("a", vote.a, vote.match.a), ("b", vote.b, vote.match.b))
    ]
    return {"tstamp": vote.time, "type": FASTCHAT_TYPES[vote.choice], "models": ["", ""], "states": states, "ip": ""}
