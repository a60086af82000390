"""How a chat reads prompts and shows replies, in FastChat's three styles."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

# What each model has written so far.
Texts = Mapping[str, str]
END_OF_MESSAGE = " __END_OF_A_MESSAGE_47582648__\n"


class Simple:
    """Plain text. Through a pipe, standard output has only the replies."""

    def __init__(self, multiline: bool = False) -> None:
        self.multiline = multiline
        self.typed = sys.stdin.isatty()
        if self.typed:
            with suppress(ImportError):
                import_module("readline")  # which gives `input` its history and editing keys

    def read(self) -> str:
        """The next prompt, or nothing at the end."""
        lines: list[str] = []
        try:
            while self.multiline or not lines:
                lines.append(self._line("... " if lines else ">>> "))
        except EOFError:
            print(file=sys.stderr, end="\n" if self.typed else "")
        return "\n".join(lines)

    def recall(self, prompt: str) -> None:
        """Show a prompt from a file, as if it had been typed."""
        print(f">>> {prompt}")

    @contextmanager
    def showing(self, models: int) -> Iterator[Callable[[Texts], None]]:
        with _typing("") if models == 1 else _columns(str) if sys.stdout.isatty() else _at_the_end(_rows) as show:
            yield show

    def _line(self, mark: str) -> str:
        if self.typed and not sys.stdout.isatty():
            print(mark, end="", file=sys.stderr, flush=True)
        return input(mark if self.typed and sys.stdout.isatty() else "").removesuffix("\r")


class Rich(Simple):
    """Replies are drawn as Markdown."""

    @contextmanager
    def showing(self, models: int) -> Iterator[Callable[[Texts], None]]:
        from rich.markdown import Markdown

        # Markdown would join a reply's lines into paragraphs, unless each ends in two spaces.
        with _columns(lambda text: Markdown(text.replace("\n", "  \n"))) as show:
            yield show


class Programmatic(Simple):
    """For a program at the other end of the pipes. A prompt may have many lines, so a marker ends it."""

    def read(self) -> str:
        text = ""
        while not text.endswith(END_OF_MESSAGE) and (line := sys.stdin.readline()):
            text += line
        if text := text.removesuffix(END_OF_MESSAGE):
            self.recall(text)
        return text

    def recall(self, prompt: str) -> None:
        print(f"[!OP:user]: {prompt}", flush=True)

    @contextmanager
    def showing(self, models: int) -> Iterator[Callable[[Texts], None]]:
        def lines(texts: Texts) -> str:
            return "\n".join(f"[!OP:{name}]: {text}" for name, text in texts.items())

        with _typing("[!OP:assistant]: ") if models == 1 else _at_the_end(lines) as show:
            yield show


STYLES = {"simple": Simple, "rich": Rich, "programmatic": Programmatic}


@contextmanager
def _typing(label: str) -> Iterator[Callable[[Texts], None]]:
    printed: str | None = None

    def show(texts: Texts) -> None:
        nonlocal printed
        (text,) = texts.values()
        print(label + text if printed is None else text[len(printed) :], end="", flush=True)
        printed = text

    try:
        yield show
    finally:
        if printed is not None:
            print(flush=True)


@contextmanager
def _at_the_end(written: Callable[[Texts], str]) -> Iterator[Callable[[Texts], None]]:
    latest: dict[str, str] = {}
    yield latest.update
    print(written(latest), flush=True)


@contextmanager
def _columns(drawn: Callable[[str], Any]) -> Iterator[Callable[[Texts], None]]:
    """Side by side, drawn again as they grow."""
    from rich import box
    from rich.console import Console
    from rich.live import Live
    from rich.table import Column, Table

    def show(texts: Texts) -> None:
        columns = (Column(name, ratio=1, overflow="fold") for name in texts)
        table = Table(*columns, box=box.MINIMAL, expand=True, show_edge=False, pad_edge=False)
        table.add_row(*map(drawn, texts.values()))
        live.update(table if len(texts) > 1 else drawn(*texts.values()))

    # A reply's square brackets and colons are its own, and not rich's markup.
    console = Console(markup=False, emoji=False, highlight=False)
    with Live(console=console, refresh_per_second=10) as live:
        yield show
    if not console.is_terminal:
        print(flush=True)


def _rows(texts: Texts) -> str:
    width = max(map(len, texts)) + 2
    return "\n".join(name.ljust(width) + text.replace("\n", "\n" + " " * width) for name, text in texts.items())
