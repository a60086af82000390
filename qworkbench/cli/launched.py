"""What a command needs in order to run as one of several processes, under `accelerate launch`."""

import io
from contextlib import redirect_stderr, redirect_stdout

import typer

from qworkbench.models.team import Team, joining


def join(context: typer.Context, device: str | None) -> Team:
    """Until the command ends, it is one of a team. Only the first member speaks, but any may report an error."""
    team = context.with_resource(joining(device))
    if not team.leads:
        context.with_resource(redirect_stdout(io.StringIO()))
        context.with_resource(redirect_stderr(io.StringIO()))
    return team
