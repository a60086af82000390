"""Under the calibrate step: feed the samples through the model, and watch its activations settle."""

import time
from collections.abc import Callable, Iterator

import ipywidgets as widgets

from qworkbench.core.progress import OnProgress, Progress, silent
from qworkbench.measures.activations import Activations
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.controls import field, row, show, styled
from qworkbench.widgets.figure import FigureView
from qworkbench.widgets.panel import Call, InnerPanel, call
from qworkbench.widgets.worker import SECONDS_BETWEEN_UPDATES, Task


class Player(InnerPanel):
    _title = "Activations"
    _lead = "Playing is for looking. It does not change what quantizing uses."

    def __init__(self, study: Study, show_python: Callable[[str], None]) -> None:
        super().__init__(study, show_python)
        self._playing = False
        self._drawn: tuple[Activations | None, str | None] = (None, None)
        self._play = self._button("Play", "Feed in the samples one by one", self._toggle, "primary")
        self._one = self._button("Step", "Feed in one more sample", lambda: self._feed(self._seen + 1))
        self._rewind = self._button("Restart", "Go back to the first sample", lambda: self._feed(1))
        self._count = widgets.HTML()
        self._layer = field(widgets.Dropdown, "Layer", "Or click a cell of the map", self._guarded(self._show_call))
        self._figure = FigureView(self._guarded(self._pick))
        buttons = (self._play, self._one, self._rewind)
        menu = styled(self._layer, "wide", "right")
        self._lay_out(row(*buttons, self._count, styled(self._status, "grow"), menu), self._figure)

    @property
    def _seen(self) -> int:
        return getattr(self._latest("activations"), "samples", 0)

    @property
    def _total(self) -> int:
        return len(self._study.calibration.windows) if self._study.calibration else 0

    def _feed(self, samples: int) -> None:
        self._submit(f"Feeding in sample {samples}", Call("activations", (samples,)), stoppable=False, timed=False)

    def _toggle(self) -> None:
        self._playing = not self._playing
        if self._playing and not self._busy:
            self._run("Playing", self._play_on, stoppable=False)

    def _play_on(self, progress: OnProgress) -> Iterator[None]:
        while self._playing and self._seen < self._total:
            progress(Progress("Playing", self._seen, self._total, "samples"))
            started = time.monotonic()
            self._study.activations(self._seen + 1, progress=silent)
            time.sleep(max(0, started + SECONDS_BETWEEN_UPDATES - time.monotonic()))  # slow enough to watch
            yield

    def _on_end(self, task: Task) -> None:
        self._playing = False
        self._show_call()

    def _pick(self, variant: None, layer: str) -> None:
        self._layer.value = layer
        self._study.select(layer=layer)

    def _show_call(self) -> None:
        self._show_python(f"{call('study.activations', self._seen or 1)}.{call('plot', layer=self._layer.value)}")

    def _refresh(self) -> None:
        activations, seen, total = self._latest("activations"), self._seen, self._total
        show(self, total)
        self._play.description = "Pause" if self._playing else "Play"
        self._play.disabled = not self._playing and (self._busy or seen == total)
        self._one.disabled = self._busy or seen == total
        self._rewind.disabled = self._busy or seen < 2
        self._count.value = markup.hint(f"{seen} of {total} samples seen")
        show(self._count, not self._busy)
        show(self._layer, activations)
        if activations and not self._layer.options:
            self._layer.options = [
                ("The one with the worst outlier", None),
                *((n, n) for n in activations.layers),
            ]
            self._layer.index = 0
        layer = self._layer.value
        if (activations, layer) != self._drawn:
            self._drawn = (activations, layer)
            self._figure.draw(activations.plot(layer=layer) if activations else None, str(layer))
