"""Tables whose rows are messages, or questions with their answers."""

import json

import pandas
import pytest

from qworkbench.core.errors import TextError
from qworkbench.data.sources import TextFile, open_corpus

ROWS = [("a", "user", "Hi"), ("b", "user", "Why?"), ("a", "assistant", "Hello"), ("b", "assistant", "42")]


def said(source):
    return [[(message["role"], message["content"]) for message in chat] for chat in open_corpus(source, True).chats]


def as_csv(header, rows):
    return TextFile("a.csv", "\n".join([header, *map(",".join, rows)]).encode())


@pytest.mark.parametrize("header", ["conversation_id,role,content", "Chat ID,Role,Message", "thread,from,value"])
def test_a_message_in_each_row_gives_a_chat_for_each_id(header):
    expected = [[row[1:] for row in ROWS if row[0] == chat] for chat in "ab"]
    records = [dict(zip(header.split(","), row, strict=True)) for row in ROWS]
    assert said(as_csv(header, ROWS)) == said(records) == said(pandas.DataFrame(records)) == expected
    assert [chat.row for chat in open_corpus(as_csv(header, ROWS), True).chats] == ["row 1 of a.csv", "row 2 of a.csv"]


@pytest.mark.parametrize(("ids", "lengths"), [("7788", [2, 2]), ("1234", [4]), ("0101", [4])])
def test_a_plain_id_names_a_chat_only_if_its_first_messages_share_it(ids, lengths):
    rows = [(number, *row[1:]) for number, row in zip(ids, sorted(ROWS), strict=True)]
    assert list(map(len, said(as_csv("id,role,content", rows)))) == lengths


def test_an_id_may_stand_in_a_chats_first_row_only_and_a_cell_may_be_empty_or_a_number():
    frame = pandas.DataFrame(
        {"chat": [1, None, 2, None], "role": ["user", "assistant"] * 2, "content": ["Hi", None, "Why?", 42]}
    )
    assert said(frame) == [[("user", "Hi"), ("assistant", "")], [("user", "Why?"), ("assistant", "42")]]


def test_a_row_may_hold_a_tool_call():
    calls = [{"function": {"name": "f", "arguments": {}}}]
    cell = '"{}"'.format(json.dumps(calls).replace('"', '""'))
    table = as_csv("role,content,tool_calls", [("user", "Hi", ""), ("assistant", "", cell)])
    assert [message.get("tool_calls") for message in open_corpus(table, True).chats[0]] == [None, calls]


@pytest.mark.parametrize(
    "header", ["question,response", "query,answer", "problem,solution", "input,output", "user,assistant"]
)
def test_short_questions_stay_with_their_answers(header):
    rows = [("Why?", "Because the air scatters blue light"), ("When", "In the middle of the day")]
    columns = dict(zip(header.split(","), map(list, zip(*rows, strict=True)), strict=True))
    assert said(as_csv(header, rows)) == said(columns) == [[("user", one), ("assistant", other)] for one, other in rows]


def test_a_system_prompt_has_a_column_too():
    table = as_csv("system_prompt,question,response", [("Be brief", "Why?", "Because")])
    assert said(table) == [[("system", "Be brief"), ("user", "Why?"), ("assistant", "Because")]]


def test_pandas_own_missing_value_is_an_empty_cell():
    frame = pandas.DataFrame({"system": [None], "text": [None], "question": ["Why?"], "answer": ["So"]}, dtype="string")
    assert said(frame) == [[("user", "Why?"), ("assistant", "So")]]


def test_questions_under_an_unknown_name_are_not_dropped():
    with pytest.raises(TextError, match="has the columns Frage, Antwort"):
        said(as_csv("Frage,Antwort", [("Warum?", "Weil die Luft es streut")] * 2))
