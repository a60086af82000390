import io
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import qworkbench as qw
from qworkbench.cli.terminal import END_OF_MESSAGE
from qworkbench.compat.fastchat import Conversation
from qworkbench.formats.common.load import read_checkpoint
from qworkbench.inference.generation import Sampler
from tests.support.helpers import ROOT
from tests.support.tiny import save_tiny


@pytest.fixture
def chat(run, tiny_folder, monkeypatch):
    def chat(lines, *flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines) + "\n"))
        return run("chat", "--model-path", tiny_folder, "--max-new-tokens", 5, *flags)

    return chat


@pytest.fixture(scope="module")
def reply(tiny_folder):
    """The model's reply to turns that alternate, starting with the user's."""
    model = qw.load(tiny_folder)

    def reply(*turns, system=None):
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
        opening = [{"role": "system", "content": system}] if system else []
        return model.chat([*opening, *messages], max_new_tokens=5).text

    return reply


def saved(name):
    return [text for _, text in json.loads(Path(f"{name}.json").read_text("utf-8"))["messages"]]


def test_the_commands_change_what_the_model_reads(chat, reply):
    chat(["One", "Two", "!!remove", "Three", "!!regen", "!!save a", "!!reset", "Four", "!!save b.json", "!!exit", "x"])
    one = ["One", reply("One")]
    assert saved("a") == [*one, "Three", reply(*one, "Three")] and saved("b") == ["Four", reply("Four")]
    output = chat(["!!load a", "Five", "!!save a"])
    assert saved("a")[4:] == ["Five", reply(*saved("a")[:5])] and output.out.startswith(f">>> One\n{one[1]}\n")


def test_regen_draws_another_sample_and_a_seed_repeats_the_whole_chat(chat):
    lines = ["One", "!!save a", "!!regen", "!!save b"]
    assert chat(lines, "--temperature", 1).out == chat(lines, "--temperature", 1).out
    assert saved("a") != saved("b") and len(saved("b")) == 2


def test_a_mistake_or_ctrl_c_leaves_the_conversation_as_it_was(chat, reply, monkeypatch):
    Path("config.json").write_text('{"mine": 1}')
    lines = ["!!regen", "One", "!!rest", "!!save", "!!load nothing", "!!load config", "!!save config", "word " * 99]
    errors = chat([*lines, "!!save no/where", f"!!save {'x' * 300}", f"!!load {'x' * 300}", "!!save a"]).err
    assert errors.count("too long") == 2
    for words in ("no exchange", "mean '!!reset'", "!!save NAME", "Cannot read", "at most 128", "cannot be written"):
        assert words in errors
    assert errors.count("is not a conversation") == 2 and Path("config.json").read_text() == '{"mine": 1}'
    assert saved("a") == ["One", reply("One")]

    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(Sampler, "__call__", interrupt)
    assert "not kept" in chat(["!!load a", "!!regen", "Two", "!!save b"]).err and saved("b") == saved("a")


def test_fastchats_own_file_loads_without_its_templates_examples(chat, reply):
    pairs = [["USER", "example"], ["ASSISTANT", "example"], ["USER", "One"], ["ASSISTANT", "1"], ["USER", "Lost"]]
    record = {"template_name": "one_shot", "system_message": "Be brief.", "roles": ["USER", "ASSISTANT"], "offset": 2}
    Path("theirs.json").write_text(json.dumps(record | {"messages": [*pairs, ["ASSISTANT", None]]}))
    chat(["!!load theirs", "Two", "!!save ours"])
    assert saved("ours") == ["One", "1", "Two", reply("One", "1", "Two", system="Be brief.")]


def test_a_saved_conversation_of_version_1_still_loads():
    conversation = Conversation(["second", "new"])
    conversation.load(str(ROOT / "tests" / "fixtures" / "conversation-1"))
    assert [m["content"] for m in conversation.messages("second", "?")] == [
        "Be brief.",
        "Name a café drink.",
        "Coffee.",
        "?",
    ]
    assert conversation.sides["new"][1]["content"] == "Tea."


