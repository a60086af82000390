"""GGUF, read back by us, by the `gguf` package and by transformers. tests/interop has llama.cpp itself."""

import json
import struct

import gguf
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import qworkbench as qw
from qworkbench.data.builtin import read_builtin
from qworkbench.formats.gguf import blocks, header, reader, vocabulary
from qworkbench.grids.common.qparams import min_max_qparams
from qworkbench.grids.common.scheme import Scheme
from qworkbench.methods.clip import search_qparams
from tests.support.helpers import assert_same_weights, logits, plain_logits, study_of, weights
from tests.support.hub import mock_hub
from tests.support.kernel_cases import random_blocks
from tests.support.tiny import TEMPLATE, tiny_model, tiny_tokenizer

Q4_0 = qw.Recipe(method="rtn", grid="q4_0")
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TEXT = "It's 2048 o'clock,  isn't it?\n\n  été 你好 <s>x</s> end"


def their_type(grid):
    return gguf.GGMLQuantizationType[grid.upper()]


def awkward_weights():
    W = torch.randn(8, 512, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 0, 8)[:, None]
    W[0, :256], W[1, :32], W[2, :32], W[3, :32], W[4, 5] = 0, 0, 0.25, W[3, :32].abs(), 40
    return W


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return study_of().quantize(Q4_0).save(tmp_path_factory.mktemp("gguf") / "out").path / "model.gguf"


@pytest.mark.parametrize("grid", blocks.gguf_grids())
def test_the_gguf_package_reads_the_solvers_own_weights(grid):
    W = awkward_weights()
    weight = search_qparams(W, torch.ones(512), Scheme.of_grid(grid), torch.bfloat16).round(W)
    data, ours = blocks.encode(weight), weight.dequantize()
    theirs = torch.from_numpy(gguf.dequantize(data.numpy(), their_type(grid)))
    assert torch.equal(theirs, ours) and their_type(grid) == weight.qparams.scheme.kind.gguf[0]
    assert torch.equal(blocks.decode(grid, data).dequantize(), ours) and data.numel() == blocks.block_bytes(
        grid, 8, 512
    )
    assert (ours - W)[5:].norm() < 2 * 2.0**-weight.qparams.scheme.bits * W[5:].norm()


@pytest.mark.parametrize("grid", blocks.gguf_grids())
def test_any_blocks_are_read_as_the_gguf_package_reads_them_and_written_again(grid):
    data = random_blocks(grid, 64)
    theirs, weight = torch.from_numpy(gguf.dequantize(data.numpy(), their_type(grid))), blocks.decode(grid, data)
    for ours in (weight, blocks.decode(grid, blocks.encode(weight))):
        assert torch.equal(ours.dequantize(), theirs) and ours.qparams.zero_codes.isfinite().all()


@pytest.mark.parametrize("grid", ["q4_0", "q5_0", "q8_0"])
def test_the_textbook_grids_have_llama_cpps_scales(grid):
    W = awkward_weights()[5:]
    theirs = blocks.decode(grid, torch.from_numpy(gguf.quantize(W.numpy(), their_type(grid))))
    assert torch.equal(min_max_qparams(W, Scheme.of_grid(grid), torch.float32).scales, theirs.qparams.scales)


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("llama", {"tie_word_embeddings": True, "dtype": torch.bfloat16}, {"overrides": {"mlp": {"grid": "q5_0"}}}),
        ("llama", WIDE, {"grid": "q4_k", "overrides": {"v_proj": {"grid": "q6_k"}}, "head_bits": 6}),
        ("qwen2", {}, {"grid": "q4_1", "skip": ["o_proj", "lm_head"]}),
        ("qwen3", {"head_dim": 128}, {"grid": "q8_0"}),
        ("gpt2", {"max_position_embeddings": 1024}, {"skip": "h.0.mlp"}),
    ],
    ids=str,
)
def test_a_file_is_the_variant_for_us_and_for_transformers(family, config, settings, tmp_path):
    study, recipe = study_of(tiny_model(family, **config)), qw.Recipe(**{"method": "rtn", "grid": "q4_0"} | settings)
    plan, variant = study.plan(recipe), study.quantize(recipe)
    saved = variant.save(tmp_path / "out")
    assert (plan.format, saved.format, saved.notices) == ("gguf", "gguf", ()) and "llama.cpp" in saved.runs_in
    tensors = gguf.GGUFReader(saved.path / "model.gguf").tensors
    assert sum(tensor.n_bytes for tensor in tensors) == pytest.approx(plan.bytes, rel=0.015)  # but for its norms
    assert next(t.tensor_type.name for t in tensors if t.name == "token_embd.weight") == "Q8_0"

    again = study.add(qw.load(saved.path / "model.gguf", device="cpu"))
    assert_same_weights(again, variant)
    assert (again.name, again.recipe, again.bits_per_weight) == ("out", variant.recipe, plan.bits_per_weight)
    torch.testing.assert_close(logits(again.model), logits(variant.model))
    reply = again.chat("Hello", max_new_tokens=5)
    assert reply.token_ids == variant.chat("Hello", max_new_tokens=5).token_ids
    assert reply.path == ("batched" if family == "gpt2" else "fused")
    stock = AutoModelForCausalLM.from_pretrained(saved.path, gguf_file="model.gguf", dtype=torch.float32)
    torch.testing.assert_close(logits(stock), plain_logits(variant.model), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "config",
    [
        {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}},
        {
            "rope_parameters": LLAMA3 | {"rope_theta": 5e5, "original_max_position_embeddings": 8192},
            "max_position_embeddings": 16384,
        },
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 32, "vocab_size": 520},
    ],
    ids=["any-llama3", "llama3", "linear", "biases"],
)
def test_a_llamas_rope_biases_and_spare_embeddings_survive(config, tmp_path):
    study = study_of(**config)
    variant = study.quantize(Q4_0)
    saved = variant.save(tmp_path / "out")
    again = study.add(qw.load(saved.path, device="cpu"))
    assert saved.runs_in == ("qworkbench", "llama.cpp")
    torch.testing.assert_close(plain_logits(again.model), plain_logits(variant.model), rtol=0, atol=1e-4)


