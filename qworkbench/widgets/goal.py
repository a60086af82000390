"""Say where the model will run and how much room there is. One button makes it, scores it and offers the file."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from html import escape

import ipywidgets as widgets

from qworkbench.core.display import size
from qworkbench.core.errors import QWorkbenchError, SettingError, byte_count
from qworkbench.core.progress import OnProgress
from qworkbench.data.calibration import at_most
from qworkbench.formats.common.runtimes import LLAMA_CPP, RUNTIMES, TRANSFORMERS, VLLM
from qworkbench.measures.scorecard.bands import BANDS
from qworkbench.measures.scorecard.page import band_html
from qworkbench.planning.ceiling import ceiling_of
from qworkbench.recipe import Recipe
from qworkbench.recipe.presets import PRESETS
from qworkbench.study import Study
from qworkbench.study.job import Job
from qworkbench.study.ladder import rung_name
from qworkbench.study.variant import Variant
from qworkbench.widgets import markup
from qworkbench.widgets.controls import card, field, offer, on_enter, row, set_style, show, styled
from qworkbench.widgets.download import Download
from qworkbench.widgets.panel import Call, StudyPanel, call
from qworkbench.widgets.room import SUGGESTED, Sizes, sizes_for
from qworkbench.widgets.small_machines import SMALL_CALIBRATION, SMALL_TOKENS, is_small
from qworkbench.widgets.verdicts import verdict_on
from qworkbench.widgets.worker import Task

# For each runtime, what the choice says, and how to use what was downloaded.
PLACES = {
    LLAMA_CPP.name: (
        "On my computer\nOllama, LM Studio or llama.cpp",
        "Import it in LM Studio, or run `llama-cli -m {}`.",
    ),
    VLLM.name: ("On a server\nvLLM", "Unzip it, and run `vllm serve` on its folder."),
    TRANSFORMERS.name: ("In Python\ntransformers", "Unzip it. The README in its folder has the lines that load it."),
}
TYPED = {"size": "Another size\nfor the file", "memory": "My memory\nRAM or GPU"}
STAGES = "Step 1 of 3, making it", "Step 2 of 3, checking it", "Step 3 of 3, writing the file"
MAKING, CHECKING, WRITING = STAGES


class GoalPanel(StudyPanel):
    """Makes the best variant of a size for a runtime, gives a verdict on it, and offers it for download."""

    _step = "Goal"
    _title = "Make it fit"
    _lead = "You get a smaller copy of the model, checked against the original and ready to download."
    _needs = "calibration"
    _counts_units = False

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._sizes: dict[str, Sizes | None] = {}  # by runtime. None: they have been asked for
        self._job: Job | None = None
        self._written: str | None = None  # the id of the variant that is on offer
        self._known: set[str] = set()  # the ids of the variants that meet a goal
        self._notices: tuple[str, ...] = ()
        places = [(words, name) for name, (words, _) in PLACES.items()]
        self._place = field(
            widgets.ToggleButtons, "Where will it run?", "The program that will load it", self._redraw, options=places
        )
        self._room = field(
            widgets.ToggleButtons,
            "How much room is there?",
            "The larger it is, the closer to the original",
            self._redraw,
            options=self._rooms(),
            value="Medium",
        )
        self._amount = field(widgets.Text, "How much?", "Such as 4GB or 500MB", self._redraw, placeholder="4GB")
        self._go = self._button("Make it", "Make it, check it and write the file", self._proceed, "primary", "main")
        on_enter(self._amount, self._go.click)
        self._forecast, self._verdict = widgets.HTML(), styled(widgets.HTML(), "grow")
        self._download = Download("Download", "Save it on this computer", "primary", "large")
        self._outcome = styled(card(styled(row(self._verdict, self._download), "tight", "spread")), "outcome")
        self._take_up()
        self._lay_out(
            styled(self._place, "choices"),
            row(styled(self._room, "choices", "short"), styled(self._amount, "number"), styled(self._go, "large")),
            self._forecast,
            self._status,
            self._outcome,
        )

    @classmethod
    def _has_result(cls, study: Study) -> bool:
        return bool(_goals_of(study))

    def _take_up(self) -> None:
        """Move to the newest goal that was set elsewhere: before a reload, by a resumed job or in a cell."""
        goals = _goals_of(self._study)
        new, self._known = [goal for id, goal in goals.items() if id not in self._known], {*goals}
        if new and not any(task.label in STAGES for task in self._tasks):
            goal = new[-1]
            self._place.value, self._room.value = goal.runtime, "size" if goal.size else "memory"
            self._amount.value = str(goal.size or goal.memory)
            self._prefer_a_suggestion()

    def _prefer_a_suggestion(self) -> None:
        sizes = self._sizes.get(self._place.value)
        if self._room.value == "size" and sizes and not sizes.conflicts:
            self._room.value = {amount: name for name, amount in sizes.suggested().items()}.get(
                self._amount.value, "size"
            )

    def _hear(self, change: str) -> None:
        if change == "variants":
            with self._quietly():
                self._take_up()

    def _rooms(self, suggested: Mapping[str, str] = {}) -> list[tuple[str, str]]:
        named = [(f"{name}\n{_spaced(suggested.get(name, '…'))}", name) for name in SUGGESTED]
        return [*named, *((words, key) for key, words in TYPED.items())]

    def _find_sizes(self, runtime: str, progress: OnProgress) -> None:
        try:
            sizes = sizes_for(self._study, runtime)
        except QWorkbenchError as error:
            sizes = Sizes(conflicts=(str(error),))
        self._sizes[runtime] = sizes
        self._guarded(self._prefer_a_suggestion)()

    def _recipe(self) -> Recipe | None:
        """None until the sizes are known, or an amount is typed."""
        sizes, room, runtime = self._sizes.get(self._place.value), self._room.value, self._place.value
        if sizes is None or (room in TYPED and not self._amount.value.strip()):
            return None
        if sizes.conflicts:
            raise SettingError("This model cannot be made to run there.", " ".join(sizes.conflicts))
        if room == "memory" and RUNTIMES[runtime].expands:
            raise SettingError(
                f"In {runtime}, a smaller file takes no less memory.", "Choose a size, or another place."
            )
        if room in TYPED:
            byte_count(room, self._amount.value)
        ceiling = {room: self._amount.value} if room in TYPED else {"size": sizes.suggested()[room]}
        recipe = Recipe(**ceiling, runtime=runtime, max_tokens=SMALL_TOKENS if is_small() else None)
        if (left := ceiling_of(recipe, self._study.original, self._study.structure)).bytes < sizes.smallest:
            least = size(1.01 * (sizes.smallest + left.reserved))
            raise SettingError("That is too little for this model.", f"Give it {least} or more.")
        return recipe

    def _made(self, recipe: Recipe | None) -> Variant | None:
        """One that learnt from another text is not what the button would make now."""
        if recipe is None:
            return None
        text = self._study.calibration and at_most(self._study.calibration, recipe.max_tokens).hash
        fitting = (each for each in reversed([*self._study.variants.values()]) if each.provenance.asked == recipe)
        return next((each for each in fitting if (seen := each.provenance.seen) and seen.hash == text), None)

    def _is_begun(self, recipe: Recipe | None) -> bool:
        """Whether a job for it is at work elsewhere, as after a reload."""
        begun = self._study.unfinished_recipes.items()
        return any(each == recipe and name not in self._study.halted for name, each in begun)

    def _calibration(self) -> list[Call]:
        return [Call("calibrate", (), SMALL_CALIBRATION)] if is_small() and not self._study.calibration else []

    def _scoring(self) -> dict[str, bool]:
        return {"brief": True} if is_small() or self._study.summary.streamed else {}

    def _file_name(self, recipe: Recipe) -> str:
        return rung_name(self._study.summary.name.rstrip("/"), _label(recipe))

    def _proceed(self) -> None:
        """Do the first thing that is not done. So the button also finishes what was stopped, or cut off."""
        if (recipe := self._recipe()) is None:
            return
        if (variant := self._made(recipe)) is None:
            self._run(MAKING, partial(self._make, recipe))
        elif verdict_on(self._study, variant.name) is None:
            self._submit(CHECKING, Call("scorecard", (variant,), self._scoring()))
        elif self._written != variant.id:
            self._run(WRITING, partial(self._write, variant, self._file_name(recipe)), timed=False)

    def _make(self, recipe: Recipe, progress: OnProgress) -> Iterator[None]:
        if self._made(recipe) or self._is_begun(recipe):  # while this waited its turn
            return
        for each in self._calibration():
            each.on(self._study, progress)
        self._job = job = self._study.start(recipe, name=self._study.free_name(_name(recipe)))
        while job.step(progress=progress):
            yield

    def _write(self, variant: Variant, name: str, progress: OnProgress) -> None:
        self._written = None
        self._download.offer(None)
        with self._study.original_on_disk():
            saved = variant.save(self._download.place(name), file_name=name, progress=progress)
        alone = [*saved.path.glob("*.gguf")]  # one GGUF file holds all that its readers need
        self._download.offer(alone[0] if len(alone) == 1 else saved.path)
        self._written, self._notices = variant.id, saved.notices

    def _ask_to_stop(self) -> None:
        if self._job and self._job.blocks_done:
            self._confirm("Stopping discards what has been made so far.", "Yes, stop", self._stop_tasks)
        else:
            self._stop_tasks()

    def _on_end(self, task: Task) -> None:
        if self._job and self._job.variant is None:
            self._job.cancel()
        self._job = None
        if task.error is None and task.label in (MAKING, CHECKING) and self._made(self._recipe()):
            self._proceed()

    def _refresh(self) -> None:
        if (runtime := self._place.value) not in self._sizes:
            self._sizes[runtime] = None
            self._run("Working out the sizes", partial(self._find_sizes, runtime), stoppable=False)
        sizes = self._sizes[runtime]
        offer(self._room, self._rooms(sizes.suggested() if sizes and not sizes.conflicts else {}))
        show(self._amount, self._room.value in TYPED)
        working = any(task.label in STAGES for task in self._tasks)
        for control in (self._place, self._room, self._amount):
            control.disabled = working

        try:
            recipe, problem = self._recipe(), ""
        except QWorkbenchError as error:
            recipe, problem = None, markup.error(error)
        variant = self._made(recipe)
        is_ready = variant is not None and variant.id == self._written
        self._go.description = "Finish" if variant and not is_ready and not working else "Make it"
        self._go.disabled = self._busy or recipe is None or is_ready or self._is_begun(recipe)
        set_style(self._go, "primary", not is_ready)
        self._forecast.value = problem or (self._foresee(recipe) if recipe and not variant else "")
        show(self._forecast, self._forecast.value)
        self._draw_outcome(variant, is_ready)
        self._show_lines(recipe)

    def _foresee(self, recipe: Recipe) -> str:
        original, sizes = self._study.original, self._sizes[self._place.value]
        ceiling = ceiling_of(recipe, original, self._study.structure)
        most = min(ceiling.bytes, sizes.largest if sizes else ceiling.bytes)
        words = f"It will take at most {size(most)}, which is {most / original.stored_bytes:.0%} of the original's "
        rest = f"{size(ceiling.reserved)} of the memory is left for a long conversation." if ceiling.reserved else ""
        notices = markup.notices(self._study.summary.notices)
        return markup.answer(f"{words}{size(original.stored_bytes)}.", rest) + notices

    def _draw_outcome(self, variant: Variant | None, is_ready: bool) -> None:
        verdict = variant and verdict_on(self._study, variant.name)
        show(self._outcome, verdict)
        show(self._download, is_ready)
        if not (variant and verdict):
            self._verdict.value = ""
            return
        share = variant.file_bytes / self._study.original.stored_bytes
        sizes = f"{size(variant.file_bytes)}, {share:.0%} of the original"
        is_poor = verdict.band in BANDS[2:]
        more = "More room would give a better one. " * is_poor + "The Scorecard step has the evidence."
        file = self._download.path if is_ready else None
        use = "Unzip it. Its README says how to run it." if file and file.is_dir() else ""
        if file and (file.is_file() or self._place.value != LLAMA_CPP.name):
            use = PLACES[self._place.value][1].format(file.name)
        self._verdict.value = (
            f'<div class="qw-headline">{escape(sizes)}{band_html(verdict.band)}</div>'
            + markup.answer(" ".join(verdict.reasons), " ".join([*verdict.doubts, more]))
            + markup.instruction(use)
            + markup.notices(self._notices if is_ready else ())
        )

    def _show_lines(self, recipe: Recipe | None) -> None:
        if recipe is None:
            self._show_python("# Choose a place and a size.")
            return
        name = self._file_name(recipe)
        self._show_python(
            *map(str, self._calibration()),
            f"variant = {call('study.quantize', recipe, name=_name(recipe))}",
            f"print({call('study.scorecard', _name(recipe), **self._scoring())})",
            call("variant.save", name, file_name=name),
        )


def _goals_of(study: Study) -> dict[str, Recipe]:
    """The recipes that this step could have written: its variants' by their ids, then unfinished jobs' by name."""
    asked = {each.id: each.provenance.asked for each in study.variants.values()} | study.unfinished_recipes
    return {key: each for key, each in asked.items() if each and _is_goal(each)}


def _is_goal(asked: Recipe) -> bool:
    if not asked.sized or asked.runtime not in PLACES or asked.size in PRESETS:
        return False
    return asked == Recipe(size=asked.size, memory=asked.memory, runtime=asked.runtime, max_tokens=asked.max_tokens)


def _label(recipe: Recipe) -> str:
    return str(recipe.size or f"in-{recipe.memory}")


def _name(recipe: Recipe) -> str:
    return f"{_label(recipe)}-{recipe.runtime}"


def _spaced(amount: str) -> str:
    return re.sub(r"(?<=\d)(?=[A-Za-z])", " ", amount)
