"""What the mean KL on short passages does not show: a lost stop token, long context, replies that fail, and tasks."""

from collections.abc import Iterator
from dataclasses import dataclass

from qworkbench.core.display import listed
from qworkbench.measures.common.statistics import Estimate
from qworkbench.measures.scorecard.bands import DAMAGED, STANDS_OUT, band_of
from qworkbench.measures.scorecard.behaviour import CHECKS
from qworkbench.measures.scorecard.row import LONG, Row

SIGNIFICANT = 0.05


@dataclass(frozen=True)
class Fault:
    kind: str
    reason: str
    advice: str = ""


def faults_of(row: Row) -> list[Fault]:
    faults = [*_stop_token(row), *_template(row), *_long_context(row)]
    for name, check in row.checks.items():
        explained = name == "stop" and faults
        if check.p_value < SIGNIFICANT and check.passed < check.original_passed and not explained:
            faults.append(Fault(name, f"It {failing(row, name)}."))
    for task in row.tasks:
        if task.p_value is not None and task.p_value < SIGNIFICANT / len(row.tasks) and task.lost > task.gained:
            flips = f"{task.lost} of {task.questions} answers became wrong, and {task.gained} right"
            faults.append(Fault(f"task {task.task}", f"It is worse on {task.task or 'a task'}: {flips}."))
    return faults


def failing(row: Row, name: str) -> str:
    """As in "loops in 5 of 24 replies, and the original in 1"."""
    check = row.checks[name]
    total, does = len(check.attempts), {"no_loop": "loops", "stop": "fails to stop"}.get(name, f"lacks {CHECKS[name]}")
    return f"{does} in {total - check.passed} of {total} replies, and the original in {total - check.original_passed}"


def _stop_token(row: Row) -> Iterator[Fault]:
    ends, missed = row.ends
    if row.lost_stops:
        yield Fault(
            "stop settings",
            f"It has lost the stop token {listed([*map(repr, row.lost_stops)])} from its settings, so it writes on.",
            "Copy eos_token_id from the original's generation_config.json, or convert it again.",
        )
    elif missed >= 2 and 2 * missed > ends:
        yield Fault(
            "stop token",
            f"It has lost its stop token: it would go on at {missed} of {ends} places where the original stops.",
            "Give the head and the embeddings more bits, and calibrate on chats.",
        )


def _template(row: Row) -> Iterator[Fault]:
    if not row.same_template:
        yield Fault(
            "template",
            "Its tokenizer or chat template writes prompts differently. These figures use the original's.",
            "Copy the original's tokenizer files and chat template into it, or convert it again.",
        )


def _long_context(row: Row) -> Iterator[Fault]:
    """The long text's start may be harmed too, so its spans are also set against the short passages of prose."""
    if (long := row.long_context) is None:
        return
    spans, prose, found = long.by_position, row.columns["prose"].kl, []
    (((_, until), start), *_, ((since, _), end)) = spans.items()
    if _stands_out(end, start):
        found.append(
            f"KL rises from {start.value:.3f} in the first {until:,} tokens to {end.value:.3f} after {since:,}"
        )
    elif above := [span for span, kl in spans.items() if _stands_out(kl, prose)]:
        first, last = worst = max(above, key=lambda span: spans[span].value)
        found.append(
            f"KL is {spans[worst].value:.3f} in tokens {first:,} to {last:,}, and {prose.value:.3f} in short prose"
        )
    if (lost := sum(each.lost for each in long.recalls)) >= 2:
        known = sum(each.known for each in long.recalls)
        found.append(f"it forgets {lost} of the {known} planted facts that the original recalls")
    if found:
        advice = (
            "Check that its rope and sliding window settings are the original's, and that its KV cache is in floats."
        )
        yield Fault(LONG, f"It suffers in long context: {listed(found)}.", advice * (band_of(prose.value) < DAMAGED))


def _stands_out(kl: Estimate, usual: Estimate) -> bool:
    clear = kl.interval and usual.interval and kl.interval[0] > usual.interval[1]
    return bool(clear) and kl.value > STANDS_OUT * usual.value and band_of(kl.value) > 0
