"""Talk to the original and its variants side by side."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets

from qworkbench.core.display import ORIGINAL
from qworkbench.core.errors import SettingError
from qworkbench.data.conversations import Replies
from qworkbench.data.images import SUFFIXES, Image, images_in
from qworkbench.models.loading.source import has_vision
from qworkbench.study import Study
from qworkbench.widgets import markup, transcript
from qworkbench.widgets.chat_settings import ChatSettings
from qworkbench.widgets.controls import column, field, replace_children, row, show, styled
from qworkbench.widgets.panel import Call, StudyPanel, call
from qworkbench.widgets.picker import VariantPicker
from qworkbench.widgets.upload import Upload
from qworkbench.widgets.worker import Task


class _Page(anywidget.AnyWidget):
    """It takes no room. It brings the step's styles, hears Enter in the message box, and scrolls the transcript."""

    _esm = (files("qworkbench.widgets") / "chat.js").read_text(encoding="utf-8")
    sheet = traitlets.Unicode((files("qworkbench.widgets") / "chat.css").read_text(encoding="utf-8")).tag(sync=True)

    def __init__(self, on_enter: Callable[[str], None]) -> None:
        super().__init__(layout={"display": "none"})
        self.on_msg(lambda _, content, buffers: on_enter(str(content.get("text", ""))))

    def show_newest(self) -> None:
        self.send({})


class _Turn(widgets.HTML):
    """Each turn is its own widget, because every update sends a widget's whole text again."""

    replies: Replies | None = None

    def draw(self, replies: Replies, study: Study, *, live: bool = False) -> None:
        if live or replies is not self.replies:
            self.replies, self.value = None if live else replies, transcript.turn(replies, study.tokenizer, live=live)


