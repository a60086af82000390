"""The Chat step, and how a reply is shown."""

import json
import re
from functools import partial
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

import qworkbench as qw
from qworkbench.data.conversations import Replies, Reply
from qworkbench.inference.responses import parse_reply
from qworkbench.widgets import ChatPanel, transcript
from qworkbench.widgets.markdown import CLOSE, OPEN, rendered
from tests.support.tiny import tiny_model, tiny_tokenizer
from tests.support.vision import picture, save_tiny_vision
from tests.widgets.driving import HOSTILE, click, control, fill, showing, source, words

CLOCK = {"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}}
WITH_TOOLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)


def say(panel, text, **settings):
    fill(panel, {"Longest reply": 4, "Message": text, **settings})
    click(panel, "Send")


def replayed(panel):
    """The last turn, as the Python on show makes it."""
    names = {"qw": qw, "study": panel.study}
    exec(panel._python.lines, names)
    return names["replies"]


def test_a_conversation_goes_on_over_turns(quantized, opened, tmp_path):
    panel = opened(ChatPanel, quantized)
    say(panel, "My secret:\n    two lines", Temperature=0.8, Seed=5)
    say(panel, "Go on", Seed=6)
    first, second = quantized.conversations[0]
    assert second["w2"].messages[:-1] == first["w2"].conversation
    assert source(panel).count('class="qw-pane ') == 6 and "tokens/s" in words(panel)
    assert ("w2", "user", "My secret:\n    two lines") in second.records()
    again = replayed(panel)
    assert again["w2"].conversation == second["w2"].conversation
    quantized.forget_chat(again)
    click(panel, "New chat")
    assert quantized.conversations
    click(panel, "Yes, forget it")
    assert "qw-pane" not in source(panel) and not quantized.conversations
    assert "My secret" not in quantized.report(tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_system_prompt_thinking_and_tools_hold_for_a_conversation(study, opened):
    offered = {getattr(each, "description", "") for each in showing(opened(ChatPanel, study))}
    assert "System prompt" in offered and not offered & {"Tools", "Thinking", "Send as"}
    study.tokenizer.chat_template = WITH_TOOLS
    panel = opened(ChatPanel, study)
    for wrong, message in [("[{", "Tools is not valid JSON"), ("[1]", "Tools is not a list of functions")]:
        say(panel, "Hi", Tools=wrong)
        assert message in words(panel) and control(panel, "Message").value == "Hi"
    say(panel, "Time?", **{"Tools": json.dumps(CLOCK), "System prompt": "Be brief.", "Thinking": "off"})
    say(panel, "noon", **{"Send as": "tool"})
    reply = study.results.latest("chat")["original"]
    assert [message["role"] for message in reply.messages] == ["system", "user", "assistant", "tool"]
    prompt = study.tokenizer.decode(reply.prompt_ids)
    assert all(part in prompt for part in ('"now"', "Be brief.", "<think></think>"))
    assert replayed(panel)["original"].prompt_ids == reply.prompt_ids
    again = opened(ChatPanel, study)
    assert control(again, "System prompt").value == "Be brief." and control(again, "Tools").disabled


def test_an_image_goes_with_one_message(opened, tmp_path):
    panel = opened(ChatPanel, study := qw.Study(save_tiny_vision(tmp_path, "idefics3")))
    picture(0).save(file := tmp_path / "square.png")
    panel._image.value = ({"name": file.name, "content": file.read_bytes()},)
    say(panel, "Hello"), say(panel, "Go on")
    first, second = (turn["original"] for turn in study.conversations[0])
    assert source(panel).count('<img class="qw-image" alt="square.png"') == 1 and "images" not in second.messages[-1]
    assert first.token_ids == study.chat("Hello", image=file, max_new_tokens=4)["original"].token_ids


def test_a_stopped_turn_is_in_the_study(quantized, opened, monkeypatch, tmp_path):
    panel = opened(ChatPanel, quantized)
    with monkeypatch.context() as patch:
        patch.setattr(panel, "_on_progress", lambda task: setattr(task, "stopping", bool(task.progress)))
        say(panel, "Hello", **{"Longest reply": 40})
    assert "· stopped" in words(panel) and "qw-writing" not in source(panel)
    say(panel, "Go on")
    stopped, last = qw.Study.open(quantized.save(tmp_path / "study")).conversations[0]
    assert stopped["w4"].finish is None and last["w4"].messages[:-1] == stopped["w4"].conversation


def test_a_new_variant_joins_the_conversation(study, opened):
    panel = opened(ChatPanel, study)
    say(panel, "Hello")
    study.quantize(qw.Recipe(method="rtn"), name="late")
    assert "late will join" in words(panel)
    say(panel, "Again")
    assert len(study.results.latest("chat")["late"].messages) == 3


def test_a_base_model_is_shown_as_completion(opened):
    panel = opened(ChatPanel, qw.Study(tiny_model("gpt2"), tokenizer=tiny_tokenizer(chat=False)))
    assert "base model" in words(panel)
    fill(panel, {"Text to continue": "Once upon", "Longest reply": 2})
    click(panel, "Send")
    assert panel.study.results.latest("chat")["original"].mode == "completion" and "Once upon" in words(panel)


TOKENIZER = tiny_tokenizer()
TOKENIZER.chat_template = "<tool_call>"
PARSE = partial(parse_reply, TOKENIZER, [0], tools=[CLOCK])


def shown(original, variant):
    def reply(pieces):
        return Reply(({"role": "user", "content": HOSTILE},), "chat", (0,), (*pieces,), (*pieces.values(),), "length")

    return transcript.turn(
        Replies({"original": reply(original), HOSTILE: reply(variant)}, {"original": 0, HOSTILE: 1}), TOKENIZER
    )


def test_the_first_differing_token_is_marked_and_model_text_is_escaped():
    html = shown({1: HOSTILE, 2: HOSTILE}, {1: HOSTILE, 7: "<t7>", 8: HOSTILE})
    assert html.count("<mark") == 1 and '">&lt;t7&gt;</mark>' in html and "first differs at token 2" in html
    assert "<img" not in html and 'onerror="' not in html


def test_a_token_inside_a_character_is_named_by_that_character():
    html = shown({1: "A ", 2: "", 3: "雪"}, {1: "A ", 4: "", 5: "", 6: "雨", 7: "."})
    assert 'The original has &#x27;雪&#x27; here">雨</mark>.' in html


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("**Yes**\n\n1. one\n2. two", r"<strong>Yes</strong>.*<ol>\s*<li>one"),
        ("```python\nif a<b:\n    pass\n```", r'qw-py-k">if</span>.*&lt;.*\n    <span'),
        ("```nonesuch\n<b>", r"<pre><code[^>]*>&lt;b&gt;"),
        ("| a |\n|---|\n| 1 |", "<td>1</td>"),
        ("<think>Hm, *so*", r"<details open><summary>Thinking</summary><p>Hm, <em>so"),
        ("<think>Hm.</think>Four.", r"<details><summary>Thinking</summary><p>Hm.</p>\s*</details><p>Four."),
        ('<tool_call>{"name": "now", "arguments": {"in": "<b>"}}</tool_call>', r"Calls the tool now</div>.*&lt;b&gt;"),
        ("[a](https://example.org/x)", 'rel="noopener noreferrer" title="https://example.org/x"'),
    ],
)
def test_markdown_is_rendered(text, expected):
    assert re.search(expected, rendered(text, PARSE), re.DOTALL)


