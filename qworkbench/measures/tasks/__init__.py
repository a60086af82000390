"""Put lm-eval's tasks to the original and its variants, and count the answers that flip each way."""

from dataclasses import replace
from typing import TYPE_CHECKING
from zlib import crc32

from qworkbench.core.display import ORIGINAL
from qworkbench.core.errors import SettingError, some, switch, whole_number
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.chats import has_template
from qworkbench.measures.common.measure import BAR, measure
from qworkbench.measures.tasks.isolation import isolated
from qworkbench.measures.tasks.loading import Folder, Tasks, TaskSet, load_task_sets
from qworkbench.measures.tasks.pairing import Pairing
from qworkbench.measures.tasks.results import TaskScore, TaskScores
from qworkbench.measures.tasks.running import Marks, run_task_set
from qworkbench.models.fingerprint import checksum

if TYPE_CHECKING:
    from qworkbench.study import Study
    from qworkbench.study.variant import Variant

__all__ = ["TaskScore", "TaskScores", "check_tasks", "tasks"]


def check_tasks(tasks: Tasks, include_path: Folder = None) -> None:
    """Raise whatever would stop these tasks from loading. It fetches their data sets, and runs no model."""
    load_task_sets(tasks, include_path)


@measure("Tasks", order=8, needs_variant=True, reused=True, exact=True)
def tasks(
    study: "Study",
    *variants: "Variant | str",
    tasks: Tasks,
    include_path: Folder = None,
    limit: int | None = None,
    fewshot: int | None = None,
    chat_template: bool = False,
    batch_size: int = 1,
    progress: OnProgress = BAR,
) -> TaskScores:
    """lm-eval's tasks, with the answers that each variant lost and gained. It needs the `tasks` extra.

    tasks: names of tasks, groups or tags, or paths of task YAML files, in a list or with commas between them.
    include_path: a folder of your own task files, which can then be named.
    limit: ask only the first so many questions of each task.
    fewshot: how many solved examples come before each question. By default, the task says.
    chat_template: put each question through the model's chat template.
    """
    limit = None if limit is None else whole_number("limit", limit, 1)
    fewshot = None if fewshot is None else whole_number("fewshot", fewshot, 0)
    whole_number("batch_size", batch_size, 1)
    chosen, models = study.chosen(variants), study.models(variants)
    for name, loaded in models.items() if switch("chat_template", chat_template) else ():
        if not has_template(loaded.tokenizer):
            raise SettingError(f"The model {name} has no chat template.", "Leave out chat_template.")
    task_sets = load_task_sets(tasks, include_path, fewshot)
    template = study.tokenizer.chat_template if chat_template else None
    with isolated():  # a task's own code prepares its questions
        keys = {task_set.name: ascii((task_set.digest(limit), limit, template)) for task_set in task_sets}
    result = TaskScores({}, {}, _protocol(keys, limit, fewshot, chat_template))

    def marks_of(name: str, task_set: TaskSet) -> Marks:
        def tick(done: int, total: int) -> None:
            progress(Progress(f"{task_set.name}: {name}", done, total, "requests", result))

        return run_task_set(task_set, name, models[name], limit, chat_template, batch_size, tick)

    known = study.known("tasks", lambda earlier: earlier.protocol == result.protocol, chosen)
    old = (each for _, each in study.earlier("tasks", known) if each.protocol == result.protocol)
    notices = [notice for each in old for notice in each.notices]
    if fewshot and (
        bare := [n for e in task_sets for n, task in e.tasks.items() if not task.get_config("num_fewshot")]
    ):
        notices.append(f"No examples are given in {some(bare)}, whose own num_fewshot is 0.")
    weights = checksum(study.model)
    originals = study.cache.get(Marks, {}).get(weights, {})
    study.cache[Marks] = {weights: originals}
    for name in chosen:
        scores = list(known.get(name, ()))
        for task_set in task_sets if name not in known else ():
            if (key := keys[task_set.name]) not in originals:
                originals[key] = marks_of(ORIGINAL, task_set)
            pairing = Pairing(task_set, originals[key], marks_of(name, task_set))
            with isolated():
                scores += pairing.scores()
            notices += pairing.original.notices + pairing.variant.notices
        result = result.with_entries({**result, name: tuple(scores)}, study.colours)
        result = replace(result, notices=tuple(dict.fromkeys(notices)))
    return result


def _protocol(keys: dict[str, str], limit: int | None, fewshot: int | None, chat_template: bool) -> str:
    parts = [f"lm-eval on {some([*keys], 6)} (hash {crc32(ascii(keys).encode()):08x})"]
    parts += [] if limit is None else [f"up to {limit:,} questions of each task"]
    parts += [] if fewshot is None else [f"{fewshot}-shot"]
    return ", ".join([*parts, *["with the chat template"] * chat_template])
