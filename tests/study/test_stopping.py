"""Loading and saving can be stopped at any of their reports, and then leave nothing behind."""

import threading

import pytest

import qworkbench as qw
from qworkbench.core.watching import fetched, watching


def stop_at(task):
    def report(event):
        if event.task == task and event.done:
            raise qw.Cancelled("Stopped.")

    return report


def test_loading_stops(tiny_folder, tmp_path):
    with pytest.raises(qw.Cancelled):
        qw.Study(tiny_folder, progress=stop_at("Loading weights"))
    study = qw.Study(tiny_folder)
    study.quantize(qw.Recipe(method="rtn")), study.quantize(qw.Recipe(method="rtn"))
    with pytest.raises(qw.Cancelled):
        study.save(tmp_path / "study", progress=stop_at("Saving"))
    assert not any(tmp_path.iterdir()) and study.unsaved
    with pytest.raises(qw.Cancelled):
        qw.Study.open(study.save(tmp_path / "study"), progress=stop_at("Opening"))


@pytest.mark.parametrize(
    ("format", "task"), [("gguf", "Writing"), ("gguf", "Checking"), ("compressed-tensors", "Writing")]
)
def test_saving_a_checkpoint_stops(study, tmp_path, format, task):
    variant = study.quantize(qw.Recipe(method="rtn", group_size=32))
    with pytest.raises(qw.Cancelled):
        variant.save(tmp_path / "out", format=format, progress=stop_at(task))
    assert not any(tmp_path.iterdir())


def test_a_download_that_stalls_stops_at_once_and_ends_at_its_next_bytes():
    stalled, ended = threading.Event(), threading.Event()

    def fetch(tqdm_class):
        with tqdm_class(total=9_000_000, desc="model", name="huggingface_hub.http_get") as bar:
            bar.update(2_000_000)
            stalled.wait(60)
            with pytest.raises(qw.Cancelled):
                bar.update(1)
            ended.set()

    with pytest.raises(qw.Cancelled), watching(stop_at("Fetching model")):
        fetched("model", fetch)
    stalled.set()
    assert ended.wait(60)
