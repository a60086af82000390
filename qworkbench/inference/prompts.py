"""What a caller asks a model, checked and turned into the tokens that it goes on from."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils import get_json_schema

from qworkbench.core.errors import SettingError, TextError, first_line
from qworkbench.data.chats import has_template, templated_ids
from qworkbench.data.conversations import Chat, Message
from qworkbench.data.records import as_message, plain, template_kwargs_in

# A string, messages, or a record of a data set: {"messages": [...], "tools": [...]}.
Prompt = str | Sequence[Message] | Mapping[str, Any]


def as_chat(prompt: Prompt, template_kwargs: Mapping[str, Any] | None = None) -> Chat:
    turns: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    turns = plain(turns.get("messages") if isinstance(turns, Mapping) else turns)
    if not isinstance(turns, list) or len(messages := [*filter(None, map(as_message, turns))]) < len(turns):
        raise TextError(
            "The prompt is neither a string nor a list of messages that hold only text.",
            'Write each message as {"role": "user", "content": "..."}. Give study.chat an image with image=.',
        )
    if not any(message["content"].strip() for message in messages):
        raise TextError("The prompt is empty.", "Write something for the model to answer.")
    _check_characters(messages)
    return Chat(messages, template_kwargs_of(None, None, {**template_kwargs_in(prompt), **(template_kwargs or {})}))


def template_kwargs_of(tools: Any, enable_thinking: Any, others: Any) -> dict[str, Any]:
    """All three in one, as plain JSON, since a reply keeps them. A tool may be a schema or a Python function."""
    if not isinstance(others, Mapping | None):
        raise SettingError(f"chat_template_kwargs cannot be {others!r}.", 'Give names and values: {"name": value}.')
    named = {"tools": tools, "enable_thinking": enable_thinking}
    found = plain(others or {}) | {name: plain(value) for name, value in named.items() if value is not None}
    if not isinstance(thinking := found.get("enable_thinking"), bool | None):
        raise SettingError(f"enable_thinking cannot be {thinking!r}.", "Give true or false, without quotes.")
    if (tools := found.get("tools")) is not None:
        if not isinstance(tools, list) or not all(isinstance(tool, dict) or inspect.isroutine(tool) for tool in tools):
            raise SettingError(f"tools cannot be {tools!r}.", "Give a list, with a JSON schema for each tool.")
        found["tools"] = [tool if isinstance(tool, dict) else _schema(tool) for tool in tools]
    try:
        return json.loads(json.dumps(found))
    except (TypeError, ValueError) as error:
        raise SettingError(f"A template cannot be given this: {first_line(error)}.", "Give only JSON values.") from None


def _check_characters(said: Any) -> None:
    if re.search("[\ud800-\udfff]", json.dumps(said, ensure_ascii=False, default=str)):  # bytes that were not decoded
        raise TextError("A message has broken characters, or is not UTF-8.", "Give it in UTF-8.")


def _schema(function: Any) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except Exception as error:  # transformers' own exceptions have no base class in common
        raise SettingError(
            f"{function.__name__} cannot be a tool: {first_line(error)}.", "Give it type hints and a docstring."
        ) from error


def unread_by(tokenizer: PreTrainedTokenizerBase, template_kwargs: Mapping[str, Any]) -> list[str]:
    """The variables that the model's template never mentions."""
    template = str(tokenizer.chat_template or "")
    return [name for name, value in template_kwargs.items() if name not in template and value not in (None, [])]


def prompt_ids(tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message]) -> list[int]:
    """A chat model gets its template. A base model gets one running text, each new prompt on its own line."""
    _check_characters(messages)
    if has_template(tokenizer):
        return templated_ids(tokenizer, messages, to_answer=True)
    if (isinstance(messages, Chat) and messages.template_kwargs.get("tools")) or any(
        "tool_calls" in message for message in messages
    ):
        raise TextError("The model has no chat template, so it cannot be told of tools.", "Leave them out.")
    text = ""
    for message in messages:
        text += ("\n" if text and message["role"] != "assistant" else "") + message["content"]
    return tokenizer(text, verbose=False).input_ids
