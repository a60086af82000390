"""The hub's client and transformers wrap each other's errors. Find out what happened underneath."""

from collections.abc import Iterator

from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled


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
