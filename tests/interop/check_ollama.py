"""Given our Modelfile, Ollama makes the same prompt of a chat as the model's own template does."""

import json
import os
import socket
import subprocess
import time
from contextlib import suppress
from itertools import count
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from jinja2 import TemplateError

import qworkbench as qw
from tests.formats.test_gguf_settings import SAMPLED, llama_tokenizer, saved_with, with_tokens
from tests.interop.tools import SMOL, execute, found
from tests.support.templates import NUMBERED, STYLES
from tests.support.tiny import TEMPLATE, tiny_tokenizer

ROLES = {"s": "system", "u": "user", "a": "assistant"}
CONTENTS = ("Be brief.", " été 你好?\n", "It's 42.", "And {{ .Then }}", "So.", "Why?")
CHATS = [
    [{"role": ROLES[role], "content": content} for role, content in zip(roles, CONTENTS, strict=False)]
    for roles in ("u", "su", "uau", "suau", "uauau", "suauau", "au", "uasu", "us")
]
OPTIONS = {"num_predict": 1, "num_ctx": 512, "num_thread": 1}


class Ollama:
    def __init__(self, home):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.host = f"127.0.0.1:{free.getsockname()[1]}"
        own = {"HOME": home, "OLLAMA_MODELS": home / "models", "OLLAMA_HOST": self.host, "OLLAMA_NO_CLOUD": 1}
        own |= {"OLLAMA_MAX_LOADED_MODELS": 1, "PATH": os.environ["PATH"]}
        self.environment, self.numbers = {name: str(value) for name, value in own.items()}, count()

    def ask(self, path, **body):
        request = Request(f"http://{self.host}/api/{path}", json.dumps(body).encode() if body else None)
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
                return json.load(response)
        except HTTPError as error:
            return json.load(error)

    def create(self, saved):
        name = f"model-{next(self.numbers)}"
        execute(found("OLLAMA"), "create", name, "-f", saved.path / "Modelfile", env=self.environment)
        return name

    def chat(self, name, messages, **more):
        return self.ask("chat", **{"model": name, "messages": messages, "stream": False, "options": OPTIONS} | more)

    def prompt(self, name, messages, **more):
        return self.chat(name, messages, _debug_render_only=True, **more)["_debug_info"]["rendered_template"]

    def tokens(self, name, messages):
        """It tells the ids only of a plain prompt, and without the BOS that it adds. So they are counted too."""
        options = OPTIONS | {"stop": [""]}  # so that no reply follows them
        text = {"prompt": self.prompt(name, messages), "template": "{{ .Prompt }}"}
        ids = self.ask("generate", model=name, stream=False, options=options, **text)["context"]
        return ids, self.chat(name, messages)["prompt_eval_count"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    home = tmp_path_factory.mktemp("ollama")
    ollama = Ollama(home)
    with (home / "log").open("w") as log:
        server = subprocess.Popen([found("OLLAMA"), "serve"], env=ollama.environment, stdout=log, stderr=log)
    try:
        for _ in range(300):
            with suppress(URLError):
                ollama.ask("version")
                break
            time.sleep(0.1)
        yield ollama
    finally:
        server.terminate()
        server.wait()


def assert_same_prompts(ollama, name, tokenizer):
    bos = [tokenizer.bos_token_id] if tokenizer.encode("a")[0] == tokenizer.bos_token_id else []
    for messages in CHATS:
        try:
            ours = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        except TemplateError:
            assert "does not take messages of these roles" in ollama.chat(name, messages)["error"]
            continue
        ids, counted = ollama.tokens(name, messages)
        assert ours in (ids, bos + ids) and counted == len(ours), (ollama.prompt(name, messages), messages)


def test_a_real_models_prompt_has_the_same_tokens_and_its_reply_stops(ollama, tmp_path):
    variant = qw.Study(SMOL, device="cpu").quantize(qw.Recipe(method="rtn", grid="q8_0"))
    saved = variant.save(tmp_path / "out")
    name, question = ollama.create(saved), [{"role": "user", "content": "What is the capital of France?"}]
    assert saved.notices == () and "named SmolLM" in ollama.prompt(name, question)
    assert_same_prompts(ollama, name, variant.tokenizer)
    reply = ollama.chat(name, question, options=OPTIONS | {"temperature": 0, "num_predict": 200})
    assert reply["done_reason"] == "stop" and reply["message"]["content"][:30] == variant.chat(question).text[:30]


@pytest.mark.parametrize("style", STYLES)
def test_each_style_of_template_gives_the_same_tokens(ollama, style, tmp_path):
    tokenizer = tiny_tokenizer(adds_bos="bos_token" in STYLES[style])
    tokenizer.chat_template = STYLES[style]
    assert_same_prompts(ollama, ollama.create(saved_with(tmp_path, tokenizer)), tokenizer)


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.removeprefix("{{ bos_token }}")], ids=["bos", "text"])
def test_sentencepiece_gives_the_same_tokens(ollama, template, tmp_path):
    tokenizer = llama_tokenizer(template, legacy=False, add_bos_token=template == TEMPLATE)
    assert_same_prompts(ollama, ollama.create(saved_with(tmp_path, tokenizer)), tokenizer)


def test_thinking_can_be_switched_off_in_ollamas_own_engine(ollama, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = STYLES["thinking"]
    name = ollama.create(saved_with(tmp_path, tokenizer, "qwen3"))
    assert "thinking" in ollama.ask("show", model=name)["capabilities"]
    for think in (True, False):
        ours = tokenizer.apply_chat_template(CHATS[2], tokenize=False, enable_thinking=think)
        assert ollama.prompt(name, CHATS[2], think=think) == ours


def test_sampling_and_stop_tokens_arrive(ollama, tmp_path):
    name = ollama.create(saved_with(tmp_path, with_tokens("<a>"), eos_token_id=[400], **SAMPLED))
    found = {tuple(line.split()) for line in ollama.ask("show", model=name)["parameters"].splitlines()}
    numbers = {"temperature": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.125, "repeat_penalty": 1.25}
    expected = {(name, str(value)) for name, value in (numbers | {"repeat_last_n": 128}).items()}
    assert found == expected | {("stop", '"<a>"'), ("stop", '"</s>"')}


def test_what_the_modelfile_lacks_is_an_error_there(ollama, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = NUMBERED
    name = ollama.create(saved_with(tmp_path, tokenizer))
    assert "could not be written for Ollama" in ollama.chat(name, CHATS[0])["error"]
    tools = [{"type": "function", "function": {"name": "now"}}]
    assert "does not support tools" in ollama.chat(name, CHATS[0], tools=tools)["error"]
