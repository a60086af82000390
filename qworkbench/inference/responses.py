"""Part a reply into its thinking, its words and its tool calls, as it is written.

transformers' `ResponseParser` does that, given a *response template*. Few tokenizers have one yet, so for the usual
ways of writing a call there is one here, chosen by the marks in the model's chat template.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing import ResponseParser

THINK = "<think>"
START = "<reply>"  # a response template has to say where in a prompt the reply begins
_JSON = {"content": "json", "repeats": True}
_NAMED = {"transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}}
# By what a chat template holds: how its model writes a call. The first that is found counts.
CALLS: dict[str, dict[str, Any]] = {
    "<parameter=": {  # Qwen3-Coder, Qwen3.5
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\s]+)>",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\s]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "repeats": True,
        **_NAMED,
    },
    "<tool_call>": {"open": "<tool_call>", "close": "</tool_call>", **_JSON},  # Qwen, SmolLM3, Granite 4, Hermes
    "[ARGS]": {  # Mistral, from its tokenizer 11 on
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[\s]+)(?:\[CALL_ID\]\w*)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        **_JSON,
        **_NAMED,
    },
    "[TOOL_CALLS]": {"open": "[TOOL_CALLS]", **_JSON},  # Mistral before that
    "<|tool_call|>": {"open": ["<|tool_call|>", "<tool_call>"], **_JSON},  # Granite 3
    '"parameters": ': {"open_pattern": r'^\s*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type)")', **_JSON},  # Llama 3
}


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass
class Response:
    """A reply, or what a piece of text adds to one."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


def reads_calls(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether we know how this model writes a call."""
    return "tool_calls" in _template(tokenizer, with_calls=True)["fields"]


def parse_reply(
    tokenizer: PreTrainedTokenizerBase, prompt_ids: Sequence[int], text: str, tools: Any = None, finish: str = "stop"
) -> Response:
    """A whole reply. With any `finish` but "stop", a call that is still open stays text."""
    return ResponseReader(tokenizer, prompt_ids, tools).add(text, finish)


class ResponseReader:
    """No text is lost: from a call that cannot be read on, the reply is all `content`, as the model wrote it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt_ids: Sequence[int], tools: Any = None) -> None:
        template, prompt = _template(tokenizer, with_calls=bool(tools)), str(tokenizer.decode(list(prompt_ids)))
        if template is not getattr(tokenizer, "response_template", None):  # a prompt may open the thinking
            prompt = START + THINK if prompt.rstrip().endswith(THINK) else ""
        self._parser: ResponseParser | None = ResponseParser(template, prefix=prompt, tools=tools)
        self._unsent = ""  # what has been read since the last words or call
        self._space = ""  # white space, which counts as content only beside words
        self._in_call = self._has_calls = self._has_words = self._has_parts = False

    def add(self, text: str, finish: str | None = None) -> Response:
        """What is now known. `finish` is given with the last piece."""
        new, rest = Response(), ""
        if self._parser is None:
            return Response(text)
        try:
            # A character at a time, so that when a call proves unreadable, we know where it began.
            for at, character in enumerate(text, 1):
                self._unsent, rest = self._unsent + character, text[at:]
                self._take(self._parser.feed(character), new)
            if finish and finish != "stop" and self._in_call:
                raise ValueError("The call was cut short.")
            if finish:
                self._take(self._parser.finalize()[1], new)
                new.content += "" if self._has_calls else self._space
        except (ValueError, KeyError, TypeError, RecursionError):
            new.content += self._space + self._unsent + rest
            self._parser = None
        return new

    def _take(self, events: list[dict[str, Any]], new: Response) -> None:
        for event in events:
            if event["field"] == "tool_calls":
                self._in_call = event["type"] != "region_close"
                if not self._in_call:
                    new.tool_calls += _calls(event["value"])
                    self._unsent, self._has_calls, self._has_parts = "", True, True
            elif event["type"] == "region_chunk":
                self._unsent = self._unsent.partition(event["text"])[2]
                if event["field"] != "content":
                    new.reasoning, self._has_parts = new.reasoning + event["text"], True
                elif event["text"].strip():
                    words = self._space + event["text"]
                    new.content += words.lstrip() if self._has_parts and not self._has_words else words
                    self._space, self._has_words = "", True
                else:
                    self._space += event["text"]
            elif event["type"] == "region_close" and event["field"] != "content":
                self._unsent = ""


def _template(tokenizer: PreTrainedTokenizerBase, with_calls: bool) -> dict[str, Any]:
    if own := getattr(tokenizer, "response_template", None):
        return own
    chat = tokenizer.chat_template or ""
    text = "".join(chat.values()) if isinstance(chat, Mapping) else chat
    fields = {
        "reasoning_content": {"open": THINK, "close": "</think>", "content": "text"},
        "content": {"content": "text"},
    }
    calls = next(({"tool_calls": how} for mark, how in CALLS.items() if with_calls and mark in text), {})
    return {"start_anchor": START, "fields": fields | calls}


def _calls(value: Any) -> list[ToolCall]:
    """One call or a list of them, each perhaps under "function", with "arguments" or "parameters"."""
    calls = []
    for call in value if isinstance(value, list) and value else [value]:
        call = call["function"] if isinstance(call, dict) and isinstance(call.get("function"), dict) else call
        name, arguments = call["name"], call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise TypeError("A call has a name, and arguments by name.")
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()  # Python reads more than JSON has
        calls.append(ToolCall(name, arguments))
    return calls
