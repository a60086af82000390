"""Tasks through lm-eval, on local task files, against what the harness finds by itself."""

import copy
import csv
import random
import sys
from types import SimpleNamespace
from unittest import mock

import lm_eval
import numpy as np
import pytest
import torch
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from scipy.stats import binomtest

import qworkbench as qw
from qworkbench.inference.harness import harness_model
from qworkbench.measures import tasks as module
from qworkbench.measures.tasks import check_tasks, loading
from tests.support.helpers import logits, study_of
from tests.support.serving import serving
from tests.support.tasks import offline, questions, write_task
from tests.support.tiny import save_tiny

RTN = qw.Recipe(method="rtn", bits=3)
MARKUP = "=1+1 <img src=x>"
QUIZ = [row | {"question": f"{MARKUP} {row['question']}"} for row in questions(40)]
WRITING = {
    "output_type": "generate_until",
    "doc_to_text": "{{question}}",
    "doc_to_target": "{{answer}}",
    "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 2},
    "metric_list": [{"metric": "exact_match"}],
    "filter_list": [
        {"name": "whole", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]},
        {"name": "digits", "filter": [{"function": "regex", "regex_pattern": r"(\d{9})"}, {"function": "take_first"}]},
    ],
}
NAMES = ["quiz", "writing", "reading"]


@pytest.fixture(scope="module", autouse=True)
def cheap_and_offline(tmp_path_factory):
    """The harness takes seconds to read its own thousands of tasks, and to describe the machine."""
    with (
        offline(tmp_path_factory.mktemp("datasets")),
        mock.patch.object(loading, "_built_in", dict),
        mock.patch("lm_eval.evaluator.add_env_info"),
        mock.patch("lm_eval.models.huggingface.HfApi"),
    ):
        yield


@pytest.fixture(scope="module")
def pair(tiny_folder):
    study = qw.Study(tiny_folder, device="cpu")
    study.quantize(RTN, name="w3")
    return study


