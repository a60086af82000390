"""A study: one original model and its quantized variants. It holds state, announces changes and delegates."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from os import PathLike
from types import MappingProxyType
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qworkbench.errors import SettingError, choices, warn, whole_number
from qworkbench.job import Job
from qworkbench.measure.activations import ActivationMeter
from qworkbench.measure.layer_detail import describe_layer
from qworkbench.measure.layer_errors import ErrorMeter
from qworkbench.measure.perplexity import score
from qworkbench.measure.speed import Schedule, measure_speeds
from qworkbench.models.loading import open_original
from qworkbench.models.structure import Structure, find_structure
from qworkbench.pipeline.plan import make_plan
from qworkbench.progress import OnProgress, Progress, reporting
from qworkbench.recipe import Recipe
from qworkbench.results.base import ORIGINAL, ByVariant, Shown, Table, size
from qworkbench.results.calibration import Activations, Calibration
from qworkbench.results.chat import Message, Replies
from qworkbench.results.layers import LayerDetail, LayerErrors
from qworkbench.results.model import ModelSummary
from qworkbench.results.perplexity import Scores
from qworkbench.results.plan import Plan
from qworkbench.results.speed import DEFAULT_PAIR, Speeds, workloads
from qworkbench.runtime.chat import converse
from qworkbench.runtime.generation import Sampling
from qworkbench.text.calibration import DEFAULT_SAMPLES, at_most, make_calibration
from qworkbench.text.evaluation import Evaluation, make_evaluation
from qworkbench.variant import Variant

Result = TypeVar("Result")
Listener = Callable[[str], None]


class Study(Shown):
    """One original model, given by hub id, folder or object, and any number of variants of it.

    The original is never changed. Methods that take `*variants` accept variants or their names, and use
    all of them when none is given. Methods that take `progress` draw a bar unless given a callback.
    """

    def __init__(
        self,
        model: str | PathLike[str] | PreTrainedModel,
        *,
        tokenizer: str | PathLike[str] | PreTrainedTokenizerBase | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self._original, self._summary = open_original(model, tokenizer, device, dtype, trust_remote_code)
        # Cells and the widgets' worker both call in. Work holds the lock; reading state never needs it,
        # because state is replaced whole and not edited.
        self._lock = threading.RLock()
        self._calibration: Calibration | None = None
        self._activations: ActivationMeter | None = None
        self._variants: dict[str, Variant] = {}
        self._colours = {ORIGINAL: 0}
        self._latest: dict[str, Any] = {}
        self._listeners: tuple[Listener, ...] = ()
        warn(self._summary.notices)

    @property
    def model(self) -> PreTrainedModel:
        return self._original.model

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._original.tokenizer

    @property
    def summary(self) -> ModelSummary:
        return self._summary

    @property
    def calibration(self) -> Calibration | None:
        return self._calibration

    @property
    def variants(self) -> Mapping[str, Variant]:
        return MappingProxyType(self._variants)

    # Making variants

    def calibrate(self, text: Any = None, *, samples: int = DEFAULT_SAMPLES, seq_len: int | None = None) -> Calibration:
        """Choose the tokens that methods learn from: a corpus name, a file, strings, chats or token ids."""
        calibration = make_calibration(text, self._original, self._structure.widest_input, samples, seq_len)
        with self._lock:
            self._calibration, self._activations = calibration, None
            self._latest = {kind: result for kind, result in self._latest.items() if kind != "activations"}
        self._announce("calibration")
        warn(calibration.notices)
        return calibration

    def plan(self, recipe: Recipe | None = None, *, format: str | None = None) -> Plan:
        """What a recipe would do, and every conflict, without doing any of it."""
        return make_plan(recipe, self._original, self._structure, self._calibration, format)

    def start(self, recipe: Recipe | None = None, *, name: str | None = None) -> Job:
        """A job that has done nothing yet. When it finishes, its variant joins the study."""
        plan = self.plan(recipe)
        plan.check()
        if name is not None:
            self._check_name(name)
        calibration = None
        if plan.recipe._calibrated:
            calibration = at_most(self._calibration or self.calibrate(), plan.recipe.max_tokens)
        warn(plan.notices)
        return Job(
            name=name or self._free_name(_default_name(plan.recipe)),
            colour=self._free_colour(),
            plan=plan,
            calibration=calibration,
            original=self._original,
            structure=self._structure,
            held_out=lambda: self._held_out,
            lock=self._lock,
            on_finish=self.add,
        )

    def quantize(
        self, recipe: Recipe | None = None, *, name: str | None = None, progress: OnProgress | None = None
    ) -> Variant:
        return self.start(recipe, name=name).run(progress=progress)

    def add(self, variant: Variant, *, name: str | None = None) -> Variant:
        """Take in a variant, such as one from `qw.load`. If its own name is taken, it gets a number."""
        if not isinstance(variant, Variant):
            raise SettingError(f"{variant!r} is not a variant.", "Open a checkpoint with qw.load(folder) first.")
        self._original.check_comparable(variant._loaded)
        with self._lock:
            if variant in self._variants.values():
                raise SettingError(f"{variant.name!r} is in this study already.", "Use it as it is.")
            if name is not None:
                self._check_name(name)
            if variant.recipe is None and not self._original.has_same_norms(variant._loaded):
                variant._loaded = replace(variant._loaded, bases=None)  # another tool has transformed it
            variant._name = name or self._free_name(variant.name)
            self._colours = {**self._colours, variant.name: self._free_colour()}
            self._variants = {**self._variants, variant.name: variant}
        self._announce("variants")
        return variant

    def rename(self, variant: Variant | str, name: str) -> None:
        with self._lock:
            old = self._name_of(variant)
            if name != old:
                self._check_name(name)
                self._variants[old]._name = name
                self._move(old, name)
        self._announce("variants")

    def remove(self, variant: Variant | str) -> None:
        with self._lock:
            self._move(self._name_of(variant), None)
        self._announce("variants")

    # Measuring

    def activations(self, samples: int | None = None, *, progress: OnProgress | None = None) -> Activations:
        """Each layer's input sizes over the first `samples` calibration windows. It goes on from the last call."""
        with self._lock, reporting(progress) as report:
            calibration = self._calibration or self.calibrate()
            total = len(calibration.windows)
            samples = total if samples is None else whole_number("samples", samples, 1, total)
            if self._activations is None or self._activations.samples > samples:
                self._activations = ActivationMeter(self.model, self._structure, calibration)
            return self._keep("activations", self._activations.advance_to(samples, report))

    def layer_errors(
        self, *variants: Variant | str, text: Any = None, progress: OnProgress | None = None
    ) -> LayerErrors:
        """Every layer's local and accumulated error, on a few windows of held-out text."""
        with self._lock, reporting(progress) as report:
            models = {name: variant._loaded for name, variant in self._chosen(variants).items()}
            if not models:
                raise SettingError("There is no variant to measure.", "Make one with study.quantize().")
            meter = ErrorMeter(self.model, models, self._structure, self._sample(text), self._colours)
            errors = meter.advance_to(len(self._structure.blocks), report)
            warn(errors.notices)
            return self._keep("layer_errors", errors)

    def layer_detail(self, variant: Variant | str, layer: str, *, text: Any = None) -> LayerDetail:
        """One layer's weights against its grid, and its error in each input channel."""
        with self._lock:
            name = self._name_of(variant)
            model, colour = self._variants[name]._loaded, self._colours[name]
            return describe_layer(self.model, model, self._structure, layer, self._sample(text), name, colour)

    def perplexity(
        self,
        *variants: Variant | str,
        text: Any = None,
        seq_len: int | None = None,
        stride: int | None = None,
        windows: int | None = None,
        batch_size: int = 1,
        progress: OnProgress | None = None,
    ) -> Scores:
        """Perplexity, KL from the original and top-1 agreement. `windows` makes it a partial run."""
        evaluation = make_evaluation(text, self._original, seq_len, stride, windows)
        warn(evaluation.notices)
        with self._lock, reporting(progress) as report:
            models = {ORIGINAL: self.model} | {name: v.model for name, v in self._chosen(variants).items()}
            return self._keep("perplexity", score(models, evaluation, batch_size, self._colours, report))

    def chat(
        self,
        prompt: str | Sequence[Message],
        *variants: Variant | str,
        after: Replies | None = None,
        max_new_tokens: int = Sampling.max_new_tokens,
        temperature: float = Sampling.temperature,
        top_p: float = Sampling.top_p,
        seed: int = Sampling.seed,
        progress: OnProgress | None = None,
    ) -> Replies:
        """A reply from the original and each variant. With `after`, each goes on from its own last reply."""
        sampling = Sampling(max_new_tokens, temperature, top_p, seed)
        with self._lock, reporting(progress) as report:
            models = {ORIGINAL: self._original} | {name: v._loaded for name, v in self._chosen(variants).items()}
            return self._keep("chat", converse(models, prompt, after, sampling, self._colours, report))

    def speed(
        self,
        *variants: Variant | str,
        pairs: str | Sequence[str] = DEFAULT_PAIR,
        batch_sizes: int | Sequence[int] = 1,
        beams: int = 1,
        warm_up: int = Schedule.warm_up,
        trials: int = Schedule.trials,
        progress: OnProgress | None = None,
    ) -> Speeds:
        """First-token latency, decoding rate, load time and peak memory. A pair is tokens in and out."""
        schedule = Schedule(workloads(pairs, batch_sizes, beams), warm_up, trials)
        schedule.check(self._summary.name, self._original.context)
        with self._lock, reporting(progress) as report:
            chosen, notices = self._chosen(variants), []
            for done, variant in enumerate(chosen.values()):
                report(Progress("Saving and loading", done, len(chosen), "variants"))
                notices += variant._time_loading()
            models = {ORIGINAL: self._original} | {name: variant._loaded for name, variant in chosen.items()}
            warn(notices)
            return self._keep("speed", measure_speeds(models, schedule, self._colours, notices, report))

    def table(self) -> Table:
        rows = [(ORIGINAL, "float", "", size(self._original.stored_bytes))]
        rows += [(n, v.kind, f"{v.bits_per_weight:.2f}", size(v.bytes)) for n, v in self._variants.items()]
        note = f"{self._summary.name}, on {self._summary.device} in {self._summary.dtype}."
        return Table(("model", "kind", "bits per weight", "size"), rows, [note])

    # For the widgets, which hold no results of their own

    def _subscribe(self, listener: Listener) -> Callable[[], None]:
        """Hear of changes, on the thread that made them. Returns the function that unsubscribes.

        The listener gets "calibration", "variants", or the key in `_latest` of a new result:
        "activations", "layer_errors", "perplexity", "chat" or "speed".
        """
        self._listeners = (*self._listeners, listener)

        def unsubscribe() -> None:
            self._listeners = tuple(other for other in self._listeners if other is not listener)

        return unsubscribe

    def _announce(self, change: str) -> None:
        for listener in self._listeners:
            listener(change)

    def _keep(self, kind: str, result: Result) -> Result:
        self._latest = {**self._latest, kind: result}
        self._announce(kind)
        return result

    # Bookkeeping

    @cached_property
    def _structure(self) -> Structure:
        return find_structure(self.model)

    @cached_property
    def _held_out(self) -> Evaluation:
        return self._windows_of(None)

    def _sample(self, text: Any) -> Evaluation:
        return self._held_out if text is None else self._windows_of(text)

    def _windows_of(self, text: Any) -> Evaluation:
        """Enough text for layer errors, which settle long before perplexity does."""
        return make_evaluation(text, self._original, self._original.window_length(256), None, 4)

    def _chosen(self, variants: Sequence[Variant | str]) -> dict[str, Variant]:
        names = [self._name_of(variant) for variant in variants if variant != ORIGINAL]
        return {name: self._variants[name] for name in (names if variants else self._variants)}

    def _name_of(self, variant: Variant | str) -> str:
        for name, member in self._variants.items():
            if variant is member or variant == name:
                return name
        if isinstance(variant, Variant):
            raise SettingError(f"{variant.name!r} is not in this study.", "Add it with study.add(variant).")
        remedy = choices(variant, self._variants) if self._variants else "Make one with study.quantize()."
        raise SettingError(f"There is no variant {variant!r}.", remedy)

    def _check_name(self, name: str) -> None:
        if not isinstance(name, str) or not name.strip():
            raise SettingError(f"{name!r} cannot name a variant.", "Give a word or two.")
        if name in self._colours:
            raise SettingError(f"The name {name!r} is taken.", "Choose another.")

    def _free_name(self, wanted: str) -> str:
        numbered = (wanted if n == 1 else f"{wanted}-{n}" for n in count(1))
        return next(name for name in numbered if name not in self._colours)

    def _free_colour(self) -> int:
        return next(colour for colour in count() if colour not in self._colours.values())

    def _move(self, old: str, new: str | None) -> None:
        """Rename a variant wherever it is held, or forget it if `new` is None."""
        members = ByVariant(self._variants, self._colours).renamed(old, new)
        self._variants, self._colours = dict(members.entries), dict(members.colours)
        self._latest = {
            kind: result.renamed(old, new) if isinstance(result, ByVariant) else result
            for kind, result in self._latest.items()
        }


def _default_name(recipe: Recipe) -> str:
    if recipe._stack["solver"] == "float":
        return recipe.method
    weights = f"w{recipe.bits}" if recipe.grid == "int" else recipe.grid
    parts = [
        recipe.method,
        weights if recipe.group_size == "channel" else f"{weights}g{recipe.group_size}",
        "" if recipe.symmetric else "asym",
        f"head{recipe.head_bits}" if recipe.head_bits else "",
        f"emb{recipe.embedding_bits}" if recipe.embedding_bits else "",
        recipe.activations and f"a{recipe.activations.removeprefix('int')}",
        recipe.kv_cache and f"kv{recipe.kv_cache.removeprefix('int')}",
    ]
    return "-".join(filter(None, parts))
