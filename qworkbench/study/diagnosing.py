"""A study's ways to find out why: from a token to a layer, to the cause, and to a variant that mends it.

Where a `variant`, `layer` or `token` is left out, the study's selection stands in for it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qworkbench.core.display import ORIGINAL
from qworkbench.core.errors import SettingError, warn, whole_number
from qworkbench.core.progress import OnProgress, reporting
from qworkbench.data.calibration import at_most, make_calibration
from qworkbench.data.calibration_set import CalibrationCurve
from qworkbench.data.evaluation import make_evaluation
from qworkbench.grids import GRIDS
from qworkbench.hardware.devices import explaining_memory_errors
from qworkbench.measures import microscope, sensitivity
from qworkbench.measures.calibration_curve import calibration_curve
from qworkbench.measures.layer_inputs import LayerInputs, gather_inputs, sampled_weight
from qworkbench.measures.playground import round_group
from qworkbench.measures.tokens import blame_layers, token_damage
from qworkbench.models.linear import weight_of
from qworkbench.models.structure.blocks import Layer
from qworkbench.models.structure.patterns import covered
from qworkbench.planning.budget import short_name
from qworkbench.planning.resolve import scheme_of
from qworkbench.recipe import Recipe
from qworkbench.results.microscope import GptqStep, GroupRounding, Microscope
from qworkbench.results.sensitivity import Sensitivity
from qworkbench.results.tokens import Blame, Repair, TokenDamage
from qworkbench.study.measuring import Measuring
from qworkbench.study.variant import Variant

COMPARED_METHODS = ("rtn", "clip", "awq", "gptq")
MICROSCOPE_TOKENS_PER_INPUT = 4
KEPT_LAYER_INPUTS = 3


class Diagnosing(Measuring):
    # One layer of the original

    def playground(
        self,
        layer: str | None = None,
        *,
        row: int = 0,
        group: int = 0,
        grid: str = "int",
        bits: int | None = None,
        group_size: int | str = "auto",
        symmetric: bool | None = None,
        clip: float = 1.0,
    ) -> GroupRounding:
        """One group of real weights, rounded to nearest. `clip` narrows the grid. It needs no calibration."""
        chosen = self._layer(layer)
        recipe = Recipe(method="rtn", grid=grid, bits=bits, group_size=group_size, symmetric=symmetric)
        scheme = scheme_of(microscope.fitted(recipe, self.structure, chosen), chosen)
        W = weight_of(self.model.get_submodule(chosen.name))
        return self._keep("playground", round_group(chosen, W, row, group, scheme, clip, self.original.stored_dtype))

    def microscope(
        self,
        layer: str | None = None,
        *,
        methods: str | Sequence[str] = COMPARED_METHODS,
        bits: int = 4,
        group_size: int | str = "auto",
        symmetric: bool = True,
        progress: OnProgress | None = None,
    ) -> Microscope:
        """One layer's weights, inputs and Hessian, and its error under each method. Its inputs are read once."""
        chosen = self._layer(layer)
        names: Any = methods if isinstance(methods, list | tuple) else [methods]
        if not names:
            raise SettingError("There is no method to try.", "Name one, such as 'gptq'.")
        recipes = [microscope.layer_recipe(self.structure, chosen, name, bits, group_size, symmetric) for name in names]
        with self.lock, reporting(progress) as report:
            W, inputs = sampled_weight(self.model, chosen), self._inputs_of(chosen, report)
            result = microscope.examine(chosen, W, inputs, recipes, self.original.stored_dtype)
            warn(result.notices)
            return self._keep("microscope", result)

    def gptq_step(
        self,
        layer: str | None = None,
        *,
        columns: int = 1,
        bits: int = 4,
        group_size: int | str = "auto",
        progress: OnProgress | None = None,
    ) -> GptqStep:
        """A few of a layer's outputs once GPTQ has rounded so many columns, and pushed their error onto the rest."""
        chosen = self._layer(layer)
        recipe = microscope.layer_recipe(self.structure, chosen, "gptq", bits, group_size, True)
        whole_number("columns", columns, 0, chosen.inputs)
        with self.lock, reporting(progress) as report:
            W, inputs, dtype = (
                sampled_weight(self.model, chosen),
                self._inputs_of(chosen, report),
                self.original.stored_dtype,
            )
            return self._keep("gptq_step", microscope.gptq_step(chosen, W, inputs, recipe, dtype, columns))

    def calibration_curve(
        self,
        layer: str | None = None,
        *,
        against: Any = None,
        bits: int = 4,
        group_size: int | str = "auto",
        progress: OnProgress | None = None,
    ) -> CalibrationCurve:
        """A layer's held-out error against the number of calibration samples. `against` is a second text to try."""
        chosen = self._layer(layer)
        recipe = microscope.layer_recipe(self.structure, chosen, "gptq", bits, group_size, True)
        with self.lock, reporting(progress) as report:
            own = self._calibration or self.calibrate()
            texts = {own.text: own}
            if against is not None:
                longest = max(2, *map(len, own.windows))
                other = make_calibration(against, self.original, chosen.inputs, len(own.windows), longest)
                texts[other.text + " (the second text)" * (other.text in texts)] = other
            curve = calibration_curve(
                self.model, chosen, texts, self.held_out, recipe, self.original.stored_dtype, report
            )
            warn(curve.notices)
            return self._keep("calibration_curve", curve)

    # One variant

    def sensitivity(
        self,
        variant: Variant | str | None = None,
        *,
        measure: str | Sequence[str] | None = None,
        text: Any = None,
        windows: int = 2,
        seq_len: int | None = None,
        progress: OnProgress | None = None,
    ) -> Sensitivity:
        """Every layer's share of the KL, estimated from one backward pass.

        measure: "blocks", "layers" or layer patterns, for which KL is also measured, with only each quantized and
        with all but each. What was found for this variant and text before is kept. It selects the variant.
        """
        units = sensitivity.units_of(measure, self.structure)
        sample = make_evaluation(text, self.original, self.original.window_length(256, seq_len), None, windows)
        with self.lock, reporting(progress) as report, explaining_memory_errors("Lower seq_len."):
            name, selected = self._variant_name(variant), self.selection.variant
            sample = self._checked(sample, [self._variants[name]])
            warn(sample.notices)
            if (last := self._latest.get("sensitivity")) is not None:
                self._sensitivities[self._variants[last.variant]] = last
            model, result = self._variants[name].loaded, self._sensitivities.get(self._variants[name])
            if result is None or result.protocol != sample.protocol:
                result = sensitivity.estimate(
                    self.model, model, self.structure, sample, name, self.colours[name], report
                )
            if self.selection.variant == selected:  # else a click has chosen another meanwhile
                self._selection = replace(self._selection, variant=name)
            result = self._keep("sensitivity", replace(result, variant=name))
            try:
                for fuller in sensitivity.measuring(result, self.model, model, self.structure, sample, units, report):
                    result = fuller
            finally:  # a long run that is stopped keeps what it has measured
                self._keep("sensitivity", result)
            return result

    def tokens(self, text: Any, variant: Variant | str | None = None) -> TokenDamage:
        """The KL at each token of a string, a list of messages, or an answer that `chat` gave."""
        with self.lock, explaining_memory_errors("Give a shorter text."):
            name = self._variant_name(variant)
            damage = token_damage(self.original, self._variants[name].model, text, name, self.colours[name])
            if getattr(self._latest.get("tokens"), "ids", None) != damage.ids:
                self._selection = replace(self._selection, token=None)
            self._selection = replace(self._selection, variant=name)
            return self._keep("tokens", damage)

    def blame(self, token: int | None = None, *, progress: OnProgress | None = None) -> Blame:
        """Rank layers by how much restoring each repairs a token of the last `tokens` call, by default its worst.

        That token and the first of those layers become the selection.
        """
        with self.lock, reporting(progress) as report:
            damage: TokenDamage = self._needs("tokens", "study.tokens(text)")
            chosen = self._selection.token
            place = next(each for each in (token, chosen, damage.worst[0]) if each is not None)
            place = whole_number("token", place, damage.first, len(damage.ids) - 1)
            variant = self._variants[damage.variant].loaded
            blame = blame_layers(self.model, variant, self.structure, damage, place, report)
            now = self._selection.token  # a click may have chosen another meanwhile
            self._selection = replace(self._selection, layer=blame.ranking[0], token=place if now == chosen else now)
            self._keep("blame", blame)
            self.announce("selection")
            return blame

    def repair(
        self,
        layers: int | Sequence[str] = 3,
        *,
        bits: int = 8,
        name: str | None = None,
        progress: OnProgress | None = None,
    ) -> Repair:
        """Make the last `blame`'s variant again, with its worst layers or those named at `bits`, and measure it."""
        with self.lock, reporting(progress) as report:
            blame: Blame = self._needs("blame", "study.blame()")
            old = self._variants[blame.variant]
            recipe, widened = self._widened(old, blame, layers, whole_number("bits", bits, 2, 8))
            new = self.quantize(recipe, name=name or self._free_name(f"{old.name}-repaired"), progress=report)
            after = token_damage(self.original, new.model, blame.damage, new.name, self.colours[new.name])
            points = self._points([old.name, new.name], report)
            notices = []
            if (old.provenance.calibration or {}).get("hash") != (new.provenance.calibration or {}).get("hash"):
                notices.append(f"{old.name} had another calibration, so the wider layers are not the only difference.")
            warn(notices)
            result = Repair(
                new.name,
                after.colour,
                old.name,
                widened,
                bits,
                token_kl=(float(blame.damage.kl[blame.token]), float(after.kl[blame.token])),
                text_kl=(blame.damage.mean_kl, after.mean_kl),
                held_out_kl=(points[old.name].kl, points[new.name].kl),
                bytes=(old.bytes, new.bytes),
                notices=tuple(notices),
            )
            return self._keep("repair", result)

    # Bookkeeping

    def _widened(self, variant: Variant, blame: Blame, layers: Any, bits: int) -> tuple[Recipe, tuple[str, ...]]:
        if (recipe := variant.recipe) is None or not recipe.stack.solver.rounds:
            raise SettingError(
                f"{variant.name} has no recipe that rounds.", "Make a variant here with study.quantize()."
            )
        narrow = [
            name
            for name in blame.ranking
            if name in self.structure.layers
            if not covered(name, recipe.skip) and scheme_of(recipe, self.structure.layers[name]).bits < bits
        ]
        if isinstance(layers, str | list | tuple):
            named = [self.structure.layer(each).name for each in ([layers] if isinstance(layers, str) else layers)]
            if wide := [name for name in named if name not in narrow]:
                raise SettingError(f"{wide[0]} has {bits} bits or more already.", "Name another, or give more bits.")
        else:
            named = [name for name in narrow if blame.repairs[name] > 0][: whole_number("layers", layers, 1)]
        if not named:
            experts = " Experts are not tried: widen them with overrides." * any(
                b.routed for b in self.structure.blocks
            )
            raise SettingError(
                f"No layer below {bits} bits repairs this token.", f"Give more bits, or try another token.{experts}"
            )
        overrides = dict(recipe.overrides)
        for name in named:
            pattern = short_name(name, self.structure)
            grid = (
                {}
                if GRIDS[recipe.grid].plain and scheme_of(recipe, self.structure.layers[name]).kind.plain
                else {"grid": "int"}
            )
            overrides[pattern] = {**overrides.pop(pattern, {}), **grid, "bits": bits}  # moved to the end, where it wins
        return replace(recipe, overrides=overrides), tuple(named)

    def _needs(self, kind: str, call: str) -> Any:
        if kind not in self._latest:
            raise SettingError(f"This goes on from {call}, and there is no result of that.", "Call it first.")
        return self._latest[kind]

    def _layer(self, pattern: str | None) -> Layer:
        return self.structure.layer(str(self.selection.layer) if pattern is None else pattern)

    def _variant_name(self, variant: Variant | str | None) -> str:
        if variant == ORIGINAL:
            raise SettingError("The original has no error to trace.", "Name a variant.")
        if (chosen := self.selection.variant if variant is None else variant) is None:
            raise SettingError("There is no variant to look at.", "Make one with study.quantize().")
        return self._name_of(chosen)

    def _inputs_of(self, layer: Layer, report: OnProgress) -> LayerInputs:
        """Layers that read one input share these, and the last few are kept."""
        calibration = self._calibration or self.calibrate()
        linear_group = next(
            linear_group
            for block in self.structure.blocks
            for linear_group in block.linear_groups
            if layer in linear_group.layers
        )
        if (inputs := self._layer_inputs.pop(linear_group, None)) is None:
            windows = at_most(calibration, MICROSCOPE_TOKENS_PER_INPUT * self.structure.widest_input).windows
            inputs = gather_inputs(self.model, layer, windows, [w.ids for w in self.held_out.windows], report)
        self._layer_inputs = dict([*self._layer_inputs.items(), (linear_group, inputs)][-KEPT_LAYER_INPUTS:])
        return inputs
