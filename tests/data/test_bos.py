"""A window starts with BOS if the model's own prompts do."""

import json

import pytest
import torch

import qworkbench as qw
from qworkbench.data.builtin import read_builtin
from qworkbench.data.evaluation import make_evaluation
from tests.support.helpers import logits
from tests.support.tiny import TEMPLATE, tiny_model, tiny_tokenizer

TEXT = [read_builtin(False)[:600]]
# As in SmolLM2, whose BOS is <|im_start|>.
EACH_TURN = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>assistant\n"


@pytest.mark.parametrize(
    ("template", "adds_bos", "count"),
    [(None, True, 1), (TEMPLATE, False, 1), (TEMPLATE, True, 1), (None, False, 0), (EACH_TURN, False, 0)],
    ids=["tokenizer", "template", "both", "neither", "each turn"],
)
def test_every_measure_and_the_calibration_have_bos_where_prompts_do(template, adds_bos, count):
    tokenizer = tiny_tokenizer(adds_bos=adds_bos)
    tokenizer.chat_template = template
    study = qw.Study(tiny_model(), tokenizer=tokenizer)
    study.quantize(qw.Recipe(method="rtn"))
    windows = [*study.calibrate(TEXT, samples=2, seq_len=16).windows, study.tokens("A few words").ids]
    windows += [window.ids for window in study.held_out.windows]  # those of the layer errors
    assert {(list(ids).count(0), ids[0] == 0) for ids in windows} == {(count, bool(count))}
    scores = study.perplexity(text=TEXT, seq_len=16)
    results = [scores, study.frontier(), study.sensitivity(seq_len=16)]
    assert [result.protocol.bos for result in results] == [bool(count)] * 3
    assert ("BOS first in each window" if count else "no BOS added") in repr(scores)
    papers = study.perplexity(text=TEXT, seq_len=16, protocol="papers")
    assert not papers.protocol.bos and (papers["original"].perplexity == scores["original"].perplexity) == (not count)


@pytest.mark.parametrize("stride", [None, 20, 49, 50])
def test_after_bos_each_token_is_scored_once(study, stride):
    ids, losses = study.tokenizer(TEXT[0]).input_ids, {}
    for start in range(0, len(ids) if stride else len(ids) - 48, min(stride or 49, 49)):
        window = torch.tensor([[0, *ids[start : start + 49]]])
        each = torch.nn.functional.cross_entropy(logits(study.model, window)[0, :-1], window[0, 1:], reduction="none")
        losses = dict(enumerate(each.tolist(), start)) | losses
    score = study.perplexity(text=TEXT, seq_len=50, stride=stride)["original"]
    assert score.tokens == len(losses) == (len(ids) if stride else len(ids) // 49 * 49)
    assert score.perplexity == pytest.approx(torch.tensor([*losses.values()]).mean().exp().item(), rel=1e-4)


def test_a_long_chat_has_bos_in_its_later_windows_and_ids_without_it_stay_as_given(study):
    def windows(text):
        return [window.ids for window in make_evaluation(text, study.original, 32, None, None).windows]

    chat = [{"role": "user", "content": TEXT[0]}]
    cut = windows([chat])
    assert len(cut) > 2 and {ids[0] for ids in cut} == {0}
    assert [0, *(token for ids in cut for token in ids[1:])] == study.tokenizer.apply_chat_template(chat)["input_ids"]
    assert windows([[5, 6, 7]]) == [[5, 6, 7]]


def test_the_command_names_its_protocol(run, tiny_folder):
    def protocol(*flags):
        found = run("perplexity", tiny_folder, "--text", "builtin", "--windows", 1, "--json", *flags)
        return json.loads(found.out)["protocol"]

    assert protocol()["bos"] and not protocol("--protocol", "papers")["bos"]


def test_without_wikitext_the_default_score_is_on_another_kind_of_text(study):
    def share_on_python(text):
        paragraphs = text.split("\n\n")
        return sum(any(w in each for w in ("Python", "function", "object.__")) for each in paragraphs) / len(paragraphs)

    (scored,) = make_evaluation(None, study.original, None, None, 1).documents
    text = study.tokenizer.decode(scored)
    assert len(text.split()) > 6000 and share_on_python(text) == 0 and share_on_python(read_builtin(True)) > 0.1
