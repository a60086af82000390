"""Give the user copies of the notebooks, and open the workbench in JupyterLab or as an app in Voilà."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Sequence
from contextlib import suppress
from html import escape
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from qworkbench.core.errors import QWorkbenchError, SettingError
from qworkbench.core.files import expanded

NOTEBOOK = "workbench.ipynb"
# Voilà gives the folder's pictures to anyone, with no token. It does so inside JupyterLab too, as an extension.
NO_FILES = "--VoilaConfiguration.file_denylist=(?s).*"
DOWNLOADS = "--ServerApp.jpserver_extensions=qworkbench.downloads=True"
SECONDS_WITHOUT_A_PAGE = 120


def launch(app: bool = False, extra_args: Sequence[str] = ()) -> int:
    """Serve the current folder's copy of the notebook until the user quits. Returns the server's status."""
    server = "voila" if app else "jupyterlab"
    if find_spec(server) is None:
        raise SettingError(f"{server} is not installed.", f"Run: {sys.executable} -m pip install {server}")
    notebook = copy_notebook(Path.cwd())
    # -P keeps the user's own files, such as a stray random.py, from shadowing the server's modules.
    module = __name__ if app else server
    command = [sys.executable, "-P", "-m", module, notebook.name, NO_FILES, *_options(app), *extra_args]
    # This environment's kernel must win over any other that is also named python3.
    environment = {**os.environ, "JUPYTER_PREFER_ENV_PATH": "1"}
    return _serve(command, environment)


def copy_notebook(folder: Path) -> Path:
    _copy(_packaged_notebooks() / NOTEBOOK, folder / NOTEBOOK)
    return folder / NOTEBOOK


def copy_lessons(folder: Path, solutions: bool) -> dict[Path, bool]:
    """Each file's place in the folder, and whether it is new there."""
    packaged = _packaged_notebooks()
    sources = [*packaged.glob("[0-9][0-9]-*.ipynb"), *(packaged.glob("solutions/*.py") if solutions else ())]
    copies = {expanded(folder) / source.relative_to(packaged): source for source in sorted(sources)}
    return {copy: _copy(source, copy) for copy, source in copies.items()}


def _copy(source: Path, copy: Path) -> bool:
    """A file that exists is left alone, since it may hold the user's edits. Returns whether it was made."""
    try:
        if copy.is_file():
            return False
        copy.parent.mkdir(parents=True, exist_ok=True)
        with source.open("rb") as reader, copy.open("xb") as writer:
            shutil.copyfileobj(reader, writer)
    except OSError as error:
        raise SettingError(
            f"{source.name} cannot be copied to {copy}: {error.strerror}.", "Use a folder that you can write to."
        ) from None
    return True


def _packaged_notebooks() -> Path:
    """Inside the package when it came from a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parent
    for folder in (package / "notebooks", package.parent / "notebooks"):
        if (folder / NOTEBOOK).is_file():
            return folder
    raise QWorkbenchError(f"This installation has no {NOTEBOOK}.", "Install qworkbench again.")


def _options(app: bool) -> list[str]:
    if app:
        return [
            # The app reads and writes the user's files, so it needs a token as JupyterLab does.
            "--Voila.auto_token=True",
            # A page ends its kernel as it closes. These end the kernel of one that could not, as after a crash.
            f"--MappingKernelManager.cull_idle_timeout={SECONDS_WITHOUT_A_PAGE}",
            "--MappingKernelManager.cull_interval=10",
            "--VoilaConfiguration.show_tracebacks=True",
            "--TagRemovePreprocessor.enabled=True",
            "--TagRemovePreprocessor.remove_cell_tags=lab-only",
        ]
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    return [DOWNLOADS, *(["--allow-root"] if is_root else [])]


def _serve(command: list[str], environment: dict[str, str]) -> int:
    server = subprocess.Popen(command, env=environment)
    before = signal.signal(signal.SIGTERM, lambda *_: server.terminate())
    try:
        while True:
            # Ctrl+C reaches the server too, which decides for itself whether to quit.
            with suppress(KeyboardInterrupt):
                status = server.wait()
                return status if status >= 0 else 128 - status  # killed by a signal, as a shell says it
    finally:
        signal.signal(signal.SIGTERM, before)


def _run_voila() -> None:
    """Voilà, with downloads, with pages that can end their kernels, and with the token in the browser that it opens."""
    from voila.app import Voila  # type: ignore[import-untyped]
    from voila.tornado.handler import TornadoVoilaHandler  # type: ignore[import-untyped]

    from qworkbench.downloads import route

    class Page(TornadoVoilaHandler):
        async def prepare(self) -> None:
            await super().prepare()
            self.xsrf_token  # noqa: B018  (sets the cookie without which the page's request to shut down is refused)

    with tempfile.TemporaryDirectory() as private:

        class App(Voila):
            def init_handlers(self) -> list[tuple[Any, ...]]:
                theirs = super().init_handlers()
                ours = [(path, Page if kind is TornadoVoilaHandler else kind, *rest) for path, kind, *rest in theirs]
                return [route(self.server_url), *ours]

            def launch_browser(self) -> None:
                # By way of a private file, since other users can read a browser's command line.
                address = escape(f"{self.connection_url}?token={self.identity_provider.token}")
                page = Path(private, "open.html")
                page.write_text(f'<meta http-equiv="refresh" content="0;url={address}">', encoding="utf-8")
                threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()

        App.launch_instance()


if __name__ == "__main__":
    _run_voila()
