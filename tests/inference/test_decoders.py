"""Which path decodes a model, that each agrees with the stock forward, and the cache between turns."""

import pickle

import pytest
import torch

import qworkbench as qw
from qworkbench.hardware import threads
from qworkbench.inference.batched_decoder import BatchedDecoder
from qworkbench.inference.cpu_decoder import FusedDecoder
from qworkbench.inference.decoder import Decoder
from qworkbench.inference.decoder_choice import choose_decoder
from qworkbench.inference.families import BATCHED, FUSED
from qworkbench.layers.packed_linear import packed_layers
from tests.inference.models import MODELS, interleaved_logits, model_of
from tests.support.helpers import decoded_logits, logits, random_ids, study_of
from tests.support.tiny import tiny_model

RTN = qw.Recipe(method="rtn")
MIXED = qw.Recipe(method="rtn", head_bits=8, skip="o_proj", overrides={"k_proj": {"bits": 3, "symmetric": False}})


def path_of(model, **settings):
    reply = model.chat("Hello", max_new_tokens=3, **settings)
    return reply["original"] if isinstance(model, qw.Study) else reply


def test_every_family_that_is_claimed_is_tried():
    assert {family for family, _ in MODELS.values()} == BATCHED


@pytest.mark.parametrize("name", MODELS)
def test_a_batch_of_sequences_at_different_places_gets_the_stock_logits(name):
    model, ids = model_of(name), random_ids(3, 80)
    expected, chosen = logits(model, ids), choose_decoder(model)
    assert chosen.path == ("fused" if model.config.model_type in FUSED else "batched")
    for decoder in (chosen, BatchedDecoder(model)):
        for (row, position), found in interleaved_logits(decoder, ids).items():
            torch.testing.assert_close(found, expected[row, position], rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text", "phi3", "granitemoe", "qwen2_moe"])
def test_a_packed_models_logits_are_the_stock_ones_and_no_batch_changes_a_bit_of_them(name):
    recipe = MIXED if name == "llama" else qw.Recipe(method="rtn", group_size=32, head_bits=8)
    model, ids = study_of(model_of(name)).quantize(recipe).model, random_ids(3, 80)
    expected, decoder = logits(model, ids), choose_decoder(model)
    alone = [decoded_logits(decoder, row[None], 1) for row in ids]
    assert decoder.path == "fused" and len(packed_layers(model)) > 8
    torch.testing.assert_close(torch.stack(alone), expected, rtol=0, atol=2e-3)
    for (row, position), found in interleaved_logits(decoder, ids).items():
        assert torch.equal(found, alone[row][position])


@pytest.mark.parametrize("packed", [False, True])
def test_a_prompt_longer_than_a_pass_is_read_in_several(packed):
    study, ids = study_of("llama", max_position_embeddings=2048), random_ids(1, 1030)
    model = study.quantize(RTN).model if packed else study.model
    for decoder in (FusedDecoder(model), BatchedDecoder(model)):
        torch.testing.assert_close(decoded_logits(decoder, ids, 1020), logits(model, ids)[0, 1019:], rtol=0, atol=2e-3)


def test_a_studys_variants_share_a_16_bit_copy_of_the_head_until_it_is_edited():
    study = study_of(tiny_model().bfloat16(), dtype="float32")
    variants, ids = [study.quantize(qw.Recipe(method="rtn", bits=bits)) for bits in (4, 8)], random_ids(1, 6)
    first = [path_of(variant).token_ids for variant in variants]
    programs = [variant.loaded.kept[0].decoder._written.program for variant in variants]
    (one,), (other,) = ([k.weight for k in each._kept if getattr(k, "outputs", 0) == 512] for each in programs)
    assert one is other and one.dtype == torch.bfloat16 and study.model.lm_head.weight.dtype == torch.float32
    variants[0].model.lm_head.weight.data[first[0][0]] *= -1.001  # which 16 bits cannot hold
    assert path_of(variants[0]).token_ids[0] != first[0][0]
    found = decoded_logits(variants[0].loaded.kept[0].decoder, ids, 1)
    torch.testing.assert_close(found, logits(variants[0].model, ids)[0], rtol=0, atol=1e-3)


@pytest.mark.parametrize("openmp", [True, False])
def test_more_threads_than_cores_give_the_same_logits(monkeypatch, openmp):
    decoder, ids = FusedDecoder(study_of(model_of("qwen2_moe")).quantize(MIXED).model), random_ids(1, 20)
    alone = decoded_logits(decoder, ids, 11)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    decoder._most_threads = 5
    if not openmp:
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    assert torch.equal(decoded_logits(decoder, ids, 11), alone)


@pytest.mark.parametrize(
    ("family", "config", "recipe", "path", "reason"),
    [
        ("gpt2", {}, RTN, "batched", "does not know GPT2"),
        ("llama", {"hidden_act": "relu"}, RTN, "batched", "activation is ReLU"),
        ("llama", {}, qw.Recipe(method="rtn", grid="fp8"), "batched", "no kernel reads"),
        ("opt", {"ffn_dim": 128, "word_embed_proj_dim": 64}, RTN, "stock", "knows OPT"),
        ("llama", {}, qw.Recipe(method="rtn", kv_cache="int8"), "stock", "simulates"),
        ("llama", {}, qw.Recipe(method="rtn", activations="int8"), "stock", "simulates"),
    ],
)
def test_anything_else_takes_a_slower_path_and_says_why(family, config, recipe, path, reason):
    reply = path_of(study_of(family, **config).quantize(recipe))
    assert reply.path == path and reason in reply.path_note


def test_a_model_that_only_looks_like_llama_fails_the_check_aloud(study):
    study.model.model.layers[1].post_attention_layernorm = torch.nn.LayerNorm(64).eval()
    with pytest.warns(qw.QWorkbenchWarning, match="fused decoding step disagrees"):
        reply = path_of(study)
    assert reply.path == "batched" and "did not pass its check" in reply.path_note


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


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt"])
def test_a_later_turn_reads_only_what_is_new_and_gives_the_same_reply(family, monkeypatch):
    study, read, forward = (
        study_of(family, **{"word_embed_proj_dim": 64} if family == "opt" else {}),
        [],
        Decoder.forward,
    )
    monkeypatch.setattr(Decoder, "forward", lambda self, feeds: read.append(len(feeds[0][1])) or forward(self, feeds))
    first = study.chat("Tell me about lists", max_new_tokens=8)
    read.clear()
    second = study.chat("And tuples?", after=first, max_new_tokens=8)["original"]
    assert read[0] <= len(second.prompt_ids) - len(first["original"].prompt_ids)
    read.clear()
    afresh = study.chat(second.messages, max_new_tokens=8)["original"]
    assert read[0] == len(second.prompt_ids) and afresh.token_ids == second.token_ids


def test_the_stock_path_reads_again_what_a_sliding_window_has_forgotten():
    study = study_of("mistral", sliding_window=10)
    first = study.chat("Tell me about lists", max_new_tokens=8)
    expected = study.chat("And tuples?", after=first, max_new_tokens=8)["original"]
    with study.model.lm_head.register_forward_hook(lambda *_: None):
        first = study.chat("Tell me about lists", max_new_tokens=8)
        second = study.chat("And tuples?", after=first, max_new_tokens=8)["original"]
    assert (expected.path, second.path) == ("fused", "stock") and second.token_ids == expected.token_ids


def test_an_interrupted_turn_leaves_no_stale_cache(study, monkeypatch):
    first = study.chat("One", max_new_tokens=6)
    expected = study.chat("Two", after=first, max_new_tokens=6)["original"].token_ids
    study.chat("One", max_new_tokens=6)

    def interrupted(decoder, feeds):
        feeds[0][0].cache._pages[0][:] = 0
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FusedDecoder, "_forward", interrupted)
        study.chat("Two", after=first, max_new_tokens=6)
    assert study.original.kept[0].idle == []
    assert study.chat("Two", after=first, max_new_tokens=6)["original"].token_ids == expected
