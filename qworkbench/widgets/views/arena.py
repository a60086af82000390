"""Can you tell them apart? Blind votes; and where answers part, over a set of prompts."""

from collections.abc import Mapping
from functools import partial
from html import escape

import ipywidgets as widgets

from qworkbench.core.display import listed
from qworkbench.data.prompts import BUILT_IN
from qworkbench.measures.ratings import Match, Ratings, Vote
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.board import Board
from qworkbench.widgets.controls import field, fold, on_enter, row, show, styled
from qworkbench.widgets.panel import Call
from qworkbench.widgets.views.view import NO_VARIANT, View
from qworkbench.widgets.worker import Task

_CHOICES = {"A is better": "a", "B is better": "b", "Tie": "tie", "Both are bad": "both bad"}


class ArenaPanel(View):
    """Two hidden models answer, you vote, and then they are named and rated."""

    _step = "Arena"
    _measures = ("ratings", "partings")
    _title = "Judge them blind"
    _lead = "Two models answer, and one may be the original. Their names appear once you have voted."

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._rated: tuple[Vote, ...] | None = None
        self._answering = False
        self._prompt = field(widgets.Text, "Prompt", "Press Enter to ask", self._redraw, value=BUILT_IN[0])
        on_enter(self._prompt, self._guarded(self._put))
        self._length = field(
            widgets.BoundedIntText, "Longest reply", "In tokens", self._redraw, value=96, min=1, max=8192
        )
        self._go = self._button("Ask", "Two hidden models answer", self._put, "primary", "main")
        self._answers = styled(widgets.HTML(), "match")
        self._ballot = styled(
            row(
                *(
                    self._button(words, "Vote, and see whose they were", partial(self._vote, choice))
                    for words, choice in _CHOICES.items()
                )
            ),
            "centred",
        )
        self._ratings = Board("", answer=_standing)
        self._prompts = field(widgets.Textarea, "Prompts", "One on each line", value="\n".join(BUILT_IN), rows=5)
        self._bulk = self._button("Run them all", "Every variant answers each, beside the original", self._run_all)
        self._partings = Board("")
        self._lay_out(
            row(styled(self._prompt, "grow"), self._length, self._go),
            self._status,
            self._answers,
            self._ballot,
            self._ratings,
            fold("Many prompts, with no voting", self._prompts, row(self._bulk)),
            self._partings,
        )

    def _question(self) -> Call:
        return Call("arena.ask", (self._prompt.value,), {"max_new_tokens": self._length.value})

    def _all_prompts(self) -> Call:
        prompts = [line for line in self._prompts.value.splitlines() if line.strip()]
        settings = {} if tuple(prompts) == BUILT_IN else {"prompts": prompts}
        return Call("partings", (), {**settings, "max_new_tokens": self._length.value})

    def _put(self) -> None:
        if not self._busy:
            self._answering = True
            self._submit("Answering", self._question())

    def _vote(self, choice: str) -> None:
        self._submit("Voting", Call("arena.vote", (choice,)))
        if self._prompt.value in BUILT_IN:
            self._prompt.value = BUILT_IN[(BUILT_IN.index(self._prompt.value) + 1) % len(BUILT_IN)]

    def _run_all(self) -> None:
        self._submit("Answering", self._all_prompts())

    def _on_progress(self, task: Task) -> None:
        if task.progress and isinstance(task.progress.partial, Match):
            self._answers.value = _panes(task.progress.partial, None, {})

    def _on_end(self, task: Task) -> None:
        self._answering = False

    def _draw(self) -> None:
        arena = self._study.arena
        match, votes = arena.match, arena.votes
        self._go.disabled = self._bulk.disabled = self._busy or not self._study.variants
        show(self._ballot, match and not self._answering)
        for each in self._ballot.children:
            each.disabled = self._busy
        if not self._answering and (match or votes):
            self._answers.value = _panes(match or votes[-1].match, None if match else votes[-1], self._study.colours)
        elif not self._answering:
            invitation = "Press Ask." if self._study.variants else "Make a variant first."
            self._answers.value = markup.empty(invitation)
        if votes is not self._rated:
            self._rated = votes
            self._ratings.draw(arena.ratings())
        self._partings.draw(partings := self._latest("partings"))
        lines = [f"match = {self._question()}", "print(match)  # then vote, as in study.arena.vote('a')"]
        lines += [f"{self._all_prompts()}.plot()"] * bool(partings)
        self._show_python(*lines if self._study.variants else [NO_VARIANT])


def _standing(ratings: Ratings) -> str:
    first = [name for name in ratings if ratings[name].rank == 1]
    if len(first) == 1:
        return markup.answer(f"You prefer {first[0]}.")
    return markup.answer(f"So far your votes cannot tell {listed(first)} apart.")


def _panes(match: Match, vote: Vote | None, colours: Mapping[str, int]) -> str:
    """Before the vote, nothing in the page says whose an answer is: not a name, a colour or a speed."""
    panes = ""
    for side in ("a", "b"):
        name = getattr(vote, side, "")
        colour = colours.get(name, 0)
        head = markup.model_name(f"{side.upper()}{f' was {name}' if vote else ''}", colour)
        if vote and (vote.choice == side or vote.choice not in ("a", "b")):
            head += markup.badge("your choice", "good") if vote.choice == side else markup.badge(vote.choice)
        panes += (
            f'<div class="qw-pane {markup.colour_class(colour)}"><div class="qw-pane-head">{head}</div>'
            f'<div class="qw-reply">{escape(getattr(match, side))}</div></div>'
        )
    return f'{markup.text(match.messages[-1]["content"], "prompt")}<div class="qw-panes">{panes}</div>'
