"""The scorecard's figures against a plain computation, and what it keeps, shows and refuses."""

import json
from copy import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import qworkbench as qw
from qworkbench.core.errors import Cancelled
from qworkbench.data.scoring.long_text import FACTS, long_text
from qworkbench.data.scoring.texts import TEXT_KINDS, scoring_prompts, scoring_windows
from qworkbench.inference.batch import Continuation, greedy_batch
from qworkbench.measures.common import predictions
from qworkbench.measures.scorecard import material, scoring
from qworkbench.measures.scorecard.behaviour import calls, has_json, is_loop, question
from qworkbench.models.structure.catcher import BlockInputCatcher
from tests.support.helpers import logits, study_of
from tests.support.tasks import offline, questions, write_task
from tests.support.tiny import TEMPLATE, VOCABULARY
from tests.widgets.driving import HOSTILE

LONG = {"max_position_embeddings": 1024}


def rtn(study, bits=4, name=None):
    return study.quantize(qw.Recipe(method="rtn", bits=bits), name=name or f"w{bits}")


@pytest.fixture(scope="module")
def scored():
    study = study_of(**LONG)
    rtn(study, 8), rtn(study, 3, HOSTILE)
    return study, study.scorecard(windows=4)


def plainly(study, name, passage):
    ids = torch.tensor(passage.ids[None]).long()
    log_p, log_q = (
        logits(model, ids)[0, passage.first - 1 : -1].log_softmax(-1)
        for model in (study.model, study.variants[name].model)
    )
    gap = (log_p - log_q).gather(1, ids[0, passage.first :, None])[:, 0]
    return (log_p.exp() * (log_p - log_q)).sum(-1), gap, log_p.argmax(-1) == log_q.argmax(-1)


def test_every_figure_is_what_the_whole_logits_give(scored):
    study, card = scored
    row = card[HOSTILE]
    assert [*row.columns] == [*TEXT_KINDS, "chat"]
    for column in [*row.columns.values(), row.long_context.between(512, 1024)]:
        parts = [plainly(study, HOSTILE, passage) for passage in column.passages]
        kl, gap, agrees = (torch.cat(each).numpy() for each in zip(*parts, strict=True))
        assert column.kl.value == pytest.approx(kl.mean(), rel=1e-3)
        assert column.kl_p99.value == pytest.approx(np.quantile(kl, 0.99), rel=1e-3)
        assert column.perplexity_change.value == pytest.approx(np.expm1(gap.mean()), abs=1e-3)
        assert column.top1_agreement.value == pytest.approx(agrees.mean(), abs=0.005)
        for figure in (column.kl, column.kl_p99, column.perplexity_change, column.top1_agreement):
            assert figure.interval[0] <= figure.value <= figure.interval[1] and figure.interval[0] < figure.interval[1]
    assert [*row.long_context.by_position] == [(0, 512), (512, 1024)]
    assert row.bits_per_weight == 8 * study.variants[HOSTILE].bytes / study.model.num_parameters()
    assert row.speed.interval[0] < row.speed.value < row.speed.interval[1]


def test_the_chat_column_and_the_checks_have_the_replies_that_chat_gives(scored):
    study, card = scored
    for passage, attempt in zip(
        card["w8"].columns["chat"].passages, card[HOSTILE].checks["stop"].attempts, strict=False
    ):
        replies = study.chat(passage.label, HOSTILE, max_new_tokens=64)
        assert passage.ids.tolist() == [*replies["original"].prompt_ids, *replies["original"].token_ids]
        assert (attempt.prompt, attempt.passed) == (passage.label, replies[HOSTILE].finish == "stop")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_padding_a_batch_changes_no_reply(family):
    loaded = study_of(family).original
    prompts = [[5, 9, 30, 7, 100, 41], [77], [8, 200, 12]]
    alone = [greedy_batch(loaded, [prompt], 12, lambda: None)[0] for prompt in prompts]
    loaded.model.generation_config.eos_token_id = stop = alone[2].ids[3]
    ends = [each.ids.index(stop) + 1 if stop in each.ids else None for each in alone]
    expected = [Continuation(each.ids[:end], end is not None) for each, end in zip(alone, ends, strict=True)]
    assert greedy_batch(loaded, prompts, 12, lambda: None) == expected


