"""A job makes a variant one block at a time. The command line, the widgets and the tests all drive this."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qworkbench.core.display import size
from qworkbench.core.errors import Cancelled, SettingError, some, warn
from qworkbench.core.progress import OnProgress, Progress, reporting, silent
from qworkbench.core.record import stored
from qworkbench.data.calibration_set import Calibration
from qworkbench.data.evaluation import Evaluation
from qworkbench.formats.common.provenance import Provenance
from qworkbench.hardware.devices import explaining_memory_errors
from qworkbench.hardware.memory_maps import scratch_folder
from qworkbench.kernels.gpu.graphs import forget_graphs
from qworkbench.measures.layer_errors import ErrorMeter, LayerErrors
from qworkbench.methods.own import OwnSolver
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.offload import is_streamed
from qworkbench.models.structure.blocks import Structure
from qworkbench.pipeline.sequential import SequentialPipeline
from qworkbench.planning.memory import remedy
from qworkbench.planning.plan import Plan
from qworkbench.recipe import Recipe
from qworkbench.study.variant import Variant


@stored("UnfinishedJob")
@dataclass(frozen=True, eq=False)
class UnfinishedJob:
    """What it takes to start the same job again. `calibration` is the study's, as it was then."""

    id: str
    name: str
    recipe: Recipe
    calibration: Calibration | None
    overwrite: bool = False

    def would_make(self, recipe: Recipe, calibration: Calibration | None) -> bool:
        hashes = {each and each.hash for each in (self.calibration, calibration)}
        return self.recipe == recipe and (len(hashes) == 1 or not recipe.calibrated)


