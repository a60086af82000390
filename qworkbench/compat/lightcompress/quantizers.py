"""The sections `weight`, `act` and `kvcache`, as a recipe's settings."""

from dataclasses import replace
from typing import Any

from qworkbench.compat.lightcompress.sections import REQUIRED, Section
from qworkbench.core.errors import SettingError
from qworkbench.core.files import plain_key
from qworkbench.grids import GRIDS
from qworkbench.grids.common.options import GridOptions, RoundingOptions, check_codes, spelt

FLOATS = {"e4m3": "fp8", "e5m2": "fp8_e5m2", "e2m1": "fp4"}
GRANULARITIES = ("per_tensor", "per_channel", "per_group", "per_token", "per_head", "per_block")
STATIC_RANGES = {"static_minmax": "mean", "static_moving_minmax": "moving", "static_hist": "mse"}
EIGHT_THEN_FOUR = 48
# What the searches here are fixed at.
_FIXED = {"maxshrink": 0.8, "mse_grid": 100, "bins": 2048}


def weight_settings(weight: Section) -> dict[str, Any]:
    """A layer's settings, with `grid_options` not yet spelt out."""
    weight.pass_over("need_pack", "pack_version")  # the save switches choose the layout
    weight.cannot_honour("static", "only activations and the KV cache have static ranges")
    if weight.value("bit", REQUIRED) == EIGHT_THEN_FOUR:
        return _eight_then_four(weight)
    kind = _kind(weight, most=8)
    grid = kind if kind in GRIDS else "int"
    return _grid_settings(weight, grid, GRIDS[grid].bits or weight.count("bit"))


def hqq_options(section: Section, options: GridOptions) -> GridOptions:
    return replace(
        options,
        hqq_norm=section.number("lp_norm", 0.7, most=1),
        hqq_beta=section.number("beta", 10),
        hqq_growth=section.number("kappa", 1.01),
        hqq_rounds=section.count("iters", 20, least=0),
    )


def activation_settings(act: Section, centred: bool) -> tuple[dict[str, Any], str | None]:
    """A layer's settings, and how its range is calibrated if it is static."""
    if not act:
        return {"activations": "float", "static_activations": False}, None
    options = _rounding(act, for_cache=False)
    text = spelt(replace(options, static=None, centred=centred))
    return {"activations": text, "static_activations": bool(options.static)}, options.static


def cache_setting(cache: Section) -> str | None:
    if not cache:
        return None
    options = _rounding(cache, for_cache=True)
    if cache.choice("method", ("Naive", "Kivi"), "Naive") == "Kivi":
        options = replace(options, recent=cache.count("residual_length", 128))
    return spelt(options)


def _grid_settings(weight: Section, grid: str, bits: int) -> dict[str, Any]:
    symmetric = _symmetric(weight, grid != "int")
    granularity, size = _granularity(weight)
    options = GridOptions(codes=_codes(weight, bits, symmetric), float_zeros=_float_zeros(weight, symmetric))
    if granularity == "per_tensor":
        options = replace(options, rows="all")
    elif granularity == "per_head":
        options = replace(options, heads=weight.count("head_num"))
    elif granularity == "per_block":
        size = weight.count("block_size", least=2)
        options = replace(options, rows=size)

    algorithm = plain_key(weight.value("calib_algo", "minmax"))
    if algorithm == "hqq":
        if symmetric:
            weight.refuse("calib_algo", "HQQ fits zero points, so set symmetric: False.")
        options = hqq_options(weight, replace(options, fit="hqq"))
    elif algorithm == "mse":
        options = replace(options, fit="mse")
    elif algorithm not in ("minmax", "learnable"):
        weight.notify(f"{weight.name('calib_algo')} is not one for weights, so minmax is used, as in LightCompress.")
    return {
        "grid": grid,
        "bits": bits,
        "group_size": size or "channel",
        "symmetric": symmetric,
        "grid_options": options,
    }


def _eight_then_four(weight: Section) -> dict[str, Any]:
    first, second = weight.section("bit8", required=True), weight.section("bit4", required=True)
    weight.pass_over("quant_type", "symmetric", "granularity")
    for section in (first, second):
        section.pass_over("scales_bit", "scales_symmetric", "zeros_bit", "zeros_symmetric")
    if not first.switch("symmetric", True) or _granularity(first)[0] != "per_channel":
        raise SettingError(f"{first.path} cannot be honoured as it is.", "Make it symmetric and per_channel.")
    settings, codes = _grid_settings(second, "int", 4), _codes(first, 8, True)
    return settings | {"grid_options": replace(settings["grid_options"], via=codes[1] if codes else 127)}


