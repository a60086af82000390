import json
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager

import openai
import pytest
import torch

import qworkbench as qw
from qworkbench.inference.completion import _StopTexts
from qworkbench.inference.generation import Sampler
from tests.support.helpers import ROOT, study_of
from tests.support.serving import PATIENCE, Client, eventually, serving

# The client marks its own `completions.create` as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def variant():
    return study_of("llama").quantize(qw.Recipe(method="rtn"))


@pytest.fixture(scope="module")
def client(variant):
    with serving(variant.loaded) as client:
        yield client


def official(client):
    """It ignores any proxy in the environment, and does not hide a refusal by trying again."""
    direct = openai.DefaultHttpxClient(trust_env=False)
    url = f"http://127.0.0.1:{client.port}/v1"
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0, http_client=direct)


def expected(variant, count, prompt="What is AI?", **options):
    ids = variant.tokenizer(prompt, return_tensors="pt").input_ids
    return variant.model.generate(ids, max_new_tokens=count, **options)[0, ids.shape[1] :].tolist()


def events(text):
    assert text.endswith("\n\n") and all(line.startswith("data:{") for line in text.split("\n\n")[:-1])
    return [json.loads(line.removeprefix("data:")) for line in text.split("\n\n")[:-1]]


@contextmanager
def rationed(monkeypatch, tokens):
    """The model writes only as many tokens as the semaphore lets it. The list has one item for each."""
    allowance, written, sample = threading.Semaphore(tokens), [], Sampler.__call__

    def waiting(*args):
        written.append(None)
        assert allowance.acquire(timeout=PATIENCE)
        return sample(*args)

    monkeypatch.setattr(Sampler, "__call__", waiting)
    try:
        yield allowance, written
    finally:
        allowance.release(10_000)


def test_generate_answers_in_lightllms_shape_on_the_fast_decoder(client, variant):
    ids, prompt = expected(variant, 16), variant.tokenizer("What is AI?").input_ids
    assert client.ask("/generate", {"inputs": "What is AI?"}) == {
        "generated_text": [variant.tokenizer.decode(ids)],
        "count_output_tokens": 16,
        "finish_reason": "length",
        "prompt_tokens": len(prompt),
    }
    eventually(lambda: variant.loaded.kept)  # the reply may arrive before the decoder is put back
    assert variant.loaded.kept[0].decoder.path == "fused" and "X-Notice" not in client.headers
    tokens = client.generate(prompt, return_details=True)["tokens"]
    odds = variant.model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    assert [token["logprob"] for token in tokens] == pytest.approx(odds[range(16), ids].tolist(), abs=0.01)
    assert client.ask("/health") == {"message": "Ok"}


def test_a_stream_has_an_event_for_each_token(client):
    body = {"inputs": "What is AI?", "parameters": {"max_new_tokens": 17, "frequency_penalty": 1}}
    stream = events(client.ask("/generate_stream", body))
    assert ["".join(event["token"]["text"] for event in stream)] == client.ask("/generate", body)["generated_text"]
    assert [(e["finished"], e["finish_reason"]) for e in stream] == [(False, None)] * 16 + [(True, "length")]
    assert [event["token"]["count_output_tokens"] for event in stream] == list(range(1, 18))
    assert events(client.ask("/", {**body, "stream": True})) == stream


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_penalties_agree_with_transformers_on_either_decoder(family):
    variant = study_of(family).quantize(qw.Recipe(method="rtn"))
    with serving(variant.loaded) as client:
        plain = client.ids(max_new_tokens=60, ignore_eos=True)
        penalised = client.ids(max_new_tokens=40, repetition_penalty=1.5, input_penalty=True)
        assert penalised == expected(variant, 40, repetition_penalty=1.5)
        for penalty in ("presence_penalty", "frequency_penalty"):
            assert len({*client.ids(max_new_tokens=60, ignore_eos=True, **{penalty: 50})}) == 60 > len({*plain})


def test_sampling_needs_do_sample_from_the_request_or_the_model(client, variant, monkeypatch):
    greedy = client.ids()
    assert client.ids(temperature=5, colour="red") == greedy
    assert client.headers["X-Notice"] == "Ignored: colour, temperature (do_sample is false)."
    assert client.ids(do_sample=True, top_k=1) == client.ids(do_sample=True, top_p=1e-6) == greedy
    assert client.ids(do_sample=True, seed=1) == client.ids(do_sample=True, seed=1) != greedy
    several = client.generate(do_sample=True, n=3, ignore_eos=True)
    assert len({*several["generated_text"]}) == 3 and several["count_output_tokens"] == [16] * 3
    assert {*client.ids(do_sample=True, allowed_token_ids=[7, 9], max_new_tokens=40)} == {7, 9}
    monkeypatch.setattr(variant.model.generation_config, "do_sample", True)
    assert client.ids() != greedy == client.ids(do_sample=False)


