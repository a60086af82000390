"""What fits my memory? Spend a budget of bits, and see every variant's quality against its size."""

from collections import Counter
from functools import partial
from typing import Any

import ipywidgets as widgets

from qworkbench.core.display import size
from qworkbench.measures.budget import Allocation
from qworkbench.planning.budget import short_name
from qworkbench.recipe import NAMED_RECIPES, Recipe
from qworkbench.recipe.recipe import WIDTHS
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.controls import field, row, set_style, show, styled
from qworkbench.widgets.figure import Board
from qworkbench.widgets.panel import Call
from qworkbench.widgets.views.view import View

PLAIN = "rtn"  # offered beside the named recipes, as it takes seconds


class BudgetPanel(View):
    """Chooses each layer's width to fit a size, with any that you pin, and plots the variants' frontier."""

    _step = "Budget"
    _measures = ("allocation", "frontier")
    _title = "Fit a budget"
    _lead = "Bits go to the layers where they remove the most KL. Click a layer to pin its width, and again to free it."

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        changed = self._redraw
        self._pins: dict[str, int] = {}
        self._started = False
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
        self._plan = self._button("Plan the widths", "Estimate each layer's harm. It is done once", self._begin)
        self._pin = self._button("Pin this layer", "Or click a cell of the map", self._toggle_selected)
        self._make = self._button("Make this variant", "Quantize with these widths, and score it", self._quantize)
        self._score = self._button("Score the variants", "Put each on the chart", self._score_all, "right")
        self._widths = Board(
            "Press Plan the widths. After that, the map follows the slider.", self._guarded(self._toggle), _tiles
        )
        self._frontier = Board("", self._guarded(self._pick_variant))
        self._pinning = row(self._menu("layer"), styled(self._pin_at, "narrow"), self._pin)
        self._lay_out(
            row(styled(self._target, "slider", "grow"), styled(self._recipe, "narrow"), self._alike),
            row(self._plan, self._make, styled(self._status, "grow"), self._score),
            self._widths,
            self._pinning,
            self._frontier,
        )
        self._guarded(self._take_up)()

    def _take_up(self) -> None:
        """Start from the study's last allocation, so that the controls describe the map."""
        if (allocation := self._latest("allocation")) and allocation.target_bits:
            self._target.value = allocation.target_bits
            if allocation.recipe.method == PLAIN:
                self._recipe.value = PLAIN
        self._show_calls(self._allocation())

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
        self._ask("Quantizing", Call("quantize", (self._read(),)), Call("frontier"))

    def _score_all(self) -> None:
        self._ask("Scoring", Call("frontier"))

    def _draw(self) -> None:
        allocation, frontier = self._latest("allocation"), self._latest("frontier")
        self._pin.description = (
            "Free this layer"
            if self._pins.get(str(self._study.selection.layer)) == self._pin_at.value
            else "Pin this layer"
        )
        self._plan.disabled = self._make.disabled = self._busy
        self._score.disabled = self._busy or all(name in (frontier or ()) for name in self._study.variants)
        set_style(self._plan, "primary", not allocation)
        set_style(self._make, "primary", bool(allocation))
        show(self._plan, not (self._started and allocation))
        show(self._pinning, allocation)
        self._widths.draw(allocation, layer=self._study.selection.layer)
        self._frontier.draw(frontier)


def _tiles(allocation: Allocation) -> str:
    counts = ", ".join(
        f"{layers} at {bits} bits" for bits, layers in sorted(Counter(allocation.widths.values()).items())
    )
    allowed = f"of the {allocation.target_bits:g} allowed" if allocation.target_bits else "to fit a size"
    tiles = markup.tiles(
        ("Size", size(allocation.bytes), "with scales and embeddings"),
        ("Bits per weight", f"{allocation.bits_per_weight:.3f}", allowed),
        ("Layers", str(len(allocation.widths)), counts),
    )
    return tiles + markup.notices(allocation.notices, "plain")
