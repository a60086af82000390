import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import qworkbench as qw
from qworkbench.data.pieces import Pieces
from qworkbench.inference.generation import Sampler, Sampling
from qworkbench.inference.logits_processors import LogitsProcessors
from tests.support.helpers import study_of
from tests.support.tiny import tiny_model

RTN = qw.Recipe(method="rtn", bits=3)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_streamed_reply_is_what_one_call_of_generate_gives(family):
    study = study_of(family)
    variant = study.quantize(RTN)
    replies = study.chat("Why is the sky blue?", max_new_tokens=21)
    for name, model in [("original", study.model), (variant.name, variant.model)]:
        reply = replies[name]
        expected = model.generate(torch.tensor([reply.prompt_ids]), max_new_tokens=21)[0, len(reply.prompt_ids) :]
        assert reply.token_ids == tuple(expected.tolist())
        assert reply.text == study.tokenizer.decode(expected, skip_special_tokens=True)
        assert reply.tokens_per_second > 0


def test_a_models_own_sampling_defaults_do_not_apply(study):
    expected = study.chat("Hello", max_new_tokens=12)["original"].token_ids
    own = {"do_sample": True, "stop_strings": ["e"], "suppress_tokens": list(expected), "prompt_lookup_num_tokens": 3}
    study.model.generation_config.update(**own)
    assert study.chat("Hello", max_new_tokens=12)["original"].token_ids == expected
    assert study.model.generation_config.do_sample


def test_each_token_goes_through_the_model_once(study):
    lengths = []
    study.model.model.embed_tokens.register_forward_hook(lambda _, args, out: lengths.append(args[0].shape[1]))
    reply = study.chat("Hello", max_new_tokens=11)["original"]
    assert lengths == [len(reply.prompt_ids)] + [1] * 10


def test_a_chat_model_gets_its_template_and_a_base_model_is_called_completion(study):
    replies = study.chat("Hello", max_new_tokens=2)
    expected = study.tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], add_generation_prompt=True)
    assert list(replies["original"].prompt_ids) == expected["input_ids"]
    assert replies["original"].mode == "chat" and not replies.notices

    base = study_of("gpt2")
    replies = base.chat("Hello", max_new_tokens=2)
    assert base.tokenizer.decode(replies["original"].prompt_ids) == "Hello"
    assert replies["original"].mode == "completion" and "no chat template" in replies.notices[0]


def test_the_original_against_itself_gives_the_same_sampled_reply(tiny_folder):
    study = qw.Study(tiny_folder)
    study.add(qw.load(tiny_folder), name="copy")
    first, again, other = (study.chat("Hi", temperature=1.0, max_new_tokens=20, seed=seed) for seed in (1, 1, 2))
    assert first["copy"].token_ids == first["original"].token_ids == again["copy"].token_ids
    assert first.first_difference("copy") is None
    assert other["copy"].token_ids != first["copy"].token_ids


def test_replies_grow_together_and_the_first_difference_is_found(study):
    name = study.quantize(qw.Recipe(method="rtn", bits=2)).name
    events = []
    replies = study.chat("Hello", max_new_tokens=14, progress=events.append)
    assert [[len(reply.token_ids) for reply in e.partial.values()] for e in events] == [
        [n, n] for n in (0, 2, 6, 10, 14)
    ]
    assert all(replies[name].text.startswith(event.partial[name].text) for event in events)
    at, ours, theirs = replies.first_difference(name), replies[name].token_ids, replies["original"].token_ids
    assert ours[:at] == theirs[:at] and ours[at] != theirs[at]


def test_each_model_goes_on_from_its_own_reply(study):
    name = study.quantize(qw.Recipe(method="rtn", bits=2)).name
    first = study.chat("One", max_new_tokens=6)
    late = study.quantize(RTN).name
    second = study.chat("Two", after=first, max_new_tokens=2)
    for model, source in [("original", "original"), (name, name), (late, "original")]:
        assert [message["content"] for message in second[model].messages] == ["One", first[source].text, "Two"]


def test_a_reply_ends_at_any_stop_id_and_does_not_show_it(study):
    tokens = study.chat("Hello", max_new_tokens=8)["original"].token_ids
    study.model.generation_config.eos_token_id = [1, tokens[4]]
    reply = study.chat("Hello", max_new_tokens=8)["original"]
    assert reply.finish == "stop" and reply.token_ids == tokens[: tokens.index(tokens[4]) + 1]
    assert reply.text == study.tokenizer.decode(reply.token_ids[:-1])


