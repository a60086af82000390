"""The manual's Python runs, on a tiny model in place of the real one, and its links lead somewhere."""

import re
from types import SimpleNamespace

import pytest

import qworkbench as qw
from qworkbench.data.builtin import read_builtin
from tests.support.helpers import ROOT, study_of
from tests.support.tiny import save_tiny

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_ELSEWHERE = ("from-autogptq.md", "from-ipex-llm.md", "from-lightllm.md")  # in test_compat and test_serve


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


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


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page.name not in RUN_ELSEWHERE], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny(tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    names = {} if examples(page)[0].startswith("import") else taken_for_granted(tmp_path)
    for example in examples(page):
        exec(example, names)
    assert names["study"].variants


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
