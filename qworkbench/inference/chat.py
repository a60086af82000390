"""Several models answer one prompt together, taking turns of a few tokens."""

from collections.abc import Mapping

from qworkbench.core.display import ORIGINAL
from qworkbench.core.errors import SettingError
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.conversations import Chat, Replies, Reply
from qworkbench.hardware.devices import explaining_memory_errors
from qworkbench.inference.generation import BadLogits, Sampling, begin_reply, stream_reply
from qworkbench.inference.prompts import Prompt, as_chat, unread_by
from qworkbench.models.finite import non_finite_error
from qworkbench.models.loaded import LoadedModel


def converse(
    models: Mapping[str, LoadedModel],
    prompt: Prompt,
    after: Replies | None,
    sampling: Sampling,
    colours: Mapping[str, int],
    report: OnProgress,
) -> Replies:
    chat = prompt if isinstance(prompt, Chat) else as_chat(prompt)
    return answer(models, {name: _following(after, name, chat) for name in models}, sampling, colours, report)


def answer(
    models: Mapping[str, LoadedModel],
    conversations: Mapping[str, Chat],
    sampling: Sampling,
    colours: Mapping[str, int],
    report: OnProgress,
) -> Replies:
    """Each model's reply to its own conversation."""
    replies = {name: begin_reply(loaded, conversations[name]) for name, loaded in models.items()}
    streams = {name: stream_reply(models[name], reply, sampling) for name, reply in replies.items()}
    unread = [
        f"{models[name].name} has no chat template that reads {variable}, so that changes nothing."
        for name, chat in conversations.items()
        for variable in unread_by(models[name].tokenizer, chat.template_kwargs)
    ]

    def so_far() -> Replies:
        notices = (*_notices(replies, sampling), *dict.fromkeys(unread))
        return Replies(dict(replies), {name: colours.get(name, 0) for name in models}, notices)

    while writing := [name for name, reply in replies.items() if reply.finish is None]:
        for name in writing:
            try:
                with explaining_memory_errors("Shorten the conversation."):
                    replies[name] = next(streams[name])
            except BadLogits as bad:
                original = models[ORIGINAL].model if ORIGINAL in models else None
                raise non_finite_error(name, models[name].model, bad.args[0], original) from None
        written = max(len(reply.token_ids) for reply in replies.values())
        report(Progress("Writing", written, sampling.max_new_tokens, "tokens", so_far()))
    return so_far()


def _following(after: Replies | None, name: str, chat: Chat) -> Chat:
    """A model's own side of the conversation, tools and all. One that joins late takes up the original's."""
    if after is None:
        return chat
    if not isinstance(after, Replies):
        raise SettingError(f"after cannot be {after!r}.", "Give what the last study.chat() returned.")
    last = after[name if name in after else ORIGINAL]
    return Chat([*last.conversation, *chat], {**last.template_kwargs, **chat.template_kwargs})


def _notices(replies: Mapping[str, Reply], sampling: Sampling) -> tuple[str, ...]:
    notices = []
    if any(reply.mode == "completion" for reply in replies.values()):
        notices.append("A base model has no chat template, so it continues your text rather than answering it.")
    if any(r.finish == "length" and len(r.token_ids) < sampling.max_new_tokens for r in replies.values()):
        notices.append("A reply was cut short at the end of the model's context. Start a new conversation.")
    return tuple(notices)