def test_own_text_is_scored_on_perplexitys_windows_and_stays_off_the_model_card(study, tmp_path):
    variant, secret = rtn(study), tmp_path / "secret.txt"
    secret.write_text(" ".join(f"The merger number {n} closes on Friday." for n in range(200)))
    card = study.scorecard(brief=True, text=secret, prompts=["Who is buying?", "When?"])
    assert card["w4"].kl["text"] == pytest.approx(study.perplexity(text=secret, windows=4)["w4"].kl, rel=1e-4)
    assert [each.label for each in card["w4"].columns["prompts"].passages] == ["Who is buying?", "When?"]

    variant.provenance = replace(variant.provenance, quality=None)
    folder = variant.save(tmp_path / "out").path
    page = (folder / "README.md").read_text()
    assert page.index("**Against the original:**") < page.index("**Format:**")
    assert f"| {card['w4'].columns['code'].kl.written('#.2g')} |" in page
    assert not any(
        word in page + (folder / "qworkbench.json").read_text() for word in ("secret", "buying", "your text")
    )
    assert qw.load(folder).provenance.scorecard == variant.provenance.scorecard


def test_a_calibration_on_the_scorecards_text_is_noticed_and_kept_off_the_card(study):
    study.calibrate([window.ids for _, window in scoring_windows(study.original, "code")[:4]])
    variant = study.quantize(qw.Recipe(method="gptq"))
    with pytest.warns(qw.QWorkbenchWarning, match="overlaps the calibration"):
        study.scorecard(brief=True)
    assert variant.provenance.scorecard is None


def test_no_more_logits_exist_than_a_slice(monkeypatch):
    study, widest, whole = study_of(**LONG), [], BlockInputCatcher.logits
    rtn(study)
    study.scorecard(brief=True, windows=1)  # the check that a model is causal reads a few tokens whole
    monkeypatch.setattr(predictions, "LOGITS_PER_SLICE", 50 * VOCABULARY)
    monkeypatch.setattr(BlockInputCatcher, "logits", lambda self, x: widest.append(x.shape[1]) or whole(self, x))
    heads, forward = [], torch.nn.Linear.forward
    monkeypatch.setattr(
        torch.nn.Linear,
        "forward",
        lambda self, x: (self.out_features == VOCABULARY and heads.append(x[..., 0].numel())) or forward(self, x),
    )
    assert study.scorecard(brief=True, windows=1, context=1024)["w4"].long_context.tokens == 1024
    assert max(widest) == max(heads) == 50


@pytest.mark.parametrize("length", [256, 1500, 60_000])
def test_the_long_text_has_each_fact_at_its_depth_and_again_at_the_end(study, length):
    long, decode = long_text(study.original, length), study.tokenizer.decode
    assert len(long.ids) == length and (long.fresh < length) == (length == 60_000)
    assert len(long.answers) == (0 if length == 256 else len(FACTS))  # they would crowd out so short a text
    text = decode(long.ids)
    for answer, (depth, (place, code)) in zip(long.answers, FACTS.items(), strict=False):
        assert decode(long.ids[answer.start : answer.end]) == f" {code}" and text.count(f"{place} is {code}.") == 2
        assert text.index(code) / text.rindex(code) == pytest.approx(depth, abs=0.12)


