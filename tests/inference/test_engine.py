"""Requests join and leave a running batch, and each gets the reply that it would get alone."""

import pytest
import torch

import qworkbench as qw
from qworkbench.inference import engine as engine_module
from qworkbench.inference.decoder import Decoder
from qworkbench.inference.engine import Engine
from qworkbench.inference.generation import Sampling
from qworkbench.inference.request import Request
from tests.inference.models import model_of
from tests.support.helpers import random_ids, study_of

PATHS = {"llama": "fused", "gpt2": "batched", "opt": "stock"}


def loaded_of(family):
    config = {"max_position_embeddings": 1024} | ({"word_embed_proj_dim": 64} if family == "opt" else {})
    return study_of(family, **config).quantize(qw.Recipe(method="rtn")).loaded


def prompt(length):
    return random_ids(1, length)[0].roll(length // 2).tolist()


def finish(engine):
    while engine:
        engine.step()


def alone(loaded, *arguments):
    with Engine(loaded) as engine:
        request = engine.add(Request(*arguments))
        finish(engine)
    return request.written


@pytest.fixture
def fed(monkeypatch):
    """For each call of a decoder, the length of each of its feeds."""
    calls, forward = [], Decoder.forward
    monkeypatch.setattr(
        Decoder, "forward", lambda d, feeds: calls.append([len(t) for _, t in feeds]) or forward(d, feeds)
    )
    return calls


@pytest.mark.parametrize("family", PATHS)
def test_requests_that_come_and_go_get_the_replies_that_they_would_alone(family, fed):
    loaded = loaded_of(family)
    asked = [(prompt(3 + 11 * n), Sampling(14 - n, temperature=n % 2, seed=n)) for n in range(7)]
    expected = [alone(loaded, *each) for each in asked]
    greedy = loaded.model.generate(torch.tensor([asked[0][0]]), max_new_tokens=14, eos_token_id=None, pad_token_id=0)
    with Engine(loaded, most=4, chunked=True) as engine:
        requests = []
        for each in asked:
            requests.append(engine.add(Request(*each)))
            engine.step()
        engine.cancel(requests[3])
        finish(engine)
    assert expected[0] == greedy[0, 3:].tolist() and max(map(len, fed)) == 4
    assert [each.written for each in requests] == [*expected[:3], expected[3][:4], *expected[4:]]
    assert {each.path for each in requests} == {PATHS[family]}


@pytest.mark.parametrize("family", PATHS)
def test_a_long_prompt_stalls_neither_those_before_it_nor_those_after(family, fed):
    loaded = loaded_of(family)
    expected = alone(loaded, prompt(900), Sampling(3))
    with Engine(loaded, chunked=True) as engine:
        before = engine.add(Request(prompt(5), Sampling(99)))
        engine.step()
        fed.clear()
        long = engine.add(Request(prompt(900), Sampling(3)))
        assert engine.step() == [before]
        after = engine.add(Request(prompt(9), Sampling(99)))
        assert engine.step() == engine.step() == [before, after]
        while not long.finish:
            assert {before, after} <= {*engine.step()}
        assert max(map(sum, fed)) <= engine.decoder.chunk + 10 and long.written == expected


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_caches_that_would_outgrow_the_memory_take_turns(family, fed, monkeypatch):
    loaded, asked = loaded_of(family), [(prompt(250 + n), Sampling(12)) for n in range(3)]
    expected, room = [alone(loaded, *each) for each in asked], loaded.kept[0].decoder.cache_bytes([256, 256])
    monkeypatch.setattr(engine_module, "free_memory", lambda device: room / engine_module.CACHE_SHARE)
    fed.clear()
    with Engine(loaded) as engine:
        requests = [engine.add(Request(*each)) for each in asked]
        finish(engine)
    assert [each.written for each in requests] == expected
    assert fed[0] == [250, 251] and [257] in fed and max(map(len, fed)) == 2  # the second was read again


def test_a_text_that_outgrows_a_fixed_rope_goes_on_by_the_stock_path():
    loaded, ids = study_of(model_of("phi3")).original, prompt(86)
    with Engine(loaded) as engine:
        request, paths = engine.add(Request(ids, Sampling(9))), []
        while engine:
            paths += [each.path for each in engine.step()]
    for _ in range(9):
        ids = [*ids, int(loaded.model(torch.tensor([ids])).logits[0, -1].argmax())]
    assert paths == ["fused"] * 5 + ["stock"] * 4 and request.ids == ids
    assert alone(loaded, ids[:86], Sampling(5)) == ids[86:91]  # the long rope has not stuck


@pytest.mark.parametrize("family", PATHS)
def test_a_nan_ends_its_own_request_only(family):
    study = study_of(family, tie_word_embeddings=False, **{"word_embed_proj_dim": 64} if family == "opt" else {})
    expected = alone(study.original, [5, 6], Sampling(4))
    study.model.get_input_embeddings().weight[9] = torch.nan
    with Engine(study.original) as engine:
        bad, good = (engine.add(Request(ids, Sampling(4))) for ids in ([5, 9, 6], [5, 6]))
        finish(engine)
    assert "NaN or infinite" in str(bad.error) and good.written == expected and good.path == PATHS[family]


def test_several_conversations_keep_their_caches(fed):
    loaded, said = loaded_of("llama"), [[{"role": "user", "content": word}] for word in "abc"]
    with Engine(loaded, conversations=2) as engine:
        first = []
        for n, messages in enumerate(said):
            first.append(engine.add(Request(prompt(10 + n), Sampling(3), messages=messages)))
            finish(engine)
        for n, read in [(1, 2), (2, 2), (0, 14)]:
            fed.clear()
            engine.add(Request([*first[n].ids, 7], Sampling(1), messages=said[n] * 2))
            finish(engine)
            assert fed == [[read]]


@pytest.mark.parametrize("family", PATHS)
def test_a_prompt_that_runs_out_of_memory_ends_no_other_request(family, monkeypatch):
    loaded, forward = loaded_of(family), Decoder.forward
    expected = alone(loaded, prompt(5), Sampling(8), [])

    def short_of_memory(decoder, feeds):
        if any(len(tokens) > 50 for _, tokens in feeds):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(decoder, feeds)

    monkeypatch.setattr(Decoder, "forward", short_of_memory)
    with Engine(loaded) as engine:
        good = engine.add(Request(prompt(5), Sampling(8), []))
        engine.step()
        bad = engine.add(Request(prompt(60), Sampling(8), []))
        finish(engine)
    assert "Shorten the prompt" in str(bad.error) and not good.error and good.written == expected
