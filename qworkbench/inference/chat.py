"""Several models answer one prompt together, taking turns of a few tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from qworkbench.core.display import ORIGINAL
from qworkbench.core.errors import SettingError
from qworkbench.core.progress import OnProgress, Progress
from qworkbench.data.chats import has_template
from qworkbench.data.conversations import Chat, Replies, Reply
from qworkbench.data.images import image_prompt, images_in
from qworkbench.inference.completion import Completion, turns
from qworkbench.inference.generation import Sampling
from qworkbench.inference.prompts import Prompt, as_chat, prompt_ids, unread_by
from qworkbench.models.loaded import LoadedModel

# A decoder writes only this many at a time, so that several models can take turns on one thread.
TOKENS_PER_TURN = 4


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
    streams = {name: stream_reply(name, models, reply, sampling) for name, reply in replies.items()}
    unread = [
        f"{models[name].name} has no chat template that reads {variable}, so that changes nothing."
        for name, chat in conversations.items()
        for variable in unread_by(models[name].tokenizer, chat.template_kwargs)
    ]

    def so_far() -> Replies:
        notices = (*_notices(replies, sampling), *dict.fromkeys(unread))
        return Replies(dict(replies), {name: colours.get(name, 0) for name in models}, notices)

    report(Progress("Writing", 0, sampling.max_new_tokens, "tokens", so_far()))
    while writing := [name for name, reply in replies.items() if reply.finish is None]:
        for name in writing:
            replies[name] = next(streams[name])
        written = max(len(reply.token_ids) for reply in replies.values())
        report(Progress("Writing", written, sampling.max_new_tokens, "tokens", so_far()))
    return so_far()


def begin_reply(loaded: LoadedModel, chat: Chat) -> Reply:
    ids = image_prompt(loaded, chat) if images_in(chat) else prompt_ids(loaded.tokenizer, chat)
    if loaded.context and len(ids) >= loaded.context:
        raise SettingError(
            f"The conversation is {len(ids)} tokens long, and {loaded.name} reads at most {loaded.context}.",
            "Shorten it, or start a new one.",
        )
    mode = "chat" if has_template(loaded.tokenizer) or images_in(chat) else "completion"
    return Reply(tuple(chat), mode, tuple(ids), template_kwargs=chat.template_kwargs)


def stream_reply(name: str, models: Mapping[str, LoadedModel], reply: Reply, sampling: Sampling) -> Iterator[Reply]:
    """Yield one model's reply after each of its turns. The last one has its `finish` set."""
    loaded = models[name]
    room = loaded.context - len(reply.prompt_ids) if loaded.context else sampling.max_new_tokens
    chat = Chat(reply.messages, reply.template_kwargs)
    asked = Completion(
        image_prompt(loaded, chat) if images_in(chat) else reply.prompt_ids,
        replace(sampling, max_new_tokens=min(sampling.max_new_tokens, room)),
        reply.messages,
        runs_on=reply.mode == "completion",
        shows_special_tokens=bool(reply.template_kwargs.get("tools")),  # many models mark a call with them
    )
    timed, seconds = 0, 0.0
    for turn in turns(loaded, asked, TOKENS_PER_TURN, name, models[ORIGINAL].model if ORIGINAL in models else None):
        if reply.token_ids:  # the first turn reads the prompt and prepares kernels, so it is not timed
            timed, seconds = timed + len(turn.tokens), seconds + turn.seconds
        reply = replace(
            reply,
            token_ids=(*reply.token_ids, *(token.id for token in turn.tokens)),
            pieces=(*reply.pieces, *(token.text for token in turn.tokens)),
            finish=turn.tokens[-1].finish,
            tokens_per_second=timed / seconds if timed else None,
            path=turn.path,
            path_note=turn.path_note,
        )
        yield reply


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
