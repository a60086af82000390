"""Time a model as it reads a prompt and writes a fixed number of tokens."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import cycle, islice
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from qworkbench.core.csv_files import Records
from qworkbench.core.display import ORIGINAL, ByVariant, Plotted, Table, size
from qworkbench.core.errors import SettingError, whole_number
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.core.record import stored
from qworkbench.data.builtin import read_builtin
from qworkbench.data.tokens import encode
from qworkbench.hardware.attention import fused_attention
from qworkbench.hardware.devices import dtype_name, explaining_memory_errors
from qworkbench.inference.decoder import without_defaults
from qworkbench.inference.engine import Engine
from qworkbench.inference.generation import Sampling
from qworkbench.inference.request import Request
from qworkbench.measures.common.measure import BAR, measure
from qworkbench.measures.common.memory import most_added_by, tensor_bytes
from qworkbench.measures.common.workloads import DEFAULT_PAIR, Workload, workloads
from qworkbench.measures.plots.marks import named_bars
from qworkbench.measures.plots.theme import Figure, Sheet, colour
from qworkbench.models.finite import non_finite_error
from qworkbench.models.loaded import LoadedModel

if TYPE_CHECKING:
    from qworkbench.study import Study
    from qworkbench.study.variant import Variant


TOKENS_BETWEEN_REPORTS = 16
BAR_HEIGHT = 34
# The figure, its title, how it is printed, and its share of the width.
CHARTS = (
    ("decode_tokens_per_s", "<b>Tokens a second</b>: {workload}", ",.1f", (0, 0.42)),
    ("first_token_ms", "<b>First token</b>, in ms", ",.0f", (0.47, 0.71)),
    ("peak_memory_gb", "<b>Peak memory</b>, in GB", ".2f", (0.76, 1)),
)

stored("Workload")(Workload)  # here, since the reader of records needs torch


@stored("Timing")
@dataclass(frozen=True)
class Timing:
    """One model on one workload. The tuples have a figure for each trial.

    first_seconds: until the first token, so mostly reading the prompt. next_seconds: for each token after it.
    peak_bytes: the model's own tensors, and the most that running it added.
    load_seconds: None for a model that no checkpoint holds.
    """

    workload: Workload
    first_seconds: tuple[float, ...]
    next_seconds: tuple[float, ...]
    peak_bytes: int
    load_seconds: float | None
    path: str

    @property
    def first_token_ms(self) -> float:
        """The mean over the trials."""
        return 1000 * fmean(self.first_seconds)

    @property
    def decode_tokens_per_s(self) -> float:
        """Over the whole batch."""
        return self.workload.batch_size / fmean(self.next_seconds)

    @property
    def peak_memory_gb(self) -> float:
        """`peak_bytes`, in units of 10⁹."""
        return self.peak_bytes / 1e9

    def figures(self) -> dict[str, Any]:
        """The workload and its figures, as one row."""
        names = ("first_token_ms", "decode_tokens_per_s", "peak_memory_gb", "load_seconds", "path")
        return {**asdict(self.workload), **{name: getattr(self, name) for name in names}}

    @property
    def decode_range(self) -> tuple[float, float]:
        """The rates of the slowest trial and the fastest."""
        return self.workload.batch_size / max(self.next_seconds), self.workload.batch_size / min(self.next_seconds)


@stored("Speeds")
@dataclass(frozen=True, repr=False, eq=False)
class Speeds(ByVariant[tuple[Timing, ...]], Plotted):
    """For each model, a `Timing` for each workload. `method` says how they were taken."""

    method: str = ""
    notices: tuple[str, ...] = ()

    def speed_up(self, timing: Timing) -> float | None:
        """Its decoding rate as a multiple of the original's on the same workload."""
        alike = (own for own in self.entries.get(ORIGINAL, ()) if own.workload == timing.workload)
        return next((timing.decode_tokens_per_s / own.decode_tokens_per_s for own in alike), None)

    def table(self) -> Table:
        def rate(name: str, timing: Timing) -> str:
            ratio = None if name == ORIGINAL else self.speed_up(timing)
            return f"{timing.decode_tokens_per_s:.1f}" + (f" ({ratio:.1f}×)" if ratio else "")

        rows = [
            (
                name,
                str(timing.workload),
                f"{timing.first_token_ms:,.0f} ms",
                rate(name, timing),
                "–" if timing.load_seconds is None else f"{timing.load_seconds:.1f} s",
                size(timing.peak_bytes),
                timing.path,
            )
            for name, timings in self.items()
            for timing in timings
        ]
        header = ("model", "tokens", "first token", "tokens/s", "load", "peak memory", "path")
        return Table(header, rows, [self.method, *self.notices])

    def records(self) -> Records:
        rows = [{"model": name, **timing.figures()} for name, timings in self.items() for timing in timings]
        return [tuple(rows[0]), *(tuple(row.values()) for row in rows)]

    @property
    def protocol(self) -> str:
        """What results must share to be compared: the workloads, and how they were timed."""
        return f"{'; '.join(dict.fromkeys(str(t.workload) for own in self.values() for t in own))}. {self.method}"

    def figure(self) -> Figure:
        workloads = list(dict.fromkeys(timing.workload for timings in self.values() for timing in timings))
        sheet = Sheet([BAR_HEIGHT * len(self.colours) + 8] * len(workloads), [50] * (len(workloads) - 1))
        for row, workload in enumerate(workloads):
            timings = {name: timing for name, own in self.items() for timing in own if timing.workload == workload}
            hues = [colour(self.colours[name]) for name in timings]
            ranges = ["trials from {:,.1f} to {:,.1f}".format(*timing.decode_range) for timing in timings.values()]
            for figure, title, digits, span in CHARTS:
                values, first = {name: getattr(timing, figure) for name, timing in timings.items()}, span[0] == 0
                heading, hovers = title.format(workload=workload), ranges if first else None
                named_bars(sheet, heading, values, hues, digits, row=row, span=span, named=first, hovers=hovers)
        return sheet.figure(showlegend=False, dragmode=False, bottom=10)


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


