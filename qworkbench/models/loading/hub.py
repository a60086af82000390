"""Whether the hub can be reached, and what lies under the errors that its client and transformers wrap."""

from collections.abc import Iterator

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers

PROBE_SECONDS = 5
UNREACHABLE = "The hub cannot be reached"
_ANSWERS = {
    403: (
        "The hub refuses access",
        "Check that your token may read it (`hf auth whoami`) and that no proxy forbids it",
    ),
    429: ("The hub has had too many requests from you", "Wait a few minutes, or raise the limit with `hf auth login`"),
    500: ("The hub is out of service", "Try again later"),
}


def obstacle(url: str) -> str | None:
    """What keeps the hub from serving this file for now, in words. Only the cache is of use then.

    It is one try. The client would go on trying for minutes for each file, cached or not.
    """
    try:
        headers, session = build_hf_headers(), huggingface_hub.get_session()
        answer = session.head(url, headers=headers, timeout=PROBE_SECONDS, follow_redirects=False)
    except Exception as error:  # a hub that is only slow to answer is left to the client
        offline = type(error).__name__ in ("ConnectError", "ConnectTimeout", "ProxyError")
        return UNREACHABLE if offline or isinstance(error, OfflineModeIsEnabled) else None
    status = (
        200 if answer.headers.get("X-Error-Code") == "GatedRepo" else answer.status_code
    )  # the client explains that
    return _in_words(status) if status in (403, 429) or status >= 500 else None


def hf_hub_download(repository: str, name: str, repo_type: str) -> str:
    """The client's own, but it goes straight to the cache if the hub is out of service."""
    cache_only = bool(obstacle(huggingface_hub.hf_hub_url(repository, name, repo_type=repo_type)))
    return huggingface_hub.hf_hub_download(repository, name, repo_type=repo_type, local_files_only=cache_only)


def refusal(error: BaseException) -> str | None:
    """The hub's answer that lies under an error, if it was a refusal. The client reports those as a lost connection."""
    answers = (getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes(error))
    return next((_in_words(status) for status in answers if status in (403, 429) or status >= 500), None)


def remedy_for(obstacle: str) -> str:
    if obstacle == UNREACHABLE:
        return "Unset HF_HUB_OFFLINE" if huggingface_hub.constants.HF_HUB_OFFLINE else "Connect to the network"
    return _ANSWERS[next(status for status, (words, _) in _ANSWERS.items() if obstacle.startswith(words))][1]


def _in_words(status: int) -> str:
    return f"{_ANSWERS[min(status, 500)][0]} ({status})"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def is_unreachable(error: BaseException) -> bool:
    """The HTTP library's errors are known by name, since which library it is depends on the client's version."""
    return any(
        isinstance(cause, LocalEntryNotFoundError | OfflineModeIsEnabled | ConnectionError | TimeoutError)
        or any(kind.__name__ == "TransportError" for kind in type(cause).__mro__)
        for cause in causes(error)
    )
