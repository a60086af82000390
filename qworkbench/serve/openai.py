"""OpenAI's `/v1/chat/completions` and `/v1/completions`."""

import json
import time
import uuid
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from qworkbench.core.errors import SettingError, TextError, real_number
from qworkbench.data.chats import has_template, with_parsed_arguments
from qworkbench.data.conversations import Chat
from qworkbench.inference.completion import Completion, Token
from qworkbench.inference.generation import Sampling
from qworkbench.inference.logits_processors import STRONGEST, LogitsProcessors
from qworkbench.inference.prompts import as_chat, prompt_ids, template_kwargs_of, unread_by
from qworkbench.serve.fields import Fields
from qworkbench.serve.model import MOST_ANSWERS, Exchange, Served, repeated, seed_of, top_k_of

MOST_RIVALS = 20
# What we cannot do, each with the values that ask for nothing.
REFUSED: dict[str, Sequence[Any]] = {
    **dict.fromkeys(["functions", "audio", "web_search_options", "suffix"], ()),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}


class _OpenAI(Exchange):
    """What the two routes share. They differ in how a prompt is given and how a choice is written."""

    prefix: str
    kinds: tuple[str, str]  # the reply's `object`, whole and streamed

    def __init__(self, served: Served, body: Fields) -> None:
        self._served = served
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": served.name}
        self.streams = body.switch("stream")
        self._reports_usage = body.within("stream_options").switch("include_usage")
        if (name := body.take("model", served.name)) != served.name:
            body.ignore([f"model (this is {served.name}, not {name})"])
        body.refuse(REFUSED)

    def _order(self, body: Fields, prompts: Sequence[list[int]], lengths: Sequence[int], **more: Any) -> None:
        served, count = self._served, body.whole("n", 1, 1, MOST_ANSWERS)
        body.refuse({"best_of": [count]})
        if count * len(prompts) > MOST_ANSWERS:
            raise SettingError(f"This asks for more than {MOST_ANSWERS} answers.", "Send several requests.")
        processors = LogitsProcessors(
            repetition_penalty=body.real("repetition_penalty", 1, 1 / STRONGEST, STRONGEST),
            presence_penalty=body.real("presence_penalty", 0, -2, 2),
            frequency_penalty=body.real("frequency_penalty", 0, -2, 2),
            bias=_bias(served, body.take("logit_bias", {})),
        )
        sampled = body.real("temperature", 1, 0, 2), body.real("top_p", 1, 0, 1), seed_of(body), top_k_of(body)
        more |= served.stops(body, "stop") | {"cuts_stop_text": True, "ignores_stop_token": body.switch("ignore_eos")}
        self._prompt_tokens = sum(map(len, prompts))
        self.completions = [
            each
            for ids, length in zip(prompts, lengths, strict=True)
            for each in repeated(Completion(ids, Sampling(length, *sampled, processors), **more), count)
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
        if index < len(answers) - 1 or not tokens[-1].finish:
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
        return {"index": index, **self._choice(index, tokens, first), "finish_reason": tokens[-1].finish}

    def _usage(self, answers: Sequence[Sequence[Token]]) -> dict[str, int]:
        read, written = self._prompt_tokens, sum(map(len, answers))
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _word(self, token: int) -> str:
        return self._served.loaded.tokenizer.decode([token])


class ChatCompletion(_OpenAI):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, served: Served, body: Fields) -> None:
        tokenizer, messages = served.loaded.tokenizer, _chat(served, body)
        super().__init__(served, body)
        served.check_length("".join(message["content"] for message in messages))
        try:
            ids = prompt_ids(tokenizer, Chat(map(with_parsed_arguments, messages), messages.template_kwargs))
        except TextError:  # DeepSeek's templates take a call's arguments only as OpenAI's string
            ids = prompt_ids(tokenizer, messages)
        key = "max_completion_tokens" if "max_completion_tokens" in body.unread else "max_tokens"
        length = served.new_tokens(key, body.whole(key, None, 1), ids, usual=served.limits.tokens)
        self._odds = body.switch("logprobs")
        rivals = body.whole("top_logprobs", 0, 0, MOST_RIVALS) if self._odds else 0
        calls = bool(messages.template_kwargs.get("tools"))  # many models mark a call with special tokens
        said = messages if has_template(tokenizer) else ()
        self._order(body, [ids], [length], messages=said, rivals=rivals, shows_special_tokens=calls)

    def _choice(self, index: int, tokens: Sequence[Token], first: int) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            word = self._word(token)
            return {"token": word, "logprob": logprob, "bytes": None if "\ufffd" in word else list(word.encode())}

        message = {"content": "".join(token.text for token in tokens[first:])} | (
            {} if first else {"role": "assistant"}
        )
        odds = (entry(t.id, t.logprob) | {"top_logprobs": [entry(*r) for r in t.rivals]} for t in tokens[first:])
        return {
            "delta" if self.streams else "message": message,
            "logprobs": {"content": [*odds]} if self._odds else None,
        }


