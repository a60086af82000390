"""One turn of a conversation as HTML: the prompt, then every model's reply in a pane of its own."""

from base64 import b64encode
from functools import lru_cache, partial
from html import escape
from io import BytesIO

from transformers import PreTrainedTokenizerBase

from qworkbench.core.display import ORIGINAL
from qworkbench.data.conversations import Replies, Reply
from qworkbench.data.images import Image, images_in
from qworkbench.inference.responses import parse_reply
from qworkbench.widgets import markup
from qworkbench.widgets.markdown import rendered

THUMBNAIL = 160  # pixels


def turn(replies: Replies, tokenizer: PreTrainedTokenizerBase, *, live: bool = False) -> str:
    original = replies[ORIGINAL]
    prompt = original.messages[-1]["content"] if original.messages else ""
    if original.messages and original.messages[-1]["role"] == "tool":
        prompt = f"The tool's result: {prompt}"
    panes = "".join(_pane(replies, name, tokenizer, live) for name in replies)
    images = "".join(map(_thumbnail, images_in(original.messages[-1:])))
    return f'{images}{markup.text(prompt, "prompt")}<div class="qw-panes">{panes}</div>'


@lru_cache(8)  # a turn is drawn again for every few tokens
def _thumbnail(image: Image) -> str:
    small = image.open()
    small.thumbnail((THUMBNAIL, THUMBNAIL))
    small.save(file := BytesIO(), "JPEG")
    data = b64encode(file.getvalue()).decode()
    return f'<img class="qw-image" alt="{escape(image.name)}" src="data:image/jpeg;base64,{data}">'


def _pane(replies: Replies, name: str, tokenizer: PreTrainedTokenizerBase, live: bool) -> str:
    reply = replies[name]
    writing = live and reply.finish is None
    words, verdict = _compared(replies, name, tokenizer)
    facts = [markup.count(len(reply.token_ids), "token")]
    if reply.tokens_per_second:
        facts.append(f"{reply.tokens_per_second:.1f} tokens/s")
    if reply.finish != "stop" and not writing:
        facts.append("reached the limit" if reply.finish == "length" else "stopped")
    colour = replies.colours[name]
    path = f"Decoded on the {reply.path} path. {reply.path_note}" if reply.path else ""
    return (
        f'<div class="qw-pane {markup.colour_class(colour)}">'
        f'<div class="qw-pane-head">{markup.model_name(name, colour)}{markup.text(verdict, "hint")}</div>'
        f'<div class="qw-reply{" qw-writing" if writing else ""}">{words}</div>'
        f'<div class="qw-pane-foot" title="{escape(path)}">{markup.text(" · ".join(facts), "hint")}</div></div>'
    )


def _compared(replies: Replies, name: str, tokenizer: PreTrainedTokenizerBase) -> tuple[str, str]:
    """A reply with its first differing token marked, and a few words on that."""
    reply, original = replies[name], replies[ORIGINAL]
    tools, finish = reply.template_kwargs.get("tools"), reply.finish or "length"
    parse = (
        partial(parse_reply, tokenizer, reply.prompt_ids, tools=tools, finish=finish) if reply.mode == "chat" else None
    )
    if (at := replies.first_difference(name)) is None:
        return rendered(reply.text, parse), "same as the original" * (name != ORIGINAL and bool(reply.token_ids))
    start, ours, theirs = len("".join(reply.pieces[:at])), _written_at(reply, at), _written_at(original, at)
    tip = f"The original has {theirs!r} here" if theirs else "The original ends here"
    history = "" if reply.prompt_ids == original.prompt_ids else ", after a different history"
    words = rendered(reply.text, parse, (start, start + len(ours)), tip)
    return words, f"first differs at token {at + 1}{history}"


def _written_at(reply: Reply, at: int) -> str:
    """A token that is part of a character adds no text, so the whole character stands for it."""
    return next(filter(None, reply.pieces[at:]), "")
