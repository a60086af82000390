"""Small makers of ipywidgets, so that every control has a label, a tooltip and the same look."""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

import ipywidgets as widgets
import traitlets

Action = Callable[[], None]


class Menu(widgets.Dropdown):
    """ipywidgets takes the value None for no choice at all, and goes blank. Here None may be one of the options."""

    index: int | None

    @traitlets.observe("value")
    def _propagate_value(self, change: Any) -> None:
        values = values_of(self)
        if self.index is None or values[self.index : self.index + 1] != [change.new]:
            self.index = values.index(change.new) if change.new in values else None


def styled(widget: Any, *styles: str) -> Any:
    """Give a widget classes of the style sheet, such as "row" for `.qw-row`."""
    for style in styles:
        widget.add_class(f"qw-{style}")
    return widget


def set_style(widget: widgets.DOMWidget, style: str, on: bool) -> None:
    (widget.add_class if on else widget.remove_class)(f"qw-{style}")


def show(widget: widgets.DOMWidget, visible: object) -> None:
    widget.layout.display = None if visible else "none"


def is_shown(widget: widgets.DOMWidget) -> bool:
    return bool(widget.layout.display != "none")


def row(*children: widgets.Widget) -> widgets.Box:
    return styled(widgets.Box(children), "row")


def column(*children: widgets.Widget) -> widgets.Box:
    return styled(widgets.Box(children), "column")


def card(*children: widgets.Widget) -> widgets.Box:
    return styled(column(*children), "card")


def fold(title: str, *children: widgets.Widget) -> widgets.Accordion:
    made = widgets.Accordion([column(*children)])
    made.set_title(0, title)
    made.selected_index = None
    return styled(made, "fold")


def button(label: str, tooltip: str, action: Action, *styles: str) -> widgets.Button:
    made = styled(widgets.Button(description=label, tooltip=tooltip), *styles)
    # A click may be on its way while the one before it disables the button.
    made.on_click(lambda _: None if made.disabled or not is_shown(made) else action())
    return made


def field(kind: Any, label: str, tooltip: str, on_change: Action | None = None, **settings: Any) -> Any:
    """An input of the given ipywidgets class, with its label above it (beside it, for a checkbox)."""
    made = styled((Menu if kind is widgets.Dropdown else kind)(description=label, **settings), "field")
    made.tooltip = tooltip
    # ipywidgets drops the tooltip of most inputs that have a label. A class carries it to access.js, which shows it.
    styled(made, f"tip-{quote(tooltip)}")
    if on_change is not None:
        made.observe(lambda _: on_change(), "value")
    return made


def on_enter(box: widgets.Text, action: Action) -> None:
    """Act on the Enter key alone. Watching the value would also act when the box loses focus."""
    box.on_msg(lambda _, content, buffers: action() if content.get("event") == "submit" else None)


def offer(menu: widgets.Dropdown, options: list[tuple[str, Any]]) -> None:
    """Replace a menu's options, and keep its choice if that is still among them."""
    if list(menu.options) != options:
        chosen, values = menu.value, [value for _, value in options]
        menu.options = options
        menu.index = values.index(chosen) if chosen in values else 0 if values else None


def values_of(menu: widgets.Dropdown) -> list[Any]:
    return [option[1] if isinstance(option, tuple) else option for option in menu.options]


def choose(control: widgets.Widget, value: Any, label: str = "") -> None:
    """Set a control. A menu first gets the value as an option if it is an unusual one, such as groups of 48."""
    if not hasattr(control, "options"):
        control.value = value
        return
    if value not in values_of(control):
        options = [option if isinstance(option, tuple) else (str(option), option) for option in control.options]
        control.options = [*options, (label or str(value), value)]
    control.index = values_of(control).index(value)


def inputs(*parts: widgets.Widget) -> list[widgets.Widget]:
    """The fields among these widgets and inside them."""
    every = (each for part in parts for each in (part, *descendants(part)))
    return [each for each in every if "qw-field" in each._dom_classes]


def descendants(widget: widgets.Widget) -> Iterator[widgets.Widget]:
    for child in getattr(widget, "children", ()):
        yield child
        yield from descendants(child)


def discard(*unwanted: widgets.Widget) -> None:
    """Close widgets and all their parts. ipywidgets keeps each one alive until it is closed."""
    for widget in unwanted:
        discard(*getattr(widget, "children", ()))
        parts = [getattr(widget, name, None) for name in ("layout", "style")]
        widget.close()
        for part in parts:
            if isinstance(part, widgets.Widget):
                part.close()


def replace_children(box: widgets.Box, children: list[widgets.Widget]) -> None:
    gone = [child for child in box.children if child not in children]
    box.children = children
    discard(*gone)
