"""GGUF's layouts, ropes and parts, and what it refuses. tests/interop runs the same models in llama.cpp."""

import json
import re
from dataclasses import replace
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, normalizers
from transformers import PreTrainedTokenizerFast

import qworkbench as qw
from qworkbench.formats.common.format import FORMATS
from qworkbench.formats.common.spec import spec_of
from qworkbench.formats.gguf import header, parts, vocabulary
from qworkbench.formats.gguf.architectures import architecture_conflicts
from qworkbench.formats.gguf.tokenizer_check import fitted_tokenizer
from qworkbench.formats.gguf.writer import write_gguf
from qworkbench.kernels import dispatch
from qworkbench.layers.packed_linear import packed_layers
from qworkbench.planning.ceiling import packed_bytes
from tests.formats.test_gguf import TEXT, rewritten, sentencepiece
from tests.support.gguf_cases import OTHERS, study_for
from tests.support.helpers import logits, random_ids
from tests.support.releases import AS_RELEASED, YARN, release_model, vision_model
from tests.support.tiny import tiny_tokenizer

Q5_0 = qw.Recipe(method="rtn", grid="q5_0")
GGUF = FORMATS["gguf"]


@pytest.fixture(autouse=True)
def plain_products():
    with mock.patch.dict(dispatch.BACKENDS, clear=True):
        yield


def written(variant, folder):
    write_gguf(variant.loaded, file := folder / "model.gguf")
    return file


def assert_read_back(file, variant):
    ids = random_ids(1, 48)  # longer than any of these ropes' original contexts
    torch.testing.assert_close(
        logits(qw.load(file, device="cpu").model, ids), logits(variant.model, ids), atol=1e-3, rtol=0
    )


def foreseen_bytes(study, variant):
    spec = spec_of(variant.loaded)
    return GGUF.other_bytes(study.original, spec) + packed_bytes(GGUF, spec.layers, study.original)


@pytest.mark.parametrize(
    "case", [*(case for case in OTHERS if case != "gemma3n_text-sharing"), "gpt_oss", "qwen3_next"]
)
def test_a_file_is_read_back_and_its_size_was_foreseen(case, tmp_path):
    variant = (study := study_for(case)).quantize(Q5_0)
    assert_read_back(file := written(variant, tmp_path), variant)
    assert 0 <= foreseen_bytes(study, variant) - file.stat().st_size < 256


@pytest.mark.parametrize("case", ["gpt_oss", "deepseek_v3", "qwen3_5_moe_text"])
def test_float_weights_keep_their_dtype_and_their_values(case, tmp_path):
    model = release_model(case, **AS_RELEASED.get(case, {}), dtype=torch.bfloat16)
    for parameter in model.parameters():  # some routers are made in float32
        parameter.data = parameter.data.bfloat16()
    study = qw.Study(model, tokenizer=tiny_tokenizer(), device="cpu")
    write_gguf(study.original, tmp_path / "model.gguf")
    again = qw.load(tmp_path / "model.gguf", device="cpu")
    assert again.loaded.stored_dtype == torch.bfloat16
    torch.testing.assert_close(logits(again.model), logits(study.model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ["deepseek_v3", "qwen3_5_moe_text"])
def test_a_size_stays_under_its_ceiling_and_on_grids_that_the_layout_holds(case, tmp_path):
    study = study_for(case, **({"linear_num_value_heads": 8} if case != "deepseek_v3" else {}))
    study.calibrate(random_ids(4, 32))
    recipe = qw.Recipe(method="rtn", size="Q5_K_M", widths=(4, 5, 8))
    ceiling, variant = study.plan(recipe).ceiling.bytes, study.quantize(recipe)
    assert not GGUF.conflicts(spec_of(variant.loaded))
    assert 0.95 * ceiling <= written(variant, tmp_path).stat().st_size <= ceiling


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("mistral", {"sliding_window": 64}, "no sliding window .* lower max_position_embeddings"),
        (
            "qwen3_moe",
            {"norm_topk_prob": False},
            "norm_topk_prob=True for granted, and the model has norm_topk_prob=False",
        ),
        ("gemma2", {"query_pre_attn_scalar": 256}, "query_pre_attn_scalar=32"),
        ("gemma2", {"attn_logit_softcapping": None}, "always caps"),
        ("gemma2", {"tie_word_embeddings": False}, "takes the embeddings for the head"),
        ("gpt_neox", {"tie_word_embeddings": True}, "needs a head of its own"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types="),
        ("gemma3n_text", {"laurel_rank": 32}, "laurel_rank=64"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers="),
        ("nemotron_h", {"layers_block_type": ["mamba", "mlp", "moe"]}, "either MLPs or experts"),
        ("mamba2", {"time_step_limit": (0.0, 1.0)}, "time step"),
        ("deepseek_v3", {"rope_parameters": YARN}, "mscale"),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 8.0}}, "beta_fast=32"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "type 'dynamic'"),
    ],
)
def test_what_llama_cpp_would_run_wrongly_is_refused_with_its_cause(family, config, cause):
    with torch.device("meta"):
        config = release_model(family, **AS_RELEASED.get(family, {}) | config).config
    [conflict] = architecture_conflicts(config, config.tie_word_embeddings)
    assert re.search(f"would run this {family} wrongly: .*{cause}", conflict)


