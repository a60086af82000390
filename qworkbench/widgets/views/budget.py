"""What fits my memory? Spend a budget of bits, and see every variant's quality against its size."""

from collections import Counter
from functools import partial
from typing import Any

import ipywidgets as widgets

from qworkbench.core.display import listed, size
from qworkbench.core.progress import OnProgress
from qworkbench.measures.budget import Allocation
from qworkbench.planning.budget import short_name
from qworkbench.recipe import NAMED_RECIPES, Recipe
from qworkbench.recipe.recipe import WIDTHS
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.board import Board
from qworkbench.widgets.controls import field, row, show, styled
from qworkbench.widgets.panel import Call
from qworkbench.widgets.views.view import View, steady

PLAIN = "rtn"  # offered beside the named recipes, as it takes seconds


class BudgetPanel(View):
    """Chooses each layer's width to fit a size, with any that you pin, and plots the variants' frontier."""

    _step = "Budget"
    _measures = ("allocation", "frontier")
    _title = "Fit a budget"
    _lead = "Bits go to the layers where they remove the most KL. Click a layer to pin it, and again to free it."
    _needs = "calibration"

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        changed = self._redraw
        self._pins: dict[str, int] = {}
        self._started = False
        self._planned: tuple[Recipe, Allocation] | None = None  # the last recipe that was asked for, and what it gave
        self._target = field(
            widgets.FloatSlider,
            "Bits per weight",
            "A ceiling, scales included",
            changed,
            value=4,
            min=2.5,
            max=8.5,
            step=0.05,
        )
        self._recipe = field(
            widgets.Dropdown,
            "Recipe",
            "How the layers are then solved: by a named recipe, or by plain rounding",
            changed,
            options=[*NAMED_RECIPES, PLAIN],
            value="default",
        )
        self._pin_at = field(
            widgets.Dropdown,
            "Pin at",
            "The width that a click gives a layer",
            options=[(f"{n} bits", n) for n in WIDTHS],
            value=8,
        )
        self._alike = field(
            widgets.Checkbox, "Fit for vLLM", "Give q, k and v one width, and gate and up likewise", changed
        )
        self._plan = self._button(
            "Plan the widths", "Estimate each layer's harm. It is done once", self._begin, "primary", "main"
        )
        self._pin = self._button("Pin this layer", "Or click a cell of the map", self._toggle_selected)
        self._make = self._button(
            "Make this variant", "Quantize with these widths, and score it", self._quantize, "primary", "main"
        )
        self._score = self._button("Score the variants", "Put each on the chart", self._score_all, "right")
        self._free = self._button("Free all", "Take every pin out", self._pins.clear, "chip")
        self._pinned = styled(widgets.HTML(), "grow")
        self._pins_row = styled(row(self._pinned, self._free), "tight")
        self._widths = Board(
            "Press Plan the widths. The map then follows the slider.", self._guarded(self._toggle), _notes, _answer
        )
        self._frontier = Board("", self._guarded(self._pick_variant))
        self._pinning = row(self._menu("layer"), styled(self._pin_at, "narrow"), self._pin, self._score)
        self._lay_out(
            row(
                styled(self._target, "slider", "grow"),
                styled(self._recipe, "narrow"),
                self._alike,
                self._plan,
                self._make,
            ),
            self._pins_row,
            steady(self._status),
            self._widths,
            self._pinning,
            self._frontier,
        )

    def _take_up(self) -> None:
        """Start from the study's last allocation, so that the controls describe the map."""
        if not ((allocation := self._latest("allocation")) and allocation.target_bits):
            return
        with self._quietly():
            self._target.min, self._target.max = min(2.5, allocation.target_bits), max(8.5, allocation.target_bits)
            self._target.value = allocation.target_bits
            solving = allocation.recipe.method, allocation.recipe.max_tokens
            named = {(each.method, each.max_tokens): name for name in NAMED_RECIPES for each in [Recipe.named(name)]}
            self._recipe.value = named.get(solving, PLAIN if allocation.recipe.method == PLAIN else self._recipe.value)
        self._pins.clear()
        self._pins.update({name: allocation.widths[name] for name in allocation.pinned})
        self._planned = self._read(), allocation
        self._asked, self._started = self._allocation(), True

    @property
    def _shown(self) -> Allocation | None:
        """The widths for the controls as they stand, on the calibration that the study has now."""
        recipe, allocation = self._planned or (None, None)
        is_kept = any(each is allocation for each in self._study.results.tables("allocation"))
        return allocation if is_kept and recipe == self._read() else None

    def _preview(self, wanted: Call, progress: OnProgress) -> None:
        super()._preview(wanted, progress)
        self._planned = wanted.arguments[0], self._latest("allocation")

    def _read(self) -> Recipe:
        structure = self._study.structure
        settings: dict[str, Any] = {"overrides": {short_name(n, structure): {"bits": b} for n, b in self._pins.items()}}
        settings |= {"fused_alike": True} if self._alike.value else {}
        make = (
            partial(Recipe, method=PLAIN) if self._recipe.value == PLAIN else partial(Recipe.named, self._recipe.value)
        )
        return make(target_bits=round(self._target.value, 2), **settings)

    def _allocation(self) -> Call:
        return Call("allocate", (self._read(),))

    def _wanted(self) -> Call | None:
        return self._allocation() if self._started else None

    def _hear(self, change: str) -> None:
        if change == "calibration" and not self._busy:  # the estimate would have to be made again
            self._started, self._asked = False, None
        elif change == "allocation" and not self._busy:
            self._take_up()

    def _begin(self) -> None:
        self._started, self._asked = True, None

    def _toggle(self, variant: str | None, layer: str) -> None:
        if layer:
            self._pick_layer(variant, layer)
            self._started = True
            if self._pins.pop(layer, None) != self._pin_at.value:
                self._pins[layer] = self._pin_at.value

    def _toggle_selected(self) -> None:
        self._toggle(None, str(self._study.selection.layer))

    def _pick_variant(self, name: str) -> None:
        if name in self._study.variants:
            self._study.select(variant=name)

    def _quantize(self) -> None:
        self._submit("Quantizing", Call("quantize", (self._read(),)), Call("frontier"))

    def _score_all(self) -> None:
        self._submit("Scoring", Call("frontier"))

    def _draw(self) -> None:
        allocation, frontier = self._shown, self._latest("frontier")
        self._pin.description = (
            "Free this layer"
            if self._pins.get(str(self._study.selection.layer)) == self._pin_at.value
            else "Pin this layer"
        )
        self._plan.disabled = self._make.disabled = self._busy
        self._score.disabled = self._busy or all(name in (frontier or ()) for name in self._study.variants)
        has_map = bool(allocation or (self._busy and self._widths.result))
        show(self._plan, not has_map)
        show(self._make, has_map)
        pins = ", ".join(
            f"{short_name(name, self._study.structure)} at {bits} bits" for name, bits in self._pins.items()
        )
        self._pinned.value = markup.hint(f"Pinned: {pins}.")
        show(self._pins_row, pins)
        self._show_calls(self._allocation())
        self._widths.draw(allocation, awaited=self._busy, layer=self._study.selection.layer)
        self._frontier.draw(frontier)


def _answer(allocation: Allocation) -> str:
    widths = sorted(Counter(allocation.widths.values()).items())
    counts = listed([f"{layers} at {bits}" for bits, layers in widths])
    words = f"It would take {size(allocation.bytes)}, at {allocation.bits_per_weight:.2f} bits per weight."
    return markup.answer(words, f"Of its layers, {counts} bits.")


def _notes(allocation: Allocation) -> str:
    return markup.notices(allocation.notices, "plain")
