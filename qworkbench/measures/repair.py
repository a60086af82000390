"""Make a variant again with the layers behind a token at more bits, and see what that mends."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from qworkbench.core.display import OfVariant, Table, size
from qworkbench.core.errors import SettingError, warn, whole_number
from qworkbench.core.progress import OnProgress
from qworkbench.core.record import stored
from qworkbench.grids import GRIDS
from qworkbench.measures.budget import frontier_of
from qworkbench.measures.common.measure import BAR, MEASURES, measure
from qworkbench.measures.plots.marks import named_bars, spans
from qworkbench.measures.plots.theme import NEUTRAL, Figure, Sheet, colour
from qworkbench.measures.tokens import Blame, token_damage
from qworkbench.models.structure.blocks import Structure
from qworkbench.models.structure.patterns import covered
from qworkbench.planning.budget import short_name
from qworkbench.planning.resolve import scheme_of
from qworkbench.recipe import Recipe

if TYPE_CHECKING:
    from qworkbench.study import Study
    from qworkbench.study.variant import Variant


@stored("Repair")
@dataclass(frozen=True, repr=False, eq=False)
class Repair(OfVariant):
    """`variant` was made from the recipe of `before`, with `layers` at `bits`. Each pair is (before, after).

    The layers were chosen for one token, so only `held_out_kl` is a fair measure of the new variant.
    """

    before: str
    layers: tuple[str, ...]
    bits: int
    token_kl: tuple[float, float]
    text_kl: tuple[float, float]
    held_out_kl: tuple[float, float]
    bytes: tuple[int, int]
    notices: tuple[str, ...] = ()

    def renamed(self, old: str, new: str | None) -> Self | None:
        return replace(self, before=new) if old == self.before and new else super().renamed(old, new)

    def table(self) -> Table:
        pairs = {"KL of the token": self.token_kl, "KL of its text": self.text_kl, "held-out KL": self.held_out_kl}
        rows = [(what, f"{old:.4f}", f"{new:.4f}") for what, (old, new) in pairs.items()]
        note = f"At {self.bits} bits: {', '.join(self.layers)}."
        return Table(("", self.before, self.variant), [*rows, ("size", *map(size, self.bytes))], [note, *self.notices])

    def figure(self) -> Figure:
        sheet = Sheet([62])
        charts = (
            ("KL of the token", self.token_kl, ".3f"),
            ("KL of its text", self.text_kl, ".4f"),
            ("Held-out KL", self.held_out_kl, ".4f"),
            ("Megabytes", [count / 1e6 for count in self.bytes], ",.2f"),
        )
        for (title, pair, digits), span in zip(charts, spans(len(charts), gap=0.07), strict=True):
            values = dict(zip(("before", "after"), pair, strict=True))
            named_bars(sheet, f"<b>{title}</b>", values, [NEUTRAL, colour(self.colour)], digits, span=span, room=1.45)
        return sheet.figure(showlegend=False, bottom=10)


@measure("Repair", order=12, follows="blame")
def repair(
    study: "Study",
    layers: int | Sequence[str] = 3,
    *,
    bits: int = 8,
    name: str | None = None,
    progress: OnProgress = BAR,
) -> Repair:
    """Make the last `blame`'s variant again, with its worst layers or those named at `bits`, and measure it."""
    blame: Blame = study.results.latest("blame")
    old = study.variants[blame.variant]
    recipe, widened = _widened(study.structure, old, blame, layers, whole_number("bits", bits, 2, 8))
    new = study.quantize(recipe, name=name or study.free_name(f"{old.name}-repaired"), progress=progress)
    after = token_damage(study.original, new.model, blame.damage, new.name, study.colours[new.name])
    points = frontier_of(study, [old.name, new.name], progress)
    study.keep(MEASURES["frontier"], points)
    warn(points.notices)
    notices = []
    if (old.provenance.calibration or {}).get("hash") != (new.provenance.calibration or {}).get("hash"):
        notices.append(f"{old.name} had another calibration, so the wider layers are not the only difference.")
    return Repair(
        new.name,
        after.colour,
        old.name,
        widened,
        bits,
        token_kl=(float(blame.damage.kl[blame.token]), float(after.kl[blame.token])),
        text_kl=(blame.damage.mean_kl, after.mean_kl),
        held_out_kl=(points[old.name].kl, points[new.name].kl),
        bytes=(old.file_bytes, new.file_bytes),
        notices=tuple(notices),
    )


def _widened(
    structure: Structure, variant: "Variant", blame: Blame, layers: Any, bits: int
) -> tuple[Recipe, tuple[str, ...]]:
    if (recipe := variant.recipe) is None or not recipe.stack.solver.rounds:
        raise SettingError(f"{variant.name} has no recipe that rounds.", "Make a variant here with study.quantize().")
    narrow = [
        name
        for name in dict.fromkeys([*blame.ranking, *structure.layers])
        if name in structure.layers
        if not covered(name, recipe.skip) and scheme_of(recipe, structure.layers[name]).bits < bits
    ]
    if isinstance(layers, str | list | tuple):
        named = [structure.layer(each).name for each in ([layers] if isinstance(layers, str) else layers)]
        if wide := [name for name in named if name not in narrow]:
            raise SettingError(f"{wide[0]} has {bits} bits or more already.", "Name another, or give more bits.")
    else:
        named = [name for name in narrow if blame.repairs.get(name, 0) > 0][: whole_number("layers", layers, 1)]
    if not named:
        raise SettingError(f"No layer below {bits} bits repairs this token.", "Give more bits, or try another token.")
    overrides = dict(recipe.overrides)
    for name in named:
        pattern = short_name(name, structure)
        grid = (
            {} if GRIDS[recipe.grid].plain and scheme_of(recipe, structure.layers[name]).kind.plain else {"grid": "int"}
        )
        overrides[pattern] = {**overrides.pop(pattern, {}), **grid, "bits": bits}  # moved to the end, where it wins
    return replace(recipe, overrides=overrides), tuple(named)
