"""A model's reply as HTML. It is Markdown with no raw HTML and no images, so showing it runs and fetches nothing."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from qworkbench.inference.responses import Response

OPEN, CLOSE = "\ufdd0", "\ufdd1"  # Unicode keeps these out of text, so they can stand for a mark
_TAG = re.compile(r"(<[^>]*>)")


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("https://", "http://"))


def _coloured(code: str, language: str, _: str) -> str:
    try:
        lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return ""  # the parser then escapes it
    return highlight(code, lexer, HtmlFormatter(nowrap=True, classprefix="qw-py-"))


def _link(renderer: Any, tokens: Any, index: int, options: Any, env: Any) -> str:
    link = tokens[index]
    link.attrs |= {"target": "_blank", "rel": "noopener noreferrer", "title": link.attrs["href"]}
    return renderer.renderToken(tokens, index, options, env)


_PARSER = _Parser("js-default", {"html": False, "breaks": True, "highlight": _coloured}).disable("image")
_PARSER.add_render_rule("link_open", _link)


def rendered(
    text: str, parse: Callable[[str], Response] | None, mark: tuple[int, int] | None = None, tip: str = ""
) -> str:
    """`parse` finds the thinking, which goes in a fold, and any calls of tools. Without it, the text is only escaped.

    mark: the start and end of the characters to mark, with `tip` on hover. Markdown's own signs cannot be marked.
    """
    text = re.sub(f"[{OPEN}{CLOSE}]", "\ufffd", text)

    def draw(text: str) -> str:
        return escape(text) if parse is None else _blocks(parse(text))

    html = draw(text)
    if mark is not None:
        start, end = mark
        words = text[start:end].strip()
        start += text[start:end].index(words)
        marked = draw(f"{text[:start]}{OPEN}{words or '∎'}{CLOSE}{text[start + len(words) :]}")
        if _layout(marked) == _layout(html) and not any(OPEN in tag or CLOSE in tag for tag in _TAG.findall(marked)):
            html = _with_mark(marked, tip)
    return html if parse is None else f'<div class="qw-markdown">{html}</div>'


def _blocks(response: Response) -> str:
    html = _markdown(response.content)
    for name, arguments in response.tool_calls:
        given = escape(json.dumps(arguments, indent=2, ensure_ascii=False))
        html += f'<div class="qw-label">Calls the tool {escape(name)}</div><pre><code>{given}</code></pre>'
    if response.reasoning.strip():
        fold = "<details>" if html else "<details open>"
        html = f"{fold}<summary>Thinking</summary>{_markdown(response.reasoning)}</details>{html}"
    return html


@lru_cache(32)  # what has been written in full is drawn again while the rest is
def _markdown(text: str) -> str:
    return str(_PARSER.render(text))


def _layout(html: str) -> list[str]:
    """Its tags, apart from the colours of code."""
    return [tag for tag in _TAG.findall(html) if not tag.startswith(("<span", "</span"))]


def _with_mark(html: str, tip: str) -> str:
    parts, inside = _TAG.split(html), False
    for index in range(0, len(parts), 2):
        before, opens, rest = parts[index].rpartition(OPEN)
        inside = inside or bool(opens)
        words, closes, after = rest.partition(CLOSE)
        if inside:
            parts[index] = before + (f'<mark title="{escape(tip)}">{words}</mark>' if words else "") + after
        inside = inside and not closes
    return "".join(parts)
