"""What cannot be done yet is refused with its true cause, and with a remedy that works."""

import pytest
from transformers import AutoConfig

import qworkbench as qw
from tests.support.helpers import study_of
from tests.support.releases import release_model


def refusal(*args, open=qw.Study, **options):
    with pytest.raises(qw.QWorkbenchError) as caught:
        open(*args, **options)
    return str(caught.value)


def test_a_family_that_transformers_knows_is_not_blamed_on_its_version(tmp_path):
    AutoConfig.for_model("vit").save_pretrained(tmp_path)
    assert "vit, which is no causal" in (message := refusal(tmp_path)) and "upgrade" not in message.lower()


def test_gemma_4_has_two_head_sizes_and_is_quantized(tmp_path):
    study = study_of(release_model("gemma4_text"))
    rounded, solved = study.quantize(qw.Recipe(method="rtn")), study.quantize()
    scores = study.perplexity(windows=4)
    assert scores[solved.name].kl < scores[rounded.name].kl
    assert "transformers" in solved.save(tmp_path / "out").runs_in


def test_names_may_be_written_in_capitals(study):
    assert qw.Recipe(grid="Q4_K", overrides={"mlp": {"grid": "Q8_0"}}) == qw.Recipe(
        grid="q4_k", overrides={"mlp": {"grid": "q8_0"}}
    )
    assert qw.Recipe(method="AWQ+GPTQ") == qw.Recipe(method="awq+gptq")
    assert study.plan(qw.Recipe(grid="Q4_0"), format="GGUF", runtime="Llama.cpp").format == "gguf"


def test_a_budget_means_the_same_in_every_format(study):
    recipe = qw.Recipe(method="rtn", target_bits=5.5, widths=[4, 5, 8], group_size=32)
    plain, for_gguf = study.plan(recipe), study.plan(recipe, format="gguf")
    assert not for_gguf.conflicts and plain.layers.items() <= for_gguf.layers.items()
    assert for_gguf.recipe == plain.recipe
    assert "the head at 8 bits" in study.plan(qw.Recipe(target_bits=3, head_bits=8)).conflicts[0]


def test_a_budget_for_transformers_is_refused_before_the_work_unless_the_experts_are_pinned():
    study = study_of(release_model("mixtral"))
    assert "all experts on one" in study.plan(qw.Recipe(target_bits=4.5), runtime="transformers").conflicts[0]
    pinned = qw.Recipe(target_bits=4.5, overrides={"experts": {"bits": 4}})
    assert not study.plan(pinned, runtime="transformers").conflicts
