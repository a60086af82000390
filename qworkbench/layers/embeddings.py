"""A model's embeddings and its head, held in less than the dtype that it computes in.

They are half of a small model's file. Widened to float32, they would outweigh all its packed layers twice over.
"""

import copy
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from qworkbench.core.errors import ModelError
from qworkbench.grids import QuantizedWeight
from qworkbench.hardware.memory_maps import in_memory
from qworkbench.kernels.tiles import expanded_at_once, plus
from qworkbench.layers.packed_linear import PackedLinear
from qworkbench.models.linear import bias_of, float_layer


class PackedHead(PackedLinear):
    """A quantized matrix with a row for each token."""

    @property
    def weight(self) -> Tensor:
        """A copy, for code that expects an ordinary layer."""
        return self.quantized_weight().dequantize()

    def rows(self, ids: Tensor) -> Tensor:
        # Unlike indexing, this refuses an id that is negative, or falls in the last tile's padding.
        ids = torch.arange(self.out_features, device=ids.device).index_select(0, ids)
        return self.tiles.weight(ids).dequantize()


class HalfHead(nn.Module):
    """The same matrix in its checkpoint's 16 bits. It is widened as it is used, so nothing is lost."""

    bits: Tensor

    def __init__(self, W: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = W.shape
        self._held = W.dtype
        # As integers, or transformers would take their dtype for the model's.
        self.register_buffer("bits", in_memory(W.detach()).view(torch.int16))
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    @property
    def matrix(self) -> Tensor:
        return self.bits.view(self._held)

    @property
    def weight(self) -> Tensor:
        """A copy, for code that expects an ordinary layer."""
        return self.matrix.float()

    def rows(self, ids: Tensor) -> Tensor:
        return self.matrix.index_select(0, ids)

    def to_float(self, dtype: torch.dtype) -> nn.Module:
        return float_layer(self.matrix.to(dtype), bias_of(self), conv1d=False)

    def forward(self, x: Tensor) -> Tensor:
        return plus(self._product(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], self.out_features), self.bias)

    def _product(self, x: Tensor) -> Tensor:
        W = self.matrix
        if len(x) <= 4 and x.is_cpu and W.is_cpu and not x.requires_grad and not torch.compiler.is_compiling():
            from qworkbench.kernels.cpu import products  # numba takes a second to import

            if products.can_read_floats(W):
                return products.float_product(W, x)
        parts = W.split(max(1, expanded_at_once(W.device) // self.in_features))
        return torch.cat([F.linear(x, part.to(x.dtype)) for part in parts], -1)

    def extra_repr(self) -> str:
        return f"{self.in_features} → {self.out_features}, {self._held}"


Head = PackedHead | HalfHead


class Lookup(nn.Module):
    """Stands in for the embeddings `ordinary`. If it is `tied`, its table is the model's head."""

    table: Head
    like: Tensor
    scale: Tensor | None

    def __init__(self, ordinary: nn.Module, table: Head, tied: bool, dtype: torch.dtype) -> None:
        super().__init__()
        emptied = copy.copy(ordinary)
        emptied._parameters = {"weight": None}
        self._emptied = [emptied]  # in a list, so that it is no child
        self.register_buffer("scale", getattr(ordinary, "embed_scale", None), persistent=False)
        self.num_embeddings, self.embedding_dim = table.out_features, table.in_features
        self.tied = tied
        if tied:
            vars(self)["table"] = table  # not as a child, so that the head keeps its one name
        else:
            self.table = table
        # An empty tensor, through which `model.to(dtype)` tells us what to return.
        self.like = nn.Parameter(next(table.buffers()).new_empty(0, dtype=dtype), requires_grad=False)

    @property
    def weight(self) -> Tensor:
        """A copy, for code that expects ordinary embeddings."""
        return self.table.weight.to(self.like.dtype)

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.table.rows(ids.flatten()).to(self.like.dtype).view(*ids.shape, self.embedding_dim)
        return rows if self.scale is None else rows * self.scale.to(rows.dtype)

    def ordinary(self, weight: nn.Parameter) -> nn.Module:
        """The embeddings that this stood in for, with this weight."""
        embeddings = copy.deepcopy(self._emptied[0]).to(weight.device)
        embeddings.weight = weight
        return embeddings


def name_of(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, each in model.named_modules() if each is module)


def is_plain(module: nn.Module | None) -> bool:
    """Whether we can stand in for it. Gemma's embeddings only add a factor; other subclasses may do anything."""
    scaled = type(module).__name__.endswith("ScaledWordEmbedding") and isinstance(
        getattr(module, "embed_scale", 0), Tensor
    )
    return type(module) is nn.Linear or (
        (type(module) is nn.Embedding or scaled) and getattr(module, "max_norm", None) is None
    )


def is_tied(model: PreTrainedModel) -> bool:
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if isinstance(embeddings, Lookup):
        return embeddings.tied
    return not isinstance(head, Head) and getattr(head, "weight", None) is embeddings.weight


def pack_embeddings(model: PreTrainedModel, embeddings: QuantizedWeight | None, head: QuantizedWeight | None) -> None:
    """None leaves one in float. Giving both the same weight ties them."""
    new_head = None if head is None else PackedHead(head, bias_of(model.get_output_embeddings()))
    table = None if embeddings is None else new_head if embeddings is head else PackedHead(embeddings, None)
    install_embeddings(model, table, new_head)


def hold_embeddings(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Keep float embeddings and heads in their 16 bits, though the model is about to be widened to `dtype`."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = is_tied(model)
    if model.dtype.itemsize >= dtype.itemsize or (tied and not (is_plain(embeddings) and is_plain(head))):
        return
    new_head = HalfHead(head.weight, bias_of(head)) if is_plain(head) else None
    install_embeddings(
        model, new_head if tied else HalfHead(embeddings.weight, None) if is_plain(embeddings) else None, new_head
    )


def restore_embeddings(model: PreTrainedModel, dtype: torch.dtype, kind: Any) -> None:
    """Turn embeddings and heads of this kind back into ordinary layers in `dtype`, tied as they were."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if isinstance(head, kind):
        swap(model, head, head.to_float(dtype))
    if isinstance(embeddings, Lookup) and isinstance(embeddings.table, kind):
        holder = model.get_output_embeddings() if embeddings.tied else embeddings.table.to_float(dtype)
        swap(model, embeddings, embeddings.ordinary(holder.weight))


def half_bytes(model: PreTrainedModel) -> int:
    """What embeddings and heads that are held in 16 bits take. They are not among the model's parameters."""
    return sum(module.bits.nbytes for module in model.modules() if isinstance(module, HalfHead))


def swap(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    model.set_submodule(name_of(model, old), new)


def install_embeddings(model: PreTrainedModel, table: Head | None, head: Head | None) -> None:
    dtype = model.dtype
    if head is not None:
        swap(model, model.get_output_embeddings(), head)
    if table is not None:
        swap(model, model.get_input_embeddings(), Lookup(model.get_input_embeddings(), table, table is head, dtype))
    if head is not None or table is not None:  # transformers' own would look for Parameters that are not there
        model.tie_weights, model.resize_token_embeddings = _already_tied, _refuse_resizing


def _already_tied(*args: object, **kwargs: object) -> None:
    """Embeddings and a head that were tied are one table."""


def _refuse_resizing(*args: object, **kwargs: object) -> NoReturn:
    raise ModelError("This variant's embeddings or head cannot be resized.", "Resize the original, and quantize that.")