@pytest.mark.parametrize("grid", ["q4_1", "q4_k", "q6_k", "iq2_xxs"])
@pytest.mark.parametrize("method", ["corrected+descent", "awq+gptq", "autoround"])
def test_solvers_stay_on_the_formats_own_grid(grid, method, tmp_path):
    study = study_of(**WIDE)
    variant = study.quantize(qw.Recipe(method=method, grid=grid, steps=3 if method == "autoround" else None))
    assert_same_weights(qw.load(variant.save(tmp_path / "out").path), variant)
    if method == "corrected+descent":
        plain = study.quantize(qw.Recipe(method="rtn", grid=grid))
        scores = study.perplexity(windows=4)
        assert scores[variant.name].kl < 0.9 * scores[plain.name].kl


def test_plain_integers_that_fit_are_written_exactly_with_q8_0_ends(study, tmp_path):
    recipe = qw.Recipe(method="rtn", overrides={"mlp": {"bits": 5}, "o_proj": {"bits": 8, "group_size": "channel"}})
    variant = study.quantize(recipe)
    with pytest.warns(qw.QWorkbenchWarning, match="embeddings and the head in Q8_0"):
        found = weights(qw.load(variant.save(tmp_path / "out", format="gguf").path))
    assert all(torch.equal(found.pop(name), W) for name, W in weights(variant).items())
    assert found.keys() == {"lm_head", "model.embed_tokens.table"}
    planned = study.plan(recipe, format="gguf").recipe
    assert planned.embedding_bits == planned.head_bits == 8


def sentencepiece():
    backend = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=special, show_progress=False)
    backend.train_from_iterator([read_builtin(True)[:20_000].replace("\n", " ")], trainer)
    state = json.loads(backend.to_str())
    state |= {"added_tokens": state["added_tokens"][:3], "pre_tokenizer": None}
    backend = Tokenizer.from_str(json.dumps(state))
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("rule", [*vocabulary.RULES, "pieces"])
def test_the_tokenizer_its_template_and_its_stops_are_in_the_file(rule, tmp_path):
    tokenizer = sentencepiece() if rule == "pieces" else tiny_tokenizer(adds_bos=rule == "llama-bpe")
    if rule != "pieces":
        tokenizer.backend_tokenizer.pre_tokenizer = vocabulary._splitter(rule)
    tokenizer.chat_template, model = TEMPLATE, tiny_model()
    model.generation_config.update(eos_token_id=[tokenizer.eos_token_id, 77], do_sample=True, temperature=0.5)
    folder = qw.Study(model, tokenizer=tokenizer).quantize(Q4_0).save(tmp_path / "out").path
    alone = qw.load((folder / "model.gguf").rename(tmp_path / "alone.gguf"))
    assert (alone.name, alone.recipe, alone.tokenizer.chat_template) == ("alone", None, TEMPLATE)
    assert alone.tokenizer.encode(TEXT) == tokenizer.encode(TEXT)
    assert (alone.tokenizer.encode("e\u0301") == alone.tokenizer.encode("é")) == rule.startswith("qwen")
    assert alone.model.generation_config.eos_token_id == [tokenizer.eos_token_id, 77]
    fields = gguf.GGUFReader(tmp_path / "alone.gguf").fields
    keys = ("tokenizer.ggml.pre", "tokenizer.ggml.eot_token_id", "general.sampling.temp")
    assert [fields[key].contents() for key in keys] == ["default" if rule == "pieces" else rule, 77, 0.5]
    if rule == "gpt-2":
        assert AutoTokenizer.from_pretrained(tmp_path, gguf_file="alone.gguf").encode(TEXT) == tokenizer.encode(TEXT)


