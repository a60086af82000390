import json
import math
import weakref

import pytest

import qworkbench as qw
from qworkbench.measures.ratings import Match, Vote, rate
from tests.support.helpers import study_of


def votes(*results):
    return [Vote(Match((), "", ""), a, b, choice, 0) for a, b, choice, count in results for _ in range(count)]


@pytest.fixture
def three(study):
    for bits in (2, 8):
        study.quantize(qw.Recipe(method="rtn", bits=bits), name=f"w{bits}")
    return study


def test_many_votes_give_the_textbook_gap_with_ties_as_half_wins():
    ratings = rate(
        votes(("x", "y", "a", 2500), ("y", "x", "a", 500), ("x", "y", "tie", 600), ("y", "x", "both bad", 400)), {}
    )
    gap, error = 400 * math.log10(3), 400 / math.log(10) / math.sqrt(4000 * 0.75 * 0.25)
    assert [ratings[name].rating for name in "xy"] == pytest.approx([1000 + gap / 2, 1000 - gap / 2], abs=0.1)
    assert ratings["x"].interval[1] - ratings["x"].rating == pytest.approx(1.96 * error / 2, rel=0.01)
    assert [(r.rank, r.wins, r.ties, r.losses) for r in ratings.values()] == [
        (1, 2500, 1000, 500),
        (2, 500, 1000, 2500),
    ]


def test_an_unbeaten_model_has_a_finite_interval_and_one_vote_settles_nothing():
    few, many = (rate(votes(("x", "y", "a", count), ("z", "y", "tie", 1)), {}) for count in (1, 5000))
    assert 1000 < few["x"].rating < many["x"].rating and all(map(math.isfinite, many["x"].interval))
    assert {r.rank for r in few.values()} == {1} and many["y"].rank == 2 and many["x"].interval[1] < 3000


def test_answers_are_hidden_until_the_vote_and_pairs_and_sides_take_turns(three):
    answers, events, sides = three.chat("Hi", max_new_tokens=8), [], set()
    three._ballots.random.seed(0)
    for _ in range(12):
        match = three.arena.ask("Hi", max_new_tokens=8, progress=events.append)
        assert three.arena.match == match and all(type(event.partial) is Match for event in events)
        vote = three.arena.vote(" A ")
        assert (match.a, match.b) == (answers[vote.a].text, answers[vote.b].text) and three.arena.match is None
        sides.add((vote.a, vote.b))
    assert len(sides) > 3 and [r.wins + r.losses for r in three.arena.ratings().values()] == [8, 8, 8]
    assert three.results.latest("chat") is answers


def test_votes_follow_a_rename_and_outlive_a_removal_under_another_name(three):
    three.arena.ask("Hi", "w2", "w8", max_new_tokens=2)
    three.rename("w2", "small")
    three.arena.vote("tie")
    three.remove("w8")
    three.quantize(qw.Recipe(method="rtn"), name="w8")
    assert set(three.arena.ratings()) == {"small", "w8 (removed)"}


def test_a_study_that_is_dropped_is_freed_without_waiting_for_the_collector():
    study = study_of()
    study.quantize(qw.Recipe(method="rtn"))
    study.arena.ask("Hi", max_new_tokens=2)
    alive = weakref.ref(study)
    del study
    assert alive() is None


def test_votes_export_as_fastchat_logs_them(three, tmp_path):
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    for choice in ("a", "b", "tie", "both bad"):
        three.arena.ask(prompt, max_new_tokens=3)
        vote = three.arena.vote(choice)
    rows = [json.loads(line) for line in three.arena.export(tmp_path / "votes.jsonl").read_text().splitlines()]
    assert [row["type"] for row in rows] == ["leftvote", "rightvote", "tievote", "bothbad_vote"]
    assert set(rows[-1]) == {"tstamp", "type", "models", "states", "ip"} and rows[-1]["models"] == ["", ""]
    left, right = rows[-1]["states"]
    assert (left["model_name"], right["model_name"], left["system_message"]) == (vote.a, vote.b, "Be brief.")
    assert right["messages"][right["offset"] :] == [["user", "Hi"], ["assistant", vote.match.b]]


def test_partings_are_where_each_answer_leaves_the_originals(three, tiny_folder, tmp_path):
    three.add(qw.load(tiny_folder), name="twin")
    (tmp_path / "prompts.txt").write_text("Hello\r\n\r\nWhy?\r\n", encoding="utf-16")
    partings = three.partings(prompts=tmp_path / "prompts.txt", max_new_tokens=12)
    expected = tuple(three.chat(prompt, max_new_tokens=12).first_difference("w2") for prompt in ("Hello", "Why?"))
    assert partings["w2"] == expected and None not in expected and partings["twin"] == (None, None)
    assert [row[1] for row in partings.table().rows][::2] == ["2 of 2", "0 of 2"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda study: study.arena.vote("a"), "No answers wait"),
        (lambda study: study.arena.vote("left"), "A vote cannot be"),
        (lambda study: study.arena.ask("Hi", "w2"), "needs two models"),
        (lambda study: study.partings(prompts="Why is that?"), "not a .txt"),
        (lambda study: study.partings(prompts=[" "]), "no prompts"),
        (lambda study: study.partings(prompts=[1]), "not a list of strings"),
    ],
)
def test_mistakes_are_explained(three, mistake, message):
    with pytest.raises(qw.QWorkbenchError, match=message):
        mistake(three)