def test_the_plan_keeps_to_what_the_layout_can_hold():
    def conflicts(study, **settings):
        return " ".join(study.plan(replace(Q5_0, **settings), format="gguf").conflicts)

    mixtral, qwen = study_for("mixtral"), study_for("qwen3_5_text", linear_num_value_heads=8)
    assert "one tensor of one type" in conflicts(mixtral, overrides={"experts.1": {"grid": "q8_0"}})
    assert "one tensor of one type" in conflicts(mixtral, skip="experts.1.up_proj")
    assert "break up its blocks" in conflicts(qwen, overrides={"out_proj": {"grid": "q4_k"}})
    assert not conflicts(mixtral, overrides={"down_proj": {"grid": "q8_0"}})
    deepseek = study_for("deepseek_v3").quantize(qw.Recipe(method="rtn", group_size=32))
    assert "skip='kv_b_proj'" in GGUF.conflicts(spec_of(deepseek.loaded))[0]


def test_other_writers_layouts_are_read(tmp_path):
    """One tensor for gates and inputs, a block that predicts further tokens, and reordered columns in K-quants."""
    variant = study_for("glm4_moe").quantize(Q5_0)
    entries = header.read_header(file := written(variant, tmp_path))[1]
    halves = [f"blk.1.ffn_{half}_exps.weight" for half in ("gate", "up")]
    fused = torch.cat([entries[name].read() for name in halves], 1).numpy(), gguf.GGMLQuantizationType.Q5_0
    tensors = dict.fromkeys(halves) | {"blk.1.ffn_gate_up_exps.weight": fused}
    tensors["blk.2.nextn.enorm.weight"] = np.ones(128, np.float32), None
    keys = {"general.architecture": "glm4moe", "glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}
    assert_read_back(rewritten(file, tmp_path / "x.gguf", keys, tensors), variant)

    variant = study_for("qwen3_5_text", linear_num_value_heads=8).quantize(Q5_0)
    file, name, kind = written(variant, tmp_path), "model.layers.0.linear_attn.out_proj", gguf.GGMLQuantizationType.Q4_K
    data = np.random.default_rng(0).integers(0, 48, (128, 144), np.uint8)
    other = rewritten(
        file, tmp_path / "y.gguf", {"general.architecture": "qwen35"}, {"blk.0.ssm_out.weight": (data, kind)}
    )
    W = torch.from_numpy(gguf.dequantize(data, kind)).view(128, 4, 2, 32).transpose(1, 2).flatten(1)
    assert torch.equal(packed_layers(qw.load(other, device="cpu").model)[name].quantized_weight().dequantize(), W)


def test_a_large_model_is_saved_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 150_000)
    variant = (study := study_for("llama")).quantize(Q5_0)
    saved = variant.save(tmp_path / "out")
    files = sorted(saved.path.glob("*.gguf"))
    assert [file.name for file in files] == [f"model-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    assert sum(file.stat().st_size for file in files) <= foreseen_bytes(study, variant)
    assert (
        saved.runs_in == ("qworkbench", "llama.cpp") and files[0].name in saved.usage and "--merge" in saved.notices[0]
    )
    for where in (saved.path, files[1]):
        assert (again := qw.load(where, device="cpu")).recipe == variant.recipe and again.name == "out"
    files[2].write_bytes(files[1].read_bytes())
    with pytest.raises(qw.QWorkbenchError, match="is not part 3 of this model"):
        qw.load(files[0])
    files[1].unlink()
    with pytest.raises(qw.QWorkbenchError, match=files[1].name):
        qw.load(files[0])


def test_of_a_model_with_vision_the_language_model_is_written(tmp_path):
    variant = qw.Study(vision_model("gemma3"), tokenizer=tiny_tokenizer(), device="cpu").quantize(Q5_0)
    assert_read_back(written(variant, tmp_path), variant)


def test_gemmas_tokenizer_has_runs_of_spaces_and_a_token_with_no_embedding():
    backend = Tokenizer.from_str(sentencepiece().backend_tokenizer.to_str())
    backend.normalizer = normalizers.Replace(" ", "▁")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(["▁▁▁▁▁▁▁▁"])
    rows = len(tokenizer)
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    assert not vocabulary.tokenizer_conflicts(tokenizer, mock.Mock(vocab_size=rows))
    assert "more tokens than" in vocabulary.tokenizer_conflicts(tokenizer, mock.Mock(vocab_size=rows - 1))[0]
    keys, _ = fitted_tokenizer(tokenizer, rows)
    assert keys["tokenizer.ggml.token_type"][-1] == vocabulary.NORMAL and not keys["tokenizer.ggml.add_space_prefix"]
    merges = [" ".join(pair) for pair in json.loads(backend.to_str())["model"]["merges"]]
    for own in (keys, keys | {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.merges": merges}):
        assert vocabulary.tokenizer_from(own).encode(TEXT) == tokenizer.encode(TEXT)


@pytest.mark.parametrize("rule", vocabulary.CASED_RULES)
def test_a_tokenizer_that_cuts_at_capitals_is_written_with_a_notice(rule):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = vocabulary._splitter(rule)
    keys, [notice] = fitted_tokenizer(tokenizer, 512)
    assert keys["tokenizer.ggml.pre"] == rule and "only for A to Z" in notice
