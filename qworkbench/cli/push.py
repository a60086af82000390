"""`qworkbench push`: upload a checkpoint or a ladder to the hub."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from qworkbench.core.errors import SettingError
from qworkbench.core.files import expanded


def push(
    folder: Annotated[Path, Argument(help="A saved checkpoint, or a ladder of them.")],
    repo: Annotated[str, Argument(help="The repository on the hub, as owner/name.")],
    public: Annotated[bool, Option("--public", help="Let anyone download it. Otherwise it is private.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Push into a repository that holds other files.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would be sent.")] = False,
    yes: Annotated[bool, Option("--yes", help="Send it without asking.")] = False,
) -> None:
    """List a checkpoint's or a ladder's files, and upload them to the hub."""
    from qworkbench.study.parcel import parcel_of
    from qworkbench.study.publishing import Repository

    repository = Repository(repo, public, overwrite)
    plan = repository.planned(parcel := parcel_of(expanded(folder), repo))
    print(plan, flush=True)
    if dry_run:
        return
    if not (yes or sys.stdin.isatty()):
        raise SettingError("Nothing was sent, since there is no terminal to ask at.", "Add --yes.")
    if not (yes or typer.confirm("Send it?")):
        raise typer.Exit(1)
    print(f"It is at {repository.send(parcel, plan).url}")