def test_figures_come_as_they_are_made_and_a_stopped_run_has_no_verdict(study):
    variant, seen = rtn(study), []

    def stop_at_code(event):
        seen.append(event)
        if event.partial and "code" in event.partial["w4"].columns:
            raise Cancelled

    with pytest.raises(Cancelled):
        study.scorecard(progress=stop_at_code)
    assert sorted({len(each.partial["w4"].overall.passages) for each in seen if each.partial}) == [*range(1, 10)]
    assert seen[-1].note.startswith("KL on prose 0.") and study.results[-1].stopped
    assert study.results.latest("scorecard").verdicts["w4"].band == "unfinished" and not variant.provenance.scorecard
    assert study.scorecard()["w4"].finished and variant.provenance.scorecard


def test_a_variant_is_scored_again_only_if_it_has_changed(study):
    variant = rtn(study)
    first = study.scorecard(brief=True)["w4"]
    rtn(study, 8)
    assert study.scorecard(brief=True)["w4"].columns is first.columns
    variant.model.generation_config.eos_token_id = [1, 5]
    assert study.scorecard("w4", brief=True)["w4"].columns is not first.columns
    assert [*study.results.latest("scorecard")] == ["w4", "w8"]


def test_a_card_keeps_the_longer_runs_verdict_only_while_the_variant_is_the_same(study):
    variant = rtn(study, 8)
    study.scorecard(brief=True)
    longer = variant.provenance.scorecard
    study.scorecard(brief=True, windows=1)
    assert variant.provenance.scorecard is longer and longer.band == "nearly identical"
    variant.model.generation_config.eos_token_id = None  # though the original ends no reply
    study.scorecard(brief=True, windows=1)
    assert "lost the stop token '</s>'" in variant.provenance.scorecard.verdict


def test_eager_attention_gets_as_long_a_text_as_its_scores_leave_room_for(monkeypatch):
    study = study_of(max_position_embeddings=8192)
    study.model.set_attn_implementation("eager")
    rtn(study)
    monkeypatch.setattr(material, "free_memory", lambda _: 10**8)
    with pytest.warns(qw.QWorkbenchWarning, match="memory for a text of 1,024 tokens"):
        assert study.scorecard(brief=True, windows=1, context=4000)["w4"].long_context.tokens == 1024


def test_a_thorough_run_goes_on_only_while_an_interval_is_wide(study, monkeypatch):
    rtn(study)
    at_first = study.scorecard(brief=True)["w4"].columns["prose"].kl
    monkeypatch.setattr(scoring, "NARROW", narrow := (at_first.interval[1] / at_first.value - 1) * 0.7)
    row, went_on = study.scorecard(thorough=True, windows=4)["w4"], 0
    for kind in TEXT_KINDS:
        column = row.columns[kind]
        is_narrow = column.kl.interval[1] <= (1 + narrow) * column.kl.value
        assert is_narrow or len(column.passages) == len(scoring_windows(study.original, kind))
        if len(column.passages) > 4:
            before, went_on = replace(column, passages=column.passages[:-1]).kl, went_on + is_narrow
            assert before.interval[1] > (1 + narrow) * before.value
    assert went_on


def test_a_nan_is_a_verdict_on_a_variant_and_an_error_in_the_original(study):
    rtn(study, 8)
    norm = rtn(study).model.model.layers[1].input_layernorm
    norm.weight = torch.nn.Parameter(torch.full_like(norm.weight, torch.nan))
    card = study.scorecard(windows=1)
    assert card.verdicts["w4"].band == "broken" and "first in model.layers.1.input_layernorm" in str(
        card.verdicts["w4"]
    )
    assert card.verdicts["w8"].band == "nearly identical" and "w4" in repr(card) and card.to_html() and card.plot()
    assert study.variants["w4"].provenance.scorecard.verdict.startswith("Broken: it gives NaN")
    json.dumps(card.summary("w4"), allow_nan=False)
    study.model.model.layers[0].input_layernorm.weight.data.fill_(torch.nan)
    with pytest.raises(qw.QWorkbenchError, match="NaN"):
        study.scorecard("w8", windows=1)


