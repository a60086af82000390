"""Look inside a forward pass, stop it early, or stand in for part of it. Nothing outlives its `with`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Observer = Callable[[str, Tensor, Any], None]


class _Stop(Exception):
    """Ends a forward pass. It carries the `run` to end, since runs may be nested, and what was seen."""


def _run_until_stopped(run: Callable[[], object]) -> Any:
    try:
        run()
    except _Stop as stop:
        if stop.args[0] is not run:
            raise
        return stop.args[1]
    raise RuntimeError("The forward pass never reached the module that was being watched.")


def first(output: Any) -> Tensor:
    """Some modules return a tensor, and some a tuple that starts with it."""
    return output if isinstance(output, Tensor) else output[0]


def first_argument(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


def rows(tensor: Tensor) -> Tensor:
    """One row for each token, in float32."""
    return tensor.reshape(-1, tensor.shape[-1]).float()


def with_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Change tensors at any depth: rope tables, for one, arrive inside a tuple."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(with_tensors(item, change) for item in value)
    if type(value) is dict:
        return {key: with_tensors(item, change) for key, item in value.items()}
    return value


def moved(value: Any, device: torch.device) -> Any:
    return with_tensors(value, lambda tensor: tensor.to(device))


@contextmanager
def watching(modules: Mapping[str, nn.Module], observe: Observer) -> Iterator[None]:
    """Call `observe(name, input, output)` after each of the modules runs."""
    with ExitStack() as hooks:
        for name, module in modules.items():

            def hook(_: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Any, name: str = name) -> None:
                observe(name, first_argument(args, kwargs), output)

            hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield


def input_of(module: nn.Module, run: Callable[[], object]) -> Tensor:
    """Run only as far as `module`, and return what it was about to be given."""

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: Any) -> None:
        raise _Stop(run, first_argument(args, kwargs))

    with module.register_forward_pre_hook(hook, with_kwargs=True):
        return _run_until_stopped(run)


def output_of(module: nn.Module, run: Callable[[], object]) -> Any:
    """Run only until `module` has returned, and return its output."""

    def observe(name: str, given: Tensor, output: Any) -> None:
        raise _Stop(run, output)

    with watching({"": module}, observe):
        return _run_until_stopped(run)


@contextmanager
def standing_in(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Have `forward` answer for a module. It keeps its attributes, which the model around it may read."""
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


def is_patched(module: nn.Module, trusted: tuple[str, ...] = ()) -> bool:
    """Whether it has a `forward` of its own, or a hook from outside the `trusted` packages.

    transformers leaves hooks of its own behind after `output_hidden_states=True`, and those are idle.
    """
    hooks, known = (*module._forward_hooks.values(), *module._forward_pre_hooks.values()), ("transformers.", *trusted)
    return "forward" in vars(module) or not all(getattr(hook, "__module__", "").startswith(known) for hook in hooks)
