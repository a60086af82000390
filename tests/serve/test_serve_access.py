"""Whom the server answers, and what a flood of long prompts costs the others."""

import json
import threading
from unittest import mock

import openai
import pytest

from qworkbench.serve import app
from qworkbench.serve.access import Access
from tests.support.helpers import study_of
from tests.support.serving import PATIENCE, eventually, serving

ASKED = {"inputs": "Hi", "parameters": {"max_new_tokens": 1}}
KEY = "k3y-for-tests"


@pytest.fixture(scope="module")
def loaded():
    return study_of("gpt2").original


def status(client, path="/generate", body=ASKED, **headers):
    return client.send(path, body, **headers).getresponse().status


def test_on_loopback_a_foreign_host_or_origin_is_refused(loaded):
    with serving(loaded, Access(name="Laptop")) as client:
        for name in ("localhost", "LOCALHOST:8000", "127.0.0.1:1", "127.0.0.2", "[::1]:8000", "laptop:8000"):
            assert status(client, Host=name) == status(client, Origin=f"http://{name}") == 200
        for name in ("page.example", "localhost.page.example", "127.0.0.1.page.example:8000", "192.0.2.1", "[::1", ""):
            assert status(client, Host=name) == status(client, Origin=f"http://{name}") == 403
        assert status(client, Origin="null") == status(client, "/v1/models", None, Host="page.example") == 403
    with serving(loaded, Access(loopback=False)) as client:
        assert status(client, Host="models.example", Origin="http://models.example") == 200


def test_a_key_is_needed_for_all_but_health_and_the_official_client_sends_it(loaded, capfd):
    def official(key):
        direct, url = openai.DefaultHttpxClient(trust_env=False), f"http://127.0.0.1:{client.port}/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct)

    with serving(loaded, access := Access(key=KEY)) as client:
        asked = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        assert official(KEY).chat.completions.create(**asked).usage.completion_tokens == 1
        with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
            official(KEY[:-1]).models.list()
        assert {status(client, Authorization=given) for given in ("", KEY, "Bearer ", "Bearer é", f"Basic {KEY}")} == {
            401
        }
        assert (status(client), status(client, Authorization=f"bearer {KEY}")) == (401, 200)
        assert client.ask("/health")
    assert KEY not in repr(access) + "".join(capfd.readouterr())


def test_the_command_takes_the_key_from_a_flag_or_the_environment(run, tiny_folder, monkeypatch):
    def access_of(*flags):
        output = run("serve", tiny_folder, "--port", 0, "--json", *flags)
        assert KEY not in output.out + output.err and json.loads(output.out)["url"]
        return server.call_args.args[1], "Anyone who can reach" in output.err

    monkeypatch.delenv("QWORKBENCH_API_KEY", raising=False)
    monkeypatch.setattr(app, "Server", server := mock.Mock())
    monkeypatch.setattr("qworkbench.cli.serve._warm_up", mock.Mock())
    assert access_of("--api_key", KEY) == (Access(True, "127.0.0.1", KEY), False)
    assert access_of("--host", "0.0.0.0") == (Access(False, "0.0.0.0"), True)
    monkeypatch.setenv("QWORKBENCH_API_KEY", KEY)
    assert access_of("--host", "0.0.0.0") == (Access(False, "0.0.0.0", KEY), False)
    assert "is empty" in run("serve", tiny_folder, "--api-key", "", status=2).err


@pytest.fixture
def long_texts(loaded, monkeypatch):
    """The long texts that have reached the tokenizer. Each waits there until the event is set."""
    seen, go, tokenize = [], threading.Event(), type(loaded.tokenizer).__call__

    def waiting(tokenizer, text, **options):
        if len(text) > 1000:
            seen.append(text)
            assert go.wait(PATIENCE)
        return tokenize(tokenizer, text, **options)

    monkeypatch.setattr(type(loaded.tokenizer), "__call__", waiting)
    yield seen, go
    go.set()


def test_a_prompt_that_cannot_fit_is_refused_without_tokenizing(loaded, long_texts):
    seen, go = long_texts
    go.set()
    text = "word " * 200_000
    with serving(loaded) as client:
        assert "1,000,000 characters" in client.generate(text, status=417)["message"]
        client.ask("/v1/completions", {"prompt": [text]}, 400)
        client.ask("/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}, 400)
    assert not seen


def test_long_prompts_count_at_once_and_take_turns_while_a_short_one_passes(loaded, long_texts):
    (seen, go), long = long_texts, {"inputs": "word " * 4000}
    with serving(loaded, requests=21, tokens=5000) as client:
        waiting = [client.send("/generate", long) for _ in range(20)]
        eventually(lambda: len(client.server.line) == 20 and seen)
        assert status(client) == 200
        waiting.append(client.send("/generate", long))
        eventually(lambda: len(client.server.line) == 21)
        assert status(client, body=long) == 503 and len(seen) == 1
        go.set()
        assert {each.getresponse().status for each in waiting} == {417} and len(client.server.line) == 0
