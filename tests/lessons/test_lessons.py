"""The lessons run from top to bottom on a tiny model, and their checks tell right answers from wrong ones.

Whether their claims hold on the real model is for benchmarks/binder.py to say.
"""

import ast
import re

import nbformat
import pyarrow
import pytest
import torch
from pyarrow import parquet

import qworkbench as qw
from qworkbench.data import wikitext
from qworkbench.data.builtin import read_builtin
from qworkbench.lessons import check, findings
from qworkbench.lessons.exercises import EXERCISES
from qworkbench.widgets.frame import Frame
from tests.support.helpers import ROOT
from tests.support.tiny import save_tiny
from tests.widgets.driving import click, figures, settle, source

LESSONS = dict(enumerate(sorted((ROOT / "notebooks").glob("[0-9]*.ipynb")), 1))
DEMO = ROOT / "binder" / "demo.ipynb"


def code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def run_cell(code, names):
    """Returns what the notebook would show."""
    *body, last = ast.parse(code).body
    shown = last.value if isinstance(last, ast.Expr) else None
    exec(compile(ast.Module(body if shown else [*body, last], []), "<cell>", "exec"), names)
    return eval(compile(ast.Expression(shown), "<cell>", "eval"), names) if shown else None


@pytest.fixture(scope="module")
def classroom(tmp_path_factory):
    """A folder with a tiny model under the real one's name, and a stand-in for WikiText-2."""
    folder = tmp_path_factory.mktemp("classroom")
    save_tiny(folder / "HuggingFaceTB" / "SmolLM2-135M-Instruct", num_hidden_layers=4, max_position_embeddings=2048)
    (folder / "wiki.valid.raw").write_text(read_builtin(True)[:50_000], encoding="utf-8")
    (folder / "wiki.test.raw").write_text(read_builtin(False)[:12_000], encoding="utf-8")
    return folder


@pytest.fixture
def run_notebook(classroom, monkeypatch):
    monkeypatch.chdir(classroom)
    monkeypatch.setenv(wikitext.VARIABLE, str(classroom))
    shown = []

    def run(path, times=1):
        names = {}
        for cell in code_cells(path):
            for _ in range(times):
                shown.append(run_cell(cell.source, names))
                settle()
            assert not any("qw-error" in source(each) for each in shown if isinstance(each, Frame) and each.comm)
        return shown

    yield run
    for each in shown:
        if isinstance(each, Frame):
            each.close()


@pytest.mark.parametrize("lesson", LESSONS)
def test_a_lesson_runs_from_top_to_bottom_and_each_cell_runs_again(run_notebook, lesson):
    *before, exercise, _, summary = run_notebook(LESSONS[lesson], times=2)
    assert any(isinstance(each, Frame) for each in before)
    assert not exercise and "returns nothing so far" in repr(exercise)
    assert len(summary.table().rows) >= 4 and "<table>" in summary._repr_html_()


def test_the_demo_opens_on_the_results_that_its_build_made(run_notebook, classroom):
    script = (ROOT / "binder" / "make_demo.py").read_text(encoding="utf-8")
    exec(script, {"__file__": str(classroom / "make_demo.py")})
    (workbench,) = run_notebook(DEMO)
    assert figures(workbench) and not qw.Study.recent()
    click(workbench, "Errors")
    assert figures(workbench) and not workbench.study.unsaved


def test_the_build_keeps_the_hubs_text_as_it_would_be_read(tmp_path, monkeypatch):
    rows = ["", " = Title = \n", "", " Café . \n", " More . \n", ""]
    parquet.write_table(pyarrow.table({"text": rows}), tmp_path / "split.parquet")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *args, **kwargs: tmp_path / "split.parquet")
    exec((ROOT / "binder" / "fetch_text.py").read_text(encoding="utf-8"), {"__file__": str(tmp_path / "fetch_text.py")})
    for for_calibration in (True, False):
        _, kept = wikitext.wikitext_rows(for_calibration, tmp_path / "wikitext-2")
        assert list(map(wikitext.as_row, kept)) == rows


