"""Put many prompts to the original and its variants, and note where each answer leaves the original's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from statistics import median
from typing import TYPE_CHECKING
from zlib import crc32

from qworkbench.core.csv_files import Records
from qworkbench.core.display import ByVariant, Plotted, Table
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.core.record import stored
from qworkbench.data.prompts import read_prompts
from qworkbench.inference.chat import begin_reply, converse
from qworkbench.inference.generation import Sampling
from qworkbench.inference.prompts import as_chat
from qworkbench.measures.common.measure import BAR, measure
from qworkbench.measures.plots.marks import curve
from qworkbench.measures.plots.theme import Figure, Sheet, label, line

if TYPE_CHECKING:
    from qworkbench.study import Study
    from qworkbench.study.variant import Variant


@stored("Partings")
@dataclass(frozen=True, repr=False, eq=False)
class Partings(Plotted, ByVariant[tuple[int | None, ...]]):
    """For each variant and prompt, how many tokens its answer shares with the original's; None if all of them."""

    prompts: tuple[str, ...]
    max_new_tokens: int
    notices: tuple[str, ...] = ()

    def table(self) -> Table:
        rows = []
        for name, places in self.items():
            parted = [place for place in places if place is not None]
            rows.append((name, f"{len(parted)} of {len(places)}", f"{median(parted):g} tokens" if parted else ""))
        note = f"Likeliest answers of up to {self.max_new_tokens} tokens, beside the original's."
        return Table(("model", "answers that part", "median start in common"), rows, [note, *self.notices])

    def records(self) -> Records:
        rows = [(name, *pair) for name, places in self.items() for pair in zip(self.prompts, places, strict=True)]
        return [("model", "prompt", "tokens_in_common"), *rows]

    @property
    def protocol(self) -> str:
        """What results must share to be compared: the prompts, and the most tokens of a reply."""
        digest = crc32(ascii(self.prompts).encode())
        return f"{len(self.prompts)} prompts (hash {digest:08x}), {self.max_new_tokens} tokens"

    def figure(self) -> Figure:
        sheet, lengths = Sheet([200]), list(range(self.max_new_tokens + 1))
        curves = [
            curve(
                lengths,
                [sum(place is None or place >= length for place in places) / len(places) for length in lengths],
                "%{y:.0%} after %{x} tokens",
                {**line(self.colours[name]), "shape": "hv"},
                name=label(name),
            )
            for name, places in self.items()
        ]
        sheet.chart(
            f"<b>Answers that still match the original's</b>, of {len(self.prompts)}",
            curves,
            x={"title": "tokens written"},
            y={"tickformat": ".0%", "range": (-0.02, 1.02)},
        )
        return sheet.figure(showlegend=True)


@measure("Where answers part", order=8, needs_variant=True, reused=True)
def partings(
    study: "Study",
    *variants: "Variant | str",
    prompts: Sequence[str] | str | PathLike[str] | None = None,
    max_new_tokens: int = 48,
    progress: OnProgress = BAR,
) -> Partings:
    """How often and how soon each variant's answers leave the original's. A file has one prompt on each line."""
    (asked, notices), sampling, chosen = read_prompts(prompts), Sampling(max_new_tokens), study.chosen(variants)
    for prompt in asked:  # one that is too long should stop us now
        begin_reply(study.original, as_chat(prompt))
    result = Partings({}, {}, tuple(asked), sampling.max_new_tokens, tuple(notices))
    known = study.known("partings", lambda earlier: earlier.protocol == result.protocol, chosen)
    places: dict[str, tuple[int | None, ...]] = {name: () for name in chosen if name not in known}
    for done, prompt in enumerate(asked if places else ()):

        def tick(event: Progress, done: int = done) -> None:
            progress(Progress("Answering", done + event.done / event.total, len(asked), "prompts"))

        replies = converse(study.models([*places]), prompt, None, sampling, study.colours, tick)
        result = replace(result, notices=tuple(dict.fromkeys([*result.notices, *replies.notices])))
        places = {name: (*own, replies.first_difference(name)) for name, own in places.items()}
    return result.with_entries({name: (known | places)[name] for name in chosen}, study.colours)
