"""The Python that makes a study again: its model, its calibration and its variants.

It is written from what the study holds, so it is the same whether clicks or cells made that, and after a reload.
"""

from collections.abc import Iterator
from typing import Literal

from qworkbench.core.files import expanded, plain_key
from qworkbench.data.calibration_set import Calibration
from qworkbench.data.sources import CORPORA
from qworkbench.models.images import ImageWindow
from qworkbench.study import Study
from qworkbench.study.variant import Variant
from qworkbench.widgets.calls import call

Needs = Literal["nothing", "model", "calibration", "variants"]  # each needs those before it too
IMPORT = "import qworkbench as qw"


def head_of(study: Study | None, needs: Needs) -> str:
    """What has to stand before a step's own lines, for them to run in a new kernel."""
    if study is None or needs == "nothing":
        return IMPORT
    lines = [IMPORT, "", loading(study)]
    if needs != "model":
        lines += making(study, [*study.variants.values()] if needs == "variants" else [])
    return "\n".join(lines)


def loading(study: Study) -> str:
    original = study.original
    if original.location is None:
        return "study = qw.Study(model, tokenizer=tokenizer)  # it was given as an object, which no line here can make"
    settings = {
        "base": original.source.location if original.adapter and original.source else None,
        "device": study.summary.device,
        "dtype": study.summary.dtype,
        "trust_remote_code": original.trusted or None,
    }
    return f"study = {call('qw.Study', original.location, **settings)}"


def making(study: Study, variants: list[Variant]) -> Iterator[str]:
    """Each variant after the calibration that it had, and then the calibration that the study has now."""
    last = None
    for variant in variants:
        if (seen := variant.provenance.seen) and (line := calibrating(seen)) != last:
            yield (last := line)
        yield _making_one(variant)
    if study.calibration and (line := calibrating(study.calibration)) != last:
        yield line


def calibrating(calibration: Calibration) -> str:
    """By the text's name or path. A text that was pasted or uploaded has neither, so its tokens are written out."""
    images = any(isinstance(window, ImageWindow) for window in calibration.windows)
    note = "  # It also had images: give them as images=." * images
    if calibration.asked and _has_a_name(calibration):
        text, samples, seq_len = calibration.asked
        return call("study.calibrate", text, samples=samples, seq_len=seq_len) + note
    windows = [[*window] for window in calibration.windows if not isinstance(window, ImageWindow)]
    return f"study.calibrate({windows}){note}"


def _has_a_name(calibration: Calibration) -> bool:
    if calibration.asked is None:
        return False
    text = calibration.asked[0]
    return plain_key(text) in CORPORA or any(expanded(path).exists() for path in (text, text.partition("#")[0]))


def _making_one(variant: Variant) -> str:
    made = variant.provenance
    if made.loaded_from:
        return f"study.add({call('qw.load', made.loaded_from)}, name={variant.name!r})"
    if made.recipe is None or made.recipe.stack.solver.takes_function:
        return f"# {variant.name!r} was made by code of your own, which the study does not hold."
    recipe = made.asked or made.recipe
    # A budget is spent on the whole calibration, of which a variant with `max_tokens` keeps only its own part.
    if recipe.budgeted and recipe.max_tokens and not (made.seen and _has_a_name(made.seen)):
        recipe = made.recipe
    return call("study.quantize", recipe, name=variant.name)