def test_each_way_to_stop(client, variant, monkeypatch):
    ids, decode = client.ids(), variant.tokenizer.decode
    assert client.ids(stop_sequences=[ids[3:5]]) == ids[:5]
    letters = {"allowed_token_ids": variant.tokenizer.convert_tokens_to_ids(list("abcdefg")), "frequency_penalty": 9}
    (text,) = client.generate(**letters)["generated_text"]
    reply = client.generate(stop_sequences=text[2:5], **letters)
    assert (reply["generated_text"], reply["finish_reason"]) == ([text[:5]], "stop")
    grown = client.ids(exponential_decay_length_penalty=[3, 100])
    assert grown[:4] == ids[:4] and grown[-1] == 1 and len(grown) < 8
    assert client.generate(allowed_token_ids=[0], max_new_tokens=2)["generated_text"] == [""]
    assert client.generate(allowed_token_ids=[0], skip_special_tokens=False)["generated_text"] == ["<s>" * 16]

    monkeypatch.setattr(variant.model.generation_config, "eos_token_id", ids[4])
    assert client.generate()["generated_text"] == [decode(ids[:4])]
    assert client.generate(print_eos_token=True)["generated_text"] == [decode(ids[:4]) + decode(ids[4:5])]
    assert client.ids(ignore_eos=True) == ids
    assert client.ids(min_new_tokens=4) == ids[:5] and client.ids(min_new_tokens=5.0)[4] != ids[4]
    monkeypatch.setattr(variant.model.generation_config, "eos_token_id", ids[0])
    assert client.ids()[0] != ids[0]


def test_the_start_of_a_stop_text_is_held_back_until_it_is_known():
    watch = _StopTexts(["END"], cuts=True)
    sent = [watch.passed(piece, last=False) for piece in ("an E", "N", "E", "NDING")]
    assert sent == [("an ", False), ("", False), ("EN", False), ("", True)]
    assert _StopTexts(["END"], cuts=True).passed("an E", last=True) == ("an E", False)


def test_the_official_client_chats_and_streams(client, variant):
    api, reply = official(client), variant.chat("Hello", max_new_tokens=12)
    assert [model.id for model in api.models.list()] == ["tiny"]
    asked = {"model": "tiny", "messages": HELLO, "temperature": 0, "max_completion_tokens": 12}
    whole = api.chat.completions.create(**asked, logprobs=True, top_logprobs=2)
    (choice,) = whole.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", reply.text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(reply.prompt_ids), 12)
    assert all(t.logprob == t.top_logprobs[0].logprob > t.top_logprobs[1].logprob for t in choice.logprobs.content)

    *chunks, last = api.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == reply.text and len(chunks) == 12
    assert last.usage == whole.usage and chunks[0].choices[0].delta.role == "assistant"

    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    stop = reply.text[6:10]
    with api.chat.completions.stream(**asked | {"messages": parts}, stop=stop, n=2) as stream:
        choices = stream.get_final_completion().choices
    assert [(c.message.content, c.finish_reason) for c in choices] == [(reply.text.split(stop)[0], "stop")] * 2
    with pytest.raises(openai.BadRequestError, match="cannot honour response_format"):
        api.chat.completions.create(**asked, response_format={"type": "json_object"})


