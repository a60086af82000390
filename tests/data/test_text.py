"""Reading text, and choosing calibration windows."""

import codecs
import json

import pytest
import torch

import qworkbench as qw
from qworkbench.data import calibration as calibration_module
from qworkbench.data.builtin import read_builtin
from qworkbench.data.sources import TextFile
from tests.support.tiny import tiny_model, tiny_tokenizer

TEXT = "The café opened.\n\nIt served “good” coffee, and closed.\n" * 40
CHAT = [{"role": "user", "content": "Hello there"}, {"role": "assistant", "content": "Good day"}]


def test_windows_are_spread_through_the_text(study):
    ids = study.tokenizer(read_builtin(True), add_special_tokens=False).input_ids
    calibration = study.calibrate("builtin", samples=5, seq_len=32)
    starts = [i * (len(ids) // 31) // 5 * 31 for i in range(5)]
    assert calibration.windows == tuple((0, *ids[start : start + 31]) for start in starts)
    assert calibration.tokens == 160 and not calibration.notices


def test_calibration_reaches_the_end_of_a_short_list(study):
    chats = [[{"role": "user", "content": str(number)}] for number in range(63)]
    assert "61" in study.tokenizer.decode(study.calibrate(chats, samples=32).windows[-1])


@pytest.mark.parametrize("adds_bos", [True, False])
def test_text_windows_start_with_bos_only_if_the_models_prompts_do(adds_bos):
    study = qw.Study(tiny_model(), tokenizer=tiny_tokenizer(chat=False, adds_bos=adds_bos))
    windows = study.calibrate("builtin", samples=3, seq_len=16).windows
    assert [(len(window), window.count(0), window[0] == 0) for window in windows] == [(16, adds_bos, adds_bos)] * 3


def test_a_huge_text_is_sampled_before_it_is_tokenized(study, monkeypatch):
    monkeypatch.setattr(calibration_module, "MOST_CHARACTERS", 1000)
    calibration = study.calibrate(["first " * 5000, "last " * 5000], samples=4, seq_len=16)
    texts = [study.tokenizer.decode(window) for window in calibration.windows]
    assert calibration.tokens == 64 and "first" in texts[0] and "last" in texts[-1]


def test_the_built_in_parts_share_no_paragraph():
    calibrating, held_out = (set(read_builtin(part).split("\n\n")) for part in (True, False))
    assert len(calibrating) > len(held_out) > 100 and not calibrating & held_out


def test_too_few_tokens_are_warned_of_with_both_numbers(study):
    with pytest.warns(qw.QWorkbenchWarning) as caught:
        calibration = study.calibrate(["One short sentence."])
    assert any(f"{calibration.tokens} tokens, fewer than the 128 inputs" in str(w.message) for w in caught)
    assert any("fewer than" in notice for notice in study.quantize().notices)


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-32"),
        TEXT.encode("windows-1252"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
    ],
    ids=["bom", "utf-16", "utf-32", "windows-1252", "crlf", "cr"],
)
def test_files_as_people_save_them_give_the_same_tokens(study, tmp_path, data):
    (tmp_path / "text.txt").write_bytes(data)
    assert study.calibrate(tmp_path / "text.txt").windows == study.calibrate([TEXT]).windows


def test_a_guessed_encoding_is_reported(study):
    assert "Windows-1252" in study.calibrate(TextFile("a.txt", TEXT.encode("windows-1252"))).notices[0]


def test_token_ids_are_used_as_given_in_every_form(study, tmp_path):
    ids = [[5, 6, 7, 8], [9, 10]]
    (tmp_path / "ids.json").write_text(json.dumps(ids))
    forms = [ids, str(tmp_path / "ids.json"), [torch.tensor([row]) for row in ids], [{"input_ids": row} for row in ids]]
    for form in forms:
        assert study.calibrate(form, samples=1, seq_len=2).windows == ((5, 6, 7, 8), (9, 10))
    assert study.calibrate(torch.tensor([[5, 6], [7, 8]])).windows == ((5, 6), (7, 8))


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_never_reaches_calibration(study, side):
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, side
    texts = ["A short one.", "This one is a good deal longer than the first."]
    padded = study.calibrate(tokenizer(texts, padding=True, return_tensors="pt"))
    assert padded.windows == tuple(tuple(tokenizer(text).input_ids) for text in texts)


@pytest.mark.parametrize("adds_bos", [True, False])
def test_chats_go_through_the_template_with_one_bos(adds_bos):
    study = qw.Study(tiny_model(), tokenizer=tiny_tokenizer(adds_bos=adds_bos))
    (window,) = study.calibrate([CHAT]).windows
    assert study.tokenizer.decode(window) == "<s>user: Hello there</s>assistant: Good day</s>"
    assert study.chat("Hello", max_new_tokens=1)["original"].prompt_ids.count(0) == 1
    lines = TextFile("chats.jsonl", (json.dumps({"messages": CHAT}) + "\n\n").encode())
    assert study.calibrate(CHAT).windows == study.calibrate(lines).windows == (window,)


def test_roles_are_read_in_any_letter_case_and_unknown_ones_are_refused(study):
    typed = [{**message, "role": f" {message['role'].title()}"} for message in CHAT]
    assert study.calibrate([typed]).windows == study.calibrate([CHAT]).windows
    with pytest.raises(qw.QWorkbenchError, match="does not know the role 'human'"):
        study.calibrate([[{"role": "human", "content": "Hello"}]])


def test_a_tokenizer_without_bos_gets_none():
    study = qw.Study(tiny_model(), tokenizer=tiny_tokenizer(chat=False))
    assert 0 not in study.chat("Hello", max_new_tokens=1)["original"].prompt_ids
    with pytest.raises(qw.QWorkbenchError, match="no chat template"):
        study.calibrate([CHAT])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TextFile("empty.txt", b" \n"), "empty.txt is empty"),
        (TextFile("photo.txt", b"\x89PNG\0\0\0"), "not text"),
        (TextFile("table.xlsx", b"text\nhello"), r"\.xlsx file, which is not read"),
        (TextFile("a.jsonl", b'"one"\n{oops'), "line 2"),
        (TextFile("a.json", b'[{"a": "x", "b": "y"}]'), "has the columns a, b"),
        (TextFile("a.json", b"[[1, 2.5]]"), "Item 1 of a.json"),
        (7, "not a list"),
        ("wikitext3", "neither a corpus nor a file"),
        ("A whole paragraph. " * 50, "put it in a list"),
        ("wikitext2", "could not be fetched.*QWORKBENCH_WIKITEXT2.*builtin"),
        ([], "nothing in"),
        (["text", [1, 2]], "Item 2"),
        ([[1, 2], [3, 9999]], "Sample 2.*9999"),
        ([[-1, 2]], "id -1"),
        ([[2] * 200], "200 tokens.*at most 128"),
    ],
    ids=range(15),
)
def test_bad_text_is_explained_and_the_old_calibration_stays(study, text, message):
    before = study.calibration
    with pytest.raises(qw.QWorkbenchError, match=message):
        study.calibrate(text)
    assert study.calibration is before


