"""Calibration, scoring, chat and the server give the model the tokens that `apply_chat_template` gives."""

import csv
import json
from unittest import mock

import datasets
import pandas
import pyarrow
import pytest
from pyarrow import parquet

import qworkbench as qw
from qworkbench.data.evaluation import make_evaluation
from tests.support.serving import serving
from tests.support.tiny import TEMPLATE, tiny_model, tiny_tokenizer

RICH = (
    "{{ bos_token }}{% if tools %}tools: {{ tools | tojson }}{% endif %}{% for d in documents or [] %}{{ d.text }}"
    "{% endfor %}{% for m in messages %}{{ 'dev' if m.role == 'developer' else m.role }}: "
    "{% if m.content is string %}{{ m.content }}{% elif m.content is mapping %}{{ m.content | tojson }}"
    "{% elif m.content %}{% for part in m.content %}({{ part.text }}){% endfor %}{% else %}-{% endif %}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{% for name, value in "
    "call.function.arguments.items() %} {{ name }}={{ value }}{% endfor %}{% endfor %}{{ m.tool_call_id }}</s>"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}{{ mood }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)
STRICT = "{% if messages[0].role != 'user' %}{{ raise_exception('The user begins.') }}{% endif %}" + TEMPLATE
HI = [{"role": "user", "content": "Hi"}]
PARTS = [{"role": "user", "content": [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]}]


def tool(name, argument):
    schema = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def using(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "developer", "content": "Be brief"},
        *HI,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "12", "tool_call_id": "c1"},
    ]


TOOLS = [tool("weather", "city")]
# No two have the same fields, so Arrow fills each with nulls.
RECORDS = [
    {"messages": using("weather", {"city": "Oslo"}), "tools": TOOLS, "chat_template_kwargs": {"mood": "calm"}},
    {"messages": using("time", {"zone": "UTC"}), "tools": [tool("time", "zone")], "enable_thinking": False},
    {"messages": HI, "documents": [{"text": "A page"}]},
]
COLUMNS = ["messages", "tools", "documents", "enable_thinking", "chat_template_kwargs"]


def study_with(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return qw.Study(tiny_model(max_position_embeddings=1024), tokenizer=tokenizer)


@pytest.fixture(scope="module")
def rich():
    return study_with(RICH)


def stock(study, record, to_answer=False):
    others = {key: value for key, value in record.items() if key not in ("messages", "chat_template_kwargs")}
    others |= record.get("chat_template_kwargs", {})
    found = study.tokenizer.apply_chat_template(record["messages"], add_generation_prompt=to_answer, **others)
    return tuple(found["input_ids"])


def read_by(study, *arguments, **options):
    return study.chat(*arguments, max_new_tokens=1, **options)["original"].prompt_ids


def held_in(container, records, folder):
    path = folder / f"chats.{container}"
    columns = {name: [record.get(name) for record in records] for name in COLUMNS}
    if container == "json":
        path.write_text(json.dumps(records))
    elif container == "jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    elif container == "csv":
        with path.open("w", newline="") as file:
            rows = ([json.dumps(record[name]) if name in record else "" for name in COLUMNS] for record in records)
            csv.writer(file).writerows([COLUMNS, *rows])
    elif container == "parquet":
        parquet.write_table(pyarrow.table(columns), path)
    elif container == "saved by datasets":  # which keeps fields that differ between rows as JSON
        given = held_in("jsonl", records, folder)
        datasets.Dataset.from_json(str(given), cache_dir=str(folder / "cache")).save_to_disk(path)
    else:
        return {
            "list": lambda: records,
            "columns": lambda: columns,
            "pandas": lambda: pandas.DataFrame(records),
            "pandas from json": lambda: pandas.read_json(held_in("json", records, folder)),
            "pandas with arrow's types": lambda: pyarrow.table(columns).to_pandas(types_mapper=pandas.ArrowDtype),
            "arrow": lambda: pyarrow.table(columns),
            "pandas from arrow": lambda: pyarrow.table(columns).to_pandas(),
            "datasets": lambda: datasets.Dataset(pyarrow.table(columns)),
        }[container]()
    return path


IN_JSON = ["list", "columns", "json", "jsonl", "csv", "pandas", "pandas from json"]
IN_ARROW = ["parquet", "arrow", "pandas from arrow", "pandas with arrow's types", "datasets", "saved by datasets"]


@pytest.mark.parametrize("container", IN_JSON + IN_ARROW)
def test_tools_calls_and_switches_reach_the_template_from_any_container(rich, container, tmp_path):
    text, expected = held_in(container, RECORDS, tmp_path), tuple(stock(rich, record) for record in RECORDS)
    assert rich.calibrate(text).windows == expected
    assert tuple(tuple(w.ids) for w in make_evaluation(text, rich.original, None, None, None).windows) == expected


@pytest.mark.parametrize("container", IN_JSON)
def test_parts_a_tools_data_and_nulls_that_were_written_reach_the_template_as_they_are(rich, container, tmp_path):
    result = {"role": "tool", "content": {"degrees": 12}}
    records = [{"messages": PARTS}, {"messages": [*using("f", {"unit": None}), result], "tools": [{"default": None}]}]
    assert rich.calibrate(held_in(container, records, tmp_path)).windows == tuple(stock(rich, r) for r in records)


@pytest.mark.parametrize("template", [TEMPLATE, "{% for m in messages %}{{ m.role + ': ' + m.content }}{% endfor %}"])
def test_a_template_for_strings_is_given_parts_as_one_and_a_developer_as_the_system(template):
    study = study_with(template)
    given = [{"role": "developer", "content": "Be brief"}, *PARTS]
    meant = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "One\nTwo"}]
    assert read_by(study, given) == stock(study, {"messages": meant}, to_answer=True)


