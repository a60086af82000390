"""A study's ways to make a variant."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from qworkbench.core.errors import SettingError, switch, warn
from qworkbench.core.files import expanded
from qworkbench.core.progress import OnProgress
from qworkbench.data.calibration import at_most
from qworkbench.data.calibration_set import Calibration
from qworkbench.formats.common.runtimes import Target
from qworkbench.grids import GRIDS
from qworkbench.hardware.devices import explaining_memory_errors
from qworkbench.methods.own import OwnSolver
from qworkbench.models.offload import is_streamed
from qworkbench.pipeline.proxy import Sensitivities, proxy_sensitivities
from qworkbench.planning.budget import proxy_recipe, sensitivity_at, spend
from qworkbench.planning.plan import Plan
from qworkbench.planning.planner import make_plan
from qworkbench.planning.resolve import scheme_of
from qworkbench.planning.size import SizeSearch
from qworkbench.recipe import Recipe
from qworkbench.study.held_out import HeldOutMethods
from qworkbench.study.job import Job, UnfinishedJob
from qworkbench.study.variant import Variant, new_id

# The job that is at work on each, for as long as anybody holds it.
_RUNNING: WeakValueDictionary[UnfinishedJob, Job] = WeakValueDictionary()


class VariantMethods(HeldOutMethods):
    """The part of `Study` that plans and makes variants."""

    def plan(self, recipe: Recipe | None = None, *, format: str | None = None, runtime: str | None = None) -> Plan:
        """What a recipe would do, and every conflict, without doing any of it.

        format, runtime: where the variant is to go. A runtime is "transformers", "vllm" or "llama.cpp".
        """
        return make_plan(recipe, self.original, self.structure, self._calibration, format, runtime)

    def start(
        self,
        recipe: Recipe | None = None,
        *,
        name: str | None = None,
        solver: OwnSolver | None = None,
        work_dir: str | PathLike[str] | None = None,
        overwrite: bool = False,
    ) -> Job:
        """A job that has done nothing yet. When it finishes, its variant joins the study.

        solver: for the method "own", a function `solver(W, H, nearest)` that returns the rounded weights.
        work_dir: a folder to keep each finished block in. The same job, started again, goes on from there.
        overwrite: let the variant take the place of one that has its name, as when a cell is run again.
        """
        plan = self.plan(recipe)
        plan.check()
        if solver is not None and not plan.recipe.stack.solver.takes_function:
            raise SettingError(f"The method {plan.recipe.method!r} has its own solver.", "Write Recipe(method='own').")
        if plan.recipe.stack.solver.takes_function and not callable(solver):
            raise SettingError("The method 'own' needs a function.", "Call study.quantize(recipe, solver=function).")
        if work_dir is not None and (solver is not None or not isinstance(work_dir, str | PathLike)):
            raise SettingError(
                "A job cannot tell whether your solver has changed."
                if solver is not None
                else f"{work_dir!r} is not a folder.",
                "Leave out work_dir.",
            )
        if name is not None and not (switch("overwrite", overwrite) and name in [*self._variants]):
            self._check_name(name)
        if plan.recipe.calibrated and self._calibration is None:
            self.calibrate()
        warn(plan.notices)
        recipe, overwrite = recipe or Recipe(), overwrite and name is not None
        others = [each for each in self._unfinished if not each.would_make(recipe, self._calibration)]
        name = name or self.free_name(default_name(plan.recipe), besides=[each.name for each in others])
        asked = UnfinishedJob(new_id(), name, recipe, self._calibration, overwrite)
        halted = (each for each in self._unfinished if each.name == name and not _running(each))
        interrupted = [each for each in halted if overwrite or each not in others]
        if interrupted:  # its cell is being run again. If nothing has changed, its blocks are found
            asked = replace(asked, id=interrupted[0].id)
        job = self._job(asked, plan, solver, None if work_dir is None else expanded(work_dir).absolute())
        if self._autosave and not (solver or work_dir):
            self._unfinished = (*(each for each in self._unfinished if each not in interrupted), asked)
            self._autosave.write()
        return job

    def resume(self) -> list[Job]:
        """The jobs that an autosaved study began and did not finish. Each goes on from its last finished block."""
        jobs = []
        for asked in self._unfinished:
            if (job := _running(asked)) is None:
                plan = make_plan(asked.recipe, self.original, self.structure, asked.calibration, None, None)
                plan.check()
                job = self._job(asked, plan, None, None)
            jobs.append(job)
        return jobs

    @property
    def unfinished(self) -> list[str]:
        """The names of the jobs that `resume` would give."""
        return [asked.name for asked in self._unfinished]

    @property
    def unfinished_recipes(self) -> dict[str, Recipe]:
        """The same, each with its recipe as it was given."""
        return {asked.name: asked.recipe for asked in self._unfinished}

    @property
    def halted(self) -> list[str]:
        """Those of them that failed or were cut off, and that nothing is at work on."""
        return [asked.name for asked in self._unfinished if not _running(asked)]

    def discard_unfinished(self, *names: str) -> None:
        """Give up these jobs, or all of them if none is named, and delete their blocks."""
        for asked in (each for each in self._unfinished if each.name in names or not names):
            job.cancel() if (job := _running(asked)) else self._give_up(asked)

    def quantize(
        self,
        recipe: Recipe | None = None,
        *,
        name: str | None = None,
        solver: OwnSolver | None = None,
        work_dir: str | PathLike[str] | None = None,
        overwrite: bool = False,
        progress: OnProgress | None = None,
    ) -> Variant:
        """Quantize the model by a recipe, and add the variant to the study. With no recipe, the default one is used.

        The study is calibrated first, if the recipe needs that and it has not been. `start` describes the rest.
        """
        return self.start(recipe, name=name, solver=solver, work_dir=work_dir, overwrite=overwrite).run(
            progress=progress
        )

    def spend(self, recipe: Recipe, calibration: Calibration, report: OnProgress) -> tuple[Recipe, Mapping[str, float]]:
        """The ordinary recipe that a size or a budget comes to, and the KL that each layer is expected to cause."""
        planned = self.plan(recipe).recipe
        sensitivities = self._sensitivities(planned, calibration, report)
        if planned.sized:
            recipe = replace(recipe, skip=planned.skip)  # a format may keep more in float
            search = SizeSearch(recipe, self.original, self.structure, Target.named(planned.format, planned.runtime))
            loss = sensitivities.on_other_grids(self.original, search.units, report)
            chosen = search.choose(loss)
            return search.recipe(chosen), {layer.name: loss(layer, scheme) for layer, scheme in chosen.items()}
        spent, layers = spend(recipe, self.original, self.structure, sensitivities.kl), self.structure.layers
        return spent, {n: sensitivity_at(scheme_of(spent, layers[n]).bits, kl) for n, kl in sensitivities.kl.items()}

    def _job(self, asked: UnfinishedJob, plan: Plan, solver: OwnSolver | None, work_dir: Path | None) -> Job:
        seen = asked.calibration if plan.recipe.calibrated else None
        calibration = seen and at_most(seen, plan.recipe.max_tokens)
        if self._autosave and not (work_dir or solver):
            work_dir = self._autosave.work_dir(asked, plan.bytes + self._hidden_state_bytes(calibration))
        job = _RUNNING[asked] = Job(
            name=asked.name,
            asked=asked.recipe,
            colour=self._free_colour(),
            plan=plan,
            calibration=calibration,
            original=self.original,
            structure=self.structure,
            held_out=lambda: self.held_out,
            lock=self.lock,
            on_finish=partial(self._finish, asked),
            on_given_up=partial(self._give_up, asked),
            solver=solver,
            cache=None if is_streamed(self.model) else self.calibration_cache,
            work_dir=work_dir,
            spend=partial(self._spent, asked.recipe, plan, asked.calibration) if plan.recipe.budgeted else None,
        )
        return job

    def _running_jobs(self) -> list[Job]:
        return [job for job in map(_running, self._unfinished) if job]

    def _hidden_state_bytes(self, calibration: Calibration | None) -> int:
        """The variant's and the original's, twice: the old ones go only when the new ones are whole."""
        return 4 * (calibration.tokens if calibration else 0) * self._summary.width * self.model.dtype.itemsize

    def _finish(self, asked: UnfinishedJob, variant: Variant) -> Variant:
        """One write takes the variant in and the job out, so a death in between cannot make it twice."""
        if asked.overwrite and asked.name in self._variants:
            self.remove(asked.name)
        self._unfinished = tuple(each for each in self._unfinished if each is not asked)
        return self.add(variant)

    def _give_up(self, asked: UnfinishedJob) -> None:
        if asked in self._unfinished:
            self._unfinished = tuple(each for each in self._unfinished if each is not asked)
            if self._autosave:
                self._autosave.write()

    def _spent(self, recipe: Any, asked: Plan, calibration: Any, report: OnProgress) -> Plan:
        spent, _ = self.spend(recipe, calibration, report)
        plan = make_plan(spent, self.original, self.structure, calibration, asked.recipe.format, asked.recipe.runtime)
        plan.check()
        return replace(
            plan,
            ceiling=asked.ceiling,
            notices=tuple(dict.fromkeys([*asked.notices, *plan.notices])) if asked.ceiling else plan.notices,
        )

    def _sensitivities(self, recipe: Recipe, calibration: Calibration, report: OnProgress) -> Sensitivities:
        """Those of the last proxy are kept, so further sizes and budgets need no pass of their own."""
        key = (calibration.hash, proxy_recipe(recipe), recipe.stack.solver.corrects, recipe.sized)
        if key not in self._budget_sensitivities:
            with explaining_memory_errors("Remove some variants, or give each layer's bits yourself."):
                self._budget_sensitivities = {
                    key: proxy_sensitivities(*key[1:], self.original, self.structure, calibration, report)
                }
        return self._budget_sensitivities[key]


def _running(asked: UnfinishedJob) -> Job | None:
    job = _RUNNING.get(asked)
    return None if job is None or job.state in ("cancelled", "failed") else job


def default_name(recipe: Recipe) -> str:
    if not recipe.stack.solver.rounds:
        return recipe.method
    if recipe.sized:
        return f"{recipe.method}-{recipe.size or f'in-{recipe.memory}'}"
    weights = (
        f"b{recipe.target_bits:g}"
        if recipe.target_bits
        else f"w{recipe.bits}"
        if GRIDS[recipe.grid].plain
        else recipe.grid
    )
    says_all = GRIDS[recipe.grid].gguf  # as GGUF's names do
    parts = [
        recipe.method,
        weights if recipe.group_size == "channel" or says_all else f"{weights}g{recipe.group_size}",
        "" if recipe.symmetric or says_all else "asym",
        f"head{recipe.head_bits}" if recipe.head_bits else "",
        f"emb{recipe.embedding_bits}" if recipe.embedding_bits else "",
        recipe.activations and f"a{recipe.activations.removeprefix('int')}",
        recipe.kv_cache and f"kv{recipe.kv_cache.removeprefix('int')}",
    ]
    return "-".join(filter(None, parts))