def solution(lesson, old="", new=""):
    """The function in a lesson's solution, with one thing changed."""
    code = (LESSONS[lesson].parent / "solutions" / f"{LESSONS[lesson].stem}.py").read_text(encoding="utf-8")
    assert old in code
    names = {"torch": torch}
    exec(next(cell.source for cell in code_cells(LESSONS[3]) if cell.source.startswith("def gptq")), names)
    exec(code.replace(old, new), names)
    name = re.match(r"def (\w+)", code)[1]
    assert f"check({lesson}, {name})" in code_cells(LESSONS[lesson])[-2].source
    return names[name]


@pytest.mark.parametrize("lesson", LESSONS)
def test_a_solution_passes_its_own_check_and_no_other(lesson):
    assert [bool(check(number, solution(lesson))) for number in LESSONS] == [number == lesson for number in LESSONS]


@pytest.mark.parametrize(
    ("lesson", "old", "new", "hint"),
    [
        (1, "2**bits - 1", "2**bits", "How many steps"),
        (1, ".round()", "", "How many steps"),
        (1, ".round()", ".add(0.01).floor()", "its nearest"),
        (1, "aminmax(dim=1, keepdim=True)", "aminmax()", "Each row's own"),
        (2, ".sum()", ".sum().sqrt()", "root"),
        (2, "E @ H", "E * H.diagonal()", "diagonal"),
        (2, ".sum()", "", "one number"),
        (3, "descending=True", "", "starting with the largest"),
        (3, "order[j]", "j", "by its place in W"),
        (3, "order.argsort()", ":", "back in their own order"),
        (3, "H[order][:, order]", "H", "Reorder"),
        (4, ".sqrt()", "", "Solve"),
        (4, "W * t", "W / t", "output has changed"),
        (5, "log_p, log_q =", "log_q, log_p =", "other way round"),
        (5, ".mean()", ".sum()", "mean over tokens"),
        (5, ".log_softmax(-1)", ".softmax(-1).log()", "log_softmax"),
        (6, "/= 4", "/= 1", "not the best"),
        (6, "range(extra)", "range(extra + 1)", "bits to give"),
        (7, "<< 4", "<< 3", "low half"),
        (7, "<< 4)", "<< 4).long()", "uint8"),
        (7, "codes[:, 0::2]", "nothing", "raised NameError"),
    ],
)
def test_a_wrong_answer_gets_a_hint(lesson, old, new, hint):
    verdict = check(lesson, solution(lesson, old, new))
    assert not verdict and hint in repr(verdict)


def test_mistakes_in_calling_the_check_are_named():
    with pytest.raises(qw.QWorkbenchError, match="from 1 to 7"):
        check(8, print)
    with pytest.raises(qw.QWorkbenchError, match="without calling it"):
        check(1, torch.zeros(2))


def test_a_claim_that_fails_says_so():
    assert findings({"a": True, "b": False}).table().rows == [["a", "✓ yes"], ["b", "✗ no"]]


@pytest.mark.parametrize("path", [*LESSONS.values(), DEMO], ids=lambda path: path.stem)
def test_a_notebook_holds_nothing_from_a_run_and_uses_only_what_is_public(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert "widgets" not in notebook.metadata
    for cell in code_cells(path):
        assert not cell.outputs and not cell.execution_count
        assert not re.search(r"\._|qworkbench\.(?!lessons )", cell.source)
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert [link for link in re.findall(r"\]\(([^)]+)", prose) if not (path.parent / link).exists()] == []
    assert path == DEMO or all(part in prose for part in ("**Predict.**", "## Exercise", "## Summary"))


def test_the_command_copies_the_lessons_and_keeps_edits(run, tmp_path):
    run("lessons")
    first = tmp_path / "lessons" / LESSONS[1].name
    assert len(EXERCISES) == len(list(first.parent.iterdir())) and first.read_bytes() == LESSONS[1].read_bytes()
    first.write_text("mine")
    assert "Kept your lessons/01" in run("lessons", "--solutions").out
    assert first.read_text() == "mine" and len(list(first.parent.glob("solutions/*.py"))) == len(EXERCISES)
    assert "cannot be copied" in run("lessons", first, status=2).err
