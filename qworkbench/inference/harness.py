"""A model as lm-eval takes it: the harness's own `HFLM`, over a copy that shares our weights."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from qworkbench.core.errors import SettingError, whole_number
from qworkbench.models.loaded import LoadedModel, shared_copy


def require_harness() -> None:
    if find_spec("lm_eval") is None:
        raise SettingError(
            "Tasks are run by lm-eval, which is not installed.",
            'Install the extra qworkbench[tasks]: in the clone, run pip install ".[tasks]".',
        )


def harness_model(loaded: LoadedModel, batch_size: int = 1) -> Any:
    """`HFLM` gives its tokenizer a pad token and ties its model's head again, so it gets copies of both."""
    require_harness()
    batch_size = whole_number("batch_size", batch_size, 1)
    from qworkbench.inference.harness_lm import EngineLM

    model = shared_copy(loaded.model)
    model.tie_weights = lambda *args, **kwargs: None  # a head that differs from the embeddings has to stay so
    with harness_warnings():  # that it was given a model, and not a name
        return EngineLM(
            loaded, model, backend="causal", tokenizer=copy.deepcopy(loaded.tokenizer), batch_size=batch_size
        )


@contextmanager
def harness_warnings() -> Iterator[list[str]]:
    """What the harness logs meanwhile is not shown. Its warnings are gathered in this list."""
    messages: list[str] = []

    class Gathering(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            messages.append(record.getMessage())

    logger = logging.getLogger("lm_eval")
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [Gathering(logging.WARNING)], False
    try:
        yield messages
    finally:
        logger.handlers, logger.propagate = before
