"""Step 3: write a recipe, run it block by block, and keep the variants in order."""

import time
from collections.abc import Iterator

import ipywidgets as widgets

from qworkbench.core.display import size
from qworkbench.core.errors import Cancelled, QWorkbenchError
from qworkbench.core.progress import OnProgress
from qworkbench.measures.layer_errors import LayerErrors
from qworkbench.planning.plan import Plan
from qworkbench.recipe import Recipe
from qworkbench.study import Study
from qworkbench.study.job import Job
from qworkbench.widgets import markup
from qworkbench.widgets.config_opener import ConfigOpener
from qworkbench.widgets.controls import column, descendants, field, row, show, styled
from qworkbench.widgets.figure import FigureView
from qworkbench.widgets.panel import StudyPanel
from qworkbench.widgets.recipe_form import RecipeForm
from qworkbench.widgets.shelf import Shelf
from qworkbench.widgets.worker import SECONDS_BETWEEN_UPDATES, Task


class QuantizePanel(StudyPanel):
    """Makes variants of the study's model, and lists them."""

    _step = "Quantize"
    _title = "Round the weights"
    _lead = "A recipe says how. Each run makes a variant, so try several and compare them in the next steps."

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._job: Job | None = None
        self._pausing = False
        self._plan: Plan | None = None
        self._plotted: str | None = None  # the name of the variant or job in the plot
        self._form = RecipeForm(self._guarded(self._show_recipe))
        self._opener = ConfigOpener(study, self._take_recipe, self._guarded)
        self._forecast = widgets.HTML()
        self._mend = self._button("Use the recipe that fits", "Change the form to it", self._take_advice)
        self._mending = row(self._mend)
        self._name = field(
            widgets.Text,
            "Name",
            "What to call the variant",
            self._guarded(self._show_recipe),
            placeholder="automatic",
        )
        self._go = self._button("Run", "Quantize all the blocks that are left", self._run_all, "primary")
        self._pause = self._button("Pause", "Wait after this block", self._ask_pause)
        self._one = self._button("Step one block", "Quantize a block, then wait", self._run_one)
        self._cancel = self._button("Cancel", "Give up this run", self._give_up)
        self._figure = FigureView()
        self._notes = widgets.HTML()
        self._shelf = Shelf(study, self._show_python)
        self._show_recipe()
        self._lay_out(
            styled(column(self._form, self._opener), "tight"),
            self._forecast,
            self._mending,
            row(self._go, self._pause, self._one, self._cancel, styled(self._name, "right", "wide")),
            self._status,
            self._figure,
            self._notes,
            self._shelf,
        )

    @property
    def _given_name(self) -> str | None:
        return self._name.value.strip() or None

    def _show_recipe(self, stepping: bool = False) -> None:
        try:
            recipe = self._form.read()
        except QWorkbenchError:
            return  # the forecast says what is wrong
        named = f", name={self._given_name!r}" if self._given_name else ""
        lines = [f"job = study.start(recipe{named})", "job.step()"] if stepping else []
        self._show_python(f"recipe = qw.{recipe!r}", *(lines or [f"variant = study.quantize(recipe{named})"]))

    def _take_advice(self) -> None:
        if self._plan and self._plan.suggestion:
            self._form.write(self._plan.suggestion)

    def _take_recipe(self, recipe: Recipe) -> None:
        with self._quietly():  # otherwise each control would have a plan made for it
            self._form.write(recipe)
        self._show_recipe()

    def _run_all(self) -> None:
        self._proceed(stepping=False)

    def _run_one(self) -> None:
        self._proceed(stepping=True)

    def _proceed(self, *, stepping: bool) -> None:
        if self._busy:
            return
        if self._job is None:
            recipe, name = self._form.read(), self._given_name
            self._show_recipe(stepping)
            self._draw(None)
            self._run("Quantizing", lambda progress: self._start(recipe, name, progress), stoppable=False)
        else:
            self._show_python("job.step()" if stepping else "variant = job.run()")
            job = self._job
            self._run("Quantizing", lambda progress: self._advance(job, progress), stoppable=False)
        self._pausing = stepping

    def _start(self, recipe: Recipe, name: str | None, progress: OnProgress) -> Iterator[None]:
        if recipe.calibrated and self._study.calibration is None:
            self._study.calibrate()
        self._job = self._study.start(recipe, name=name)
        yield from self._advance(self._job, progress)

    def _advance(self, job: Job, progress: OnProgress) -> Iterator[None]:
        drawn = 0.0
        while True:
            more = job.step(progress=progress)
            last = self._pausing or not more
            if last or time.monotonic() - drawn > SECONDS_BETWEEN_UPDATES:
                self._guarded(self._draw)(job.layer_errors())
                drawn = time.monotonic()
            if last:
                return
            yield

    def _draw(self, errors: LayerErrors | None) -> None:
        self._plotted = next(iter(errors)) if errors else None
        self._figure.draw(errors.plot() if errors else None)
        self._notes.value = markup.notices(errors.notices) if errors else ""
        show(self._notes, self._notes.value)

    def _ask_pause(self) -> None:
        self._pausing = True

    def _give_up(self) -> None:
        self._show_python("job.cancel()")
        if self._busy:
            self._stop_tasks()
        else:
            self._drop_job()

    def _drop_job(self) -> None:
        if self._job:
            self._job.cancel()
        self._job = None
        self._status.say(markup.notices(["The run was cancelled. The model is as it was."], "plain"))

    def _on_end(self, task: Task) -> None:
        job = self._job
        if job and job.variant:
            self._job = None
            with self._quietly():  # the name is used up, but the Python that used it should stay
                self._name.value = ""
            if task.error is None or isinstance(task.error, Cancelled):
                done = f"{job.name} is ready, after {markup.duration(job.seconds)} of quantizing."
                self._status.say(markup.notices([done], "good"))
        elif isinstance(task.error, Cancelled):
            self._drop_job()
        elif job and job.state == "failed":
            self._job = None
        elif job and task.error is None:
            left = markup.duration(job.seconds_left or 0)
            words = f"Paused after {job.blocks_done} of {job.blocks} blocks · about {left} left"
            self._status.say(markup.text(words, "doing") + markup.bar(job.blocks_done / job.blocks))

    @classmethod
    def _has_result(cls, study: Study) -> bool:
        return bool(study.variants)

    def _refresh(self) -> None:
        self._form.refresh()
        self._draw_forecast()
        live = self._busy or self._job is not None
        runnable = self._job is not None or (self._plan is not None and not self._plan.conflicts)
        self._go.description = "Resume" if self._job and not self._busy else "Run"
        self._go.disabled = self._one.disabled = self._busy or not runnable
        self._pause.disabled = not self._busy or self._pausing
        self._cancel.disabled = not live
        # A run keeps the recipe that it started with, so the form must not seem to say otherwise.
        for control in (self._name, self._mend, *descendants(self._form), *descendants(self._opener)):
            if control.has_trait("disabled"):
                control.disabled = live
        if not live and self._plotted not in self._study.variants:
            self._draw(None)

    def _draw_forecast(self) -> None:
        try:
            plan = self._plan = self._study.plan(self._form.read())
        except QWorkbenchError as error:
            self._plan, self._forecast.value = None, markup.error(error)
        else:
            self._form.show_automatic(plan.recipe)
            notices = list(plan.notices)
            if plan.recipe.calibrated and self._study.calibration is None:
                notices.append("No calibration text is chosen yet, so this run will use the default.")
            figures = markup.notices(plan.conflicts, "error") if plan.conflicts else _forecast(plan)
            advice = markup.hint(f"This one fits: {plan.suggestion!r}") if plan.suggestion else ""
            self._forecast.value = figures + advice + markup.notices(notices)
        show(self._mending, self._plan and self._plan.suggestion)

    def _release(self) -> None:
        super()._release()
        if self._job:
            self._job.cancel()


def _forecast(plan: Plan) -> str:
    group = plan.recipe.group_size
    scales = "with a scale per channel" if group == "channel" else f"with a scale per {group} weights"
    total = plan.file_bytes or plan.bytes
    return markup.tiles(
        ("Size", size(total), f"{total / plan.original_bytes:.0%} of {size(plan.original_bytes)}"),
        ("Bits per weight", f"{plan.bits_per_weight:.2f}", f"on average, as {plan.format}" if plan.ceiling else scales),
        ("Layers", str(len(plan.layers)), f"{plan.share:.0%} of the parameters; {len(plan.skipped)} skipped"),
        ("Working memory", size(plan.memory), "besides the model, roughly"),
    )
