"""The figures that must hold on real models. They are downloaded on first use."""

import pytest
from transformers import AutoModelForCausalLM

import qworkbench as qw
from qworkbench.data.evaluation import make_evaluation
from tests.support.helpers import logits, random_ids, real_study

pytestmark = pytest.mark.slow


def test_smollm2_at_4_bits_stays_close_and_works_elsewhere(wikitext_folder, tmp_path):
    study = real_study("HuggingFaceTB/SmolLM2-135M-Instruct")
    study.calibrate(wikitext_folder / "wiki.valid.raw", samples=32, seq_len=512)
    variant = study.quantize()
    assert (variant.recipe.group_size, variant.bits_per_weight) == (64, 4.25)
    assert study.perplexity(text="wikitext2", seq_len=512, windows=32)[variant.name].kl <= 0.08
    assert all(
        "Paris" in reply.text for reply in study.chat("What is the capital of France?", max_new_tokens=16).values()
    )

    folder = variant.save(tmp_path / "w4").path
    ours = logits(qw.load(folder, device="cpu").model, random_ids(1))
    theirs = logits(AutoModelForCausalLM.from_pretrained(folder, dtype="float32"), random_ids(1))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_gpt2_reads_wikitext_as_the_papers_do(wikitext_folder):
    """The whole test set takes too long here: `benchmarks/published_perplexity.py` scores it."""
    study = real_study("openai-community/gpt2")
    windows = make_evaluation("wikitext2", study.original, 1024, 1024, None).windows
    assert sum(len(window.ids) for window in windows) == 287_644
    ids = random_ids(1).new_tensor([windows[0].ids]).to(study.model.device)
    expected = study.model(ids, labels=ids).loss.exp().item()
    assert study.perplexity(stride=1024, windows=1)["original"].perplexity == pytest.approx(expected, rel=1e-4)
