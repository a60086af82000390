"""Tool calls, through OpenAI's own client. The model is made to write a script."""

import json

import pytest
import torch

from qworkbench.inference.generation import Sampler
from tests.inference.test_responses import HERMES, OSLO, SECOND, TOOLS
from tests.serve.test_serve import HELLO, official
from tests.support.helpers import study_of
from tests.support.serving import serving

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{% for m in messages %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function.arguments.city }}{% endfor %}{% endfor %}"
)
ASKED = {"model": "tiny", "messages": HELLO, "tools": TOOLS}


@pytest.fixture
def scripted(monkeypatch):
    loaded = study_of("llama", max_position_embeddings=512).original
    loaded.tokenizer.chat_template = TEMPLATE

    def say(text):
        script = torch.eye(512)[[*loaded.tokenizer(text).input_ids, 1]]
        monkeypatch.setattr(Sampler, "__call__", lambda sampler, ids, _: script[None, len(ids) - sampler.start])

    with serving(loaded) as client:
        yield client, say


def test_calls_come_whole_or_streamed_and_can_be_answered(scripted):
    client, say = scripted
    say(f"<think>Hm.</think>\nI will look.\n{HERMES}\n<tool_call>{SECOND}</tool_call>")
    api = official(client).chat.completions
    whole, chunks = api.create(**ASKED, n=2), list(api.create(**ASKED, stream=True))
    for choice in whole.choices:
        message = choice.message
        assert (message.content, message.reasoning_content, choice.finish_reason) == (
            "I will look.",
            "Hm.",
            "tool_calls",
        )
        assert [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls] == [OSLO, ("time", {})]
    assert len({call.id for choice in whole.choices for call in choice.message.tool_calls}) == 4

    deltas = [chunk.choices[0].delta for chunk in chunks]
    calls = [call for delta in deltas for call in delta.tool_calls or []]
    assert "".join(delta.content or "" for delta in deltas) == "I will look."
    assert [(c.index, c.function.arguments) for c in calls] == [
        (0, message.tool_calls[0].function.arguments),
        (1, "{}"),
    ]
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "tool_calls"]

    say("Sunny.")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "12"} for call in message.tool_calls]
    (answer,) = api.create(**ASKED | {"messages": [*HELLO, message, *results]}).choices
    assert (answer.message.content, answer.message.tool_calls, answer.finish_reason) == ("Sunny.", None, "stop")


def test_a_call_stays_text_if_it_is_cut_short_unasked_for_or_in_no_known_form(scripted):
    client, say = scripted
    say(HERMES)
    create = official(client).chat.completions.create
    assert create(**ASKED).choices[0].message.content is None
    (cut,) = create(**ASKED, max_tokens=20).choices
    assert cut.finish_reason == "length" and HERMES.startswith(cut.message.content) and len(cut.message.content) > 19
    assert create(**ASKED, tool_choice="none").choices[0].message.content == HERMES
    client.server.served.loaded.tokenizer.chat_template = TEMPLATE.replace("<tool_call>", "")
    assert client.ask("/v1/chat/completions", ASKED)["choices"][0]["message"]["content"] == HERMES
    assert "stay in content" in client.headers["X-Notice"]
