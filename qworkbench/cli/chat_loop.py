"""The loop of a terminal chat: read a line, and answer it or obey it."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from qworkbench.cli.terminal import Simple
from qworkbench.compat.fastchat import Conversation
from qworkbench.core.errors import QWorkbenchError, SettingError, choices, warn
from qworkbench.core.progress import OnProgress
from qworkbench.data.conversations import Chat, Replies
from qworkbench.data.images import Image
from qworkbench.inference.chat import answer
from qworkbench.inference.generation import Sampling
from qworkbench.models.loaded import LoadedModel

COMMANDS = ("!!exit", "!!reset", "!!remove", "!!regen", "!!save", "!!load")
WITH_A_NAME = ("!!save", "!!load")


@dataclass
class Talk:
    models: Mapping[str, LoadedModel]
    sampling: Sampling
    terminal: Simple
    conversation: Conversation
    remembers: bool = True
    debug: bool = False
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    images: tuple[Image, ...] = ()  # they go with the first prompt of each conversation
    _asked: int = field(default=0, init=False)

    def run(self) -> None:
        """A mistake is shown, and the conversation goes on as it was."""
        if self.terminal.typed:
            sends = "Ctrl-D on a line of its own" if self.terminal.multiline else "Enter"
            _say(f"{sends} sends a prompt, and an empty one quits. Ctrl-C stops a reply.")
            _say("Commands: !!reset, !!remove, !!regen, !!save NAME, !!load NAME, !!exit.")
        while (line := self.terminal.read()).strip() not in ("", "!!exit"):
            before = self.conversation.system, self.conversation.sides
            try:
                if line.startswith("!!") and line[2:3].isalpha():
                    self._obey(*line.strip().split(maxsplit=1))
                else:
                    self.show_answer(line)
            except (QWorkbenchError, KeyboardInterrupt) as error:
                self.conversation.system, self.conversation.sides = before
                _say(f"Error: {error}" if isinstance(error, QWorkbenchError) else "Stopped. That reply is not kept.")

    def show_answer(self, prompt: str) -> None:
        with self.terminal.showing(len(self.models)) as show:
            replies = self.answer(prompt, lambda event: show({n: reply.text for n, reply in event.partial.items()}))
        warn(replies.notices)
        for name, reply in replies.items() if self.debug else ():
            rate = f", {reply.tokens_per_second:.1f} a second" if reply.tokens_per_second else ""
            _say(f"{name} read {self.models[name].tokenizer.decode(reply.prompt_ids)!r}")
            _say(f"and wrote {len(reply.token_ids)} tokens{rate}, on the {reply.path} decoder.")

    def answer(self, prompt: str, report: OnProgress) -> Replies:
        """Each prompt has the next seed, so that asking again gives another sample."""
        if not self.remembers:
            self.conversation.reset()
        asked = {name: self._chat(name, prompt) for name in self.models}
        sampling = replace(self.sampling, seed=(self.sampling.seed + self._asked) % 2**63)
        self._asked += 1
        replies = answer(self.models, asked, sampling, {}, report)
        for name, reply in replies.items():
            self.conversation.add(name, prompt, reply.text)
        return replies

    def _chat(self, name: str, prompt: str) -> Chat:
        messages = self.conversation.messages(name, prompt)
        if self.images:
            first = next(index for index, message in enumerate(messages) if message["role"] == "user")
            messages[first] = {**messages[first], "images": self.images}
        return Chat(messages, self.template_kwargs)

    def _obey(self, command: str, name: str = "") -> None:
        if command not in COMMANDS:
            raise SettingError(f"There is no command {command}.", choices(command, COMMANDS))
        if bool(name) != (command in WITH_A_NAME):
            raise SettingError(
                f"{command} takes {'no' if name else 'a'} name.", f"Write {command}{' NAME' * (not name)}."
            )
        name = name.strip("'\"")
        if command == "!!reset":
            self.conversation.reset()
            _say("The conversation starts over.")
        elif command == "!!remove":
            self.conversation.remove()
            _say("The last exchange is removed.")
        elif command == "!!regen":
            prompt = self.conversation.remove()
            warn([] if self.sampling.temperature else ["At temperature 0, a prompt always gets the same reply."])
            self.show_answer(prompt)
        elif command == "!!save":
            _say(f"Saved to {self.conversation.save(name)}.")
        else:
            self.conversation.load(name)
            self._replay()

    def _replay(self) -> None:
        for messages in zip(*self.conversation.sides.values(), strict=True):
            if messages[0]["role"] == "user":
                self.terminal.recall(messages[0]["content"])
                continue
            with self.terminal.showing(len(self.models)) as show:
                show({name: message["content"] for name, message in zip(self.models, messages, strict=True)})
        _say("Loaded." if self.remembers else "Loaded, but with --no-history the next prompt starts over.")


def _say(words: str) -> None:
    print(words, file=sys.stderr)
