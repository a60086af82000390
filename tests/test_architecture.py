"""Imports point down the table in docs/architecture.md."""

import ast

from tests.support.helpers import ROOT

PACKAGE = ROOT / "qworkbench"
ROOMS = [
    ["__init__", "__main__"],
    ["cli"],
    ["launch", "lessons"],
    ["widgets"],
    ["compat"],
    ["plots"],
    ["study"],
    ["job"],
    ["variant"],
    ["measure"],
    ["pipeline"],
    ["formats"],
    ["runtime"],
    ["text"],
    ["models"],
    ["quant"],
    ["results"],
    ["recipe"],
    ["files", "progress", "twins"],
    ["errors", "version"],
]
LEVELS = {room: level for level, rooms in enumerate(ROOMS) for room in rooms}


def imported_rooms(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for name in [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]:
                if name.split(".")[0] == "qworkbench":
                    yield [*name.split("."), "__init__"][1]


def test_imports_point_downward_but_for_the_one_behind_plot():
    upward = [
        (path.relative_to(PACKAGE).as_posix(), room)
        for path in PACKAGE.rglob("*.py")
        for room in imported_rooms(path)
        if LEVELS[room] < LEVELS[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
    ]
    assert upward == [("results/base.py", "plots")]
