"""What a study holds: its original, calibration, variants, selection and latest results."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from os import PathLike
from types import MappingProxyType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qworkbench.core.display import ORIGINAL, ByVariant, OfVariant, Shown, Table, size
from qworkbench.core.errors import SettingError, choices, warn, whole_number
from qworkbench.data.calibration import DEFAULT_SAMPLES, make_calibration
from qworkbench.data.calibration_set import Calibration
from qworkbench.data.evaluation import Evaluation, make_evaluation
from qworkbench.hardware.devices import release_memory
from qworkbench.measures.activations import ActivationMeter
from qworkbench.measures.layer_inputs import LayerInputs
from qworkbench.models.fingerprint import Fingerprint
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.loading.original import open_original
from qworkbench.models.loading.placement import DeviceMap, LoadOptions, as_bytes
from qworkbench.models.loading.source import at_revision
from qworkbench.models.loading.summary import ModelSummary
from qworkbench.models.structure.blocks import LinearGroup, Structure
from qworkbench.models.structure.catcher import batches
from qworkbench.models.structure.probe import find_structure
from qworkbench.recipe import Recipe
from qworkbench.results.selection import Selection
from qworkbench.results.sensitivity import Sensitivity
from qworkbench.study.arena import Arena, BallotBox
from qworkbench.study.variant import Variant

Result = TypeVar("Result")
Listener = Callable[[str], None]
OF_THE_CALIBRATION = ("activations", "microscope", "gptq_step", "calibration_curve", "allocation")


class Core(Shown):
    def __init__(
        self,
        model: str | PathLike[str] | PreTrainedModel,
        *,
        tokenizer: str | PathLike[str] | PreTrainedTokenizerBase | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        trust_remote_code: bool = False,
        stream: bool | None = None,
        device_map: DeviceMap = None,
        max_memory: int | str | None = None,
        revision: str | None = None,
    ) -> None:
        load_options = LoadOptions(device, dtype, stream, device_map, as_bytes(max_memory))
        self.original, self._summary = open_original(
            at_revision(model, revision), tokenizer, load_options, trust_remote_code
        )
        self._asked_dtype = None if dtype in (None, "auto") else self._summary.dtype
        # To tell later whether it was edited. A streamed model cannot be, and would have to be read whole.
        self._as_loaded = Fingerprint.of(self.model) if self.original.location and not self._summary.streamed else None
        # Cells and the widgets' worker both call in. Work holds the lock; reading state never needs it,
        # because state is replaced whole and not edited.
        self.lock = threading.RLock()
        self._calibration: Calibration | None = None
        self._activations: ActivationMeter | None = None
        self._variants: dict[str, Variant] = {}
        self.colours = {ORIGINAL: 0}
        self._latest: dict[str, Any] = {}
        self._keeping = threading.Lock()  # for `_latest`, since the playground does not wait for other work
        self._selection = Selection()
        self._layer_inputs: dict[LinearGroup, LayerInputs] = {}
        self._budget_sensitivities: dict[
            tuple[str, Recipe, bool], Mapping[str, float]
        ] = {}  # by calibration and pilot; only the last
        self._sensitivities: WeakKeyDictionary[Variant, Sensitivity] = WeakKeyDictionary()
        self._listeners: tuple[Listener, ...] = ()
        self._ballots = BallotBox()
        warn(self._summary.notices)

    @property
    def model(self) -> PreTrainedModel:
        return self.original.model

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.original.tokenizer

    @property
    def summary(self) -> ModelSummary:
        return self._summary

    @property
    def calibration(self) -> Calibration | None:
        return self._calibration

    @property
    def variants(self) -> Mapping[str, Variant]:
        return MappingProxyType(self._variants)

    @property
    def arena(self) -> Arena:
        return Arena(self)

    @property
    def selection(self) -> Selection:
        """What the views look at. Until something is chosen, it is the newest variant and the first layer."""
        chosen, newest = self._selection, next(reversed(self._variants), None)
        return replace(
            chosen, variant=chosen.variant or newest, layer=chosen.layer or next(iter(self.structure.dense_layers))
        )

    def select(
        self, *, variant: Variant | str | None = None, layer: str | None = None, token: int | None = None
    ) -> Selection:
        """Change some of the selection. `token` is a place in the last text that `tokens` was given."""
        changes: dict[str, Any] = {}
        if variant is not None:
            changes["variant"] = self._name_of(variant)
        if layer is not None:
            changes["layer"] = self.structure.layer(layer).name
        if token is not None:
            if (damage := self._latest.get("tokens")) is None:
                raise SettingError("There is no text to choose a token of.", "Call study.tokens(text) first.")
            changes["token"] = whole_number("token", token, damage.first, len(damage.ids) - 1)
        self._selection = replace(self._selection, **changes)
        self.announce("selection")
        return self.selection

    def calibrate(self, text: Any = None, *, samples: int = DEFAULT_SAMPLES, seq_len: int | None = None) -> Calibration:
        """Choose the tokens that methods learn from: a corpus name, a file, strings, chats or token ids."""
        calibration = make_calibration(text, self.original, self.structure.widest_input, samples, seq_len)
        self.use_calibration(calibration)
        warn(calibration.notices)
        return calibration

    def use_calibration(self, calibration: Calibration) -> None:
        with self.lock:
            self._calibration, self._activations, self._layer_inputs = calibration, None, {}
            self._revise(lambda kind, result: None if kind in OF_THE_CALIBRATION else result)
        self.announce("calibration")

    def add(self, variant: Variant, *, name: str | None = None) -> Variant:
        """Take in a variant, such as one from `qw.load`. If its own name is taken, it gets a number."""
        if not isinstance(variant, Variant):
            raise SettingError(f"{variant!r} is not a variant.", "Open a checkpoint with qw.load(folder) first.")
        self.original.check_comparable(variant.loaded)
        with self.lock:
            if variant in self._variants.values():
                raise SettingError(f"{variant.name!r} is in this study already.", "Use it as it is.")
            if name is not None:
                self._check_name(name)
            if variant.recipe is None and not self.original.has_same_norms(variant.loaded):
                variant.loaded = replace(variant.loaded, bases=None)  # another tool has transformed it
            variant._name = name or self._free_name(variant.name)
            self.colours = {**self.colours, variant.name: self._free_colour()}
            self._variants = {**self._variants, variant.name: variant}
        self.announce("variants")
        return variant

    def rename(self, variant: Variant | str, name: str) -> None:
        with self.lock:
            old = self._name_of(variant)
            if name != old:
                self._check_name(name)
                self._variants[old]._name = name
                self._move(old, name)
        self.announce("variants")

    def remove(self, variant: Variant | str) -> None:
        with self.lock:
            self._move(self._name_of(variant), None)
        self.announce("variants")
        release_memory()

    def table(self) -> Table:
        rows = [(ORIGINAL, "float", "", size(self.original.stored_bytes))]
        rows += [(n, v.kind, f"{v.bits_per_weight:.2f}", size(v.bytes)) for n, v in self._variants.items()]
        note = f"{self._summary.name}, on {self._summary.device} in {self._summary.dtype}."
        return Table(("model", "kind", "bits per weight", "size"), rows, [note])

    # For the widgets, which hold no results of their own

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Hear of changes, on the thread that made them. Returns the function that unsubscribes.

        The listener gets "calibration", "variants", "selection", "arena", or the key in `_latest` of a new result.
        """
        self._listeners = (*self._listeners, listener)

        def unsubscribe() -> None:
            self._listeners = tuple(other for other in self._listeners if other is not listener)

        return unsubscribe

    def announce(self, change: str) -> None:
        for listener in self._listeners:
            listener(change)

    def _keep(self, kind: str, result: Result) -> Result:
        with self._keeping:
            self._latest = {**self._latest, kind: result}
        self.announce(kind)
        return result

    def _revise(self, revised: Callable[[str, Any], Any]) -> None:
        """Replace each kept result with what `revised` makes of it, or drop it if that is None."""
        with self._keeping:
            results = {kind: revised(kind, result) for kind, result in self._latest.items()}
            self._latest = {kind: result for kind, result in results.items() if result is not None}

    # Bookkeeping

    @cached_property
    def structure(self) -> Structure:
        return find_structure(self.model)

    @property
    def calibration_batches(self) -> int | None:
        """How many the calibration makes on this device."""
        return len(batches(self._calibration.windows, self.model.device)) if self._calibration else None

    @cached_property
    def held_out(self) -> Evaluation:
        return self._windows_of(None)

    def _sample(self, text: Any) -> Evaluation:
        return self.held_out if text is None else self._windows_of(text)

    def _windows_of(self, text: Any) -> Evaluation:
        """Enough text for layer errors, which settle long before perplexity does."""
        return make_evaluation(text, self.original, self.original.window_length(256), None, 4)

    def _chosen(self, variants: Sequence[Variant | str]) -> dict[str, Variant]:
        names = [self._name_of(variant) for variant in variants if variant != ORIGINAL]
        return {name: self._variants[name] for name in (names if variants else self._variants)}

    def _with_original(self, variants: Sequence[Variant | str]) -> dict[str, LoadedModel]:
        return {ORIGINAL: self.original} | {name: variant.loaded for name, variant in self._chosen(variants).items()}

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
        if name in self.colours:
            raise SettingError(f"The name {name!r} is taken.", "Choose another.")

    def _free_name(self, wanted: str) -> str:
        numbered = (wanted if n == 1 else f"{wanted}-{n}" for n in count(1))
        return next(name for name in numbered if name not in self.colours)

    def _free_colour(self) -> int:
        return next(colour for colour in count() if colour not in self.colours.values())

    def _move(self, old: str, new: str | None) -> None:
        """Rename a variant wherever it is held, or forget it if `new` is None."""
        members = ByVariant(self._variants, self.colours).renamed(old, new)
        self._variants, self.colours = dict(members.entries), dict(members.colours)
        self._revise(
            lambda _, result: result.renamed(old, new) if isinstance(result, ByVariant | OfVariant) else result
        )
        self._ballots.move(old, new, self.colours)
        chosen = self._selection
        self._selection = Selection(
            new if chosen.variant == old else chosen.variant,
            chosen.layer,
            chosen.token if "tokens" in self._latest else None,
        )
