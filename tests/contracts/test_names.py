"""Code asks a method, a grid or a format what it does. Only its own file may compare against its name."""

import ast
import inspect
from pathlib import Path

import pytest

import qworkbench as qw
from qworkbench.formats.common.format import FORMATS
from qworkbench.grids import GRIDS
from qworkbench.methods.common.method import METHODS

PACKAGE = Path(qw.__file__).parent
# Words that are spelt as a name is, and mean something else: by file, the comparisons that may stand.
HOMONYMS = {
    # Kinds of rounding for activations, which are no grids, and "float" for none.
    "grids/common/activations.py": {"self.kind == 'fp4'", "self.kind in _FLOAT8"},
    "grids/common/options.py": {"kind in FLOAT_KINDS"},
    "recipe/layers.py": {"settings['activations'] == 'float'"},
    "recipe/settings.py": {"(name, value) == ('activations', 'float')"},
    # The words of other tools' configs.
    "formats/compressed_tensors/__init__.py": {
        "settings.get('type', 'int') == 'int'",
        "(config.get('sparsity_config') or {}).get('format', 'dense') != 'dense'",
    },
    "formats/compressed_tensors/activations.py": {
        *("kind in WRITTEN", "rounding.kind in WRITTEN", "self.kind == 'fp4'"),
        "settings.get('type', 'int') == 'float'",
    },
    "models/loading/original.py": {"getattr(method, 'value', method) in ('fp8', 'fbgemm_fp8', 'mxfp4')"},
    # A kind of checkpoint, and whether a menu has an entry.
    "widgets/save.py": {"kind in _UNROUNDED"},
    "widgets/views/budget.py": {"self._recipe.value == PLAIN", "allocation.recipe.method == PLAIN"},
    "widgets/views/microscope.py": {"name in OTHERS"},
}


def homes():
    """For each name, the files that may compare against it. A format that is a folder owns all of that."""
    found = {}
    for name, kind in [*METHODS.items(), *((name, type(item)) for name, item in (*GRIDS.items(), *FORMATS.items()))]:
        file = Path(inspect.getfile(kind))
        found.setdefault(name, set()).update(file.parent.glob("*.py") if file.name == "__init__.py" else [file])
    return found


def comparisons(source):
    """Each string that is compared or matched, with the comparison. It may be in a collection that has a name."""
    tree = ast.parse(source)
    named = {ast.unparse(node.targets[0]): node.value for node in tree.body if isinstance(node, ast.Assign)}

    def strings(node):
        node = named.get(node.id) if isinstance(node, ast.Name) else node
        if isinstance(node, ast.Tuple | ast.List | ast.Set | ast.Dict):
            return [text for item in getattr(node, "keys", None) or getattr(node, "elts", []) for text in strings(item)]
        return [node.value] if isinstance(node, ast.Constant) else []

    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.Sub):  # of sets
            sides = [node.left, node.right]
        else:
            sides = [node.value] if isinstance(node, ast.MatchValue) else []
        yield from ((text, ast.unparse(node)) for side in sides for text in strings(side))


@pytest.mark.parametrize(
    "source",
    [
        "x == 'nf4'",
        "'nf4' not in x",
        "x in ('a', 'nf4')",
        "A = {'nf4': 1}\nx in A",
        "x & {'nf4'}",
        "match x:\n case 'nf4': pass",
    ],
)
def test_each_way_of_comparing_is_seen(source):
    assert "nf4" in dict(comparisons(source))


def test_no_other_file_compares_against_a_name():
    allowed, found = homes(), {}
    for file in PACKAGE.rglob("*.py"):
        if (place := file.relative_to(PACKAGE)).parts[0] != "compat":  # which translates other tools' words
            for text, code in comparisons(file.read_text(encoding="utf-8")):
                if text in allowed and file not in allowed[text]:
                    found.setdefault(place.as_posix(), set()).add(code)
    assert [(place, code) for place in found for code in found[place] - HOMONYMS.get(place, set())] == []
