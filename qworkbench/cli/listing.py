"""`qworkbench list`: the names that the other commands take."""

from typing import Any

from qworkbench.cli.options import Json, print_json


def list_names(as_json: Json = False) -> None:
    """List the methods, grids, formats and measures."""
    from qworkbench.core.display import Table
    from qworkbench.formats.common.format import FORMATS
    from qworkbench.grids import GRIDS
    from qworkbench.measures.common.measure import MEASURES
    from qworkbench.methods.common.method import METHODS

    kinds: dict[str, Any] = {"method": METHODS, "grid": GRIDS, "format": FORMATS, "measure": MEASURES}
    found = {kind: {name: item.summary for name, item in items.items()} for kind, items in kinds.items()}
    if as_json:
        print_json(found)
    else:
        print("\n\n".join(str(Table((kind, "what it is"), [*rows.items()])) for kind, rows in found.items()))