@measure("Speed", order=3)
def speed(
    study: "Study",
    *variants: "Variant | str",
    pairs: str | Sequence[str] = DEFAULT_PAIR,
    batch_sizes: int | Sequence[int] = 1,
    beams: int = 1,
    warm_up: int = Schedule.warm_up,
    trials: int = Schedule.trials,
    progress: OnProgress = BAR,
) -> Speeds:
    """First-token latency, decoding rate, load time and peak memory. A pair is tokens in and out."""
    schedule, chosen, notices = (
        Schedule(workloads(pairs, batch_sizes, beams), warm_up, trials),
        study.chosen(variants),
        [],
    )
    schedule.check(study.summary.name, study.original.context)
    for done, variant in enumerate(chosen.values()):
        progress(Progress("Saving and loading", done, len(chosen), "variants"))
        with study.original_on_disk():
            notices += variant.time_loading()
    models = study.models(variants)
    speeds = Speeds(
        {}, {name: study.colours[name] for name in models}, schedule.describe(study.original), tuple(notices)
    )
    each = len(schedule.workloads) * schedule.runs
    for index, (name, loaded) in enumerate(models.items()):

        def tick(runs: float, before: int = index * each) -> None:
            progress(Progress("Timing", before + runs, len(models) * each, "runs", speeds if speeds else None))  # noqa: B023

        for timing in time_model(name, loaded, schedule, tick):
            speeds = replace(speeds, entries={**speeds.entries, name: (*speeds.get(name, ()), timing)})
    return speeds


def time_model(name: str, loaded: LoadedModel, schedule: Schedule, tick: Callable[[float], None]) -> Iterator[Timing]:
    """`tick` is told how many runs are done, and may raise to stop the work."""
    schedule.check(name, loaded.context)
    for index, workload in enumerate(schedule.workloads):
        with explaining_memory_errors("Give shorter pairs, a smaller batch or fewer beams."):
            yield _time_workload(name, loaded, workload, schedule, index * schedule.runs, tick)


def _time_workload(
    name: str, loaded: LoadedModel, workload: Workload, schedule: Schedule, done: int, tick: Callable[[float], None]
) -> Timing:
    text = read_builtin(False)[: 16 * workload.prompt_tokens]
    prompt = list(islice(cycle(encode(loaded, text)), workload.prompt_tokens))

    def run(workload: Workload = workload, counts: int = 1) -> _Clock:
        nonlocal done
        clock = _Clock(lambda tokens: tick(done + counts * tokens / workload.new_tokens))
        _write(name, loaded, prompt, workload, clock)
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


class _Clock:
    """`times` has the start, and then when each token was known, for which the device has to have finished."""

    def __init__(self, tick: Callable[[int], None]) -> None:
        self.times: list[float] = []
        self.path = "stock"
        self._tick = tick

    def note(self) -> None:
        self.times.append(time.perf_counter())

    def count_token(self) -> None:
        self.note()
        if len(self.times) % TOKENS_BETWEEN_REPORTS == 0:
            self._tick(len(self.times) - 1)


def _write(name: str, loaded: LoadedModel, prompt: list[int], workload: Workload, clock: _Clock) -> None:
    """With no stop token, every sequence comes to its full length."""
    with Engine(loaded, most=workload.batch_size, name=name) as engine:
        # The stock decoder takes sequences in turn, where `generate` takes them together.
        if workload.beams == 1 and (engine.decoder.path != "stock" or workload.batch_size == 1):
            requests = [engine.add(Request(prompt, Sampling(workload.new_tokens))) for _ in range(workload.batch_size)]
            clock.note()
            while engine:
                engine.step_or_raise()
                if len({len(request.ids) for request in requests}) > 1:
                    raise MemoryError("the caches of the whole batch do not fit")
                if len(requests[0].written) == len(clock.times):
                    clock.count_token()
            clock.path = requests[0].path
            return

    def counting(ids: Tensor, logits: Tensor) -> Tensor:
        if not logits.max().isfinite():
            raise non_finite_error(name, loaded.model, ids)
        clock.count_token()
        return logits

    model = without_defaults(loaded.model, stops=())
    ids = torch.tensor([prompt] * workload.batch_size, device=model.device)
    clock.note()
    with fused_attention(model.device, model.dtype):
        model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=workload.new_tokens,
            num_beams=workload.beams,
            logits_processor=LogitsProcessorList([counting]),
            use_cache=True,
        )
