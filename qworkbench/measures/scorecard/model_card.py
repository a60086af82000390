"""What a model card says of the scorecard. It is for strangers: it has nothing of the user's text or other variants."""

from dataclasses import replace

from qworkbench.formats.common.provenance import CardScores
from qworkbench.measures.scorecard.behaviour import Check
from qworkbench.measures.scorecard.row import KINDS, OWN_KINDS, Row
from qworkbench.measures.scorecard.verdict import verdict_of


def card_scores(row: Row, method: str, state: str, before: CardScores | None) -> CardScores:
    """A longer run's verdict stays, but only while the variant is in the same `state`."""
    checks = {name: tuple(a for a in each.attempts if a.kind not in OWN_KINDS) for name, each in row.checks.items()}
    public = replace(
        row,
        columns={kind: each for kind, each in row.columns.items() if kind not in OWN_KINDS},
        checks={name: Check(attempts) for name, attempts in checks.items() if attempts},
        tasks=tuple(replace(each, task="") for each in row.tasks),
    )
    tokens = sum(each.tokens for each in (public.overall, row.long_context) if each)
    tokens += sum(each.questions for each in row.tasks)
    if before and before.state == state and before.tokens > tokens and not row.failure:
        return before
    verdict = verdict_of(public)
    kl = {KINDS[kind]: column.kl.written("#.2g") for kind, column in public.columns.items()}
    return CardScores(verdict.band, " ".join([*verdict.reasons, *verdict.doubts]), kl, method, tokens, state)
