"""One backward pass through the original, to learn how an error at each layer's output would reach the logits.

The gradient of KL from the original is 0 at the original, so the cost of a small error lies in the second
derivative. At the logits that is diag(p) − p pᵀ, for the predicted probabilities p. So we send back a random
vector that has just that covariance. Its gradient D at a layer's output then has the second derivative there
as its own covariance. No labels are needed, and the noise is far less than a sampled label's would be.

A streamed model is never whole. On the way forward, each block's inputs are kept on disk. On the way back, each block
is read and run again from those, and hands the gradient at its input to the one before it.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.core.progress import OnProgress, Progress
from qworkbench.hardware.devices import release_memory
from qworkbench.hardware.memory_maps import release_pages, spilled
from qworkbench.models.images import run_model
from qworkbench.models.loaded import shared_copy, working_copy
from qworkbench.models.offload import copies_blocks
from qworkbench.models.structure.catcher import BlockInputCatcher, block_paths

LOGIT_ROWS = 128
TASK = "Tracing errors"
# A module's name, the window's number, and the module's arguments, keyword arguments and output.
Observer = Callable[[str, int, Any, Any, Any], None]


@torch.enable_grad()
def trace_back(
    original: PreTrainedModel,
    windows: Sequence[Tensor],
    seed: int,
    names: Collection[str],
    observe: Observer,
    report: OnProgress,
    finished: Callable[[str], None] = lambda path: None,
) -> None:
    """Run each window forward and a random vector back. To get a named module's D, `observe` hooks its output.

    If it goes block by block, `finished` is told the path of each block that every window has gone back through.
    """
    model, generator = shared_copy(original, for_gradients=True), torch.Generator().manual_seed(seed)
    if copies_blocks(model):
        _block_by_block(BlockInputCatcher(model), windows, generator, names, observe, report, finished)
        return
    modules = {name: model.get_submodule(name) for name in names}
    for number, window in enumerate(windows):
        report(Progress(TASK, number, len(windows), "samples"))
        with _observed(modules, observe, number), _from_embeddings(model):
            logits = run_model(model, window).logits
        _send_back(logits[0], generator)
        del logits


def _block_by_block(
    catcher: BlockInputCatcher,
    windows: Sequence[Tensor],
    generator: torch.Generator,
    names: Collection[str],
    observe: Observer,
    report: OnProgress,
    finished: Callable[[str], None],
) -> None:
    model, paths, kept = catcher.model, block_paths(catcher.model), []
    streams, calls = (list(each) for each in zip(*(catcher.enter(window) for window in windows), strict=True))

    def in_turn(steps_done: int) -> Iterator[int]:
        for number in range(len(windows)):
            report(Progress(TASK, (steps_done + number / len(windows)) / 2, len(paths), "blocks"))
            yield number

    for index, waiting in enumerate(catcher.blocks):
        kept.append(spilled(streams))
        block = working_copy(waiting, model.device, model.dtype)
        for number in in_turn(index):
            streams[number] = calls[number][index](block, streams[number])
        del block
        release_memory()

    inside = {path: {n: n[len(path) + 1 :] for n in names if f"{n}.".startswith(f"{path}.")} for path in paths}
    ends = {name: model.get_submodule(name) for name in {*names}.difference(*inside.values())}
    gradients: list[Any] = streams  # each takes the place of its stream
    for number, stream in enumerate(streams):
        with _observed(ends, observe, number), _from_embeddings(model):
            _send_back(catcher.logits(stream.requires_grad_().clone())[0], generator)
        gradients[number] = stream.grad

    for index, path in reversed([*enumerate(paths)]):
        block, entering = working_copy(catcher.blocks[index], model.device, model.dtype), kept.pop()
        modules = {name: block.get_submodule(own) for name, own in inside[path].items()}
        for number in in_turn(2 * len(paths) - 1 - index):
            stream = entering[number].to(model.device, copy=True).requires_grad_()
            with _observed(modules, observe, number):
                calls[number][index](block, stream.clone()).backward(gradients[number])
            gradients[number] = stream.grad
        del block, modules
        finished(path)
        release_memory()

    for number, window in enumerate(windows if ends else ()):
        with _observed(ends, observe, number), _from_embeddings(model):
            catcher.enter(window, with_gradients=True)[0].backward(gradients[number])
    release_pages()


@contextmanager
def _observed(modules: dict[str, nn.Module], observe: Observer, number: int) -> Iterator[None]:
    def hook(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        observe(name, number, args, kwargs, output)

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(hook, name), with_kwargs=True))
        yield


def _from_embeddings(model: PreTrainedModel) -> Any:
    """While this holds, all that follows the embeddings has a gradient."""

    def start(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        leaf = output if output.requires_grad else output.detach().requires_grad_()
        return leaf.clone()  # some families go on to change it in place

    return model.get_input_embeddings().register_forward_hook(start)


def _send_back(logits: Tensor, generator: torch.Generator) -> None:
    logits.backward(torch.cat([_probe(some, generator) for some in logits.detach().split(LOGIT_ROWS)]))


def _probe(logits: Tensor, generator: torch.Generator) -> Tensor:
    p = logits.float().softmax(-1)
    signs = torch.randint(2, p.shape, generator=generator, dtype=torch.int8).to(p.device) * 2 - 1
    probe = p.sqrt() * signs
    return (probe - p * probe.sum(-1, keepdim=True)).to(logits.dtype)
