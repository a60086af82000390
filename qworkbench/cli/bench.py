"""`qworkbench bench`: time checkpoints, or run ipex-llm's all-in-one config."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from qworkbench.cli.options import Device, Dtype, Json, Trust, print_json
from qworkbench.core.errors import SettingError, warn
from qworkbench.core.files import expanded
from qworkbench.core.progress import OnProgress, Progress, reporting
from qworkbench.measures.common.workloads import DEFAULT_PAIR, Workload, workloads


@dataclass(frozen=True)
class _Entrant:
    """A model to time. It is loaded only when its turn comes, so that one is in memory at a time."""

    label: str
    name: str
    where: str
    load: Callable[[], Any]
    workloads: list[Workload]
    low_bit: str
    csv: Path | None


def bench(
    models: Annotated[list[str], Argument(help="Hub ids or folders; or ipex-llm's config.yaml, alone or with them.")],
    pairs: Annotated[
        list[str] | None, Option(help=f"Tokens in and out. By default {DEFAULT_PAIR}. May be repeated.")
    ] = None,
    batch_size: Annotated[list[str] | None, Option(help="Sequences at once. By default 1. May be repeated.")] = None,
    beams: Annotated[int | None, Option(help="By default 1, which is greedy.")] = None,
    warm_up: Annotated[int | None, Option(help="Untimed runs. By default 1.")] = None,
    trials: Annotated[int | None, Option(help="Timed runs. By default 3.")] = None,
    csv: Annotated[Path | None, Option(help="Add the rows to this file, in ipex-llm's columns.")] = None,
    device: Device = None,
    dtype: Dtype = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Measure first-token latency, decoding rate, load time and peak memory."""
    from qworkbench.compat.all_in_one import DEFAULTS, Config, check_csv
    from qworkbench.measures.speed import Schedule, Speeds
    from qworkbench.study.variant import load

    csv = csv and expanded(csv)
    files = [name for name in models if name.lower().endswith((".yaml", ".yml"))]
    if len(files) > 1:
        raise SettingError(f"{len(files)} configs were given.", "Run them one at a time.")
    named = {name: name for name in models if name not in files}
    config = Config.read(expanded(files[0])) if files else None
    flags = {
        "in_out_pairs": pairs,
        "batch_size": batch_size,
        "num_beams": beams,
        "warm_up": warm_up,
        "num_trials": trials,
    }
    settings = {**(config.settings if config else DEFAULTS), **{k: v for k, v in flags.items() if v is not None}}
    works = workloads(settings["in_out_pairs"], settings["batch_size"], settings["num_beams"])
    schedule = Schedule(works, settings["warm_up"], settings["num_trials"])

    def checkpoint(where: str) -> Any:
        return load(where, device=device, dtype=dtype, trust_remote_code=trust_remote_code).loaded

    entrants = [_Entrant(name, name, name, partial(checkpoint, name), works, "N/A", csv) for name in named]
    if config:
        apis, places = config.settings["test_api"], named or config.models()
        entrants = [
            _Entrant(
                f"{name} ({api})" if len(apis) > 1 else name,
                name,
                where,
                partial(config.load, api, where, device or config.device(api), dtype, trust_remote_code),
                own,
                config.low_bit(api, dtype),
                csv or Path(f"{api}-results-{date.today()}.csv"),
            )
            for api in apis
            for name, where in places.items()
            if (own := [work for work in works if not config.excludes(name, work)])
        ]
        if not entrants:
            raise SettingError(f"{config.path} excludes every run.", "Exclude fewer.")
    # Whatever would stop a later model should stop us now. It also keeps imports out of the first one's load time.
    for entrant in entrants:
        quantized, context = _look_at(entrant.where, trust_remote_code)
        if config and quantized:
            raise SettingError(f"{entrant.name} is quantized already.", "Time it without the config.")
        Schedule(entrant.workloads).check(entrant.name, context)
        if entrant.csv:
            check_csv(entrant.csv)
    notices = config.notices if config else ()
    warn(notices)

    with reporting(None, delay=0) as bar:
        results = {entrant.label: _time(entrant, schedule, bar) for entrant in entrants}
    method = " ".join(dict.fromkeys(method for _, method in results.values()))
    written = list(dict.fromkeys(str(entrant.csv) for entrant in entrants if entrant.csv))
    if as_json:
        rows = [{"model": label, **timing.figures()} for label, (timings, _) in results.items() for timing in timings]
        print_json({"rows": rows, "method": method, "csv": written, "notices": notices})
    else:
        entries = {label: timings for label, (timings, _) in results.items()}
        print(Speeds(entries, {}, method, tuple(f"The rows were added to {path}." for path in written)))


def _look_at(where: str, trust_remote_code: bool) -> tuple[bool, int | None]:
    """Whether a model is quantized, and its context, without reading its weights."""
    from qworkbench.formats.common.load import quantization_of
    from qworkbench.formats.common.shards import needed_file
    from qworkbench.formats.gguf.header import read_header
    from qworkbench.formats.gguf.reader import find_gguf
    from qworkbench.models.loading.source import Source

    if found := find_gguf(where):
        metadata, _ = read_header(needed_file(*found))
        return True, metadata.get(f"{metadata.get('general.architecture')}.context_length")
    source = Source.at(where, trust_remote_code)
    config = source.skeleton().config.get_text_config()
    return bool(quantization_of(source)), getattr(config, "max_position_embeddings", None)


def _time(entrant: _Entrant, schedule: Any, report: OnProgress) -> tuple[tuple[Any, ...], str]:
    """Each row goes to the CSV as soon as it is measured."""
    from qworkbench.compat.all_in_one import append_row
    from qworkbench.measures.speed import time_model

    loaded, own, timings = entrant.load(), replace(schedule, workloads=entrant.workloads), []
    total = len(own.workloads) * own.runs
    for timing in time_model(
        entrant.name, loaded, own, lambda runs: report(Progress(entrant.label, runs, total, "runs"))
    ):
        timings.append(timing)
        if entrant.csv:
            append_row(entrant.csv, entrant.name, entrant.low_bit, timing)
    return tuple(timings), own.describe(loaded)
