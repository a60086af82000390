"""compressed-tensors, which transformers and vLLM read. It has a layout for each kind of number.

Its integers are signed, and packed after adding 2^(b−1): that gives exactly our unsigned codes. Its floats are a
sign and a size, where our codes count up from the lowest level.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import regex  # type: ignore[import-untyped]  # unlike `re`, it can give up on an endless pattern
import torch
from torch import Tensor
from transformers import AutoConfig

from qworkbench.core.errors import some
from qworkbench.formats.common.format import FORMATS
from qworkbench.formats.common.packed import PackedFormat
from qworkbench.formats.common.spec import CheckpointSpec
from qworkbench.formats.common.vllm import TAKE_STACKED_EXPERTS, llama4_limits
from qworkbench.formats.compressed_tensors.activations import can_declare, declaration, declared_rounding, input_tensors
from qworkbench.grids import GRIDS
from qworkbench.grids.common.activations import Rounding
from qworkbench.grids.common.packing import pack, unpack, words_for
from qworkbench.grids.common.qparams import QParams, QuantizedWeight
from qworkbench.grids.common.scheme import Scheme
from qworkbench.models.structure.blocks import Layer
from qworkbench.models.structure.experts import experts_path, is_expert

BLOCK_SETTINGS = {
    "nvfp4": {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn", "zp_dtype": "torch.float8_e4m3fn"},
    "mxfp4": {"scale_dtype": "torch.uint8", "zp_dtype": "torch.uint8"},
}
FP8 = Scheme(8, None, True, "fp8")
PATTERN_SECONDS = 1.0


class CompressedTensors(PackedFormat):
    name = "compressed-tensors"
    summary = "Integers of any widths, FP8, NVFP4 or MXFP4, and 8-bit activations"
    grids = ("int", "fp8", "nvfp4", "mxfp4")
    rank, runtimes = 0, ("transformers", "vllm")
    readers = ("compressed-tensors",)
    markers = ("weight_packed", "weight_scale")

    def conflicts(self, spec: CheckpointSpec) -> list[str]:
        conflicts = super().conflicts(spec)
        if names := [layer.name for layer in spec.layers if layer.conv1d]:
            conflicts.append(
                f"compressed-tensors cannot hold Conv1D layers ({some(names, 1)}): transformers would load "
                "them as random weights. Use the format 'gptq' or 'gguf'."
            )
        return conflicts

    def unheld(self, spec: CheckpointSpec) -> list[str]:
        packed = {layer.name for layer in spec.layers}
        if all(name in packed and can_declare(rounding) for name, rounding in spec.roundings.items()):
            return [*spec.extras]
        return ["activations other than symmetric int8 or fp8, with a scale for each token or layer", *spec.extras]

    def is_usual(self, spec: CheckpointSpec) -> bool:
        return True

    def second_try(self, folder: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
        config = AutoConfig.from_pretrained(folder, **options)
        config.quantization_config["dequantize"] = True
        return {**options, "config": config}

    def vllm_limits(self, spec: CheckpointSpec) -> Iterator[str]:
        packed = {experts_path(layer.name) for layer in spec.layers} - {None}
        if packed and {*map(experts_path, spec.floats)} - packed - {None} and spec.family not in TAKE_STACKED_EXPERTS:
            yield f"vLLM is not known to read a {spec.family} with float experts in only some blocks. Skip all or none."
        yield from llama4_limits(spec, [layer for layer, scheme in spec.layers.items() if not scheme.symmetric])

    def layer_bytes(self, layer: Layer, scheme: Scheme, dtype: torch.dtype) -> int:
        if not scheme.kind.plain:
            unit = 4 * scheme.kind.has_unit
            return scheme.stored_bits(layer.outputs, layer.inputs, 8 * dtype.itemsize) // 8 + unit
        groups = scheme.groups(layer.inputs)
        words = layer.outputs * words_for(layer.inputs, scheme.bits)
        if not scheme.symmetric:
            words += groups * words_for(layer.outputs, scheme.bits)
        return 4 * words + layer.outputs * groups * dtype.itemsize + 2 * torch.int64.itemsize

    def stacks_float_experts(self, spec: CheckpointSpec) -> bool:
        return any(is_expert(layer.name) for layer in spec.layers)  # beside packed ones, transformers needs that

    def config(self, spec: CheckpointSpec) -> dict[str, Any]:
        members: dict[tuple[Scheme, Rounding | None, bool], list[str]] = {}
        for layer, scheme in spec.layers.items():
            rounding = spec.roundings.get(layer.name)
            rounding = rounding and replace(rounding, peak=rounding.peak and 1.0)  # each layer's peak is a tensor
            members.setdefault((scheme, rounding, is_expert(layer.name)), []).append(layer.name)
        if len({key[:2] for key in members}) == 1 and not any(layer.role for layer in spec.layers):
            groups = [_group(["Linear"], *next(iter(members))[:2])]
        else:
            # transformers expands all experts by the first of their groups. Codes that are wider than it expects come
            # out wrong, and narrower ones stop it.
            widest_first = sorted(members, key=lambda key: (-key[0].bits, key[0].symmetric))
            groups = [_group(_targets(members[key], spec), *key[:2]) for key in widest_first]
        layouts = {group["format"] for group in groups}
        named = {f"group_{index}": group for index, group in enumerate(groups)}
        # Two groups that match no layer steer transformers. With `dequantize=True` it would expand every layer at the
        # first group's width, and at this one it stops.
        if len({scheme.bits for scheme, _, expert in members if not expert}) > 1:
            named = {"dequantize_guard": _group([], FP8, None)} | named
        # It lets float experts through, one by one, only if it takes their group for FP8.
        if any(map(is_expert, spec.floats)) and not self.stacks_float_experts(spec):
            named |= {"no_packed_experts": _group(["re:no experts are packed$"], FP8, None)}
        return {
            "quant_method": self.name,
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": named,
            "ignore": _with_text_only_names(spec.unpacked) + _whole_blocks(spec.floats, spec),
        }

    def encode(self, weight: QuantizedWeight, rounding: Rounding | None = None) -> dict[str, Tensor]:
        codes, qparams, scheme = weight.codes, weight.qparams, weight.qparams.scheme
        tensors = {"weight_scale": qparams.stored_scales, **input_tensors(rounding)}
        if scheme.bits == 8 and not scheme.kind.plain:
            return tensors | {"weight": _signed(codes, scheme).cpu().view(torch.float8_e4m3fn)}
        if not scheme.kind.plain:
            nibbles = _signed(codes, scheme)
            tensors["weight_packed"] = nibbles[:, ::2] | nibbles[:, 1::2] << 4
            if not scheme.kind.has_unit:
                return tensors | {"weight_scale": qparams.stored_scales.view(torch.uint8)}
            return tensors | {"weight_global_scale": torch.tensor([1 / qparams.unit], dtype=torch.float32)}
        if _layout(scheme, rounding) == "int-quantized":
            return tensors | {"weight": (codes ^ 128).view(torch.int8)}
        if qparams.zeros is not None:
            tensors["weight_zero_point"] = pack(qparams.zeros.T, scheme.bits).T  # packed along the outputs
        return tensors | {"weight_packed": pack(codes, scheme.bits), "weight_shape": torch.tensor(codes.shape)}

    def decode(self, layer: Layer, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> QuantizedWeight:
        group = _group_of(layer, config["config_groups"].values())
        _refuse_extras(group, config)
        settings, scales = group["weights"], tensors["weight_scale"]
        bits, symmetric = settings.get("num_bits", 8), settings.get("symmetric", True)
        strategy = settings.get("strategy") or ("group" if settings.get("group_size") else "channel")
        rows, size = settings["block_structure"] if strategy == "block" else (1, settings.get("group_size"))
        size = size if strategy in ("group", "tensor_group", "block") else None

        zeros, unit = None, 1.0
        if settings.get("type", "int") == "int":
            kind, (codes, zeros) = "int", _integers(layer, tensors, bits, symmetric)
        elif bits == 8 and tensors["weight"].dtype == torch.float8_e4m3fn and symmetric:
            kind, codes = "fp8", _counted(tensors["weight"].view(torch.uint8), "fp8", bits)
        elif bits == 4 and size in (16, 32) and symmetric:
            kind, words = "nvfp4" if size == 16 else "mxfp4", tensors["weight_packed"]
            codes = _counted(unpack(words, bits, 2 * words.shape[1]), kind, bits)
            unit = 1 / float(tensors["weight_global_scale"]) if GRIDS[kind].has_unit else 1.0
        else:
            raise ValueError(f"its {bits}-bit weights of the type {settings.get('type')!r} are not read")
        if scales.dtype == torch.uint8:  # a bare exponent
            scales = scales.view(torch.float8_e8m0fnu)
            scales = scales if GRIDS[kind].scale_dtype == scales.dtype else scales.float()

        def spread(numbers: Tensor) -> Tensor:
            """A scale for a whole tensor, or for a block of it, becomes one for each of its rows."""
            if strategy == "tensor":
                return numbers.reshape(1, 1).repeat(layer.outputs, 1)
            if strategy != "block":
                return numbers
            row_of, column_of = torch.arange(layer.outputs) // rows, torch.arange(0, layer.inputs, part or 1) // size
            return numbers[row_of][:, column_of]

        part = math.gcd(size, layer.inputs) if strategy == "block" else size
        qparams = QParams(
            Scheme(bits, part, symmetric, kind), spread(scales), None if zeros is None else spread(zeros), unit
        )
        if "weight_g_idx" not in tensors:
            return QuantizedWeight(codes, qparams)
        group_of, order = tensors["weight_g_idx"].long().sort(stable=True)
        if not torch.equal(group_of, torch.arange(layer.inputs) // (size or layer.inputs)):
            raise ValueError("its g_idx does not make groups of one size")
        return QuantizedWeight.reordered(codes, qparams, order)

    def rounding(self, layer: Layer, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> Rounding | None:
        settings = _group_of(layer, config["config_groups"].values()).get("input_activations")
        return declared_rounding(settings, tensors, layer.inputs) if settings else None


def _group(targets: list[str], scheme: Scheme, rounding: Rounding | None) -> dict[str, Any]:
    weights = {
        "type": "int" if scheme.kind.plain else "float",
        "num_bits": scheme.bits,
        "symmetric": scheme.symmetric,
        "strategy": "group" if scheme.group_size else "channel",
        "group_size": scheme.group_size,
        **BLOCK_SETTINGS.get(scheme.grid, {}),
    }
    inputs = {"input_activations": declaration(rounding)} if rounding else {}
    return {"targets": targets, "format": _layout(scheme, rounding), "weights": weights, **inputs}


def _targets(names: list[str], spec: CheckpointSpec) -> list[str]:
    targets = _with_text_only_names(spec.with_file_names(names)) + _whole_blocks(names, spec)
    if any(layer.role == "embeddings" and layer.name in names for layer in spec.layers):
        targets.append("Embedding")  # in vLLM, a Llama's have no name
    # transformers knows a group of experts by a regular expression that mentions them.
    return targets + ([f"re:{regex.escape(names[0])}$"] if is_expert(names[0]) else [])


def _whole_blocks(names: Sequence[str], spec: CheckpointSpec) -> list[str]:
    """A pattern for each block whose experts are all among `names`. vLLM has its own names for an expert's layers."""
    others = {*spec.floats, *(layer.name for layer in spec.layers)} - {*names}
    paths = sorted(filter(None, {*map(experts_path, names)} - {*map(experts_path, others)}))
    return [rf"re:{regex.escape(path)}\.\d+\." for path in spec.with_file_names(paths)]


