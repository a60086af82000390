"""Have lm-eval put a set of tasks to one model, and keep what it marked: question by question, and in all."""

import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np

from qworkbench.core.errors import Cancelled, QWorkbenchError, SettingError, first_line
from qworkbench.hardware.devices import explaining_memory_errors
from qworkbench.inference.harness import harness_model
from qworkbench.measures.tasks.isolation import SEED, isolated
from qworkbench.measures.tasks.loading import TaskSet
from qworkbench.models.finite import non_finite_error
from qworkbench.models.loaded import LoadedModel

Metric = tuple[str, str]  # its name, and that of the filter that the model's replies went through


@dataclass(frozen=True)
class Mark:
    """A metric's value for one question, if that is one number, with the data set's row and the model's replies."""

    value: float | None
    document: Any
    replies: Any


@dataclass(frozen=True)
class Marks:
    """One model's results, by task and metric. `totals` also has each group that the harness aggregates."""

    totals: Mapping[str, Mapping[Metric, float]]
    questions: Mapping[str, Mapping[Metric, Mapping[int, Mark]]]
    higher_is_better: Mapping[str, Mapping[str, bool | None]]
    notices: tuple[str, ...]


def run_task_set(
    task_set: TaskSet,
    name: str,
    loaded: LoadedModel,
    limit: int | None,
    chat_template: bool,
    batch_size: int,
    tick: Callable[[int, int], None],
) -> Marks:
    """`tick(done, total)` counts the harness's requests. It is called after each forward pass, and may stop the run."""
    from lm_eval.evaluator import evaluate

    model, stdout, done, total = harness_model(replace(loaded, name=name), batch_size), sys.stdout, 0, 0

    def answered(*request: Any) -> None:
        nonlocal done
        done += 1

    def passed(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if output.logits[:, -1].isnan().any():  # the harness would take that for the first choice
            raise non_finite_error(name, loaded.model, args[0] if args else kwargs["input_ids"])
        report()

    def report() -> None:
        nonlocal total
        total = total or sum(request.repeats for task in task_set.tasks.values() for request in task.instances)
        with redirect_stdout(stdout):
            tick(done, total)

    model.on_step = report
    model.set_cache_hook(SimpleNamespace(add_partial=answered))
    model.model.register_forward_hook(passed, with_kwargs=True)
    for task in task_set.tasks.values():
        task.set_fewshot_seed(SEED)  # so that every model sees the same examples
    try:
        with isolated() as warnings, explaining_memory_errors("Lower batch_size or fewshot."):
            # `simple_evaluate` would load the tasks again for each model, and spend seconds describing the machine.
            found = evaluate(
                lm=model,
                task_dict={"tasks": task_set.tasks, "groups": task_set.groups},
                limit=limit,
                bootstrap_iters=0,
                apply_chat_template=chat_template,
                fewshot_as_multiturn=True,
            )
    except (Cancelled, QWorkbenchError):
        raise
    except Exception as error:
        cause = f"lm-eval could not run {task_set.name} on {name} ({type(error).__name__}: {first_line(error)})."
        raise SettingError(cause, "Check the task's file, and that it suits fewshot and the model.") from error
    tick(total, total)
    return Marks(
        {task: _totals(figures) for task, figures in found["results"].items()},
        {task: _questions(samples) for task, samples in found["samples"].items()},
        found["higher_is_better"],
        _notices(task_set.name, warnings),
    )


def _totals(figures: Mapping[str, Any]) -> dict[Metric, float]:
    """The harness's keys are as in "acc,none". Its standard errors are "N/A", as none was asked for."""
    parts = {key: key.partition(",") for key, value in figures.items() if "," in key and isinstance(value, Real)}
    return {(metric, filter_): float(figures[key]) for key, (metric, _, filter_) in parts.items()}


def _questions(samples: list[dict[str, Any]]) -> dict[Metric, dict[int, Mark]]:
    marks: dict[Metric, dict[int, Mark]] = {}
    for sample in samples:
        for metric in sample["metrics"]:
            value = float(sample[metric]) if isinstance(sample[metric], Real | np.bool_) else None
            mark = Mark(value, sample["doc"], sample["filtered_resps"])
            marks.setdefault((metric, sample["filter"]), {})[sample["doc_id"]] = mark
    return marks


def _notices(task_set: str, warnings: list[str]) -> tuple[str, ...]:
    """The harness may warn of every question, so only its first warning is passed on."""
    if not warnings:
        return ()
    times = f" {len(warnings):,} times, first" if len(warnings) > 1 else ""
    return (f"On {task_set}, lm-eval warned{times}: {first_line(Warning(warnings[0]))}.",)
