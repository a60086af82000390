"""A variant's verdict, for the steps that show it beside something else."""

from html import escape

from qworkbench.measures.scorecard.page import band_html
from qworkbench.measures.scorecard.verdict import Verdict
from qworkbench.study import Study
from qworkbench.widgets import markup


def verdict_on(study: Study, name: str) -> Verdict | None:
    """That of the newest scorecard that has finished with this variant."""
    cards = (card for card in study.results.tables("scorecard") if name in card)
    return next((card.verdicts[name] for card in cards if card[name].finished or card[name].failure), None)


def band_on(study: Study, name: str) -> str:
    """The verdict in a word or two, as HTML."""
    if verdict := verdict_on(study, name):
        return f'<span title="{escape(" ".join(verdict.reasons))}">{band_html(verdict.band)}</span>'
    return markup.badge("not scored yet")