class TextCompletion(_OpenAI):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def __init__(self, served: Served, body: Fields) -> None:
        super().__init__(served, body)
        body.refuse({"tools": ()})
        given = body.take("prompt")
        several = isinstance(given, list) and given and isinstance(given[0], str | list)
        # One too many is enough to be refused.
        prompts = [served.prompt_ids("prompt", each) for each in (given[: MOST_ANSWERS + 1] if several else [given])]
        asked = body.whole("max_tokens", None, 1)
        self._echoes, self._rivals = body.switch("echo"), body.whole("logprobs", None, 0, MOST_RIVALS)
        if self._echoes and self._rivals is not None:
            raise SettingError("The prompt's own logprobs are not computed.", "Leave out echo or logprobs.")
        lengths = [served.new_tokens("max_tokens", asked, ids) for ids in prompts]
        self._order(body, prompts, lengths, rivals=self._rivals or 0)

    def _choice(self, index: int, tokens: Sequence[Token], first: int) -> dict[str, Any]:
        new, odds, echo = tokens[first:], None, ""
        if self._echoes and not first:
            echo = self._served.loaded.tokenizer.decode(self.completions[index].prompt_ids, skip_special_tokens=True)
        if self._rivals is not None:
            odds = {
                "tokens": [self._word(token.id) for token in new],
                "token_logprobs": [token.logprob for token in new],
                "top_logprobs": [{self._word(rival): logprob for rival, logprob in token.rivals} for token in new],
                "text_offset": [*accumulate((len(token.text) for token in tokens), initial=0)][first:-1],
            }
        return {"text": echo + "".join(token.text for token in new), "logprobs": odds}


def _event(record: dict[str, Any]) -> str:
    return f"data: {json.dumps(record)}\n\n"


def _chat(served: Served, body: Fields) -> Chat:
    given, tools, choice = body.take("messages"), body.take("tools") or None, body.take("tool_choice")
    if not isinstance(given, list):
        raise SettingError("The request has no list of messages.", 'Give [{"role": "user", "content": "..."}].')
    if choice and choice not in REFUSED["tool_choice"]:
        raise SettingError("This server cannot honour tool_choice.", 'Give "auto" or "none".')
    unshown = ["function_call", *unread_by(served.loaded.tokenizer, {"tool_calls": True})]
    for record in given:
        Fields(record, "A message").refuse(dict.fromkeys(unshown, ()))
    variables = template_kwargs_of(
        None if choice == "none" else tools, body.take("enable_thinking"), body.take("chat_template_kwargs")
    )
    if effort := body.take("reasoning_effort"):
        variables["reasoning_effort"] = effort
    if "tools" in (unread := unread_by(served.loaded.tokenizer, variables)):
        raise SettingError(f"{served.name} has no chat template that reads tools.", "Leave them out.")
    body.ignore(unread)
    return as_chat(given, variables)


def _bias(served: Served, given: Any) -> dict[int, float]:
    if not isinstance(given, dict) or not all(key.isdecimal() and len(key) < 10 for key in given):
        raise SettingError(f"logit_bias cannot be {given!r}.", 'Give token ids and numbers, as in {"42": -100}.')
    ids = served.token_ids("logit_bias", [int(key) for key in given])
    return {
        token: real_number("A logit_bias", bias, -100, 100) for token, bias in zip(ids, given.values(), strict=True)
    }
