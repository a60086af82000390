"""A model's Jinja chat template, as a template in Go's language, which is the only kind that Ollama runs.

The Jinja is not translated but watched. It is given chats whose messages are mere marks, and what it writes before
each mark is noted, with the situation: whose message it is, whose came before, and so on. If the situation always
decides the text, a table of those texts is the same template.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase


class Situation(NamedTuple):
    role: str  # "" after the last message
    before: str  # "" before the first. A system message that opens the chat does not count
    system: bool  # whether one opens it
    last: bool
    think: bool  # False where the user has switched thinking off


Table = dict[Situation, str]
ROLES = {"s": "system", "u": "user", "a": "assistant"}
# By the initials of their roles. The usual chats have to fit the table, and each other group is kept if it does.
USUAL = ("u", "uau", "uauau", "uauauau", "su", "suau", "suauau", "suauauau")
_WITH_LATER_SYSTEM = ("us", "uas", "usu", "usa", "uasu", "usau", "usuau", "uasuau")
UNUSUAL = (
    ("ua", "uaua", "sua", "suaua"),
    ("au", "auau", "sau", "sauau"),
    tuple(opening + chat for opening in ("", "s") for chat in _WITH_LATER_SYSTEM),
    ("s",),
)
# Marks are made of characters for private use, and have tabs around them to show what the template trims.
_MESSAGE = re.compile("(\t?)\ue000(\\d+)\ue001(\t?)")
_DATE = re.compile("\ue002(.*?)\ue003")
_MARKED_DATE = "{% macro strftime_now(layout) %}\ue002{{ layout }}\ue003{% endmacro %}{{ '' }}"
_MONTHS = "January February March April May June July August September October November December"

_TESTS = {
    "role": lambda roles: f"eq .Role {' '.join(map(json.dumps, roles))}",
    "before": lambda roles: f"eq $before {' '.join(map(json.dumps, roles))}",
    "system": lambda values: "$system" if values[0] else "not $system",
    "last": lambda values: "$last" if values[0] else "not $last",
    "think": lambda values: "$think" if values[0] else "not $think",
}
# Go's templates cannot trim, but they can call themselves with one character less. `len (slice . 1)` is len - 1.
_BLANK, _TAIL = r'" " "\n" "\t" "\r"', "(len (slice . 1))"
_TRIMS = {
    "trim_start": f'{{{{ if and . (eq (slice . 0 1) {_BLANK}) }}}}{{{{ template "trim_start" slice . 1 }}}}'
    "{{ else }}{{ . }}{{ end }}",
    "trim_end": f'{{{{ if and . (eq (slice . {_TAIL}) {_BLANK}) }}}}{{{{ template "trim_end" slice . 0 {_TAIL} }}}}'
    "{{ else }}{{ . }}{{ end }}",
    "trim": f'{{{{ if and . (eq (slice . 0 1) {_BLANK}) }}}}{{{{ template "trim" slice . 1 }}}}'
    '{{ else }}{{ template "trim_end" . }}{{ end }}',
}
# Nor can they raise, but calling one that does not exist stops with its name in the error.
REFUSED = '{{- template "the chat template does not take messages of these roles in this order" . }}'
UNWRITTEN = '{{- template "the chat template could not be written for Ollama; see TEMPLATE in the Modelfile" . }}'
# This writes nothing. From it Ollama learns the tags, so that it keeps a reply's thinking out of the later prompts.
_THINKING = "{{- if false }}<think>{{ .Thinking }}</think>{{ end }}"


def go_template(tokenizer: PreTrainedTokenizerBase, opening: str = "", bos: str = "") -> str | None:
    """None if no table gives the same text. `opening` goes before it, and `bos` is left for Ollama to write."""
    table: Table = {}
    refused: list[str] = []
    for group in (USUAL, *UNUSUAL):
        try:
            table, turned_down = _extended(table, tokenizer, group, opening, bos)
        except ValueError:
            if group is USUAL:
                return None
            turned_down = [*group]
        refused += turned_down
    if "u" in refused:
        return None
    for chat in refused:
        for think in (True, False):  # it fails where it first leaves the known ways
            if unknown := [at for at in _situations(chat, think) if at not in table or table[at] == REFUSED]:
                table[unknown[0]] = REFUSED

    messages, end = ({at: text for at, text in table.items() if bool(at.role) == inside} for inside in (True, False))
    fields = Situation._fields
    lines = [
        '{{- $before := "" }}{{ $system := false }}{{ $think := or .Think (not .IsThinkSet) }}',
        "{{- range $i, $_ := .Messages }}",
        "  {{- $last := eq (len (slice $.Messages $i)) 1 }}",
        *([f"  {_THINKING}"] if _forgets_thinking(tokenizer) else []),
        '  {{- if not (eq .Role "system" "user" "assistant") }}',
        f"    {REFUSED}",
        '  {{- else if and (eq $i 0) (eq .Role "system") }}',
        "    {{- $system = . }}",
        "  {{- else }}",
        *(f"    {line}" for line in _branches(messages, fields)),
        "    {{- $before = .Role }}",
        "  {{- end }}",
        "{{- end }}",
        *_branches(end, fields),
    ]
    if any('template "trim' in line for line in lines):
        lines += [f'{{{{- define "{name}" }}}}{body}{{{{ end }}}}' for name, body in _TRIMS.items()]
    return "\n".join(lines)


def _forgets_thinking(tokenizer: PreTrainedTokenizerBase) -> bool:
    contents = ("a", "<think>\n\ue000\n</think>\n\nb", "c")
    messages = [{"role": ROLES[role], "content": content} for role, content in zip("uau", contents, strict=True)]
    return "\ue000" not in (_rendered(tokenizer, messages, True) or "\ue000")


def _extended(
    table: Table, tokenizer: PreTrainedTokenizerBase, chats: Sequence[str], opening: str, bos: str
) -> tuple[Table, list[str]]:
    """The table with what these chats show, and those that the template refuses. Raises if they contradict it."""
    table, refused = dict(table), []
    for chat in chats:
        marks = [{"role": ROLES[role], "content": f"\t\ue000{index}\ue001\t"} for index, role in enumerate(chat)]
        for think in (True, False):
            if (text := _rendered(tokenizer, marks, think)) is None:
                refused.append(chat)
                break
            for at, code in zip(_situations(chat, think), _pieces(opening + text.removeprefix(bos), chat), strict=True):
                if table.setdefault(at, code) != code:
                    raise ValueError("the situation does not decide the text")
    return table, refused


def _rendered(tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, str]], think: bool) -> str | None:
    options: dict[str, Any] = {"add_generation_prompt": messages[-1]["role"] != "assistant"}
    options |= {} if think else {"enable_thinking": False}
    try:
        template = _MARKED_DATE + tokenizer.get_chat_template()
        return str(tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options))
    except Exception:  # a template is a program, and raises what it likes
        return None


def _situations(chat: str, think: bool) -> Iterator[Situation]:
    roles = [ROLES[role] for role in chat.removeprefix("s")]
    for index, (before, role) in enumerate(zip(["", *roles], [*roles, ""], strict=True)):
        yield Situation(role, before, chat[0] == "s", index == len(roles) - 1, think)


def _pieces(text: str, chat: str) -> list[str]:
    """Code for the text up to the end of each message, and for the rest. The opening system message may be anywhere."""
    pieces, start, first = [""], 0, int(chat[0] == "s")
    for mark in _MESSAGE.finditer(text):
        is_system = int(mark[2]) < first
        if not is_system and int(mark[2]) != first + len(pieces) - 1:
            raise ValueError("a message is moved, repeated or left out")
        content = "$system.Content" if is_system else ".Content"
        trim = {("", ""): "trim", ("", "\t"): "trim_start", ("\t", ""): "trim_end"}.get((mark[1], mark[3]))
        pieces[-1] += _literal(text[start : mark.start()])
        pieces[-1] += f'{{{{- template "{trim}" {content} }}}}' if trim else f"{{{{- {content} }}}}"
        pieces += [] if is_system else [""]
        start = mark.end()
    if len(pieces) != len(chat) - first + 1:
        raise ValueError("a message is left out")
    # Ollama has the model go on with a last message that is its own.
    return [*pieces[:-1], "" if chat[-1] == "a" else pieces[-1] + _literal(text[start:])]


def _literal(text: str) -> str:
    """Code that writes `text`, with today's date wherever the template asked for it."""
    month = "(slice currentDate 5 7)"
    dates = {"%Y": "{{- slice currentDate 0 4 }}", "%m": f"{{{{- {month} }}}}", "%d": "{{- slice currentDate 8 10 }}"}
    for directive, length in (("%b", 3), ("%B", None)):
        cases = (f'if eq {month} "{n:02}" }}}}{name[:length]}' for n, name in enumerate(_MONTHS.split(), 1))
        dates[directive] = "{{- " + "{{ else ".join(cases) + "{{ end }}"
    code = ""
    for index, part in enumerate(_DATE.split(text)):
        for piece in filter(None, re.split("(%.)", part) if index % 2 else [part]):
            is_date = index % 2 and piece.startswith("%")
            if (is_date and piece not in dates) or re.search("[\ue000-\ue003]", piece):
                raise ValueError("it takes a message or the date apart")
            code += dates[piece] if is_date else f"{{{{- {_quoted(piece)} }}}}"
    return code


def _quoted(text: str) -> str:
    """A string in Go. A Modelfile's reader drops any character that does not print, so those are escaped."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted)


def _branches(table: Mapping[Situation, str], fields: Sequence[str]) -> list[str]:
    """Lines of code that write the table's text for the situation, asking only what makes a difference."""
    if len(texts := {*table.values()}) == 1:
        return [text for text in texts if text]
    field, *others = fields
    without = {(tuple(getattr(at, name) for name in others), text) for at, text in table.items()}
    if len(without) == len(dict(without)):
        return _branches(table, others)
    cases: dict[tuple[str, ...], list[Any]] = {}
    for value in dict.fromkeys(getattr(at, field) for at in table):
        own = {at: text for at, text in table.items() if getattr(at, field) == value}
        cases.setdefault(tuple(_branches(own, others)), []).append(value)
    lines = []
    for index, (body, values) in enumerate(cases.items()):
        test = "else" if index == len(cases) - 1 else f"{'else ' * bool(index)}if {_TESTS[field](values)}"
        lines += [f"{{{{- {test} }}}}", *(f"  {line}" for line in body)]
    return [*lines, "{{- end }}"] if len(cases) > 1 else [*next(iter(cases))]
