"""The views that find out why, on SmolLM2-135M-Instruct.

    python benchmarks/diagnosis.py sensitivity
    python benchmarks/diagnosis.py budget
    python -m benchmarks.diagnosis browser

sensitivity: the estimate's time beside one default quantization, and its rank correlation with every layer's KL.
budget: allocated models beside even ones, scored by `scorer.py`.
browser: how long a change takes to be drawn in Chromium, and the kernel's memory after heavy use.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import qworkbench as qw
from qworkbench.core.progress import silent

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = {"widest inputs": "model.layers.11.mlp.down_proj", "most outputs": "model.layers.11.mlp.up_proj"}
# From the event in the page until plotly has drawn the figure that follows from it, and the browser has painted.
TIME_A_CHANGE = """
async ([control, key]) => {
  const plot = [...document.querySelectorAll(".js-plotly-plot")].find((each) => each.offsetParent);
  const drawn = new Promise((done) => plot.once("plotly_afterplot", done));
  const began = performance.now();
  if (key) control.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  else control.click();
  await drawn;
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return (performance.now() - began) / 1000;
}
"""


def sensitivity(args: argparse.Namespace) -> None:
    study = qw.Study(MODEL)
    study.calibrate()
    job = study.start()
    variant = job.run(progress=silent)
    began = time.perf_counter()
    study.sensitivity(variant, progress=silent)
    seconds = time.perf_counter() - began
    print(f"estimate {seconds:.1f} s, default quantization {job.seconds:.0f} s, ratio {seconds / job.seconds:.2f}")
    for kind in ("blocks", "layers"):
        began = time.perf_counter()
        agreement = study.sensitivity(variant, measure=kind, progress=silent).agreement(kind)
        print(f"{kind}: rank correlation {agreement:.3f}, measured in {time.perf_counter() - began:.0f} s", flush=True)


def budget(args: argparse.Namespace) -> None:
    from scorer import Scorer, load, wikitext_windows

    study = qw.Study(args.model)
    study.calibrate(wikitext_windows(args.model, "validation", args.windows))
    first_half = {f"layers.{block}": {"bits": 4} for block in range(study.summary.blocks // 2)}
    recipes = {
        "4 bits throughout": qw.Recipe(bits=4),
        "target_bits=4.25": qw.Recipe(target_bits=4.25),
        "the first blocks at 4 bits, the rest at 3": qw.Recipe(bits=3, overrides=first_half),
        "target_bits=3.75": qw.Recipe(target_bits=3.75),
        "target_bits=4.25, fused_alike=True": qw.Recipe(target_bits=4.25, fused_alike=True),
        "target_bits=3.75, fused_alike=True": qw.Recipe(target_bits=3.75, fused_alike=True),
    }
    scorer, windows = Scorer(args.model), wikitext_windows(args.model, "test", args.windows)
    print("| Recipe | Bits per weight | Bytes | KL ± s.e. | Perplexity |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for label, recipe in recipes.items():
            variant = study.quantize(recipe, progress=silent)
            variant.save(folder / "out", overwrite=True)
            score = scorer.score(load(folder / "out"), windows)
            size = (folder / "out" / "model.safetensors").stat().st_size
            quality = f"{score['kl']:.4f} ± {score['kl_stderr']:.4f} | {score['perplexity']:.2f}"
            print(f"| {label} | {variant.bits_per_weight:.3f} | {size:,} | {quality} |", flush=True)
            study.remove(variant)


def browser(args: argparse.Namespace) -> None:
    from playwright.sync_api import expect

    from tests.widgets.conftest import browser_page, served
    from tests.widgets.test_browser import CHURN, add_cells, footprints, open_lab

    def timed(what: str, changes: list[tuple[Any, str | None]]) -> None:
        times = []
        for control, key in changes:
            page.wait_for_timeout(400)
            times.append(page.evaluate(TIME_A_CHANGE, [control.element_handle(), key]))
        print(f"{what}: median {median(times):.2f} s, slowest {max(times):.2f} s", flush=True)

    with tempfile.TemporaryDirectory() as name, browser_page() as page:
        add_cells(Path(name), CHURN.format(variants=10))
        with served(Path(name), app=False, threads=2) as address:
            screen = open_lab(page, address)
            screen.load(MODEL)
            screen.click("Diagnose", "Playground")
            expect(screen.find(".scatterlayer .point").first).to_be_attached()
            sliders = screen.find(".noUi-handle")
            timed(
                "playground",
                [(sliders.nth(i), key) for i in range(3) for key in ["ArrowLeft"] * 2 + ["ArrowRight"] * 2],
            )
            screen.click("Microscope")
            for what, layer in LAYERS.items():
                screen.field("Layer").select_option(layer)
                screen.sees(f"{layer} at 4 bits")
                page.wait_for_timeout(2000)
                timed(f"microscope, {what}", [(screen.button(bits), None) for bits in "3258634"])
            found = footprints(page, Path(name), 1200)
    for when, footprint in zip(("before", "after"), found, strict=True):
        print(f"{when} 50 selections and 10 variants: {footprint}")


def main() -> None:
    parts = {part.__name__: part for part in (sensitivity, budget, browser)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default=MODEL, help="for budget")
    parser.add_argument("--windows", type=int, default=32, help="for budget: to calibrate on, and to score")
    args = parser.parse_args()
    parts[args.part](args)


if __name__ == "__main__":
    main()
