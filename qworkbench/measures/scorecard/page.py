"""The scorecard in a notebook or a report. Its colours are see-through, to suit light and dark pages."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING

from qworkbench.core.display import ORIGINAL, Table, size
from qworkbench.measures.common.statistics import Estimate, formatted
from qworkbench.measures.plots.theme import colour
from qworkbench.measures.scorecard.bands import BANDS, DAMAGED, band_of
from qworkbench.measures.scorecard.behaviour import CHECKS
from qworkbench.measures.scorecard.row import BEHAVIOURS, KINDS, Row
from qworkbench.measures.scorecard.verdict import Verdict, rank_of

if TYPE_CHECKING:
    from qworkbench.measures.scorecard.result import Scorecard
    from qworkbench.measures.tasks import TaskScore

# Red, green and blue for each band. From blue to red, which those who cannot tell red from green still can.
BAND_COLOURS = dict(zip(BANDS, ("42,127,201", "0,158,115", "230,159,0", "213,94,0", "229,72,77"), strict=True))
GREY = "139,145,154"
SHOWN_CHARACTERS = 240
ALL = "all"  # the key of a figure over every kind of text
CELL = "text-align:left;padding-left:4px;padding-right:4px;overflow-wrap:normal"
NAME = "min-width:6em;max-width:12em;font-weight:600;overflow-wrap:anywhere"


def scorecard_html(card: "Scorecard") -> str:
    evidence = "".join(_evidence(name, row) for name, row in card.items())
    notes = "".join(f"<p><small>{escape(note)}</small></p>" for note in card.notes)
    verdicts = "".join(verdict_html(name, verdict) for name, verdict in card.verdicts.items())
    return (
        f"<p><b>{escape(conclusion(card))}</b></p>{verdicts}{figures_html(card)}{behaviour_html(card)}{evidence}{notes}"
    )


def conclusion(card: "Scorecard") -> str:
    """Which variant to take: the one that loses least, and any smaller one that is as good by its band."""
    rows = {name: row for name, row in card.items() if row.finished or row.failure}
    if not rows:
        return "No variant was scored to the end, so there is no verdict."
    best = min(rows, key=lambda name: (rank_of(rows[name]), max(rows[name].kl.values(), default=0)))
    band = card.verdicts[best].band
    how = band + {"nearly identical": " to the original", "close": " to the original"}.get(band, "")
    how += " than the original" * (band == "noticeably worse")
    if len(rows) == 1:
        return f"{best} takes {size(rows[best].bytes)}, and is {how}."
    smallest = min((name for name in rows if card.verdicts[name].band == band), key=lambda name: rows[name].bytes)
    words = f"{best} loses least: it takes {size(rows[best].bytes)}, and is {how}."
    if rows[smallest].bytes < rows[best].bytes and rank_of(rows[best]) < DAMAGED:
        words += f" So is {smallest}, in {size(rows[smallest].bytes)}."
    return words


def band_html(band: str) -> str:
    style = "padding:1px 9px;border-radius:10px;font-size:12px;font-weight:500;white-space:nowrap"
    style += f";background:rgba({BAND_COLOURS.get(band, GREY)},0.24)"
    return f'<span class="qw-band" style="{style}">{escape(band)}</span>'


def verdict_html(name: str, verdict: Verdict) -> str:
    hue, said = BAND_COLOURS.get(verdict.band, GREY), escape(" ".join([*verdict.reasons, verdict.advice]))
    return (
        f'<div style="margin:0 0 10px;padding:2px 12px;border-left:3px solid rgb({hue});line-height:1.5">'
        f'<b style="margin-right:8px">{escape(name)}</b>{band_html(verdict.band)}<br>{said} '
        f'<span style="opacity:0.7">{escape(" ".join(verdict.doubts))}</span></div>'
    )


def figures_html(card: "Scorecard", annotate: Callable[[str], str] = str) -> str:
    """A cell that has evidence behind it says which, in `data-cell`: the variant's place, and a key.

    annotate: given each heading's HTML, it may add to that.
    """
    titles = ["size", "tokens/s", "perplexity", *card.kinds, "worst 1%", "top-1"]
    groups = {"": 4, "KL from the original": len(card.kinds) + 1, "agrees": 1}
    original = [
        _cell(size(card.original_bytes)),
        _cell(f"{card.original_speed.value:.0f}" if card.original_speed else ""),
    ]
    figures = {ORIGINAL: original + [_cell("")] * (len(titles) - 2)}
    for place, (name, row) in enumerate(card.items()):
        prose, overall = row.columns.get("prose"), row.overall
        figures[name] = [
            _cell(size(row.bytes), f"{row.bits_per_weight:.2f} bits"),
            _estimate(row.speed, ".0f"),
            _estimate(prose.perplexity_change if prose else None, "+.1%", f"{place} prose"),
            *(
                _estimate(row.columns[kind].kl, "#.2g", f"{place} {kind}", shaded=True)
                if kind in row.columns
                else _cell("")
                for kind in card.kinds
            ),
            _estimate(overall.kl_p99 if overall else None, "#.2g", f"{place} {ALL}"),
            _estimate(overall.top1_agreement if overall else None, ".1%", f"{place} {ALL}"),
        ]
    return _table(card, titles, figures, annotate, groups)


def behaviour_html(card: "Scorecard", annotate: Callable[[str], str] = str) -> str:
    """Long context, the checks on replies and any tasks, in cells like those of `figures_html`."""
    behaviour = {}
    for place, (name, row) in enumerate(card.items()):
        cells = row.behaviour
        behaviour[name] = [
            _cell(*cells[key], f"{place} {key}") if key in cells else _cell("") for key in card.behaviours
        ]
        behaviour[name] += [_task(row.tasks[index], f"{place} {index}") for index in range(len(row.tasks))]
    tasks = max(([f"{each.task}, {each.metric}" for each in row.tasks] for row in card.values()), key=len, default=[])
    others = [*(BEHAVIOURS[key] for key in card.behaviours), *tasks]
    return _table(card, others, behaviour, annotate) if others else ""


def _table(
    card: "Scorecard",
    titles: Sequence[str],
    rows: Mapping[str, Sequence[str]],
    annotate: Callable[[str], str],
    groups: Mapping[str, int] = {},
) -> str:
    def named(name: str) -> str:
        dot = f'<span style="color:{colour(card.colours.get(name, 0))}">●</span>&nbsp;'
        return f'<td style="{CELL};{NAME}">{dot}{escape(name)}</td>'

    spanning = f'style="{CELL};border:0;padding-bottom:0"'
    over = "".join(f'<th colspan="{count}" {spanning}>{annotate(title)}</th>' for title, count in groups.items())
    head = "".join(f'<th style="{CELL}">{annotate(escape(title))}</th>' for title in ("model", *titles))
    body = "".join(f"<tr>{named(name)}{''.join(cells)}</tr>" for name, cells in rows.items())
    table = f"<table><thead>{over and f'<tr>{over}</tr>'}<tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div style="overflow-x:auto">{table}</div>'


def _task(task: "TaskScore", key: str) -> str:
    flips = "" if task.p_value is None else f"{task.lost} lost, {task.gained} gained, p = {task.p_value:.2g}"
    return _cell(f"{task.original:.3f} → {task.variant:.3f}", flips, key)


def _estimate(figure: Estimate | None, style: str, key: str = "", *, shaded: bool = False) -> str:
    if figure is None:
        return _cell("")
    shade = f"background-color:rgba({BAND_COLOURS[BANDS[band_of(figure.value)]]},0.18)" if shaded else ""
    return _cell(formatted(figure.value, style), _short(figure, style), key, shade)


def _short(figure: Estimate, style: str) -> str:
    """Its interval, in as little width as will do."""
    style = style.replace(".1%", ".0%") if figure.interval and figure.interval[1] - figure.interval[0] > 0.03 else style
    text = figure.range(style).replace("% to", " to")
    return text if style.startswith("+") else text.replace(" to ", "\N{EN DASH}")


def _cell(text: str, under: str = "", key: str = "", style: str = "") -> str:
    small = f"<br><small>{escape(under)}</small>" if under else ""
    evidence = f' data-cell="{key}"' if key else ""
    return f'<td{evidence} style="{CELL};white-space:nowrap;{style}">{escape(text)}{small}</td>'


def _evidence(name: str, row: Row) -> str:
    def short(text: str) -> str:
        return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}…"

    worst = [(kind, column.worst[0]) for kind, column in row.columns.items()]
    passages = [[KINDS[kind], short(p.label), formatted(p.mean_kl, "#.2g"), short(p.text)] for kind, p in worst]
    replies = [
        [CHECKS[check], *map(short, (each.prompt, each.original_reply, each.reply))]
        for check, found in row.checks.items()
        for each in found.lost[:2]
    ]
    tables = [
        Table(["text", "worst passage", "KL", "it reads"], passages),
        Table(["check that it failed", "prompt", "original", name], replies),
    ]
    shown = "".join(table.html() for table in tables if table.rows)
    return f"<details><summary>The evidence on {escape(name)}</summary>{shown}</details>" if shown else ""
