"""Text in every form that people have it in gives the same documents, or an error that names the cause."""

import bz2
import codecs
import csv
import gzip
import io
import itertools
import json
import lzma
import sys
import time
from unittest import mock

import datasets
import pandas
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from qworkbench.core import files
from qworkbench.core.errors import TextError
from qworkbench.data import readers, records, sources, tables
from qworkbench.data.sources import TextFile, documents, open_corpus

TEXTS = ["The café opened, at last; it was late.", 'She said "good" coffee\nand “left”.', "=1+1, or so\tthey say"]
CLEAN = "\n\n".join(TEXTS)
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
CHAT = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "Translate this\n\nBonjour"},
    {"role": "assistant", "content": "Hello"},
]
SAVED = {
    "clean": str.encode,
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("windows-1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
}
PACKED = {
    "": bytes,
    ".gz": gzip.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}


def as_table(rows, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_parquet(rows, **options):
    data = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), data, **options)
    return data.getvalue()


def read(name, data, column=None, most=None):
    return open_corpus(TextFile(name, data.encode() if isinstance(data, str) else data, column), True, most)


BODY = list(map(list, enumerate(TEXTS)))
FILES = {
    "a.txt": CLEAN,
    "a.md": CLEAN,
    "a.json": json.dumps(ROWS, ensure_ascii=False, indent=2),
    "a.jsonl": as_lines(ROWS),
    "a.csv": as_table([["id", "text"], *BODY]),
    "A.TSV": as_table([["id", "text"], *BODY], "\t"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("saved", SAVED)
def test_every_format_in_every_encoding_and_compression(name, saved):
    for suffix, pack in PACKED.items():
        corpus = read(name + suffix, pack(SAVED[saved](FILES[name])))
        assert corpus.text == CLEAN and bool(corpus.notices) == (saved == "windows-1252")


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("windows-1251", "Привет, мир"),
        ("koi8-r", "Привет, мир"),
        ("gbk", "你好，世界"),  # noqa: RUF001
        ("gbk", "通过这本书我们学到了很多东西。"),  # its first letter is valid UTF-8
        ("big5", "昨天晚上我們在城裡散步了很久。"),
        ("euc-kr", "안녕하세요, 세계"),
        ("shift_jis", "こんにちは、世界"),
        ("windows-1250", "Včera večer jsme se dlouho procházeli městem."),
        ("windows-1252", "It costs £5."),
        ("windows-1252", "café"),
    ],
)
def test_text_in_an_older_encoding_is_read_as_it_was_written(encoding, text):
    assert read("a.txt", text.encode(encoding)).text == text
    assert read("a.csv", as_table([["id", "text"], [1, text]], ";").encode(encoding)).text == text
    late = "Plain English comes first.\n" * 20_000 + text
    assert read("a.txt", late.encode(encoding)).text == late


def test_utf8_needs_no_detector(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "chardet", None)
    (tmp_path / "config.json").write_text('{"name": "Привет"}', encoding="utf-8")
    assert files.read_json(tmp_path / "config.json") == {"name": "Привет"}


@pytest.mark.parametrize("columns", [["id", "text"], ["text", "id"], ["id", "text", "score"]], ids="-".join)
def test_stray_quotes_in_a_tsv_do_not_join_its_rows(columns, monkeypatch):
    texts = ["Plain", '"Hello, he began', "and went on", 'and ended."', "Last"]
    rows = [columns, *([text if column == "text" else "1" for column in columns] for text in texts)]
    table = "".join("\t".join(row) + "\n" for row in rows)
    assert read("a.tsv", table).text == "\n\n".join(texts)
    monkeypatch.setattr(tables, "SAMPLE_CHARACTERS", table.index("Plain") + 1)
    with pytest.raises(TextError, match=r"quote on line 3 .* may join several lines"):
        read("a.tsv", table)


