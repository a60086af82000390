"""`qworkbench measure`: run any registered measure on a model and its checkpoints."""

from typing import Annotated

from typer import Argument, Option

from qworkbench.cli.options import Device, Dtype, Json, Trust, print_json
from qworkbench.core.errors import SettingError


def measure(
    name: Annotated[str, Argument(help="A measure, as `qworkbench list` names it.")],
    model: Annotated[str, Argument(help="The original: a hub id or a folder.")],
    checkpoints: Annotated[list[str] | None, Argument(help="Its quantized checkpoints.")] = None,
    settings: Annotated[list[str] | None, Option("--set", help="A setting, as KEY=VALUE. May be repeated.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show its settings and conflicts, and stop.")] = False,
    device: Device = None,
    dtype: Dtype = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Run any measure, and print its table."""
    from qworkbench.measures.common.measure import MEASURES, typed_setting
    from qworkbench.study import Study
    from qworkbench.study.variant import load

    chosen, given = MEASURES.find(name), {}
    for key, equals, value in (setting.partition("=") for setting in settings or ()):
        if not equals:
            raise SettingError(f"--set {key} has no value.", f"Write --set {key}=VALUE.")
        given[key.replace("-", "_")] = typed_setting(value)
    study = Study(model, device=device, dtype=dtype, trust_remote_code=trust_remote_code)
    for checkpoint in checkpoints or ():
        study.add(load(checkpoint, device=device, dtype=dtype, trust_remote_code=trust_remote_code))
    shown = chosen.plan(study, **given) if dry_run else chosen.run(study, **given)
    if as_json:
        header, *rows = shown.records()
        print_json({"measure": chosen.name, "rows": [dict(zip(header, row, strict=True)) for row in rows]})
    else:
        print(shown)
    if dry_run:
        shown.check()
