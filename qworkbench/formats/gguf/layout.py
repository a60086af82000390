"""Where each of a model's tensors lies in a GGUF file: its name, its order, and what it is stacked with."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qworkbench.formats.common.spec import stored_layers
from qworkbench.formats.gguf.architectures import family_of
from qworkbench.formats.gguf.families import Family
from qworkbench.formats.gguf.traits import Config, head_size
from qworkbench.layers.embeddings import is_tied, name_of
from qworkbench.models.linear import is_conv1d
from qworkbench.models.structure.catcher import block_paths

Shape = tuple[int, ...]
Change = tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]  # to the file's values, and back
PLUS_ONE: Change = (lambda gain: gain + 1, lambda gain: gain - 1)
FROM_LOGARITHM: Change = (lambda logarithm: -logarithm.exp(), lambda decay: (-decay).log())
CHANGE_ERROR = 1e-6  # what float32 may lose on the way there and back

LATENT = "kv_b_proj"  # llama.cpp multiplies by half of it transposed, so its rows cannot be in blocks
# The `gguf` package knows tensors as checkpoints spell them. These turn a model's own names into such spellings.
_SPELLINGS = (
    (r"\.\d+(?=\.weight$)", ""),
    (r"(?<=\d)\.(\w+\.)?experts\.\d+\.", ".mlp.experts."),
    (r"_(bias)$", r".\1"),
    (r"\.dt\.bias$", ".dt_proj.bias"),
    (r"(sinks|layer_scalar|correct_output_scale)$", r"\1.weight"),
    (r"block_sparse_moe\.router", r"\g<0>.layer"),
    (r"router\.scale$", "router.proj.scale"),
    (r"router\.per_expert_scale$", "mlp.experts.down_proj.scale"),
    (r"^model(?=\.layers\.\d+\.mixer\.)", "backbone"),
    (r"^model(?=\.norm_f\.)", "backbone"),
)
_IN_FLOAT32 = re.compile(r"bias$|ssm_[ad]$|ssm_norm|conv1d|shortconv\.conv|ffn_gate_inp|position_embd|altup_\w+_coef")


@dataclass(frozen=True, eq=False)
class FileTensor:
    """A tensor of the file. It is made of `keys`, one after another; or with none, of zeros that nothing reads.

    rows, columns: which of theirs each of its own is. turned: its last two axes are swapped, if it is in float.
    """

    name: str
    keys: tuple[str, ...]
    shape: Shape
    rows: Tensor | None = None
    columns: Tensor | None = None
    turned: bool = False
    change: Change | None = None

    @property
    def is_matrix(self) -> bool:
        """llama.cpp reads only these in blocks or in 16 bits. The other tensors are stored in float32."""
        return len(self.shape) > 1 and not _IN_FLOAT32.search(self.name)


def file_layout(model: PreTrainedModel, found: Collection[str] = ()) -> list[FileTensor]:
    """Of the language model. `found` are the names in a file that is being read, since some have two layouts."""
    family, config = family_of(model.config), model.config.get_text_config()
    stacks: dict[str, list[FileTensor]] = {}
    for key, (spelling, shape) in _own_tensors(model).items():
        if key.endswith(".weight") and is_conv1d(model.get_submodule(key.removesuffix(".weight"))):
            tensors = [FileTensor(spelling, (key,), shape[::-1], turned=True)]
        else:
            tensors = _pieces(FileTensor(spelling, (key,), shape), family, config, found)
        for tensor in tensors:
            named = _arranged(replace(tensor, name=_name(tensor.name, family, config)), family, config)
            stacks.setdefault(named.name, []).append(named)
    layout = [_stacked(stack) for stack in stacks.values()]
    return [*layout, *_unread(layout, family, config, found)]


def grouped(layout: Iterable[FileTensor]) -> list[list[FileTensor]]:
    """Together, those that are pieces of the same tensors of ours."""
    groups: dict[tuple[str, ...], list[FileTensor]] = {}
    for tensor in layout:
        groups.setdefault(tensor.keys, []).append(tensor)
    return [pieces for keys, pieces in groups.items() if keys]


def tiled_values(config: Config) -> Tensor | None:
    """Our value head at each of llama.cpp's places. It gives them to the key heads in turn, and not in runs."""
    if not family_of(config).tiled_values or config.linear_num_value_heads == config.linear_num_key_heads:
        return None
    return torch.arange(config.linear_num_value_heads).view(config.linear_num_key_heads, -1).T.flatten()


