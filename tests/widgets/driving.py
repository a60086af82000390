"""Use widgets from the kernel's side as a person would: by the labels on the controls that are showing."""

import html
import json
import re
import threading
from base64 import b64encode
from contextlib import contextmanager

import ipywidgets as widgets

from qworkbench.widgets.code_box import CodeBox
from qworkbench.widgets.figure import FigureView
from qworkbench.widgets.worker import WORKER, Task

HOSTILE = '<img src=x onerror="window.hacked=1"> $x$ %{y}'
PATIENCE = 120


def showing(widget):
    if widget.layout.display != "none":
        yield widget
        for child in getattr(widget, "children", ()):
            yield from showing(child)


def control(panel, label):
    found = [widget for widget in showing(panel) if getattr(widget, "description", None) == label]
    assert found, f"No control is labelled {label!r}."
    return found[0]


def upload(panel, label, name, data, size=None):
    """Send a file in pieces, as the browser does."""
    button = control(panel, label)
    button._handle_custom_msg({"name": name, "size": size or len(data)}, [])
    for start in range(0, len(data), 500):
        button._handle_custom_msg({"start": start, "piece": b64encode(data[start : start + 500]).decode()}, [])


def settle():
    assert WORKER.wait(PATIENCE), "The worker never finished."


def click(panel, label, *, wait=True):
    button = control(panel, label)
    assert not button.disabled, f"{label!r} is disabled."
    button.click()
    if wait:
        settle()


def fill(panel, values):
    for label, value in values.items():
        control(panel, label).value = value
    settle()


def source(panel, *, heads=True):
    """The HTML that shows. `heads` are the lines that a script has before a step's own."""
    pages = []
    for each in showing(panel):
        if isinstance(each, CodeBox):
            pages.append(each.html if heads else html.escape(each.lines))
        elif isinstance(each, widgets.HTML):
            pages.append(each.value)
    return "\n".join(pages)


def words(panel):
    return html.unescape(re.sub(r"<[^>]+>", " ", re.sub(r"</?abbr[^>]*>", "", source(panel, heads=False))))


def code_box(panel):
    [box] = [each for each in showing(panel) if isinstance(each, CodeBox) and each.title == "The same in Python"]
    return box


def python(panel):
    """The step's own lines under "The same in Python"."""
    return code_box(panel).lines.strip()


def script(panel):
    """All that its Copy button gives."""
    return code_box(panel).script


def views(panel):
    return [widget for widget in showing(panel) if isinstance(widget, FigureView)]


def figures(panel):
    return [json.loads(view.spec) for view in views(panel)]


def click_cell(view, *customdata):
    view._handle_custom_msg({"clicked": list(customdata)}, [])
    settle()


@contextmanager
def worker_held():
    """Keep the worker busy, so that what is clicked inside has to wait."""
    started, release = threading.Event(), threading.Event()

    def hold(progress):
        started.set()
        release.wait(PATIENCE)

    WORKER.submit(Task("Holding", hold, lambda _: None, lambda _: None))
    assert started.wait(PATIENCE)
    try:
        yield
    finally:
        release.set()
        settle()
