"""What the views share: the selection's menus, and calls that follow the controls."""

from collections.abc import Callable, Hashable
from functools import partial

import ipywidgets as widgets

from qworkbench.core.progress import OnProgress
from qworkbench.grids import Scheme
from qworkbench.layers.packed_linear import packed_layers
from qworkbench.measures.common.measure import MEASURES
from qworkbench.study import Study
from qworkbench.study.results import Measurement
from qworkbench.widgets.controls import field, offer, row, styled
from qworkbench.widgets.measuring import MeasuringPanel
from qworkbench.widgets.panel import Call

NO_VARIANT = "# Make a variant first."


class View(MeasuringPanel):
    """A view does its work, and draws, only while it is in sight."""

    _follows_views = True
    _adopts = False  # whether its controls describe a result of its measure

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._in_sight: Callable[[], bool] = lambda: True
        self._asked: Call | None = None
        self._previews: list[Measurement] = []
        self._examined: tuple[str | None, str | None] | None = None  # the selection that `_scheme_to_take` last saw
        self._menus: dict[str, widgets.Dropdown] = {}

    # What a view fills in

    def _wanted(self) -> Call | None:
        """The call that its controls and the selection now describe, if that is to be made without a click."""

    def _settings(self) -> Hashable:
        with self._quietly():
            return str(self._wanted()) if self._adopts else None

    def _draw(self) -> None:
        raise NotImplementedError

    # What a view uses

    def _menu(self, what: str) -> widgets.Dropdown:
        """The menu of the selection's "variant" or "layer"."""

        def choose() -> None:
            if menu.value is not None:
                self._study.select(**{what: menu.value})
                self._scheme_to_take()  # whoever browses layers here keeps the bits that they chose

        menu = field(widgets.Dropdown, what.capitalize(), "All the views follow this choice", self._guarded(choose))
        self._menus[what] = menu
        return styled(menu, "wide" if what == "layer" else "medium")

    def _pick_layer(self, variant: str | None, layer: str) -> None:
        """A click on a map."""
        if layer:
            self._study.select(layer=layer)

    def _scheme_to_take(self) -> Scheme | None:
        """Once for each variant and layer that is chosen: that layer's scheme, if it has plain integers."""
        chosen, before = self._study.chosen_selection, self._examined
        self._examined = chosen.variant, chosen.layer
        variant = self._study.variants.get(chosen.variant or "")
        if not (variant and chosen.layer) or self._examined == before:
            return None
        scheme = getattr(packed_layers(variant.model).get(chosen.layer), "scheme", None)
        return scheme if scheme and scheme.kind.plain else None

    def _show_calls(self, *calls: Call) -> None:
        self._show_python(*map(str, calls[:-1]), f"{calls[-1]}.plot()")

    def _hear(self, change: str) -> None:
        if change == "calibration":
            self._asked = None
        elif self._adopts and change == self._event and not self._busy and (result := self._newest()):
            with self._quietly():
                self._study.select(layer=result.layer)
                self._scheme_to_take()
                super()._take_up()
                self._asked = self._wanted()

    def _take_up(self) -> None:
        """A view that is opened follows the selection, and not its last result."""

    def _refresh(self) -> None:
        if not self._in_sight():
            return
        options = {"variant": self._study.variants, "layer": self._study.structure.viewed_layers}
        for what, menu in self._menus.items():
            chosen = getattr(self._study.selection, what)
            offer(menu, [(name, name) for name in options[what]])
            menu.value = chosen if chosen in options[what] else None
        # While one call runs, the controls may move many times. Only where they end up is asked for next.
        if not self._busy and (wanted := self._wanted()) is not None and wanted != self._asked:
            self._asked = wanted
            self._follow(wanted)
        self._draw()

    def _follow(self, wanted: Call) -> None:
        self._run("Working", partial(self._preview, wanted))

    def _preview(self, wanted: Call, progress: OnProgress) -> None:
        """What a slider or a menu asked for gives way to the next, so that browsing does not fill the log."""
        log, older = self._study.results, self._previews
        from_cells = {(each.measure, each.protocol) for each in log if each not in older}
        result = wanted.on(self._study, progress)
        if self._adopts:
            self._gave = {str(wanted): self._protocol(result)}
        new = (each for each in log if each.result is result and MEASURES[each.measure].live)
        self._previews = [each for each in new if (each.measure, each.protocol) not in from_cells]
        log.drop(lambda each: each in older and each not in self._previews)


def steady(status: widgets.Widget) -> widgets.Box:
    """The status of a view that follows sliders. It keeps its room, so that the plot under it never jumps."""
    return styled(row(styled(status, "grow")), "steady")


def group_sizes(menu: widgets.Dropdown, study: Study, chosen: int | str | None = None) -> None:
    """Offer the group sizes that divide the selected layer's inputs. A menu that loses its choice takes the first."""
    inputs = study.structure.viewed_layers[str(study.selection.layer)].inputs
    wanted = sorted({16, 32, 64, 128, 256} | {size for size in (chosen or menu.value,) if isinstance(size, int)})
    offer(menu, [("Automatic", "auto"), *((str(n), n) for n in wanted if inputs % n == 0), ("Per channel", "channel")])
    menu.value = chosen or menu.value


def bits_field(on_change: Callable[[], None]) -> widgets.ToggleButtons:
    return field(widgets.ToggleButtons, "Bits", "Bits for each weight", on_change, options=list(range(2, 9)), value=4)


def group_field(on_change: Callable[[], None]) -> widgets.Dropdown:
    return styled(field(widgets.Dropdown, "Group size", "How many weights share a scale", on_change), "narrow")
