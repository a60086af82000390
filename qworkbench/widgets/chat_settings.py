"""The Chat step's settings: how to sample, and what a conversation starts with."""

import json
from typing import Any

import ipywidgets as widgets

from qworkbench.core.errors import SettingError
from qworkbench.core.files import json_decoder, json_error
from qworkbench.data.conversations import Reply
from qworkbench.inference.generation import Sampling
from qworkbench.widgets.controls import field, fold, row, show, styled

TOOL_EXAMPLE = '[{"type": "function", "function": {"name": "weather", "description": "…", "parameters": {…}}}]'


class ChatSettings(widgets.Box):
    """It offers only what the model's `template` reads."""

    def __init__(self, template: str) -> None:
        self._sampling = {
            "max_new_tokens": field(
                widgets.BoundedIntText, "Longest reply", "In tokens", value=Sampling.max_new_tokens, min=1, max=8192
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
        fixed = "It holds for a whole conversation"
        self._thinking = field(
            widgets.Dropdown,
            "Thinking",
            f"Whether the model reasons before it answers. {fixed}",
            options=[("As the model has it", "default"), ("On", "on"), ("Off", "off")],
        )
        self._system = field(widgets.Textarea, "System prompt", f"What the model is told first. {fixed}", rows=2)
        self._tools = field(
            widgets.Textarea,
            "Tools",
            f"A JSON list of the functions that the model may ask for. None is ever run. {fixed}",
            rows=2,
            placeholder=TOOL_EXAMPLE,
        )
        show(self._system, template)
        show(self._thinking, "enable_thinking" in template)
        show(self._tools, "tools" in template)
        texts = row(styled(self._system, "grow", "lines"), styled(self._tools, "grow", "lines"))
        super().__init__([fold("Settings", row(*self._sampling.values(), self._thinking), texts)])
        styled(self, "column")

    @property
    def sampling(self) -> dict[str, Any]:
        return {key: control.value for key, control in self._sampling.items()}

    def opening(self) -> tuple[list[dict[str, str]], dict[str, Any]]:
        """The messages that go before a conversation's first, and the keywords of `Study.chat` for that turn."""
        system = [{"role": "system", "content": self._system.value}] if self._system.value.strip() else []
        thinking = {"on": True, "off": False}.get(self._thinking.value)
        return system, {"tools": self._read_tools(), "enable_thinking": thinking}

    def follow(self, last: Reply | None, busy: bool) -> None:
        """A conversation keeps what it started with, so the controls show that until it is over."""
        for control in (self._system, self._tools, self._thinking):
            control.disabled = busy or last is not None
        if last is not None:
            self._system.value = "\n".join(str(m["content"]) for m in last.messages if m["role"] == "system")
            tools, thinking = (last.template_kwargs.get(key) for key in ("tools", "enable_thinking"))
            self._tools.value = json.dumps(tools, ensure_ascii=False) if tools else ""
            self._thinking.value = {True: "on", False: "off", None: "default"}[thinking]

    def _read_tools(self) -> list[Any] | None:
        if not (text := self._tools.value.strip("\ufeff \t\r\n")):
            return None
        try:
            tools = json_decoder("Tools").decode(text)
        except (RecursionError, ValueError) as error:
            raise json_error(error, "Tools") from None
        tools = [tools] if isinstance(tools, dict) else tools
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise SettingError("Tools is not a list of functions.", f"Write it as in {TOOL_EXAMPLE}")
        return tools