PARTS = [
    *(HOSTILE, "<script>", "![i](https://example.org/i.png)", "[l](javascript:alert(1))", "[l](/logout)", "&#64976;"),
    *('[l](https://example.org "t")', "<https://example.org>", "```", "```html\n", "`", "**", "\n", "\n\n", '"', " "),
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "|a|\n|:-|\n", "# ", "> ", "word", OPEN, CLOSE),
]
SAFE = {"div", "p", "br", "a", "em", "strong", "code", "pre", "span", "mark", "details", "summary", "blockquote", "hr"}
SAFE |= {"table", "thead", "tbody", "tr", "th", "td", *(f"h{level}" for level in range(1, 7))}


@given(st.lists(st.sampled_from(PARTS), max_size=14), st.integers(0, 150), st.integers(0, 30))
def test_no_reply_runs_or_fetches_anything_wherever_it_is_marked(parts, start, length):
    class Checker(HTMLParser):
        def handle_starttag(self, tag, attributes):
            assert tag in SAFE and {*dict(attributes)} <= {"class", "href", "title", "target", "rel", "open", "style"}
            assert dict(attributes).get("href", "https://").startswith("https://")

    text = "".join(parts)
    start %= len(text) + 1
    Checker().feed(rendered(text, PARSE, mark=(start, start + length), tip=HOSTILE))