def test_a_character_that_takes_several_tokens_appears_whole(study):
    tokens = study.tokenizer("a雪b").input_ids
    assert list(map(Pieces(study.tokenizer).add, tokens)) == ["a", "", "", "雪", "b"]
    cut = Pieces(study.tokenizer)
    assert [cut.add(tokens[0]), cut.add(tokens[1]), cut.rest()] == ["a", "", "\ufffd"]


def test_characters_in_byte_tokens_are_whole_after_a_prompt_of_them():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁a": 256, "</s>": 257}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")

    def pieces(prompt, tokens):
        text = Pieces(tokenizer, prompt)
        return [*map(text.add, tokens), text.rest()]

    for prompt in ([*"你好".encode()], [*"你😀".encode(), 257], [256]):
        assert pieces(prompt, "世界".encode()) == ["", "", "世", "", "", "界", ""]
        assert "".join(pieces(prompt, [257, 256, *"世界".encode()[:4]])) == " a世\ufffd"
        assert "".join(pieces(prompt, [*"世".encode(), 0xFF, 256])) == "世\ufffd a"


@pytest.mark.parametrize("temperature", [0, 1e-30, 0.01, 2])
def test_float16_with_large_logits_samples_at_any_temperature(temperature):
    model = tiny_model()
    model.lm_head.weight.data *= 3000
    study = study_of(model, dtype="float16")
    reply = study.chat("Hi", temperature=temperature, max_new_tokens=6)["original"]
    assert reply.token_ids[0] == study.chat("Hi", max_new_tokens=1)["original"].token_ids[0]


def test_sampling_follows_the_distribution():
    probabilities = torch.tensor([0.5, 0.3, 0.15, 0.05])
    logits = probabilities.log().expand(20_000, -1)

    def frequencies(**settings):
        return Sampler(Sampling(**settings))(None, logits).argmax(-1).bincount(minlength=4) / len(logits)

    torch.testing.assert_close(frequencies(temperature=1), probabilities, rtol=0, atol=0.01)
    torch.testing.assert_close(frequencies(temperature=0.5), (2 * logits[0]).softmax(0), rtol=0, atol=0.01)
    assert frequencies(temperature=1, top_p=0.75).tolist() == pytest.approx([0.625, 0.375, 0, 0], abs=0.01)
    assert frequencies(temperature=1, top_k=2).tolist() == pytest.approx([0.625, 0.375, 0, 0], abs=0.01)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [4, -2, 6, 1]),
        ({"repetition_penalty": 2}, [4, -4, 3, 1]),
        ({"repetition_penalty": 2, "counts_prompt": True}, [2, -4, 3, 1]),
        ({"presence_penalty": 1, "frequency_penalty": 0.5}, [4, -3.5, 4, 1]),
        ({"stop_after": 3}, [4, -2, 6, 1]),
        ({"stop_after": 4}, [4, -2, 6, -1e30]),
        ({"stop_growth": (1, 3.0)}, [4, -2, 6, 9]),
        ({"bias": {1: 5}, "allowed": (0, 1)}, [4, 3, -torch.inf, -torch.inf]),
    ],
)
def test_steering_changes_the_logits_that_it_names(settings, expected):
    steered = LogitsProcessors(**settings).apply(torch.tensor([[4.0, -2, 6, 1]]), [0, 2, 1, 2], start=1, stops=[3])
    assert steered[0].tolist() == pytest.approx(expected)


def test_the_end_of_the_context_is_explained():
    study = study_of("gpt2")
    replies = study.chat("word " * 20, max_new_tokens=500)
    assert len(replies["original"].prompt_ids + replies["original"].token_ids) == 128
    assert "end of the model's context" in replies.notices[1]
    with pytest.raises(qw.QWorkbenchError, match="reads at most 128"):
        study.chat("More", after=replies)


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        (" ", {}, "empty"),
        (["Hello"], {}, "list of messages"),
        ("Hi", {"temperature": -1}, "temperature"),
        ("Hi", {"max_new_tokens": 0}, "max_new_tokens"),
        ("Hi", {"top_p": 2}, "top_p"),
    ],
)
def test_bad_prompts_and_settings_are_explained(study, prompt, settings, message):
    with pytest.raises(qw.QWorkbenchError, match=message):
        study.chat(prompt, **settings)
