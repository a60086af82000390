"""From a place and a size to a file with its verdict."""

import re

import pytest

import qworkbench as qw
from qworkbench import widgets as panels
from qworkbench.core.display import size
from qworkbench.core.errors import byte_count
from qworkbench.formats.common.save import weight_bytes
from qworkbench.widgets.room import Sizes
from qworkbench.widgets.scorecard_table import ScorecardTable
from tests.support.helpers import assert_same_weights
from tests.widgets.driving import click, control, fill, python, settle, showing, source, words
from tests.widgets.test_panels import click_during

ROOM, PLACE = "How much room is there?", "Where will it run?"


@pytest.fixture
def goal(study, opened):
    panel = opened(panels.GoalPanel, study)
    settle()
    return panel


def has_download(panel):
    return any(getattr(each, "description", "") == "Download" for each in showing(panel))


@pytest.mark.parametrize(("runtime", "format"), [("llama.cpp", "gguf"), ("vllm", "compressed-tensors")])
def test_one_click_gives_a_file_of_that_size_and_its_verdict(goal, study, runtime, format):
    fill(goal, {PLACE: runtime, ROOM: "Small"})
    promised = byte_count("size", control(goal, ROOM).label.split("\n")[1])
    click(goal, "Make it")
    [variant], file = study.variants.values(), control(goal, "Download").path
    taken = file.stat().st_size if format == "gguf" else weight_bytes(file)
    assert 0.95 * promised < taken <= promised and variant.provenance.fitted["format"] == format
    assert variant.file_bytes == pytest.approx(taken, rel=0.01)
    assert_same_weights(qw.load(file, device="cpu"), variant)
    verdict = study.results.latest("scorecard").verdicts[variant.name]
    assert verdict.band in words(goal) and verdict.reasons[0] in words(goal) and control(goal, "Make it").disabled

    fill(goal, {ROOM: "Large"})
    assert verdict.reasons[0] not in words(goal) and not has_download(goal)
    fill(goal, {ROOM: "Small"})
    assert verdict.reasons[0] in words(goal) and has_download(goal)


def test_a_variant_has_one_size_in_every_step(study, opened):
    workbench = opened(qw.Workbench, study)
    click(workbench, "Goal")
    click(workbench, "Make it")
    [variant] = study.variants.values()
    assert size(variant.bytes) != (shown := size(variant.file_bytes))
    for step in ("Goal", "Quantize", "Save", "Scorecard"):
        click(workbench, step)
        tables = "".join(each.html for each in showing(workbench) if isinstance(each, ScorecardTable))
        assert shown in words(workbench) and size(variant.bytes) not in words(workbench) + tables, step
    assert shown in study.table().text() and study.frontier()[variant.name].bytes == variant.file_bytes


@pytest.mark.parametrize(
    ("choices", "said"),
    [
        ({ROOM: "size", "How much?": "1kB"}, "That is too little"),
        ({ROOM: "size", "How much?": "lots"}, "The size cannot be 'lots'"),
        ({ROOM: "memory", "How much?": "300kB"}, "That is too little"),
        ({PLACE: "transformers", ROOM: "memory", "How much?": "1GB"}, "takes no less memory"),
    ],
)
def test_what_cannot_be_done_is_said_before_any_work(goal, choices, said):
    fill(goal, choices)
    assert said in words(goal) and control(goal, "Make it").disabled
    if least := re.search(r"Give it (.*?) or more", words(goal)):
        fill(goal, {"How much?": least[1]})
        assert 'role="alert"' not in source(goal)
        exec(python(goal).splitlines()[0], {"qw": qw, "study": goal.study})


def test_stopping_asks_first_and_the_button_finishes_what_is_left(goal, study, monkeypatch, opened):
    def is_rounding(event):
        return event.task == "Quantizing" and event.done > 1

    click_during(monkeypatch, goal, "Stop", is_rounding, then="Yes, stop")
    click(goal, "Make it")
    assert not study.variants and "was stopped" in words(goal)

    click_during(monkeypatch, goal, "Stop", lambda event: event.task == "Scoring")
    click(goal, "Make it")
    [variant] = study.variants.values()
    again = opened(panels.GoalPanel, study)  # as after a reload
    settle()
    assert control(again, ROOM).value == "Medium" and not has_download(again)
    click(again, "Finish")
    assert [*study.variants.values()] == [variant] and has_download(again)


@pytest.mark.parametrize("span", [(75e6, 145e6), (2.4e9, 8.5e9), (301_000, 309_000)])
def test_the_suggested_sizes_differ_and_can_be_met(span):
    counts = [byte_count("size", each) for each in Sizes(*map(int, span)).suggested().values()]
    assert span[0] <= counts[0] < counts[1] < counts[2] <= span[1]
