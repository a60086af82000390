"""The manual's examples run, on a tiny model in place of the real one. Its links lead somewhere, and it builds."""

import inspect
import json
import pkgutil
import re
import shlex
import tomllib
import traceback
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import pytest

import qworkbench as qw
from qworkbench.data.builtin import read_builtin
from qworkbench.methods.corrected import Corrected
from tests.support.helpers import ROOT, python, study_of
from tests.support.tiny import save_tiny

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUN_ELSEWHERE = ("from-autogptq.md", "from-ipex-llm.md", "from-lightllm.md")  # in test_compat and test_serve
RUN_ELSEWHERE += ("publish.md",)  # in test_publishing, where the hub is a mock
RUN_BELOW = ("extending.md", "fit-my-memory.md", "judge-a-download.md", "llama-cpp-and-vllm.md")


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def taken_for_granted(folder):
    """What a page's examples use, if they do not start from the import."""
    study, recipe = study_of(), qw.Recipe(method="rtn")
    variant = study.quantize(recipe)
    variant.save(folder / "owner" / "repo")
    comments = read_builtin(False).split("\n\n")[:20]
    rows = [f"5,{re.sub('[^A-Za-z ]', '', comment)}" for comment in comments]
    (folder / "reviews.csv").write_text("\n".join(["stars,comment", *rows]))
    others = {"dataset": {"comment": comments}, "workbench": SimpleNamespace(study=study)}
    return {"qw": qw, "study": study, "recipe": recipe, "variant": variant, **others}


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A folder with the real model's name is found before the hub is asked."""
    monkeypatch.chdir(tmp_path)
    save_tiny(tmp_path / MODEL)


def run_examples(page, names):
    for example in examples(page):
        exec(example, names)
    return SimpleNamespace(**names)


def run_commands(page, run):
    """What each of the page's `qworkbench` commands prints."""
    lines = "".join(examples(page, "sh")).splitlines()
    return [run(*shlex.split(line)[1:]).out for line in lines if line.startswith("qworkbench ")]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page) and page.name not in (*RUN_ELSEWHERE, *RUN_BELOW)],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, model, tmp_path):
    names = {} if examples(page)[0].startswith("import") else taken_for_granted(tmp_path)
    assert run_examples(page, names).study.variants


def test_fitting_memory(model, run):
    page = DOCS / "fit-my-memory.md"
    assert run_examples(page, {}).study.plan().streamed
    run_commands(page, run)
    assert qw.load("smol-small").bits_per_weight <= 3.75 < qw.load("smol-streamed").bits_per_weight
    assert qw.load("smol-w4").kind == "packed"
    assert len([*Path("smol-ladder").glob("*/*.gguf")]) == len([*Path("smol-sizes").glob("*/*.gguf")]) == 3


def test_saving_for_llama_cpp_and_vllm(model, run):
    page = DOCS / "llama-cpp-and-vllm.md"
    made = run_examples(page, {})
    assert "vllm serve smol-vllm" in made.saved.usage and "joins" in " ".join(made.plan.conflicts)
    assert {"model.gguf", "Modelfile"} <= {path.name for path in Path("smol-gguf").iterdir()}
    for_llama_cpp, for_vllm = run_commands(page, run)
    assert "llama.cpp" in for_llama_cpp and "vllm" in for_vllm
    assert qw.load("for-llama-cpp").recipe.grid == "q4_0"


def test_judging_a_download(model, run):
    folder = qw.Study(MODEL).quantize(qw.Recipe(method="rtn")).save("owner/repo").path
    for ours in ("qworkbench.json", "recipe.json"):
        (folder / ours).unlink()
    page = DOCS / "judge-a-download.md"
    made = run_examples(page, {})
    assert made.download.recipe is None
    frontier = made.study.frontier()
    assert frontier["download"].kl == pytest.approx(frontier["rounded"].kl, rel=0.01)
    compared, table = run_commands(page, run)
    assert made.card.verdicts["download"].reasons[0] in compared
    assert f"{made.scores['download'].kl:.4f}" in table


EXTENSIONS_WORK = """
scores = study.perplexity(windows=4)
assert scores["shrink"].kl < scores["rtn"].kl and abs(scores["reloaded"].kl - scores["shrink"].kl) < 1e-4
assert "no zero points" in study.plan(qw.Recipe(symmetric=False), format="one-byte").conflicts[0]
assert study.quantize(qw.Recipe(method="awq+shrink+descent", grid="pow2")).kind == "packed"
assert qw.load("smol-pow2").recipe.grid == "pow2"
assert list(qw.Study.open("my-study").results.latest("confidence")) == ["original", "rtn", "shrink"]
"""


def test_the_extensions_run(model, tmp_path):
    """In a process of their own, since they register themselves."""
    Path("page.py").write_text("\n".join([*examples(DOCS / "extending.md"), EXTENSIONS_WORK]), encoding="utf-8")
    assert "one-byte has no zero points" in python("page.py", cwd=tmp_path).stdout