class ChatPanel(StudyPanel):
    """Streams the replies of the original and its variants together, over several turns."""

    _step = "Chat"
    _measures = ("chat",)
    _title = "Hear the difference"
    _lead = (
        "Every model gets the same message, settings and seed. "
        "The first token where a variant leaves the original is marked."
    )
    _converses = True

    def __init__(self, study: Study) -> None:
        super().__init__(study)
        self._live: Replies | None = None  # the turn that is being written
        self._ended: set[tuple[str, int]] = set()  # older conversations and their lengths, which New chat hides
        self._asked, self._attached = "", ()
        self._picker = VariantPicker("Let this variant answer too", self._redraw)
        template = str(getattr(study.tokenizer, "chat_template", None) or "")
        self._completes = not template
        self._settings = ChatSettings(template)
        self._turns = column()
        self._transcript = styled(widgets.Box([self._turns]), "transcript")
        self._notes = widgets.HTML()
        self._message = field(
            widgets.Textarea,
            "Text to continue" if self._completes else "Message",
            "Enter sends it, and Shift+Enter starts a new line",
            rows=1,
            placeholder="The sky is blue because" if self._completes else "Why is the sky blue?",
        )
        self._speaker = field(
            widgets.Dropdown,
            "Send as",
            "When a model calls a tool, you write what that would give",
            options=[("Your message", "user"), ("The tool's result", "tool")],
        )
        self._page = _Page(self._guarded(self._enter))
        self._image = Upload(description="Add an image", accept=",".join(SUFFIXES))
        self._image.observe(lambda _: self._redraw(), ["value", "status"])
        show(self._image, has_vision(study.model.config))
        self._go = self._button("Send", "Ask all the models", self._ask, "primary", "main", "send")
        self._halt = self._button("Stop", "Stop the replies where they are", self._stop_tasks)
        self._clear = self._button("New chat", "Forget this conversation", self._ask_to_forget)
        composer = styled(self._message, "grow", "lines", "composer")
        self._lay_out(
            self._page,
            self._transcript,
            self._notes,
            row(composer, self._speaker, self._image, self._go, self._halt, self._clear),
            self._status,
            self._picker,
            self._settings,
        )

    @property
    def _conversation(self) -> list[Replies]:
        """The turns of the conversation that was spoken in last."""
        turns: list[Replies] = next(reversed(self._study.conversations), [])
        return [] if turns and (turns[0].conversation_id, len(turns)) in self._ended else turns

    @property
    def _last(self) -> Replies | None:
        return next(reversed(self._conversation), None)

    def _enter(self, text: str) -> None:
        self._message.value = text
        self._ask()

    def _ask(self) -> None:
        text = self._message.value
        if self._busy:
            return
        if not text.strip():
            raise SettingError("There is nothing to send.", "Type a message first.")
        after = self._last
        system, settings = ([], {}) if after else self._settings.opening()
        for file in (attached := self._image.value):
            self._image.value = ()  # one that cannot be read must not stay to stop every message
            settings["image"] = Image.of(file["content"], file["name"])
        messages = [*system, {"role": self._speaker.value, "content": text}]
        self._asked, self._attached, self._message.value, self._speaker.value = text, attached, "", "user"
        self._page.show_newest()
        keywords = {"after": after, **settings, **self._settings.sampling}
        asking = Call("chat", (messages, *self._picker.or_original), keywords)
        self._submit("Replying", asking, stoppable=False, timed=False)

    def _on_progress(self, task: Task) -> None:
        if task.progress and task.progress.partial:
            self._live = task.progress.partial
            self._draw_turns()

    def _on_end(self, task: Task) -> None:
        if task.error and not self._message.value and not (task.progress and task.progress.partial):
            self._message.value = self._asked  # nothing was answered, so it can be mended and sent again
            self._image.value = self._attached
        self._live = None

    def _hear(self, change: str) -> None:
        if change == "chat":
            self._live = None

    def _ask_to_forget(self) -> None:
        self._confirm("This conversation will be deleted from the study.", "Yes, forget it", self._forget)

    def _forget(self) -> None:
        if last := self._last:
            self._ended = {(turns[0].conversation_id, len(turns)) for turns in self._study.conversations}
            self._study.forget_chat(last)

    def _draw_turns(self) -> None:
        turns = [*self._conversation, *filter(None, [self._live])]
        shown = [*self._turns.children[: len(turns)]]
        replace_children(self._turns, shown + [_Turn() for _ in turns[len(shown) :]])
        for widget, replies in zip(self._turns.children, turns, strict=True):
            widget.draw(replies, self._study, live=replies is self._live)
        show(self._transcript, turns)
        show(self._notes, self._notes.value and (self._last or not turns))

    def _refresh(self) -> None:
        self._picker.refresh(self._study)
        last = self._last
        self._go.disabled = self._busy
        self._halt.disabled = not self._busy
        self._clear.disabled = self._busy or last is None
        self._settings.follow(last[ORIGINAL] if last else None, self._busy)
        show(self._speaker, last and last[ORIGINAL].template_kwargs.get("tools"))
        example = f"replies = {call('study.chat', self._message.placeholder)}"
        self._show_python(*(_as_python(self._conversation, self._study) or [example]))

        notices = list(last.notices) if last else []
        if late := [name for name in self._picker.chosen if last and name not in last]:
            notices.append(f"{', '.join(late)} will join by taking up the original's side of the conversation.")
        notices += filter(None, [self._image.status])
        self._image.description = self._image.value[0]["name"] if self._image.value else "Add an image"
        invitation = "Send a message, and the replies appear here side by side."
        if self._completes:
            invitation = "This is a base model, with no chat template. Begin a text, and it will be continued."
        self._notes.value = ("" if last else markup.empty(invitation)) + markup.notices(notices)
        self._draw_turns()


def _as_python(turns: list[Replies], study: Study) -> list[str]:
    lines, heard, template_kwargs = [], 0, dict[str, Any]()
    for replies in turns:
        reply, names = replies[ORIGINAL], [name for name in replies if name != ORIGINAL]
        said = [{key: value for key, value in m.items() if key != "images"} for m in reply.messages[heard:]]
        prompt = said[0]["content"] if len(said) == 1 and said[0]["role"] == "user" else said
        keywords = {
            "image": [image.name for image in images_in(reply.messages[heard:])] or None,
            "chat_template_kwargs": None if reply.template_kwargs == template_kwargs else dict(reply.template_kwargs),
            **replies.sampling,
        }
        line = call("study.chat", prompt, *([] if names == list(study.variants) else names or [ORIGINAL]), **keywords)
        lines.append(f"replies = {line[:-1]}, after=replies)" if heard else f"replies = {line}")
        heard, template_kwargs = len(reply.messages) + 1, dict(reply.template_kwargs)
    return lines
