"""Tool calls and thinking, in the ways that published models write them."""

import pytest

from qworkbench.inference.responses import Response, ResponseReader, ToolCall, parse_reply, reads_calls
from tests.support.tiny import tiny_tokenizer

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
OSLO, ROME = ToolCall("weather", {"city": "Oslo", "days": 2}), ToolCall("time", {})
FIRST, SECOND = '{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}', '{"name": "time", "arguments": {}}'
XML = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"
HERMES = f"<tool_call>\n{FIRST}\n</tool_call>"
LLAMA = FIRST.replace("arguments", "parameters")


def tokenizer_with(mark):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = f"{{# {mark} #}}"
    return tokenizer


def read(tokenizer, text, finish="stop", prompt="Hi"):
    """The same, whether it comes whole or three characters at a time."""
    ids, total = tokenizer(prompt).input_ids, Response()
    reader = ResponseReader(tokenizer, ids, TOOLS)
    for new in [*(reader.add(text[at : at + 3]) for at in range(0, len(text), 3)), reader.add("", finish)]:
        total = Response(
            total.content + new.content, total.reasoning + new.reasoning, total.tool_calls + new.tool_calls
        )
    assert total == parse_reply(tokenizer, ids, text, TOOLS, finish)
    return total


@pytest.mark.parametrize(
    ("mark", "text", "expected"),
    [
        ("<tool_call>", f"I see.\n{HERMES}\n<tool_call>{SECOND}</tool_call>\n", Response("I see.", "", [OSLO, ROME])),
        ("<tool_call>", f"<think>{HERMES}?</think>\n\nNo.", Response("No.", f"{HERMES}?")),
        ("<tool_call>", " If a < b,\n\nthen <tool ", Response(" If a < b,\n\nthen <tool ")),
        ("<tool_call><parameter=", f"<tool_call>\n{XML}\n</tool_call>", Response("", "", [OSLO])),
        ("[TOOL_CALLS]", f"[TOOL_CALLS] [{FIRST}, {SECOND}]", Response("", "", [OSLO, ROME])),
        (
            "[TOOL_CALLS][ARGS]",
            '[TOOL_CALLS]weather[ARGS]{"city": "Oslo", "days": 2}[TOOL_CALLS]time[CALL_ID]a1[ARGS]{}',
            Response("", "", [OSLO, ROME]),
        ),
        ("<|tool_call|>", f"<|tool_call|>[{FIRST}]", Response("", "", [OSLO])),
        ('"parameters": ', LLAMA, Response("", "", [OSLO])),
        ('"parameters": ', f"<|python_tag|>{LLAMA}", Response("", "", [OSLO])),
        ('"parameters": ', f"Write {LLAMA}", Response(f"Write {LLAMA}")),
        ('"parameters": ', '{"name": "Ada", "born": 1815}', Response('{"name": "Ada", "born": 1815}')),
        ("nothing", HERMES, Response(HERMES)),
    ],
)
def test_a_reply_is_parted_as_its_template_marks_it(mark, text, expected):
    assert read(tokenizer_with(mark), text) == expected and reads_calls(tokenizer_with(mark)) == (mark != "nothing")


@pytest.mark.parametrize(
    "body",
    [
        "{broken",
        "[]",
        "3",
        '{"arguments": {}}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "arguments": {"x": NaN}}',
    ],
)
def test_a_call_that_cannot_be_read_stays_text(body):
    bad = f"\n<tool_call>{body}</tool_call> Done."
    assert read(tokenizer_with("<tool_call>"), f"So {HERMES}{bad}") == Response(f"So {bad}", "", [OSLO])


def test_a_call_that_was_cut_short_is_not_made_with_half_its_arguments():
    text = f"<tool_call>\n{XML}".partition("<parameter=days")[0]
    assert read(tokenizer_with("<parameter="), text, "length") == Response(text)


def test_the_prompt_may_open_the_thinking():
    assert read(tokenizer_with(""), "Hm.</think>Yes.", prompt="Hi <think>\n") == Response("Yes.", "Hm.")


def test_a_tokenizers_own_response_template_comes_first():
    tokenizer, call = (
        tokenizer_with("<tool_call>"),
        {"open": "CALL", "close": "END", "content": "json", "repeats": True},
    )
    tokenizer.response_template = {"start_anchor": "bot:", "fields": {"tool_calls": call, "content": {}}}
    assert read(tokenizer, f"{FIRST}END{HERMES}", prompt="bot: CALL") == Response(HERMES, "", [OSLO])
