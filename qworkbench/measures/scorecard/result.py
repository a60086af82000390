"""The scorecard as it is shown: its tables, its figure, and the evidence behind each cell."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from qworkbench.core.csv_files import Records
from qworkbench.core.display import ORIGINAL, ByVariant, Plotted, Table, size
from qworkbench.core.errors import MissingError, choices, one_of
from qworkbench.core.record import stored
from qworkbench.measures.common.statistics import Estimate, formatted
from qworkbench.measures.plots.theme import Figure
from qworkbench.measures.scorecard.figure import scorecard_figure
from qworkbench.measures.scorecard.page import scorecard_html
from qworkbench.measures.scorecard.passages import Column, Passage
from qworkbench.measures.scorecard.row import BEHAVIOURS, KINDS, LONG, RECALL, Row
from qworkbench.measures.scorecard.size_figure import size_figure
from qworkbench.measures.scorecard.verdict import Verdict, verdict_of


@stored("Scorecard")
@dataclass(frozen=True, repr=False, eq=False)
class Scorecard(Plotted, ByVariant[Row]):
    """A `Row` for each variant, and a verdict on it. `method` says what was read."""

    method: str
    original_bytes: int
    original_speed: Estimate | None = None
    task_settings: str = ""
    notices: tuple[str, ...] = ()

    @property
    def protocol(self) -> str:
        """What results must share to be compared."""
        return "; ".join(filter(None, [self.method, self.task_settings]))

    @cached_property
    def verdicts(self) -> dict[str, Verdict]:
        """Each variant's, by its name. One may point to another variant of this scorecard."""
        return {name: verdict_of(row, {n: r for n, r in self.items() if n != name}) for name, row in self.items()}

    @property
    def kinds(self) -> list[str]:
        """The kinds of text that have a column."""
        return [kind for kind in KINDS if any(kind in row.columns for row in self.values())]

    @property
    def behaviours(self) -> list[str]:
        """Those of "long_context", "recall" and the checks on replies that were tried."""
        return [key for key in BEHAVIOURS if any(key in row.behaviour for row in self.values())]

    def passages(self, variant: str, kind: str | None = None) -> tuple[Passage, ...]:
        """A variant's passages of one kind, of "long_context", of "recall" or of all kinds, the most damaged first.

        `study.tokens(passage, variant)` opens one in the token view.
        """
        row, long = self[variant], self[variant].long_context
        columns: dict[str | None, Column | None] = {None: row.overall}
        columns.update(row.columns.items())
        if long:
            columns |= {
                LONG: long.between(0, long.tokens),
                RECALL: Column(tuple(each.passage for each in long.recalls)),
            }
        if kind not in columns:
            raise MissingError(f"{variant} was not scored on {kind!r}.", choices(kind, filter(None, columns)))
        return column.worst if (column := columns[kind]) else ()

    def summary(self, variant: str) -> dict[str, Any]:
        """One variant's figures and verdict, as plain data. Under "intervals" are the figures' 95% intervals."""
        row, verdict = self[variant], self.verdicts[variant]
        figures, long = _figures(row), row.long_context
        checks = {
            name: {"prompts": len(c.attempts), "passed": c.passed, "original": c.original_passed, "p_value": c.p_value}
            for name, c in row.checks.items()
        }
        task_figures = ("task", "metric", "questions", "original", "variant", "lost", "gained", "p_value")
        return {
            "model": variant,
            "bytes": row.bytes,
            "bits_per_weight": row.bits_per_weight,
            "band": verdict.band,
            "verdict": str(verdict),
            **_each(figures, "value"),
            "intervals": _each(figures, "interval"),
            "kl_by_position": [
                {"from": start, "to": end, "kl": kl.value, "interval": kl.interval}
                for (start, end), kl in (long.by_position if long else {}).items()
            ],
            "recall": [
                {"depth": each.depth, "original": each.original, "variant": each.variant, "lost": each.lost}
                for each in (long.recalls if long else ())
            ],
            "checks": checks,
            "tasks": [{name: getattr(task, name) for name in task_figures} for task in row.tasks],
        }

    def table(self) -> Table:
        """KL on each kind of text."""
        header = ["KL on", *(KINDS[kind] for kind in self.kinds), "worst 1% over"]
        figures = {
            name: [*(row.columns[k].kl if k in row.columns else None for k in self.kinds), _figures(row)["kl_p99"]]
            for name, row in self.items()
        }
        return Table(header, _with_intervals(figures, ["#.3g"] * len(header[1:])))

    def tables(self) -> list[Table]:
        """All that is printed below the verdicts."""
        wanted = {"tokens_per_second": ".0f", "perplexity_change": "+.1%", "top1_agreement": ".1%"}
        figures = {ORIGINAL: [self.original_speed, None, None]}
        figures |= {name: [_figures(row)[each] for each in wanted] for name, row in self.items()}
        sizes = {name: [size(row.bytes), f"{row.bits_per_weight:.2f}"] for name, row in self.items()}
        sizes |= {ORIGINAL: [size(self.original_bytes), ""], "": ["", ""]}
        rows = [[name, *sizes[name], *cells] for name, *cells in _with_intervals(figures, [*wanted.values()])]
        header = ["model", "size", "bits per weight", "tokens a second", "perplexity on prose", "top-1 agreement"]
        tables = [Table(header, rows), self.table(), self.behaviour_table(), self.task_table()]
        return [table for table in tables if table.rows and len(table.header) > 1]

    def behaviour_table(self) -> Table:
        """Long context, and the checks on replies."""
        cells = {
            name: {key: "{} ({})".format(*cell) for key, cell in row.behaviour.items()} for name, row in self.items()
        }
        rows = [[name, *(each.get(key, "") for key in self.behaviours)] for name, each in cells.items()]
        return Table(["model", *(BEHAVIOURS[key] for key in self.behaviours)], rows)

    def task_table(self) -> Table:
        """The paired results of lm-eval's tasks."""
        rows = [
            [name, f"{t.task} ({t.metric})", f"{t.original:.3f}", f"{t.variant:.3f}"]
            + ([""] * 3 if t.p_value is None else [str(t.lost), str(t.gained), f"{t.p_value:.2g}"])
            for name, row in self.items()
            for t in row.tasks
        ]
        return Table(["model", "task", "original", "variant", "became wrong", "became right", "p"], rows)

    @property
    def notes(self) -> list[str]:
        """What stands under the tables."""
        return [
            f"{self.protocol}. Bits are over the whole model, and under each figure is its 95% interval.",
            *self.notices,
        ]

    def records(self) -> Records:
        rows: list[tuple[Any, ...]] = []
        for name, row in self.items():
            rows += [(name, "verdict", "", str(self.verdicts[name]), None, None)]
            rows += [(name, figure, "", getattr(row, figure), None, None) for figure in ("bytes", "bits_per_weight")]
            for figure, found in _figures(row).items():
                for kind, each in found.items() if isinstance(found, dict) else [("", found)]:
                    rows += [(name, figure, kind, each.value, *(each.interval or (None, None)))] if each else []
            for (start, end), kl in (row.long_context.by_position if row.long_context else {}).items():
                rows += [(name, "kl", f"tokens {start} to {end}", kl.value, *(kl.interval or (None, None)))]
            rows += [(name, key, "", "{} ({})".format(*cell), None, None) for key, cell in row.behaviour.items()]
        return [("model", "figure", "text", "value", "low", "high"), *rows]

    def __repr__(self) -> str:
        verdicts = (f"{name}: {verdict}" for name, verdict in self.verdicts.items())
        return "\n\n".join([*verdicts, *(table.text() for table in self.tables()), "\n".join(self.notes)])

    def to_html(self) -> str:
        return scorecard_html(self)

    def figure(self, *, against: str = "text") -> Figure:
        """against: "text" for KL on each kind of it, or "size" for each variant's worst KL against its bytes."""
        return size_figure(self) if one_of("against", against, ("text", "size")) == "size" else scorecard_figure(self)


