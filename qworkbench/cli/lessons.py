"""`qworkbench lessons`: copy the course's notebooks out of the package."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def lessons(
    folder: Annotated[Path, Argument(help="Where to put them.")] = Path("lessons"),
    solutions: Annotated[bool, Option("--solutions", help="Also copy the exercises' solutions.")] = False,
) -> None:
    """Copy the lessons into a folder. Files that are there already are left as they are."""
    from qworkbench.launch import copy_lessons

    for path, is_new in copy_lessons(folder, solutions).items():
        print(f"{'Copied' if is_new else 'Kept your'} {path}")
    print("To open them, run qworkbench in that folder, and choose one in JupyterLab's list of files.")
