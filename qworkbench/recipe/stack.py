"""The methods, and how they stack. A recipe's method is one name, or several joined by "+"."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from qworkbench.core.errors import SettingError, choices

# A stack has at most one method in each role, and they run in this order. With no solver, it is "rtn".
ROLES = ("rotation", "scaling", "range", "solver", "descent", "tuning")


@dataclass(frozen=True)
class Method:
    """`settings` are the recipe's settings that it reads, with their defaults."""

    role: str
    summary: str
    calibrated: bool = True
    settings: Mapping[str, Any] = field(default_factory=dict)


METHODS = {
    "corrected": Method(
        "solver",
        "GPTQ aimed at the original model's outputs, so each layer cancels the error before it",
        settings={"act_order": True, "damping": 0.1, "ridge": 0.4},
    ),
    "guided": Method(
        "solver",
        "The corrected method, with each error weighed by the harm that it does to the model's predictions",
        settings={"act_order": True, "damping": 0.1, "ridge": 0.4, "output_damping": 0.5, "own_tokens": 0, "seed": 0},
    ),
    "gptq": Method(
        "solver",
        "Round column by column, and let later columns make up for the error",
        settings={"act_order": True, "damping": 0.01, "static_groups": True},
    ),
    "rtn": Method("solver", "Round each weight to the nearest level", calibrated=False),
    "own": Method("solver", "A function of yours, given as study.quantize(recipe, solver=...)"),
    "float": Method("solver", "Round nothing, to see what a transform does by itself", calibrated=False),
    "quarot": Method(
        "rotation",
        "Rotate the residual stream, which spreads outliers over all channels",
        calibrated=False,
        settings={"rotation": "hadamard", "online_rotations": False, "seed": 0},
    ),
    "awq": Method(
        "scaling",
        "Scale up the weights that meet large activations, so they are rounded more finely",
        settings={
            "awq_scales": "activations",
            "scale_shared_values": True,
            "awq_clip": "clamp",
            "mirrored_clip": False,
        },
    ),
    "smoothquant": Method("scaling", "Move the activations' outliers into the weights", settings={"smoothing": 0.5}),
    "clip": Method("range", "Search for each group's range, clipping its largest weights where that pays"),
    "hqq": Method("range", "Fit a fractional zero point to each group, from the weights alone", calibrated=False),
    "descent": Method(
        "descent",
        "Revisit each code and scale in turn, and keep any change that helps",
        settings={"sweeps": 2, "damping": 0.01},
    ),
    "omniquant": Method(
        "tuning",
        "Learn clipping and channel scales by gradient descent on each block's output",
        settings={
            "steps": 200,
            "learning_rate": 0.01,
            "learn_clipping": True,
            "learn_scales": True,
            "scale_rate": 0.5,
            "weight_decay": 0.0,
            "augmented_loss": False,
            "awq_clip": "none",
            "seed": 0,
        },
    ),
    "autoround": Method(
        "tuning",
        "Learn whether to round each weight up or down, from each block's output",
        settings={"steps": 200, "learning_rate": 0.005, "seed": 0},
    ),
}

# The solvers that aim at the original model's outputs.
CORRECTING = ("corrected", "guided")

# (this, cannot be stacked with these, because)
_CLASHES = [
    *((solver, ("clip", "hqq"), "it searches for its own ranges") for solver in CORRECTING),
    ("float", ("clip", "hqq", "descent", "omniquant", "autoround"), "it rounds nothing"),
    ("hqq", ("omniquant", "autoround"), "its zero points would be thrown away"),
    ("omniquant", ("gptq", "own", *CORRECTING, "descent"), "it ends by rounding to nearest"),
]


def parse_stack(method: object) -> dict[str, str]:
    """The method for each role that is filled, in the order in which they run."""
    named: dict[str, str] = {}
    for name in [part.strip().lower() for part in method.split("+")] if isinstance(method, str) else [str(method)]:
        if name not in METHODS:
            raise SettingError(f"There is no method {name!r}.", choices(name, METHODS))
        if (role := METHODS[name].role) in named:
            raise SettingError(f"{named[role]!r} and {name!r} do the same job.", "Choose one of them.")
        named[role] = name
    for name, others, reason in _CLASHES:
        for other in others:
            if {name, other} <= set(named.values()):
                raise SettingError(f"{name!r} cannot be stacked with {other!r}: {reason}.", "Leave one out.")
    if named == {"solver": "float"}:
        raise SettingError("By itself, 'float' changes nothing.", "Put a transform first, as in 'awq+float'.")
    named.setdefault("solver", "rtn")
    return {role: named[role] for role in ROLES if role in named}


def stack_name(stack: Mapping[str, str]) -> str:
    names = list(stack.values())
    return "+".join(name for name in names if name != "rtn" or len(names) == 1)


def stack_settings(stack: Mapping[str, str]) -> dict[str, Any]:
    """The settings that a stack reads, with their defaults. Where two methods share one, the first's stands."""
    settings: dict[str, Any] = {}
    for name in stack.values():
        settings = dict(METHODS[name].settings) | settings
    if "range" in stack or stack["solver"] in (*CORRECTING, "float"):
        for name in ("awq_clip", "mirrored_clip"):  # the ranges are chosen by another, or not at all
            settings.pop(name, None)
    return settings
