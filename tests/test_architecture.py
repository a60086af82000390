"""No package uses another's private members. import-linter holds the layers, in `make lint`."""

import ast
from collections import defaultdict

from tests.support.helpers import ROOT

PACKAGE = ROOT / "qworkbench"


def private_names(tree):
    """The private names that a module defines, and those that it takes from elsewhere."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.ImportFrom):
            used |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute):
            own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            (defined if own and isinstance(node.ctx, ast.Store) else used).add(node.attr)
    return [{name for name in names if name[0] == "_" and name[-2:] != "__"} for names in (defined, used)]


def trespasses(sources):
    """sources: (package, text). A name that none of our packages defines is torch's or transformers'."""
    defined, used = defaultdict(set), defaultdict(set)
    for package, text in sources:
        own, taken = private_names(ast.parse(text))
        defined[package] |= own
        used[package] |= taken
    ours = set().union(*defined.values())
    return {package: names for package in used if (names := (used[package] - defined[package]) & ours)}


def test_a_use_of_another_packages_private_member_is_found():
    study = "class Study:\n    def __init__(self): self._log = []"
    assert trespasses([("study", study), ("widgets", "study._log"), ("study", "study._log")]) == {"widgets": {"_log"}}


def test_no_package_uses_anothers_private_members():
    files = PACKAGE.rglob("*.py")
    assert not trespasses((path.relative_to(PACKAGE).parts[0], path.read_text("utf-8")) for path in files)
