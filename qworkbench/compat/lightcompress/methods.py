"""The seven methods, each with its keys of `special`, as a recipe's settings."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qworkbench.compat.lightcompress.quantizers import hqq_options
from qworkbench.compat.lightcompress.sections import REQUIRED, Section, is_placeholder
from qworkbench.core.errors import SettingError
from qworkbench.core.files import expanded

# For each kind of AWQ's findings: the switch that saves it, and the key with its folder.
FINDINGS = {"scales": ("save_scale", "scale_path"), "clips": ("save_clip", "clip_path")}


@dataclass
class Reading:
    """What a method is told, and what it makes of its keys besides the recipe's `settings`.

    layers: the grid's settings: the recipe's own, and then those of each override. A method may change them.
    float_columns: OWQ's count for each layer of a block.
    findings: the folder in which each kind is to be saved.
    """

    special: Section
    layers: list[dict[str, Any]]
    rounds_activations: bool
    batches: int
    seed: int
    settings: dict[str, Any] = field(default_factory=dict)
    centred: bool = False
    float_columns: list[int] = field(default_factory=list)
    findings: dict[str, str | None] = field(default_factory=dict)


def _rtn(reading: Reading) -> None:
    reading.settings = {"method": "rtn"}


def _smoothquant(reading: Reading) -> None:
    reading.settings = {"method": "smoothquant", "smoothing": reading.special.number("alpha", 0.5, most=1)}


def _awq(reading: Reading) -> None:
    special, settings = reading.special, reading.settings
    settings |= {"method": "awq", "awq_scales": "none", "awq_clip": "none"}
    special.pass_over("awq_bs", "save_mem")
    if special.switch("trans", True):
        both = special.choice("trans_version", ("v1", "v2"), "v2") == "v1"
        settings["awq_scales"] = "both" if both else "activations"
        settings["scale_shared_values"] = special.switch("do_gqa_trans")
    else:
        special.pass_over("trans_version", "do_gqa_trans")
    if special.switch("weight_clip"):
        settings["awq_clip"] = "clamp" if special.choice("clip_version", ("v1", "v2"), "v1") == "v1" else "range"
        # Left out, it follows the weights. A symmetric grid has only one range, whichever way it is clipped.
        if not all(layer["symmetric"] for layer in reading.layers):
            settings["mirrored_clip"] = special.switch("clip_sym")
        elif not special.switch("clip_sym", True):
            special.pass_over("clip_sym")
    else:
        special.pass_over("clip_version", "clip_sym")
    for (kind, (switch, folder)), setting in zip(FINDINGS.items(), ("awq_scales", "awq_clip"), strict=True):
        if not special.switch(switch):
            special.pass_over(folder)
        elif settings[setting] == "none":
            special.refuse(switch, f"No {kind} are searched for. Set {'trans' if kind == 'scales' else 'weight_clip'}.")
        else:
            reading.findings[kind] = special.text(folder)


def _gptq(reading: Reading) -> None:
    special = reading.special
    special.pass_over("blocksize", "chunk_num")
    act_order, static = special.switch("actorder", True), special.switch("static_groups")
    if special.switch("owq"):
        reading.float_columns = special.items("n_outs", REQUIRED)
        if not all(type(count) is int and count >= 0 for count in reading.float_columns):
            special.refuse("n_outs", "Give a count of columns for each layer of a block.")
        if act_order or static:
            special.notify("owq has an order of its own, so actorder and static_groups are off, as in LightCompress.")
        act_order = static = False
    else:
        special.pass_over("n_outs")
    reading.settings = {"method": "gptq", "act_order": act_order, "damping": special.number("percdamp", 0.01)}
    if any(layer["group_size"] != "channel" for layer in reading.layers):
        reading.settings["static_groups"] = static
    else:
        special.pass_over("static_groups")


def _hqq(reading: Reading) -> None:
    special = reading.special
    reading.settings, down = {"method": "hqq"}, special.count("axis", 0, least=0, most=1) == 0
    for layer in reading.layers:
        if layer["symmetric"]:
            raise SettingError("HQQ fits zero points, and symmetric weights have none.", "Set symmetric: False.")
        if not layer["grid_options"].float_zeros:
            special.notify("HQQ's zero points are fractions, so round_zp is taken to be False.")
        if layer["grid_options"].fit == "mse":
            raise SettingError("calib_algo: mse cannot be honoured under HQQ.", "Take it out of the config.")
        options = replace(hqq_options(special, layer["grid_options"]), float_zeros=False, fit="minmax")
        if down:
            options = replace(options, down="all" if layer["group_size"] == "channel" else layer["group_size"])
            layer["group_size"] = "channel"
        layer["grid_options"] = options


def _quarot(reading: Reading) -> None:
    special = reading.special
    special.pass_over("fp32_had")
    reading.settings = {
        "method": "quarot",
        "rotation": special.choice("rotate_mode", ("hadamard", "random"), "hadamard"),
        "online_rotations": special.switch("online_rotate"),
        "seed": reading.seed,
    }


def add_online_rotations(reading: Reading) -> None:
    """The step after a Quarot may ask for these too, since no float checkpoint holds them."""
    special = reading.special
    special.pass_over("fp32_had")
    if special.switch("online_rotate"):
        if reading.findings:
            special.refuse("online_rotate", "Scales and clips cannot be saved from a rotated model. Leave one out.")
        special.notify("online_rotate comes with all of Quarot here, so the residual stream is rotated (again) too.")
        method = f"quarot+{reading.settings['method']}"
        reading.settings |= {"method": method, "online_rotations": True, "seed": reading.seed}


def _omniquant(reading: Reading) -> None:
    special = reading.special
    special.pass_over("deactive_amp", "smooth_up_down")
    clips, scales, epochs = special.switch("lwc", True), special.switch("let"), special.count("epochs", 20, least=0)
    settings = reading.settings = _starting_point(reading, clips, scales)
    if not epochs:
        if settings["method"] == "smoothquant" and settings["awq_clip"] != "none":
            special.refuse("epochs", "With let and search_clip_init, give 1 or more.")
        special.pass_over("lwc_lr", "let_lr", "wd", "aug_loss")
        if settings["method"] == "smoothquant":
            del settings["awq_clip"]
        elif settings["method"] == "rtn":
            settings |= {"method": "awq", "awq_scales": "none"}
        return
    if not (clips or scales):
        special.refuse("lwc", "With let off as well, there is nothing to learn.")
    special.pass_over(*(key for key, used in (("lwc_lr", clips), ("let_lr", scales)) if not used))
    scale_rate = special.number("let_lr", 0.005)
    rate = (special.number("lwc_lr", 0.01) if clips else scale_rate) or special.refuse("lwc_lr", "Give more than 0.")
    settings |= {
        "method": f"{settings['method']}+omniquant",
        "steps": epochs * reading.batches,
        "learning_rate": rate,
        "learn_clipping": clips,
        "learn_scales": scales,
        "scale_rate": scale_rate / rate if scales else None,
        "weight_decay": special.number("wd", 0),
        "augmented_loss": special.switch("aug_loss"),
        "seed": reading.seed,
    }


def _starting_point(reading: Reading, clips: bool, scales: bool) -> dict[str, Any]:
    """The scales and the clipping that OmniQuant sets out from."""
    special, settings = reading.special, dict[str, Any](method="rtn", awq_clip="none")
    if clips and special.switch("search_clip_init"):
        settings["awq_clip"] = _saved(special, "clips") if special.switch("load_clip") else "range"
    else:
        special.pass_over("search_clip_init", "load_clip")
    if settings["awq_clip"] in ("none", "range"):
        special.pass_over("clip_path")
    if not scales:
        special.pass_over("alpha", "use_shift", "search_scale_init", "scale_path")
        return settings
    reading.centred = special.switch("use_shift") and reading.rounds_activations
    if reading.centred:
        special.notify(
            "use_shift centres each channel as its input is rounded. The shifts are calibrated, not learned."
        )
    elif special.switch("use_shift"):
        special.pass_over("use_shift")  # shifts serve only the rounding of activations
    if special.switch("search_scale_init"):
        special.pass_over("alpha")
        return settings | {"method": "awq", "awq_scales": _saved(special, "scales")}
    special.pass_over("scale_path")
    return settings | {"method": "smoothquant", "smoothing": special.number("alpha", 0.5, most=1)}


def findings_file(folder: str | Path, kind: str) -> Path:
    return expanded(folder) / f"{kind}.safetensors"


def _saved(special: Section, kind: str) -> str:
    switch, key = FINDINGS[kind]
    folder = special.text(key, REQUIRED)
    if is_placeholder(folder) or not (path := findings_file(folder, kind)).is_file():
        special.refuse(
            key,
            f"It has no {kind}.safetensors. Run the Awq step here with {switch}: True, and name that folder. "
            f"LightCompress's own {kind}.pth is a pickle, which is never opened.",
        )
    return str(path)


METHODS: dict[str, Callable[[Reading], None]] = {
    "RTN": _rtn,
    "GPTQ": _gptq,
    "Awq": _awq,
    "SmoothQuant": _smoothquant,
    "HQQ": _hqq,
    "Quarot": _quarot,
    "OmniQuant": _omniquant,
}
