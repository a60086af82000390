"""Choose a model, see whether it fits, and load it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import ipywidgets as widgets
import torch

from qworkbench.core.display import size
from qworkbench.core.errors import SettingError
from qworkbench.core.files import expanded
from qworkbench.core.progress import OnProgress
from qworkbench.formats.common.contents import STUDY_FILE
from qworkbench.formats.common.load import preview_original
from qworkbench.models.loading.summary import ModelSummary
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.controls import field, fold, on_enter, row, set_style, show, styled
from qworkbench.widgets.panel import Panel, call
from qworkbench.widgets.recent import RecentPanel

SUGGESTIONS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "A small chat model, quick enough for a laptop",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "A larger chat model, which takes longer",
    "openai-community/gpt2": "A base model: it continues a text, and does not chat",
    "distilbert/distilgpt2": "Half the depth of GPT-2, and the quickest here",
}

Choice = tuple[str, str | None]  # a model's name, and a device or None


class ModelPanel(Panel):
    """Shows a study's model, or loads one. The study that it loads is its `study`."""

    _step = "Model"
    _title = "Choose a model"
    _lead = "Any language model from Hugging Face, or from a folder. The original is never changed."
    _needs = "nothing"

    def __init__(self, study: Study | None = None) -> None:
        super().__init__(study)
        self._others_at_work: Callable[[], bool] = lambda: False  # the workbench knows
        self._previewed: tuple[Choice, ModelSummary] | None = None
        self._name = field(
            widgets.Text,
            "Name or folder",
            "Such as openai-community/gpt2, a model's or an adapter's folder, a float GGUF file, or a saved study",
            self._redraw,
            value=_place_of(study) if study else next(iter(SUGGESTIONS)),
        )
        on_enter(self._name, self._guarded(self._check))
        self._device = field(
            widgets.Dropdown,
            "Device",
            "Automatic takes a GPU where there is one",
            self._redraw,
            options=[("Automatic", None), ("CPU", "cpu")],
            index=0,
        )
        self._loaded_as = self._wanted if study else None
        self._trust = field(
            widgets.Checkbox,
            "Run the model's own code",
            "Some models ship Python, which then runs with your permissions. Allow only what you trust.",
            self._redraw,
        )
        # Consent is for one model, and must not carry over to the next.
        self._name.observe(lambda _: setattr(self._trust, "value", False), "value")
        self._check_button = self._button(
            "Check size", "Read only its configuration, to see whether it fits", self._check
        )
        self._load_button = self._button("Load model", "Fetch and load its weights", self._ask_to_load, "main")
        self._chips = {
            name: self._button(name.split("/")[1], words, partial(self._pick, name), "chip")
            for name, words in SUGGESTIONS.items()
        }
        self._facts, self._recent = widgets.HTML(), RecentPanel(self._guarded(self._ask_to_go_on))
        self._original = field(
            widgets.Text,
            "Its original",
            "Only if the study's model has moved: where it is now",
            self._redraw,
            placeholder="where it was",
        )
        self._base = field(
            widgets.Text,
            "Its base model",
            "For an adapter: the model that it was trained on",
            self._redraw,
            placeholder="the one that it names",
        )
        self._lay_out(
            row(
                styled(self._name, "grow"),
                styled(self._original, "medium"),
                self._device,
                self._check_button,
                self._load_button,
            ),
            styled(row(*self._chips.values(), styled(self._trust, "right")), "tight"),
            self._status,
            self._facts,
            fold("More settings", self._base),
            self._recent,
        )

    @property
    def _wanted(self) -> Choice:
        return self._name.value.strip(), self._device.value

    @property
    def _is_saved_study(self) -> bool:
        with suppress(OSError, ValueError):  # what is being typed need not be a path at all
            return (expanded(self._wanted[0]) / STUDY_FILE).is_file()
        return False

    def _pick(self, name: str) -> None:
        self._name.value = name
        if self._wanted != self._loaded_as:
            self._check()

    def _check(self) -> None:
        if self._is_saved_study:
            return
        choice, trust = self._read()
        self._run("Reading the configuration", lambda _: self._preview(choice, trust), stoppable=False)

    def _ask_first(self, action: Callable[[], None]) -> None:
        """Another model takes the place of this one's study."""
        study = self._study
        if self._others_at_work():
            self._confirm("Work on this model is under way, and another model would stop it.", "Yes, stop it", action)
        elif study and study.unsaved and (study.variants or study.results):
            held = f"{markup.count(len(study.variants), 'variant')} and {markup.count(len(study.results), 'result')}"
            self._confirm(f"This model's study, with {held}, is not all saved.", "Yes, leave it", action)
        else:
            action()

    def _ask_to_load(self) -> None:
        self._read()
        self._ask_first(self._load)

    def _ask_to_go_on(self, study: Study) -> None:
        self._ask_first(lambda: self._go_on(study))

    def _go_on(self, study: Study) -> None:
        with self._quietly():
            self._name.value = _place_of(study)
        self._adopt(study, self._wanted)

    def _opening(self) -> dict[str, str | bool | None]:
        """The keywords of `Study` or `Study.open`."""
        moved = {"model": self._original.value.strip() or None} if self._is_saved_study else {}
        return {**moved, "base": self._base.value.strip() or None, "device": self._device.value}

    def _load(self) -> None:
        (choice, trust), saved = self._read(), self._is_saved_study
        settings: dict[str, Any] = {**self._opening(), "trust_remote_code": trust}

        def work(progress: OnProgress) -> None:
            if not saved and not settings["base"]:
                self._preview(choice, trust)
            study = (Study.open if saved else Study)(choice[0], **settings, progress=progress)
            study.structure  # noqa: B018  (found here, so that no click has to wait for it)
            self._guarded(self._adopt)(study, choice)

        self._run(f"Loading {choice[0]}", work)

    def _read(self) -> tuple[Choice, bool]:
        if not self._name.value.strip():
            raise SettingError("No model is named.", "Type its name or its folder, or pick a suggestion.")
        return self._wanted, self._trust.value

    def _preview(self, choice: Choice, trust: bool) -> None:
        name, device = choice
        self._previewed = (choice, preview_original(name, trust, device))
        self._redraw()

    def _adopt(self, study: Study, choice: Choice) -> None:
        self._loaded_as = choice
        self._watch(study)

    def _on_shown(self) -> None:
        self._recent._redraw()

    def _is_done(self) -> bool:
        return self._study is not None

    def _refresh(self) -> None:
        study, summary = self._study, None
        name = self._wanted[0]
        loaded = self._wanted == self._loaded_as
        if study and loaded:
            summary = study.summary
        elif self._previewed and self._previewed[0] == self._wanted:
            summary = self._previewed[1]

        for control in (self._name, self._device, self._trust, self._original, self._base, *self._chips.values()):
            control.disabled = self._busy
        self._check_button.disabled = self._load_button.disabled = self._busy or loaded
        set_style(self._load_button, "primary", not loaded)
        for suggested, chip in self._chips.items():
            set_style(chip, "current", suggested == name)

        saved = self._is_saved_study
        show(self._original, saved)
        self._load_button.description = "Open study" if saved else "Load model"
        facts = markup.hint("This is a saved study. It opens with its variants, results and votes.") if saved else ""
        self._facts.value = _describe(summary, study if loaded else None) if summary else facts
        show(self._facts, self._facts.value)
        trust = self._trust.value or None
        opening = call("qw.Study.open" if saved else "qw.Study", name, **self._opening(), trust_remote_code=trust)
        self._show_python("", f"study = {opening}")