def _rounding(section: Section, for_cache: bool) -> RoundingOptions:
    kind = _kind(section, most=16)
    symmetric = _symmetric(section, not kind.startswith("int"))
    granularity, size = _granularity(section)
    options = RoundingOptions(
        kind,
        asymmetric=not symmetric,
        codes=_codes(section, section.count("bit"), symmetric) if kind.startswith("int") else None,
        float_zeros=_float_zeros(section, symmetric),
        clip=1.0 if kind == "int4" else None,  # a recipe would clip these, and LightCompress does not
    )
    algorithm = section.choice("calib_algo", ("minmax", "mse", "learnable", *STATIC_RANGES), "minmax")
    if section.switch("static"):
        if granularity != "per_tensor":
            section.refuse("granularity", "static: True fixes one range for the whole tensor, so give per_tensor.")
        return replace(options, static="mse" if algorithm == "mse" else STATIC_RANGES.get(algorithm, "mean"))
    if algorithm in STATIC_RANGES:
        section.notify(f"{section.name('calib_algo')} is for static: True, so each range is found as the model runs.")
    if granularity == "per_block":
        section.refuse("granularity", "Only weights come in blocks. Give per_token, per_group or per_tensor.")
    options = replace(options, fit="mse" if algorithm == "mse" else "minmax")
    if granularity == "per_head" and for_cache:
        section.pass_over("head_num")  # the cache has its heads apart already
        return replace(options, per="head")
    if granularity == "per_head":
        return replace(options, heads=section.count("head_num"))
    if granularity == "per_channel":
        section.notify(f"In {section.path}, per_channel gives each token a scale, as it does in LightCompress.")
    return replace(options, per="tensor" if granularity == "per_tensor" else size or "token")


def _kind(section: Section, most: int) -> str:
    """`bit` says by itself whether it is a float, so `quant_type` only has to agree."""
    bit, declared = section.value("bit", REQUIRED), section.choice("quant_type", ("int-quant", "float-quant"), None)
    if isinstance(bit, str) and plain_key(bit) not in FLOATS:
        section.refuse("bit", f"Give a number from 2 to {most} without quotes, or {', '.join(FLOATS)}.")
    if declared and isinstance(bit, str) != (declared == "float-quant"):
        section.refuse("quant_type", f"That contradicts bit: {bit}. Floats are {', '.join(FLOATS)}.")
    return FLOATS[plain_key(bit)] if isinstance(bit, str) else f"int{section.count('bit', least=2, most=most)}"


def _symmetric(section: Section, is_float: bool) -> bool:
    symmetric = section.switch("symmetric", REQUIRED)
    if is_float and not symmetric:
        section.notify(
            f"Floats have no zero point, so {section.name('symmetric')} is taken to be True, as in LightCompress."
        )
    return symmetric or is_float


def _granularity(section: Section) -> tuple[str, int | None]:
    section.pass_over("ste", "ste_all", "use_qtorch", "qmax_to_tensor", "mse_b_num")
    for key, fixed in _FIXED.items():
        if section.value(key, fixed) != fixed:
            section.refuse(key, f"It is always {fixed} here.")
    granularity = section.choice("granularity", GRANULARITIES)
    if granularity == "per_group":
        if section.value("group_size") == -1:
            section.refuse("group_size", "per_group needs a size. For whole rows, give granularity: per_channel.")
        return granularity, section.count("group_size", least=2)
    if (size := section.value("group_size", -1)) != -1:
        section.notify(
            f"{section.name('group_size')} is {size}, which contradicts granularity: {granularity}. As in "
            "LightCompress, the granularity wins and the size is ignored. For groups, give per_group."
        )
    return granularity, None


def _codes(section: Section, bits: int, symmetric: bool) -> tuple[int, int] | None:
    if "int_range" not in section:
        return None
    ends = section.items("int_range")
    if len(ends) != 2 or any(type(end) is not int for end in ends) or ends[0] >= ends[1]:
        section.refuse("int_range", "Give the least and the greatest code, as in [-7, 7].")
    try:
        check_codes((ends[0], ends[1]), bits, symmetric)
    except SettingError as error:
        section.refuse("int_range", str(error))
    return ends[0], ends[1]


def _float_zeros(section: Section, symmetric: bool) -> bool:
    if symmetric:
        section.pass_over("round_zp")
    return not symmetric and not section.switch("round_zp", True)