@pytest.mark.parametrize("style", ["simple", "rich", "programmatic"])
def test_several_models_each_keep_their_own_side(chat, tmp_path, reply, style):
    other = save_tiny(tmp_path / "[b]other", seed=1)
    lines = [line + END_OF_MESSAGE[:-1] * (style == "programmatic") for line in ("One", "!!save a", "!!load a")]
    output = chat(lines, other.name, "--style", style).out
    sides = [pairs[1][1] for pairs in json.loads(Path("a.json").read_text("utf-8"))["models"].values()]
    assert sides == [qw.load(other).chat("One", max_new_tokens=5).text, reply("One")]
    assert output.count("[b]other") == 2


def test_flags_for_reading_prompts(chat, reply):
    assert chat(["One", "Two"], "--no-history").out == f"{reply('One')}\n{reply('Two')}\n"
    assert chat(["One", "", "Two"], "--multiline").out == reply("One\n\nTwo") + "\n"
    output = chat(["One", f"Two{END_OF_MESSAGE[:-1]}"], "--style=programmatic").out
    assert output == "[!OP:user]: One\nTwo\n[!OP:assistant]: " + reply("One\nTwo") + "\n"
    output = chat(["One"], "--conv-system-msg", "--temp", "--debug")
    assert output.out == reply("One", system="--temp") + "\n" and "system: --temp</s>user: One" in output.err


def test_abbreviations_8_bits_and_the_repetition_penalty(run, tiny_folder):
    flags = ["--model", tiny_folder, "--load-8", "--repetition_penalty=1.5", "--max-n", 30, "--num-gpus", 1, "--mouse"]
    output = run("chat", *flags, "--gptq-wbits", 4, "--prompt", "Hi", "--json")
    assert "change nothing here: --mouse, --gptq-wbits." in output.err and "groups of 64 are used" in output.err
    variant = qw.Study(tiny_folder).quantize(qw.Recipe(method="rtn", bits=8, group_size=64, head_bits=8))
    ids = torch.tensor([variant.chat("Hi", max_new_tokens=1).prompt_ids])
    expected = variant.model.generate(ids, max_new_tokens=30, repetition_penalty=1.5)[0, ids.shape[1] :]
    assert json.loads(output.out)["replies"][0]["text"] == variant.tokenizer.decode(expected, skip_special_tokens=True)
    variant.save("w8")
    assert "Leave out --load-8bit" in run("chat", "w8", "--load-8bit", status=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max", 3], "any of --max-gpu-memory, --max-new-tokens"),
        (["--num-gpus", 2], "--num-gpus 2 cannot be honoured"),
        (["--conv-template", "vicuna_v1.1"], "tokenizer's own template"),
        (["--gptq-wbits", "--debug"], "has no value"),
        (["--style", "rch"], "Did you mean 'rich'"),
        (["--repetition_penalty", 0], "cannot be 0"),
        (["--prompt", " ", "--conv-system-msg", "Be brief."], "prompt is empty"),
        (["--colour"], "No such option"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_an_error(run, tiny_folder, flags, message):
    assert message in run("chat", tiny_folder, *flags, status=2).err


def test_a_revision_is_asked_for_and_is_no_part_of_the_name(run, tiny_folder, monkeypatch):
    read = mock.Mock(side_effect=lambda _, *rest: read_checkpoint(tiny_folder, *rest))
    monkeypatch.setattr("qworkbench.study.variant.read_checkpoint", read)
    run("chat", "own/tiny", "--revision", "v1", "--prompt", "Hi", "--max-new-tokens", 1)
    assert qw.load("own/tiny", revision="v2").name == qw.load("own/tiny@v3").name == "tiny"
    assert [call.args[0] for call in read.call_args_list] == ["own/tiny@v1", "own/tiny@v2", "own/tiny@v3"]
