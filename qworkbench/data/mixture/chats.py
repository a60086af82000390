"""The mixture's chats and tool calls, in whatever form a model's template takes them."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from datetime import datetime

from transformers import PreTrainedTokenizerBase

from qworkbench.core.errors import TextError
from qworkbench.data.chats import has_template, templated_ids
from qworkbench.data.conversations import Chat, Message
from qworkbench.data.mixture.packing import scattered
from qworkbench.data.mixture.texts import sample_chats
from qworkbench.models.loaded import LoadedModel

# Some templates write today's date, and a job that is resumed tomorrow must find the same calibration. Templates are
# given only plain data, so the clock is replaced by a macro in their own language.
_FIELDS = "".join(f" | replace('%{code}', '{datetime(2025, 3, 14):%{code}}')" for code in "YymdBbAaHMS")
STOPPED_CLOCK = "{% macro strftime_now(format) %}{{ format" + _FIELDS + " }}{% endmacro %}\n"
TWO_ROUNDS: list[Message] = [{"role": role, "content": "Hello"} for role in ("user", "assistant") * 2]


def takes_chats(loaded: LoadedModel) -> bool:
    return has_template(loaded.tokenizer) and bool(_written(loaded, Chat(TWO_ROUNDS)))


def chat_windows(loaded: LoadedModel, length: int) -> Iterator[list[int]]:
    """Each window is one conversation, of as many short chats as fill it. So it has one BOS, and one system prompt."""
    system = "Be brief" in _written(loaded, Chat([{"role": "system", "content": "Be brief"}, *TWO_ROUNDS]))
    chats = sample_chats() if _takes_tools(loaded) else [*map(_with_tools_in_turns, sample_chats())]
    waiting = deque(scattered(chats))
    with suppress(TextError):  # if the template refuses one after all, the other kinds of text fill in
        usual = _ids(loaded, Chat(TWO_ROUNDS))
        while waiting:
            taken: list[Chat] = []
            ids: list[int] = []
            while waiting and len(ids) < length:
                taken.append(waiting.popleft())
                ids = _with_short_opening(_ids(loaded, _joined(taken, system)), usual, length // 2)
            yield ids[:length]


def chats_as_text() -> list[str]:
    """For a model that has no template."""
    return [
        "\n".join(f"{message['role'].title()}: {message['content']}" for message in _with_tools_in_turns(chat))
        for chat in sample_chats()
    ]


def _takes_tools(loaded: LoadedModel) -> bool:
    """Many templates pass over tools in silence. So we look for a description, a call and a result."""
    chat = next(chat for chat in sample_chats() if chat.template_kwargs)
    _, call, result, _ = chat
    chat.template_kwargs["tools"][0]["function"]["description"] = "QW7Tool"
    call["tool_calls"][0]["function"]["arguments"] = {"city": "QW7Call"}
    chat[2] = {**result, "content": "QW7Result"}
    written = _written(loaded, _joined([chat, Chat(TWO_ROUNDS)], False))
    return all(mark in written for mark in ("QW7Tool", "QW7Call", "QW7Result"))


def _with_tools_in_turns(chat: Chat) -> Chat:
    """The tools, the calls and their results as JSON in ordinary turns."""
    turns, tools = [], chat.template_kwargs.get("tools")
    for message in chat:
        role, content = message["role"], message["content"]
        if role == "user" and tools:
            content, tools = f"You can call these tools: {json.dumps(tools)}\n\n{content}", None
        elif role == "tool":
            role, content = "user", f"Result: {content}"
        elif "tool_calls" in message:
            content = "\n".join(json.dumps(call["function"]) for call in message["tool_calls"])
        turns.append({"role": role, "content": content})
    return Chat(turns)


def _joined(chats: Sequence[Chat], takes_system: bool) -> Chat:
    """A system prompt can stand only at the start. Elsewhere, the user says it."""
    messages: list[Message] = []
    for first, *others in chats:
        if first["role"] == "system" and (messages or not takes_system):
            first = {"role": "user", "content": f"{first['content']}\n\n{others.pop(0)['content']}"}
        messages += [first, *others]
    tools = [tool for chat in chats for tool in chat.template_kwargs.get("tools", ())]
    return Chat(messages, {"tools": tools} if tools else {})


def _with_short_opening(ids: list[int], usual: list[int], most: int) -> list[int]:
    """A template's own system prompt may fill a window, and make them all alike. Then its middle is left out."""
    opening = next((place for place, (a, b) in enumerate(zip(ids, usual, strict=False)) if a != b), 0)
    return ids if opening <= most else ids[: most - most // 2] + ids[opening - most // 2 :]


def _ids(loaded: LoadedModel, chat: Chat) -> list[int]:
    return templated_ids(_with_stopped_clock(loaded.tokenizer), chat, to_answer=False)


def _with_stopped_clock(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    if "strftime_now" not in str(given := tokenizer.chat_template):
        return tokenizer
    stopped = copy(tokenizer)
    if isinstance(given, dict):  # several templates, by name
        stopped.chat_template = {name: STOPPED_CLOCK + template for name, template in given.items()}
    else:
        stopped.chat_template = STOPPED_CLOCK + given
    return stopped


def _written(loaded: LoadedModel, chat: Chat) -> str:
    """What the template makes of a chat, or nothing if it refuses."""
    with suppress(TextError):
        return loaded.tokenizer.decode(_ids(loaded, chat))
    return ""