def rewritten(file, path, keys=None, tensors=None):
    """A copy made by the `gguf` package, with some keys or tensors changed. None leaves one out."""
    metadata, entries = header.read_header(file)
    writer = gguf.GGUFWriter(path, (keys or {}).get("general.architecture", "llama"))
    for key, value in (metadata | (keys or {})).items():
        if key != "general.architecture" and value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    own = {name: (entry.read().numpy(), gguf.GGMLQuantizationType(entry.type)) for name, entry in entries.items()}
    for name, tensor in (own | (tensors or {})).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("keys", "factor"),
    [
        ({"llama.rope.scale_linear": 4.0}, 4),
        ({"llama.rope.scaling.factor": 4.0}, 4),
        ({"llama.rope.scaling.factor": 4.0, "llama.rope.scaling.type": "none"}, None),
        ({"llama.rope.scaling.factor": 0.0}, None),
    ],
)
def test_a_rope_factor_with_no_type_is_linear(file, keys, factor, tmp_path):
    model = qw.load(rewritten(file, tmp_path / "x.gguf", keys)).model
    assert model.config.rope_parameters.get("factor") == factor


def test_blocks_that_have_no_grid_here_are_expanded_aloud(file, tmp_path):
    W, kind = awkward_weights().view(64, 64).numpy(), gguf.GGMLQuantizationType.MXFP4
    path = rewritten(file, tmp_path / "x.gguf", tensors={"blk.0.attn_output.weight": (gguf.quantize(W, kind), kind)})
    with pytest.warns(qw.QWorkbenchWarning, match=r"blk\.0\.attn_output\.weight .* held as floats"):
        found = qw.load(path, device="cpu").model.model.layers[0].self_attn.o_proj.weight
    assert np.array_equal(found.numpy(), gguf.dequantize(gguf.quantize(W, kind), kind))


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "holds a mamba"),
        ({"split.count": 2}, {}, "one of 2 parts.*llama-gguf-split"),
        ({"llama.block_count": 2**30}, {}, "more blocks than tensors"),
        ({"llama.feed_forward_length": 96}, {}, "shape of blk.0.ffn_gate"),
        ({"llama.feed_forward_length": 2**30}, {}, "larger tensors than it has"),
        ({"llama.attention.head_count": "four"}, {}, "not a positive number"),
        ({"llama.embedding_length": None}, {}, "'embedding_length' is missing"),
        ({"llama.rope.scaling.type": "other"}, {}, "'other' is not read"),
        ({"llama.expert_count": 2**30}, {}, "none of its tensors holds"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, "merges is not among its tokens"),
        ({"tokenizer.ggml.bos_token_id": 9999}, {}, "cannot be read"),
        ({}, {"blk.1.ffn_up.weight": None}, r"blk\.1\.ffn_up\.weight' is missing"),
        ({}, {"blk.7.extra": (np.ones(4, np.float32), None)}, r"no place for blk\.7\.extra"),
    ],
)
def test_a_file_that_does_not_add_up_is_refused_by_name(file, keys, tensors, message, tmp_path):
    with pytest.raises(qw.QWorkbenchError, match=message):
        qw.load(rewritten(file, tmp_path / "x.gguf", keys, tensors))


def start(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "cut short"),
        (b"PK\3\4" + bytes(40), "does not begin"),
        (start(2**60, 0), "tensors, and the limit is 32,768"),
        (start(0, 2**60), "keys, and the limit is 4,096"),
        (start(0, 1) + struct.pack("<Q", 2**60), "bytes of header, and the limit"),
        (start(0, 1) + struct.pack("<QsIIQ", 1, b"k", 9, 8, 2**40), "items in its arrays, and the limit"),
        (start(0, 1) + struct.pack("<QsIIQ", 1, b"k", 9, 9, 1), "neither numbers nor strings"),
        (start(1, 0) + struct.pack("<QsI", 1, b"t", 2**31), "dimensions, and the limit is 4"),
        (start(1, 0) + struct.pack("<QsIQIQ", 1, b"t", 1, 2**50, 0, 0), "cut short"),
        (start(1, 0) + struct.pack("<QsIQIQ", 1, b"t", 1, 33, 2, 0), "not whole blocks"),
    ],
    ids=range(10),
)
def test_a_header_beyond_the_limits_is_refused(content, message, tmp_path):
    (tmp_path / "x.gguf").write_bytes(content)
    with pytest.raises(qw.QWorkbenchError, match=message):
        qw.load(tmp_path / "x.gguf")


def test_a_file_is_found_in_a_folder_and_on_the_hub(file, tmp_path, monkeypatch):
    for name in ("a.gguf", "b.gguf"):
        (tmp_path / name).write_bytes(file.read_bytes())
    with pytest.raises(qw.QWorkbenchError, match=r"2 GGUF files: a\.gguf, b\.gguf\. Name one"):
        qw.load(tmp_path)
    with pytest.raises(qw.QWorkbenchError, match="There is no file"):
        qw.load(tmp_path / "c.gguf")
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.repositories["someone/tiny"] = {"tiny-Q4_0.gguf": file.read_bytes()}
        monkeypatch.setattr(reader, "list_repo_files", lambda repo, revision: list(hub.repositories[repo]))
        for name in ("someone/tiny", "someone/tiny/tiny-Q4_0.gguf"):
            assert_same_weights(qw.load(name), qw.load(file.parent))
