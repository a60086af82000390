"""The manual's Python runs, on a tiny model in place of the real one."""

import re

import pytest

from tests.support import ROOT
from tests.tiny import save_tiny

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", ROOT / "docs" / "python.md", ROOT / "docs" / "diagnosing.md", ROOT / "docs" / "models.md"],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny(tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        exec(example, names)
    assert names["study"].variants


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
