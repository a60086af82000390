"""Step 9: time the original and its variants on the same work."""

import ipywidgets as widgets

from qworkbench.measures.speed import Speeds
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.controls import field, row, styled
from qworkbench.widgets.figure import Board
from qworkbench.widgets.panel import Call, StudyPanel
from qworkbench.widgets.picker import VariantPicker
from qworkbench.widgets.worker import Task

_GUIDE = (
    "Each new token reads every weight once, so decoding speeds up as the model shrinks. "
    "Reading the prompt is limited by arithmetic, and gains little."
)


class SpeedPanel(StudyPanel):
    """First-token latency, decoding rate, load time and peak memory."""

    _step = "Speed"
    _measures = ("speed",)
    _title = "Measure the gain"
    _lead = "Each model reads the same prompt and writes the same number of tokens, one model at a time."

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        changed = self._guarded(self._show_call)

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
            "Time them", "Other work on this machine will slow them", self._start, "primary", "right"
        )
        self._board = Board("Press Time them to see what the smaller weights are worth.", describe=_report)
        self._show_call()
        self._lay_out(
            row(self._pairs, styled(self._batches, "number"), *self._counts.values(), self._go),
            self._picker,
            self._status,
            self._board,
        )

    def _call(self, names: list[str]) -> Call:
        """The lists go as they were typed, since `workloads` reads those, and names what is wrong with them."""
        controls = {"pairs": self._pairs, "batch_sizes": self._batches, **self._counts}
        return Call("speed", tuple(names), {name: control.value for name, control in controls.items()})

    def _show_call(self) -> None:
        self._show_python(f"speeds = {self._call(self._picker.to_write(self._study))}", "speeds.plot()")

    def _start(self) -> None:
        self._submit("Timing", self._call(self._picker.or_original))

    def _on_progress(self, task: Task) -> None:
        # Drawing takes a core from the model that is being timed, so a board draws each result only once.
        if task.progress and task.progress.partial:
            self._board.draw(task.progress.partial)

    def _refresh(self) -> None:
        self._picker.refresh(self._study)
        self._go.disabled = self._busy
        if not self._busy:
            self._board.draw(self._latest("speed"))


def _report(speeds: Speeds) -> str:
    return markup.result(speeds) + markup.hint(_GUIDE)
