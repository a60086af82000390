"""Finding a model's blocks and stages, and replaying them."""

import pytest
import torch

import qworkbench as qw
from qworkbench.models.shell import Shell, moved
from qworkbench.models.structure import find_structure
from tests.support import logits, random_ids, study_of
from tests.tiny import FAMILIES, tiny_model

OTHERS = {
    "mistral": {"sliding_window": 8},
    "gemma2": {"sliding_window": 8, "head_dim": 16, "final_logit_softcapping": 2.0},
    "phi3": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64},
}
ALL = {family: {} for family in FAMILIES} | OTHERS


def outline(family):
    block = find_structure(tiny_model(family, **ALL[family])).blocks[1]
    return [
        ("+".join(layer.projection.split(".")[-1] for layer in stage.layers), stage.writes_stream)
        for stage in block.stages
    ]


def test_stages_and_stream_writers_are_found_by_watching():
    llama = [("q_proj+k_proj+v_proj", False), ("o_proj", True), ("gate_proj+up_proj", False), ("down_proj", True)]
    assert outline("llama") == outline("qwen2") == llama
    assert outline("gpt2") == [("c_attn", False), ("c_proj", True), ("c_fc", False), ("c_proj", True)]
    # Gemma 2 puts a norm between each branch and the stream.
    assert outline("gemma2") == [(names, False) for names, _ in llama]


@pytest.mark.parametrize("family", ALL)
@torch.no_grad()
def test_m1_m2_replaying_the_blocks_equals_the_forward_pass_and_leaves_no_trace(family):
    model, ids = tiny_model(family, **ALL[family]), random_ids(length=40)
    shell = Shell(model)
    stream, calls = shell.enter(ids)
    for block, call in zip(shell.blocks, calls, strict=True):
        once, stream = call(block, stream), call(block, stream)
        assert torch.equal(once, stream)
    torch.testing.assert_close(shell.logits(stream), logits(model, ids))
    assert torch.equal(logits(shell.model, ids), logits(model, ids))


@pytest.mark.parametrize("family", OTHERS)
def test_other_families_go_through_the_same_path(family, tmp_path):
    study = study_of(family, **ALL[family])
    rounded, corrected = study.quantize(qw.Recipe(method="rtn", bits=3)), study.quantize(qw.Recipe(bits=3))
    scores = study.perplexity(windows=4)
    assert scores[corrected.name].kl < scores[rounded.name].kl
    assert study.chat("Hello", corrected, max_new_tokens=7)[corrected.name].token_ids
    reloaded = qw.load(corrected.save(tmp_path / "out").path, device="cpu")
    torch.testing.assert_close(logits(reloaded.model), logits(corrected.model))


def test_l4_nested_arguments_move_to_the_device():
    nested = moved({"rope": [(torch.ones(1), torch.ones(1))], "flag": None}, torch.device("meta"))
    assert all(table.is_meta for table in nested["rope"][0]) and nested["flag"] is None


def test_m3_experts_are_never_left_in_float_without_a_word():
    study = study_of("mixtral", num_local_experts=4)
    with pytest.raises(qw.QWorkbenchError, match=r"model\.layers\.0\.mlp\.experts.* cannot be quantized"):
        study.quantize()
    plan = study.plan(study.plan().suggestion)
    assert not plan.conflicts and "model.layers.1.mlp.experts" in plan.skipped
    assert plan.share == pytest.approx(2 * 64 * 192 / study.model.num_parameters())
