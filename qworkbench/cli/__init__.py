"""The `qworkbench` command. Subcommands import the engine only when they run, so `--help` is instant."""

import sys
import warnings
from io import TextIOWrapper
from typing import Annotated, Any

import typer

from qworkbench.cli import bench, chat, doctor, lessons, perplexity, quantize, run, serve
from qworkbench.cli.foreign import also_reading
from qworkbench.errors import QWorkbenchError, QWorkbenchWarning
from qworkbench.version import __version__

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


@commands.command()
def app(port: Port = None, browser: Browser = True) -> None:
    """Open the workbench in Voilà, without the notebook around it."""
    _launch(True, port, browser)


# In the order of the help.
commands.command()(quantize.quantize)
commands.command()(perplexity.perplexity)
commands.command(cls=also_reading(chat.FASTCHAT))(chat.chat)
commands.command()(bench.bench)
commands.command(cls=also_reading(serve.LIGHTLLM))(serve.serve)
commands.command()(run.run)
commands.command()(lessons.lessons)
commands.command()(doctor.doctor)


def _launch(as_app: bool, port: int | None, browser: bool) -> None:
    from qworkbench.launch import launch

    raise typer.Exit(launch(as_app, [*([f"--port={port}"] if port else []), *([] if browser else ["--no-browser"])]))


def main() -> None:
    """A user's mistake ends with a message and status 2. Only our own faults show a traceback."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal's encoding lacks
    with warnings.catch_warnings():
        show_others = warnings.showwarning

        def show(message: Any, category: type[Warning], *where: Any, **options: Any) -> None:
            if issubclass(category, QWorkbenchWarning):
                print(f"Notice: {message}", file=sys.stderr)
            else:
                show_others(message, category, *where, **options)

        warnings.showwarning = show
        warnings.simplefilter("default", QWorkbenchWarning)
        try:
            commands(prog_name="qworkbench")
        except QWorkbenchError as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2)
