"""OpenAI's `/v1/chat/completions` and `/v1/completions`."""

import json
import math
import time
import uuid
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from qworkbench.core.errors import SettingError, TextError
from qworkbench.data.chats import has_template, with_parsed_arguments
from qworkbench.data.conversations import Chat
from qworkbench.inference.completion import Completion, Token
from qworkbench.inference.echo import Echo
from qworkbench.inference.logits_processors import LogitsProcessors
from qworkbench.inference.prompts import as_chat, prompt_ids, template_kwargs_of, unread_by
from qworkbench.inference.responses import ResponseReader, reads_calls
from qworkbench.serve.model import Exchange, Served, finished, repeated, sampling_of
from qworkbench.serve.schemas import MOST_ANSWERS, ChatBody, OpenAIBody, TextBody


class _OpenAI(Exchange):
    """What the two routes share. They differ in how a prompt is given and how a choice is written."""

    prefix: str
    kinds: tuple[str, str]  # the reply's `object`, whole and streamed

    def __init__(self, served: Served, body: OpenAIBody) -> None:
        self._served, self.streams, self._reports_usage = served, body.stream, body.stream_options.include_usage
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": served.name}
        self.ignored = [] if body.model in (None, served.name) else [f"model (this is {served.name}, not {body.model})"]

    def _order(
        self,
        body: OpenAIBody,
        prompts: Sequence[list[int]],
        lengths: Sequence[int],
        kind: type[Completion] = Completion,
        **more: Any,
    ) -> None:
        if body.best_of not in (None, body.n):
            raise SettingError("This server cannot honour best_of.", "Leave it out.")
        if body.n * len(prompts) > MOST_ANSWERS:
            raise SettingError(f"This asks for more than {MOST_ANSWERS} answers.", "Send several requests.")
        biased = self._served.token_ids("logit_bias", [int(key) for key in body.logit_bias])
        processors = LogitsProcessors(
            **body.model_dump(include={"repetition_penalty", "presence_penalty", "frequency_penalty"}),
            bias=dict(zip(biased, body.logit_bias.values(), strict=True)),
        )
        more |= self._served.stops("stop", body.stop) | {"cuts_stop_text": True, "ignores_stop_token": body.ignore_eos}
        self._prompt_tokens = sum(map(len, prompts))
        self.completions = [
            each
            for ids, length in zip(prompts, lengths, strict=True)
            for each in repeated(kind(ids, sampling_of(body, length, body.temperature, processors), **more), body.n)
        ]

    def _choice(self, index: int, tokens: Sequence[Token], first: int) -> dict[str, Any]:
        """An answer's text and odds, from its token `first` on."""
        raise NotImplementedError

    def whole(self, answers: Sequence[Sequence[Token]]) -> dict[str, Any]:
        choices = [self._numbered(index, tokens, 0) for index, tokens in enumerate(answers)]
        return {**self._head, "object": self.kinds[0], "choices": choices, "usage": self._usage(answers)}

    def events(self, answers: Sequence[Sequence[Token]], index: int) -> str:
        head, tokens = {**self._head, "object": self.kinds[1]}, answers[index]
        events = _event({**head, "choices": [self._numbered(index, tokens, len(tokens) - 1)]})
        if not finished(answers):
            return events
        usage = _event({**head, "choices": [], "usage": self._usage(answers)}) if self._reports_usage else ""
        return f"{events}{usage}data: [DONE]\n\n"

    @staticmethod
    def error(status: int, message: str) -> tuple[int, dict[str, Any]]:
        kind = "invalid_request_error" if status < 500 else "server_error"
        return status, {"error": {"message": message, "type": kind, "param": None, "code": None}}

    def last_event(self, status: int, message: str) -> str:
        return _event(self.error(status, message)[1])

    def _numbered(self, index: int, tokens: Sequence[Token], first: int) -> dict[str, Any]:
        return {"index": index, "finish_reason": tokens[-1].finish, **self._choice(index, tokens, first)}

    def _usage(self, answers: Sequence[Sequence[Token]]) -> dict[str, int]:
        echoed = sum(len(each.prompt_ids) for each in self.completions if isinstance(each, Echo))
        read, written = self._prompt_tokens, sum(map(len, answers)) - echoed
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _word(self, token: int) -> str:
        return self._served.loaded.tokenizer.decode([token])


