"""Another library's keyword arguments. Each function here takes those that it deals with out of `given`."""

from collections.abc import Mapping
from typing import Any

import torch

from qworkbench.core.errors import SettingError, warn

SPREADING = ("auto", "balanced", "balanced_low_0", "sequential")


def ignore(given: dict[str, Any], usual: Mapping[str, Any]) -> None:
    """Those that change nothing here are named in a notice, unless they are at their usual value."""
    if changed := _changed(given, usual):
        warn([f"These arguments change nothing here: {', '.join(changed)}."])


def refuse(given: dict[str, Any], usual: Mapping[str, Any], remedy: str = "Leave it out.") -> None:
    for name, value in _changed(given, usual).items():
        raise SettingError(f"{name}={repr(value)[:60]} cannot be honoured.", remedy)


def refuse_the_rest(given: Mapping[str, Any], function: str) -> None:
    if given:
        raise SettingError(f"{function} has no use for {', '.join(given)}.", "Check the spelling, or leave it out.")


def device_of(given: dict[str, Any], default: str | None = None) -> Any:
    """From `device` or `device_map`. None is the best device here."""
    device, places = given.pop("device", None), given.pop("device_map", None)
    if device is None and isinstance(places, Mapping):
        if len({str(place) for place in places.values()}) != 1:
            raise SettingError("This device_map does not name one device.", "Give one, or 'auto'.")
        device = next(iter(places.values()))
    elif device is None:
        device = default if places is None else None if places in SPREADING else places
    device = f"cuda:{device}" if isinstance(device, int) else device
    # Other tools' examples name the first GPU as a matter of course.
    if str(device) in ("cuda", "cuda:0") and not torch.cuda.is_available():
        warn([f"There is no CUDA device, so the model runs on the best device here, and not on {device}."])
        return None
    return device


def dtype_of(given: dict[str, Any]) -> Any:
    old, new = given.pop("torch_dtype", None), given.pop("dtype", None)
    return new or old


def _changed(given: dict[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    taken = {name: given.pop(name, None) for name in usual}
    return {
        name: value
        for name, value in taken.items()
        if value is not None and (usual[name] is None or value != usual[name])
    }