def test_a_quoted_tsv_keeps_its_cells_of_several_lines():
    for texts in (["def f():\n\treturn 1", "Plain"], ["One\nTwo\tthree", 'A 5" disk']):
        assert read("a.tsv", as_table([["id", "text"], *enumerate(texts)], "\t")).text == "\n\n".join(texts)
    assert read("a.tsv", 'text\n"Hello" he said\nBye\n').text == '"Hello" he said\n\nBye'


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "rows",
    [
        [["My reviews"], ["id", "text"], *BODY],
        [["Text", ""], ["Exported", "2024-01-02"], ["", ""], ["id", "text"], *BODY],
        [[], ["id", "text"], BODY[0], [], ["", ""], [9, " "], *BODY[1:], ["", ""]],
        [["ID", " Text "], *BODY],
        [["", "text"], *BODY],
        [["id", "text", "", ""], *([*row, "", ""] for row in BODY)],
        [["id", "text"], BODY[0], ["id", "text"], *BODY[1:]],
        [["id", "review"], *BODY],
        [["Reviews"], ["id", "review"], *BODY],
        [["kind", "TEXT"], *(["text", text] for text in TEXTS)],
        [["text"], *([text] for text in TEXTS)],
        [["My reviews"], [], ["text"], *([text] for text in TEXTS)],
    ],
    ids=[
        *("title", "padded titles", "empty rows", "case", "index", "empty columns", "header again", "other name"),
        *("other name and title", "a cell like a header", "one column", "one column and title"),
    ],
)
def test_tables_as_spreadsheets_save_them(rows, separator):
    assert read("a.csv", as_table(rows, separator)).text == CLEAN
    assert read("a.csv", f"sep={separator}\n" + as_table(rows, separator, quoting=csv.QUOTE_ALL)).text == CLEAN


def test_tables_as_people_and_programs_type_them():
    assert read("a.tsv", 'id\ttext\n1\t"Hello" he said\n2\t"Bye\n').text == '"Hello" he said\n\n"Bye'
    assert read("a.csv", 'id, text\n1, "One, two"\n2, Three\n').text == "One, two\n\nThree"
    assert read("a.csv", "```csv\ntext\nOne\n```\n").text == "One"
    usual = csv.field_size_limit()
    assert len(read("a.csv", "text\n" + "long " * usual).text) == 5 * usual and csv.field_size_limit() == usual


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(TEXTS),
        json.dumps({"text": TEXTS}),
        json.dumps({"version": 1, "data": ROWS}),
        json.dumps([{"Text": text} for text in TEXTS]),
        json.dumps([None, {"text": None}, *({" CONTENT": text} for text in TEXTS), {}, ""]),
        as_lines(ROWS).replace("\n", "\n\n"),
        "".join(json.dumps(row, indent=2) for row in ROWS),
        "".join(f"\ufeff{json.dumps(row)}\n" for row in ROWS),
    ],
    ids=["strings", "column", "wrapped", "case", "empty records", "empty lines", "indented", "joined files"],
)
def test_json_in_any_shape_under_either_name(text):
    assert read("a.json", text).text == read("a.jsonl", text).text == CLEAN


@pytest.mark.parametrize(
    "record",
    [
        CHAT,
        {"id": 7, "Messages": [{key.title(): value for key, value in turn.items()} for turn in CHAT]},
        {"messages": [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]},
        {
            "conversations": [
                {"from": who, "value": turn["content"]}
                for who, turn in zip(["system", "Human", "gpt"], CHAT, strict=True)
            ]
        },
        {
            "system": "Be brief",
            "conversations": [{"from": "human", "value": CHAT[1]["content"]}, {"from": "gpt", "value": "Hello"}],
        },
        {"system": "Be brief", "Instruction": "Translate this", "Input": "Bonjour", "Output": "Hello"},
        {"system": "Be brief", "instruction": CHAT[1]["content"], "input": "", "output": "Hello"},
        {"prompt": CHAT[:2], "completion": CHAT[2:]},
    ],
    ids=["bare", "messages", "parts", "sharegpt", "sharegpt system", "alpaca", "alpaca no input", "completion"],
)
def test_chats_in_every_convention(record):
    assert read("a.json", json.dumps([record])).chats == open_corpus([record], True).chats == (CHAT,)
    assert read("a.jsonl", as_lines([record] * 2)).chats == (CHAT, CHAT)
    if isinstance(record, dict):
        assert read("a.parquet", as_parquet([record] * 2)).chats == (CHAT, CHAT)
        cells = [json.dumps(value) if isinstance(value, list) else value for value in record.values()]
        assert read("a.csv", as_table([list(record), cells], ";")).chats == (CHAT,)


@pytest.mark.parametrize("question", [None, "", " "])
def test_an_answer_with_no_question_is_kept_and_named(question):
    whole, half = {"instruction": "Greet me", "output": "Hello"}, {"instruction": question, "output": "Hello"}
    corpus = read("a.jsonl", as_lines([whole, half, half]))
    assert corpus.chats[1:] == (CHAT[2:], CHAT[2:])
    assert ["answers with no question" in notice for notice in corpus.notices] == [True]
    assert not read("a.jsonl", as_lines([whole, whole])).notices


