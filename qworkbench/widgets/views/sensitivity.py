"""Does a layer's error matter?"""

from functools import partial
from typing import Any

from qworkbench.hardware.containers import is_short_of_memory
from qworkbench.measures.sensitivity import Sensitivity
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.board import Board
from qworkbench.widgets.controls import row, styled
from qworkbench.widgets.panel import Call
from qworkbench.widgets.views.view import NO_VARIANT, View
from qworkbench.widgets.worker import Task

# A backward pass holds a whole window's activations, for which a small container has no room.
SHORT_WINDOW = 48


class SensitivityPanel(View):
    """Estimates every layer's share of the selected variant's KL, and measures it for those that you choose."""

    _step = "Sensitivity"
    _measures = ("sensitivity",)
    _title = "Find the layers that matter"
    _lead = "One backward pass estimates them all. Measuring swaps layers between the variant and the original."

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._buttons = [
            self._button(words, tip, partial(self._measure, what))
            for words, tip, what in (
                ("Measure this layer", "With only it quantized, and with all but it", None),
                ("Measure every block", "Measure each block as a whole", "blocks"),
                ("Measure every layer", "This takes minutes. Stopping it keeps what is done", "layers"),
            )
        ]
        self._board = Board("", self._guarded(self._pick_layer), self._describe, _answer)
        styled(self._buttons[0], "main")
        self._lay_out(
            row(self._menu("variant"), self._menu("layer"), self._buttons[0]),
            self._status,
            self._board,
            row(*self._buttons[1:]),
        )

    @property
    def _shown(self) -> Sensitivity | None:
        results = self._study.results.tables("sensitivity")
        return next((each for each in results if each.variant == self._study.selection.variant), None)

    def _wanted(self) -> Call | None:
        if (variant := self._study.selection.variant) is None or self._shown:
            return None
        return Call("sensitivity", (variant,), self._fresh_windows())

    def _fresh_windows(self) -> dict[str, Any]:
        short = {"windows": 8, "seq_len": self._study.original.window_length(SHORT_WINDOW)}
        return short if is_short_of_memory() else {}

    def _hear(self, change: str) -> None:
        if change in ("variants", "sensitivity"):
            self._asked = None  # what it gave may be gone

    def _call(self, measure: str | list[str] | None) -> Call:
        kept = self._shown
        settings = {"windows": kept.protocol.windows} if kept else self._fresh_windows()
        if kept and kept.protocol.seq_len != self._study.original.window_length(256):
            settings["seq_len"] = kept.protocol.seq_len
        return Call("sensitivity", (self._study.selection.variant,), {"measure": measure, **settings})

    def _measure(self, what: str | None) -> None:
        self._submit("Measuring", self._call(what or [str(self._study.selection.layer)]))

    def _on_progress(self, task: Task) -> None:
        if task.progress and task.progress.partial and task.progress.partial.variant == self._study.selection.variant:
            self._board.draw(task.progress.partial, layer=self._study.selection.layer)

    def _describe(self, result: Sensitivity) -> str:
        layer = str(self._study.selection.layer)
        measured = [f"{own[layer]:.3g}" if layer in own else "–" for own in (result.only, result.all_but)]
        whole = "not measured yet" if result.whole is None else f"against {result.whole:.3g} for the whole variant"
        estimate, sent = result.estimate.get(layer, 0), (result.expert_tokens or {}).get(layer)
        share = f"{estimate / (sum(result.estimate.values()) or 1):.1%} of all layers' sum"
        share += "" if sent is None else f", on {sent:,} tokens"
        tiles = markup.tiles(
            ("Estimated KL of the selected layer", f"{estimate:.3g}", share),
            ("With only it quantized", measured[0], "measured" if layer in result.only else "not measured yet"),
            ("With all but it", measured[1], whole),
        )
        return tiles + markup.result(result)

    def _draw(self) -> None:
        for each in self._buttons:
            each.disabled = self._busy or not self._study.variants
        result, has_variants = self._shown, bool(self._study.variants)
        self._board.invitation = (
            "" if self._busy else "Press Measure this layer." if has_variants else "Make a variant first."
        )
        self._board.draw(result, layer=self._study.selection.layer)
        if not has_variants:
            self._show_python(NO_VARIANT)
        else:
            layers = [name for name in result.only if name in result.estimate] if result else []
            calls = [self._call("layers" if result and len(layers) == len(result.estimate) else layers or None)]
            self._show_calls(*calls, *([self._call("blocks")] if result and len(layers) < len(result.only) else []))


def _answer(result: Sensitivity) -> str:
    ranked, total = (
        sorted(result.estimate, key=result.estimate.__getitem__, reverse=True),
        sum(result.estimate.values()) or 1,
    )
    few = ranked[: max(1, len(ranked) // 10)]
    words = f"In {result.variant}, {ranked[0]} matters most, with {result.estimate[ranked[0]] / total:.0%} of the KL."
    return markup.answer(
        words, f"The worst tenth of the layers cause {sum(map(result.estimate.__getitem__, few)) / total:.0%}."
    )
