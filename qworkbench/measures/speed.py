"""Time a model as it reads a prompt and writes a fixed number of tokens."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from qworkbench.core.errors import SettingError, whole_number
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.builtin import read_builtin
from qworkbench.data.tokens import encode
from qworkbench.hardware.devices import dtype_name, explaining_memory_errors
from qworkbench.inference.decoder import without_defaults
from qworkbench.inference.decoder_choice import borrowed_decoder
from qworkbench.inference.generation import BadLogits, Sampler, Sampling
from qworkbench.measures.memory import most_added_by, tensor_bytes
from qworkbench.models.finite import non_finite_error
from qworkbench.models.loaded import LoadedModel
from qworkbench.results.speed import Speeds, Timing, Workload

TOKENS_BETWEEN_REPORTS = 16


@dataclass(frozen=True)
class Schedule:
    """Each workload is run `warm_up` times untimed, and then `trials` times."""

    workloads: Sequence[Workload]
    warm_up: int = 1
    trials: int = 3

    def __post_init__(self) -> None:
        whole_number("warm_up", self.warm_up, 0)
        whole_number("trials", self.trials, 1)

    @property
    def runs(self) -> int:
        """For each workload. Memory is watched in a warm-up, or else in one more run after the trials."""
        return max(self.warm_up, 1) + self.trials

    def check(self, name: str, context: int | None) -> None:
        for workload in self.workloads:
            if context and workload.prompt_tokens + workload.new_tokens > context:
                raise SettingError(
                    f"The pair {workload.pair} is longer than the {context} tokens that {name} reads.",
                    "Give a shorter pair.",
                )

    def describe(self, loaded: LoadedModel) -> str:
        device = loaded.model.device
        threads = f" (threads: {torch.get_num_threads()})" if device.type == "cpu" else ""
        return (
            f"On {device}{threads}, in {dtype_name(loaded.model.dtype)}. The output's length is forced. "
            f"Runs: {self.warm_up} to warm up, and {self.trials} timed and averaged."
        )


def measure_speeds(
    models: Mapping[str, LoadedModel],
    schedule: Schedule,
    colours: Mapping[str, int],
    notices: Sequence[str],
    report: OnProgress,
) -> Speeds:
    method = schedule.describe(next(iter(models.values())))
    speeds = Speeds({}, {name: colours.get(name, 0) for name in models}, method, tuple(notices))
    each = len(schedule.workloads) * schedule.runs
    for index, (name, loaded) in enumerate(models.items()):

        def tick(runs: float, before: int = index * each) -> None:
            report(Progress("Timing", before + runs, len(models) * each, "runs", speeds if speeds else None))  # noqa: B023

        for timing in time_model(name, loaded, schedule, tick):
            speeds = replace(speeds, entries={**speeds.entries, name: (*speeds.get(name, ()), timing)})
    return speeds


def time_model(name: str, loaded: LoadedModel, schedule: Schedule, tick: Callable[[float], None]) -> Iterator[Timing]:
    """`tick` is told how many runs are done, and may raise to stop the work."""
    schedule.check(name, loaded.context)
    for index, workload in enumerate(schedule.workloads):
        try:
            with explaining_memory_errors("Give shorter pairs, a smaller batch or fewer beams."):
                yield _time_workload(loaded, workload, schedule, index * schedule.runs, tick)
        except BadLogits as bad:
            raise non_finite_error(name, loaded.model, bad.args[0]) from None


def _time_workload(
    loaded: LoadedModel, workload: Workload, schedule: Schedule, done: int, tick: Callable[[float], None]
) -> Timing:
    text = read_builtin(False)[: 16 * workload.prompt_tokens]
    prompt = list(islice(cycle(encode(loaded, text)), workload.prompt_tokens))

    def run(workload: Workload = workload, counts: int = 1) -> _Clock:
        nonlocal done
        clock = _Clock(lambda tokens: tick(done + counts * tokens / workload.new_tokens))
        _write(loaded, prompt, workload, clock)
        done += counts
        tick(done)
        return clock

    def added_memory() -> int:
        loaded.kept.clear()  # so that its cache is made again, and counted
        return most_added_by(run, loaded.model.device)

    run(replace(workload, new_tokens=2), counts=0)  # compiles kernels, which is neither a time nor a size of the model
    added = added_memory() if schedule.warm_up else None
    clocks = [run() for _ in range(max(schedule.warm_up - 1, 0) + schedule.trials)][-schedule.trials :]
    return Timing(
        workload,
        first_seconds=tuple(clock.times[1] - clock.times[0] for clock in clocks),
        next_seconds=tuple((clock.times[-1] - clock.times[1]) / (workload.new_tokens - 1) for clock in clocks),
        peak_bytes=tensor_bytes(loaded.model) + (added_memory() if added is None else added),
        load_seconds=loaded.load_seconds,
        path=clocks[0].path,
    )


class _Clock(Sampler):
    """`times` has the start, and then when each token's logits were ready. Checking them waits for the device."""

    def __init__(self, tick: Callable[[int], None]) -> None:
        super().__init__(Sampling())
        self.times: list[float] = []
        self.path = "stock"
        self._tick = tick

    def note(self) -> None:
        self.times.append(time.perf_counter())

    def __call__(self, ids: Any, logits: Tensor) -> Tensor:
        scores = super().__call__(ids, logits)
        self.note()
        if len(self.times) % TOKENS_BETWEEN_REPORTS == 0:
            self._tick(len(self.times) - 1)
        return scores


def _write(loaded: LoadedModel, prompt: list[int], workload: Workload, clock: _Clock) -> None:
    """With no stop token, every sequence comes to its full length."""
    if workload.batch_size == workload.beams == 1:
        with borrowed_decoder(loaded, len(prompt) + workload.new_tokens) as decoder:
            clock.path = decoder.path
            clock.note()
            decoder.extend(prompt, workload.new_tokens, clock, stops=())
        return
    model = without_defaults(loaded.model, stops=())
    ids = torch.tensor([prompt] * workload.batch_size, device=model.device)
    clock.note()
    model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=workload.new_tokens,
        num_beams=workload.beams,
        logits_processor=LogitsProcessorList([clock]),
        use_cache=True,
    )
