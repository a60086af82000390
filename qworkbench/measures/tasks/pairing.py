"""Set a variant's marks beside the original's, question by question.

Two accuracies can be equal while many answers differ, since losses and gains cancel. Pairing shows both.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qworkbench.core.errors import SettingError
from qworkbench.measures.tasks.loading import TaskSet
from qworkbench.measures.tasks.reading import answer_of, question_of
from qworkbench.measures.tasks.results import ChangedAnswer, TaskScore
from qworkbench.measures.tasks.running import Marks, Metric


@dataclass(frozen=True)
class Pairing:
    task_set: TaskSet
    original: Marks
    variant: Marks

    def scores(self) -> Iterator[TaskScore]:
        """A group that the harness aggregates is one score, with its tasks as parts. Any other is just its tasks."""
        for name in [self.task_set.name] if self.task_set.name in self.task_set.groups else self.task_set.tasks:
            yield from self._scores_of(name)

    def _scores_of(self, name: str) -> Iterator[TaskScore]:
        metrics = [each for each in self.original.totals.get(name, ()) if each in self.variant.totals[name]]
        if name in self.task_set.groups:
            group = self.task_set.groups[name]
            parts = tuple(score for child in group.child_names for score in self._scores_of(child))
            tasks = [task.task_name for task in group.get_all_tasks()]
            yield from [replace(self._by_every_metric(name, tasks, metrics), parts=parts)] if metrics else parts
        elif metrics:
            yield self._by_every_metric(name, [name], metrics)
        else:
            raise SettingError(f"The task {name} gives no figure to compare.", "Give it a metric in metric_list.")

    def _by_every_metric(self, name: str, tasks: Sequence[str], metrics: Sequence[Metric]) -> TaskScore:
        """The first metric that is right or wrong leads. The original decides, so it is the same for every variant."""
        ordered = sorted(metrics, key=lambda metric: not _is_right_or_wrong(self.original, tasks, metric))
        first, *others = (self._score(name, tasks, metric) for metric in ordered)
        return replace(first, others=tuple(others))

    def _score(self, name: str, tasks: Sequence[str], metric: Metric) -> TaskScore:
        rising = self.original.higher_is_better.get(name, {}).get(metric[0]) is not False
        paired = all(_is_right_or_wrong(marks, tasks, metric) for marks in (self.original, self.variant))
        return TaskScore(
            task=name,
            metric=metric[0] if metric[1] == "none" else ",".join(metric),
            questions=sum(len(self.original.questions[task].get(metric, ())) for task in tasks),
            original=self.original.totals[name][metric],
            variant=self.variant.totals[name][metric],
            right_or_wrong=paired,
            higher_is_better=rising,
            changed=tuple(each for task in tasks if paired for each in self._changed(task, metric, right=int(rising))),
        )

    def _changed(self, name: str, metric: Metric, right: int) -> Iterator[ChangedAnswer]:
        task, after = self.task_set.tasks[name], self.variant.questions[name].get(metric, {})
        for number, old in self.original.questions[name].get(metric, {}).items():
            if (new := after.get(number)) and new.value != old.value:
                question, expected = question_of(task, old.document)
                original, variant = (answer_of(task, each.document, metric[0], each.replies) for each in (old, new))
                yield ChangedAnswer(name, number, question, expected, original, variant, lost=old.value == right)


def _is_right_or_wrong(marks: Marks, tasks: Sequence[str], metric: Metric) -> bool:
    values: set[Any] = {mark.value for task in tasks for mark in marks.questions[task].get(metric, {}).values()}
    return values <= {0, 1}