def test_a_template_that_would_drop_parts_is_given_a_string_and_one_that_drops_strings_is_an_error():
    study = study_with("{% for m in messages %}>{{ m.content if m.content is string }}{% endfor %}")
    assert study.tokenizer.decode(read_by(study, PARTS)) == ">One\nTwo"
    study.tokenizer.chat_template = (
        "{% for m in messages %}>{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    )
    assert study.tokenizer.decode(read_by(study, PARTS)) == ">OneTwo"
    with pytest.raises(qw.QWorkbenchError, match="leaves out all the text"):
        study.chat("Hi")


def test_arguments_in_openais_string_are_parsed_for_a_template_that_needs_the_object(rich):
    (window,) = rich.calibrate([using("weather", '{"city": "Oslo"}')]).windows
    assert window == stock(rich, {"messages": using("weather", {"city": "Oslo"})})


def test_a_chat_that_a_strict_template_refuses_is_named_by_its_row(tmp_path):
    study, records = study_with(STRICT), [{"messages": HI}] * 40
    records[30] = {"messages": [{"role": "assistant", "content": "Well?"}, *HI]}
    path = held_in("jsonl", records, tmp_path)
    for use in (study.calibrate, lambda text: study.perplexity(text=text)):
        with pytest.raises(qw.QWorkbenchError, match=r"row 31 of chats\.jsonl: The user begins"):
            use(path)


def test_long_tools_do_not_push_the_users_words_out_of_the_default_window(rich):
    record = {"messages": HI, "tools": TOOLS * 6}
    assert len(stock(rich, record)) > 512 and rich.calibrate([record]).windows == (stock(rich, record),)


def test_every_way_to_chat_takes_tools_and_switches_and_a_saved_study_goes_on_with_them(tmp_path):
    study, messages = study_with(RICH), [*using("weather", {"city": "Oslo"}), *PARTS]
    variant = study.quantize(qw.Recipe(method="rtn"))
    options = {"tools": TOOLS, "enable_thinking": False, "chat_template_kwargs": {"mood": "calm"}}
    record = {"messages": messages, **options}
    expected = stock(study, record, to_answer=True)
    assert variant.chat(messages, max_new_tokens=1, **options).prompt_ids == expected
    assert study.tokens(record).ids == stock(study, record)
    assert read_by(study, record) == read_by(study, messages, **options) == expected

    study.save(tmp_path / "study")
    again = qw.Study.open(tmp_path / "study")
    last = again.results.latest("chat")
    longer = record | {"messages": [*messages, {"role": "assistant", "content": last["original"].text}, *HI]}
    assert read_by(again, "Hi", after=last) == stock(study, longer, to_answer=True)


def test_a_python_function_is_a_tool(rich):
    def weather(city: str):
        """Look it up.

        Args:
            city: Where.
        """

    assert read_by(rich, "Hi", tools=[weather]) == stock(rich, {"messages": HI, "tools": [weather]}, to_answer=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": "weather"}, "tools cannot be"),
        ({"tools": [lambda city: city]}, "cannot be a tool"),
        ({"enable_thinking": "no"}, "true or false"),
        ({"chat_template_kwargs": ["mood"]}, "names and values"),
        ({"chat_template_kwargs": {"mood": object()}}, "only JSON values"),
        ({"chat_template_kwargs": {"chat_template": "Mine"}}, "no variable of a template"),
        ({"prompt": [{"role": "user", "content": [{"type": "image", "url": "a.png"}]}]}, "only text"),
    ],
)
def test_what_a_template_cannot_be_given_is_explained(rich, options, message):
    with pytest.raises(qw.QWorkbenchError, match=message):
        rich.chat(**{"prompt": "Hi"} | options)


