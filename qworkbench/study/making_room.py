"""Saving a variant takes copies of it. Where memory is short, the original gives up its room meanwhile."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from qworkbench.core.errors import CheckpointError
from qworkbench.hardware.containers import is_short_of_memory
from qworkbench.hardware.devices import release_memory
from qworkbench.hardware.memory_maps import in_memory, is_mapped, release_pages, spilled

if TYPE_CHECKING:
    from qworkbench.study.state import StudyState


@contextmanager
def original_on_disk(study: "StudyState") -> Iterator[None]:
    """Within this, the weights that only the original has are views of a scratch file. They read the same.

    It does nothing if memory is not short, or another thread is at work on the study.
    """
    if not (is_short_of_memory() and study.lock.acquire(blocking=False)):
        yield
        return
    with ExitStack() as stack:
        stack.callback(study.lock.release)
        shared = {each.data_ptr() for variant in study.variants.values() for each in variant.model.parameters()}
        own = [p for p in study.model.parameters() if p.is_cpu and p.is_contiguous() and p.data_ptr() not in shared]
        moved = []
        study.original.kept.clear()  # a decoder holds the weights' addresses
        with suppress(CheckpointError):  # with no room on the disk either, the save may still fit
            own = [weight for weight in own if not is_mapped(weight)]
            for weight, view in zip(own, spilled(own), strict=True):
                moved.append((weight, weakref.ref(weight.untyped_storage()), weight.storage_offset()))
                weight.data = view
        release_memory()
        try:
            yield
        finally:
            study.original.kept.clear()
            release_memory()
            for weight, storage, offset in moved:
                held = storage()  # by a paused job, say, with which it must go on sharing
                weight.data = in_memory(weight.data) if held is None else weight.new().set_(held, offset, weight.shape)
                release_pages()
