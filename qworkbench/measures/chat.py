"""Talk to the original and its variants side by side. Each turn is a result, and a conversation is its turns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from qworkbench.core.errors import SettingError
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.conversations import Replies
from qworkbench.data.images import with_images
from qworkbench.inference.chat import converse
from qworkbench.inference.generation import Sampling
from qworkbench.inference.prompts import Prompt, as_chat, template_kwargs_of
from qworkbench.measures.common.measure import BAR, measure

if TYPE_CHECKING:
    from qworkbench.study import Study
    from qworkbench.study.variant import Variant


@measure("Chat", order=7, merges=False)
def chat(
    study: "Study",
    prompt: Prompt,
    *variants: "Variant | str",
    image: Any = None,
    after: Replies | None = None,
    tools: Sequence[Any] | None = None,
    enable_thinking: bool | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    max_new_tokens: int = Sampling.max_new_tokens,
    temperature: float = Sampling.temperature,
    top_p: float = Sampling.top_p,
    seed: int = Sampling.seed,
    progress: OnProgress = BAR,
) -> Replies:
    """A reply from the original and each variant. With `after`, each goes on from its own last reply.

    image: for a vision-language model, a path, a file's bytes or a PIL image; or a list of them.
    """
    sampling = Sampling(max_new_tokens, temperature, top_p, seed)
    messages = as_chat(prompt, template_kwargs_of(tools, enable_thinking, chat_template_kwargs))
    messages = with_images(messages, image)
    conversation = after.conversation_id if isinstance(after, Replies) else uuid4().hex[:8]
    chosen = {key: value for key, value in vars(sampling).items() if value != getattr(Sampling, key)}

    def report(event: Progress) -> None:
        progress(replace(event, partial=replace(event.partial, conversation_id=conversation, sampling=chosen)))

    replies = converse(study.models(variants), messages, after, sampling, study.colours, report)
    return replace(replies, conversation_id=conversation, sampling=chosen)


def conversations(study: "Study") -> list[list[Replies]]:
    """Every conversation, as its turns in order. The one that was spoken in last comes last."""
    turns: dict[str, list[Replies]] = {}
    for replies in study.results.tables("chat"):
        turns.setdefault(replies.conversation_id, []).insert(0, replies)
    return [*reversed(turns.values())]


def forget_chat(study: "Study", replies: Replies) -> None:
    """Delete the whole conversation that `replies` is a turn of, and any tokens that were traced in it."""
    if not isinstance(replies, Replies):
        raise SettingError(f"{replies!r} is not a turn of a conversation.", "Give what study.chat() returned.")
    turns = [each for each in study.results.of("chat") if each.result.conversation_id == replies.conversation_id]
    prompts = {reply.prompt_ids for turn in turns for reply in turn.result.values()}
    quoting = [m for m in study.results if any(getattr(m.result, "ids", ())[: len(ids)] == ids for ids in prompts)]
    study.forget(*turns, *quoting)
