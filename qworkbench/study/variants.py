"""A study's ways to make a variant."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

from qworkbench.core.display import ORIGINAL
from qworkbench.core.errors import SettingError, warn
from qworkbench.core.files import expanded
from qworkbench.core.progress import OnProgress, reporting
from qworkbench.data.calibration import at_most
from qworkbench.data.calibration_set import Calibration
from qworkbench.data.evaluation import Evaluation
from qworkbench.data.overlap import OVERLAPS, overlap_notices
from qworkbench.grids import GRIDS
from qworkbench.hardware.devices import explaining_memory_errors
from qworkbench.methods.own import OwnSolver
from qworkbench.pipeline.proxy import proxy_sensitivities
from qworkbench.planning.budget import pins, proxy_recipe, sensitivity_at, spend
from qworkbench.planning.plan import Plan
from qworkbench.planning.planner import make_plan
from qworkbench.recipe import Recipe
from qworkbench.results.budget import Allocation
from qworkbench.results.perplexity import Scores
from qworkbench.study.core import Core
from qworkbench.study.job import Job
from qworkbench.study.variant import Variant

UNKNOWN_CALIBRATION = "Another tool made this model, and may have calibrated it on the text that is measured."


class VariantMethods(Core):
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
    ) -> Job:
        """A job that has done nothing yet. When it finishes, its variant joins the study.

        solver: for the method "own", a function `solver(W, H, nearest)` that returns the rounded weights.
        work_dir: a folder to keep each finished block in. The same job, started again, goes on from there.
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
        if name is not None:
            self._check_name(name)
        calibration = None
        if plan.recipe.calibrated:
            calibration = at_most(self._calibration or self.calibrate(), plan.recipe.max_tokens)
        warn(plan.notices)
        return Job(
            name=name or self._free_name(_default_name(plan.recipe)),
            colour=self._free_colour(),
            plan=plan,
            calibration=calibration,
            original=self.original,
            structure=self.structure,
            held_out=lambda: self.held_out,
            lock=self.lock,
            on_finish=self.add,
            solver=solver,
            work_dir=None if work_dir is None else expanded(work_dir).absolute(),
            spend=partial(self._spent, recipe, self._calibration) if plan.recipe.target_bits else None,
        )

    def quantize(
        self,
        recipe: Recipe | None = None,
        *,
        name: str | None = None,
        solver: OwnSolver | None = None,
        work_dir: str | PathLike[str] | None = None,
        progress: OnProgress | None = None,
    ) -> Variant:
        return self.start(recipe, name=name, solver=solver, work_dir=work_dir).run(progress=progress)

    def allocate(self, recipe: Recipe, *, progress: OnProgress | None = None) -> Allocation:
        """The widths that a recipe's `target_bits` would be spent on. After the first call, it is quick."""
        plan = self.plan(recipe)
        if not plan.recipe.target_bits:
            raise SettingError("This recipe has no budget to spend.", "Write one like qw.Recipe(target_bits=3.75).")
        plan.check()
        with self.lock, reporting(progress) as report:
            calibration = self._calibration or self.calibrate()
            sensitivities = self._sensitivities_for(recipe, calibration, report)
            spent = spend(recipe, self.original, self.structure, sensitivities)
            final = self.plan(spent)
            layers = [self.structure.layers[name] for name in sensitivities]
            widths = {name: final.layers[name].bits for name in sensitivities}
            result = Allocation(
                recipe=spent,
                target_bits=plan.recipe.target_bits,
                bits_per_weight=final.bits_per_weight,
                bytes=final.bytes,
                blocks=self.structure.layout,
                widths=widths,
                harm={name: sensitivity_at(bits, sensitivities[name]) for name, bits in widths.items()},
                pinned=tuple(sorted(pins(recipe, layers))),
                notices=plan.notices,
            )
            return self._keep("allocation", result)

    def _checked(self, text: Evaluation, variants: Iterable[Variant] = ()) -> Evaluation:
        """With a notice for each calibration that it is not held out from: the study's, and each variant's own."""
        seen = {each.hash: each for each in (self._calibration, *map(self._seen_by, variants)) if each}
        notices = (notice for calibration in seen.values() for notice in overlap_notices(calibration, text))
        return replace(text, notices=tuple(dict.fromkeys([*text.notices, *notices])))

    def _keep_scores(self, scores: Scores, text: Evaluation) -> Scores:
        """For its model card, a variant remembers its latest score on text that it is known not to have seen."""
        caveats = [notice for notice in text.notices if OVERLAPS not in notice]
        for name, variant in self._variants.items():
            if name in scores and self._is_held_out(text, variant):
                unknown = [] if variant.recipe else [UNKNOWN_CALIBRATION]
                variant.provenance = variant.provenance.measured(scores[name], scores[ORIGINAL], caveats + unknown)
        return self._keep("perplexity", scores)

    def _is_held_out(self, text: Evaluation, variant: Variant) -> bool:
        if seen := self._seen_by(variant):
            return not overlap_notices(seen, text)
        if not (used := variant.provenance.calibration):
            return True
        return text.protocol.text == "WikiText-2 test" and used["text"].startswith(
            ("WikiText-2 train", "WikiText-2 valid")
        )

    def _seen_by(self, variant: Variant) -> Calibration | None:
        """A checkpoint has only the hash of its calibration, which may be that of the study's."""
        made = variant.provenance
        if made.seen or not (made.calibration and self._calibration):
            return made.seen
        ours = at_most(self._calibration, made.recipe.max_tokens if made.recipe else None)
        return ours if ours.hash == made.calibration["hash"] else None

    def _spent(self, recipe: Any, calibration: Any, report: OnProgress) -> Plan:
        spent = spend(recipe, self.original, self.structure, self._sensitivities_for(recipe, calibration, report))
        plan = make_plan(spent, self.original, self.structure, calibration, None)
        plan.check()
        return plan

    def _sensitivities_for(self, recipe: Recipe, calibration: Calibration, report: OnProgress) -> Mapping[str, float]:
        key = (calibration.hash, proxy_recipe(self.plan(recipe).recipe), recipe.stack.solver.corrects)
        if key not in self._budget_sensitivities:
            with explaining_memory_errors("Remove some variants, or give each layer's bits yourself."):
                self._budget_sensitivities = {
                    key: proxy_sensitivities(*key[1:], self.original, self.structure, calibration, report)
                }
        return self._budget_sensitivities[key]


def _default_name(recipe: Recipe) -> str:
    if not recipe.stack.solver.rounds:
        return recipe.method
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
