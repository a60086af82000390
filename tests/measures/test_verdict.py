"""The verdict's words for rows of known figures, its statistics, and faults planted in a real model."""

import numpy as np
import pytest
import torch
from transformers import MistralConfig, MistralForCausalLM

import qworkbench as qw
from qworkbench.measures.common.statistics import mcnemar, positive_mean
from qworkbench.measures.scorecard.bands import BANDS
from qworkbench.measures.scorecard.behaviour import Attempt, Check
from qworkbench.measures.scorecard.long_context import LongContext
from qworkbench.measures.scorecard.passages import Column, Passage
from qworkbench.measures.scorecard.row import Row
from qworkbench.measures.scorecard.verdict import verdict_of
from tests.support.helpers import real_study

KINDS = ("prose", "code", "mathematics", "languages", "chat")


def passage(kl, label="Hindi", loss=0.0):
    kl = np.asarray(kl, dtype=np.float32)
    return Passage(label, "", np.zeros(len(kl) + 1, np.int32), 1, kl, kl * 0 + loss, kl * 0, kl >= 0)


def long_text(start=0.05, end=0.05, loss=0.0):
    kl = np.where(np.arange(4095) < 1024, start, end) * np.random.default_rng(0).uniform(0.5, 1.5, 4095)
    return LongContext(
        passage(kl, loss=loss), ("",) * 32, tuple((0.2 * n, 4000 + 5 * n, 4005 + 5 * n, "") for n in range(5))
    )


def row(kl=0.05, *, spread=0.05, count=8, seed=0, megabytes=90, **given):
    """A kind of text may be given a KL of its own."""
    noise = np.random.default_rng(seed).standard_normal((len(KINDS), count))
    noise -= noise.mean(1, keepdims=True)
    columns = {
        kind: Column(tuple(passage([mean * (1 + spread * each)] * 10) for each in own))
        for kind, own in zip(KINDS, noise, strict=True)
        for mean in [given.pop(kind, kl)]
    }
    return Row(
        megabytes * 10**6,
        5.0,
        columns=columns,
        finished=True,
        **{"long_context": long_text(kl, kl), "checks": {"stop": check(0, both=8)}} | given,
    )


@pytest.mark.parametrize(
    ("kl", "band"),
    [(0.002, "nearly identical"), (0.05, "close"), (0.15, "noticeably worse"), (0.33, "damaged"), (3, "broken")],
)
def test_each_band_has_its_words_and_none_calls_a_model_safe(kl, band):
    verdict = verdict_of(row(kl))
    assert verdict.band == band and str(verdict).lower().startswith(band) and verdict.advice and not verdict.doubts
    assert "safe" not in str(verdict)


def test_the_worst_kind_decides_and_the_advice_names_it_and_the_smallest_better_variant():
    others = {"large": row(0.01, megabytes=140), "next": row(0.04, megabytes=105), "worse": row(0.5, megabytes=80)}
    assert str(verdict_of(row(code=0.15), others)) == (
        "Noticeably worse on code; close to the original on prose, mathematics, other languages and chat. "
        "Code suffers 3.0 times as much as the rest. Next, calibrate on code, or take next (105.0 MB)."
    )
    assert verdict_of(row(0.4, calibrated=False)).advice == (
        "Next, use a calibrated method, such as the default, or ask for a size of 90.0 MB, which spends the same bytes "
        "where they matter most."
    )
    assert verdict_of(row(0.4, fitted=True)).advice == "Next, try a size of about 108.0 MB."


def test_thin_evidence_is_said_to_be():
    assert "too thin" in str(verdict_of(row(count=2)))
    assert "could be called noticeably worse" in str(verdict_of(row(0.095, spread=0.3)))
    assert "Long context was not tried." in verdict_of(row(long_context=None)).doubts


def test_variants_are_told_apart_only_by_more_than_noise():
    others = {"alike": row(0.0502, seed=1), "worse": row(0.056, seed=1), "traded": row(code=0.07, prose=0.03)}
    assert verdict_of(row(), others).doubts == ("This evidence cannot tell it from alike.",)
    assert not verdict_of(row(ends=(6, 6)), {"other fault": row(same_template=False)}).doubts


def check(lost, gained=0, both=0):
    outcomes = [(True, False)] * lost + [(False, True)] * gained + [(True, True)] * both
    return Check(tuple(Attempt("chat", "", "", "", *each) for each in outcomes))


