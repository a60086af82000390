"""A text whose tokens are shaded by KL, show both models' guesses on hover, and can be clicked."""

from collections.abc import Callable
from html import escape
from importlib.resources import files
from typing import Any

import anywidget
import traitlets

from qworkbench.core.display import ORIGINAL
from qworkbench.measures.tokens import Guess, TokenDamage, visible
from qworkbench.widgets import markup
from qworkbench.widgets.controls import show

LISTED = 5


class TokenText(anywidget.AnyWidget):
    """`on_click` gets a token's place."""

    _esm = (files("qworkbench.widgets.views") / "token_text.js").read_text(encoding="utf-8")
    html = traitlets.Unicode().tag(sync=True)
    selected = traitlets.Int(None, allow_none=True).tag(sync=True)

    def __init__(self, on_click: Callable[[int], None]) -> None:
        super().__init__()
        self._on_click = on_click
        self._drawn: TokenDamage | None = None
        self.on_msg(self._hear)
        self.add_class("qw-token-text")

    def draw(self, damage: TokenDamage | None, selected: int | None) -> None:
        if damage is not self._drawn:
            self._drawn, self.html = damage, "" if damage is None else _page(damage)
        self.selected = selected
        show(self, damage)

    def _hear(self, _: object, content: dict[str, Any], buffers: object) -> None:
        if "clicked" in content:
            self._on_click(content["clicked"])


def _page(damage: TokenDamage) -> str:
    context = f'<span class="qw-context">{escape("".join(damage.pieces[: damage.first]))}</span>'
    shades = damage.shades
    tokens = "".join(
        f'<span class="qw-token" data-token="{i}" style="--qw-shade:{shades[i]:.2f}">'
        f"{escape(damage.pieces[i].replace(chr(10), '↵' + chr(10)))}<template>{_card(damage, i)}</template></span>"
        for i in range(damage.first, len(damage.ids))
    )
    worst = "".join(
        f'<button class="qw-token" data-token="{i}" style="--qw-shade:{shades[i]:.2f}">'
        f"{escape(visible(damage.pieces[i]))} <small>{damage.kl[i]:.2f}</small>"
        f"<template>{_card(damage, i)}</template></button>"
        for i in damage.worst[:LISTED]
    )
    mean = markup.hint(f"Mean KL {damage.mean_kl:.4f} over {markup.count(len(damage.worst), 'token')}")
    return (
        f'<div class="qw-passage">{context}{tokens}</div>'
        f'<div class="qw-worst">{markup.text("Worst tokens", "label")}{worst}{mean}</div>'
    )


def _card(damage: TokenDamage, place: int) -> str:
    def guesses(name: str, colour: int, own: tuple[Guess, ...]) -> str:
        lines = "".join(
            f'<div class="qw-guess" style="--qw-odds:{odds:.1%}"><span>{escape(visible(token))}</span>{odds:.0%}</div>'
            for token, odds in own
        )
        return f'<div class="{markup.colour_class(colour)}">{markup.model_name(name, colour)}{lines}</div>'

    heading = markup.hint(f"KL {damage.kl[place]:.3f} at {visible(damage.pieces[place])}")
    return (
        heading
        + guesses(ORIGINAL, 0, damage.expected[place])
        + guesses(damage.variant, damage.colour, damage.found[place])
    )
