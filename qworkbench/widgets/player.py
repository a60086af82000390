"""Under the calibrate step: feed the samples through the model, and watch its activations settle."""

import time
from collections.abc import Callable, Iterator

import ipywidgets as widgets

from qworkbench.core.progress import OnProgress, Progress, silent
from qworkbench.measures.activations import Activations
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.controls import field, offer, row, show, styled, values_of
from qworkbench.widgets.figure import FigureView
from qworkbench.widgets.panel import Call, InnerPanel, call
from qworkbench.widgets.worker import SECONDS_BETWEEN_UPDATES, Task


class Player(InnerPanel):
    _title = ""
    _lead = ""

    def __init__(self, study: Study, show_python: Callable[[str], None]) -> None:
        super().__init__(study, show_python)
        self._playing = False
        self._drawn: tuple[Activations | None, str | None] = (None, None)
        self._play = self._button("Play", "Feed in the samples one by one. It is only for looking", self._toggle)
        self._one = self._button("Step", "Feed in one more sample", lambda: self._feed(self._seen + 1), "repeats")
        self._rewind = self._button("Restart", "Go back to the first sample", lambda: self._feed(1))
        self._count = widgets.HTML()
        self._layer = field(widgets.Dropdown, "Layer", "Or click a cell of the map", self._redraw)
        self._figure = FigureView(self._guarded(self._pick))
        buttons = (self._play, self._one, self._rewind)
        menu = styled(self._layer, "wide", "right")
        self._answer = widgets.HTML()
        controls = row(*buttons, self._count, styled(self._status, "grow"), styled(menu, "unlabelled"))
        self._lay_out(self._answer, styled(controls, "tight"), self._figure)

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

    def _pick(self, variant: None, layer: str) -> None:
        if layer not in values_of(self._layer):  # an expert that saw no token
            return
        self._layer.value = layer
        self._study.select(layer=layer)

    def _show_call(self) -> None:
        self._show_python(f"{call('study.activations', self._seen or 1)}.{call('plot', layer=self._layer.value)}")

    def _refresh(self) -> None:
        activations, seen, total = self._latest("activations"), self._seen, self._total
        self._show_call()
        self._answer.value = _answer(activations) if activations else ""
        self._play.description = "Pause" if self._playing else "Play"
        self._play.disabled = not self._playing and (self._busy or seen == total)
        self._one.disabled = self._busy or seen == total
        self._rewind.disabled = self._busy or seen < 2
        self._count.value = markup.hint(f"{seen} of {total} samples seen")
        show(self._count, not self._busy)
        show(self._layer, activations)
        layers = [(name, name) for name in (activations.layers if activations else ())]
        offer(self._layer, [("The layer with the worst outlier", None), *layers])
        layer = self._layer.value
        if (activations, layer) != self._drawn:
            self._drawn = (activations, layer)
            self._figure.draw(activations.plot(layer=layer) if activations else None, str(layer))


def _answer(activations: Activations) -> str:
    ratios = activations.outlier_ratios
    worst = max(ratios, key=ratios.__getitem__)
    having = sum(bool(len(each.outliers)) for each in activations.layers.values())
    most = f"The largest channel, in {worst}, is {ratios[worst]:,.0f} times the median."
    return markup.answer(f"{having} of {len(ratios)} layers have outliers.", most)