@pytest.mark.parametrize(
    ("given", "band", "words"),
    [
        ({"long_context": long_text(end=0.3)}, "damaged", "suffers in long context: KL rises from 0.05"),
        ({"long_context": long_text(3, 3)}, "damaged", "and 0.050 in short prose"),
        ({"long_context": long_text(loss=1)}, "damaged", "forgets 5 of the 5 planted facts"),
        ({"long_context": long_text(end=0.07, loss=0.2)}, "close", ""),
        ({"long_context": long_text(0.001, 0.005)}, "close", ""),
        ({"ends": (6, 5)}, "damaged", "lost its stop token"),
        ({"ends": (6, 1)}, "close", ""),
        (
            {"checks": {"json": check(7, both=1)}},
            "damaged",
            "lacks valid JSON in 7 of 8 replies, and the original in 0",
        ),
        (
            {"checks": {"no_loop": check(3, both=21)}},
            "close",
            "loops in 3 of 24 replies, and the original in 0, which are too few",
        ),
        ({"checks": {"json": check(0, 7, 1)}}, "close", ""),
        ({"checks": {"json": check(0, 8)}}, "close", "Not even the original passes “valid JSON”"),
    ],
)
def test_a_fault_is_named_and_noise_is_not(given, band, words):
    verdict = verdict_of(row(**given))
    assert verdict.band == band and words in str(verdict) and (words or str(verdict) == str(verdict_of(row())))


def test_mcnemar_is_the_exact_binomial_test():
    assert [mcnemar(0, 0), mcnemar(6, 0), mcnemar(5, 5), mcnemar(2, 10)] == [1, 2 / 64, 1, 2 * 79 / 4096]
    assert 0 < mcnemar(1400, 1000) < 1e-15


def test_an_interval_from_eight_skewed_passages_holds_the_mean_about_95_times_in_100():
    draws = np.random.default_rng(0).gamma(4, 1 / 4, (2000, 8))
    intervals = np.array([positive_mean(each, np.ones(8)).interval for each in draws])
    assert 0.93 < ((intervals[:, 0] < 1) & (intervals[:, 1] > 1)).mean() < 0.97


@pytest.mark.slow
def test_the_verdicts_on_a_real_model_come_in_order():
    study = real_study("HuggingFaceTB/SmolLM2-135M-Instruct")
    for recipe in (qw.Recipe(method="rtn", bits=8), None, *(qw.Recipe(method="rtn", bits=bits) for bits in (4, 2))):
        study.quantize(recipe)
    verdicts = study.scorecard(brief=True).verdicts.values()
    ranks = [BANDS.index(each.band) for each in verdicts]
    assert ranks == sorted(set(ranks)) and str([*verdicts][-1]).startswith("Broken")


@pytest.mark.slow
def test_faults_that_wikitext_hides_are_named_by_the_quick_verdict(wikitext_folder, tmp_path):
    study = real_study("HuggingFaceTB/SmolLM2-135M-Instruct")
    config, tokenizer = study.model.config, study.tokenizer

    # It sees only its last 1,024 tokens.
    windowed = MistralForCausalLM(MistralConfig(**config.to_dict() | {"sliding_window": 1024, "model_type": "mistral"}))
    windowed.load_state_dict(study.model.state_dict())
    windowed.save_pretrained(tmp_path / "long")
    tokenizer.save_pretrained(tmp_path / "long")
    study.add(qw.load(tmp_path / "long", device=study.model.device, dtype=study.model.dtype))

    def with_own_head_and_embeddings(name):
        model = study.add(qw.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32"), name=name).model
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
        return model.lm_head.weight.data, model.get_input_embeddings().weight.data

    # It reads the tokens for letters outside English as if each were its neighbour.
    _, embeddings = with_own_head_and_embeddings("foreign")
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    foreign = [
        token
        for token, piece in enumerate(pieces)
        if any(ord(c) > 0x2FF and not 0x2000 <= ord(c) < 0x2200 for c in piece)
    ]
    embeddings[foreign] = embeddings[foreign].roll(1, 0)
    head, _ = with_own_head_and_embeddings("stop")
    head[tokenizer.eos_token_id] = 0

    scores = study.perplexity(text="wikitext2", seq_len=512, windows=4)
    assert all(scores[name].kl < 0.02 for name in study.variants)
    said = {name: str(verdict) for name, verdict in study.scorecard().verdicts.items()}
    signs = {"long": "suffers in long context", "foreign": "Other languages suffer", "stop": "lost its stop token"}
    assert {name: [fault for fault, sign in signs.items() if sign in text] for name, text in said.items()} == {
        name: [name] for name in signs
    }, said