class ChatCompletion(_OpenAI):
    schema, prefix, kinds = ChatBody, "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, served: Served, body: ChatBody) -> None:
        super().__init__(served, body)
        tokenizer, messages = served.loaded.tokenizer, _chat(served, body)
        idle = {"top_logprobs": not body.logprobs, "max_tokens": body.max_completion_tokens}
        overruled = [key for key in idle if idle[key] and key in body.model_fields_set]
        self.ignored = [*self.ignored, *overruled, *unread_by(tokenizer, messages.template_kwargs)]
        served.check_length("".join(message["content"] for message in messages))
        try:
            ids = prompt_ids(tokenizer, Chat(map(with_parsed_arguments, messages), messages.template_kwargs))
        except TextError:  # DeepSeek's templates take a call's arguments only as OpenAI's string
            ids = prompt_ids(tokenizer, messages)
        key = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
        length = served.new_tokens(key, getattr(body, key), ids, usual=served.limits.tokens)
        self._odds, rivals = body.logprobs, body.top_logprobs if body.logprobs else None
        tools = messages.template_kwargs.get("tools")  # many models mark a call with special tokens
        said = messages if has_template(tokenizer) else ()
        self._order(body, [ids], [length], messages=said, rivals=rivals, shows_special_tokens=bool(tools))
        known = tools and reads_calls(tokenizer)
        self._readers = [ResponseReader(tokenizer, ids, tools) for _ in self.completions] if known else []
        self._calls = [0] * len(self.completions)  # that each answer has made
        if tools and not known:
            self.notices = ["The way that this model writes a tool call is not known, so calls stay in content."]

    def _message(self, index: int, text: str, finish: str | None) -> dict[str, Any]:
        """What some more of an answer's text adds to its message."""
        if not self._readers:
            return {"content": text}
        new, calls = self._readers[index].add(text, finish), []
        for name, arguments in new.tool_calls:
            function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
            # Mistral's templates take back only an id of nine letters and digits.
            call = {"id": uuid.uuid4().hex[:9], "type": "function", "function": function}
            calls.append({"index": self._calls[index], **call} if self.streams else call)
            self._calls[index] += 1
        parts = {"reasoning_content": new.reasoning, "tool_calls": calls}
        return {"content": new.content or (None if calls else ""), **{key: part for key, part in parts.items() if part}}

    def _choice(self, index: int, tokens: Sequence[Token], first: int) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            word = self._word(token)
            return {"token": word, "logprob": logprob, "bytes": None if "\ufffd" in word else list(word.encode())}

        finish = tokens[-1].finish
        message = self._message(index, "".join(token.text for token in tokens[first:]), finish)
        odds = (entry(t.id, t.logprob) | {"top_logprobs": [entry(*r) for r in t.rivals]} for t in tokens[first:])
        return {
            "delta" if self.streams else "message": message if first else {"role": "assistant", **message},
            "finish_reason": "tool_calls" if finish == "stop" and self._calls[index] else finish,
            "logprobs": {"content": [*odds]} if self._odds else None,
        }


class TextCompletion(_OpenAI):
    schema, prefix, kinds = TextBody, "cmpl", ("text_completion", "text_completion")

    def __init__(self, served: Served, body: TextBody) -> None:
        super().__init__(served, body)
        given = body.prompt
        several = isinstance(given, list) and given and isinstance(given[0], str | list)
        # One too many is enough to be refused.
        prompts = [served.prompt_ids("prompt", each) for each in (given[: MOST_ANSWERS + 1] if several else [given])]
        if body.max_tokens == 0 and not body.echo:
            raise SettingError("max_tokens is 0, so there is nothing to send.", "Give 1 or more, or set echo.")
        lengths = [max(1, served.new_tokens("max_tokens", body.max_tokens, ids)) for ids in prompts]
        self._odds = body.logprobs is not None
        echo = {"goes_on": body.max_tokens != 0} if body.echo else {}
        self._order(body, prompts, lengths, Echo if echo else Completion, rivals=body.logprobs, **echo)
        self._sent = [0] * len(self.completions)  # characters of each answer

    def _choice(self, index: int, tokens: Sequence[Token], first: int) -> dict[str, Any]:
        new, odds = tokens[first:], None
        *offsets, self._sent[index] = accumulate((len(token.text) for token in new), initial=self._sent[index])
        if self._odds:
            odds = {
                "tokens": [self._word(token.id) for token in new],
                "token_logprobs": [None if math.isnan(token.logprob) else token.logprob for token in new],
                "top_logprobs": [None if math.isnan(token.logprob) else self._likeliest(token) for token in new],
                "text_offset": offsets,
            }
        return {"text": "".join(token.text for token in new), "logprobs": odds}

    def _likeliest(self, token: Token) -> dict[str, float]:
        """Tokens that are parts of characters are all written alike. The likeliest of them keeps its place."""
        words: dict[str, float] = {}
        for rival, logprob in token.rivals:
            words.setdefault(self._word(rival), logprob)
        return words


def _event(record: dict[str, Any]) -> str:
    return f"data: {json.dumps(record)}\n\n"


def _chat(served: Served, body: ChatBody) -> Chat:
    for key in ["function_call", *unread_by(served.loaded.tokenizer, {"tool_calls": True})]:
        if any(message.get(key) for message in body.messages):
            raise SettingError(f"This server cannot honour {key}.", "Leave it out.")
    tools = None if body.tool_choice == "none" else body.tools or None
    variables = template_kwargs_of(tools, body.enable_thinking, body.chat_template_kwargs)
    if body.reasoning_effort:
        variables["reasoning_effort"] = body.reasoning_effort
    if "tools" in unread_by(served.loaded.tokenizer, variables):
        raise SettingError(f"{served.name} has no chat template that reads tools.", "Leave them out.")
    return as_chat(body.messages, variables)
