"""How much KL is how bad. docs/scorecard.md has the ladder of real variants that the bands come from."""

from bisect import bisect_right

BANDS = ("nearly identical", "close", "noticeably worse", "damaged", "broken")
EDGES = (0.02, 0.1, 0.25, 1.0)  # each band reaches up to its edge
DAMAGED, BROKEN = BANDS.index("damaged"), BANDS.index("broken")
STANDS_OUT = 2.0  # a kind of text, or a part of a long one, with so many times the KL of the rest


def band_of(kl: float) -> int:
    return bisect_right(EDGES, kl)
