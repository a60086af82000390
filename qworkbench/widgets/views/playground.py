"""What does rounding do? One real group of weights, and sliders."""

import ipywidgets as widgets

from qworkbench.core.progress import silent
from qworkbench.grids import GRIDS
from qworkbench.measures.playground import GroupRounding
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.board import Board
from qworkbench.widgets.controls import field, row, styled
from qworkbench.widgets.panel import Call
from qworkbench.widgets.recipe_form import LEVELS_TIP, grid_choices
from qworkbench.widgets.views.view import View


class PlaygroundPanel(View):
    """Rounds one group of a layer's weights on any grid. It needs no calibration and no variant."""

    _step = "Playground"
    _measures = ("playground",)
    _adopts = True
    _title = "Round one group"
    _lead = "These are real weights. Narrowing the grid rounds most of them more finely, and clips the largest."
    _needs = "model"

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        changed = self._redraw
        self._row = field(widgets.BoundedIntText, "Row", "Which of the layer's outputs", changed)
        self._group = field(widgets.BoundedIntText, "Group", "Which group of that row", changed)
        self._grid = field(widgets.Dropdown, "Levels", LEVELS_TIP, changed, options=grid_choices())
        self._symmetric = field(
            widgets.Checkbox, "Symmetric", "Otherwise the grid has a zero point", changed, value=True
        )
        self._bits = field(widgets.IntSlider, "Bits", "Each one doubles the levels", changed, value=4, min=2, max=8)
        self._size = field(
            widgets.SelectionSlider, "Group size", "How many weights share a scale", changed, options=[32]
        )
        self._clip = field(
            widgets.FloatSlider,
            "Clip",
            "The grid's reach, as a share of the weights'",
            changed,
            value=1,
            min=0.3,
            max=1,
            step=0.02,
        )
        self._board = Board("", None, _tiles, _answer)
        sliders = (styled(slider, "slider", "grow") for slider in (self._bits, self._size, self._clip))
        self._lay_out(
            row(self._menu("layer"), self._row, self._group, self._grid, self._symmetric),
            row(*sliders),
            self._status,
            self._board,
        )

    def _wanted(self) -> Call:
        layer, kind = self._study.structure.viewed_layers[str(self._study.selection.layer)], GRIDS[self._grid.value]
        sizes = (
            *(size for size in (8, 16, 32, 64, 128, 256) if layer.inputs % size == 0 < layer.inputs - size),
            layer.inputs,
        )
        if self._size.options != sizes:
            before, self._size.options = self._size.value, sizes
            self._size.value = min(sizes, key=lambda size: abs(size - before))
        self._bits.disabled = self._symmetric.disabled = bool(kind.bits)
        self._size.disabled = bool(kind.group_size)
        size = kind.group_size or self._size.value
        self._row.max, self._group.max = layer.outputs - 1, max(layer.inputs // size - 1, 0)
        settings = {"row": self._row.value, "group": self._group.value, "grid": self._grid.value, "group_size": size}
        settings |= {} if kind.bits else {"bits": self._bits.value, "symmetric": self._symmetric.value}
        settings |= {"symmetric": False} if kind.offsets else {}
        return Call("playground", (layer.name,), {**settings, "clip": round(self._clip.value, 2)})

    def _adopt(self, result: GroupRounding) -> None:
        scheme = result.scheme
        self._grid.value, self._bits.value, self._symmetric.value = scheme.grid, scheme.bits, scheme.symmetric
        self._wanted()  # each control's range depends on those before it
        self._size.value = min(self._size.options, key=lambda size: abs(size - len(result.weights)))
        self._wanted()
        self._row.value, self._group.value, self._clip.value = result.row, result.group, result.clip

    def _follow(self, wanted: Call) -> None:
        """It takes a millisecond, so it does not queue behind other work."""
        self._status.say("")
        self._preview(wanted, silent)

    def _draw(self) -> None:
        self._show_calls(self._wanted())
        self._board.draw(self._shown)


def _answer(group: GroupRounding) -> str:
    levels = f"{len(group.weights)} weights go to {group.levels_used} of the grid's {len(group.levels)} levels"
    return markup.answer(f"These {levels}, which moves them by {group.error:.1%}.")


def _tiles(group: GroupRounding) -> str:
    best_clip, least = min(group.error_by_clip, key=lambda pair: pair[1])
    return markup.tiles(
        ("Error", f"{group.error:.1%}", f"the least is {least:.1%}, at a clip of {best_clip:.2f}"),
        ("Bits per weight", f"{group.bits_per_weight:.2f}", group.scheme.describe()),
        ("Levels used", str(group.levels_used), f"of {len(group.levels)}"),
        ("Weights clipped", str(group.clipped.sum()), f"of {len(group.weights)}"),
    )
