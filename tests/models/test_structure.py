"""Finding a model's blocks and stages, and replaying them."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import qworkbench as qw
from qworkbench.layers.packed_linear import packed_layers
from qworkbench.models.hooks import input_of, moved
from qworkbench.models.structure.catcher import BlockInputCatcher
from qworkbench.models.structure.probe import find_structure
from qworkbench.pipeline.activation_store import ActivationStore
from qworkbench.pipeline.replay import Replay
from tests.formats.test_trial import gap_in_transformers
from tests.support.helpers import logits, plain_logits, random_ids, study_of
from tests.support.tiny import FAMILIES, tiny_model, tiny_tokenizer

OTHERS = {
    "mistral": {"sliding_window": 8},
    "gemma2": {"sliding_window": 8, "head_dim": 16, "final_logit_softcapping": 2.0},
    "qwen3": {"head_dim": 32},
    "phi3": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64},
}
ALL = {family: {} for family in FAMILIES} | OTHERS


def outline(family):
    block = find_structure(tiny_model(family, **ALL[family])).blocks[1]
    return [
        ("+".join(layer.projection.split(".")[-1] for layer in linear_group.layers), linear_group.writes_stream)
        for linear_group in block.linear_groups
    ]


def test_stages_and_stream_writers_are_found_by_watching():
    llama = [("q_proj+k_proj+v_proj", False), ("o_proj", True), ("gate_proj+up_proj", False), ("down_proj", True)]
    assert outline("llama") == outline("qwen2") == llama
    assert outline("gpt2") == [("c_attn", False), ("c_proj", True), ("c_fc", False), ("c_proj", True)]
    # Gemma 2 puts a norm between each branch and the stream.
    assert outline("gemma2") == [(names, False) for names, _ in llama]


@pytest.mark.parametrize("family", ALL)
@torch.no_grad()
def test_replaying_the_blocks_equals_the_forward_pass_and_leaves_no_trace(family):
    model, ids = tiny_model(family, **ALL[family]), random_ids(length=40)
    catcher = BlockInputCatcher(model)
    stream, calls = catcher.enter(ids)
    for block, call in zip(catcher.blocks, calls, strict=True):
        once, stream = call(block, stream), call(block, stream)
        assert torch.equal(once, stream)
    torch.testing.assert_close(catcher.logits(stream), logits(model, ids))
    assert torch.equal(logits(catcher.model, ids), logits(model, ids))


@pytest.mark.parametrize("family", [*ALL, "falcon"])
@torch.no_grad()
def test_a_replay_that_skips_final_branches_gives_what_the_whole_block_does(family):
    model = tiny_model(family, **ALL.get(family, {}))
    catcher, linear_groups = BlockInputCatcher(model), find_structure(model).blocks[0].linear_groups
    block, entering = catcher.blocks[0], ActivationStore([40])
    entering[0], calls = catcher.enter(random_ids(1, 40))
    replay = Replay(block, calls[:1], entering)
    for linear_group in linear_groups:
        whole = input_of(block.get_submodule(linear_group.layers[0].projection), lambda: calls[0](block, entering[0]))
        torch.testing.assert_close(list(replay.inputs(linear_group, linear_group.layers[0])), [whole])
        replay.settle(linear_group, last=linear_group is linear_groups[-1])
    torch.testing.assert_close(replay.run(0), calls[0](block, entering[0]))


@pytest.mark.parametrize("family", OTHERS)
def test_other_families_go_through_the_same_path(family, tmp_path):
    study = study_of(family, **ALL[family])
    rounded, corrected = study.quantize(qw.Recipe(method="rtn", bits=3)), study.quantize(qw.Recipe(bits=3))
    scores = study.perplexity(windows=4)
    assert scores[corrected.name].kl < scores[rounded.name].kl
    assert study.chat("Hello", corrected, max_new_tokens=7)[corrected.name].token_ids
    reloaded = qw.load(corrected.save(tmp_path / "out").path, device="cpu")
    torch.testing.assert_close(logits(reloaded.model), logits(corrected.model))
    torch.testing.assert_close(
        logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out")), plain_logits(corrected.model)
    )


def test_a_family_with_a_linear_layer_of_its_own_is_quantized_and_read_by_transformers(tmp_path):
    # Falcon's layers are a subclass of Linear that spells the same product differently.
    # It also adds to its branches' outputs in place.
    study = study_of("falcon")
    variant = study.quantize(qw.Recipe(bits=8))
    assert max(study.layer_errors()[variant.name].local.values()) < 0.02
    assert len(packed_layers(variant.model)) == 8
    saved = variant.save(tmp_path / "out")
    assert ("transformers" in saved.runs_in) == (gap_in_transformers(variant, saved.path) is not None)


def test_a_linear_layer_that_does_more_than_multiply_is_refused_by_name():
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = tiny_model()
    model.model.layers[1].mlp.up_proj = Doubling(64, 128)
    assert "model.layers.1.mlp.up_proj cannot be quantized" in study_of(model).plan().conflicts[0]


def test_a_model_that_reads_ahead_is_refused():
    study = qw.Study(tiny_model("bert"), tokenizer=tiny_tokenizer())
    for use in (study.plan, study.perplexity):
        with pytest.raises(qw.QWorkbenchError, match="looks at later tokens"):
            use()


def test_nested_arguments_move_to_the_device():
    nested = moved({"rope": [(torch.ones(1), torch.ones(1))], "flag": None}, torch.device("meta"))
    assert all(table.is_meta for table in nested["rope"][0]) and nested["flag"] is None
