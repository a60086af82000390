"""The demo and the lessons as Binder runs them: on one core, through binder/start. Linux only.

    micromamba create -p ENVIRONMENT -f binder/environment.yml
    micromamba run -p ENVIRONMENT binder/postBuild
    python -m benchmarks.binder ENVIRONMENT [goal demo 1 2 ...] [--keep FOLDER]

It prints each kernel's peak resident memory and its times. It fails if a peak is too high, a lesson too slow, the first
plot too late, or a lesson's claim not borne out.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import nbformat
import psutil

from tests.support.helpers import ROOT
from tests.widgets.conftest import browser_page, served
from tests.widgets.test_browser import Screen, press_shift_enter

MOST_BYTES, MOST_LESSON_SECONDS, MOST_FIRST_PLOT_SECONDS = 1.5e9, 300, 15
LESSONS = {path.name[:2].lstrip("0"): path for path in sorted((ROOT / "notebooks").glob("[0-9]*.ipynb"))}
LAST_CELL = """
import json, time
from qworkbench.widgets.worker import WORKER
WORKER.wait()
print(json.dumps([open("/proc/self/status").read(), time.process_time()]))
"""


def as_on_binder(environment: Path) -> list[str]:
    """The start of a command. Binder announces its limits in these variables."""
    settings = [f"PATH={environment / 'bin'}:{os.defpath}", f"MEM_LIMIT={2**31}", "CPU_LIMIT=1"]
    one_core = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]
    return ["env", "-u", "PYTHONPATH", "-u", "QWORKBENCH_WIKITEXT2", *settings, *one_core, str(ROOT / "binder/start")]


def peak_bytes(status: str) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


def row(name: str, peak: int, cpu_seconds: float, seconds: float) -> Iterator[str]:
    print(f"| {name} | {peak / 1e6:,.0f} | {cpu_seconds:.0f} | {seconds:.0f} |", flush=True)
    if peak > MOST_BYTES:
        yield f"{name} took {peak / 1e6:,.0f} MB."


def lesson(path: Path, environment: Path, folder: Path) -> Iterator[str]:
    """Yields whatever falls short."""
    notebook, copy = nbformat.read(path, 4), folder / path.name
    notebook.cells.append(nbformat.v4.new_code_cell(LAST_CELL))
    nbformat.write(notebook, copy)
    began = time.monotonic()
    subprocess.run([*as_on_binder(environment), "jupyter", "execute", "--inplace", copy], check=True)
    seconds = time.monotonic() - began

    *_, summary, last = (cell for cell in nbformat.read(copy, 4).cells if cell.cell_type == "code")
    status, cpu_seconds = json.loads(last.outputs[-1].text)
    yield from row(path.stem, peak_bytes(status), cpu_seconds, seconds)
    claims = summary.outputs[-1].data["text/plain"].splitlines()[1:]
    yield from (f"{path.stem}: {claim}" for claim in claims if not claim.endswith("✓ yes"))
    if seconds > MOST_LESSON_SECONDS:
        yield f"{path.stem} took {seconds:.0f} s."


class Visit:
    """The demo on a page, from Shift+Enter on. Each row has the peak so far."""

    def __init__(self, screen: Screen, folder: Path) -> None:
        self.screen, self.folder, self.began, self.cpu_seconds = screen, folder, time.monotonic(), 0.0
        children = psutil.Process().children(recursive=True)
        (self.kernel,) = (each for each in children if "ipykernel_launcher" in each.cmdline())

    def reached(self, name: str, selector: str) -> Iterator[str]:
        self.screen.find(selector).first.wait_for()
        seconds, used = time.monotonic() - self.began, sum(self.kernel.cpu_times()[:2])
        peak = peak_bytes(Path(f"/proc/{self.kernel.pid}/status").read_text())
        yield from row(f"demo: {name}", peak, used - self.cpu_seconds, seconds)
        if not self.cpu_seconds and seconds > MOST_FIRST_PLOT_SECONDS:
            yield f"The first plot came after {seconds:.0f} s."
        self.screen.page.screenshot(path=self.folder / f"demo {name}.png")
        self.began, self.cpu_seconds = time.monotonic(), used


def visit(path: Callable[[Screen, Visit], Iterator[str]], environment: Path, folder: Path) -> Iterator[str]:
    (folder / "workbench.ipynb").write_bytes((ROOT / "binder/demo.ipynb").read_bytes())
    if not (folder / "demo-study").exists():
        (folder / "demo-study").symlink_to(ROOT / "binder/demo-study")
    python = [*as_on_binder(environment), "python"]
    with served(folder, app=False, python=python) as address, browser_page() as page:
        page.set_default_timeout(600_000)
        press_shift_enter(page, address)
        opened = Visit(Screen(page), folder)
        yield from opened.reached("first plot", ".qw-figure .main-svg")
        yield from path(opened.screen, opened)


def goal(screen: Screen, demo: Visit) -> Iterator[str]:
    """The one button, and its download."""
    screen.click("Goal", "Make it")
    yield from demo.reached("a size", ".qw-doing:has-text('Step 2')")
    yield from demo.reached("its verdict", ".qw-outcome")
    with screen.page.expect_download() as download:
        screen.click("Download")
    with download.value.path().open("rb") as file:
        yield from ["The download is no GGUF."] * (file.read(4) != b"GGUF")
    yield from demo.reached("its download", ".qw-outcome")


def steps(screen: Screen, demo: Visit) -> Iterator[str]:
    """Look at what the build made, quantize anew, compare, and save."""
    looks = {"Errors": ".hm image", "Perplexity": ".qw-table", "Chat": ".qw-pane", "Diagnose": ".qw-passage"}
    for step, selector in looks.items():
        screen.click(step)
        screen.find(selector).first.wait_for()
    screen.click("Microscope")
    yield from demo.reached("its results, and the microscope", ".hm image")
    screen.click("Quantize", "Run")
    yield from demo.reached("a new quantization", ".qw-status .qw-good")
    screen.click("Errors")
    yield from demo.reached("its errors", ".qw-figure:has-text('nearest'):has-text('corrected')")
    screen.click("Perplexity", "Quick run")
    yield from demo.reached(
        "its perplexity", ".qw-pages:has(.qw-table tr:nth-child(3)) button:text('Quick run'):enabled"
    )
    screen.click("Chat")
    screen.field("Message").fill("And at night?")
    screen.field("Message").press("Enter")
    yield from demo.reached("a chat", ".qw-pages:has(.qw-panes .qw-pane:nth-child(3)) button:text('Send'):enabled")
    screen.click("Diagnose", "Sensitivity")
    screen.find(".hm image").first.wait_for()
    screen.click("Measure this layer")
    screen.find(".qw-busy").first.wait_for()
    yield from demo.reached("a layer's sensitivity", "button:text('Measure this layer'):enabled")
    screen.click("Speed", "Time them")
    screen.find(".qw-busy").first.wait_for()
    yield from demo.reached("its speed", "button:text('Time them'):enabled")
    screen.click("Save")
    screen.field("Overwrite").check()
    screen.click("Save checkpoint")
    yield from demo.reached("a checkpoint", ".qw-good:has-text('Saved and checked')")


PATHS = {"goal": goal, "demo": steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("environment", type=Path)
    parser.add_argument("parts", nargs="*", help="goal, demo, or lessons' numbers. All by default.")
    parser.add_argument("--keep", type=Path, help="A folder for the notebooks as they ran, and the demo's screenshots.")
    args = parser.parse_args()
    if unknown := set(args.parts) - {*PATHS, *LESSONS}:
        parser.error(f"there is no part {', '.join(unknown)}")
    environment, faults = args.environment.resolve(), []
    if not (environment / "bin" / "qworkbench").exists() or not (ROOT / "binder/demo-study").exists():
        parser.error("run binder/postBuild in that environment first")

    print("| Part | Peak MB | CPU seconds | Seconds |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        for part in args.parts or [*PATHS, *LESSONS]:
            run = partial(visit, PATHS[part]) if part in PATHS else partial(lesson, LESSONS[part])
            faults += run(environment, folder)
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
