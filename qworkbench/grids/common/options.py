"""The finer points of a grid or of a simulated rounding. Each is a few words joined by "+", as in "int8+asymmetric".

Few recipes need them, so they share one setting each. docs/methods.md lists the words.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import lru_cache, partial
from typing import Any

from qworkbench.core.errors import SettingError, choices, real_number, whole_number

FLOAT_KINDS = ("fp8", "fp8_e5m2", "fp4")
KINDS = (*(f"int{bits}" for bits in range(2, 17)), *FLOAT_KINDS)
ZERO_FIT = "hqq"  # the way of fitting a range that gives fractional zero points
STATIC_RANGES = ("max", "mean", "moving", "mse")


@dataclass(frozen=True)
class GridOptions:
    """rows, heads: how many rows share each scale ("all", or a number); or into how many heads they are parted.

    down: groups run down the columns, this many weights to each, or "all".
    codes: the least and the greatest code, in place of all that the bits allow.
    fit: how a group's range is found: "minmax", "mse" or "hqq".
    via: the weights are first rounded to the integers from −via to via, with a scale for each row.
    float_columns: how many of the columns with the largest inputs GPTQ leaves unrounded.
    """

    rows: int | str = 1
    heads: int | None = None
    down: int | str | None = None
    codes: tuple[int, int] | None = None
    float_zeros: bool = False
    fit: str = "minmax"
    via: int | None = None
    float_columns: int = 0
    hqq_norm: float = 0.7
    hqq_beta: float = 10.0
    hqq_growth: float = 1.0
    hqq_rounds: int = 20


@dataclass(frozen=True)
class RoundingOptions:
    """per: what shares a scale: a "token", a "head", the whole "tensor", or this many neighbouring channels.

    heads: a token's channels are parted into this many groups.
    centred: each channel is rounded about the middle of its calibrated range.
    static: for the KV cache, how its one range is calibrated.
    recent: keys and values stay exact until this many have gathered.
    """

    kind: str
    asymmetric: bool = False
    per: int | str = "token"
    heads: int | None = None
    codes: tuple[int, int] | None = None
    float_zeros: bool = False
    fit: str = "minmax"
    clip: float | None = None
    centred: bool = False
    static: str | None = None
    recent: int = 0


Check = Callable[[str, Any], Any]


def _word(*words: str, or_count: bool = False) -> Check:
    def check(name: str, value: Any) -> Any:
        if or_count and type(value) is int:
            return whole_number(name, value, 1)
        if value not in words:
            raise SettingError(f"{name} cannot be {value!r}.", f"Give {', '.join(words)}{or_count * ' or a number'}.")
        return value

    return check


def _flag(name: str, value: Any) -> bool:
    if value is not True:
        raise SettingError(f"{name} takes no value.", f"Write {name} alone, or leave it out.")
    return True


def _codes(name: str, value: Any) -> tuple[int, int]:
    bounds = [_typed(bound) for bound in str(value).split(":")]
    if len(bounds) != 2 or any(type(bound) is not int for bound in bounds) or bounds[0] >= bounds[1]:
        raise SettingError(f"codes cannot be {value!r}.", "Give the least and the greatest, as in codes=-7:7.")
    return bounds[0], bounds[1]


_COUNT = partial(whole_number, least=1)
_SHARED: Mapping[str, Check] = {"heads": _COUNT, "codes": _codes, "float_zeros": _flag}
_GRID: Mapping[str, Check] = {
    **_SHARED,
    **dict.fromkeys(["rows", "down"], _word("all", or_count=True)),
    "fit": _word("minmax", "mse", ZERO_FIT),
    "via": _COUNT,
    **dict.fromkeys(["float_columns", "hqq_rounds"], partial(whole_number, least=0)),
    "hqq_norm": partial(real_number, least=0, most=1),
    **dict.fromkeys(["hqq_beta", "hqq_growth"], partial(real_number, least=1e-6)),
}
_ROUNDING: Mapping[str, Check] = {
    **_SHARED,
    "asymmetric": _flag,
    "fit": _word("minmax", "mse"),
    "clip": partial(real_number, least=0.01, most=1),
}
_OWN: Mapping[str, Mapping[str, Check]] = {
    "activations": {"per": _word("token", "tensor", or_count=True), "centred": _flag},
    "kv_cache": {
        "per": _word("token", "head", "tensor", or_count=True),
        "static": _word(*STATIC_RANGES),
        "recent": _COUNT,
    },
}


@lru_cache(maxsize=256)
def grid_options(text: str | None) -> GridOptions:
    options = GridOptions(**_read("grid_options", (text or "").split("+"), _GRID))
    if options.heads and options.rows != 1:
        raise SettingError("heads and rows both say which rows share a scale.", "Leave one out.")
    return options


@lru_cache(maxsize=256)
def rounding_options(name: str, text: str) -> RoundingOptions:
    """`name` is "activations" or "kv_cache"."""
    kind, *words = (word.strip() for word in text.split("+"))
    if kind not in KINDS:
        raise SettingError(f"{name} cannot be {kind!r}.", f"Give int2 to int16, or {', '.join(FLOAT_KINDS)}.")
    options = RoundingOptions(kind, **_read(name, words, {**_ROUNDING, **_OWN[name]}))
    if kind in FLOAT_KINDS and (options.asymmetric or options.codes):
        raise SettingError(f"{kind} has no zero point, and no codes to choose among.", "Use integers, such as int8.")
    if options.float_zeros and not options.asymmetric:
        raise SettingError(f"A symmetric rounding of {name} has no zero points.", "Add asymmetric.")
    if options.heads and options.per != "token":
        raise SettingError("heads and per both say which values share a scale.", "Leave one out.")
    if options.static:
        check_static(name, options)
    if options.codes:
        check_codes(options.codes, int(kind[3:]), not options.asymmetric)
    return options


def check_static(name: str, options: RoundingOptions) -> None:
    if options.per not in ("token", "tensor") or options.heads or options.fit != "minmax":
        raise SettingError(f"Static {name} have one calibrated range in each layer.", "Leave out per, heads and fit.")


def check_codes(codes: tuple[int, int], bits: int, symmetric: bool) -> None:
    (least, most), half = codes, 2 ** (bits - 1)
    if not (-half <= least <= 0 < most < half if symmetric else most - least < 2 * half):
        remedy = f"Include 0, and stay within {-half} and {half - 1}." if symmetric else f"Use {2 * half} or fewer."
        raise SettingError(f"The codes {least} to {most} do not fit {bits} bits.", remedy)


def spelt(options: GridOptions | RoundingOptions) -> str:
    """The one spelling of these options."""
    words = []
    for item in fields(options):
        if (value := getattr(options, item.name)) != item.default:
            text = ":".join(map(str, value)) if isinstance(value, tuple) else str(value).replace("+", "")
            words.append(text if item.name == "kind" else item.name if value is True else f"{item.name}={text}")
    return "+".join(words)


def _read(setting: str, words: list[str], checks: Mapping[str, Check]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for word in filter(str.strip, words):
        name, equals, value = (part.strip() for part in word.partition("="))
        if name not in checks:
            raise SettingError(f"{setting} has no option {name!r}.", choices(name, checks))
        if name in found:
            raise SettingError(f"{setting} gives {name} twice.", "Keep one of them.")
        found[name] = checks[name](name, _typed(value) if equals else True)
    return found


def _typed(text: str) -> Any:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text
