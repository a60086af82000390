"""The strip in each panel that shows progress, the Stop button, how the last task ended, and any question."""

from collections.abc import Callable

import ipywidgets as widgets

from qworkbench.widgets import markup
from qworkbench.widgets.controls import Action, button, row, show, styled
from qworkbench.widgets.worker import Task, is_blocking

_NEW = object()  # the situation of what has only just been said


class Status(widgets.Box):
    def __init__(self, on_stop: Action, guarded: Callable[[Action], Action]) -> None:
        self._body = styled(widgets.HTML(), "grow")
        self._stop = button("Stop", "Stop this work", on_stop)
        self._question = styled(widgets.HTML(), "grow")
        self._yes = button("Yes", "Go ahead", guarded(self._go_ahead), "danger")
        no = button("No, keep it", "Leave everything as it is", guarded(self.withdraw))
        self._saying = styled(row(self._body, self._stop), "tight")
        self._asking = styled(row(self._question, self._yes, no), "tight", "question")
        super().__init__([self._saying, self._asking])
        styled(self, "column", "tight", "status")
        self._action: Action | None = None
        self._said_in: object = _NEW
        self._asked_in: object = _NEW
        self._follows = False
        self.say("")

    def say(self, html: str, *, stoppable: bool = False) -> None:
        self._body.value, self._said_in, self._follows = html, _NEW, False
        show(self._stop, stoppable)
        self._draw()

    def ask(self, question: str, yes: str, action: Action) -> None:
        self._question.value, self._yes.description = markup.text(question, "asked"), yes
        self._action, self._asked_in = action, _NEW
        self._draw()

    def withdraw(self) -> None:
        self._action = None
        self._draw()

    def keep_while(self, situation: object) -> None:
        """Take back a message or a question once the situation is no longer the one in which it was put."""
        if self._said_in not in (_NEW, situation) and not self._follows:
            self.say("")
        if self._asked_in not in (_NEW, situation):
            self.withdraw()
        self._said_in = self._asked_in = situation

    def follow(self, task: Task, *, stoppable: bool, timed: bool, in_units: bool = True) -> None:
        event, fraction = task.progress, None
        if task.stopping:
            words = "Stopping…"
        elif not task.started:
            words = f"{task.label}: waiting for other work to finish…"
        elif event is None or not timed:
            words = f"{task.label}…"
        else:
            fraction = event.done / max(event.total, 1)
            words = f"{event.task}: {int(event.done):,} of {event.total:,} {event.unit}"
            words = words if in_units else f"{task.label}: {fraction:.0%}"
            if (left := task.seconds_left) is not None:
                words += f" · about {markup.duration(left)} left"
        if stoppable and is_blocking():  # no click is heard until the work is done
            words, stoppable = f"{words} · interrupt the kernel to stop", False
        self.say(markup.text(words, "doing") + markup.bar(fraction), stoppable=stoppable)
        self._follows = True

    def _go_ahead(self) -> None:
        action = self._action
        self.withdraw()
        if action:
            action()

    def _draw(self) -> None:
        show(self._saying, self._body.value)
        show(self._asking, self._action)
        show(self, self._body.value or self._action)
