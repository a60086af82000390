"""A stand-in for a GPU: a device whose tensors hold CPU tensors, and are as strict as CUDA's.

They refuse to meet a CPU tensor or to become NumPy arrays, which catches the usual faults of code that has
only ever run on a CPU. Importing this registers the device for good, so it is used in a process of its own.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("simulated")
DEVICE = torch.device("simulated", 0)
aten = torch.ops.aten
# CUDA allows these to mix devices too: copies, and indexing with indices that are on the host.
MAY_MIX = {aten.copy_.default, aten.index.Tensor, aten.index_put_.default}


class Simulated(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        if held.is_floating_point() and held.itemsize == 1:
            raise TypeError(f"as on Apple's GPUs, there is no {held.dtype} here")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            held.shape,
            strides=held.stride(),
            storage_offset=held.storage_offset(),
            dtype=held.dtype,
            device=DEVICE,
        )
        tensor.held = held
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run_on_host(op, args, kwargs or {})

    def tolist(self):
        return self.held.tolist()

    def numpy(self, **options):
        raise TypeError("can't convert a simulated tensor to numpy; use .cpu() first")

    def __repr__(self):
        return f"Simulated({self.held!r})"


def run_on_host(op, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    on_host = [tensor for tensor in tensors if not isinstance(tensor, Simulated) and tensor.dim() > 0]
    may_mix = op is aten.copy_.default or (op in MAY_MIX and isinstance(args[0], Simulated))
    if on_host and not may_mix:
        raise RuntimeError(f"{op} expected all tensors to be on the same device, but found simulated:0 and cpu")
    target = kwargs.get("device")
    leaves_device = target is not None and target.type != DEVICE.type
    if target is not None and not leaves_device:
        kwargs = {**kwargs, "device": torch.device("cpu")}

    given = {id(getattr(tensor, "held", tensor)): tensor for tensor in tensors}
    args, kwargs = tree_map(lambda leaf: leaf.held if isinstance(leaf, Simulated) else leaf, (args, kwargs))
    result = op(*args, **kwargs)

    def wrap(leaf):
        if not isinstance(leaf, torch.Tensor) or leaves_device:
            return leaf
        return given[id(leaf)] if id(leaf) in given else Simulated(leaf)  # an in-place op returns its argument

    return tree_map(wrap, result)


# Ops that make a tensor from nothing, or copy one from the host, reach the backend and not the subclass.
library = torch.library.Library("aten", "IMPL")
for made in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
):
    library.impl(made, lambda *args, op=made, **kwargs: run_on_host(op, args, kwargs), "PrivateUse1")


def copy_from_host(source, destination, non_blocking=False):
    getattr(destination, "held", destination).copy_(getattr(source, "held", source))
    return destination


library.impl("_copy_from", copy_from_host, "PrivateUse1")
