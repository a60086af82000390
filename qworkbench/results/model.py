"""What a model is, and whether it fits."""

from dataclasses import dataclass

from qworkbench.results.base import Shown, Table, size


@dataclass(frozen=True, repr=False)
class ModelSummary(Shown):
    """`bytes` is the weights' size as they run, in `dtype`; `free_bytes` what the device had before them."""

    name: str
    family: str
    parameters: int
    blocks: int
    width: int
    context: int | None
    stored_dtype: str
    dtype: str
    device: str
    bytes: int
    free_bytes: int
    notices: tuple[str, ...] = ()

    @property
    def fits(self) -> bool:
        return self.bytes <= self.free_bytes

    def table(self) -> Table:
        room = "fits in" if self.fits else "does not fit in"
        rows = [
            ("model", f"{self.name} ({self.family})"),
            ("parameters", f"{self.parameters:,}"),
            ("blocks", f"{self.blocks} of width {self.width}"),
            ("runs", f"on {self.device} in {self.dtype} (stored in {self.stored_dtype})"),
            ("memory", f"{size(self.bytes)}, which {room} the {size(self.free_bytes)} free"),
        ]
        return Table((), rows, self.notices)
