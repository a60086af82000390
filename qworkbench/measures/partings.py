"""Put many prompts to the original and its variants, and note where each answer leaves the original's."""

from collections.abc import Mapping, Sequence

from qworkbench.core.display import ORIGINAL
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.inference.chat import converse
from qworkbench.inference.generation import Sampling, begin_reply
from qworkbench.inference.prompts import as_chat
from qworkbench.models.loaded import LoadedModel
from qworkbench.results.arena import Partings


def find_partings(
    models: Mapping[str, LoadedModel],
    prompts: Sequence[str],
    sampling: Sampling,
    colours: Mapping[str, int],
    notices: Sequence[str],
    report: OnProgress,
) -> Partings:
    for prompt in prompts:  # one that is too long should stop us now
        begin_reply(models[ORIGINAL], as_chat(prompt))
    places: dict[str, list[int | None]] = {name: [] for name in models if name != ORIGINAL}
    said = dict.fromkeys(notices)
    for done, prompt in enumerate(prompts):

        def tick(event: Progress, done: int = done) -> None:
            report(Progress("Answering", done + event.done / event.total, len(prompts), "prompts"))

        replies = converse(models, prompt, None, sampling, colours, tick)
        said |= dict.fromkeys(replies.notices)
        for name, own in places.items():
            own.append(replies.first_difference(name))
    entries = {name: tuple(own) for name, own in places.items()}
    return Partings(
        entries, {name: colours[name] for name in entries}, tuple(prompts), sampling.max_new_tokens, tuple(said)
    )
