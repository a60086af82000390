"""ipex-llm's all-in-one benchmark: its `config.yaml` in, and its CSV out."""

import csv
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qworkbench.compat.low_bit import FLOATS, recipe_for
from qworkbench.compat.recipe_fit import rounded_at_load
from qworkbench.core.errors import SettingError, choices
from qworkbench.core.files import decode, expanded, read_bytes, read_yaml
from qworkbench.core.progress import silent
from qworkbench.hardware.devices import pick_device
from qworkbench.measures.common.workloads import DEFAULT_PAIR, Workload
from qworkbench.measures.speed import Timing
from qworkbench.models.loaded import LoadedModel
from qworkbench.recipe.settings import check_keys
from qworkbench.study import Study

DEFAULTS: Mapping[str, Any] = {
    "repo_id": [],
    "local_model_hub": "",
    "warm_up": 1,
    "num_trials": 3,
    "num_beams": 1,
    "low_bit": "sym_int4",
    "batch_size": 1,
    "in_out_pairs": [DEFAULT_PAIR],
    "test_api": ["transformer_int4"],
    "exclude": [],
}
# Keys that change nothing here, each with the value at which there is nothing to say of that.
IGNORED = {
    "cpu_embedding": False,
    "streaming": False,
    "optimize_model": True,
    "use_fp16_torch_dtype": True,
    "task": "continuation",
    "transpose_value_cache": True,
    "npu_group_size": 0,
}
# A name chooses the device and the dtype. These choose the grid too, whatever low_bit says.
FIXED_APIS = {
    **dict.fromkeys(["pytorch_autocast_bf16", "transformer_autocast_bf16", "bigdl_ipex_bf16"], "bf16"),
    "bigdl_fp16_gpu": "fp16",
    "bigdl_ipex_int4": "sym_int4",
    "bigdl_ipex_int8": "sym_int8",
}
APIS = [
    *("transformer_int4", "native_int4", "optimize_model", "optimize_model_gpu"),
    *(f"transformer_int4{half}_gpu{system}" for half in ("", "_fp16") for system in ("", "_win")),
    *FIXED_APIS,
]
COLUMNS = (
    *("", "model", "1st token avg latency (ms)", "2+ avg latency (ms/token)", "encoder time (ms)"),
    *("input/output tokens", "batch_size", "actual input/output tokens", "num_beams", "low_bit", "cpu_embedding"),
    *("model loading time (s)", "peak mem (GB)", "streaming", "use_fp16_torch_dtype", "npu_group_size"),
)


