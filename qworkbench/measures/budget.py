"""How a budget of bits is spent, and what each variant gives for its bytes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from qworkbench.core.csv_files import Records
from qworkbench.core.display import ORIGINAL, ByVariant, Plotted, Table, size
from qworkbench.core.errors import SettingError
from qworkbench.core.progress import OnProgress
from qworkbench.core.record import stored
from qworkbench.data.evaluation import Protocol, make_evaluation
from qworkbench.measures.common.measure import BAR, measure
from qworkbench.measures.perplexity import score_in
from qworkbench.measures.plots.block_map import add_map, colour_axis, map_height
from qworkbench.measures.plots.marks import curve
from qworkbench.measures.plots.theme import FAINT, Figure, Sheet, colour, go, label
from qworkbench.planning.budget import pins
from qworkbench.recipe import Recipe

if TYPE_CHECKING:
    from qworkbench.study import Study


FRONTIER_WINDOWS, FRONTIER_LENGTH = 8, 512


@stored("Allocation")
@dataclass(frozen=True, repr=False, eq=False)
class Allocation(Plotted):
    """`recipe` has no budget any more: it gives each layer its width in `widths`.

    harm: each layer's estimated KL at its width, if it alone were quantized. pinned: those that overrides fixed.
    grids: for a size, each tensor's scheme in words. Its `target_bits` is None.
    """

    recipe: Recipe
    target_bits: float | None
    bits_per_weight: float
    bytes: int
    blocks: tuple[Mapping[str, str], ...]
    widths: Mapping[str, int]
    harm: Mapping[str, float]
    pinned: tuple[str, ...]
    notices: tuple[str, ...] = ()
    grids: Mapping[str, str] | None = None

    def table(self) -> Table:
        if self.grids:
            counts = Counter(self.grids[name] for name in sorted(self.grids, key=self.widths.__getitem__))
            note = f"{self.bits_per_weight:.3f} bits per weight: {size(self.bytes)} of tensors."
            return Table(("grid", "tensors"), [(grid, str(n)) for grid, n in counts.items()], [note, *self.notices])
        rows = [(str(bits), str(count)) for bits, count in sorted(Counter(self.widths.values()).items())]
        note = f"{self.bits_per_weight:.3f} bits per weight of the {self.target_bits:g} allowed: {size(self.bytes)}."
        return Table(("bits", "layers"), rows, [note, *self.notices])

    def records(self) -> Records:
        rows = [(name, bits, self.harm[name], int(name in self.pinned)) for name, bits in self.widths.items()]
        table: Records = [("layer", "bits", "estimated_kl", "pinned"), *rows]
        return [(*row, self.grids.get(str(row[0]), "grid")) for row in table] if self.grids else table

    def figure(self, *, layer: str | None = None) -> Figure:
        sheet, pinned = Sheet([map_height(self.blocks) + 14]), set(self.pinned)
        stored = self.grids or {name: f"{bits} bits" for name, bits in self.widths.items()}
        hovers = {
            name: f"{stored[name]}{', pinned' * (name in pinned)}; estimated KL {self.harm[name]:.1e}"
            for name in self.widths
        }
        marks = {name: f"<b>[{bits}]</b>" if name in pinned else str(bits) for name, bits in self.widths.items()}
        title = "<b>Bits for each layer</b>" + (", with pins in brackets" if pinned else "")
        add_map(sheet, title, self.blocks, self.widths, hovers, selected=layer, marks=marks)
        scale = colour_axis(sheet, 1, dtick=1) | {"cmin": 2, "cmax": 8}
        return sheet.figure(coloraxis=scale, bottom=26)


@stored("Point")
@dataclass(frozen=True)
class Point:
    """`bytes` is the variant's `file_bytes`: the whole model, scales and embeddings included."""

    bytes: int
    kl: float
    kl_stderr: float | None


