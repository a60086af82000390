"""Tell whether a model is still the one that a study's variants were made from."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

ROWS_AT_ONCE = 1024
# Settings that change what a model computes, and not the shapes of its weights.
_MATTERS = re.compile(r"eps|rope|rotary|sliding_window|hidden_act|activation|heads|softcap|scal|multiplier")


@dataclass(frozen=True)
class Fingerprint:
    weights: str
    settings: Mapping[str, Any]

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Fingerprint":
        """It is the same on any device, and whether or not the weights were widened."""
        digest = hashlib.sha256()
        for _, parameter in sorted(model.named_parameters(), key=lambda item: item[0]):
            for rows in (
                parameter.detach().reshape(-1, parameter.shape[-1] if parameter.dim() else 1).split(ROWS_AT_ONCE)
            ):
                # Sums of integers do not depend on their order, and are far quicker than hashing every value.
                bits = rows.float().contiguous().view(torch.int32) >> 13
                for axis in (0, 1):
                    digest.update(bits.sum(axis, dtype=torch.int32).cpu().numpy().tobytes())
        settings = dict(_flattened(model.config.to_dict(), ""))
        return cls(digest.hexdigest(), {key: value for key, value in settings.items() if _MATTERS.search(key)})

    def difference(self, other: "Fingerprint") -> str | None:
        """Only settings that both have are compared, since transformers adds and renames them."""
        changed = (key for key, value in self.settings.items() if other.settings.get(key, value) != value)
        return "its weights" if self.weights != other.weights else next(changed, None)


def _flattened(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, int | float | str):
            yield f"{prefix}{key}", value