def _own_tensors(model: PreTrainedModel) -> dict[str, tuple[str, Shape]]:
    """By key: what a model of text alone would call it, and its shape. A packed layer counts as its weight."""
    packed = {layer.name: (layer.outputs, layer.inputs) for layer in stored_layers(model)}
    ends = {name_of(model, end): end for end in (model.get_input_embeddings(), model.get_output_embeddings())}
    shapes = {f"{name}.weight": shape for name, shape in packed.items()}
    shapes |= {f"{name}.weight": (model.config.get_text_config().vocab_size, _width(model)) for name in ends}
    tensors = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        path, _, own = key.rpartition(".")
        path = path.removesuffix(".table")
        is_weight = f"{path}.weight" in shapes and own != "bias"
        tensors[f"{path}.weight" if is_weight else key] = shapes[f"{path}.weight"] if is_weight else tuple(tensor.shape)
    tensors, head = tensors | shapes, [*ends][1]
    if is_tied(model):
        del tensors[f"{head}.weight"]
    inner = block_paths(model)[0].rsplit(".", 2)[0] + "."
    prefix = inner if model.config.get_text_config() is model.config else "model."
    return {
        key: (prefix + key.removeprefix(inner) if key.startswith(inner) else "lm_head" + key.removeprefix(head), shape)
        for key, shape in tensors.items()
        if key.startswith((inner, f"{head}."))
    }


def _width(model: PreTrainedModel) -> int:
    return model.config.get_text_config().hidden_size


@cache
def _table(architecture: str, blocks: int) -> Any:
    from gguf import MODEL_ARCH_NAMES, TensorNameMap

    return TensorNameMap({name: number for number, name in MODEL_ARCH_NAMES.items()}[architecture], blocks)


def _name(spelling: str, family: Family, config: Config) -> str:
    """From one such as "model.layers.3.mlp.up_proj.weight" to "blk.3.ffn_up.weight", by llama.cpp's own table."""
    for pattern, replacement in _SPELLINGS:
        spelling = re.sub(pattern, replacement, spelling)
    # Experts have the same names in every family, and this one's table lists all the ways of stacking them.
    table = _table("qwen3next" if ".mlp.experts." in spelling else family.architecture, config.num_hidden_layers)
    if (name := table.get_name(spelling, (".weight", ".bias", ".scale"))) is None:
        raise ValueError(f"GGUF has no place for {spelling}")
    return name


