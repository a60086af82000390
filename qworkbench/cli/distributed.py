"""What a command needs in order to run as one of several processes, under `accelerate launch`."""

import io
from contextlib import redirect_stderr, redirect_stdout

import typer

from qworkbench.hardware.process_group import ProcessGroup, joining


def join(context: typer.Context, device: str | None) -> ProcessGroup:
    """Until the command ends, it is in a process group. Only rank 0 speaks, but any may report an error."""
    process_group = context.with_resource(joining(device))
    if not process_group.leads:
        context.with_resource(redirect_stdout(io.StringIO()))
        context.with_resource(redirect_stderr(io.StringIO()))
    return process_group
