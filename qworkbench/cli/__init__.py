"""The `qworkbench` command. Subcommands import the engine only when they run, so `--help` is instant."""

import errno
import sys
from io import TextIOWrapper
from typing import Annotated, NoReturn

import typer

from qworkbench.cli import (
    bench,
    chat,
    compare,
    doctor,
    lessons,
    listing,
    measure,
    perplexity,
    push,
    quantize,
    run,
    serve,
)
from qworkbench.cli.foreign_flags import also_reading
from qworkbench.cli.options import showing_notices
from qworkbench.core.errors import QWorkbenchError, SettingError
from qworkbench.core.version import __version__

Port = Annotated[int | None, typer.Option(min=1, max=65535, help="The port to serve on.")]
Browser = Annotated[bool, typer.Option(help="Open a browser tab.")]

commands = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@commands.callback(invoke_without_command=True)
def lab(
    context: typer.Context,
    port: Port = None,
    browser: Browser = True,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Quantize a language model, and see what that did to it. With no command, open the workbench."""
    if version:
        print(__version__)
        raise typer.Exit
    if context.invoked_subcommand is None:
        _launch(False, port, browser)
    elif port or not browser:
        raise SettingError("--port and --no-browser go after the command.", "Write `qworkbench app --port N`.")


@commands.command()
def app(port: Port = None, browser: Browser = True) -> None:
    """Open the workbench in Voilà, without the notebook around it."""
    _launch(True, port, browser)


# In the order of the help.
commands.command()(quantize.quantize)
commands.command()(compare.compare)
commands.command()(push.push)
commands.command()(perplexity.perplexity)
commands.command(cls=also_reading(chat.FASTCHAT))(chat.chat)
commands.command()(bench.bench)
commands.command()(measure.measure)
commands.command(cls=also_reading(serve.LIGHTLLM))(serve.serve)
commands.command()(run.run)
commands.command("list")(listing.list_names)
commands.command()(lessons.lessons)
commands.command()(doctor.doctor)


def _launch(as_app: bool, port: int | None, browser: bool) -> None:
    from qworkbench.launch import launch

    raise typer.Exit(launch(as_app, [*([f"--port={port}"] if port else []), *([] if browser else ["--no-browser"])]))


def main() -> None:
    """A user's mistake ends with a message and status 2. Only our own faults show a traceback."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal's encoding lacks
    if isinstance(sys.stdin, TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so that a prompt in another encoding is refused by name
    try:
        with showing_notices():
            commands(prog_name="qworkbench")
    except QWorkbenchError as error:
        _stop(str(error))
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:  # even asking whether such a file exists raises this
            raise
        _stop(f"The name {error.filename} is too long. Give a shorter one.")


def _stop(message: str) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(2)