def _place_of(study: Study) -> str:
    original = study.original
    return str((original.location or original.folder) if original.folder else study.summary.name)


def _describe(summary: ModelSummary, loaded: Study | None) -> str:
    stored = (
        loaded.original.stored_bytes if loaded else summary.parameters * getattr(torch, summary.stored_dtype).itemsize
    )
    millions = summary.parameters / 1e6
    context = f", context {summary.context:,}" if summary.context else ""
    tiles = markup.tiles(
        ("Size", size(stored), f"as {summary.stored_dtype}"),
        ("Memory to run it here", size(summary.bytes), f"as {summary.dtype}, on {summary.device}"),
        ("Parameters", f"{millions / 1e3:.1f} B" if millions >= 1e3 else f"{millions:.3g} M", summary.family),
        ("Blocks", str(summary.blocks), f"width {summary.width:,}{context}"),
    )
    if loaded:
        verdict = markup.answer(f"{summary.name} is loaded.")
    elif summary.fits:
        verdict = markup.answer(f"It fits in the {size(summary.free_bytes)} that is free. Load it to go on.")
    else:
        words = f"It does not fit in the {size(summary.free_bytes)} that is free. Choose a smaller model, or free some."
        verdict = markup.notices([words], "error")
    origin = markup.notices([f"{summary.name} is {summary.origin}."] if summary.origin else [], "plain")
    return verdict + tiles + origin + markup.notices(summary.notices)
