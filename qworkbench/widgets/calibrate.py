"""Step 2: choose the calibration text, read it, and watch what it does inside the model."""

import time
from collections.abc import Iterator

import ipywidgets as widgets

from qworkbench.progress import OnProgress, Progress
from qworkbench.results.calibration import Activations, Calibration
from qworkbench.study import Study
from qworkbench.text.calibration import DEFAULT_SAMPLES
from qworkbench.widgets import markup
from qworkbench.widgets.controls import button, card, column, field, row, set_style, show, styled
from qworkbench.widgets.figure import FigureView
from qworkbench.widgets.panel import StudyPanel, call
from qworkbench.widgets.text_source import TextSource, length_field
from qworkbench.widgets.worker import SECONDS_BETWEEN_UPDATES, Task


class CalibratePanel(StudyPanel):
    """Chooses the study's calibration text, and plays it through the model."""

    _step = "Calibrate"
    _title = "Show it some text"
    _lead = (
        "A few input channels are far larger than the rest, and rounding their weights hurts most. "
        "Calibration text is how a method finds out which."
    )

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._playing = False
        self._drawn: tuple[Activations | None, str | None] = (None, None)
        self._source = TextSource(self._guarded(self._show_settings))
        self._samples = field(
            widgets.BoundedIntText,
            "Samples",
            "How many windows of text to use. More are slower, and help less and less.",
            self._guarded(self._show_settings),
            value=DEFAULT_SAMPLES,
            min=1,
            max=4096,
        )
        self._length = length_field(
            "Sample length",
            "Tokens in each window",
            study.summary.context,
            self._guarded(self._show_settings),
        )
        self._choose = button("Use this text", "Cut the text into samples", self._guarded(self._calibrate))
        self._summary = widgets.HTML()

        self._sample = field(widgets.IntSlider, "Read sample", "Which one to read", self._redraw, min=1, max=1)
        self._words = widgets.HTML()
        self._reader = card(styled(self._sample, "inline"), self._words)

        self._play = button("Play", "Feed in the samples one by one", self._guarded(self._toggle), "primary")
        self._one = button("Step", "Feed in one more sample", self._guarded(self._feed_one))
        self._rewind = button("Restart", "Go back to the first sample", self._guarded(lambda: self._feed(1)))
        self._seen = styled(widgets.HTML(), "grow")
        self._layer = field(widgets.Dropdown, "Layer", "Or click a cell of the map", self._redraw)
        self._figure = FigureView(self._guarded(self._pick_layer))
        self._player = column(
            row(self._play, self._one, self._rewind, self._seen, styled(self._layer, "wide")), self._figure
        )
        self._show_settings()
        self._lay_out(
            row(self._source.menu, self._samples, self._length, self._choose),
            self._source.details,
            self._summary,
            self._reader,
            self._player,
            self._status,
        )

    @property
    def _activations(self) -> Activations | None:
        return self._study._latest.get("activations")

    def _show_settings(self) -> None:
        text = self._source.as_python()
        settings = {"samples": self._samples.value, "seq_len": self._length.value}
        self._show_python(call("study.calibrate", *([] if text is None else [text]), **settings))

    def _calibrate(self) -> None:
        text, samples, seq_len = self._source.read(), self._samples.value, self._length.value

        def work(progress: OnProgress) -> None:
            self._study.calibrate(text, samples=samples, seq_len=seq_len)
            self._study.activations(1, progress=progress)

        self._show_settings()
        self._run("Reading the text", work, timed=False)

    def _next_sample(self) -> int:
        return self._activations.samples + 1 if self._activations else 1

    def _feed_one(self) -> None:
        self._feed(self._next_sample())

    def _feed(self, samples: int) -> None:
        def work(progress: OnProgress) -> None:
            self._study.activations(samples, progress=progress)

        self._show_plot_call(samples)
        self._run(f"Feeding in sample {samples}", work, timed=False)

    def _toggle(self) -> None:
        self._playing = not self._playing
        if self._playing and not self._busy:
            self._run("Playing", self._play_on, stoppable=False)

    def _play_on(self, progress: OnProgress) -> Iterator[None]:
        while self._playing and self._next_sample() <= self._total:
            progress(Progress("Playing", self._next_sample() - 1, self._total, "samples"))
            started = time.monotonic()
            activations = self._study.activations(self._next_sample(), progress=lambda _: None)
            self._show_plot_call(activations.samples)
            time.sleep(max(0, started + SECONDS_BETWEEN_UPDATES - time.monotonic()))  # slow enough to watch
            yield

    def _on_end(self, task: Task) -> None:
        self._playing = False

    def _pick_layer(self, _: None, layer: str) -> None:
        self._layer.value = layer
        self._show_plot_call(self._next_sample() - 1)

    def _show_plot_call(self, samples: int) -> None:
        self._show_python(f"{call('study.activations', samples)}.{call('plot', layer=self._layer.value)}")

    @property
    def _total(self) -> int:
        return len(self._study.calibration.windows) if self._study.calibration else 0

    def _is_done(self) -> bool:
        return self._study.calibration is not None

    def _refresh(self) -> None:
        calibration = self._study.calibration
        self._source.refresh()
        self._choose.disabled = self._busy
        set_style(self._choose, "primary", calibration is None)
        show(self._reader, calibration)
        show(self._player, calibration)
        if calibration is None:
            self._summary.value = markup.empty("Choose a text, to read it and to watch the model take it in.")
            return
        self._draw_text(calibration)
        self._draw_player()

    def _draw_text(self, calibration: Calibration) -> None:
        facts = (
            calibration.text,
            markup.count(self._total, "sample"),
            markup.count(calibration.tokens, "token"),
            f"hash {calibration.hash[:8]}",
        )
        self._summary.value = "".join(map(markup.badge, facts)) + markup.notices(calibration.notices)
        self._sample.max = self._total
        window = calibration.windows[self._sample.value - 1]
        self._words.value = markup.text(self._study.tokenizer.decode(list(window)), "sample")

    def _draw_player(self) -> None:
        activations = self._activations
        seen = activations.samples if activations else 0
        self._play.description = "Pause" if self._playing else "Play"
        self._play.disabled = not self._playing and (self._busy or seen == self._total)
        self._one.disabled = self._busy or seen == self._total
        self._rewind.disabled = self._busy or seen < 2
        self._seen.value = markup.hint(f"{seen} of {self._total} samples seen. Quantizing always uses them all.")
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
