"""Whose error matters: each layer's and each block's share in a variant's KL."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from qworkbench.core.csv_files import Records
from qworkbench.core.display import OfVariant, Table
from qworkbench.core.errors import SettingError
from qworkbench.core.record import stored
from qworkbench.results.perplexity import Protocol

LISTED = 8


@stored("Sensitivity")
@dataclass(frozen=True, repr=False, eq=False)
class Sensitivity(OfVariant):
    """KL from the original, in nats a token. `only` and `all_but` have what was measured, by layer or block name.

    estimate, block_estimate: for every layer and block, the KL with only it quantized, from one backward pass.
    only: the original, with only this taken from the variant.
    all_but: the variant, with only this restored. `whole` is the variant as it is, once anything is measured.
    """

    blocks: tuple[Mapping[str, str], ...]
    estimate: Mapping[str, float]
    block_estimate: Mapping[str, float]
    only: Mapping[str, float]
    all_but: Mapping[str, float]
    whole: float | None
    protocol: Protocol
    notices: tuple[str, ...] = ()

    def agreement(self, of: str = "layers") -> float | None:
        """The rank correlation of estimate and measurement, over the measured "layers" or "blocks". It needs three."""
        if of not in ("layers", "blocks"):
            raise SettingError(f"There is no agreement of {of!r}.", "Give 'layers' or 'blocks'.")
        estimates = self.estimate if of == "layers" else self.block_estimate
        pairs = np.array([(value, self.only[name]) for name, value in estimates.items() if name in self.only])
        if len(pairs) < 3 or (np.ptp(pairs, axis=0) == 0).any():
            return None
        # Equal values share the mean of their ranks.
        ranks = [(column[:, None] > column).sum(1) + (column[:, None] == column).sum(1) / 2 for column in pairs.T]
        return float(np.corrcoef(ranks)[0, 1])

    def table(self) -> Table:
        def known(value: float | None) -> str:
            return "–" if value is None else f"{value:#.3g}"

        worst = sorted(self.estimate, key=self.estimate.__getitem__, reverse=True)[:LISTED]
        rows = [
            (name, *map(known, (self.estimate[name], self.only.get(name), self.all_but.get(name)))) for name in worst
        ]
        notes = [f"The layers of {self.variant} that matter most, by KL on {self.protocol}."]
        if self.whole is not None:
            notes.append(f"With every layer quantized, KL is {self.whole:.4f}.")
        for kind in ("layers", "blocks"):
            if (agreement := self.agreement(kind)) is not None:
                notes.append(f"Over the measured {kind}, the estimate's rank correlation is {agreement:.2f}.")
        return Table(("layer", "estimate", "only this", "all but this"), rows, [*notes, *self.notices])

    def records(self) -> Records:
        estimates = {**self.estimate, **self.block_estimate}
        rows = [(name, value, self.only.get(name), self.all_but.get(name)) for name, value in estimates.items()]
        return [("layer or block", "estimate", "only", "all_but"), *rows]
