"""A study's ways to measure its variants beside the original."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

from qworkbench.core.display import ORIGINAL
from qworkbench.core.errors import SettingError, warn, whole_number
from qworkbench.core.progress import OnProgress, Progress, reporting
from qworkbench.data.calibration_set import Activations
from qworkbench.data.conversations import Replies
from qworkbench.data.evaluation import make_evaluation
from qworkbench.data.prompts import read_prompts
from qworkbench.inference.chat import converse
from qworkbench.inference.generation import Sampling
from qworkbench.inference.prompts import Prompt, as_chat, template_kwargs_of
from qworkbench.measures.activations import ActivationMeter
from qworkbench.measures.layer_detail import describe_layer
from qworkbench.measures.layer_errors import ErrorMeter
from qworkbench.measures.partings import find_partings
from qworkbench.measures.perplexity import score
from qworkbench.measures.speed import Schedule, measure_speeds
from qworkbench.results.arena import Partings
from qworkbench.results.budget import Frontier, Point
from qworkbench.results.layers import LayerDetail, LayerErrors
from qworkbench.results.perplexity import Scores
from qworkbench.results.speed import DEFAULT_PAIR, Speeds, workloads
from qworkbench.study.variant import Variant
from qworkbench.study.variants import VariantMethods

FRONTIER_WINDOWS = 8


class Measuring(VariantMethods):
    def activations(self, samples: int | None = None, *, progress: OnProgress | None = None) -> Activations:
        """Each layer's input sizes over the first `samples` calibration windows. It goes on from the last call."""
        with self.lock, reporting(progress) as report:
            calibration = self._calibration or self.calibrate()
            total = len(calibration.windows)
            samples = total if samples is None else whole_number("samples", samples, 1, total)
            if self._activations is None or self._activations.samples > samples:
                self._activations = ActivationMeter(self.model, self.structure, calibration)
            return self._keep("activations", self._activations.advance_to(samples, report))

    def layer_errors(
        self, *variants: Variant | str, text: Any = None, progress: OnProgress | None = None
    ) -> LayerErrors:
        """Every layer's local and accumulated error, on a few windows of held-out text."""
        with self.lock, reporting(progress) as report:
            chosen = self._at_least_one(variants)
            models = {name: variant.loaded for name, variant in chosen.items()}
            sample = self._checked(self._sample(text), chosen.values())
            meter = ErrorMeter(self.model, models, self.structure, sample, self.colours)
            errors = meter.advance_to(len(self.structure.blocks), report)
            warn(errors.notices)
            return self._keep("layer_errors", errors)

    def layer_detail(self, variant: Variant | str, layer: str, *, text: Any = None) -> LayerDetail:
        """One layer's weights against its grid, and its error in each input channel."""
        with self.lock:
            name = self._name_of(variant)
            model, colour = self._variants[name].loaded, self.colours[name]
            return describe_layer(self.model, model, self.structure.layer(layer), self._sample(text), name, colour)

    def perplexity(
        self,
        *variants: Variant | str,
        text: Any = None,
        seq_len: int | None = None,
        stride: int | None = None,
        windows: int | None = None,
        batch_size: int = 1,
        protocol: str = "model",
        progress: OnProgress | None = None,
    ) -> Scores:
        """Perplexity, KL from the original and top-1 agreement. `windows` makes it a partial run.

        protocol: "model" starts each window with BOS if the model's own prompts have it. "papers" never adds it.
        """
        evaluation = make_evaluation(text, self.original, seq_len, stride, windows, protocol)
        with self.lock, reporting(progress) as report:
            chosen = self._chosen(variants)
            evaluation = self._checked(evaluation, chosen.values())
            warn(evaluation.notices)
            models = {ORIGINAL: self.model} | {name: variant.model for name, variant in chosen.items()}
            return self._keep_scores(score(models, evaluation, batch_size, self.colours, report), evaluation)

    def chat(
        self,
        prompt: Prompt,
        *variants: Variant | str,
        after: Replies | None = None,
        tools: Sequence[Any] | None = None,
        enable_thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_new_tokens: int = Sampling.max_new_tokens,
        temperature: float = Sampling.temperature,
        top_p: float = Sampling.top_p,
        seed: int = Sampling.seed,
        progress: OnProgress | None = None,
    ) -> Replies:
        """A reply from the original and each variant. With `after`, each goes on from its own last reply."""
        sampling = Sampling(max_new_tokens, temperature, top_p, seed)
        chat = as_chat(prompt, template_kwargs_of(tools, enable_thinking, chat_template_kwargs))
        with self.lock, reporting(progress) as report:
            models = self._with_original(variants)
            replies = converse(models, chat, after, sampling, self.colours, report)
            warn(replies.notices)
            return self._keep("chat", replies)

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
        schedule.check(self._summary.name, self.original.context)
        with self.lock, reporting(progress) as report:
            chosen, notices = self._chosen(variants), []
            for done, variant in enumerate(chosen.values()):
                report(Progress("Saving and loading", done, len(chosen), "variants"))
                notices += variant._time_loading()
            models = self._with_original(variants)
            warn(notices)
            return self._keep("speed", measure_speeds(models, schedule, self.colours, notices, report))

    def frontier(self, *, progress: OnProgress | None = None) -> Frontier:
        """Every variant's KL on a few held-out windows, against its bytes. Each is scored only once."""
        with self.lock, reporting(progress) as report:
            return self._points(list(self._variants), report)

    def partings(
        self,
        *variants: Variant | str,
        prompts: Sequence[str] | str | PathLike[str] | None = None,
        max_new_tokens: int = 48,
        progress: OnProgress | None = None,
    ) -> Partings:
        """How often and how soon each variant's answers leave the original's. A file has one prompt on each line."""
        (asked, notices), sampling = read_prompts(prompts), Sampling(max_new_tokens)
        with self.lock, reporting(progress) as report:
            models = self._with_original([*self._at_least_one(variants)])
            result = find_partings(models, asked, sampling, self.colours, notices, report)
            warn(result.notices)
            return self._keep("partings", result)

    def _at_least_one(self, variants: Sequence[Variant | str]) -> dict[str, Variant]:
        if not (chosen := self._chosen(variants)):
            raise SettingError("There is no variant to measure.", "Make one with study.quantize().")
        return chosen

    def _points(self, names: Sequence[str], report: OnProgress) -> Frontier:
        """The frontier so far, with these variants on it too."""
        length = self.original.window_length(512)
        text = self._checked(
            make_evaluation(None, self.original, length, None, FRONTIER_WINDOWS), self._variants.values()
        )
        old: Frontier | None = self._latest.get("frontier")
        points = {ORIGINAL: Point(self.original.stored_bytes, 0.0, None)}
        points |= old.entries if old is not None and old.protocol == text.protocol else {}
        if new := {name: self._variants[name] for name in names if name not in points}:
            models = {ORIGINAL: self.model} | {name: variant.model for name, variant in new.items()}
            scores = score(models, text, 1, self.colours, lambda event: report(replace(event, partial=None)))
            points |= {name: Point(each.bytes, scores[name].kl, scores[name].kl_stderr) for name, each in new.items()}
        warn(text.notices)
        colours = {name: self.colours[name] for name in points}
        return self._keep("frontier", Frontier(points, colours, text.protocol, text.notices))
