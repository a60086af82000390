"""A study that saves itself as it goes: what comes back, what is written, the limit, and whose it is."""

import gc
import os
import signal
import stat
import weakref

import pytest

import qworkbench as qw
from qworkbench.pipeline.block import BlockQuantizer
from qworkbench.study import autosave, parts, recent
from tests.support.helpers import assert_same_weights, python, study_of, use_every_measure
from tests.support.tiny import save_tiny

RTN = qw.Recipe(method="rtn", bits=3)


@pytest.fixture
def kept(tiny_folder):
    study = qw.Study(tiny_folder)
    study.autosave()
    study.calibrate("builtin", samples=4, seq_len=64)
    return study


@pytest.fixture
def solved(monkeypatch):
    """The blocks that have been quantized, and not read from the disk."""
    blocks, run = [], BlockQuantizer.run
    monkeypatch.setattr(BlockQuantizer, "run", lambda self: (blocks.append(self), run(self))[1])
    return blocks


def on_disk():
    return qw.Study.open(qw.Study.recent()[0])


def files_of(study):
    return {path.name: path.stat().st_mtime_ns for path in study.autosave().folder.glob("*-*.*")}


def test_everything_is_on_disk_without_a_save(kept):
    use_every_measure(kept, kept.quantize(RTN, name="w3"))
    kept.rename("w3", "mine")
    again = on_disk()
    assert not kept.unsaved and (again.calibration, again.arena.votes) == (kept.calibration, kept.arena.votes)
    assert [(m.measure, m.time, m.result.records()) for m in again.results] == [
        (m.measure, m.time, m.result.records()) for m in kept.results
    ]
    assert_same_weights(again.variants["mine"], kept.variants["mine"])
    assert again.variants["mine"].provenance == kept.variants["mine"].provenance


def test_a_sliders_result_and_the_selection_follow_a_moment_later(kept, monkeypatch):
    monkeypatch.setattr(autosave, "SECONDS_AFTER_A_SLIDER", 0.3)
    kept.select(layer="1.mlp.up_proj")
    timer = kept.autosave(now=False)._timer
    timer.join()
    assert on_disk().selection.layer == "model.layers.1.mlp.up_proj"


def test_a_variant_is_written_once_even_across_kernels(kept):
    kept.quantize(RTN, name="a"), kept.chat("One", max_new_tokens=2)
    before = files_of(kept)
    kept.quantize(RTN, name="b"), kept.chat("Two", max_new_tokens=2)
    assert before.items() <= files_of(kept).items()
    kept.perplexity(seq_len=16, windows=2), kept.rename("a", "c"), kept.autosave().close()
    again = qw.Study.recent()[0].open()
    again.remove("b")
    assert {(n, t) for n, t in files_of(again).items() if "variant" in n} == {
        (n, t) for n, t in before.items() if "variant" in n
    }
    assert len(qw.Study.recent()) == 1 and len(on_disk().results) == 3 and list(on_disk().variants) == ["c"]


def test_a_forgotten_chat_leaves_the_disk(kept):
    kept.chat("Another topic", max_new_tokens=2)
    kept.forget_chat(kept.chat("My secret", max_new_tokens=2))
    saved = b"".join(path.read_bytes() for path in kept.autosave().folder.rglob("*.json"))
    assert b"Another topic" in saved and b"My secret" not in saved


KILLED = """
import os, sys, qworkbench as qw
study = qw.Study(sys.argv[1])
study.autosave()
study.calibrate("builtin", samples=8, seq_len=64)
study.quantize(qw.Recipe(method="rtn"), name="first")
job = study.start(qw.Recipe(target_bits=3.5), name="second")
job.step(), job.step()
study.calibrate("builtin", samples=2, seq_len=32)
os.kill(os.getpid(), 9)
"""


