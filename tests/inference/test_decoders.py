"""Which path decodes a model, that the fast ones agree with the stock forward, and the cache between turns."""

import pickle

import pytest
import torch

import qworkbench as qw
from qworkbench.hardware import threads
from qworkbench.inference.cpu_decoder import FusedDecoder
from qworkbench.inference.decoder import FastDecoder
from qworkbench.inference.decoder_choice import borrowed_decoder
from tests.support.helpers import decoded_logits, logits, random_ids, study_of

RTN = qw.Recipe(method="rtn")
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
MODELS = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("llama", {"vocab_size": 517, "rope_parameters": LLAMA_3_ROPE | {"original_max_position_embeddings": 32}}),
    ("mistral", {"sliding_window": 512}),
    ("qwen2", {}),
    ("qwen3", {"head_dim": 24}),
]
MIXED = qw.Recipe(method="rtn", head_bits=8, skip="o_proj", overrides={"k_proj": {"bits": 3, "symmetric": False}})


def path_of(model, **settings):
    reply = model.chat("Hello", max_new_tokens=3, **settings)
    return reply["original"] if isinstance(model, qw.Study) else reply


@pytest.mark.parametrize(("family", "config"), MODELS)
def test_the_fused_step_gives_the_stock_logits_as_its_cache_grows(family, config):
    study, ids = study_of(family, max_position_embeddings=512, **config), random_ids(1, 270)
    for loaded in (study.original, study.quantize(MIXED).loaded):
        with borrowed_decoder(loaded, 270) as decoder:
            assert decoder.path == "fused"
            expected = logits(loaded.model, ids)[0, 4:]
            torch.testing.assert_close(decoded_logits(decoder, ids, 5), expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("openmp", [True, False])
def test_more_threads_than_cores_give_the_same_logits(study, monkeypatch, openmp):
    decoder, ids = FusedDecoder(study.quantize(MIXED).model), random_ids(1, 20)
    alone = decoded_logits(decoder, ids, 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    decoder._most_threads = 5
    if not openmp:
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    assert torch.equal(decoded_logits(decoder, ids, 2), alone)


@pytest.mark.parametrize(
    ("family", "config", "recipe", "reason"),
    [
        ("gpt2", {}, RTN, "only for Llama"),
        ("llama", {"hidden_act": "gelu"}, RTN, "activation is gelu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, RTN, "rope changes"),
        ("mistral", {"sliding_window": 10}, RTN, "sliding window of 10"),
        ("llama", {}, qw.Recipe(method="rtn", grid="fp8"), "no kernel reads"),
        ("llama", {}, qw.Recipe(method="rtn", kv_cache="int8"), "simulates"),
        ("llama", {}, qw.Recipe(method="rtn", activations="int8"), "simulates"),
    ],
)
def test_anything_else_takes_the_stock_path_and_says_why(family, config, recipe, reason):
    reply = path_of(study_of(family, **config).quantize(recipe))
    assert reply.path == "stock" and reason in reply.path_note


def test_a_model_that_only_looks_like_llama_fails_the_check_aloud(study):
    study.model.model.layers[1].mlp.act_fn = torch.nn.Tanh()
    with pytest.warns(qw.QWorkbenchWarning, match="fused decoding step disagrees"):
        reply = path_of(study)
    assert reply.path == "stock" and "did not pass its check" in reply.path_note


def test_the_choice_follows_changes_to_the_model(study):
    variant = study.quantize(RTN)
    with torch.inference_mode():
        first = path_of(variant)
    assert path_of(variant).token_ids == first.token_ids and first.path == "fused"
    with variant.model.lm_head.register_forward_hook(lambda module, args, output: -output):
        assert "hooks" in path_of(variant).path_note
    assert path_of(variant).path == "fused"
    variant.model.model.norm.weight = torch.nn.Parameter(-variant.model.model.norm.weight)
    assert path_of(variant).token_ids != first.token_ids
    assert path_of(pickle.loads(pickle.dumps(variant))).token_ids == path_of(variant).token_ids
    variant.model.to(torch.bfloat16)
    variant.model(random_ids(), output_hidden_states=True)
    before = path_of(variant)
    variant.model.model.norm.weight.data.mul_(-1)
    assert before.path == "fused" and path_of(variant).token_ids[1:] != before.token_ids[1:]


@pytest.mark.parametrize(("family", "config"), [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 10})])
def test_a_later_turn_reads_only_what_is_new_and_gives_the_same_reply(family, config, monkeypatch):
    study, read = study_of(family, **config), []
    forward = torch.nn.Embedding.forward

    def counting(module, ids):
        read.extend([ids.numel()] * (module is study.model.get_input_embeddings()))
        return forward(module, ids)

    monkeypatch.setattr(torch.nn.Embedding, "forward", counting)
    first = study.chat("Tell me about lists", max_new_tokens=8)
    read.clear()
    second = study.chat("And tuples?", after=first, max_new_tokens=8)["original"]
    if not config:  # a sliding window's cache cannot be cut, so it is kept only if the reply's tokens came back
        assert read[0] <= len(second.prompt_ids) - len(first["original"].prompt_ids)
    read.clear()
    afresh = study.chat(second.messages, max_new_tokens=8)["original"]
    assert read[0] == len(second.prompt_ids) and afresh.token_ids == second.token_ids


def test_an_interrupted_turn_leaves_no_stale_cache(study, monkeypatch):
    first = study.chat("One", max_new_tokens=6)
    expected = study.chat("Two", after=first, max_new_tokens=6)["original"].token_ids
    study.chat("One", max_new_tokens=6)

    def interrupted(decoder, ids, known):
        decoder.keys.zero_()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FastDecoder, "logits_after", interrupted)
        study.chat("Two", after=first, max_new_tokens=6)
    assert study.original.kept[0].decoder.cached == []
    assert study.chat("Two", after=first, max_new_tokens=6)["original"].token_ids == expected