def test_the_manuals_example_runs(client, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/from-lightllm.md").read_text("utf-8"), re.DOTALL)
    assert "127.0.0.1:8000" in example
    names = {}
    exec(example.replace("127.0.0.1:8000", f"127.0.0.1:{client.port}"), names)
    assert names["chunk"].choices[0].finish_reason in ("stop", "length") and names["name"] == "tiny"


def test_the_official_client_completes_text(client, variant):
    create = official(client).completions.create
    texts = [variant.tokenizer.decode(expected(variant, 16, prompt)) for prompt in ("One", "Two")]
    whole = create(model="tiny", prompt=["One", "Two"], temperature=0, echo=True)
    assert [choice.text for choice in whole.choices] == ["One" + texts[0], "Two" + texts[1]]
    chunks = [chunk.choices[0] for chunk in create(model="tiny", prompt="One", temperature=0, stream=True, logprobs=1)]
    assert "".join(chunk.text for chunk in chunks) == texts[0] and len(chunks[3].logprobs.top_logprobs[0]) == 1
    a = variant.tokenizer.convert_tokens_to_ids("a")
    assert create(model="tiny", prompt="One", logit_bias={str(a): 100}, max_tokens=3).choices[0].text == "aaa"


@pytest.mark.parametrize("room", [4, 16])
def test_16_clients_at_once_each_get_their_own_answer_or_busy(variant, monkeypatch, room):
    answers = [variant.chat(f"Count to {n}", max_new_tokens=10).text for n in range(16)]
    with serving(variant.loaded, requests=room) as client, ThreadPoolExecutor(16) as pool:
        create = official(client).chat.completions.create

        def ask(n):
            messages = [{"role": "user", "content": f"Count to {n}"}]
            try:
                chunks = create(model="tiny", messages=messages, temperature=0, max_tokens=10, stream=True)
            except openai.APIStatusError as error:
                return error.status_code, "is busy" in error.message
            return 200, "".join(chunk.choices[0].delta.content for chunk in chunks) == answers[n]

        with rationed(monkeypatch, 0):
            results = as_completed([pool.submit(ask, n) for n in range(16)], PATIENCE)
            assert [next(results).result() for _ in range(16 - room)] == [(503, True)] * (16 - room)
            eventually(lambda: len(client.server.line) == room)
            assert client.ask("/health")
        assert [each.result() for each in results] == [(200, True)] * room


def test_clients_share_steps_and_a_short_reply_overtakes_a_long_one(client, monkeypatch):
    expected = client.ids(max_new_tokens=3)
    with rationed(monkeypatch, 1) as (allowance, written):
        long = client.send("/generate", {"inputs": "Hi", "parameters": {"max_new_tokens": 100, "ignore_eos": True}})
        eventually(lambda: len(written) == 2)
        short = client.send(
            "/generate", {"inputs": "What is AI?", "parameters": {"max_new_tokens": 3, "return_details": True}}
        )
        eventually(lambda: len(client.server.line._work) == 2)
        allowance.release(1 + 2 * 3)
        assert [token["id"] for token in json.load(short.getresponse())["tokens"]] == expected
    assert json.load(long.getresponse())["count_output_tokens"] == 100


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_a_client_that_hangs_up_frees_the_model_and_its_place(client, monkeypatch, path):
    before, line = client.ids(max_new_tokens=5), client.server.line
    with rationed(monkeypatch, 2) as (_, written):
        body = {"inputs": "Hi", "parameters": {"max_new_tokens": 100, "ignore_eos": True}}
        running = client.send(path, body)
        eventually(lambda: len(written) == 3)
        waiting = client.send(path, body)
        eventually(lambda: len(line._work) == 2)
        running.close()
        waiting.close()
        eventually(lambda: len(line) == 0)
    assert client.ids(max_new_tokens=5) == before and len(written) == 3 + 5


def test_stopping_the_server_tells_those_who_wait(variant, monkeypatch):
    with serving(variant.loaded) as client, rationed(monkeypatch, 1) as (_, written):
        stream = client.send("/generate_stream", {"inputs": "Hi"}).getresponse()
        eventually(lambda: len(written) == 2)
        waiting = client.send("/generate", {"inputs": "Hi"})
        eventually(lambda: len(client.server.line._work) == 2)
        client.server.should_exit = True
        assert waiting.getresponse().status == 503
        assert events(stream.read().decode())[-1]["message"] == "The server is stopping."


def test_a_token_with_no_embedding_is_refused_before_it_joins_a_batch(study):
    study.tokenizer.add_tokens(["<one>", "<two>"])
    with serving(study.original) as client:
        assert "no embedding for '<two>'" in client.generate("Hi <two>", status=417)["message"]


def test_a_nan_fails_its_request_and_no_other():
    study = study_of("llama")
    with serving(study.original) as client:
        good, ids = client.ids(inputs="Hi"), client.ids()
        poison = next(token for token in ids[2:] if token not in good)
        study.model.model.embed_tokens.weight[poison] = torch.nan
        assert (
            "NaN or infinite values in float32, first in model.embed_tokens" in client.generate(status=500)["message"]
        )
        *_, last = events(client.ask("/generate_stream", {"inputs": "What is AI?"}))
        assert last["finished"] and last["finish_reason"] == "error" and "NaN" in last["message"]
        with pytest.raises(openai.APIError, match="NaN"):
            list(official(client).completions.create(model="tiny", prompt="What is AI?", temperature=0, stream=True))
        assert client.ids(inputs="Hi") == good


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        (b"inputs=Hi", "not valid JSON"),
        (b"[1]", "not a JSON object"),
        (b"[" * 100_000, "nested too deeply"),
        (b"\0\1", "not text"),
        (rb'{"inputs": "\ud800"}', "half of a character"),
        ({}, "has no inputs"),
        ({"inputs": ""}, "is empty"),
        ({"inputs": [512]}, "from 0 to 511"),
        ({"inputs": "word " * 200}, "the limit is 128"),
        ({"inputs": "Hi", "parameters": 3}, "parameters is not a JSON object"),
        ({"inputs": "Hi", "multimodal_params": {"images": [{}]}}, "cannot honour images"),
        *(
            ({"inputs": "Hi", "parameters": parameters}, message)
            for parameters, message in [
                ({"max_new_tokens": 128}, "or less"),
                ({"max_new_tokens": "17"}, "a valid integer"),
                ({"min_new_tokens": 17}, "from 1 to 16"),
                ({"temperature": float("nan")}, "temperature cannot be nan"),
                ({"temperature": 10**400}, "temperature cannot be 1000"),
                ({"repetition_penalty": 0.5}, "greater than or equal to 1"),
                ({"do_sample": "no" * 9999}, "a valid boolean"),
                ({"stop_sequences": list("abcdefghijk")}, "up to 10"),
                ({"top_k": True}, "top_k cannot be True"),
                ({"exponential_decay_length_penalty": [1, 0.5]}, "exponential_decay_length_penalty cannot be 0.5"),
                ({"n": 2, "best_of": 3}, "differ"),
                ({"guided_json": {"type": "object"}}, "cannot honour guided_json"),
            ]
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_explained(client, body, message):
    said = client.ask("/generate", body, 417)["message"]
    assert message in said and len(said) < 600


def test_no_value_of_any_field_makes_the_server_fail(client):
    shared = "temperature top_p top_k seed n best_of presence_penalty repetition_penalty ignore_eos "
    ours = shared + "stop_sequences allowed_token_ids exponential_decay_length_penalty min_new_tokens"
    theirs = shared + "model stop logit_bias logprobs stream_options max_tokens tools prompt messages echo"
    asked = {"prompt": "Hi", "messages": HELLO, "max_tokens": 2}
    for value in [-1, 0, 1e-320, 10**30, True, "雪\n", [], [[]], [[1], "a"], [1, 1], {"1": None}, [{"role": 1}]]:
        parameters = [{"do_sample": True, "max_new_tokens": 2, key: value} for key in ours.split()]
        requests = [("/generate", {"inputs": "Hi", "parameters": each}) for each in parameters]
        for path in ("/v1/completions", "/v1/chat/completions"):
            requests += [(path, asked | {key: value}) for key in theirs.split()]
        for path, body in requests:
            assert client.send(path, body).getresponse().status in (200, 400, 417), body


def test_a_body_has_limits_of_size_and_time_but_not_of_encoding(variant):
    with serving(variant.loaded, body_bytes=1000, body_seconds=0.5) as client:
        assert "limit of 1,000 bytes" in client.generate("a" * 1000, status=413)["message"]
        assert client.ask("/v1/completions", iter([b" " * 600] * 2), 413)["error"]["message"]  # no length is declared
        assert client.send("/generate", b"", **{"Content-Length": str(10**9)}).getresponse().status == 413
        assert client.send("/generate", b"{", **{"Content-Length": "9"}).getresponse().status == 408
        assert "POST to /generate" in client.ask("/generate", status=405)["message"]
        assert client.ask("/generate", '{"inputs": "café"}'.encode("utf-16")) == client.generate("café")
        client.ask("/generate", '{"inputs": "café"}'.encode("cp1252"))
        assert "read as Windows-1252" in client.headers["X-Notice"]


def test_the_command_takes_lightllms_flags_and_stops_at_ctrl_c(tiny_folder):
    flags = f"--model_dir {tiny_folder} --port 0 --tp 1 --max_total_token_num 9 --max_req_total_len 64 --json"
    command = [sys.executable, "-m", "qworkbench", "serve", *flags.split()]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = json.loads("".join(iter(lambda: process.stdout.readline() or "}\n", "}\n")) + "}")
            address, port = ready["url"].rsplit(":", 1)
            assert (address, ready["model"], ready["limits"]["tokens"]) == ("http://127.0.0.1", "tiny", 64)
            reply = Client(int(port)).generate(max_new_tokens=17, frequency_penalty=1)
            assert reply["count_output_tokens"] == 17
            process.send_signal(signal.SIGINT)
            out, err = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert (process.returncode, out) == (0, "") and "Traceback" not in err
    assert "change nothing here: --max_total_token_num." in err


def test_a_server_that_cannot_start_says_why(run, tiny_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in run("serve", tiny_folder, "--port", taken.getsockname()[1], status=2).err
    assert "--tp 2 cannot be honoured" in run("serve", tiny_folder, "--tp", 2, status=2).err
    assert "needs one model" in run("serve", status=2).err
