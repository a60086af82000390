"""One turn of a conversation as HTML: the prompt, then every model's reply in a pane of its own."""

from base64 import b64encode
from functools import lru_cache
from html import escape
from io import BytesIO

from qworkbench.core.display import ORIGINAL
from qworkbench.data.conversations import Replies, Reply
from qworkbench.data.images import Image, images_in
from qworkbench.widgets import markup

THUMBNAIL = 160  # pixels


def turn(replies: Replies, *, live: bool = False) -> str:
    original = replies[ORIGINAL]
    prompt = original.messages[-1]["content"] if original.messages else ""
    panes = "".join(_pane(replies, name, live) for name in replies)
    images = "".join(map(_thumbnail, images_in(original.messages[-1:])))
    return f'{images}{markup.text(prompt, "prompt")}<div class="qw-panes">{panes}</div>'


@lru_cache(8)  # a turn is drawn again for every few tokens
def _thumbnail(image: Image) -> str:
    small = image.open()
    small.thumbnail((THUMBNAIL, THUMBNAIL))
    small.save(file := BytesIO(), "JPEG")
    data = b64encode(file.getvalue()).decode()
    return f'<img class="qw-image" alt="{escape(image.name)}" src="data:image/jpeg;base64,{data}">'


def _pane(replies: Replies, name: str, live: bool) -> str:
    reply = replies[name]
    writing = live and reply.finish is None
    words, verdict = escape(reply.text), ""
    if name != ORIGINAL:
        words, verdict = _compared(replies, name)
    facts = [markup.count(len(reply.token_ids), "token")]
    if reply.tokens_per_second:
        facts.append(f"{reply.tokens_per_second:.1f} tokens/s")
    if reply.finish != "stop" and not writing:
        facts.append("reached the limit" if reply.finish == "length" else "stopped")
    colour = replies.colours[name]
    return (
        f'<div class="qw-pane {markup.colour_class(colour)}">'
        f'<div class="qw-pane-head">{markup.model_name(name, colour)}{verdict}</div>'
        f'<div class="qw-reply{" qw-writing" if writing else ""}">{words}</div>'
        f'<div class="qw-pane-foot">{markup.hint(" · ".join(facts))}{_path(reply)}</div></div>'
    )


def _path(reply: Reply) -> str:
    if reply.path is None:
        return ""
    badge = markup.badge(f"{reply.path} path", "plain" if reply.path == "stock" else "good")
    return f'<span title="{escape(reply.path_note)}">{badge}</span>'


def _compared(replies: Replies, name: str) -> tuple[str, str]:
    """A variant's reply with its first differing token marked, and a few words on that."""
    reply, original = replies[name], replies[ORIGINAL]
    at = replies.first_difference(name)
    if at is None:
        return escape(reply.text), markup.hint("same as the original" if reply.token_ids else "")
    before, token, after = "".join(reply.pieces[:at]), reply.pieces[at], "".join(reply.pieces[at + 1 :])
    tip = f"The original has {original.pieces[at]!r} here"
    visible = token if token.strip() else f"∎{token}"  # a stop token or a space would not show
    words = f'{escape(before)}<mark title="{escape(tip)}">{escape(visible)}</mark>{escape(after)}'
    history = "" if reply.prompt_ids == original.prompt_ids else ", after a different history"
    return words, markup.hint(f"first differs at token {at + 1}{history}")
