"""Step 7: talk to the original and its variants side by side."""

from typing import Any

import ipywidgets as widgets

from qworkbench.core.errors import SettingError
from qworkbench.data.conversations import Replies
from qworkbench.data.images import SUFFIXES, Image
from qworkbench.inference.generation import Sampling
from qworkbench.models.loading.source import has_vision
from qworkbench.study import Study
from qworkbench.widgets import markup, transcript
from qworkbench.widgets.controls import column, field, on_enter, replace_children, row, show, styled
from qworkbench.widgets.panel import Call, StudyPanel, call
from qworkbench.widgets.picker import VariantPicker
from qworkbench.widgets.upload import Upload
from qworkbench.widgets.worker import Task


class _Turn(widgets.HTML):
    """Each turn is its own widget, because every update sends a widget's whole text again."""

    replies: Replies | None = None

    def draw(self, replies: Replies, *, live: bool = False) -> None:
        if live or replies is not self.replies:
            self.replies, self.value = None if live else replies, transcript.turn(replies, live=live)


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
        self._sampling = {
            "max_new_tokens": field(
                widgets.BoundedIntText,
                "Longest reply",
                "In tokens",
                value=Sampling.max_new_tokens,
                min=1,
                max=8192,
            ),
            "temperature": field(
                widgets.BoundedFloatText,
                "Temperature",
                "At 0 each model takes its likeliest token, which is the fairest comparison",
                value=Sampling.temperature,
                max=5,
                step=0.1,
            ),
            "top_p": field(
                widgets.BoundedFloatText,
                "Top p",
                "Sample only from the likeliest tokens that add up to this probability",
                value=Sampling.top_p,
                min=0.01,
                max=1,
                step=0.01,
            ),
            "seed": field(widgets.BoundedIntText, "Seed", "Shared by all models", value=Sampling.seed, max=2**31),
        }
        self._turns = column()
        self._notes = widgets.HTML()
        self._completes = not getattr(study.tokenizer, "chat_template", None)
        self._message = field(
            widgets.Text,
            "Text to continue" if self._completes else "Message",
            "Press Enter to send it",
            placeholder="The sky is blue because" if self._completes else "Why is the sky blue?",
        )
        on_enter(self._message, self._guarded(self._ask))
        self._image = Upload(description="Add an image", accept=",".join(SUFFIXES))
        self._image.observe(lambda _: self._redraw(), ["value", "status"])
        show(self._image, has_vision(study.model.config))
        self._go = self._button("Send", "Ask all the models", self._ask, "primary")
        self._halt = self._button("Stop", "Stop the replies where they are", self._stop_tasks)
        self._clear = self._button("New chat", "Forget this conversation", self._forget)
        self._show_python(f"replies = {call('study.chat', self._message.placeholder)}")
        self._lay_out(
            row(*self._sampling.values(), styled(self._picker, "right")),
            self._turns,
            self._notes,
            row(styled(self._message, "grow"), self._image, self._go, self._halt, self._clear),
            self._status,
        )

    @property
    def _conversation(self) -> list[Replies]:
        """The turns of the conversation that was spoken in last."""
        turns: list[Replies] = next(reversed(self._study.conversations), [])
        return [] if turns and (turns[0].conversation_id, len(turns)) in self._ended else turns

    @property
    def _last(self) -> Replies | None:
        return next(reversed(self._conversation), None)

    def _ask(self) -> None:
        prompt = self._message.value
        if self._busy:
            return
        if not prompt.strip():
            raise SettingError("There is nothing to send.", "Type a message first.")
        after, names = self._last, self._picker.or_original
        settings: dict[str, Any] = {key: control.value for key, control in self._sampling.items()}
        changed = {key: value for key, value in settings.items() if value != getattr(Sampling, key)}
        for file in (attached := self._image.value):
            self._image.value = ()  # one that cannot be read must not stay to stop every message
            changed["image"], settings["image"] = file["name"], Image.of(file["content"], file["name"])
        line = call("study.chat", prompt, *self._picker.to_write(self._study), **changed)
        self._show_python(f"replies = {line[:-1]}, after=replies)" if after else f"replies = {line}")
        self._asked, self._attached, self._message.value = prompt, attached, ""
        self._submit(
            "Replying", Call("chat", (prompt, *names), {"after": after, **settings}), stoppable=False, timed=False
        )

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

    def _forget(self) -> None:
        if last := self._last:
            self._ended = {(turns[0].conversation_id, len(turns)) for turns in self._study.conversations}
            self._study.forget_chat(last)

    def _draw_turns(self) -> None:
        turns = [*self._conversation, *filter(None, [self._live])]
        shown = [*self._turns.children[: len(turns)]]
        replace_children(self._turns, shown + [_Turn() for _ in turns[len(shown) :]])
        for widget, replies in zip(self._turns.children, turns, strict=True):
            widget.draw(replies, live=replies is self._live)
        show(self._turns, turns)
        show(self._notes, self._notes.value and (self._last or not turns))

    def _refresh(self) -> None:
        self._picker.refresh(self._study)
        last = self._last
        self._go.disabled = self._busy
        self._halt.disabled = not self._busy
        self._clear.disabled = self._busy or last is None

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