class Job:
    """Made by `Study.start`. To pause it, stop calling `step`: between steps nothing is held or hooked.

    `state` is "ready" between steps and "running" in one, and ends as "finished", "cancelled" or "failed".
    `blocks_done` counts up to `blocks`, and `variant` is None until then. `asked` is the recipe as it was given.
    """

    def __init__(
        self,
        *,
        name: str,
        asked: Recipe,
        colour: int,
        plan: Plan,
        calibration: Calibration | None,
        original: LoadedModel,
        structure: Structure,
        held_out: Callable[[], Evaluation],
        lock: AbstractContextManager[Any],
        on_finish: Callable[[Variant], Variant],
        spend: Callable[[OnProgress], Plan] | None = None,
        solver: OwnSolver | None = None,
        work_dir: Path | None = None,
        cache: dict[object, Any] | None = None,
        on_given_up: Callable[[], None] = lambda: None,
    ) -> None:
        self.name = name
        self.asked = asked
        self.plan = self._first_plan = plan
        self.state = "ready"
        self.blocks = len(structure.blocks)
        self.blocks_done = 0
        self.seconds = 0.0
        self.variant: Variant | None = None
        self._preparing_seconds = 0.0
        self._colour = colour
        self.calibration = calibration
        self._original = original
        self._structure = structure
        self._held_out = held_out
        self._lock = lock
        self._on_finish = on_finish
        self._on_given_up = on_given_up
        self._solver = solver
        self._cache = cache
        # A model that has to be streamed takes long, so its work is kept unasked. A function cannot be hashed.
        self._keeps_work = work_dir is not None
        self._work_dir = work_dir or (scratch_folder() if is_streamed(original.model) and not solver else None)
        self._resumed = 0
        self._cancel = threading.Event()
        self._spend = spend  # for a budget: it does the work that turns `plan` into one with every layer's width
        self._pipeline: SequentialPipeline | None = None if spend else self._new_pipeline()
        self._meter: ErrorMeter | None = None

    @property
    def seconds_left(self) -> float | None:
        """Estimated from the blocks so far; None before the first."""
        if (solved := self.blocks_done - self._resumed) <= 0:
            return None
        return (self.seconds - self._preparing_seconds) / solved * (self.blocks - self.blocks_done)

    def step(self, *, progress: OnProgress | None = None) -> bool:
        """Quantize the next block. Returns whether any is left."""
        with self._lock:
            if self.state == "finished":
                return False
            self._check_alive()
            self.state = "running"
            try:
                self._quantize_block(progress or silent)
            except BaseException as error:
                self._end("cancelled" if isinstance(error, Cancelled | KeyboardInterrupt) else "failed")
                if isinstance(error, Cancelled):  # a kernel that is shutting down may interrupt it, or make it fail
                    self._on_given_up()
                raise
            return self.variant is None

    def run(self, *, progress: OnProgress | None = None) -> Variant:
        """Quantize all the blocks that are left. Interrupting the kernel cancels the job."""
        with reporting(progress) as report:
            while self.variant is None:
                self.step(progress=report)
        return self.variant

    def cancel(self) -> None:
        """Stop for good, from any thread. A running step raises `Cancelled` at its next batch."""
        self._cancel.set()
        if self.state == "ready":
            self._end("cancelled")
        if self.state == "cancelled":
            self._on_given_up()

    def layer_errors(self) -> LayerErrors:
        """The errors of the blocks that are finished, on held-out text. Each block is measured once."""
        with self._lock:
            if self._meter is None:
                self._check_alive()
                model = (
                    self.variant.loaded if self.variant else self._pipeline.loaded if self._pipeline else self._original
                )
                models, colours = {self.name: model}, {self.name: self._colour}
                self._meter = ErrorMeter(self._original.model, models, self._structure, self._held_out(), colours)
            return self._meter.advance_to(self.blocks_done, silent)

    def __repr__(self) -> str:
        return f"<Job {self.name}: {self.state}, {self.blocks_done} of {self.blocks} blocks>"

    def _quantize_block(self, report: OnProgress) -> None:
        def checked(event: Progress) -> None:
            if self._cancel.is_set():
                raise Cancelled(f"{self.name} was cancelled.")
            report(event)

        def tick(fraction: float) -> None:
            checked(Progress("Quantizing", self.blocks_done + fraction, self.blocks, "blocks"))

        with explaining_memory_errors(remedy(self.plan.recipe)):
            started = time.perf_counter()
            if self._spend and not self.blocks_done:
                self.plan = self._spend(checked)
            pipeline = self._pipeline = self._pipeline or self._new_pipeline()
            if not self.blocks_done:
                self._meter = None  # one that is older than this has not seen the embeddings quantized
                pipeline.prepare(checked)
                self._preparing_seconds, self._resumed = time.perf_counter() - started, pipeline.resumed
                warn(self._resuming_notices(pipeline))
            tick(0)
            pipeline.quantize_block(self.blocks_done, tick)
        self.seconds += time.perf_counter() - started
        self.blocks_done += 1
        tick(0)
        if self.blocks_done < self.blocks:
            self.state = "ready"
            return
        earlier = (*(self.calibration.notices if self.calibration else ()), *self.plan.notices)
        provenance = Provenance.of_job(self._original.name, self.plan, self.calibration, (*earlier, *pipeline.notices))
        provenance = replace(provenance, base=self._original.base, asked=self.asked)
        if headers_too := self._first_plan.file_bytes:
            provenance = replace(provenance, file_bytes=self.plan.bytes + headers_too - self._first_plan.bytes)
        self.variant = self._on_finish(Variant(self.name, pipeline.loaded, provenance))
        self.name = self.variant.name
        self.state, self._pipeline = "finished", None
        if pipeline.resume_state and not self._keeps_work:
            pipeline.resume_state.discard()
        warn(pipeline.notices)

    def _resuming_notices(self, pipeline: SequentialPipeline) -> Iterator[str]:
        state = pipeline.resume_state
        if state and pipeline.resumed:
            yield f"{pipeline.resumed} of {self.blocks} blocks were finished already, in {state.folder}."
        elif state and state.others:
            taken = size(sum(file.stat().st_size for job in state.others for file in job.glob("block-*s")))
            yield (
                f"{self._work_dir} holds work on another model, recipe or text, which is not used. Unless you mean to "
                f"resume it, delete {some([job.name for job in state.others])} there to free {taken} or more."
            )

    def _new_pipeline(self) -> SequentialPipeline:
        calibration = self.calibration if self.plan.recipe.calibrated else None
        with explaining_memory_errors("Remove some variants, or leave 'quarot' out."):
            return SequentialPipeline(
                self._original, self._structure, self.plan, calibration, self._solver, self._work_dir, self._cache
            )

    def _check_alive(self) -> None:
        if self.state == "cancelled":
            raise Cancelled(f"{self.name} was cancelled. Start a new job with study.start(recipe).")
        if self.state == "failed":
            raise SettingError(f"The job {self.name} has failed.", "Start a new one with study.start(recipe).")

    def _end(self, state: str) -> None:
        """Let go of the half-made model and its activations."""
        self.state, self._pipeline, self._meter = state, None, None
        forget_graphs()
