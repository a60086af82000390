"""A result on show: the sentence that says what it shows, its plot, and its table."""

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as widgets

from qworkbench.core.display import Plotted
from qworkbench.widgets import markup
from qworkbench.widgets.controls import set_style, show, styled
from qworkbench.widgets.figure import FigureView


class Board(widgets.Box):
    """What `answer` says of a result stands over its plot, and what `describe` says under it: by default its table."""

    def __init__(
        self,
        invitation: str,
        on_click: Callable[..., None] | None = None,
        describe: Callable[[Any], str] = markup.result,
        answer: Callable[[Any], str] = lambda result: "",
    ) -> None:
        self._answer, self._words = styled(widgets.HTML(), "scrolls"), styled(widgets.HTML(), "scrolls")
        self._figure = FigureView(on_click)
        super().__init__([self._answer, self._figure, self._words])
        styled(self, "column", "tight", "board")
        self.invitation, self._describe, self._answer_of = invitation, describe, answer
        self.result: Any = None
        self._options: Mapping[str, Any] = {}

    def draw(self, result: Any, subject: str = "", *, awaited: bool = False, **options: Any) -> None:
        """The user's zoom lasts while `subject` is the same, or else for as long as the result does.

        awaited: the next result is on its way. The last then fades until that comes, so a slider does not flicker.
        """
        set_style(self, "faded", fading := bool(awaited and not result and self.result))
        if fading:
            return
        if result is not self.result or options != self._options:
            plotted = result and isinstance(result, Plotted)
            self._figure.draw(result.plot(**options) if plotted else None, subject or str(id(result)))
        self.result, self._options = result, options
        invitation = markup.empty(self.invitation) if self.invitation and not awaited else ""
        self._answer.value = self._answer_of(result) if result else ""
        self._words.value = self._describe(result) if result else invitation
        show(self._answer, self._answer.value)
        show(self._words, self._words.value)
        show(self, result or invitation)