def test_a_stop_token_or_a_template_that_the_settings_lost_is_named(study):
    said = study.chat(scoring_prompts()["chat"][0], max_new_tokens=4)["original"].token_ids
    study.model.generation_config.eos_token_id = [1, said[2]]
    rtn(study, 8, "sound"), rtn(study, 8, "stop"), rtn(study, 8, "template")
    study.variants["stop"].model.generation_config.eos_token_id = 1
    other = study.variants["template"]
    other.loaded = replace(other.loaded, tokenizer=copy(study.tokenizer))
    other.tokenizer.chat_template = TEMPLATE.replace("assistant: ", "")
    verdicts = study.scorecard(brief=True).verdicts
    assert [each.band for each in verdicts.values()] == ["nearly identical", "damaged", "damaged"]
    assert f"lost the stop token {study.tokenizer.decode(said[2])!r}" in str(verdicts["stop"])
    assert "chat template writes prompts differently" in str(verdicts["template"])


@pytest.mark.parametrize("kind", [None, "code", "chat", "long_context", "recall"])
def test_the_worst_passages_open_in_the_token_view(scored, kind):
    study, card = scored
    passages = card.passages(HOSTILE, kind)
    assert [each.mean_kl for each in passages] == sorted((each.mean_kl for each in passages), reverse=True)
    damage = study.tokens(passages[0], HOSTILE)
    np.testing.assert_allclose(damage.kl[damage.first :], passages[0].kl, atol=2e-3)
    assert "".join(damage.pieces[damage.first :]).strip("\ufffd")[:20] in passages[0].text


def test_it_leads_the_report_as_text_and_comes_back_from_a_saved_study(scored, tmp_path):
    study, card = scored
    page = study.report(tmp_path / "report.html").read_text()
    assert "<img src=x" not in page and page.index("<h2>Scorecard") < page.index("bits per quantized weight</th>")
    again = qw.Study.open(study.save(tmp_path / "study")).results.latest("scorecard")
    assert (again.records(), again.to_html(), repr(again)) == (card.records(), card.to_html(), repr(card))


def test_a_base_model_is_tried_for_loops_and_has_no_chats():
    study = study_of("gpt2")
    rtn(study)
    with pytest.warns(qw.QWorkbenchWarning, match="no chat template"):
        row = study.scorecard(windows=2)["w4"]
    assert ([*row.columns], [*row.checks]) == ([*TEXT_KINDS], ["no_loop", "stop"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"thorough": True, "brief": True}, "both thorough and brief"),
        ({"windows": 0}, "windows"),
        ({"context": 4096}, "context"),
        ({"context": 100}, "is not long"),
        ({"prompts": "Hello"}, "not a .txt"),
        ({"prompts": ["word " * 500]}, "no room to reply"),
        ({"text": "missing.txt"}, "missing.txt"),
        ({"limit": 3}, "only for tasks"),
    ],
)
def test_bad_settings_are_refused_before_any_work(study, settings, message):
    rtn(study)
    with pytest.raises(qw.QWorkbenchError, match=message):
        study.scorecard(**settings, progress=pytest.fail)


TOOL = {"function": {"name": "get_tide", "parameters": {"required": ["port"]}}}


@pytest.mark.parametrize(
    ("reply", "is_json", "is_call"),
    [
        ('Here:\n```json\n{"a": [1, 2]}\n```', True, False),
        ('{"a": [1, 2], "b": ', False, False),
        ("{'a': 1}", False, False),
        ('print(row["name"])', False, False),
        ("{} or []", False, False),
        ('<tool_call>\n{"name": "get_tide", "arguments": {"port": "Cork"}}\n</tool_call>', True, True),
        ('[TOOL_CALLS]get_tide[ARGS]{"port": "Cork"}', False, True),
        ("<function=get_tide><parameter=port>Cork</parameter></function>", False, True),
        ('get_tide(port="Cork")', False, True),
        ('{"name": "get_tide", "arguments": {"port": "Cork"}', False, False),
        ('{"name": "get_tide", "arguments": {}}', True, False),
        ('{"name": "get_tide", "parameters": {"properties": {"port": {}}}}', True, False),
        ('You can call get_tide(port): The tide at a port.\nJSON: {"name": "Cork", "port": "Cork"}', True, False),
        ("You can call get_tide(port): The tide.", False, False),
        ("I would use get_tide with a port.", False, False),
    ],
)
def test_json_and_calls_are_recognised_in_each_familys_form(reply, is_json, is_call):
    assert (has_json(reply), calls(TOOL, reply)) == (is_json, is_call)


