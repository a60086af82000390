"""See which layers suffer, and open one."""

from functools import partial

import ipywidgets as widgets

from qworkbench.core.progress import OnProgress
from qworkbench.measures.common.routing import routing_notes
from qworkbench.measures.layer_detail import LayerDetail
from qworkbench.measures.layer_errors import METRICS, LayerErrors, why_no_errors
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.anchor import Anchor
from qworkbench.widgets.controls import card, field, offer, row, set_style, show, styled
from qworkbench.widgets.figure import FigureView
from qworkbench.widgets.panel import Call, StudyPanel, call
from qworkbench.widgets.picker import VariantPicker
from qworkbench.widgets.verdicts import verdict_on
from qworkbench.widgets.worker import Task


class ErrorsPanel(StudyPanel):
    """Maps each variant's error over the model's layers. A click opens a layer."""

    _follows_views = True
    _step = "Errors"
    _measures = ("layer_errors", "layer_detail")
    _title = "Find the damage"
    _lead = "The original and each variant read the same held-out text, and every layer's outputs are compared."

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._drawn: object = None
        self._opened: LayerDetail | None = None
        self._picker = VariantPicker("Include this variant", self._redraw)
        self._metric = field(
            widgets.ToggleButtons,
            "Error",
            "Which error the colours show",
            self._redraw,
            options=[(name.capitalize(), name) for name in METRICS],
            tooltips=list(METRICS.values()),
        )
        self._measure = self._button("Measure", "Compare the ticked variants", self._start, "main")
        self._about = widgets.HTML()
        self._map = FigureView(self._guarded(partial(self._pick, reveal=True)))
        self._variant = field(widgets.Dropdown, "Variant", "Whose layer to open", self._guarded(self._open))
        self._layer = field(widgets.Dropdown, "Layer", "Or click a cell of a map", self._guarded(self._open))
        self._facts = styled(widgets.HTML(), "grow")
        self._detail = FigureView()
        self._anchor = Anchor()
        self._closeup = card(
            self._anchor, row(styled(self._variant, "medium"), styled(self._layer, "wide"), self._facts), self._detail
        )
        self._lay_out(
            row(self._metric, styled(self._picker, "grow"), self._measure),
            self._status,
            self._about,
            self._map,
            self._closeup,
        )

    @property
    def _errors(self) -> LayerErrors | None:
        return self._latest("layer_errors")

    @property
    def _unmeasured(self) -> list[str]:
        measured, variants = dict(self._errors or {}), self._study.variants
        possible = [name for name in self._picker.chosen if name in variants and not self._why_not(name)]
        blocks = len(self._study.structure.blocks)  # a run that was stopped has fewer
        return [name for name in possible if name not in measured or len(measured[name].stream) < blocks]

    def _why_not(self, name: str) -> str:
        return why_no_errors(self._study.variants[name].loaded, name, self._study.structure)

    def _on_shown(self) -> None:
        if self._unmeasured and not self._busy:
            self._start()
        self._follow_selection()

    def _hear(self, change: str) -> None:
        if change == "selection" and self.layout.display != "none":
            self._follow_selection()

    def _on_end(self, task: Task) -> None:
        if task.label == "Measuring" and task.error is None:
            with self._quietly():
                self._refresh()  # the menus only now have something in them
            self._follow_selection()

    def _follow_selection(self) -> None:
        """Open the layer that another view or a cell has chosen."""
        variant, layer = self._study.selection.variant, self._study.chosen_selection.layer
        offered = (variant, variant) in self._variant.options
        if layer and offered and (variant, layer) != (self._variant.value, self._layer.value):
            self._pick(str(variant), layer)

    def _start(self) -> None:
        self._submit("Measuring", Call("layer_errors", tuple(self._picker.chosen)))

    def _show_call(self) -> None:
        if not self._picker.chosen:
            self._show_python("# Tick a variant first.")
            return
        lines = [
            f"errors = {call('study.layer_errors', *self._picker.chosen)}",
            call("errors.plot", metric=self._metric.value),
        ]
        if detail := self._opened:
            lines.append(f"{call('study.layer_detail', detail.variant, detail.layer)}.plot()")
        self._show_python(*lines)

    def _pick(self, variant: str, layer: str, *, reveal: bool = False) -> None:
        if not layer:  # a block that lacks this kind of layer
            return
        with self._quietly():
            self._variant.value, self._layer.value = variant, layer
        self._open(reveal)

    def _open(self, reveal: bool = True) -> None:
        """Only a click here scrolls to the layer. A step that is opened stays on its answer."""
        variant, layer = self._variant.value, self._layer.value
        if variant not in self._study.variants or layer is None:
            self._draw_detail(None)
            return
        self._study.select(variant=variant, layer=layer)

        def work(progress: OnProgress) -> None:
            if (variant, layer) == (self._variant.value, self._layer.value):  # else a later click has won
                self._guarded(self._draw_detail)(self._study.layer_detail(variant, layer))
                if reveal:
                    self._anchor.reveal()

        self._run(f"Opening {layer}", work, stoppable=False)

    def _draw_detail(self, detail: LayerDetail | None) -> None:
        self._opened = detail
        self._detail.draw(detail and detail.plot(), detail.layer if detail else "")

    def _refresh(self) -> None:
        self._picker.refresh(self._study)
        self._measure.disabled = self._busy or not self._picker.chosen
        set_style(self._measure, "primary", bool(self._unmeasured))
        errors = self._errors
        if errors is not None:
            errors = errors.with_entries({n: errors[n] for n in errors if n in self._picker.chosen}, errors.colours)

        show(self._closeup, errors)
        self._draw_closeup(errors)
        self._show_call()
        self._about.value = self._describe(errors)
        view = (self._errors, *(errors or ()), self._metric.value, self._layer.value)
        if view != self._drawn:
            self._drawn = view
            figure = errors.plot(metric=self._metric.value, layer=self._layer.value) if errors else None
            self._map.draw(figure, f"{self._metric.value} of {len(errors or ())} maps")  # other axes need other ranges

    def _describe(self, errors: LayerErrors | None) -> str:
        if not self._study.variants:
            return markup.empty("There is no variant yet. Quantize the model first.")
        unlike = [why for name in self._picker.chosen if name in self._study.variants and (why := self._why_not(name))]
        if not errors:
            return markup.empty("Tick the variants to compare, and press Measure.") + markup.notices(unlike)
        source = f"Relative errors, on {errors.tokens:,} tokens of {errors.text}."
        source = " ".join([source, *routing_notes(errors.expert_tokens)])
        if errors.expert_tokens and self._metric.value == "accumulated":
            source += " Each shows its block's drift here, and its own error under Local."
        waiting = [] if self._busy else [f"{name} is not measured yet." for name in self._unmeasured]
        about = markup.hint(f"Brighter is worse. {METRICS[self._metric.value]} {source}")
        return self._answer(errors) + about + markup.notices([*errors.notices, *unlike, *waiting])

    def _answer(self, errors: LayerErrors) -> str:
        drifts = {name: each.stream[-1] for name, each in errors.items() if len(each.stream) == len(errors.blocks)}
        if not drifts:
            return ""
        best, *rest = sorted(drifts, key=drifts.__getitem__)
        words = f"After the last block, {best} is {drifts[best]:.0%} off the original"
        words += f", and {rest[-1]} {drifts[rest[-1]]:.0%}, so {best} keeps closest." if rest else "."
        verdict = verdict_on(self._study, best)
        judged = (
            f"The Scorecard calls it {verdict.band}." if verdict else "Only the Scorecard says whether that is bad."
        )
        return markup.answer(words, judged)

    def _draw_closeup(self, errors: LayerErrors | None) -> None:
        offer(self._variant, [(name, name) for name in errors or ()])
        if errors and not self._layer.options:
            layers = [name for block in errors.blocks for name in block.values()]
            self._layer.options = [("None", None), *((name, name) for name in layers)]
            self._layer.index = 0
        if self._opened and self._opened.variant not in (errors or ()):
            self._layer.index = 0
        if self._opened and (self._opened.variant, self._opened.layer) != (self._variant.value, self._layer.value):
            self._draw_detail(None)
        detail = self._opened
        if detail is None:
            self._facts.value = markup.hint("Click a cell of a map to open that layer.")
            return
        sent = (errors and errors.expert_tokens) or {}
        facts = (
            "{} outputs × {} inputs".format(*detail.shape),
            f"{detail.scheme.bits} bits" if detail.scheme else "held in float",
            f"weight error {detail.weight_error:.1%}",
            *([f"{sent[detail.layer]:,} tokens"] if detail.layer in sent else []),
        )
        self._facts.value = "".join(map(markup.badge, facts))
