"""Write a recipe, run it block by block, and keep the variants in order."""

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
from qworkbench.widgets.calibrate import describe
from qworkbench.widgets.config_opener import ConfigOpener
from qworkbench.widgets.controls import descendants, field, row, show, styled
from qworkbench.widgets.figure import FigureView
from qworkbench.widgets.panel import StudyPanel, call
from qworkbench.widgets.recipe_form import RecipeForm
from qworkbench.widgets.shelf import Shelf
from qworkbench.widgets.worker import SECONDS_BETWEEN_UPDATES, Task


class QuantizePanel(StudyPanel):
    """Makes variants of the study's model, and lists them."""

    _step = "Quantize"
    _title = "Round the weights"
    _lead = "A recipe says how. Each run makes a variant, so try several and compare them in the next steps."
    _needs = "calibration"

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._job: Job | None = None
        self._pausing = False
        self._plan: Plan | None = None
        self._planned: tuple[object, ...] = ()  # what the plan was made for
        self._errors: LayerErrors | None = None  # in the plot
        self._plotted: str | None = None  # the id of their variant, once it is finished
        self._opener = ConfigOpener(study, self._take_recipe, self._guarded)
        self._forecast = widgets.HTML()
        self._mend = self._button("Use the recipe that fits", "Change the form to it", self._take_advice)
        self._mending = row(self._mend)
        self._name = field(widgets.Text, "Name", "What to call the variant", self._redraw, placeholder="Name it")
        self._go = self._button("Run", "Quantize all the blocks that are left", self._run_all, "primary", "main")
        self._pause = self._button("Pause", "Wait after this block", self._ask_pause, "chip")
        self._one = self._button("Step one block", "Quantize a block, then wait", self._run_one, "chip")
        self._cancel = self._button("Cancel", "Give up this run", self._ask_to_stop, "chip")
        self._buttons = (self._go, self._pause, self._one, self._cancel)
        under = (styled(self._name, "unlabelled", "slim"), *self._buttons[1:])
        self._form = RecipeForm(self._guarded(self._opener.forget), [self._go], under, [self._opener])
        self._figure = FigureView()
        self._notes = widgets.HTML()
        self._lay_out(self._form, self._forecast, self._mending, self._status, self._figure, self._notes, Shelf(study))

    @property
    def _given_name(self) -> str | None:
        return self._name.value.strip() or None

    def _take_advice(self) -> None:
        if self._plan and self._plan.suggestion:
            self._form.write(self._plan.suggestion)

    def _take_recipe(self, recipe: Recipe) -> None:
        self._form.write(recipe)

    def _run_all(self) -> None:
        self._proceed(stepping=False)

    def _run_one(self) -> None:
        self._proceed(stepping=True)

    def _proceed(self, *, stepping: bool) -> None:
        if self._busy:
            return
        if self._job is None:
            recipe, name = self._form.read(), self._given_name
            self._draw(None)
            self._run("Quantizing", lambda progress: self._start(recipe, name, progress), stoppable=False)
        else:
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
        self._errors, self._plotted = errors, None
        self._figure.draw(errors.plot() if errors else None)
        self._notes.value = markup.notices(errors.notices) if errors else ""
        show(self._notes, self._notes.value)

    def _ask_pause(self) -> None:
        self._pausing = True

    @property
    def _has_unfinished_work(self) -> bool:
        return self._busy or self._job is not None

    def _ask_to_stop(self) -> None:
        if self._job and self._job.blocks_done:
            self._confirm("Cancelling discards the blocks that are done.", "Yes, cancel", self._give_up)
        else:
            self._give_up()

    def _give_up(self) -> None:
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
            self._job, self._plotted = None, job.variant.id
            with self._quietly():  # the name is used up
                self._name.value = ""
            if task.error is None or isinstance(task.error, Cancelled):
                done = f"{job.name} is ready, after {markup.duration(job.seconds)} of quantizing."
                self._status.say(markup.notices([f"{done} The Scorecard says how good it is."], "good"))
        elif isinstance(task.error, Cancelled):
            self._drop_job()
        elif job and job.state == "failed":
            self._job = None

    @classmethod
    def _has_result(cls, study: Study) -> bool:
        return bool(study.variants)

    def _refresh(self) -> None:
        self._form.refresh()
        self._draw_forecast()
        job, live = self._job, self._has_unfinished_work
        runnable = job is not None or (self._plan is not None and not self._plan.conflicts)
        # A run keeps the recipe that it started with, so the form must not seem to say otherwise.
        for control in (self._mend, *descendants(self._form)):
            if control.has_trait("disabled") and control not in self._buttons:
                control.disabled = live
        self._go.description = "Resume" if job and not self._busy else "Run"
        self._go.disabled = self._one.disabled = self._busy or not runnable
        self._pause.disabled = self._pausing
        show(self._pause, self._busy)
        show(self._one, not self._busy)
        show(self._cancel, live)
        if job and not self._busy:
            left = markup.duration(job.seconds_left or 0)
            words = f"Paused after {job.blocks_done} of {job.blocks} blocks · about {left} left"
            self._status.say(markup.text(words, "doing") + markup.bar(job.blocks_done / job.blocks))
        if not live:
            self._follow_the_plotted()

    def _follow_the_plotted(self) -> None:
        """The plot goes with its variant, and takes its new name."""
        plotted, names = self._plotted, {each.id: name for name, each in self._study.variants.items()}
        if not self._errors or plotted not in names:
            self._draw(None)
        elif names[plotted] not in self._errors:
            self._draw(self._errors.renamed(next(iter(self._errors)), names[plotted]))
            self._plotted = plotted

    def _draw_forecast(self) -> None:
        try:
            recipe = self._form.read()
            if (wanted := (recipe, id(self._study.calibration))) != self._planned or self._plan is None:
                self._plan, self._planned = self._study.plan(recipe), wanted
        except QWorkbenchError as error:
            self._plan, self._forecast.value = None, markup.error(error)
            self._show_python("# The form holds no recipe that can run.")
        else:
            plan, job = self._plan, self._job
            self._form.show_automatic(plan.recipe)
            calibration = job.calibration if job else self._study.calibration
            text = f"It learns from {describe(calibration) if calibration else 'the built-in mixture'}"
            text = text if plan.recipe.calibrated else "It needs no text"
            figures = markup.notices(plan.conflicts, "error") if plan.conflicts else _forecast(plan, text)
            advice = markup.hint(f"This one fits: {plan.suggestion!r}") if plan.suggestion else ""
            self._forecast.value = figures + advice + markup.notices(plan.notices)
            line = f"variant = {call('study.quantize', recipe, name=self._given_name)}"
            self._show_python("# The form holds no recipe that can run." if plan.conflicts else line)
        show(self._mending, self._plan and self._plan.suggestion)


def _forecast(plan: Plan, text: str) -> str:
    total = plan.file_bytes or plan.bytes
    sizes = f"{size(total)}, {total / plan.original_bytes:.0%} of the original's {size(plan.original_bytes)}"
    words = f"It will take {'at most ' * bool(plan.ceiling)}{sizes}."
    layers = f"{len(plan.layers)} layers get {plan.bits_per_weight:.2f} bits per weight"
    layers += f", and {len(plan.skipped)} stay as they are" * bool(plan.skipped)
    return markup.answer(words, f"{layers}. {text}, and takes about {size(plan.memory)} more memory while it runs.")
