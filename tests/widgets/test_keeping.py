"""The list of recent studies, the strip that asks for room and resumes jobs, and the download button."""

import gc
import io
import weakref
import zipfile
from base64 import b64decode
from functools import partial

import pytest

import qworkbench as qw
from qworkbench import downloads
from qworkbench.study import recent
from qworkbench.widgets.autosave import AutosaveBar
from qworkbench.widgets.chat import ChatPanel
from qworkbench.widgets.download import Download
from qworkbench.widgets.goal import GoalPanel
from qworkbench.widgets.recent import RecentPanel
from qworkbench.widgets.save import SavePanel
from qworkbench.widgets.views.tokens import TokensPanel
from tests.support.helpers import assert_same_weights
from tests.support.tiny import save_tiny
from tests.widgets.driving import HOSTILE, click, control, fill, settle, showing, source, words, worker_held

RTN = qw.Recipe(method="rtn")


def left_behind(folder, name="w4", job=None):
    """A study whose kernel is gone."""
    study = qw.Study(folder)
    study.autosave(), study.calibrate("builtin", samples=4, seq_len=64), study.quantize(RTN, name=name)
    if job:
        study.start(name=job).step()
    study.autosave().close()
    return study


def test_the_list_is_hidden_while_empty_and_asks_before_it_deletes(opened, tiny_folder):
    assert not [*showing(opened(RecentPanel))]
    left_behind(tiny_folder, HOSTILE)
    panel = opened(RecentPanel)
    assert HOSTILE in words(panel) and "<img" not in source(panel)
    click(panel, "Delete"), click(panel, "Keep it"), click(panel, "Delete")
    assert qw.Study.recent()
    click(panel, "Delete for good")
    assert not qw.Study.recent() and not [*showing(panel)]


def test_going_on_finishes_the_job(opened, tiny_folder):
    before, bar = left_behind(tiny_folder, job="slow"), opened(AutosaveBar)
    click(opened(RecentPanel, bar.follow), "Go on")
    assert list(bar.study.variants) == ["w4", "slow"] and "not finished" not in words(bar)
    assert_same_weights(bar.study.variants["slow"], before.quantize())
    assert [each.variants for each in qw.Study.recent()] == [("w4", "slow")]


def test_a_resumed_job_that_is_stopped_waits_and_is_discarded_only_when_asked_twice(opened, tiny_folder):
    left_behind(tiny_folder, job="slow")
    bar = opened(AutosaveBar)
    with worker_held():
        bar.follow(qw.Study.recent()[0].open())
        click(bar, "Stop", wait=False)
    click(bar, "Discard the run"), click(bar, "Discard the run")
    assert "slow is not finished" in words(bar) and qw.Study.recent()[0].unfinished
    click(bar, "Yes, discard")
    assert "slow" not in words(bar) and not qw.Study.recent()[0].unfinished


