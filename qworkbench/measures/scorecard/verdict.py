"""From a row of figures to plain words: how much was lost, where, what to try next, and how sure that is."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median

from qworkbench.core.display import listed, size
from qworkbench.measures.common.statistics import mean_per_token
from qworkbench.measures.scorecard.bands import BANDS, BROKEN, DAMAGED, EDGES, STANDS_OUT, band_of
from qworkbench.measures.scorecard.behaviour import CHECKS
from qworkbench.measures.scorecard.faults import SIGNIFICANT, failing, faults_of
from qworkbench.measures.scorecard.passages import Column
from qworkbench.measures.scorecard.row import KINDS, OWN_KINDS, Row

_AGAINST = {"nearly identical": " to the original", "close": " to the original"}
FEWEST_PASSAGES = 4
MOST_BITS = 9  # beyond this, a lack of bits is not what is wrong
KL_PER_BIT = 4.0  # a further bit halves the rounding error, and KL goes with its square


@dataclass(frozen=True)
class Verdict:
    """It prints as a few sentences. It compares with the original, so it never says that a model is safe or correct.

    band: "nearly identical", "close", "noticeably worse", "damaged" or "broken"; or "unfinished".
    reasons: what was found, the gravest first.
    advice: the next thing to try.
    doubts: where the evidence is thin, and which other variants this one cannot be told from.
    """

    band: str
    reasons: tuple[str, ...]
    advice: str = ""
    doubts: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " ".join(filter(None, [*self.reasons, self.advice, *self.doubts]))


def rank_of(row: Row) -> int:
    """A variant is as good as its worst kind of text, and one with a fault is damaged at best."""
    if row.failure:
        return BROKEN
    return max(band_of(max(row.kl.values())), DAMAGED if faults_of(row) else 0)


def verdict_of(row: Row, others: Mapping[str, Row] = {}) -> Verdict:
    if row.failure:
        return Verdict("broken", (f"Broken: {row.failure}",), "Make it again with that layer skipped, or in more bits.")
    if not row.finished:
        return Verdict("unfinished", ("The scoring did not finish, so there is no verdict.",))
    others = {name: each for name, each in others.items() if each.finished and not each.failure}
    rank, outlier = rank_of(row), _outlier(row)
    # A model that is broken throughout fails every check, and a list of them would hide that.
    faults = [] if band_of(median(row.kl.values())) == BROKEN else faults_of(row)
    reasons = [*(fault.reason for fault in faults), _by_band(row)]
    if faults:
        reasons[0] = f"{BANDS[rank].capitalize()}: {reasons[0][0].lower()}{reasons[0][1:]}"
        if band_of(max(row.kl.values())) < DAMAGED:
            reasons[-1] = f"Otherwise {reasons[-1][0].lower()}{reasons[-1][1:]}"
    if outlier:
        reasons.append(_standing_out(row, outlier))
    advice = next((fault.advice for fault in faults if fault.advice), "") or _advice(row, rank, outlier, others)
    alike = [name for name, other in others.items() if not _can_be_told_apart(row, other)]
    ties = [f"This evidence cannot tell it from {listed(alike, 'or')}."] if alike else []
    return Verdict(BANDS[rank], tuple(reasons), advice, (*(_doubts(row, rank) if rank < BROKEN else ()), *ties))


def _by_band(row: Row) -> str:
    """As in "Noticeably worse on code; close to the original on prose and chat."."""
    kinds = defaultdict(list)
    for kind, kl in row.kl.items():
        kinds[band_of(kl)].append(KINDS[kind])
    clauses = [
        f"{BANDS[band]}{_AGAINST.get(BANDS[band], '')} on "
        + (listed(kinds[band]) if len(kinds) > 1 else "every kind of text that was tried")
        for band in sorted(kinds, reverse=True)
    ]
    return f"{'; '.join(clauses).capitalize()}."


def _outlier(row: Row) -> str | None:
    """The worst kind of text, if it is well above the rest and that is more than noise."""
    worst = row.worst_kind
    if worst is None or not (rest := [kl for kind, kl in row.kl.items() if kind != worst]):
        return None
    kl, usual = row.columns[worst].kl, median(rest)
    clear = kl.interval is not None and kl.interval[0] > usual and kl.value >= STANDS_OUT * usual
    return worst if clear and band_of(kl.value) > 0 and band_of(usual) < BROKEN else None


def _standing_out(row: Row, kind: str) -> str:
    times = row.kl[kind] / max(median(kl for other, kl in row.kl.items() if other != kind), 1e-9)
    much = f"{times:.{1 if times < 10 else 0}f} times" if times < 100 else "over 100 times"
    most = f", and {row.columns[kind].worst[0].label} most" if kind == "languages" else ""
    verb = "suffer" if kind in ("languages", "prompts") else "suffers"
    return f"{KINDS[kind].capitalize()} {verb} {much} as much as the rest{most}."


def _advice(row: Row, rank: int, outlier: str | None, others: Mapping[str, Row]) -> str:
    if rank == 0:
        return "A smaller size may do as well."
    better = {name: each for name, each in others.items() if rank_of(each) < min(rank, DAMAGED)}
    # The best of those that are no larger, or else the smallest.
    choice = min(better, key=lambda n: (max(better[n].bytes, row.bytes), rank_of(better[n])), default=None)
    if rank == 1 and not outlier:
        return "" if row.columns.keys() & OWN_KINDS else "Try it on your own prompts."
    steps = []
    if row.calibrated is False and not (choice and better[choice].bytes <= row.bytes):
        steps.append("use a calibrated method, such as the default")
    elif outlier:
        steps.append(f"calibrate on {'text like ' * (outlier in OWN_KINDS)}{KINDS[outlier]}")
    if choice:
        steps.append(f"take {choice} ({size(better[choice].bytes)})")
    elif not row.fitted and row.bits_per_weight < MOST_BITS:
        steps.append(f"ask for a size of {size(row.bytes)}, which spends the same bytes where they matter most")
    else:
        bits = max(0.5, math.log(max(*row.kl.values(), EDGES[1]) / EDGES[1], KL_PER_BIT))
        if (wanted := row.bits_per_weight + bits) <= MOST_BITS:
            steps.append(f"try a size of about {size(row.bytes * wanted / row.bits_per_weight)}")
    return f"Next, {', or '.join(steps) or 'check that it was made from this original'}."


def _doubts(row: Row, rank: int) -> Iterator[str]:
    worst = row.columns[str(row.worst_kind)]
    low, high = worst.kl.interval or (0, 0)
    thin = [KINDS[kind] for kind, column in row.columns.items() if len(column.passages) < FEWEST_PASSAGES]
    if thin:
        where = "" if len(thin) == len(row.columns) else f" on {listed(thin)}"
        yield f"The evidence{where} is too thin to rely on: fewer than {FEWEST_PASSAGES} passages."
    unsure = KINDS[str(row.worst_kind)] not in thin and rank == band_of(worst.kl.value)
    if unsure and (could := {band_of(low), band_of(high)} - {rank}):
        yield f"The evidence is thin: with more, it could be called {listed([BANDS[b] for b in sorted(could)], 'or')}."
    for name, check in row.checks.items():
        if check.p_value >= SIGNIFICANT and check.original_passed - check.passed >= 3:
            yield f"It {failing(row, name)}, which are too few to be sure."
    if unknown := [f"“{CHECKS[name]}”" for name, check in row.checks.items() if not check.original_passed]:
        yield f"Not even the original passes {listed(unknown, 'or')}."
    if untried := ["long context"] * (row.long_context is None) + ["replies"] * (not row.checks):
        yield f"{listed(untried).capitalize()} {'was' if row.checks else 'were'} not tried."


def _can_be_told_apart(one: Row, other: Row) -> bool:
    """Paired passage by passage, so that how hard each is cancels out.

    Among several kinds of text one may differ by chance, so a single kind has to differ by more than its interval.
    """
    if {fault.kind for fault in faults_of(one)} != {fault.kind for fault in faults_of(other)}:
        return True
    gaps = {
        kind: [
            a.kl - b.kl
            for a, b in zip(column.passages, other.columns[kind].passages, strict=False)
            if len(a.kl) == len(b.kl)
        ]
        for kind, column in one.columns.items()
        if kind in other.columns
    }
    tests = [([gap for each in gaps.values() for gap in each], 1.0), *((each, 1.5) for each in gaps.values())]
    means = ((mean_per_token(*Column.sums(each)), margin) for each, margin in tests if each)
    return any(mean.interval and abs(mean.value) > margin * (mean.interval[1] - mean.value) for mean, margin in means)