def test_a_killed_job_goes_on_with_its_own_calibration_and_ends_the_same(tmp_path, solved):
    folder = save_tiny(tmp_path / "model", num_hidden_layers=3)
    done = python("-c", KILLED, folder, check=False)
    assert done.returncode == -signal.SIGKILL, done.stderr
    [saved] = qw.Study.recent()
    assert (saved.variants, saved.unfinished) == (("first",), ("second",))
    study = saved.open()
    [job] = study.resume()
    job.step(), solved.clear()  # the first step also finds the layers' sensitivities
    resumed = job.run()
    assert len(solved) == 1 and not study.unfinished and not any(saved.folder.glob("work/*"))
    fresh = qw.Study(folder)
    fresh.calibrate("builtin", samples=8, seq_len=64)
    assert_same_weights(resumed, fresh.quantize(qw.Recipe(target_bits=3.5)))
    assert list(on_disk().variants) == ["first", "second"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_cancelled_job_is_gone_and_an_interrupted_or_failed_one_is_not(kept, solved, error):
    def interrupt(event):
        raise error

    cancelled, interrupted = kept.start(name="cancelled"), kept.start(name="interrupted")
    cancelled.step(), interrupted.step(), cancelled.cancel()
    with pytest.raises(error):
        interrupted.step(progress=interrupt)
    assert qw.Study.recent()[0].unfinished == ("interrupted",)
    assert len([*kept.autosave().folder.glob("work/*")]) == 1
    solved.clear()
    kept.quantize(name="interrupted")  # its cell is run again
    assert len(solved) == 1 and not kept.unfinished


def test_a_variant_is_overwritten_only_when_its_successor_is_whole(kept):
    old = kept.quantize(RTN, name="mine")
    job = kept.start(name="mine", overwrite=True)
    job.step()
    assert kept.variants["mine"] is old
    assert job.run().name == "mine" and [v.id for v in on_disk().variants.values()] == [job.variant.id]


def test_a_write_that_breaks_off_loses_nothing_and_stops_nothing(kept, monkeypatch):
    kept.quantize(RTN, name="a")
    with monkeypatch.context() as patch, pytest.warns(qw.QWorkbenchWarning, match="could not be saved.*No space"):
        patch.setattr(parts, "save_file", lambda *_: (_ for _ in ()).throw(OSError(28, "No space left")))
        kept.quantize(RTN, name="b")
    assert kept.unsaved and list(on_disk().variants) == ["a"]
    kept.chat("Hello", max_new_tokens=1)
    assert not kept.unsaved and list(on_disk().variants) == ["a", "b"] and not on_disk().unfinished


def test_at_the_limit_nothing_is_deleted_and_nothing_passes_it(kept, tiny_folder, monkeypatch):
    older = qw.Study(tiny_folder)
    older.quantize(RTN), older.quantize(RTN), older.autosave().close()
    kept.quantize(RTN, name="a")
    limit = sum(each.bytes for each in qw.Study.recent()) + 20_000
    monkeypatch.setenv(recent.LIMIT, str(limit))
    with pytest.warns(qw.QWorkbenchWarning, match="Your newest work is not saved"):
        kept.quantize(RTN, name="b")
    ours, theirs = qw.Study.recent()
    assert ours.variants == ("a",) and len(theirs.variants) == 2 and ours.bytes + theirs.bytes <= limit
    assert kept.unsaved and kept.autosave().at_limit
    theirs.delete(), kept.autosave()
    assert [each.variants for each in qw.Study.recent()] == [("a", "b")] and not kept.unsaved


def test_a_study_has_one_writer_and_lets_go_when_it_is_dropped(tiny_folder, monkeypatch):
    monkeypatch.setattr(recent, "SECONDS_TO_LET_GO", 0)
    study = qw.Study(tiny_folder)
    study.autosave(), study.quantize(RTN)
    [saved] = qw.Study.recent()
    assert saved.open() is study
    recent.OPEN.clear()  # as another process sees it
    for act in (saved.open, saved.delete):
        with pytest.raises(qw.QWorkbenchError, match="open in another tab or kernel"):
            act()
    alive = weakref.ref(study)
    del study
    gc.collect()
    assert alive() is None and saved.open().variants


def test_a_model_without_files_and_a_moved_one_come_back(tmp_path):
    study = study_of()
    study.quantize(RTN), study.autosave().close()
    assert qw.Study.recent()[0].open().variants
    study = qw.Study(save_tiny(tmp_path / "model"))
    study.quantize(RTN), study.autosave().close()
    (tmp_path / "model").rename(tmp_path / "moved")
    qw.Study.recent()[0].open(model=tmp_path / "moved").chat("Hello", max_new_tokens=1)
    assert on_disk().conversations


def test_each_user_has_a_private_folder(kept, tiny_folder, monkeypatch, studies):
    def as_user(hub="", visitor=None):
        monkeypatch.setenv("JUPYTERHUB_USER", hub)
        monkeypatch.setenv("VOILA_PREHEAT", "False")
        if visitor is None:
            monkeypatch.delenv("VOILA_PREHEAT")
        monkeypatch.setattr(recent, "_visitor", None)
        if visitor:
            recent.set_visitor(visitor)

    assert stat.S_IMODE(next(studies.iterdir()).stat().st_mode) == 0o700
    for user in ({"hub": "../one"}, {"hub": "two"}, {"visitor": "a"}, {"visitor": "b"}, {"visitor": ""}):
        as_user(**user)
        assert not qw.Study.recent()
        study = qw.Study(tiny_folder)
        study.autosave(), study.quantize(RTN)
        assert len(qw.Study.recent()) == (user != {"visitor": ""})  # a browser that has not said who it is gets none
    as_user()
    assert [each.in_app for each in qw.Study.recent()] == [True, True, False]
    monkeypatch.setattr(os, "getuid", lambda: 4321)
    (studies / "user-4321").mkdir()
    with pytest.raises(qw.QWorkbenchError, match="belongs to another user"):
        qw.Study.recent()


def test_a_damaged_study_is_listed_so_that_it_can_be_deleted(kept):
    (kept.autosave().folder / "study.json").write_text("{")
    [saved] = qw.Study.recent()
    assert "damaged" in repr(saved) and saved.bytes
    saved.delete()
    assert not qw.Study.recent() and kept.unsaved
