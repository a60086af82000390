"""Quantized heads and embeddings, and float ones that stay in 16 bits."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import qworkbench as qw
from qworkbench.layers.embeddings import is_tied
from qworkbench.measures.common.memory import tensor_bytes
from tests.support.helpers import assert_same_weights, logits, study_of
from tests.support.tiny import tiny_model


def file_bytes(folder):
    return (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("tied", "settings", "packed"),
    [
        (True, {"head_bits": 8}, {"model.embed_tokens"}),
        (True, {"embedding_bits": 4, "method": "guided"}, {"model.embed_tokens"}),
        (True, {"head_bits": 8, "embedding_bits": 6, "method": "quarot+gptq"}, {"model.embed_tokens", "lm_head"}),
        (False, {"head_bits": 6, "method": "awq"}, {"lm_head"}),
        (False, {"embedding_bits": 8, "method": "rtn"}, {"model.embed_tokens"}),
    ],
)
def test_quantized_embeddings_are_planned_measured_saved_and_loaded(tied, settings, packed, tmp_path):
    study = study_of(tiny_model(tie_word_embeddings=tied, vocab_size=517, dtype=torch.bfloat16))
    before, recipe = logits(study.model), qw.Recipe(bits=8, group_size=32, **settings)
    plan, variant = study.plan(recipe), study.quantize(recipe)
    assert set(plan.layers) - set(study.structure.layers) == packed
    assert plan.bits_per_weight == variant.bits_per_weight and plan.bytes == pytest.approx(variant.bytes, rel=0.01)
    assert is_tied(variant.model) == (tied and "quarot" not in recipe.method)
    assert 0 < study.perplexity(windows=2)[variant.name].kl < 0.05 and torch.equal(logits(study.model), before)
    assert study.layer_errors()[variant.name].stream[-1] < 0.4

    saved = variant.save(tmp_path / "packed")
    again = qw.load(saved.path)
    assert_same_weights(again, variant)
    assert torch.equal(logits(again.model), logits(variant.model)) and is_tied(again.model) == is_tied(variant.model)
    assert (again.bytes, again.recipe) == (variant.bytes, variant.recipe) and file_bytes(
        saved.path
    ) < 1.1 * variant.bytes
    assert again.chat("Hi", max_new_tokens=9).token_ids == variant.chat("Hi", max_new_tokens=9).token_ids

    portable = packed == {"lm_head"}
    assert ("qw.load" in saved.usage) == any("transformers stops" in n for n in saved.notices) == (not portable)
    folder = saved.path if portable else again.save(tmp_path / "dense", format="dense").path
    theirs = logits(AutoModelForCausalLM.from_pretrained(folder, dtype="float32"))
    assert (theirs - logits(variant.model)).norm() < 0.02 * theirs.norm()


def test_calibration_lowers_a_heads_error():
    model = tiny_model()
    model.model.norm.weight.data[:4] *= 8  # a few large channels, as real models have
    study = study_of(model)
    plain, solved = (study.quantize(qw.Recipe(method=method, bits=8, head_bits=3)) for method in ("rtn", "gptq"))
    scores = study.perplexity(windows=4)
    assert scores[solved.name].kl < 0.7 * scores[plain.name].kl


def test_the_gptq_layout_holds_a_head_of_its_own(study, tmp_path):
    variant = study.quantize(qw.Recipe(method="rtn", head_bits=8))
    assert_same_weights(qw.load(variant.save(tmp_path / "out", format="gptq").path), variant)
    assert '"lm_head": true' in (tmp_path / "out" / "quantize_config.json").read_text()


@pytest.mark.parametrize(
    ("family", "settings", "format", "message"),
    [
        ("gpt2", {"head_bits": 8, "embedding_bits": 4}, None, "one matrix"),
        ("gpt2", {"head_bits": 8}, "gptq", "cannot hold quantized embeddings"),
        ("llama", {"head_bits": 8, "skip": "lm_head"}, None, "both skips lm_head"),
    ],
)
def test_embeddings_that_cannot_be_quantized_so_are_conflicts(family, settings, format, message):
    (conflict,) = study_of(family).plan(qw.Recipe(method="rtn", **settings), format=format).conflicts
    assert message in conflict


def test_embeddings_that_do_more_than_look_up_are_a_conflict(study):
    study.model.get_input_embeddings().max_norm = 1e9
    assert "does more than a plain layer" in study.plan(qw.Recipe(embedding_bits=8)).conflicts[0]


@pytest.mark.parametrize("head_bits", [None, 8])
def test_scaled_embeddings_keep_their_factor_and_their_size(head_bits, tmp_path):
    study = study_of(tiny_model("gemma2", head_dim=16, dtype=torch.bfloat16))
    variant = study.quantize(qw.Recipe(method="rtn", bits=8, head_bits=head_bits))
    loaded = qw.load(variant.save(tmp_path / "out").path, device="cpu")
    dense = qw.load(loaded.save(tmp_path / "dense", format="dense").path, device="cpu")
    for model in (loaded.model, dense.model):
        assert (logits(model) - logits(study.model)).norm() < 0.05 * logits(study.model).norm()
    assert tensor_bytes(loaded.model) < 1.05 * file_bytes(tmp_path / "out")
    loaded.model.tie_weights()
    with pytest.raises(qw.QWorkbenchError, match="cannot be resized"):
        loaded.model.resize_token_embeddings(600)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tied", [True, False])
def test_a_loaded_variant_takes_about_its_files_size_even_after_decoding(dtype, tied, tmp_path):
    study = study_of(tiny_model(tie_word_embeddings=tied, dtype=dtype))
    variant = study.quantize(qw.Recipe(method="rtn", group_size=32, symmetric=False))
    loaded = qw.load(variant.save(tmp_path / "out").path, device="cpu")
    assert loaded.chat("Hello", max_new_tokens=5).path == "fused" and loaded.model.dtype == torch.float32
    assert tensor_bytes(loaded.model) < 1.05 * file_bytes(tmp_path / "out") and loaded.bytes == variant.bytes
    for ids in (None, torch.tensor([[5]])):
        torch.testing.assert_close(logits(loaded.model, ids), logits(variant.model, ids))
    assert torch.equal(loaded.model.get_input_embeddings().weight, study.model.get_input_embeddings().weight)
    assert file_bytes(loaded.save(tmp_path / "again").path) == file_bytes(tmp_path / "out")
    assert logits(loaded.model.to(dtype)).isfinite().all()


@pytest.mark.parametrize("token", [-1, 517])
def test_an_id_outside_a_packed_vocabulary_is_refused(token):
    model = study_of(vocab_size=517).quantize(qw.Recipe(method="rtn", embedding_bits=8)).model
    with pytest.raises((IndexError, RuntimeError)):
        logits(model, torch.tensor([[token]]))
