"""Messages, and the tokens that a model's own template makes of them."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile

from transformers import PreTrainedTokenizerBase

from qworkbench.core.errors import TextError, choices, first_line
from qworkbench.data.conversations import Chat, Content, Message, is_parts
from qworkbench.data.records import from_cell, plain

ROLES = ("system", "developer", "user", "assistant", "tool")
# The arguments of apply_chat_template that are not for the template. One of them would replace it.
NOT_VARIABLES = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters} - {"tools", "documents"}
MARK = "QW7Mark"


def has_template(tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(tokenizer.chat_template)


def templated_ids(tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message], *, to_answer: bool) -> list[int]:
    """What `apply_chat_template` gives. Of the forms that a chat can take, the first that loses least is used."""
    chat = messages if isinstance(messages, Chat) else Chat(messages)
    which = f"the chat in {chat.row}" if chat.row else "these messages"
    if taken := NOT_VARIABLES & chat.template_kwargs.keys():
        raise TextError(f"With {which}, {min(taken)} is given, which is no variable of a template.", "Leave it out.")
    named = [{**message, "role": _role(message["role"], tokenizer, which)} for message in chat]
    apply = partial(tokenizer.apply_chat_template, add_generation_prompt=to_answer, **plain(chat.template_kwargs))
    shown = [_marks_shown(apply, form) for form in _forms([{**m, "content": _marked(m["content"])} for m in named])]
    if max(shown) == 0 and any(message["role"] == "user" and message["content"] for message in named):
        raise TextError(f"The model's chat template leaves out all the text of {which}.", "Try content in parts.")
    try:
        return apply(_forms(named)[shown.index(max(shown))], return_dict=False, tokenizer_kwargs={"verbose": False})
    except Exception as error:  # a template is a program, and raises what it likes
        cause = f"The model's chat template refuses {which}: {first_line(error)}."
        raise TextError(cause, "Check the roles and their order.") from error


def _forms(messages: Sequence[Message]) -> list[list[Message]]:
    """As given, and with strings for content; then each of those with its calls' arguments parsed."""
    given = [plain({**each, "content": getattr(each["content"], "given", each["content"])}) for each in messages]
    strings = [plain({**each, "content": str(each["content"])}) for each in messages]
    return [given, strings, *([*map(with_parsed_arguments, form)] for form in (given, strings))]


def with_parsed_arguments(message: Message) -> Message:
    """OpenAI writes a call's arguments as a string of JSON, and templates are written for the object."""
    message = plain(message)
    for call in calls if isinstance(calls := message.get("tool_calls"), list) else ():
        if isinstance(call, dict) and isinstance(function := call.get("function"), dict) and "arguments" in function:
            function["arguments"] = from_cell(function["arguments"])
    return message


def _marked(content: str) -> str:
    if is_parts(parts := getattr(content, "given", None)) and parts:
        return Content([*parts[:-1], {**parts[-1], "text": MARK}])
    return content if isinstance(content, Content) or not content else MARK


def _marks_shown(apply: Callable[..., str], marked: Sequence[Message]) -> int:
    """How many messages the template writes out, or -1 if it raises or prints parts as a Python list."""
    with suppress(Exception):
        return -1 if f"'text': '{MARK}'" in (text := apply(marked, tokenize=False)) else text.count(MARK)
    return -1


def bos_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer or the template puts before every prompt. A model that has learnt it is lost without it."""
    bare, bos = tokenizer("a", add_special_tokens=False).input_ids, tokenizer.bos_token_id
    added = list(takewhile(lambda token: token not in bare, tokenizer("a").input_ids))
    with suppress(TextError):
        ids = templated_ids(tokenizer, [{"role": "user", "content": "a"}], to_answer=True)
        # SmolLM2 calls <|im_start|> its BOS, but that opens each turn, and never a text.
        if not added and ids[:1] == [bos] and (ids.count(bos) == 1 or bos == tokenizer.eos_token_id):
            return [bos]
    return added


def _role(given: str, tokenizer: PreTrainedTokenizerBase, which: str) -> str:
    """Most templates would write "User" or "human" out as it is, though the model has never seen it."""
    role = given.strip().lower()
    if any(f"{quote}{role}{quote}" in str(tokenizer.chat_template) for quote in "'\""):
        return role
    if role in ROLES:
        return "system" if role == "developer" else role  # OpenAI's newer name for it
    raise TextError(f"The model's chat template does not know the role {given!r}, in {which}.", choices(given, ROLES))
