"""Whether the hub can be reached, and what lies under the errors that its client and transformers wrap."""

from collections.abc import Iterator

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

PROBE_SECONDS = 5


def is_offline() -> bool:
    """One try. With no network, the client would try for over twenty seconds for each file, cached model or not."""
    try:
        huggingface_hub.get_session().head(
            huggingface_hub.constants.ENDPOINT, timeout=PROBE_SECONDS, follow_redirects=False
        )
    except Exception as error:  # a hub that is only slow to answer is left to the client
        return isinstance(error, OfflineModeIsEnabled) or type(error).__name__ in (
            "ConnectError",
            "ConnectTimeout",
            "ProxyError",
        )
    return False


def hf_hub_download(repository: str, name: str, repo_type: str) -> str:
    """The client's own, but with no network it goes straight to the cache."""
    return huggingface_hub.hf_hub_download(repository, name, repo_type=repo_type, local_files_only=is_offline())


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
