"""Find lm-eval's tasks by name or by file, load their questions, and refuse those that cannot be run."""

import hashlib
import inspect
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from qworkbench.core.errors import QWorkbenchError, SettingError, TextError, choices, first_line
from qworkbench.core.files import expanded
from qworkbench.inference.harness import require_harness
from qworkbench.measures.tasks.isolation import isolated

Tasks = str | PathLike[str] | Iterable[str | PathLike[str]]
Folder = str | PathLike[str] | None
Index = dict[str, Any]  # the harness's entry for each task, group and tag, by name

TASK_FILES = (".yaml", ".yml")
MEND_THE_FILE = "Check it against lm-eval's guide to task files."


@dataclass(frozen=True)
class TaskSet:
    """What one name stands for: a task, or all those of a group or a tag. Both hold the harness's objects, by name."""

    name: str
    tasks: Mapping[str, Any]
    groups: Mapping[str, Any]

    def digest(self, limit: int | None) -> str:
        """A hash of the settings and the questions, so that an edited file is not taken for the old one."""
        digest = hashlib.sha256()
        for name, group in self.groups.items():
            digest.update(_written([name, group.child_names, group.aggregate_metric_list]))
        for task in self.tasks.values():
            settings = {k: v for k, v in task.dump_config().items() if k not in ("metadata", "dataset_kwargs")}
            examples = task.fewshot_docs() if task.get_config("num_fewshot") else ()
            for each in chain([settings], islice(task.eval_docs, limit), examples or ()):
                digest.update(_written(each))
        return digest.hexdigest()


def load_task_sets(tasks: Tasks, include_path: Folder, fewshot: int | None = None) -> list[TaskSet]:
    require_harness()
    asked, folder = _listed(tasks), _folder(include_path)
    with isolated():
        from lm_eval.tasks import TaskManager

        manager = TaskManager(include_path=folder, include_defaults=False)
        index = manager.task_index
        names = [_add_file(expanded(each), index) if each.lower().endswith(TASK_FILES) else each for each in asked]
        for name in names:
            _check_entry(name, index, folder)
        task_sets = [_loaded(name, manager) for name in dict.fromkeys(names)]
    _check_apart(task_sets)
    for task in (task for task_set in task_sets for task in task_set.tasks.values()):
        own = task.get_config("num_fewshot")  # as in the harness, a task that asks for no examples never gets any
        task.set_config("num_fewshot", (own or 0) if fewshot is None or own == 0 else fewshot)
    return task_sets


def _listed(tasks: Tasks) -> list[str]:
    given: list[Any] = [*tasks] if isinstance(tasks, Iterable) and not isinstance(tasks, str) else [tasks]
    names: list[str] = []
    if all(isinstance(each, str | PathLike) for each in given):
        for text in map(fspath, given):
            whole = text.lower().endswith(TASK_FILES) and expanded(text).is_file()  # a path may hold a comma
            names += [text] if whole else [name.strip() for name in text.split(",") if name.strip()]
    if not names:
        raise SettingError(f"tasks cannot be {tasks!r}.", "Give names such as 'arc_easy,piqa', or a task's YAML file.")
    return names


def _folder(include_path: Folder) -> Path | None:
    if include_path is None:
        return None
    if not isinstance(include_path, str | PathLike) or not expanded(include_path).is_dir():
        raise SettingError(f"There is no folder {include_path}.", "Give as include_path a folder of task YAML files.")
    return expanded(include_path)


def _read(file: Path) -> dict[str, Any]:
    """A task file's settings. None of its Python is run yet."""
    from lm_eval.tasks.manager import load_yaml

    try:
        settings = load_yaml(file, resolve_func=False)
    except OSError as error:
        raise SettingError(f"Cannot read {error.filename}: {error.strerror}.", "Check its path.") from error
    except Exception as error:
        raise SettingError(f"{file} is not a task file: {' '.join(str(error).split())}.", MEND_THE_FILE) from error
    if not isinstance(settings.get("group", settings.get("task")), str):
        raise SettingError(f"{file} names no task.", "Add a line such as `task: my_task`, or `group: my_group`.")
    return settings