def test_a_loop_is_a_reply_that_repeats_and_does_not_end():
    looping = (*range(100, 116), *[*range(8)] * 6)
    assert is_loop(Continuation(looping, False)) and not is_loop(Continuation(looping, True))
    assert not is_loop(Continuation((*range(50), *range(14)), False))


def test_a_template_that_reads_tools_is_given_them(study):
    tool = scoring_prompts()["tools"][0]["tool"]
    assert "You can call this tool" in study.tokenizer.decode(question(study.original, "tools", "Hi", tool).ids)
    study.tokenizer.chat_template = "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}" + TEMPLATE
    written = study.tokenizer.decode(question(study.original, "tools", "Hi", tool).ids)
    assert written == f"[{tool['function']['name']}]<s>user: Hi</s>assistant: "


def test_compare_has_rows_and_a_status_for_ci(run, tiny_folder, tmp_path):
    study = qw.Study(tiny_folder)
    rtn(study, 8).save("w8"), rtn(study, 2).save("w2")
    file = study.quantize(qw.Recipe(method="rtn", grid="q4_0")).save("q4", format="gguf").path / "model.gguf"
    found = json.loads(run("compare", tiny_folder, "w8", "w2", file, "--windows", 2, "--json").out)
    good, bad, gguf = found["rows"]
    assert (good["model"], good["bytes"]) == ("w8", (tmp_path / "w8" / "model.safetensors").stat().st_size)
    assert (gguf["bytes"], [*bad["kl"]]) == (file.stat().st_size, [*TEXT_KINDS, "chat"])
    assert good["kl_p99"] < gguf["kl_p99"] < bad["kl_p99"] and "too thin" in good["verdict"]

    worst, command = max(gguf["kl"].values()), ("compare", tiny_folder, "w8", file, "--windows", 2, "--max-kl")
    assert "Nearly identical" in run(*command, 1.01 * worst).out
    stopped = run(*command, 0.99 * worst, status=1)
    assert f"{file} has a KL of" in stopped.err and "w8 has" not in stopped.err and "KL on" in stopped.out
    assert "--max-kl" in run(*command, "nan", status=2).err
    assert "twice" in run("compare", tiny_folder, "w8", "w8", status=2).err


def test_compare_adds_paired_tasks(run, tiny_folder, tmp_path):
    study = qw.Study(tiny_folder)
    rtn(study, 2).save("w2")
    task = write_task(tmp_path, "quiz", questions(20))
    with offline(tmp_path / "cache"):
        (row,) = json.loads(run("compare", tiny_folder, "w2", "--brief", "--tasks", task, "--json").out)["rows"]
        card = study.scorecard(brief=True, tasks=task)
    alone = study.results.latest("tasks")["w2"][0]
    assert alone.lost + alone.gained and card["w2"].tasks[0] == alone and f"{alone.lost} lost" in card.to_html()
    assert [row["tasks"][0][each] for each in ("task", "lost", "gained")] == ["quiz", alone.lost, alone.gained]


def test_quantize_prints_a_brief_verdict_and_puts_it_on_the_card(run, tiny_folder, tmp_path):
    printed = run("quantize", tiny_folder, "--method", "rtn", "--bits", 8, "--out", "out").out
    verdict = "Nearly identical to the original on every kind of text that was tried."
    assert (
        verdict in printed and "other languages" in printed and verdict in (tmp_path / "out" / "README.md").read_text()
    )
