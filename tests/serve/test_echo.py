"""`echo` with `logprobs`, which is how a harness scores a text through a server."""

import json

import pytest
import torch

import qworkbench as qw
from qworkbench.inference import echo
from tests.serve.test_serve import official
from tests.support.helpers import logits, random_ids, study_of
from tests.support.serving import serving
from tests.support.tiny import VOCABULARY

PATH = "/v1/completions"
SCORED = {"echo": True, "logprobs": 2, "temperature": 0}


@pytest.fixture(scope="module")
def variant():
    return study_of("llama").quantize(qw.Recipe(method="rtn"))


@pytest.fixture(scope="module")
def client(variant):
    with serving(variant.loaded) as client:
        yield client


@pytest.mark.parametrize("new", [0, 1])
def test_a_batch_of_prompts_gets_the_models_own_odds(client, variant, new):
    prompts = [random_ids(1, length, seed=length)[0].tolist() for length in (20, 1, 128 - new)]
    reply = client.ask(PATH, {"prompt": prompts, "max_tokens": new, **SCORED})
    for ids, choice in zip(prompts, reply["choices"], strict=True):
        expected, odds = logits(variant.model, torch.tensor([ids]))[0].log_softmax(-1), choice["logprobs"]
        following = [*ids[1:], int(expected[-1].argmax())][: len(ids) - 1 + new]
        assert odds["token_logprobs"][0] is odds["top_logprobs"][0] is None and choice["finish_reason"] == "length"
        assert odds["tokens"] == [variant.tokenizer.decode([token]) for token in [ids[0], *following]]
        own = [float(expected[place, token]) for place, token in enumerate(following)]
        assert odds["token_logprobs"][1:] == pytest.approx(own, abs=0.01)
        best = [max(top.values()) for top in odds["top_logprobs"][1:]]
        assert best == pytest.approx(expected.amax(-1)[: len(following)].tolist(), abs=0.01)
    assert reply["usage"] == {"prompt_tokens": 149 - new, "completion_tokens": 3 * new, "total_tokens": 149 + 2 * new}


def test_offsets_point_into_the_text_and_a_stream_says_the_same(client):
    asked = {"prompt": "The 雪 is white", "max_tokens": 3, **SCORED}
    (choice,) = client.ask(PATH, asked)["choices"]
    odds, text = choice["logprobs"], choice["text"]
    (plain,) = client.ask(PATH, {"prompt": asked["prompt"], "max_tokens": 3, "temperature": 0})["choices"]
    assert text == asked["prompt"] + plain["text"]
    whole = [pair for pair in zip(odds["tokens"][:-3], odds["text_offset"], strict=False) if "\ufffd" not in pair[0]]
    assert len(whole) > 3 and all(text.startswith(word, offset) for word, offset in whole)
    events = client.ask(PATH, asked | {"stream": True}).split("\n\n")[:-2]
    chunks = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert {key: [value for chunk in chunks for value in chunk["logprobs"][key]] for key in odds} == odds


def test_only_a_slice_of_the_logits_exists_at_a_time(monkeypatch):
    loaded, rows = study_of("llama").original, []
    loaded.model.lm_head.register_forward_hook(lambda module, args, output: rows.append(output.shape[1]))
    asked = {"prompt": random_ids(1, 100)[0].tolist(), "max_tokens": 1, **SCORED}
    with serving(loaded) as client:
        whole = client.ask(PATH, asked)["choices"][0]["logprobs"]["token_logprobs"]
        assert max(rows) == 99
        rows.clear()
        monkeypatch.setattr(echo, "LOGITS_PER_SLICE", 8 * VOCABULARY)
        sliced = client.ask(PATH, asked)["choices"][0]["logprobs"]["token_logprobs"]
    assert max(rows) == 8 and sliced[1:] == pytest.approx(whole[1:], abs=1e-4)


def test_a_nan_in_a_prompts_odds_names_its_layer():
    loaded = study_of("llama").original
    loaded.model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with serving(loaded) as client:
        said = client.ask(PATH, {"prompt": "One two", "max_tokens": 0, **SCORED}, 500)["error"]["message"]
    assert "layers.1.mlp.up_proj" in said


def test_no_new_tokens_needs_echo_and_a_prompt_that_fits(client):
    assert "set echo" in client.ask(PATH, {"prompt": "One", "max_tokens": 0}, 400)["error"]["message"]
    assert "129 tokens" in client.ask(PATH, {"prompt": [5] * 129, "max_tokens": 0, **SCORED}, 400)["error"]["message"]
    (choice,) = client.ask(PATH, {"prompt": "One", "max_tokens": 0, "echo": True})["choices"]
    assert (choice["text"], choice["logprobs"]) == ("One", None)


def test_a_model_is_retrieved_by_its_id(client):
    models = official(client).models
    assert models.retrieve("tiny") == models.list().data[0]
    assert "'owner/other'" in client.ask("/v1/models/owner/other", status=404)["error"]["message"]