@pytest.mark.parametrize("settings", [{"samples": 0}, {"seq_len": 1}, {"seq_len": 129}, {"samples": "8"}])
def test_bad_counts_are_refused_by_name(study, settings):
    with pytest.raises(qw.QWorkbenchError, match=next(iter(settings))):
        study.calibrate("builtin", **settings)


def test_the_default_text_to_score_falls_back_aloud(study):
    with pytest.warns(qw.QWorkbenchWarning, match="built-in text"):
        assert "built-in" in study.perplexity(windows=1).protocol.text


def test_a_wrong_wikitext_variable_is_an_error_and_not_a_fallback(study, monkeypatch, tmp_path):
    monkeypatch.setenv("QWORKBENCH_WIKITEXT2", str(tmp_path))
    (tmp_path / "wiki.test.raw").write_text(TEXT, encoding="utf-8")
    with pytest.raises(qw.QWorkbenchError, match=r"no wiki\.train\.raw or wiki\.valid\.raw"):
        study.calibrate("wikitext2")
    (tmp_path / "wiki.test.raw").unlink()
    with pytest.raises(qw.QWorkbenchError, match=r"no wiki\.test\.raw"):
        study.perplexity()


def test_calibration_prefers_the_training_split_and_never_takes_the_test_split(study, tmp_path):
    for name, expected in [("valid", "validation"), ("test", "validation"), ("train", "train")]:
        (tmp_path / f"wiki.{name}.raw").write_text(TEXT, encoding="utf-8")
        assert study.calibrate(tmp_path).text == f"WikiText-2 {expected}"
    assert "test split" in study.calibrate(tmp_path / "wiki.test.raw").notices[0]


def overlaps(result):
    return any("overlaps the calibration" in notice for notice in result.notices)


def test_calibration_that_overlaps_the_measured_text_is_warned_of(study):
    text, other = read_builtin(True)[:20_000], read_builtin(False)[:5000]
    study.calibrate([text], samples=4, seq_len=64)
    with pytest.warns(qw.QWorkbenchWarning, match="overlaps the calibration text"):
        assert overlaps(study.perplexity(text=[other, text[777:]], seq_len=32, windows=1))
    assert not overlaps(study.perplexity(text=[other], seq_len=32, windows=1))
    assert overlaps(study.layer_errors(study.quantize(qw.Recipe(method="rtn")), text=[text]))

    study.calibrate("builtin", samples=1000, seq_len=128)
    assert overlaps(study.perplexity(text=[text[:500]], windows=1))
    assert not overlaps(study.perplexity(text="builtin", windows=1))


def test_a_shared_system_prompt_is_no_overlap(study):
    system, *paragraphs = (paragraph[:150] for paragraph in read_builtin(True).split("\n\n")[:9])
    chats = [[{"role": "system", "content": system}, {"role": "user", "content": text}] for text in paragraphs]
    study.calibrate(chats[:4])
    assert not overlaps(study.perplexity(text=chats[4:], windows=1))
    assert overlaps(study.perplexity(text=chats[2:], windows=1))
