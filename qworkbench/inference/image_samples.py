"""Samples with images, to calibrate on or to score: an image, a question about it, and an answer."""

from collections.abc import Sequence
from typing import Any

from qworkbench.core.display import ORIGINAL
from qworkbench.core.errors import TextError, whole_number
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.calibration import scarcity_notices
from qworkbench.data.calibration_set import Calibration
from qworkbench.data.evaluation import Evaluation, Protocol, Window
from qworkbench.data.images import image_prompt, listed, with_images
from qworkbench.data.tokens import check_ids, encode, fingerprint, spread
from qworkbench.inference.completion import Completion, turns
from qworkbench.inference.generation import Sampling, stop_ids
from qworkbench.inference.prompts import as_chat
from qworkbench.models.fingerprint import checksum
from qworkbench.models.images import ImageWindow
from qworkbench.models.loaded import LoadedModel

QUESTION = "Describe this image."
ANSWER_TOKENS = 64
MOST_IMAGES = 256  # each is held as the processor gives it, which can take tens of megabytes


def with_image_samples(
    calibration: Calibration, images: Any, loaded: LoadedModel, widest_input: int, report: OnProgress
) -> Calibration:
    """A window for each image joins those of the text."""
    answered = _answered(_asked(_items(images), loaded), loaded, report)
    windows = (*calibration.windows, *(each.ids for each in answered))
    name = f"{calibration.text}, and {_counted(answered)}"
    outdated = scarcity_notices(calibration.windows, widest_input)
    notices = [each for each in calibration.notices if each not in outdated] + scarcity_notices(windows, widest_input)
    return Calibration(name, windows, fingerprint(windows), tuple(notices))


def image_evaluation(
    images: Any, loaded: LoadedModel, count: int | None, cache: dict[Any, Any], report: OnProgress
) -> Evaluation:
    """Only the answers are scored. The last ones that were written stay in `cache`, for the next variant."""
    count = None if count is None else whole_number("windows", count, 1)
    asked = _asked(_items(images, count), loaded)
    key = fingerprint([each for pair in asked for each in pair]), checksum(loaded.model)
    if cache.get(ImageWindow, (None,))[0] != key:
        cache[ImageWindow] = key, _answered(asked, loaded, report)
    windows = cache[ImageWindow][1]
    documents, total = [window.ids for window in windows], len(windows)
    name, longest = f"answers about {_counted(windows)}", max(map(len, documents))
    return Evaluation(windows, Protocol(name, fingerprint(documents), longest, None, total, total), (), documents)


def _items(images: Any, count: int | None = None) -> Sequence[Any]:
    if not (items := listed(images)):
        raise TextError(f"There is no image in {images}.", "Give a folder of images, or a list of them.")
    if len(items := [*spread(items, count)]) > MOST_IMAGES:
        raise TextError(f"There are {len(items):,} images, and the limit is {MOST_IMAGES}.", "Give some of them.")
    return items


def _counted(items: Sequence[Any]) -> str:
    """Their names may be private, and this goes on a model card."""
    return f"{len(items)} image{'s' * (len(items) != 1)}"


def _asked(items: Sequence[Any], loaded: LoadedModel) -> list[tuple[ImageWindow, list[int]]]:
    """Each prompt, and the answer if one was given. All are read before the first slow step."""
    asked = []
    for item in items:
        image, *words = item if isinstance(item, tuple | list) and item else (item,)
        if len(words) > 2 or not all(isinstance(each, str) for each in words):
            raise TextError(
                "A sample has to be an image, (image, question) or (image, question, answer).", "Give texts as strings."
            )
        prompt = image_prompt(loaded, with_images(as_chat(words[0] if words else QUESTION), image))
        asked.append((prompt, encode(loaded, words[1]) if words[1:] else []))
    # With room for a token of the answer.
    check_ids(loaded, [[*prompt, *(answer or [0])] for prompt, answer in asked], "the images")
    return asked


def _answered(asked: Sequence[tuple[ImageWindow, list[int]]], loaded: LoadedModel, report: OnProgress) -> list[Window]:
    """Where no answer was given, the original writes its likeliest."""
    windows, places = [], {getattr(loaded.model.config, f"{kind}_token_id", None) for kind in ("image", "video")}
    for done, (prompt, answer) in enumerate(asked):
        report(Progress("Looking at images", done, len(asked), "images"))
        if not answer:
            most = min(ANSWER_TOKENS, loaded.context - len(prompt)) if loaded.context else ANSWER_TOKENS
            written = turns(loaded, Completion(prompt, Sampling(most)), most, ORIGINAL)
            answer = [token.id for turn in written for token in turn.tokens]
        answer = [token for token in answer if token not in places] or stop_ids(loaded)[:1]  # no image is theirs
        windows.append(Window(prompt.followed_by(answer), len(prompt)))
    return windows
