"""What a study holds: its original, calibration, variants, selection and results."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, product
from os import PathLike
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qworkbench.core.display import ORIGINAL, ByVariant, Shown, Table, size
from qworkbench.core.errors import SettingError, byte_count, choices, warn, whole_number
from qworkbench.core.progress import OnProgress, reporting
from qworkbench.core.record import stored
from qworkbench.core.watching import watching
from qworkbench.data.calibration import DEFAULT_SAMPLES, make_calibration
from qworkbench.data.calibration_set import Calibration
from qworkbench.formats.common.load import read_original
from qworkbench.hardware.devices import release_memory
from qworkbench.inference.image_samples import with_image_samples
from qworkbench.measures.common.measure import Measure
from qworkbench.models.fingerprint import Fingerprint, checksum
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.loading.placement import DeviceMap, LoadOptions
from qworkbench.models.loading.source import at_revision
from qworkbench.models.loading.summary import ModelSummary
from qworkbench.models.structure.blocks import Layer, Structure
from qworkbench.models.structure.catcher import batches
from qworkbench.models.structure.probe import find_structure
from qworkbench.pipeline.proxy import Sensitivities
from qworkbench.recipe import Recipe
from qworkbench.study.arena import Arena, BallotBox
from qworkbench.study.results import Measurement, Results
from qworkbench.study.variant import Variant, new_id

if TYPE_CHECKING:
    from qworkbench.study.autosave import Autosave
    from qworkbench.study.job import UnfinishedJob

Listener = Callable[[str], None]


@stored("Selection")
@dataclass(frozen=True)
class Selection:
    """A variant's name, a layer's full name, and a token's place in the last text that `Study.tokens` was given."""

    variant: str | None = None
    layer: str | None = None
    token: int | None = None


