import threading

import pytest

from qworkbench.core.errors import Cancelled
from qworkbench.core.progress import Progress
from qworkbench.widgets import worker
from qworkbench.widgets.worker import WORKER, Task
from tests.widgets.driving import PATIENCE, settle, worker_held


def submit(work, on_update=lambda task: None, on_end=lambda task: None):
    task = Task("Testing", work, on_update, on_end)
    WORKER.submit(task)
    return task


def test_all_work_runs_on_one_thread_that_is_not_the_callers():
    threads = set()
    for _ in range(3):
        submit(lambda progress: threads.add(threading.current_thread()))
    settle()
    assert len(threads) == 1 and threading.current_thread() not in threads


def test_a_long_job_takes_turns_with_a_short_one():
    order = []

    def long(progress):
        order.append("first block")
        yield
        order.append("second block")

    with worker_held():
        submit(long)
        submit(lambda progress: order.append("click"))
    assert order == ["first block", "click", "second block"]


def test_stop_reaches_running_work_through_its_progress_callback():
    running = threading.Event()

    def endless(progress):
        running.set()
        while True:
            progress(Progress("Spinning", 0, 1, "turns"))

    task = submit(endless)
    assert running.wait(PATIENCE)
    WORKER.stop(task)
    settle()
    assert isinstance(task.error, Cancelled)


def test_a_waiting_task_ends_at_once_and_never_runs():
    ran, ended = [], []
    with worker_held():
        task = submit(ran.append, on_end=ended.append)
        WORKER.stop(task)
        assert ended == [task]
    assert ended == [task] and not ran and isinstance(task.error, Cancelled)


@pytest.mark.parametrize("error", [RuntimeError("broken"), SystemExit(1)])
def test_the_worker_outlives_a_failure(error):
    def fail(_):
        raise error

    failed = submit(fail, on_end=lambda task: 1 / 0)
    after = submit(lambda progress: None)
    settle()
    assert failed.error is error
    assert after.started and after.error is None


def test_progress_is_thinned_out_but_the_last_event_is_kept(monkeypatch):
    monkeypatch.setattr(worker, "SECONDS_BETWEEN_UPDATES", 3600)
    updates = []

    def chatter(progress):
        for done in range(1, 1001):
            progress(Progress("Counting", done, 1000, "things"))

    task = submit(chatter, on_update=updates.append)
    settle()
    assert len(updates) == 2  # the start, and the first event
    assert task.progress.done == 1000