def test_another_package_adds_the_extensions_by_the_pages_entry_point(tmp_path):
    page = DOCS / "extending.md"
    ((group, points),) = tomllib.loads(*examples(page, "toml"))["project"]["entry-points"].items()
    ((package, module),) = points.items()
    # Each example defines something, and then uses it on a study.
    definitions = [re.split(r"^(?:study|print|powers)\b", each, flags=re.MULTILINE)[0] for each in examples(page)]
    files = {
        f"{module.replace('.', '/')}.py": "\n".join(definitions),
        f"{package}-1.dist-info/METADATA": f"Name: {package}\nVersion: 1\n",
        f"{package}-1.dist-info/entry_points.txt": f"[{group}]\n{package} = {module}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    listed = json.loads(python("-m", "qworkbench", "list", "--json", cwd=tmp_path).stdout)
    for kind, name in {"method": "shrink", "grid": "pow2", "format": "one-byte", "measure": "confidence"}.items():
        assert name in listed[kind]


def first_column(page, heading):
    """The names in code type, in the first column of the table under a heading."""
    section = page.read_text(encoding="utf-8").split(f"## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"`([^`]+)`", " ".join(re.findall(r"^\|([^|]+)", section, re.MULTILINE)))


def test_the_architecture_lists_the_layers_that_import_linter_holds():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    layers = re.findall(r"\w+", " ".join(settings["tool"]["importlinter"]["contracts"][0]["layers"]))
    assert ["__main__", *(Path(name).stem for name in first_column(DOCS / "architecture.md", "Packages"))] == layers


def test_the_architecture_shows_the_real_path_to_the_solver(study, monkeypatch):
    def stop(*_):
        raise qw.Cancelled("The solver was reached.")

    solver, package = inspect.getfile(Corrected), Path(qw.__file__).parent
    monkeypatch.setattr(Corrected, "solve", stop)
    with pytest.raises(qw.Cancelled) as stopped:
        study.quantize()
    files = map(Path, dict.fromkeys([*(frame.filename for frame in traceback.extract_tb(stopped.tb)), solver]))
    path = [file.relative_to(package).as_posix() for file in files if file.is_relative_to(package)]
    assert path == first_column(DOCS / "architecture.md", "From `study.quantize` to the solver")


def api():
    """What the API reference lists: each path's object, and its options."""
    entries = re.findall(r"^::: (\S+)\n((?: .*\n)*)", (DOCS / "api.md").read_text(encoding="utf-8"), re.MULTILINE)
    return {path: (pkgutil.resolve_name(":".join(path.rsplit(".", 1))), options) for path, options in entries}


def undocumented(thing, members=True):
    """A method may take its docstring from the one that it overrides. A dataclass makes one up, which is none."""
    doc = thing.__doc__
    missing = [] if doc and not doc.startswith(f"{thing.__name__}(") else [thing.__name__]
    for kind in thing.__mro__ if members and inspect.isclass(thing) else ():
        for name, member in vars(kind).items() if kind.__module__.startswith(("qworkbench", __name__)) else ():
            is_method = inspect.isroutine(member) or isinstance(member, property | cached_property)
            if is_method and not name.startswith("_") and not inspect.getdoc(getattr(kind, name)):
                missing.append(f"{kind.__name__}.{name}")
    return missing


def test_a_missing_docstring_is_found():
    class Bare(qw.Study):
        def plan(self): ...
        def method(self): ...
        @property
        def size(self): ...

    assert {"Bare", "Bare.method", "Bare.size"} <= set(undocumented(Bare))


def test_the_api_reference_has_every_public_name():
    public = [getattr(module, name) for module in (qw, qw.widgets) for name in module.__all__ if name != "__version__"]
    listed = [thing for thing, _ in api().values()]
    assert [thing for thing in public if thing not in listed] == []


def test_all_of_the_api_has_docstrings():
    missing = {
        name for thing, options in api().values() for name in undocumented(thing, "members: false" not in options)
    }
    assert sorted(missing) == []


def test_the_manual_builds_and_its_api_has_what_the_examples_call(tmp_path):
    python("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path)
    page = (tmp_path / "api.html").read_text(encoding="utf-8")
    code = "".join(example for each in PAGES for example in examples(each))
    methods = {f"qworkbench.Study.{name}" for name in re.findall(r"(?<![\w-])study\.(\w+)", code)}
    assert {"qworkbench.Study.quantize", "qworkbench.Study.perplexity"} <= methods
    assert [path for path in (*api(), *methods) if f'id="{path}"' not in page] == []
    assert 'id="qworkbench.grids.Grid.bits"' in page  # which has a comment, and no docstring
    assert "<strong>group_size</strong>" in page and (tmp_path / "notebooks" / "01-rounding.ipynb").exists()


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not leads_somewhere(link)] == []