@stored("Frontier")
@dataclass(frozen=True, repr=False, eq=False)
class Frontier(Plotted, ByVariant[Point]):
    """A `Point` for each variant. That of a whole study has one for "original" too."""

    protocol: Protocol | str
    notices: tuple[str, ...] = ()

    @property
    def best(self) -> tuple[str, ...]:
        """The models that no other beats on both size and KL, smallest first."""
        names: list[str] = []
        for name in sorted(self, key=lambda name: (self[name].bytes, self[name].kl)):
            if not names or self[name].kl < self[names[-1]].kl:
                names.append(name)
        return tuple(names)

    def table(self) -> Table:
        best = self.best
        rows = [(n, size(p.bytes), f"{p.kl:.4f}", "yes" if n in best else "") for n, p in self.items()]
        return Table(("model", "size", "KL", "on the frontier"), rows, [f"{self.protocol}.", *self.notices])

    def records(self) -> Records:
        rows = [(name, p.bytes, p.kl, p.kl_stderr, int(name in self.best)) for name, p in self.items()]
        return [("model", "bytes", "kl", "kl_stderr", "on_frontier"), *rows]

    def figure(self) -> Figure:
        sheet, best = Sheet([240]), self.best
        # Each bit leaves about a quarter of the KL, so sizes of one model lie on a line if the axis is logarithmic.
        scale = (
            {"type": "log", "dtick": "D2", "tickformat": "~g"}
            if all(p.kl > 0 for p in self.values())
            else {"rangemode": "tozero"}
        )
        steps = curve(
            [self[name].bytes / 1e6 for name in best],
            [self[name].kl for name in best],
            None,
            {"color": FAINT, "width": 2, "shape": "hv"},
            name="the frontier",
        )
        points = [
            go.Scatter(
                x=[point.bytes / 1e6],
                y=[point.kl],
                error_y={"array": [point.kl_stderr or 0], "color": colour(self.colours[name]), "width": 0},
                name=label(name),
                customdata=[[name]],
                mode="markers",
                cliponaxis=False,
                marker={
                    "color": colour(self.colours[name]),
                    "size": 11,
                    "symbol": "circle" if name in best else "circle-open",
                    "line": {"width": 2 * (name not in best)},
                },
                hovertemplate=f"{label(name)}<br>KL %{{y:.4f}} at %{{x:,.1f}} MB<extra></extra>",
            )
            for name, point in self.items()
        ]
        sheet.chart(
            "<b>Quality against size</b>: a hollow point is beaten on both by another",
            [steps, *points],
            x={"title": "megabytes, with scales and embeddings"},
            y={"title": "KL from the original", **scale},
        )
        return sheet.figure(showlegend=True)


@measure("Bit budget", name="allocation", order=6, calibrated=True, live=True)
def allocate(study: "Study", recipe: Recipe, *, progress: OnProgress = BAR) -> Allocation:
    """The grids or widths that a recipe's `size` or `target_bits` is spent on. After the first call, it is quick."""
    plan = study.plan(recipe)
    if not plan.recipe.budgeted:
        raise SettingError("This recipe has no budget to spend.", "Write one like qw.Recipe(size='4GB').")
    plan.check()
    calibration = study.calibration or study.calibrate()
    spent, harm = study.spend(recipe, calibration, progress)
    final = study.plan(spent, format=plan.recipe.format)
    layers = [study.structure.layers[name] for name in harm if name in study.structure.layers]
    widths = {name: final.layers[name].bits for name in harm}
    return Allocation(
        recipe=spent,
        target_bits=plan.recipe.target_bits,
        bits_per_weight=final.bits_per_weight,
        bytes=final.bytes,
        blocks=study.structure.layout,
        widths=widths,
        harm=harm,
        pinned=tuple(sorted(pins(recipe, layers))),
        notices=plan.notices,
        grids={name: final.layers[name].describe() for name in harm} if plan.recipe.sized else None,
    )


@measure("Quality against size", order=2, extent=len, reused=True)
def frontier(study: "Study", *, progress: OnProgress = BAR) -> Frontier:
    """Every variant's KL on a few held-out windows, against its bytes. Each is scored only once."""
    return frontier_of(study, list(study.variants), progress)


def frontier_of(study: "Study", names: Sequence[str], report: OnProgress) -> Frontier:
    """The frontier so far, with these variants on it too."""
    text = make_evaluation(None, study.original, study.original.window_length(FRONTIER_LENGTH), None, FRONTIER_WINDOWS)
    text = study.with_overlap_notices(text, study.variants.values())
    points = {ORIGINAL: Point(study.original.stored_bytes, 0.0, None)}
    points |= study.known("frontier", lambda earlier: earlier.protocol == text.protocol, study.variants)
    if new := [name for name in names if name not in points]:
        scores = score_in(study, new, text, 1, lambda event: report(replace(event, partial=None)))
        points |= {
            name: Point(study.variants[name].file_bytes, scores[name].kl, scores[name].kl_stderr) for name in new
        }
    return Frontier(points, {name: study.colours[name] for name in points}, text.protocol, text.notices)