def _figures(row: Row) -> dict[str, Any]:
    """Each is an `Estimate`, one for each kind of text, or None."""
    prose, overall = row.columns.get("prose"), row.overall
    return {
        "kl": {kind: column.kl for kind, column in row.columns.items()},
        "kl_p99": overall and overall.kl_p99,
        "kl_p99_by_kind": {kind: column.kl_p99 for kind, column in row.columns.items()},
        "top1_agreement": overall and overall.top1_agreement,
        "perplexity_change": prose and prose.perplexity_change,
        "tokens_per_second": row.speed,
    }


def _each(figures: Mapping[str, Any], part: str) -> dict[str, Any]:
    return {
        name: _each(each, part) if isinstance(each, dict) else each and getattr(each, part)
        for name, each in figures.items()
    }


def _with_intervals(figures: Mapping[str, Iterable[Estimate | None]], styles: list[str]) -> list[list[str]]:
    """Two lines for each model, so that the table fits a terminal."""
    rows = []
    for name, estimates in figures.items():
        cells = list(zip(estimates, styles, strict=True))
        ranges = [each.range(style) if each else "" for each, style in cells]
        rows += [[name, *(formatted(each.value, style) if each else "" for each, style in cells)]]
        rows += [["", *ranges]] if any(ranges) else []
    return rows
