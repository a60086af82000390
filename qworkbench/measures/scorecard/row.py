"""One variant's row of the scorecard."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from qworkbench.core.record import stored
from qworkbench.measures.common.statistics import Estimate, formatted
from qworkbench.measures.scorecard.behaviour import CHECKS, Check
from qworkbench.measures.scorecard.long_context import LongContext
from qworkbench.measures.scorecard.passages import Column

if TYPE_CHECKING:
    from qworkbench.measures.tasks import TaskScore

# As each kind of text is called in a sentence. The last two are the user's own.
KINDS = {
    "prose": "prose",
    "code": "code",
    "mathematics": "mathematics",
    "languages": "other languages",
    "chat": "chat",
    "text": "your text",
    "prompts": "your prompts",
}
OWN_KINDS = ("text", "prompts")
LONG, RECALL = "long_context", "recall"
BEHAVIOURS = {LONG: "KL along a long text", RECALL: "facts recalled", **CHECKS}


@stored("ScorecardRow")
@dataclass(frozen=True, eq=False)
class Row:
    """All that the scorecard found of one variant.

    bytes: of its weight files if it was loaded from any, and otherwise of its tensors as a checkpoint holds them.
    bits_per_weight: those bytes over all the original's parameters, the embeddings among them.
    calibrated: whether its method read a calibration; None if another tool made it.
    fitted: whether its grids were chosen to fit a size.
    columns: by kind of text, as in "code". "chat" is the original's own replies.
    speed: tokens a second as it decodes here, which is not its speed in another runtime.
    checks: on its replies, by "json", "tools", "no_loop" and "stop".
    ends: of the replies that the original ended, how many there are, and at how many the variant would not stop.
    lost_stops: stop tokens that end the original's replies, and that the variant's settings do not list.
    same_template: whether its own tokenizer and chat template write a prompt as the original's do.
    tasks: its paired results on lm-eval's tasks.
    failure: why it could not be scored, such as a NaN.
    settings: a hash of what, beside its weights, decides these figures.
    """

    bytes: int
    bits_per_weight: float
    calibrated: bool | None = None
    fitted: bool = False
    columns: Mapping[str, Column] = field(default_factory=dict)
    speed: Estimate | None = None
    long_context: LongContext | None = None
    checks: Mapping[str, Check] = field(default_factory=dict)
    ends: tuple[int, int] = (0, 0)
    lost_stops: tuple[str, ...] = ()
    same_template: bool = True
    tasks: tuple["TaskScore", ...] = ()
    failure: str = ""
    finished: bool = False
    settings: str = ""

    @property
    def kl(self) -> dict[str, float]:
        """The mean KL on each kind of text."""
        return {kind: column.kl.value for kind, column in self.columns.items()}

    @property
    def worst_kind(self) -> str | None:
        """The kind of text with the highest KL."""
        return max(self.kl, key=self.kl.__getitem__, default=None)

    @property
    def behaviour(self) -> dict[str, tuple[str, str]]:
        """Long context and each check on replies, as a figure and the small print that goes with it."""
        cells = {}
        if long := self.long_context:
            first, *_, last = long.by_position.values()
            cells[LONG] = " → ".join(formatted(each.value, "#.2g") for each in (first, last)), f"{long.tokens:,} tokens"
            known, lost = sum(each.known for each in long.recalls), sum(each.lost for each in long.recalls)
            cells |= {RECALL: (f"{known - lost} of {len(long.recalls)}", f"original {known}")} if long.recalls else {}
        for name, check in self.checks.items():
            cells[name] = f"{check.passed} of {len(check.attempts)}", f"original {check.original_passed}"
        return cells

    @cached_property
    def overall(self) -> Column | None:
        """The passages of all kinds together."""
        passages = tuple(passage for column in self.columns.values() for passage in column.passages)
        return Column(passages) if passages else None
