"""Time the original and its variants on the same work."""

import re
from collections.abc import Hashable

import ipywidgets as widgets

from qworkbench.core.display import ORIGINAL
from qworkbench.measures.speed import Speeds
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.board import Board
from qworkbench.widgets.controls import field, row, styled
from qworkbench.widgets.measuring import MeasuringPanel
from qworkbench.widgets.panel import Call
from qworkbench.widgets.picker import VariantPicker
from qworkbench.widgets.worker import Task

_GUIDE = (
    "Each new token reads every weight once, so decoding speeds up as the model shrinks. "
    "Reading the prompt is limited by arithmetic, and gains little."
)


class SpeedPanel(MeasuringPanel):
    """First-token latency, decoding rate, load time and peak memory."""

    _step = "Speed"
    _measures = ("speed",)
    _title = "Measure the gain"
    _lead = "Each model reads the same prompt and writes the same number of tokens, one model at a time."

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        changed = self._redraw

        def count(label: str, tooltip: str, value: int, least: int) -> widgets.BoundedIntText:
            return styled(field(widgets.BoundedIntText, label, tooltip, changed, value=value, min=least), "number")

        self._picker = VariantPicker("Time this variant beside the original", changed)
        pair = f"32-{max(2, min(128, (study.summary.context or 160) - 32))}"
        self._pairs = field(
            widgets.Text, "Tokens in-out", "One pair or several, as in 32-128, 512-32", changed, value=pair
        )
        self._batches = field(widgets.Text, "Batch sizes", "Sequences at once, as in 1, 4", changed, value="1")
        self._counts = {
            "beams": count("Beams", "1 always takes the most likely token", 1, 1),
            "warm_up": count("Warm-up runs", "These are not timed", 1, 0),
            "trials": count("Timed runs", "The figures are their means", 3, 1),
        }
        self._go = self._button(
            "Time them", "Other work on this machine will slow them", self._start, "primary", "main"
        )
        self._board = Board("Press Time them to see what the smaller weights are worth.", None, _report, _answer)
        self._form = row(self._pairs, styled(self._batches, "number"), *self._counts.values(), self._go)
        self._lay_out(self._form, self._picker, self._status, self._board)

    def _settings(self) -> Hashable:
        return tuple(self._call([]).keywords.values())

    def _adopt(self, result: Speeds) -> None:
        timings = next(iter(result.values()))
        self._pairs.value = ", ".join(dict.fromkeys(each.workload.pair for each in timings))
        self._batches.value = ", ".join(dict.fromkeys(str(each.workload.batch_size) for each in timings))
        warm_up = re.search(r"(\d+) to warm up", result.method)
        found = timings[0].workload.beams, int(warm_up[1]) if warm_up else 1, len(timings[0].first_seconds)
        for control, value in zip(self._counts.values(), found, strict=True):
            control.max = max(control.max, value)
            control.value = value

    def _call(self, names: list[str]) -> Call:
        """The lists go as they were typed, since `workloads` reads those, and names what is wrong with them."""
        controls = {"pairs": self._pairs, "batch_sizes": self._batches, **self._counts}
        return Call("speed", tuple(names), {name: control.value for name, control in controls.items()})

    def _start(self) -> None:
        self._submit("Timing", self._call(self._picker.or_original))

    def _on_progress(self, task: Task) -> None:
        # Drawing takes a core from the model that is being timed, so a board plots each result only once.
        if task.progress and task.progress.partial:
            self._board.draw(task.progress.partial)

    def _refresh(self) -> None:
        self._picker.refresh(self._study)
        self._go.disabled = self._busy
        self._lock(self._form)
        self._show_python(f"speeds = {self._call(self._picker.to_write(self._study))}", "speeds.plot()")
        if not self._busy:
            self._board.draw(self._shown)


def _answer(speeds: Speeds) -> str:
    rates = {name: timings[0] for name, timings in speeds.items() if timings}
    fastest = max(rates.keys() - {ORIGINAL} or rates, key=lambda name: rates[name].decode_tokens_per_s)
    words = f"{fastest} writes {rates[fastest].decode_tokens_per_s:,.0f} tokens a second"
    if fastest != ORIGINAL and (ratio := speeds.speed_up(rates[fastest])):
        words += f", {ratio:.1f} times as many as the original" + ", and is the fastest variant" * (len(rates) > 2)
    return markup.answer(f"{words}.", "That is here, in qworkbench. Another runtime has speeds of its own.")


def _report(speeds: Speeds) -> str:
    return markup.result(speeds) + markup.hint(_GUIDE)
