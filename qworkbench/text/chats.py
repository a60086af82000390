"""Messages, and the tokens that a model's own template makes of them."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from transformers import PreTrainedTokenizerBase

from qworkbench.errors import TextError, choices, first_line
from qworkbench.results.chat import Message

ROLES = ("system", "user", "assistant", "tool")


def has_template(tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(tokenizer.chat_template)


def is_message(item: Any) -> bool:
    return isinstance(item, Mapping) and all(isinstance(item.get(key), str) for key in ("role", "content"))


def as_messages(prompt: str | Sequence[Message]) -> list[Message]:
    messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, list | tuple) or not all(map(is_message, messages)):
        raise TextError(
            "The prompt is neither a string nor a list of messages.",
            'Write each message as {"role": "user", "content": "..."}.',
        )
    if not any(message["content"].strip() for message in messages):
        raise TextError("The prompt is empty.", "Write something for the model to answer.")
    return [dict(message) for message in messages]


def templated_ids(tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message], *, to_answer: bool) -> list[int]:
    messages = [{**message, "role": _role(message["role"], tokenizer)} for message in messages]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=to_answer)
    except Exception as error:  # a template is a program, and raises what it likes
        raise TextError(
            f"The model's chat template refuses these messages: {first_line(error)}.",
            "Check their roles and their order.",
        ) from error
    # The template writes any BOS token itself. Left to it, the tokenizer would add a second.
    return _ids(tokenizer, text, add_special_tokens=False)


def opening_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the template writes before the user's first word."""
    one, other = (templated_ids(tokenizer, [{"role": "user", "content": word}], to_answer=False) for word in "A9")
    shared = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
    return shared or one[:1]


def _role(given: str, tokenizer: PreTrainedTokenizerBase) -> str:
    """Most templates would write "User" or "human" out as it is, though the model has never seen it."""
    role = given.strip().lower()
    if role in ROLES or any(f"{quote}{role}{quote}" in str(tokenizer.chat_template) for quote in "'\""):
        return role
    raise TextError(f"The model's chat template does not know the role {given!r}.", choices(given, ROLES))


def prompt_ids(tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message]) -> list[int]:
    """A chat model gets its template. A base model gets one running text, each new prompt on its own line."""
    if has_template(tokenizer):
        return templated_ids(tokenizer, messages, to_answer=True)
    text = ""
    for message in messages:
        text += ("\n" if text and message["role"] != "assistant" else "") + message["content"]
    return _ids(tokenizer, text, add_special_tokens=True)


def _ids(tokenizer: PreTrainedTokenizerBase, text: str, *, add_special_tokens: bool) -> list[int]:
    if re.search("[\ud800-\udfff]", text):  # how Python keeps bytes that it could not decode
        raise TextError("A message has broken characters, or is not UTF-8.", "Give it in UTF-8.")
    return tokenizer(text, add_special_tokens=add_special_tokens, verbose=False).input_ids