def test_a_switch_that_the_template_never_reads_is_named(rich):
    assert "reads moods" in rich.chat("Hi", max_new_tokens=1, chat_template_kwargs={"moods": 1}).notices[0]
    with pytest.raises(qw.QWorkbenchError, match="cannot be told of tools"):
        study_with(None).chat("Hi", tools=TOOLS)


def test_the_server_gives_the_template_what_the_request_has(rich):
    def asked(**body):
        client.ask("/v1/chat/completions", {"max_tokens": 1, **body})
        return tuple(joined.call_args.args[0][0].prompt_ids)

    with serving(rich.original) as client:
        joined = client.server.line.join = mock.Mock(wraps=client.server.line.join)
        options = {"tools": TOOLS, "chat_template_kwargs": {"mood": "calm", "enable_thinking": False}}
        meant = {"messages": [*using("weather", {"city": "Oslo"}), *PARTS], **options}
        sent = [*using("weather", '{"city": "Oslo"}'), *PARTS]
        assert asked(messages=sent, **options) == stock(rich, meant, True)
        assert "Ignored" not in client.headers["X-Notice"]  # it says only that this template marks no calls
        assert asked(messages=HI, tools=TOOLS, tool_choice="none") == stock(rich, {"messages": HI}, True)
        body = {"messages": HI, "chat_template_kwargs": {"chat_template": "Mine"}}
        assert "no variable" in client.ask("/v1/chat/completions", body, 400)["error"]["message"]
    with serving(study_with(TEMPLATE).original) as client:
        body = {"messages": HI, "tools": TOOLS}
        assert "reads tools" in client.ask("/v1/chat/completions", body, 400)["error"]["message"]
        assert "tool_calls" in client.ask("/v1/chat/completions", {"messages": sent}, 400)["error"]["message"]


def test_the_server_leaves_arguments_as_a_string_for_a_template_that_takes_no_other():
    study = study_with(
        "{% for m in messages %}{{ m.content or '' }}"
        "{% for call in m.tool_calls or [] %}{{ ' with ' + call.function.arguments }}{% endfor %}{% endfor %}"
    )
    body = {"messages": using("weather", '{"city": "Oslo"}')}
    with serving(study.original) as client:
        joined = client.server.line.join = mock.Mock(wraps=client.server.line.join)
        client.ask("/v1/chat/completions", {"max_tokens": 1, **body})
    assert tuple(joined.call_args.args[0][0].prompt_ids) == stock(study, body, True)


def test_the_special_tokens_that_mark_a_call_are_shown_when_there_are_tools():
    study = study_with(RICH)
    study.model.lm_head.weight.data.zero_()  # so it writes token 0, which is special
    assert [study.chat("Hi", tools=t, max_new_tokens=1)["original"].text for t in (None, TOOLS)] == ["", "<s>"]
    with serving(study.original) as client:
        body = {"messages": HI, "tools": TOOLS, "max_tokens": 1, "temperature": 0}
        assert client.ask("/v1/chat/completions", body)["choices"][0]["message"]["content"] == "<s>"


def test_the_command_gives_the_template_its_tools_and_switches(rich, run, tmp_path):
    for part in (rich.model, rich.tokenizer):
        part.save_pretrained(tmp_path / "rich")
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    flags = ["--tools", "tools.json", "--no-thinking", "--chat-template-kwargs", '{"mood": "calm"}']
    said = run("chat", "rich", "--prompt", "Hi", "--max-new-tokens", 1, "--debug", *flags).err
    expected = stock(rich, {"messages": HI, "tools": TOOLS, "enable_thinking": False, "mood": "calm"}, True)
    assert repr(rich.tokenizer.decode(expected)) in said