class StudyState(Shown):
    """The part of `Study` that holds its state."""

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
        base: str | PathLike[str] | None = None,
        progress: OnProgress | None = None,
    ) -> None:
        most = None if max_memory is None else byte_count("max_memory", max_memory)
        load_options = LoadOptions(device, dtype, stream, device_map, most)
        with watching(progress):
            self.original, self._summary = read_original(
                at_revision(model, revision), tokenizer, base, load_options, trust_remote_code
            )
        self._asked_dtype = None if dtype in (None, "auto") else self._summary.dtype
        # To tell later whether it was edited. A streamed model cannot be, and would have to be read whole.
        self._as_loaded = Fingerprint.of(self.model) if self.original.location and not self._summary.streamed else None
        # Cells and the widgets' worker both call in. Work holds the lock; reading state never needs it,
        # because state is replaced whole and not edited.
        self.lock = threading.RLock()
        self._calibration: Calibration | None = None
        self._variants: dict[str, Variant] = {}
        self.colours = {ORIGINAL: 0}
        self.results = Results()
        self.chosen_selection = Selection()  # only what was chosen; `selection` fills in the rest
        # What measures keep to spare themselves work, each under a key of its own. Either may be emptied at any time.
        self.cache: dict[object, Any] = {}
        self.calibration_cache: dict[object, Any] = {}
        self._budget_sensitivities: dict[tuple[str, Recipe, bool, bool], Sensitivities] = {}
        self._listeners: tuple[Listener, ...] = ()
        self._ballots = BallotBox()
        self._changed = False  # since it was made, opened or saved
        self._autosave: Autosave | None = None
        self._unfinished: tuple[UnfinishedJob, ...] = ()
        warn(self._summary.notices)

    @property
    def model(self) -> PreTrainedModel:
        """The original, as a transformers model."""
        return self.original.model

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The original's tokenizer."""
        return self.original.tokenizer

    @property
    def processor(self) -> Any:
        """A vision-language model's processor. A change to its settings holds for the images that follow."""
        return self.original.processor

    @property
    def summary(self) -> ModelSummary:
        """What was loaded: its size, device, dtype and context."""
        return self._summary

    @property
    def calibration(self) -> Calibration | None:
        """The tokens that methods learn from, or None until they are chosen."""
        return self._calibration

    @property
    def variants(self) -> Mapping[str, Variant]:
        """The variants by name, oldest first."""
        return MappingProxyType(self._variants)

    @property
    def arena(self) -> Arena:
        """Blind votes between the models."""
        return Arena(self)

    @property
    def selection(self) -> Selection:
        """What the views look at. Until something is chosen, it is the newest variant and the first layer."""
        chosen, newest = self.chosen_selection, next(reversed(self._variants), None)
        return replace(
            chosen, variant=chosen.variant or newest, layer=chosen.layer or next(iter(self.structure.viewed_layers))
        )

    def select(
        self, *, variant: Variant | str | None = None, layer: str | None = None, token: int | None = None
    ) -> Selection:
        """Change some of the selection. `token` is a place in the last text that `tokens` was given."""
        changes: dict[str, Any] = {}
        if variant is not None:
            changes["variant"] = self.name_of(variant)
        if layer is not None:
            changes["layer"] = self.structure.layer(layer).name
        if token is not None:
            if (damage := self.results.latest("tokens")) is None:
                raise SettingError("There is no text to choose a token of.", "Call study.tokens(text) first.")
            changes["token"] = whole_number("token", token, damage.first, len(damage.ids) - 1)
        self.chosen_selection = replace(self.chosen_selection, **changes)
        self.announce("selection")
        return self.selection

    def calibrate(
        self,
        text: Any = None,
        *,
        samples: int = DEFAULT_SAMPLES,
        seq_len: int | None = None,
        images: Any = None,
        progress: OnProgress | None = None,
    ) -> Calibration:
        """Choose the tokens that methods learn from: a corpus name, a file, strings, chats or token ids.

        By default, it is the built-in mixture of prose, code, other languages, mathematics and chats.

        images: a further sample for each, in a vision-language model. A folder, or a list of paths, PIL images,
            `(image, question)` or `(image, question, answer)`. The original writes any answer that is not given.
        """
        widest = self.structure.widest_input
        calibration = make_calibration(text, self.original, widest, samples, seq_len)
        if images is not None:
            with self.lock, reporting(progress) as report:
                calibration = with_image_samples(calibration, images, self.original, widest, report)
        self.use_calibration(calibration)
        warn(calibration.notices)
        return calibration

    def use_calibration(self, calibration: Calibration) -> None:
        """Take a calibration that is made already."""
        with self.lock:
            self._calibration, self.calibration_cache = calibration, {}
            self._tell_results()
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
            variant._name = name or self.free_name(variant.name)
            if any(variant.id == other.id for other in self._variants.values()):  # a copy of one that is here
                variant.id = new_id()
            self.colours = {**self.colours, variant.name: self._free_colour()}
            self._variants = {**self._variants, variant.name: variant}
            for old in {name for each in self.results for name, id in each.variants.items() if id == variant.id}:
                self.results.rename(old, variant.name)  # it was removed, and is back
            self._tell_results()
        self.announce("variants")
        return variant

    def rename(self, variant: Variant | str, name: str) -> None:
        """Give a variant another name. Its results and votes follow it."""
        with self.lock:
            old = self.name_of(variant)
            if name != old:
                self._check_name(name)
                self._variants[old]._name = name
                self._move(old, name)
        self.announce("variants")

    def remove(self, variant: Variant | str) -> None:
        """Free a variant. It leaves the tables, and its measurements stay in `results`."""
        with self.lock:
            self._move(self.name_of(variant), None)
        self.announce("variants")
        release_memory()

    def forget(self, *measurements: Measurement) -> None:
        """Delete measurements from `results`. They are computed again if asked for, and the next save lacks them."""
        if strangers := [each for each in measurements if not isinstance(each, Measurement)]:
            raise SettingError(f"A {type(strangers[0]).__name__} is not a measurement.", "Give items of study.results.")
        with self._following_the_text():
            self.results.drop(lambda each: each in measurements)
        for name in dict.fromkeys(each.measure for each in measurements):
            self.announce(name)

    def table(self) -> Table:
        rows = [(ORIGINAL, "float", "", size(self.original.stored_bytes))]
        rows += [(n, v.kind, f"{v.bits_per_weight:.2f}", size(v.file_bytes)) for n, v in self._variants.items()]
        note = f"{self._summary.name}, on {self._summary.device} in {self._summary.dtype}."
        return Table(("model", "kind", "bits per quantized weight", "size"), rows, [note])

    # For widgets and measures

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Hear of changes, on the thread that made them. Returns the function that unsubscribes.

        The listener gets "calibration", "variants", "selection", "arena", or the name of a measure.
        """
        self._listeners = (*self._listeners, listener)

        def unsubscribe() -> None:
            self._listeners = tuple(other for other in self._listeners if other is not listener)

        return unsubscribe

    def announce(self, change: str) -> None:
        """Tell the listeners. With autosave on, the change is on disk before they hear of it."""
        self._changed = self._changed or change != "selection"
        if self._autosave:
            self._autosave.hear(change)
        for listener in self._listeners:
            listener(change)

    def keep(self, measure: Measure, result: Any, settings: Mapping[str, Any] = {}, *, stopped: bool = False) -> None:
        """Put a result in the log, unless it is empty or the last one there."""
        if result and not (self.results and self.results[-1].result is result):
            entry = self._entry(measure, result, settings)
            models = {name: self.models([name])[name] for name in {ORIGINAL, *entry.variants} if name in self.colours}
            checksums = {self._id_of(name): checksum(each.model) for name, each in models.items() if measure.reused}
            self.results.add(replace(entry, time=time.time(), stopped=stopped, checksums=checksums))
            self.announce(measure.name)

    def earlier(self, measure: str, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
        """Each of these models with each result that it is in, oldest first, unless its weights have changed."""
        if log := self.results.of(measure):
            now = {
                name: (self._id_of(name), checksum(each.model))
                for name, each in self.models([ORIGINAL, *names]).items()
            }
            for entry, name in product(log, names):
                if name in entry.variants and {now[name], now[ORIGINAL]} <= entry.checksums.items():
                    yield name, entry.result

    def known(self, measure: str, fits: Callable[[Any], bool], names: Iterable[str]) -> dict[str, Any]:
        """Each of these variants' part of a finished result that `fits`, if it has one."""
        stopped = [id(each.result) for each in self.results if each.stopped]
        return {name: old[name] for name, old in self.earlier(measure, names) if fits(old) and id(old) not in stopped}

    @cached_property
    def structure(self) -> Structure:
        """The original's blocks and layers."""
        return find_structure(self.model)

    @property
    def calibration_batches(self) -> int | None:
        """How many the calibration makes on this device."""
        return len(batches(self._calibration.windows, self.model.device)) if self._calibration else None

    def chosen(self, variants: Sequence[Variant | str]) -> dict[str, Variant]:
        """These variants by name, or all of them if none is given."""
        names = [self.name_of(variant) for variant in variants if variant != ORIGINAL]
        return {name: self._variants[name] for name in (names if variants else self._variants)}

    def models(self, variants: Sequence[Variant | str] = ()) -> dict[str, LoadedModel]:
        """The original and then the `chosen` variants, each with its `model` and `tokenizer`."""
        return {ORIGINAL: self.original} | {name: variant.loaded for name, variant in self.chosen(variants).items()}

    def layer(self, pattern: str | None) -> Layer:
        """The one layer that a pattern names, or the selected one."""
        return self.structure.layer(str(self.selection.layer) if pattern is None else pattern)

    def variant_name(self, variant: Variant | str | None) -> str:
        """The name of this variant, or of the selected one."""
        if variant == ORIGINAL:
            raise SettingError("The original has no error to trace.", "Name a variant.")
        if (chosen := self.selection.variant if variant is None else variant) is None:
            raise SettingError("There is no variant to look at.", "Make one with study.quantize().")
        return self.name_of(chosen)

    def name_of(self, variant: Variant | str) -> str:
        """The name of a variant, once it is known to be in this study."""
        for name, member in self._variants.items():
            if variant is member or variant == name:
                return name
        if isinstance(variant, Variant):
            raise SettingError(f"{variant.name!r} is not in this study.", "Add it with study.add(variant).")
        remedy = choices(variant, self._variants) if self._variants else "Make one with study.quantize()."
        raise SettingError(f"There is no variant {variant!r}.", remedy)

    # Bookkeeping

    def _id_of(self, name: str) -> str:
        return self._variants[name].id if name in self._variants else name

    def _entry(self, measure: Measure, result: Any, settings: Mapping[str, Any]) -> Measurement:
        variants = {name: self._id_of(name) for name in result.about}
        calibration = self._calibration.hash if measure.calibrated and self._calibration else None
        return Measurement(measure.name, measure.protocol_of(result, settings), variants, result, calibration)

    def _tell_results(self) -> None:
        self.results.follow(
            {each.id for each in self._variants.values()}, self._calibration.hash if self._calibration else None
        )

    @contextmanager
    def _following_the_text(self) -> Iterator[None]:
        """A selected token is a place in the latest text, so it is dropped if that text goes."""
        before = getattr(self.results.latest("tokens"), "ids", None)
        yield
        if getattr(self.results.latest("tokens"), "ids", None) != before:
            self.chosen_selection = replace(self.chosen_selection, token=None)

    def _check_name(self, name: str) -> None:
        if not isinstance(name, str) or not name.strip():
            raise SettingError(f"{name!r} cannot name a variant.", "Give a word or two.")
        if name in self.colours:
            raise SettingError(f"The name {name!r} is taken.", "Choose another.")

    def free_name(self, wanted: str, *, besides: Sequence[str] = ()) -> str:
        """`wanted`, with a number after it if it is taken, or is among those that are kept `besides`."""
        numbered = (wanted if n == 1 else f"{wanted}-{n}" for n in count(1))
        return next(name for name in numbered if name not in self.colours and name not in besides)

    def _free_colour(self) -> int:
        return next(colour for colour in count() if colour not in self.colours.values())

    def _move(self, old: str, new: str | None) -> None:
        """Rename a variant wherever it is held, or forget it if `new` is None."""
        members = ByVariant(self._variants, self.colours).renamed(old, new)
        self._variants, self.colours = dict(members.entries), dict(members.colours)
        # Results and votes outlive their variant, under a name that no later one can be mistaken for.
        used = {*self.colours, *(name for each in self.results for name in each.variants), *self._ballots.names}
        label = new or next(name for n in count(1) if (name := f"{old} (removed{f', {n}' * (n > 1)})") not in used)
        with self._following_the_text():
            self._tell_results()
            self.results.rename(old, label)
        self._ballots.rename(old, label)
        if self.chosen_selection.variant == old:
            self.chosen_selection = replace(self.chosen_selection, variant=new)
