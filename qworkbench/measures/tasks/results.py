"""What `study.tasks` returns: each task's score beside the original's, and the answers that flipped."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

from qworkbench.core.csv_files import Records
from qworkbench.core.display import ByVariant, Shown, Table
from qworkbench.core.record import stored
from qworkbench.measures.common.statistics import mcnemar

MOST_SHOWN = 20  # changed answers, in a table
LONGEST_CELL = 60
HOW_TO_READ = (
    "Lost: right for the original and wrong for the variant. Gained: the reverse. "
    "p is McNemar's test: below 0.05, the gap between the two is unlikely to be chance."
)


@stored("ChangedAnswer")
@dataclass(frozen=True)
class ChangedAnswer:
    """A question that only one of the two models got right. `number` is its place in the task, from 0."""

    task: str
    number: int
    question: str
    expected: str
    original: str
    variant: str
    lost: bool  # the original was right, and the variant is wrong


@stored("TaskScore")
@dataclass(frozen=True)
class TaskScore:
    """One task, or one group of tasks, put to the original and to a variant.

    metric: the harness's name for it, such as "acc", with the filter after a comma if there is one.
    original: the harness's own aggregate for the original, as `variant` is for the variant.
    right_or_wrong: whether the metric marks each question so. If it does not, no answer counts as changed.
    changed: the questions that only one of the two got right.
    others: the same task by its other metrics and filters.
    parts: a group's tasks. Their questions are counted in the group's.
    """

    task: str
    metric: str
    questions: int
    original: float
    variant: float
    right_or_wrong: bool = True
    higher_is_better: bool = True
    changed: tuple[ChangedAnswer, ...] = ()
    others: tuple["TaskScore", ...] = ()
    parts: tuple["TaskScore", ...] = ()

    @property
    def lost(self) -> int:
        """How many answers went from right to wrong."""
        return sum(each.lost for each in self.changed)

    @property
    def gained(self) -> int:
        """How many answers went from wrong to right."""
        return len(self.changed) - self.lost

    @property
    def p_value(self) -> float | None:
        """McNemar's exact test of whether answers flip each way equally often. None unless `right_or_wrong`."""
        return mcnemar(self.lost, self.gained) if self.right_or_wrong else None


@dataclass(frozen=True, repr=False)
class ChangedAnswers(Shown):
    """Each variant's name with a `ChangedAnswer`. It prints the first few, cut short, and `to_csv` writes all."""

    answers: tuple[tuple[str, ChangedAnswer], ...]

    def table(self) -> Table:
        header, *rows = self.records()
        shown = [[_brief(str(cell)) for cell in row] for row in rows[:MOST_SHOWN]]
        rest = [f"And {len(rows) - len(shown):,} more, which to_csv writes."] if len(rows) > len(shown) else []
        return Table([*map(str, header)], shown, rest if rows else ["No answer flipped."])

    def records(self) -> Records:
        rows = [
            (name, a.task, a.number, "lost" if a.lost else "gained", a.question, a.expected, a.original, a.variant)
            for name, a in self.answers
        ]
        return [("model", "task", "number", "change", "question", "expected", "original", "variant"), *rows]


@stored("TaskScores")
@dataclass(frozen=True, repr=False, eq=False)
class TaskScores(ByVariant[tuple[TaskScore, ...]]):
    """For each variant, a `TaskScore` for each task. No question is counted in two of them."""

    protocol: str
    notices: tuple[str, ...] = ()

    def changes(self, *variants: str) -> ChangedAnswers:
        """The questions to read: those whose answers flipped, for these variants or for all."""
        return ChangedAnswers(
            tuple((name, answer) for name in variants or self for score in self[name] for answer in score.changed)
        )

    def table(self) -> Table:
        header = ("model", "task", "metric", "questions", "original", "variant", "lost", "gained", "p")
        rows = [
            (name, f"{group} / {score.task}" if group else score.task, *_figures(score))
            for name in self
            for group, score in _every(self[name])
        ]
        return Table(header, rows, [HOW_TO_READ, f"{self.protocol}.", *self.notices])

    def records(self) -> Records:
        figures = ("task", "metric", "questions", "original", "variant", "lost", "gained", "p_value")
        rows = [
            (name, group, *(getattr(score, figure) for figure in figures), self.protocol)
            for name in self
            for group, score in _every(self[name])
        ]
        return [("model", "group", *figures, "protocol"), *rows]

    def to_html(self) -> str:
        folded = (
            f"<details><summary>Changed answers of {escape(name)}</summary>{changes.to_html()}</details>"
            for name in self
            if (changes := self.changes(name)).answers
        )
        return self.table().html() + "".join(folded)


def _every(scores: tuple[TaskScore, ...], group: str = "") -> Iterator[tuple[str, TaskScore]]:
    """By every metric, each with the name of the group that it is a part of."""
    for score in scores:
        yield from ((group, each) for each in (score, *score.others))
        yield from _every(score.parts, score.task)


def _figures(score: TaskScore) -> tuple[str, ...]:
    metric = score.metric if score.higher_is_better else f"{score.metric} (lower is better)"
    if (p := score.p_value) is None:
        return metric, f"{score.questions:,}", f"{score.original:.5g}", f"{score.variant:.5g}", "", "", ""
    flips = f"{score.lost:,}", f"{score.gained:,}", "<0.001" if p < 0.001 else f"{p:.3f}"
    return metric, f"{score.questions:,}", f"{score.original:.1%}", f"{score.variant:.1%}", *flips


def _brief(text: str) -> str:
    """One line. It is cut in the middle, since a question often comes after a long passage."""
    line, half = " ".join(text.split()), LONGEST_CELL // 2
    return line if len(line) <= LONGEST_CELL else f"{line[: half - 1]}…{line[-half:]}"
