"""The model runs itself: we record how it calls each block, and replay those calls one block at a time.

So masks, rope tables and whatever else a family passes to its blocks are right without our knowing them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.core.errors import ModelError
from qworkbench.hardware.attention import fused_attention
from qworkbench.models.hooks import first, first_argument, moved, output_of, standing_in
from qworkbench.models.images import ImageIds, ImageWindow, ids_of, run_model
from qworkbench.models.loaded import shared_copy
from qworkbench.models.loading.source import has_vision
from qworkbench.models.offload import is_streamed
from qworkbench.models.structure.streams import SHARED, StreamLayout


def block_paths(model: PreTrainedModel) -> list[str]:
    """The blocks are the list of modules that is as long as the config says, and holds the most weights."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    decoder = {*(model.get_decoder() if has_vision(model.config) else model).modules()}  # a tower may be as deep
    lists = {
        name: sum(tensor.numel() for tensor in (*module.parameters(), *module.buffers()))
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == depth and module in decoder
    }
    if not lists or not depth:
        raise ModelError(
            f"No list of decoder blocks was found in {type(model).__name__}.",
            "Choose a model that is built as a stack of blocks, such as Llama, Qwen2 or GPT-2.",
        )
    path = max(lists, key=lists.__getitem__)
    return [f"{path}.{index}" for index in range(depth)]


def usual_budget(device: torch.device) -> int:
    """A CPU is fastest on batches that stay in its cache, and an accelerator on large ones."""
    return 1024 if device.type == "cpu" else 8192


def batches(windows: Sequence[Sequence[int]], device: torch.device, budget: int | None = None) -> list[Tensor]:
    """Stack windows of one length, so that nothing is ever padded. A batch has `budget` tokens, or one window.

    Those with images come last, each by itself.
    """
    budget, texts = budget or usual_budget(device), [each for each in windows if not isinstance(each, ImageWindow)]
    stacks = (torch.tensor(list(alike)) for _, alike in groupby(sorted(texts, key=len), key=len))
    stacked = [batch.to(device) for ids in stacks for batch in ids.split(max(1, budget // ids.shape[1]))]
    return stacked + [ids_of(each, device) for each in windows if isinstance(each, ImageWindow)]


@dataclass(frozen=True)
class Call:
    """A block's arguments, less the residual stream. There is no cache among them, so a replay has no memory."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    layout: StreamLayout = StreamLayout()  # noqa: RUF009

    def __call__(self, block: Callable[..., Any], stream: Tensor) -> Tensor:
        hidden, shared = self.layout.split(stream)
        kwargs = {**moved(self.kwargs, stream.device), **({SHARED: shared} if shared else {})}
        with fused_attention(stream.device, stream.dtype):
            return self.layout.join(first(block(hidden, *moved(self.args, stream.device), **kwargs)), shared)


class BlockInputCatcher:
    """What comes before and after the blocks: tokens to residual stream, and residual stream to logits.

    It works on a copy, so its hooks never touch a model that another thread may be using.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = shared_copy(model)
        self.blocks = [self.model.get_submodule(path) for path in block_paths(model)]
        # A stand-in for a block has to return the same kind of thing as the block.
        sample = output_of(self.blocks[0], partial(self._run, torch.zeros(1, 2, dtype=torch.long)))
        self._extra_outputs = None if isinstance(sample, Tensor) else len(sample) - 1
        self._layout = StreamLayout.of(self.blocks, first(sample))
        # How many blocks a check should run. A streamed model would have to be read whole for each.
        self.trial_depth = min(len(self.blocks), 2) if is_streamed(model) else len(self.blocks)

    def enter(self, ids: Tensor, *, with_gradients: bool = False) -> tuple[Tensor, list[Call]]:
        """The stream as it enters the first block, and the call to each block. No block is run."""
        streams, calls = [], []

        def record(*args: Any, **kwargs: Any) -> Tensor:
            streams.append(first_argument(args, kwargs))
            others = {key: value for key, value in kwargs.items() if key != "hidden_states"}
            calls.append(Call(args[1:], others, self._layout))
            return streams[-1]

        with self._blocks_replaced_by(record):
            output_of(self.blocks[-1], partial(self._run, ids, with_gradients))
        if isinstance(ids, ImageIds) and not torch.equal(streams[0], streams[-1]):
            raise ModelError(
                f"{self.model.config.model_type} adds to an image's tokens between blocks, which a replay would miss.",
                "Calibrate it on text alone.",
            )
        return self._layout.join(streams[0]), calls

    def final_stream(self, ids: Tensor) -> Tensor:
        """The stream after the last block, by the stock forward. The head is not run."""
        return self.stream_after(ids, len(self.blocks))

    def stream_after(self, ids: Tensor, blocks: int) -> Tensor:
        last, given = self.blocks[blocks - 1], dict[str, Any]()
        with last.register_forward_pre_hook(lambda _, args, kwargs: given.update(kwargs), with_kwargs=True):
            hidden = first(output_of(last, partial(self._run, ids)))
        return self._layout.join(hidden, given.get(SHARED)).to(self.model.device)

    def logits(self, stream: Tensor) -> Tensor:
        """Logits for some tokens of a final stream, through the model's own last norm, head and any cap."""
        hidden = self._layout.split(stream)[0]
        with self._blocks_replaced_by(lambda *args, **kwargs: hidden):
            return self._run(torch.zeros(stream.shape[:2], dtype=torch.long), stream.requires_grad).logits

    def _run(self, ids: Tensor, with_gradients: bool = False) -> Any:
        with torch.set_grad_enabled(with_gradients):
            return run_model(self.model, ids)

    @contextmanager
    def _blocks_replaced_by(self, answer: Callable[..., Tensor]) -> Iterator[None]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            stream = answer(*args, **kwargs)
            return stream if self._extra_outputs is None else (stream, *[None] * self._extra_outputs)

        with ExitStack() as stack:
            for block in self.blocks:
                stack.enter_context(standing_in(block, forward))
            yield
