"""`qworkbench run`: do what a LightCompress config says."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from qworkbench.cli.options import Device, Json, Trust, print_json
from qworkbench.core.errors import warn
from qworkbench.core.progress import reporting


def run(
    config: Annotated[Path, Argument(help="A LightCompress (llmc) YAML file.")],
    model: Annotated[str | None, Option(help="A hub id or a folder, in place of model.path.")] = None,
    calibration: Annotated[str | None, Option(help="A corpus or a path, in place of calib's.")] = None,
    text: Annotated[str | None, Option(help="A corpus or a path, in place of eval's.")] = None,
    out: Annotated[Path | None, Option(help="A folder, in place of save.save_path.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and do none of it.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace what an earlier run saved.")] = False,
    device: Device = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Quantize, save and measure as a LightCompress config says."""
    from qworkbench.compat.lightcompress.config import Flags, read_config
    from qworkbench.compat.lightcompress.running import Run, check_complete

    flags = Flags(model, calibration, text, out)
    asked, job = read_config(config, flags), None
    if not dry_run:
        check_complete(asked)
    if asked.model:
        job = Run(config, flags, overwrite, device=device, trust_remote_code=trust_remote_code)
        asked = job.config
    warn([*asked.notices, *asked.lacks])
    if job:
        job.plan.check()
    if job and not dry_run:
        with reporting(None, delay=0) as bar:
            record = job.finish(bar)
    else:
        record = _planned(asked, job and job.plan)
        warn(job.plan.notices if job else ())

    if as_json:
        print_json({"model": asked.model, "dry_run": dry_run, **record})
    elif dry_run:
        _print_plan(asked, job and job.plan)
    else:
        _print_results(record)


def _planned(config: Any, plan: Any) -> dict[str, Any]:
    sizes = {"layers": len(plan.layers), "bits_per_weight": plan.bits_per_weight, "bytes": plan.bytes} if plan else {}
    return {
        "recipe": (plan or config).recipe.to_dict(),
        **sizes,
        "evaluations": [{"position": at, "type": each.kind} for each in config.measures for at in each.positions],
        "saved": [{"path": str(path)} for path in (*config.saves.values(), *config.files.values())],
    }


def _print_plan(config: Any, plan: Any) -> None:
    from qworkbench.core.display import Table

    def named(source: Any) -> str:
        return f"{len(source)} questions" if isinstance(source, list) else source or "the default text"

    rows = [("model", config.model or "not given")]
    rows += replace(plan, recipe=config.recipe).table().rows if plan else [("recipe", repr(config.recipe))]
    if samples := config.samples:
        length = f" of {samples.seq_len} tokens" if samples.seq_len else ""
        rows.append(("calibration", f"{samples.count} samples{length} from {named(samples.source)}, {samples.preproc}"))
    rows += [("measure", f"{m.kind} on {named(m.source)}, at {', '.join(m.positions)}") for m in config.measures]
    rows += [("save", str(path)) for path in (*config.saves.values(), *config.files.values())]
    print(Table((), rows).text())


def _print_results(record: Mapping[str, Any]) -> None:
    from qworkbench.core.display import Table, size

    tokens = f", on {record['calibration_tokens']:,} tokens" if record["calibration_tokens"] else ""
    print(f"Quantized to {record['bits_per_weight']:.2f} bits per weight in {record['seconds']:.0f} s{tokens}.")
    for saved in record["saved"]:
        print(f"Saved {saved['path']}: {saved['format']} ({saved['kind']}), {size(saved['bytes'])}.")
    columns = {"perplexity": ".3f", "kl": ".4f", "top1_agreement": ".1%"}
    for protocol in dict.fromkeys(row["protocol"] for row in record["evaluations"] if "protocol" in row):
        rows = [
            [row["position"], *(format(row[key], style) if key in row else "" for key, style in columns.items())]
            for row in record["evaluations"]
            if row.get("protocol") == protocol
        ]
        print("\n" + Table(("position", "perplexity", "KL", "top-1 agreement"), rows, [f"On {protocol}."]).text())
    for row in record["evaluations"]:
        for reply in row.get("replies", ()):
            print(f"\n[{row['position']}] {reply['prompt']}\n{reply['text']}")
