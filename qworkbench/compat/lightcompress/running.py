"""Run a config: check all that can be checked, quantize, save, and then measure."""

import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from qworkbench.compat.lightcompress import stages
from qworkbench.compat.lightcompress.cache_scales import cache_scales
from qworkbench.compat.lightcompress.config import SWITCHES, Config, Flags, read_config
from qworkbench.compat.lightcompress.measuring import Row, check_text, measured
from qworkbench.compat.lightcompress.samples import calibrate
from qworkbench.core.errors import CheckpointError, SettingError, warn
from qworkbench.core.files import write_bytes
from qworkbench.core.progress import OnProgress
from qworkbench.formats.common.folder import check_destination, claimed
from qworkbench.grids.common.options import rounding_options
from qworkbench.methods.common.awq_files import findings_bytes
from qworkbench.models.loading.source import Source
from qworkbench.planning.plan import Plan
from qworkbench.recipe import Recipe
from qworkbench.study import Study
from qworkbench.study.variant import Variant


class Run:
    """Making one loads the model and checks the plan. It reads no text, and writes nothing."""

    def __init__(self, path: Path, flags: Flags, overwrite: bool, **loading: Any) -> None:
        self._path, self._flags, self._overwrite = path, flags, overwrite
        config = read_config(path, flags)
        model = str(config.model)
        for folder in config.saves.values():
            check_destination(folder, Source.at(model).folder, overwrite)
        for file in config.files.values():
            if file.exists() and not overwrite:
                raise CheckpointError(f"{file} exists.", "Choose another folder, or pass --overwrite.")
            check_destination(file.with_name(uuid.uuid4().hex), None, False)  # its folder can be written
        loading |= {"stream": True} if config.stream else {}
        self.study = Study(model, dtype=config.dtype, **loading)
        self.config = read_config(path, flags, self.study.structure)
        plan = self.study.plan(self.config.recipe)
        conflicts = dict.fromkeys([*plan.conflicts, *self._unsaveable(plan)])
        self.plan = replace(plan, conflicts=tuple(conflicts))

    def finish(self, report: OnProgress) -> dict[str, Any]:
        with ExitStack() as claims:
            for folder in self.config.saves.values():
                claims.enter_context(claimed(check_destination(folder, self.study.original.folder, self._overwrite)))
            return self._finish(report)

    def _finish(self, report: OnProgress) -> dict[str, Any]:
        study, config = self.study, self.config
        for measure in config.measures:
            check_text(study, measure)
        started, calibration = time.perf_counter(), None
        if config.samples:
            calibration = calibrate(study, config.samples)
            config = read_config(self._path, self._flags, study.structure, study.calibration_batches)
        variant = study.quantize(config.recipe, name="fake_quant", progress=report)
        seconds, recipe = time.perf_counter() - started, variant.recipe or config.recipe

        @cache
        def at(position: str) -> Variant:
            if position == "transformed":
                return study.add(stages.transformed(study, variant, recipe))
            if position == "fake_quant_wo_kv" and recipe.kv_cache:
                return study.add(stages.with_float_cache(variant, recipe))
            return variant

        saved = []
        for switch, folder in config.saves.items():
            warn(_left_out(switch, recipe))
            if switch == "save_fake":
                chosen = stages.weights_only(study, variant, recipe)
            else:
                chosen = at({"save_trans": "transformed", "save_quant": "fake_quant"}.get(switch, "fake_quant_wo_kv"))
            result = chosen.save(folder, format=SWITCHES[switch][1], overwrite=self._overwrite)
            saved.append({"path": str(folder), "format": result.format, "kind": result.kind, "bytes": result.bytes})
        for kind, file in config.files.items():
            if kind == "cache scales" and calibration:
                per_head = rounding_options("kv_cache", str(recipe.kv_cache)).per == "head"
                data = cache_scales(at("fake_quant_wo_kv").model, calibration, per_head, report)
            else:
                data = findings_bytes(stages.findings(study, variant, recipe, kind), kind)
            write_bytes(file, data, self._overwrite, make_folder=True)
            saved.append({"path": str(file), "format": file.suffix[1:], "kind": kind, "bytes": len(data)})

        rows: list[Row] = []
        for measure in config.measures:
            variants = {position: at(position) for position in measure.positions if position != "pretrain"}
            rows += measured(study, measure, variants, report)
        return {
            "recipe": recipe.to_dict(),
            "seconds": seconds,
            "bits_per_weight": variant.bits_per_weight,
            "calibration_tokens": calibration.tokens if calibration else 0,
            "evaluations": rows,
            "saved": saved,
        }

    def _unsaveable(self, plan: Plan) -> Iterator[str]:
        recipe = stages.without_cache(self.config.recipe)
        for switch in self.config.saves:
            if (format := SWITCHES[switch][1]) not in (None, "dense"):
                own = [each for each in self.study.plan(recipe, format=format).conflicts if each not in plan.conflicts]
                yield from (f"{switch}: {conflict}" for conflict in [*_unheld(recipe, str(format))] or own)


def check_complete(config: Config) -> None:
    if config.lacks:
        raise SettingError("The config cannot run as it is:" + "".join(f"\n- {lack}" for lack in config.lacks))


def _unheld(recipe: Recipe, format: str) -> Iterator[str]:
    """Two conflicts that have their own remedy in a config."""
    for reason in recipe.unpackable:
        yield f"{format} cannot hold {reason}. Use save_fake."
    if recipe.scatters and format != "gptq":
        yield f"{format} cannot hold groups that follow actorder. Set static_groups: True."


def _left_out(switch: str, recipe: Recipe) -> list[str]:
    notices = []
    if switch == "save_trans" and recipe.online_rotations:
        notices.append("save_trans leaves out the online rotations, which an ordinary checkpoint cannot run.")
    if switch == "save_trans" and not recipe.transforms:
        notices.append(f"{recipe.method!r} only rounds, so save_trans holds the original weights. See save_fake.")
    if switch == "save_fake" and recipe.simulations:
        notices.append(f"save_fake holds the rounded weights, and runs without {' or '.join(recipe.simulations)}.")
    if switch not in ("save_trans", "save_fake", "save_quant") and recipe.kv_cache:
        notices.append(f"{switch} leaves out the rounding of the KV cache, which is the runtime's to choose.")
    return notices