def _pieces(whole: FileTensor, family: Family, config: Config, found: Collection[str]) -> list[FileTensor]:
    """Some matrices are two in the file. Names here are still the model's."""
    name, shape = whole.name, whole.shape
    block = re.search(r"\.\d+\.", name)

    def is_found(kind: str) -> bool:
        return bool(block) and f"blk{block[0] if block else ''}{kind}.weight" in found

    def cut(old: str, rows: Mapping[str, Tensor]) -> list[FileTensor]:
        return [
            replace(whole, name=name.replace(old, new), shape=(own.numel(), shape[1]), rows=own.flatten())
            for new, own in rows.items()
        ]

    if re.search(r"experts\.\d+\.(gate|up)_proj", name) and is_found("ffn_gate_up_exps"):
        return [replace(whole, name=re.sub(r"\w+(?=\.weight)", "gate_up_proj", name))]
    if re.search(r"experts\.\d+\.gate_up_proj", name):  # gates and inputs alternate
        return cut("gate_up", dict(zip(("gate", "up"), torch.arange(shape[0]).view(-1, 2).T, strict=True)))
    if name.endswith("experts.gate_up_proj_bias"):
        halves = zip(("gate", "up"), torch.arange(shape[1]).view(-1, 2).T, strict=True)
        return [replace(whole, name=name.replace("gate_up", n), shape=(shape[0], len(c)), columns=c) for n, c in halves]
    if ".shared_mlp." in name:
        mlp = "mlp.shared_expert" if config.num_local_experts else "mlp"
        if "output_linear" in name:
            return [replace(whole, name=name.replace("shared_mlp.output_linear", f"{mlp}.down_proj"))]
        gate, up = torch.arange(shape[0]).chunk(2)
        return cut("shared_mlp.input_linear", {f"{mlp}.gate_proj": gate, f"{mlp}.up_proj": up})
    if ".in_proj_qkvz." in name and not is_found("ssm_in"):  # each key head has its rows of all four
        by_head, size = torch.arange(shape[0]).view(config.linear_num_key_heads, -1), config.linear_key_head_dim
        *others, gates = by_head.split([size, size, *[by_head.shape[1] // 2 - size] * 2], 1)
        return cut("in_proj_qkvz", {"in_proj_qkv": torch.cat([r.flatten() for r in others]), "in_proj_z": gates})
    if f".{LATENT}." in name and not is_found("attn_kv_b"):
        heads, sizes = config.num_attention_heads, [config.qk_nope_head_dim, config.v_head_dim]
        keys, values = cut(
            "kv_b", dict(zip(("k_b", "v_b"), torch.arange(shape[0]).view(heads, -1).split(sizes, 1), strict=True))
        )
        return [
            replace(keys, shape=(heads, shape[1], sizes[0]), turned=True),
            replace(values, shape=(heads, sizes[1], shape[1])),
        ]
    return [whole]


def _arranged(tensor: FileTensor, family: Family, config: Config) -> FileTensor:
    """With the order, the shape and the values that llama.cpp expects."""
    kind, rows = re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", tensor.name), torch.arange((*tensor.shape, 1)[0])
    if family.neighbours and kind in ("attn_q", "attn_k"):
        return replace(tensor, rows=rows.view(-1, 2, head_size(config) // 2).transpose(1, 2).flatten())
    if family.name == "gpt_neox" and kind == "attn_qkv":  # each head has its rows of all three
        return replace(tensor, rows=rows.view(-1, 3, head_size(config)).transpose(0, 1).flatten())
    if family.gains_from_zero and kind.endswith("norm") and kind != "ssm_norm":
        return replace(tensor, change=PLUS_ONE)
    if kind == "per_layer_token_embd" and len(rows) < config.vocab_size:  # the tokens of pictures and sound take row 0
        padded = torch.cat([rows, rows.new_zeros(config.vocab_size - len(rows))])
        return replace(tensor, rows=padded, shape=(len(padded), tensor.shape[1]))
    if kind == "ssm_a":
        tensor = replace(tensor, change=FROM_LOGARITHM)
    if kind in ("ssm_conv1d", "shortconv.conv", "ffn_gate_inp_shexp"):
        tensor = replace(tensor, shape=tuple(size for size in tensor.shape if size > 1))
    elif kind in ("ssm_a", "ssm_d", "ssm_norm") and not hasattr(config, "linear_num_key_heads"):
        groups = getattr(config, "mamba_n_groups", None) or config.n_groups
        tensor = replace(tensor, shape=(groups, len(rows) // groups) if kind == "ssm_norm" else (len(rows), 1))
    if (heads := tiled_values(config)) is None:
        return tensor
    values = torch.arange(len(heads) * config.linear_value_head_dim).view(len(heads), -1)[heads].flatten()
    if kind in ("attn_qkv", "attn_gate", "ssm_conv1d"):  # values come last
        start = len(rows) - len(values)
        return replace(tensor, rows=torch.cat([rows[:start], start + values]))
    if kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        return replace(tensor, rows=heads)
    return replace(tensor, columns=values) if kind == "ssm_out" else tensor


def _stacked(stack: list[FileTensor]) -> FileTensor:
    """Experts, and the projections of Gemma 3n's streams. An expert's gate may go before its input, as one matrix."""
    first, joined = stack[0], 2 if "gate_up_exps" in stack[0].name else 1
    if len(stack) == 1 and not first.name.endswith("_exps.weight"):
        return first

    def place(key: str) -> tuple[list[int], str]:
        return [int(part) for part in key.split(".") if part.isdecimal()], key

    keys = tuple(sorted((key for tensor in stack for key in tensor.keys), key=place))
    return replace(first, keys=keys, shape=(len(stack) // joined, joined * first.shape[0], first.shape[1]))


def _unread(layout: list[FileTensor], family: Family, config: Config, found: Collection[str]) -> Iterator[FileTensor]:
    """Blocks that share the keys and values of others have none of their own. For Gemma 3n, llama.cpp asks for them."""
    shapes, blocks = {tensor.name: tensor.shape for tensor in layout}, config.num_hidden_layers
    for block in range(blocks - getattr(config, "num_kv_shared_layers", 0), blocks):
        for kind in ("attn_k", "attn_v", "attn_k_norm"):
            name = f"blk.{block}.{kind}.weight"
            if name not in shapes and (name in found or (family.name == "gemma3n_text" and not found)):
                yield FileTensor(name, (), shapes[f"blk.0.{kind}.weight"])