def test_a_job_that_fails_is_offered_again_and_no_other_takes_its_place(opened, tiny_folder, monkeypatch):
    study = qw.Study(tiny_folder)
    workbench = opened(qw.Workbench, study)
    study.calibrate("builtin", samples=4, seq_len=64)
    (job := study.start(qw.Recipe(method="gptq"))).step()
    monkeypatch.setattr(job._pipeline, "quantize_block", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        job.step()
    study.calibrate("builtin", samples=5, seq_len=64)
    assert study.quantize(qw.Recipe(method="gptq")).name == f"{job.name}-2" and study.halted == [job.name]
    click(workbench, "Resume the run")
    assert study.variants[job.name].provenance.seen.tokens == 4 * 64 and not study.unfinished


def test_a_goal_that_was_cut_off_is_taken_up_and_made_once(opened, tiny_folder):
    study = left_behind(tiny_folder)
    study.autosave()
    goal = opened(GoalPanel, study)
    fill(goal, {"Where will it run?": "transformers"})
    study.start(recipe := goal._recipe(), name="begun").step()
    study.autosave().close()

    study = qw.Study.recent()[0].open()
    with worker_held():
        workbench = opened(qw.Workbench, study)
        assert control(workbench, "Where will it run?").value == "transformers"
        workbench._panels[GoalPanel]._run("Making", partial(workbench._panels[GoalPanel]._make, recipe))
    assert [*study.variants] == ["w4", "begun"] and control(workbench, "Finish")
    study.calibrate("builtin", samples=5, seq_len=64)  # which is not the text that it learnt from
    assert not control(workbench, "Make it").disabled


def test_a_study_that_is_handed_on_is_not_held(opened, tiny_folder):
    left_behind(tiny_folder)
    handed = []
    click(opened(RecentPanel, lambda study: handed.append(weakref.ref(study))), "Go on")
    gc.collect()
    assert handed[0]() is None


def test_a_forgotten_chat_leaves_the_report_on_offer_and_the_tokens_view(opened, quantized, scratch):
    chat, save, tokens = (opened(kind, quantized) for kind in (ChatPanel, SavePanel, TokensPanel))
    quantized.chat("a private word", max_new_tokens=4)
    click(tokens, "Read the last chat answer"), click(save, "Write report")

    def kept():
        files = [path.read_text() for path in scratch.rglob("*.html")]
        return ["a private word" in text for text in ("".join(files), control(tokens, "Text").value)]

    assert kept() == [True, True]
    click(chat, "New chat"), click(chat, "Yes, forget it")
    assert kept() == [False, False]


def test_the_list_asks_where_a_moved_model_is(opened, tmp_path):
    left_behind(save_tiny(tmp_path / "model"))
    (tmp_path / "model").rename(tmp_path / "moved")
    panel = opened(RecentPanel)
    click(panel, "Go on")
    assert "Say below where it is now" in words(panel)
    fill(panel, {"Where its model is now": str(tmp_path / "moved")})
    click(panel, "Go on")
    assert panel.study.variants


@pytest.mark.parametrize("answer", [("Delete", "Delete for good"), ("Save it anyway",), ("Not now",)])
def test_at_the_limit_the_bar_asks(opened, tiny_folder, monkeypatch, answer):
    left_behind(tiny_folder)
    monkeypatch.setenv(recent.LIMIT, str(qw.Study.recent()[0].bytes))
    study, bar = qw.Study(tiny_folder), opened(AutosaveBar)
    bar.follow(study)
    study.quantize(RTN, name="new")
    assert "Your newest work is not saved" in words(bar) and ("w4",) in [each.variants for each in qw.Study.recent()]
    for label in answer:
        click(bar, label)
    kept = [name for each in qw.Study.recent() for name in each.variants]
    assert kept == {"Delete": ["new"], "Save it anyway": ["new", "w4"], "Not now": ["w4"]}[answer[0]]
    assert "not saved" not in words(bar) and study.unsaved == ("new" not in kept)


def test_the_bar_says_so_if_its_own_study_is_deleted(opened, quantized):
    bar = opened(AutosaveBar)
    bar.follow(quantized), settle()
    job = quantized.start(RTN)
    with pytest.raises(qw.QWorkbenchError, match="is being made in this study"):
        qw.Study.recent()[0].delete()
    job.cancel(), qw.Study.recent()[0].delete(), quantized.remove("w2")
    assert "no longer saved" in words(bar) and not qw.Study.recent()
    click(bar, "Try again")
    assert "no longer saved" not in words(bar) and qw.Study.recent()[0].variants == ("w4",)


def test_a_study_that_was_only_opened_is_not_copied(opened, quantized, tmp_path):
    study = qw.Study.open(quantized.save(tmp_path / "study"))
    opened(AutosaveBar).follow(study), settle(), study.select(variant="w4")
    assert not qw.Study.recent()
    study.remove("w2")
    assert qw.Study.recent()[0].variants == ("w4",)


def test_a_download_lasts_while_it_is_on_offer(opened, scratch, monkeypatch):
    (dead := scratch / "download-of-a-dead-kernel" / "files").mkdir(parents=True)
    other, button, sent = opened(Download, "Other", ""), opened(Download, "Get", ""), []
    (theirs := other.place("theirs")).write_text("theirs")
    (folder := button.place("雪 model")).mkdir()
    (folder / "weights").write_bytes(content := bytes(range(256)) * 10_000)
    (folder / "link").symlink_to(theirs)
    assert not dead.exists() and theirs.exists() and not [*showing(button)]
    button.offer(folder)
    ticket = button.route.removeprefix(downloads.ROUTE)
    assert downloads.offered(ticket) == folder and button.file_name == "雪 model.zip"

    monkeypatch.setattr(button, "send", sent.append)
    while not sent or sent[-1]["piece"] is not None:
        button._handle_custom_msg({"route": button.route, "first": not sent}, [])
    pieces = [b64decode(each["piece"]) for each in sent[:-1]]
    archive = zipfile.ZipFile(io.BytesIO(b"".join(pieces)))
    assert archive.namelist() == ["雪 model/weights"] and archive.read("雪 model/weights") == content
    assert max(map(len, pieces)) < 1.1 * downloads.PIECE < len(content)

    button.place("next")
    assert not folder.exists() and downloads.offered(ticket) is None
    with pytest.raises(qw.QWorkbenchError, match="cannot name a file"):
        button.place("../out")


def test_the_report_is_on_offer_until_the_study_changes(opened, quantized, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    panel = opened(qw.widgets.SavePanel, quantized)
    click(panel, "Write report")
    button = control(panel, "Download it again")
    assert "w2" in button.path.read_text(encoding="utf-8") and not any(tmp_path.iterdir())
    quantized.remove("w2")
    assert button.path is None
