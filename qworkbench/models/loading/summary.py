"""What a model is, and whether it fits."""

from dataclasses import dataclass

from qworkbench.core.display import Shown, Table, size


@dataclass(frozen=True, repr=False)
class ModelSummary(Shown):
    """`bytes` is the weights' size as they run, in `dtype`; `free_bytes` what the device had before them.

    If blocks are `streamed`, or spread over `other_devices`, `bytes` is only what the first device holds at a time.
    `origin` says how its floats were made, if they were not simply read: from FP8, or from an adapter and its base.
    """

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
    streamed: bool = False
    other_devices: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    origin: str = ""

    @property
    def fits(self) -> bool:
        """Whether the model's bytes are within the free memory."""
        return self.bytes <= self.free_bytes

    def table(self) -> Table:
        room = "fits in" if self.fits else "does not fit in"
        held = " at a time, streamed" if self.streamed else ""
        devices = ", ".join([self.device, *self.other_devices])
        rows = [
            ("model", f"{self.name} ({self.family})"),
            *([("origin", self.origin)] if self.origin else []),
            ("parameters", f"{self.parameters:,}"),
            ("blocks", f"{self.blocks} of width {self.width}"),
            ("runs", f"on {devices} in {self.dtype} (stored in {self.stored_dtype})"),
            ("memory", f"{size(self.bytes)}{held}, which {room} the {size(self.free_bytes)} free"),
        ]
        return Table((), rows, self.notices)