def _add_file(file: Path, index: Index) -> str:
    """Returns the name of its task. A group's tasks may be in the files beside it."""
    from lm_eval.tasks.manager import TaskIndex

    settings = _read(file)
    name: str = settings.get("group") or settings["task"]
    index.pop(name, None)
    TaskIndex.process_cfg(settings, file, index)
    for other in sorted(file.parent.glob("*.yaml")) if "group" in settings else ():
        with suppress(SettingError):
            TaskIndex.process_cfg(_read(other), other, index)
    return name


@cache
def _built_in() -> Index:
    """The harness has thousands of task files, so they are read only once a name is not among the user's."""
    from lm_eval.tasks import TaskManager

    return TaskManager().task_index


def _entry(name: str, index: Index) -> Any:
    if name not in index:
        index |= _built_in() | index
    return index.get(name)


def _check_entry(name: str, index: Index, folder: Path | None, within: tuple[str, ...] = ()) -> None:
    """Before anything is loaded, since a task's Python runs as it is imported."""
    if name in within:
        raise SettingError(f"The group {name} holds itself.", "Take it out of its own list of tasks.")
    if (entry := _entry(name, index)) is None:
        for file in folder.rglob("*.yaml") if folder else ():  # the harness passes over a file that it cannot read
            if file.stem == name or name.encode() in file.read_bytes().split():
                _read(file)
        where = f", which the group {within[-1]} lists" if within else ""
        remedy = f"{choices(name, index)} For a task of your own, give its YAML file, or its folder as include_path."
        raise SettingError(f"There is no task {name!r}{where}.", remedy)
    if entry.cfg and entry.cfg.get("unsafe_code"):
        raise _unsafe(name)
    for member in _members(entry.cfg, index) if entry.cfg else sorted(entry.tags):
        _check_entry(member, index, folder, (*within, name))


def _members(settings: Mapping[str, Any], index: Index) -> Iterator[str]:
    """The names that a group refers to. It may also define tasks and groups in place."""
    for member in settings["task"] if isinstance(settings.get("task"), list) else ():
        if not isinstance(member, dict):
            yield str(member)
        elif _entry(name := str(member.get("group", member.get("task"))), index):
            yield name
        else:
            yield from _members(member, index)


def _unsafe(name: str) -> SettingError:
    return SettingError(
        f"The task {name} runs code that the model writes, and is marked as unsafe.",
        "In a sandbox, give variant.lm_eval() to lm_eval.simple_evaluate with confirm_run_unsafe_code=True.",
    )


def _loaded(name: str, manager: Any) -> TaskSet:
    try:
        found = manager.load([name])
    except Exception as error:
        raise _not_loaded(name, error) from error
    if not found["tasks"]:
        raise SettingError(f"The group {name} has no tasks.", "List them under `task:`.")
    for each, task in found["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False):
            raise _unsafe(each)
        if getattr(task, "MULTIMODAL", False):
            raise SettingError(f"The task {each} has images or sound.", "Choose a task that has only text.")
    return TaskSet(name, found["tasks"], found["groups"])


def _not_loaded(name: str, error: Exception) -> QWorkbenchError:
    if isinstance(error, OSError):  # as are the errors of the network, and of a data set that is not found
        return TextError(
            f"The data set of the task {name} cannot be reached: {first_line(error)}.",
            "One on the hub needs the network, and `hf auth login` if it is gated. "
            "A local file's path starts from the working folder.",
        )
    remedy = "Install the package that it needs." if isinstance(error, ImportError) else MEND_THE_FILE
    return SettingError(f"The task {name} cannot be loaded ({type(error).__name__}: {first_line(error)}).", remedy)


def _check_apart(task_sets: Sequence[TaskSet]) -> None:
    seen: dict[str, str] = {}
    for task_set in task_sets:
        for name in task_set.tasks:
            if (other := seen.setdefault(name, task_set.name)) != task_set.name:
                raise SettingError(f"The task {name} is in both {other} and {task_set.name}.", "Leave one of them out.")


def _written(value: Any) -> bytes:
    def plain(thing: Any) -> str:
        """A function's own `repr` holds its address, which differs from run to run."""
        with suppress(OSError, TypeError):
            return inspect.getsource(thing)
        return repr(thing)

    return json.dumps(value, default=plain).encode()