@dataclass(frozen=True)
class Config:
    """`settings` has every key of DEFAULTS."""

    path: Path
    settings: Mapping[str, Any]
    notices: tuple[str, ...]

    @classmethod
    def read(cls, path: Path) -> "Config":
        given = read_yaml(path, [*DEFAULTS, *IGNORED])
        if not isinstance(given, dict):
            raise SettingError(f"{path} does not hold settings.", "Give ipex-llm's all-in-one config.yaml.")
        check_keys(given, [*DEFAULTS, *IGNORED], str(path))
        given = {key: value for key, value in given.items() if value is not None}
        settings = {key: given.get(key, default) for key, default in DEFAULTS.items()}
        for key in ("repo_id", "test_api", "exclude"):
            settings[key] = names = settings[key] if isinstance(settings[key], list) else [settings[key]]
            if not all(isinstance(name, str) for name in names) or (key == "test_api" and not names):
                raise SettingError(f"In {path}, {key} cannot be {given[key]!r}.", "Give a list of names, in quotes.")
        for api in settings["test_api"]:
            if api not in APIS:
                raise SettingError(f"The test_api {api!r} has no counterpart here.", choices(api, APIS))
        for rule in settings["exclude"]:
            if not (1 <= len(numbers := rule.split(":")[1:]) <= 2 and all(map(str.isdecimal, numbers))):
                raise SettingError(f"In {path}, exclude cannot have {rule!r}.", "Write 'model:input[:batch]'.")
        recipe_for(settings["low_bit"])
        notices = []
        if unused := [key for key, usual in IGNORED.items() if given.get(key, usual) != usual]:
            notices.append(f"These keys of {path.name} change nothing here: {', '.join(unused)}.")
        return cls(path, settings, tuple(notices))

    def models(self) -> dict[str, str]:
        """Where each model is, by its id."""
        hub, ids = str(self.settings["local_model_hub"]), self.settings["repo_id"]
        if not ids:
            raise SettingError(f"{self.path} lists no repo_id.", "Add one, or name a model after the config.")
        if hub and not expanded(hub).is_dir():
            raise SettingError(
                f"local_model_hub is {hub!r}, which is no folder.",
                "Give your models' folder, leave it empty to use the hub, or name a model after the config.",
            )
        return {name: str(expanded(hub).resolve() / name.split("/")[-1]) if hub else name for name in ids}

    def excludes(self, model: str, workload: Workload) -> bool:
        short = f"{model}:{workload.prompt_tokens}"
        return bool({short, f"{short}:{workload.batch_size}"} & {*self.settings["exclude"]})

    def low_bit(self, api: str, dtype: str | None = None) -> str:
        """The grid; or for a float model its dtype, which `dtype` overrides."""
        name = FIXED_APIS.get(api, self.settings["low_bit"])
        return dtype if name in FLOATS and dtype not in (None, "auto", FLOATS[name]) and dtype else name

    def device(self, api: str) -> str:
        device = pick_device() if "_gpu" in api else pick_device("cpu")
        if "_gpu" in api and device.type == "cpu":
            raise SettingError(f"The test_api {api!r} is for a GPU, and there is none.", "Add --device cpu.")
        return str(device)

    def load(self, api: str, where: str, device: str, dtype: str | None, trust_remote_code: bool) -> LoadedModel:
        """As in ipex-llm, the time to load includes rounding the weights."""
        began, low_bit = time.perf_counter(), self.low_bit(api)
        dtype = dtype or FLOATS.get(low_bit) or ("float16" if "fp16" in api and device != "cpu" else None)
        study = Study(where, device=device, dtype=dtype, trust_remote_code=trust_remote_code)
        if (recipe := recipe_for(low_bit)) is None:
            return study.original
        variant = rounded_at_load(study, recipe, silent)
        return replace(variant.loaded, load_seconds=time.perf_counter() - began)


def check_csv(path: Path) -> int:
    """How many rows it has already. This is called before any work too, so that no result goes unwritten."""
    if not path.parent.is_dir():
        raise SettingError(f"There is no folder {path.parent} for {path.name}.", "Check the path.")
    rows = decode(read_bytes(path), str(path))[0].splitlines() if path.exists() else []
    if rows and (rows[0].replace('"', "") != ",".join(COLUMNS) or b"\0" in read_bytes(path)):
        raise SettingError(f"{path} holds something other than these results.", "Give another file with --csv.")
    return sum(map(bool, rows[1:]))


def append_row(path: Path, model: str, low_bit: str, timing: Timing) -> None:
    work, none = timing.workload, "N/A"
    next_ms = 1000 * work.batch_size / timing.decode_tokens_per_s
    load = none if timing.load_seconds is None else f"{timing.load_seconds:.2f}"
    row: Sequence[object] = (
        *(check_csv(path), model, f"{timing.first_token_ms:.2f}", f"{next_ms:.2f}", none, work.pair, work.batch_size),
        *(work.pair, work.beams, low_bit, none, load, f"{timing.peak_memory_gb:.3f}", none, none, none),
    )
    before = read_bytes(path) if path.exists() else b""
    try:
        with path.open("a", encoding="utf-8", newline="") as file:
            file.write("\n" if before and not before.endswith(b"\n") else "")
            csv.writer(file, lineterminator="\n").writerows([row] if before else [COLUMNS, row])
    except OSError as error:
        raise SettingError(f"{path} cannot be written: {error.strerror}.", "Give another file with --csv.") from error
