"""A study as one HTML page that needs no network."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from qworkbench.core.display import Plotted, Table
from qworkbench.measures.common.measure import MEASURES

_STYLE = """
body { max-width: 1040px; margin: 40px auto; padding: 0 24px; color: #1f2328; background: #fff;
  font: 14px/1.55 Inter, system-ui, sans-serif; }
h1 { font-size: 26px; letter-spacing: -0.02em; overflow-wrap: anywhere; }
h2 { margin-top: 44px; padding-top: 18px; border-top: 1px solid #dde0e6; font-size: 18px; }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th { color: #666d78; font-size: 12px; font-weight: 550; }
th, td { padding: 6px 14px 6px 0; border-bottom: 1px solid #eceef2; vertical-align: top; overflow-wrap: anywhere; }
section { margin-bottom: 22px; }
small { color: #666d78; }
p:has(> small) { margin: 6px 0; }
summary { padding: 4px 0; cursor: pointer; }
pre { padding: 10px 14px; border-radius: 8px; background: #f4f5f8; font-size: 12px; white-space: pre-wrap; }
"""


def report_page(
    title: str,
    overview: Sequence[Table],
    results: Mapping[str, Sequence[Any]],
    recipes: Mapping[str, str],
    versions: Table,
) -> str:
    """`results` are each measure's tables, newest first, and `recipes` are JSON by variant."""
    parts, has_library = [f"<h1>{escape(title)}</h1>"], False
    facts = [f"<section>{table.html()}</section>" for table in overview]
    if any(MEASURES[name].leads and tables for name, tables in results.items()):
        facts.insert(0, "<h3>The study</h3>")
    for name, (result, *earlier) in ((name, tables) for name, tables in results.items() if tables):
        if not MEASURES[name].leads:
            parts, facts = [*parts, *facts], []
        parts.append(f"<h2>{escape(MEASURES[name].title)}</h2>")
        shown = [result.to_html()]
        if isinstance(result, Plotted):
            options = {"full_html": False, "config": {"displayModeBar": False}}
            shown.insert(MEASURES[name].leads, result.plot().to_html(include_plotlyjs=not has_library, **options))
            has_library = True
        parts += shown
        if earlier:
            tables = "".join(f"<section>{each.to_html()}</section>" for each in earlier)
            parts.append(
                f"<details{'' if MEASURES[name].live else ' open'}><summary>Earlier</summary>{tables}</details>"
            )
    folded = (f"<details><summary>{escape(n)}</summary><pre>{escape(r)}</pre></details>" for n, r in recipes.items())
    parts += [*facts, "<h2>Recipes</h2>", *folded, "<h2>Versions</h2>", versions.html()]
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
    return (
        f'<!DOCTYPE html><html lang="en"><head>{head}<style>{_STYLE}</style></head><body>{"".join(parts)}</body></html>'
    )