@pytest.fixture(scope="module")
def folder(tmp_path_factory, pair):
    """The answers to write are the original's own, so that a variant has some to lose."""
    folder, rows = tmp_path_factory.mktemp("tasks"), questions(12, seed=1)
    for row in rows:
        ids = pair.tokenizer(row["question"], return_tensors="pt").input_ids
        row["answer"] = pair.tokenizer.decode(pair.model.generate(ids, max_new_tokens=2)[0, -2:]).strip()
    write_task(folder, "quiz", QUIZ)
    write_task(folder, "short", questions(10, seed=2))
    write_task(folder, "writing", rows, **WRITING)
    write_task(folder, "reading", rows, output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="question")
    group = {"group": "both", "task": ["quiz", "short"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "both.yaml").write_text(yaml.safe_dump(group))
    (folder / "loose.yaml").write_text(yaml.safe_dump({"group": "loose", "task": ["short", "reading"]}))
    return folder


def harness(folder, model, names=NAMES, **settings):
    manager = TaskManager(include_path=folder, include_defaults=False)
    return lm_eval.simple_evaluate(model=model, tasks=names, task_manager=manager, bootstrap_iters=0, **settings)


def by_the_harness(folder, checkpoint, names=NAMES, **settings):
    return harness(folder, "hf", names, model_args={"pretrained": str(checkpoint)}, device="cpu", **settings)


def likelihoods(found, task="quiz"):
    return [reply[0] for sample in found["samples"][task] for reply in sample["filtered_resps"]]


@pytest.fixture(scope="module")
def dense(pair, tmp_path_factory):
    return pair.variants["w3"].save(tmp_path_factory.mktemp("saved") / "dense", format="dense").path


@pytest.fixture(scope="module")
def theirs(folder, tiny_folder, dense):
    return by_the_harness(folder, tiny_folder), by_the_harness(folder, dense)


@pytest.fixture(scope="module")
def ours(pair, folder):
    return pair.tasks("w3", tasks="quiz, writing,reading", include_path=folder)


def test_every_figure_is_the_harnesss_own(ours, theirs):
    assert [*ours] == ["w3"] and [score.task for score in ours["w3"]] == NAMES
    scores = [each for score in ours["w3"] for each in (score, *score.others)]
    assert [score.metric for score in scores[:4]] == ["acc", "acc_norm", "exact_match,whole", "exact_match,digits"]
    for score in scores:
        key = score.metric if "," in score.metric else f"{score.metric},none"
        expected = [found["results"][score.task][key] for found in theirs]
        assert [score.original, score.variant] == pytest.approx(expected, rel=1e-3)
    reading = ours["w3"][2]
    assert (reading.questions, reading.p_value, reading.changed, reading.higher_is_better) == (12, None, (), False)


@pytest.mark.parametrize("metric", ["acc", "acc_norm", "exact_match,whole"])
def test_the_flips_are_those_in_the_harnesss_samples(ours, theirs, metric):
    (score,) = (each for first in ours["w3"] for each in (first, *first.others) if each.metric == metric)
    before, after = ([s for s in found["samples"][score.task] if s["filter"] != "digits"] for found in theirs)
    key = metric.split(",")[0]
    lost = [a["doc_id"] for a, b in zip(before, after, strict=True) if a[key] > b[key]]
    gained = [a["doc_id"] for a, b in zip(before, after, strict=True) if a[key] < b[key]]
    assert lost + gained and (score.lost, score.gained, score.questions) == (len(lost), len(gained), len(before))
    assert score.p_value == pytest.approx(binomtest(len(lost), len(lost + gained)).pvalue)
    assert [each.number for each in score.changed] == sorted(lost + gained)
    for each in score.changed:
        row = before[each.number]["doc"]
        assert (each.question, each.expected) == (row["question"], row.get("answer", row["choices"][row["label"]]))
        assert (each.original == each.expected, each.variant == each.expected) == (each.lost, not each.lost)


def test_examples_and_the_chat_template_are_the_harnesss(pair, folder, tiny_folder):
    asked, original = {}, HFLM.loglikelihood

    def listening(self, requests):
        asked[len(asked)] = [request.args for request in requests]
        return original(self, requests)

    with mock.patch.object(HFLM, "loglikelihood", listening):
        result = pair.tasks("w3", tasks=folder / "short.yaml", fewshot=2, chat_template=True, limit=3)
        by_the_harness(folder, tiny_folder, ["short"], num_fewshot=2, apply_chat_template=True, limit=3)
    assert asked[0] == asked[1] == asked[2] and asked[0][0][0].count("user: ") == 3
    assert result["w3"][0].questions == 3 and "2-shot, with the chat template" in result.protocol


def test_a_task_that_asks_for_no_examples_gets_none(pair, tmp_path):
    file = write_task(tmp_path, "bare", questions(1), num_fewshot=0)  # it has no other question to be an example
    assert "No examples are given in bare" in pair.tasks("w3", tasks=file, fewshot=2).notices[0]


def test_a_group_is_one_score_if_the_harness_aggregates_it(pair, folder):
    (group,) = pair.tasks("w3", tasks=folder / "both.yaml")["w3"]
    quiz, short = group.parts
    assert (group.task, group.questions, group.changed) == ("both", 50, quiz.changed + short.changed)
    assert group.variant == pytest.approx(0.8 * quiz.variant + 0.2 * short.variant)
    assert [score.task for score in pair.tasks("w3", tasks="loose", include_path=folder)["w3"]] == ["short", "reading"]


def test_choices_of_beginnings_and_last_words_are_put_in_words(pair, tmp_path):
    rows = questions(30, seed=3)
    for row in rows:
        row["next"] = pair.tokenizer.decode(
            logits(pair.model, torch.tensor([pair.tokenizer.encode(row["question"])]))[0, -1].argmax()
        )
    files = [
        write_task(tmp_path, "starts", rows, doc_to_text="label", doc_to_target="question"),
        write_task(tmp_path, "ends", rows, output_type="loglikelihood", doc_to_text="question", doc_to_target="next"),
    ]
    starts, ends = pair.tasks("w3", tasks=files)["w3"]
    start, end = (next(each for each in score.changed if each.lost) for score in (starts, ends))
    row = rows[start.number]
    assert (start.question, start.original) == (f"… {row['question']}", row["choices"][row["label"]])
    assert start.expected == start.original != start.variant
    assert (ends.metric, end.original, end.variant) == ("acc", rows[end.number]["next"].strip(), "(something else)")


def test_a_variant_is_a_model_for_the_harness_and_stays_as_it_was(pair, folder, theirs):
    variant = pair.variants["w3"]
    found = harness(folder, variant.lm_eval(batch_size=4), ["quiz", "writing"])
    assert likelihoods(found) == pytest.approx(likelihoods(theirs[1]), abs=0.01)
    assert found["results"]["writing"] == theirs[1]["results"]["writing"]
    assert variant.tokenizer.pad_token is None and "tie_weights" not in vars(variant.model)


@pytest.mark.parametrize("usual", [{}, {"repetition_penalty": 3.0}, {"no_repeat_ngram_size": 1}])
def test_greedy_replies_are_written_together_and_are_the_harnesss_own(study, usual):
    study.model.generation_config.update(**usual)
    kinds = [{"until": ["e", "\n"]}, {"until": [], "repetition_penalty": 1.5}, {"until": [], "num_beams": 2}]
    requests = [
        SimpleNamespace(args=(row["question"][: 9 + n], kinds[n % 3] | {"max_gen_toks": 30}))
        for n, row in enumerate(questions(15))
    ]
    expected = HFLM(study.model, tokenizer=copy.deepcopy(study.tokenizer)).generate_until(requests, disable_tqdm=True)
    ours, steps = harness_model(study.original), []
    ours.on_step = lambda: steps.append(None)
    assert ours.generate_until(requests, disable_tqdm=True) == expected
    assert len(steps) == 0 if "no_repeat_ngram_size" in usual else 30 < len(steps) < 65


def test_a_head_that_differs_from_the_embeddings_is_not_tied_again():
    study = study_of(tie_word_embeddings=True)
    variant = study.quantize(RTN)
    variant.model.lm_head.weight = torch.nn.Parameter(2 * variant.model.lm_head.weight)
    torch.testing.assert_close(logits(variant.lm_eval().model), logits(variant.model))


@pytest.mark.parametrize("kind", ["gguf", "streamed"])
def test_a_gguf_file_and_a_streamed_model_are_scored(kind, folder, tmp_path):
    study = qw.Study(save_tiny(tmp_path / "tiny"), device="cpu", stream=kind == "streamed")
    made = study.quantize(qw.Recipe(method="rtn", grid="q4_0"))
    expected = by_the_harness(folder, made.save(tmp_path / "dense", format="dense").path, ["short"])
    variant = study.add(qw.load(made.save(tmp_path / "gguf").path / "model.gguf")) if kind == "gguf" else made
    found = harness(folder, variant.lm_eval(), ["short"])
    assert likelihoods(found, "short") == pytest.approx(likelihoods(expected, "short"), abs=0.05)
    short, writing = study.tasks(variant, tasks="short,writing", include_path=folder)[variant.name]
    assert (short.variant, writing.original) == (expected["results"]["short"]["acc,none"], 1)


def test_the_harness_finds_the_same_through_our_server(pair, folder, dense, theirs, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(pair.variants["w3"].loaded) as client:
        url = f"http://127.0.0.1:{client.port}/v1/completions"
        settings = {"model": "tiny", "tokenizer": str(dense), "base_url": url, "max_length": 128}
        found = harness(folder, "local-completions", model_args=settings, batch_size=8)
    assert likelihoods(found) == pytest.approx(likelihoods(theirs[1]), abs=0.01)
    for task, key in [("quiz", "acc,none"), ("writing", "exact_match,whole"), ("reading", "bits_per_byte,none")]:
        assert found["results"][task][key] == pytest.approx(theirs[1]["results"][task][key], rel=1e-3)


def test_a_model_is_run_again_only_when_something_has_changed(study, tmp_path):
    file = write_task(tmp_path, "quiz", questions(3))

    def models_run(**settings):
        with mock.patch.object(module, "run_task_set", wraps=module.run_task_set) as run:
            study.tasks(tasks=file, **settings)
        return [call.args[1] for call in run.call_args_list]

    study.quantize(RTN, name="a")
    assert models_run() == ["original", "a"]
    study.quantize(RTN, name="b")
    assert models_run() == ["b"] and models_run() == []
    assert models_run(limit=2) == ["original", "a", "b"]
    write_task(tmp_path, "quiz", questions(3, seed=1))
    assert models_run() == ["original", "a", "b"]
    study.model.model.layers[0].mlp.up_proj.weight.data.mul_(2)
    assert models_run() == ["original", "a", "b"]


def test_a_stop_within_a_task_keeps_the_variants_that_are_done(study, folder):
    def stop(event):
        if event.task == "short: b" and event.done:
            assert event.done < event.total == 30
            raise qw.Cancelled

    for name in "ab":
        study.quantize(RTN, name=name)
    with pytest.raises(qw.Cancelled):
        study.tasks(tasks="short", include_path=folder, progress=stop)
    assert study.results[-1].stopped and [*study.results[-1].result] == ["a"]


def test_the_harness_leaves_no_trace_but_a_notice(pair, tmp_path, capfd, caplog):
    file = write_task(tmp_path, "long", [row | {"question": "word " * 200} for row in questions(2)])
    (tmp_path / "noisy.py").write_text("def same(documents):\n    print('Hello')\n    return documents\n")
    file.write_text(f"{file.read_text()}process_docs: !function noisy.same\n")

    def draws():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = draws()
    (notice,) = pair.tasks("w3", tasks=file, progress=lambda event: print(end=".")).notices
    out, err = capfd.readouterr()
    assert {*out} == {"."} and {*err.split()} == {"Hello"} and not caplog.records and draws() == before
    assert "exceeds model's maximum length" in notice


def test_the_result_is_saved_and_its_text_stays_text(pair, ours, tmp_path):
    again = qw.Study.open(pair.save(tmp_path / "study"), device="cpu")
    assert [dict(each) for each in again.results.tables("tasks") if each.protocol == ours.protocol] == [dict(ours)]
    page = again.report(tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;img src=x&gt;" in page and MARKUP not in page
    changes, scores = (
        [*csv.DictReader(result.to_csv(tmp_path / name).read_text("utf-8-sig").splitlines(keepends=True))]
        for name, result in {"changes.csv": ours.changes(), "scores.csv": ours}.items()
    )
    assert changes[0]["question"].startswith(f"'{MARKUP}") and len(changes) == sum(len(s.changed) for s in ours["w3"])
    assert float(scores[0]["p_value"]) == ours["w3"][0].p_value and scores[-1]["p_value"] == ""


def test_a_nan_is_not_taken_for_an_answer(study, folder):
    study.quantize(RTN, name="bad").model.model.norm.weight = torch.nn.Parameter(torch.full((64,), torch.nan))
    with pytest.raises(qw.QWorkbenchError, match=r"bad gives NaN .* model\.norm"):
        study.tasks(tasks="short", include_path=folder, limit=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("task: [bad", "bad.yaml is not a task file"),
        ("dataset_path: json", "names no task"),
        ("task: bad\nunsafe_code: true\nprocess_docs: !function missing.code", "marked as unsafe"),
        ("group: bad\ntask: [nowhere]", "no task 'nowhere', which the group bad lists"),
        ("group: bad\ntask: [bad]", "holds itself"),
        ("task: bad\ncolour: red", "cannot be loaded .*colour"),
        ("task: bad\noutput_type: loglikelihood\ndataset_path: owner/data", "data set of the task bad cannot be"),
        ("task: bad\ndataset_path: json\ndataset_kwargs: {data_files: no.jsonl}", r"cannot be reached: .*no\.jsonl"),
    ],
)
def test_a_bad_task_file_is_explained(text, message, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    for asked in [(tmp_path / "bad.yaml", None), ("bad", tmp_path)]:
        with pytest.raises(qw.QWorkbenchError, match=message):
            check_tasks(*asked)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tasks": "quizz"}, "Did you mean 'quiz'"),
        ({"tasks": "nowhere.yaml"}, "Cannot read .*nowhere.yaml"),
        ({"tasks": " , "}, "tasks cannot be"),
        ({"tasks": None}, "tasks cannot be"),
        ({"tasks": "both,quiz"}, "quiz is in both"),
        ({"include_path": "nowhere"}, "no folder nowhere"),
        ({"limit": 0.5}, "limit cannot be"),
        ({"fewshot": 99}, "could not run short on original"),
    ],
)
def test_a_bad_setting_is_explained(pair, folder, settings, message):
    with pytest.raises(qw.QWorkbenchError, match=message):
        pair.tasks(**{"tasks": "short", "include_path": folder} | settings)


def test_without_the_extra_it_is_named(pair, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    for call in (pair.variants["w3"].lm_eval, lambda: check_tasks("piqa", None)):
        with pytest.raises(qw.QWorkbenchError, match=r"qworkbench\[tasks\]"):
            call()
