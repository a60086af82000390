"""Step 1: choose a model, see whether it fits, and load it."""

from contextlib import suppress
from functools import partial

import ipywidgets as widgets

from qworkbench.core.display import size
from qworkbench.core.errors import SettingError
from qworkbench.core.files import expanded
from qworkbench.core.progress import OnProgress
from qworkbench.formats.common.contents import STUDY_FILE
from qworkbench.formats.common.load import preview_original
from qworkbench.models.loading.summary import ModelSummary
from qworkbench.study import Study
from qworkbench.widgets import markup
from qworkbench.widgets.controls import field, on_enter, row, set_style, styled
from qworkbench.widgets.panel import Panel, call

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
    _lead = "Any causal language model, from the Hugging Face hub or a folder. The original is never changed."

    def __init__(self, study: Study | None = None) -> None:
        super().__init__(study)
        self._previewed: tuple[Choice, ModelSummary] | None = None
        self._name = field(
            widgets.Text,
            "Hub id or folder",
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
        self._load_button = self._button("Load model", "Fetch and load its weights", self._load)
        self._chips = {
            name: self._button(name.split("/")[1], words, partial(self._pick, name), "chip")
            for name, words in SUGGESTIONS.items()
        }
        self._facts = widgets.HTML()
        self._lay_out(
            row(styled(self._name, "grow"), self._device, self._check_button, self._load_button),
            styled(row(*self._chips.values(), styled(self._trust, "right")), "tight"),
            self._status,
            self._facts,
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

    def _load(self) -> None:
        choice, trust = self._read()
        (name, device), saved = choice, self._is_saved_study

        def work(progress: OnProgress) -> None:
            if not saved:
                self._preview(choice, trust)
            study = (Study.open if saved else Study)(name, device=device, trust_remote_code=trust)
            study.structure  # noqa: B018  (found here, so that no click has to wait for it)
            self._guarded(self._adopt)(study, choice)

        self._run(f"Loading {name}", work, stoppable=False)

    def _read(self) -> tuple[Choice, bool]:
        if not self._name.value.strip():
            raise SettingError("No model is named.", "Type a hub id or a folder, or pick a suggestion.")
        return self._wanted, self._trust.value

    def _preview(self, choice: Choice, trust: bool) -> None:
        name, device = choice
        self._previewed = (choice, preview_original(name, trust, device))
        self._redraw()

    def _adopt(self, study: Study, choice: Choice) -> None:
        self._loaded_as = choice
        self._watch(study)

    def _is_done(self) -> bool:
        return self._study is not None

    def _refresh(self) -> None:
        study, summary = self._study, None
        name, device = self._wanted
        loaded = self._wanted == self._loaded_as
        if study and loaded:
            summary = study.summary
        elif self._previewed and self._previewed[0] == self._wanted:
            summary = self._previewed[1]

        for control in (self._name, self._device, self._trust, *self._chips.values()):
            control.disabled = self._busy
        self._check_button.disabled = self._load_button.disabled = self._busy or loaded
        set_style(self._load_button, "primary", not loaded)
        for suggested, chip in self._chips.items():
            set_style(chip, "current", suggested == name)

        facts = markup.empty("Check or load the model to see its size, its blocks and whether it fits.")
        self._load_button.description = "Open study" if self._is_saved_study else "Load model"
        if self._is_saved_study:
            facts = markup.empty("This is a saved study. It opens with its variants, results and votes.")
        if summary is not None:
            facts = _describe(summary, loaded)
        if study and study.variants and not loaded:
            variants = markup.count(len(study.variants), "variant")
            loss = f"Another model starts a new study, without this one's {variants}. Save what you need first."
            facts = markup.notices([loss]) + facts
        self._facts.value = facts
        self._show_python(
            "import qworkbench as qw",
            "",
            "study = "
            + call(
                "qw.Study.open" if self._is_saved_study else "qw.Study",
                name,
                device=device,
                trust_remote_code=self._trust.value or None,
            ),
        )


def _place_of(study: Study) -> str:
    original = study.original
    return str((original.location or original.folder) if original.folder else study.summary.name)


def _describe(summary: ModelSummary, loaded: bool) -> str:
    millions = summary.parameters / 1e6
    context = f", context {summary.context:,}" if summary.context else ""
    tiles = markup.tiles(
        ("Parameters", f"{millions / 1e3:.1f} B" if millions >= 1e3 else f"{millions:.3g} M", summary.family),
        ("Blocks", str(summary.blocks), f"width {summary.width:,}{context}"),
        ("Device", summary.device, f"runs in {summary.dtype}, stored in {summary.stored_dtype}"),
        ("Memory", size(summary.bytes), f"of {size(summary.free_bytes)} free"),
    )
    if loaded:
        verdict = markup.notices([f"{summary.name} is loaded."], "good")
    elif summary.fits:
        verdict = markup.notices(["It fits. Load it to go on."], "plain")
    else:
        verdict = markup.notices(["It does not fit. Choose a smaller model, or free some memory."], "error")
    origin = markup.notices([f"{summary.name} is {summary.origin}."] if summary.origin else [], "plain")
    return tiles + verdict + origin + markup.notices(summary.notices)
