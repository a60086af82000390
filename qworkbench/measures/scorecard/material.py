"""From a scorecard's settings to the passages and prompts that it reads."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedModel

from qworkbench.core.errors import SettingError, switch, whole_number
from qworkbench.data.chats import has_template
from qworkbench.data.evaluation import Evaluation, Protocol, make_evaluation
from qworkbench.data.mixture.packing import scattered
from qworkbench.data.prompts import read_prompts
from qworkbench.data.scoring.long_text import LongText, long_text
from qworkbench.data.scoring.texts import TEXT_KINDS, WINDOW, scoring_windows
from qworkbench.data.tokens import check_ids, fingerprint, spread
from qworkbench.hardware.devices import free_memory
from qworkbench.measures.scorecard.behaviour import Question, built_in_questions, question
from qworkbench.measures.scorecard.scoring import Material
from qworkbench.models.loaded import LoadedModel
from qworkbench.models.offload import is_streamed

QUICK_WINDOWS, BRIEF_WINDOWS, MOST_OWN_WINDOWS = 8, 4, 128
OWN_WINDOW = 512
QUICK_CONTEXT, SHORTEST_CONTEXT = 4096, 512
SHORTEST_REPLY = 8
# What a block holds at its peak, in vectors of the model's width for each token, with room to spare.
WIDTHS_PER_TOKEN = 48


@dataclass(frozen=True)
class Chosen:
    """`evaluations` are the texts among the material, for telling whether a calibration has seen them."""

    material: Material
    method: str
    public_method: str  # without a word of the user's own text
    evaluations: tuple[Evaluation, ...]
    notices: tuple[str, ...]


def choose_material(
    loaded: LoadedModel, thorough: bool, brief: bool, windows: int | None, context: int | None, text: Any, prompts: Any
) -> Chosen:
    if switch("thorough", thorough) & switch("brief", brief):
        raise SettingError("A scorecard cannot be both thorough and brief.", "Choose one.")
    least = (BRIEF_WINDOWS if brief else QUICK_WINDOWS) if windows is None else whole_number("windows", windows, 1)
    most, notices = None if thorough else least, list[str]()

    texts = {kind: scoring_windows(loaded, kind)[:most] for kind in TEXT_KINDS}
    built_in = [window for each in texts.values() for _, window in each]
    check_ids(loaded, documents := [window.ids for window in built_in], "the scorecard's text")
    protocol = Protocol("the scorecard's passages", fingerprint(documents), WINDOW, None, len(built_in), len(built_in))
    evaluations = [Evaluation(built_in, protocol, (), documents)]

    # A base model has no chats of its own. It continues the same prompts, which still shows whether it loops.
    kinds = ("chat", "json", "tools")[: 1 if brief else 3] if has_template(loaded.tokenizer) else ()
    questions = {kind: _with_room(loaded, built_in_questions(loaded, kind))[:most] for kind in kinds}
    if not has_template(loaded.tokenizer):
        plain = [replace(each, kind="continuation") for each in built_in_questions(loaded, "chat")]
        questions["continuation"] = _with_room(loaded, plain)[:most]
        notices.append(f"{loaded.name} has no chat template, so chats, JSON and tool calls are not tried.")
    if brief and is_streamed(loaded.model):
        questions = {}
        notices.append("A streamed model is read whole for each token, so a brief scorecard has no replies.")
    counts = dict.fromkeys([*texts, *questions], least)

    depth = "Thorough" if thorough else "Brief" if brief else "Quick"
    prompted = f", and {sum(map(len, questions.values()))} prompts" if any(questions.values()) else ""
    parts = [
        f"{depth} scorecard: {f'from {least} of each kind up to ' * thorough}{len(built_in)} model-written passages of "
        f"up to {loaded.window_length(WINDOW)} tokens (hash {protocol.text_hash[:8]}){prompted}"
    ]
    if long := _long_text(loaded, thorough, brief, context, notices):
        parts.append(f"one text of {len(long.ids):,} tokens")
    public = "; ".join(parts)
    if text is not None:
        count = max(least, MOST_OWN_WINDOWS) if thorough else least
        evaluations.append(own := make_evaluation(text, loaded, loaded.window_length(OWN_WINDOW), None, count))
        labelled = [(f"Window {place + 1}", w) for place, w in zip(own.protocol.places, own.windows, strict=True)]
        # A thorough run may end early, so any first few have to be spread through the text.
        texts["text"], counts["text"] = scattered(labelled) if thorough else labelled, least
        parts.append(f"your text is {own.protocol}")
    if prompts is not None:
        given, read = read_prompts(prompts)
        asked = [question(loaded, "prompts", each) for each in spread(given, None if thorough else 4 * least)]
        if len(_with_room(loaded, asked)) < len(asked):
            raise SettingError(f"A prompt leaves no room to reply in {loaded.context} tokens.", "Shorten it.")
        questions["prompts"], counts["prompts"], notices = asked, len(asked), [*notices, *read]
        digest = fingerprint([[*each.text.encode()] for each in asked])
        parts.append(f"{len(asked)} of your {len(given)} prompts (hash {digest[:8]})")
    questions = {kind: each for kind, each in questions.items() if each}
    material = Material(texts, questions, long, counts, timed=not brief)
    return Chosen(material, "; ".join(parts), public, tuple(evaluations), tuple(notices))


def _with_room(loaded: LoadedModel, questions: list[Question]) -> list[Question]:
    return [each for each in questions if not loaded.context or len(each.ids) + SHORTEST_REPLY <= loaded.context]


def _peak_bytes(model: PreTrainedModel, tokens: int) -> int:
    """Eager attention holds each head's scores a few times over, and a sliding window needs a mask of that shape."""
    config, each = model.config.get_text_config(), model.dtype.itemsize
    # PyTorch's own attention falls back to that on a GPU in float32.
    eager = config._attn_implementation != "sdpa" or (model.device.type != "cpu" and each == 4)
    squares = 3 * getattr(config, "num_attention_heads", 1) if eager else 2 * bool(getattr(config, "sliding_window", 0))
    return int(tokens * (WIDTHS_PER_TOKEN * config.hidden_size * each + 4 * squares * tokens))


def _long_text(
    loaded: LoadedModel, thorough: bool, brief: bool, asked: int | None, notices: list[str]
) -> LongText | None:
    if asked is None:
        length = 0 if brief else (thorough and loaded.context) or loaded.window_length(QUICK_CONTEXT)
    elif (length := whole_number("context", asked, 0, loaded.context)) and length < SHORTEST_CONTEXT:
        raise SettingError(f"A context of {length} tokens is not long.", f"Give {SHORTEST_CONTEXT} or more, or 0.")
    if length < SHORTEST_CONTEXT:
        return None
    fits = length
    while fits > SHORTEST_CONTEXT and _peak_bytes(loaded.model, fits) > free_memory(loaded.model.device):
        fits = max(SHORTEST_CONTEXT, 2 ** ((fits - 1).bit_length() - 1))
    if fits < length:
        notices.append(f"There is memory for a text of {fits:,} tokens, and not of {length:,}.")
    long = long_text(loaded, fits)
    if long.fresh < len(long.ids):
        notices.append(f"After {long.fresh:,} tokens, the long text repeats its paragraphs in another order.")
    return long