def test_a_column_is_named_after_a_hash(tmp_path):
    rows = [{"text": "not this one", "My Review": text} for text in TEXTS]
    (tmp_path / "a#1.parquet").write_bytes(as_parquet(rows))
    (tmp_path / "b.csv").write_text(as_table([rows[0], *(row.values() for row in rows)]), encoding="utf-8")
    (tmp_path / "c.json").write_text(json.dumps({"data": rows}))
    for path in tmp_path.iterdir():
        assert open_corpus(f"{path}#my_review", True).text == CLEAN
        assert open_corpus(path, True).text.startswith("not this one")
        with pytest.raises(TextError, match="columns text, My Review, and none is 'body'"):
            open_corpus(f"{path}#body", True)


def test_objects_of_other_libraries(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    splits = datasets.DatasetDict(test=datasets.Dataset.from_dict({"text": ["Held out"]}), train=dataset)
    dataset.save_to_disk(tmp_path / "one", num_shards=2)
    splits.save_to_disk(tmp_path / "both")
    frame, table = pandas.DataFrame([*ROWS, {"id": 9}]), pyarrow.Table.from_pylist(ROWS)
    forms = [dataset, dataset["text"], dataset[:], dataset.to_iterable_dataset(), splits, tmp_path / "one"]
    for form in [*forms, tmp_path / "both", frame, frame["text"], table, table["text"], iter(TEXTS)]:
        assert open_corpus(form, True).text == CLEAN
    assert open_corpus(splits, False).text == open_corpus(tmp_path / "both", False).text == "Held out"
    assert open_corpus(tmp_path / "both", False).name == "both test"


def test_a_copy_of_wikitext_keeps_its_empty_rows(tmp_path):
    rows = ["", " = Title = \n", "", " Words . \n"]
    datasets.DatasetDict(test=datasets.Dataset.from_dict({"text": rows})).save_to_disk(tmp_path)
    assert list(documents(tmp_path, False, name="wikitext2")) == rows
    assert list(documents(tmp_path, False)) == rows[1::2]
    named = datasets.Dataset.from_dict({"text": rows}, info=datasets.DatasetInfo(config_name="wikitext-2-raw-v1"))
    named.save_to_disk(tmp_path / "named")
    assert list(documents(named, False)) == list(documents(tmp_path / "named", False)) == rows
    named.to_parquet(tmp_path / "wikitext-2-raw-v1" / "test-00000-of-00001.parquet")
    assert list(documents(tmp_path / "wikitext-2-raw-v1", False)) == rows


def test_a_folder_is_read_in_order_and_says_what_it_leaves_out(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "a.txt").write_text(TEXTS[0], encoding="utf-16")
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(as_lines(ROWS[1:2]).encode()))
    (tmp_path / "more" / "c.parquet").write_bytes(as_parquet(ROWS[2:]))
    for name, text in {"README.md": "About", ".DS_Store": "\0", "photo.png": "\0", "empty.txt": ""}.items():
        (tmp_path / name).write_text(text)
    corpus = open_corpus(tmp_path, True)
    assert corpus.text == CLEAN and "left out: photo.png." in corpus.notices[0]
    (tmp_path / "z.json").write_text(json.dumps([CHAT]))
    with pytest.raises(TextError, match=r"z\.json holds chats, and the files before it hold text"):
        open_corpus(tmp_path, True)


def test_a_folder_with_splits_never_calibrates_on_the_test_split(tmp_path):
    for name in ("test", "train", "validation"):
        (tmp_path / f"{name}-00000-of-00001.jsonl").write_text(json.dumps({"text": name}))
    assert [open_corpus(tmp_path, part).text for part in (True, False)] == ["train", "test"]
    (tmp_path / "notes.txt").write_text("Mine")
    assert [open_corpus(tmp_path, part).text for part in (True, False)] == ["Mine\n\ntrain", "test"]


@pytest.mark.parametrize(
    ("first", "second", "are_splits"),
    [
        ("train.jsonl", "eval.jsonl", True),
        ("alpaca_training.jsonl", "holdout.jsonl", True),
        ("ptb.train.txt", "ptb.test.txt", True),
        ("train/a.txt", "test/b.txt", True),
        ("validation-00000-9f3a.jsonl", "test-00000-c07b.jsonl", True),
        ("dev-guide.md", "test-plan.md", False),
        ("train.jsonl", "test.txt", True),
        ("a-train.jsonl", "dev-guide.md", False),
        ("train.jsonl", "training-notes.md", False),
        ("README.md", "test-plan.md", False),
        ("a-train-timetable.txt", "blood-test.txt", False),
    ],
)
def test_splits_are_told_from_documents_whose_names_hold_the_same_words(tmp_path, first, second, are_splits):
    for name, text in {first: "First", second: "Second"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(text) if name.endswith(".jsonl") else text)
    expected = ["First", "Second"] if are_splits else ["First\n\nSecond"] * 2
    assert [open_corpus(tmp_path, part).text for part in (True, False)] == expected


