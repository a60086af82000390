"""The grids by name. Each is checked as it is added."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from qworkbench.core.errors import SettingError
from qworkbench.core.registry import Registry

if TYPE_CHECKING:
    from qworkbench.grids.common.grid import Grid  # noqa: F401 (it is named in a string)


class _Grids(Registry["Grid"]):
    def add(self, item: Any) -> Any:
        """Decorates a subclass of `Grid`, and keeps its one instance."""
        grid = item()
        if not grid.plain and grid.bits not in range(2, 9):
            raise SettingError(f"The grid {grid.name!r} cannot have {grid.bits} bits.", "Set its bits, from 2 to 8.")
        # A table that is a property is not read until it is used.
        if isinstance(item.table, Tensor) and grid.dim == 1 and not _fits(grid.table.tolist(), grid.bits):
            raise SettingError(
                f"The table of {grid.name!r} cannot be used.", f"Give 2 to {2**grid.bits} rising levels."
            )
        if 64 % grid.dim or (grid.group_size or 1) % grid.dim:
            remedy = "Give vectors of 2, 4, 8 or 16 weights, and a group_size that is a multiple of that."
            raise SettingError(f"The vectors of {grid.name!r} do not divide its groups.", remedy)
        super().add(grid)
        return item


def _fits(levels: list[float], bits: int) -> bool:
    return 2 <= len(levels) <= 2**bits and levels == sorted(set(levels))


GRIDS = _Grids("grid", "qworkbench.grids", lambda grid: (not grid.plain, bool(grid.gguf)))
