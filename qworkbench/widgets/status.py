"""The strip in each panel that shows progress, the Stop button, and how the last task ended."""

import ipywidgets as widgets

from qworkbench.widgets import markup
from qworkbench.widgets.controls import Action, button, show, styled
from qworkbench.widgets.worker import Task, is_blocking


class Status(widgets.Box):
    def __init__(self, on_stop: Action) -> None:
        self._body = styled(widgets.HTML(), "grow")
        self._stop = button("Stop", "Stop this work", on_stop)
        super().__init__([self._body, self._stop])
        styled(self, "row", "status")
        self.say("")

    def say(self, html: str, *, stoppable: bool = False) -> None:
        self._body.value = html
        show(self._stop, stoppable)
        show(self, html)

    def follow(self, task: Task, *, stoppable: bool, timed: bool) -> None:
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
            if (left := task.seconds_left) is not None:
                words += f" · about {markup.duration(left)} left"
        if stoppable and is_blocking():  # no click is heard until the work is done
            words, stoppable = f"{words} · interrupt the kernel to stop", False
        self.say(markup.text(words, "doing") + markup.bar(fraction), stoppable=stoppable)