def _with_text_only_names(names: list[str]) -> list[str]:
    """AutoModelForCausalLM may load only the language model of one with vision. Its layers then have shorter names."""
    return [*names, *(name.replace("language_model.", "") for name in names if "language_model." in name)]


def _layout(scheme: Scheme, rounding: Rounding | None) -> str:
    if scheme.kind.group_size:
        return f"{scheme.grid}-pack-quantized"
    if scheme.bits == 8 and not scheme.kind.plain:
        return "float-quantized" if rounding else "naive-quantized"
    return "int-quantized" if rounding and scheme.bits == 8 and scheme.symmetric else "pack-quantized"


def _signed(codes: Tensor, scheme: Scheme) -> Tensor:
    steps = codes.short() - scheme.kind.levels(scheme.bits, codes.device).top // 2
    return (steps.abs() + (steps < 0) * 2 ** (scheme.bits - 1)).to(torch.uint8)


def _counted(signed: Tensor, grid: str, bits: int) -> Tensor:
    middle, sizes = GRIDS[grid].levels(bits, signed.device).top // 2, signed & (2 ** (bits - 1) - 1)
    if (sizes > middle).any():
        raise ValueError("some of its weights are NaN")
    return torch.where(signed == sizes, middle + sizes, middle - sizes)


def _integers(layer: Layer, tensors: Mapping[str, Tensor], bits: int, symmetric: bool) -> tuple[Tensor, Tensor | None]:
    def unsigned(numbers: Tensor, count: int) -> Tensor:
        if numbers.dtype == torch.int8:
            if not -(2 ** (bits - 1)) <= int(numbers.min()) <= int(numbers.max()) < 2 ** (bits - 1):
                raise ValueError(f"its integers have more than {bits} bits")
            return (numbers.short() + 2 ** (bits - 1)).to(torch.uint8)
        if numbers.dtype == torch.int32 and numbers.shape[1] == words_for(count, bits):
            return unpack(numbers, bits, count)
        if numbers.dtype == torch.int32 and numbers.shape[1] == math.ceil(count / (32 // bits)):
            # Older releases left the end of each word empty, rather than split a code between two.
            return unpack(numbers.reshape(-1, 1), bits, 32 // bits).reshape(len(numbers), -1)[:, :count]
        raise ValueError(f"its width is not that of {bits}-bit codes")

    if bits not in range(2, 9):
        raise ValueError(f"{bits}-bit integers are not read")
    codes = unsigned(tensors["weight" if "weight" in tensors else "weight_packed"], layer.inputs)
    if symmetric:
        return codes, None
    return codes, unsigned(torch.atleast_2d(tensors["weight_zero_point"]).T, layer.outputs).T.contiguous()


def _refuse_extras(group: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    transforms = ((config.get("transform_config") or {}).get("config_groups") or {}).values()
    extras = {
        "rounded outputs": group.get("output_activations"),
        "a rounded KV cache": config.get("kv_cache_scheme"),
        "a sparse layout": (config.get("sparsity_config") or {}).get("format", "dense") != "dense",
        # Those at a weight's input or output are folded into it already.
        "online transforms": any(not at["location"].startswith("weight_") for t in transforms for at in t["apply"]),
    }
    if present := [words for words, there in extras.items() if there]:
        raise ValueError(f"a checkpoint with {present[0]} is not read")


def _group_of(layer: Layer, groups: Iterable[Mapping[str, Any]]) -> Mapping[str, Any]:
    """An exact name wins over a regular expression, and that over the class name."""
    name, kind = layer.name, "Embedding" if layer.role == "embeddings" else "Linear"
    try:
        for covers in (
            lambda target: target == name,
            lambda target: target.startswith("re:") and regex.match(target[3:], name, timeout=PATTERN_SECONDS),
            lambda target: target == kind,
        ):
            for group in groups:
                if any(map(covers, group["targets"])):
                    return group
    except (regex.error, TimeoutError) as error:
        raise ValueError(f"a pattern in the config is malformed or endless ({error})") from error
    raise ValueError("no group of the config covers it")


FORMATS.add(CompressedTensors())