def test_a_value_that_looks_like_a_columns_name_is_no_header():
    table = "type,message\ntext,Hello there\ntext,A longer message than that\nimage,A photo of a cat\n"
    corpus = open_corpus(TextFile("a.csv", table.encode(), None), True)
    assert corpus.text == "Hello there\n\nA longer message than that\n\nA photo of a cat"


def test_an_empty_cell_does_not_hide_the_text_beside_it():
    assert open_corpus(TextFile("a.csv", b"text,content\nOne,\n,Two\n", None), True).text == "One\n\nTwo"


def test_a_saved_data_set_names_no_file_outside_its_folder(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    (tmp_path / "other.txt").write_text("Private")
    (tmp_path / "saved" / "state.json").write_text(json.dumps({"_data_files": [{"filename": "../other.txt"}]}))
    with pytest.raises(TextError, match="files in its own folder"):
        open_corpus(tmp_path / "saved", True)


@pytest.mark.parametrize(
    ("name", "start", "row"),
    [
        ("a.txt", "", "Some words. "),
        ("a.jsonl", "", '{"text": "Some words"}\n'),
        ("a.json", "[", '"Some words",'),
        ("a.csv", "text\n", "Some words\n"),
    ],
)
def test_a_large_file_is_read_only_as_far_as_needed(name, start, row, monkeypatch):
    monkeypatch.setattr(readers, "DOCUMENT_CHARACTERS", 10_000)
    data = gzip.compress((start + row * 100_000).encode() + b"\0 This would be refused.")
    corpus = read(f"{name}.gz", data, most=1000)
    assert (
        500 < len(corpus.text) <= 1000
        and corpus.name == f"the start of {name}.gz"
        and "about 1,000" in corpus.notices[0]
    )


def test_a_table_of_long_documents_is_not_read_through_to_find_its_dialect():
    table = as_table([["id", "text"], *enumerate(["Some words, and more. " * 5000] * 40)])
    assert read("a.csv", table + "\0 This would be refused.", most=1000).text == ("Some words, and more. " * 50)[:1000]


def test_the_time_for_a_table_grows_no_faster_than_its_width():
    def seconds(columns):
        table = as_table([["text", *(f"c{n}" for n in range(columns))], ["A few words", *[1] * columns]])
        began = time.process_time()
        assert read("a.csv", table).text == "A few words"
        return time.process_time() - began

    assert seconds(20_000) < 30 * min(seconds(2_000), seconds(2_000))


def test_an_endless_stream_is_read_only_as_far_as_needed(study):
    assert study.calibrate(itertools.repeat("Some more words. " * 500), samples=4, seq_len=16).tokens == 64
    assert list(itertools.islice(documents(map(str, itertools.count()), True), 2)) == ["0", "1"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "id,left,right\n1,One two three,Four five six\n", "columns id, left, right"),
        ("a.csv", "1,The first of the rows\n2,The second of the rows\n", "no row of column names"),
        ("a.csv", "id,text\n1,One\n2,Two, three\n", "Line 3 .* 3 cells"),
        ("a.csv", 'id,text\n1,One\n2,"Two\n3,Three\n', "line 3 .* not closed"),
        ("a.csv", "text,text\nOne,Two\n", "two columns named 'text'"),
        ("a.csv", "text,Text\nOne,Two\n", "both 'text' and 'Text'"),
        ("a.csv", "id,text\n", "empty"),
        ("a.csv", "messages\n[{'role': 'user'}]\n", "list that is not JSON"),
        ("a.json", '[{"text": "One"}, {"text": "Tw', "cut short"),
        ("a.json", '["One",\n"Two",\n]', "line 3"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", "[" * 900 + "]" * 900, "nested too deeply|cannot be used"),
        ("a.jsonl", '{"text": "One"}\n{"title": "Two"}', "columns title"),
        ("a.jsonl", '{"text": "One", "text": "Two"}', "twice"),
        ("a.jsonl.gz", gzip.compress(as_lines(ROWS).encode())[:-20], "cut short"),
        ("a.jsonl.zst", PACKED[".zst"](as_lines(ROWS).encode())[:-20], "cut short"),
        ("a.parquet", as_parquet(ROWS)[:-20], "cut short"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.txt", "One\ncafé\n".encode() + "café".encode("windows-1252") + b"!", "changes, at line 3"),
        ("a.txt", "One".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        ("a.txt", "Perché è così".encode("windows-1252"), "may as well be Windows-1251 as Windows-1252"),
        ("a.txt", "It was a naïve plan.".encode("windows-1252"), "may as well be Windows-1257 as Windows-1252"),
        ("a.txt", "10 µm".encode("windows-1252"), "may as well be CP874 as Windows-1252"),
        ("a.txt", "Привет, мир".encode()[:-1], "breaks off"),
        ("a.pkl", b"\x80\x04N.", "not read"),
    ],
    ids=itertools.count(),
)
def test_what_cannot_be_read_names_its_cause(name, data, message):
    with pytest.raises(TextError, match=message):
        read(name, data)


def test_limits(monkeypatch):
    monkeypatch.setattr(readers, "RECORD_CHARACTERS", 300_000)
    monkeypatch.setattr(records, "MOST_EMPTY", 100)
    monkeypatch.setattr(records, "MOST_IN_ONE", 100)
    with pytest.raises(TextError, match=r"A record in a\.jsonl is over the limit"):
        read("a.jsonl", json.dumps({"text": "x" * 1_000_000}))
    with pytest.raises(TextError, match="over 100 empty records"):
        open_corpus(itertools.repeat(""), True)
    with pytest.raises(TextError, match="one window or chat of over 100"):
        open_corpus(itertools.count(), True)
    with pytest.raises(TextError, match="limit of 100 MB"):
        read("a.txt", bytes(sources.UPLOAD_BYTES + 1))


def test_half_a_character_is_replaced_aloud():
    corpus = read("a.json", r'["One \ud83d"]')
    assert corpus.text == "One \ufffd" and "broken characters" in corpus.notices[0]


# Tiny pieces put the boundaries between them everywhere: inside characters, line ends, strings and numbers.
prose = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff\x1f"), min_size=1).filter(str.strip)
tricky = st.text(',;\t|"\n\\ aé1', min_size=1).filter(str.strip)
pieces = st.integers(4, 40)


@settings(max_examples=100)
@given(
    st.lists(prose | tricky, min_size=1, max_size=6),
    st.sampled_from(sorted(SAVED.keys() - {"windows-1252"})),
    st.sampled_from(",;\t|"),
    pieces,
)
def test_whatever_is_written_is_read_back(texts, saved, separator, piece):
    rows = [{"id": 12345.5, "text": text} for text in texts]
    written = {
        "a.txt": "\n\n".join(texts),
        "a.json": json.dumps(rows, indent=1),
        "a.jsonl": as_lines(rows),
        "a.csv": as_table([["id", "text"], *(row.values() for row in rows)], separator),
    }
    with mock.patch.object(files, "CHUNK", piece):
        for name, text in written.items():
            assert read(name, SAVED[saved](text)).text == "\n\n".join(texts), name
    assert read("a.parquet", as_parquet(rows)).text == "\n\n".join(texts)


@given(st.lists(st.lists(st.integers(0, 10**6), min_size=1), min_size=1), pieces)
def test_token_ids_are_read_back(ids, piece):
    with mock.patch.object(files, "CHUNK", piece):
        assert read("a.json", json.dumps(ids)).ids == read("a.jsonl", as_lines(ids)).ids == tuple(ids)


SAMPLES = {name: text.encode() for name, text in FILES.items()} | {"a.parquet": as_parquet(ROWS)}
SAMPLES |= {f"a.jsonl{suffix}": pack(SAMPLES["a.jsonl"]) for suffix, pack in PACKED.items()}


@settings(max_examples=300)
@given(st.sampled_from(sorted(SAMPLES)), st.integers(0, 999), st.integers(0, 20), st.binary(max_size=8))
def test_a_damaged_file_is_read_or_explained(name, place, cut, noise):
    data = SAMPLES[name]
    place %= len(data)
    try:
        assert read(name, data[:place] + noise + data[place + cut :]).text.strip()
    except TextError as error:
        assert name in error.cause and error.remedy


keys = st.sampled_from(sorted({*records.KNOWN_COLUMNS, "from", "value", "input", "history", "other"}))
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "user", "[1]", "A few words"])
shapes = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4))


@settings(max_examples=300)
@given(shapes, st.none() | keys)
def test_json_of_any_shape_is_read_or_explained(value, column):
    try:
        corpus = read("a.json", json.dumps(value), column)
    except TextError as error:
        assert error.remedy
    else:
        assert sum(map(bool, [corpus.text, corpus.chats, corpus.ids])) == 1
        assert all(isinstance(turn["content"], str) for chat in corpus.chats for turn in chat)
