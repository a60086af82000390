"""What vLLM 0.35 refuses or misreads, of the formats that it reads. tests/interop holds this against its loaders."""

from collections.abc import Iterable, Iterator

from qworkbench.core.errors import some
from qworkbench.formats.common.format import Format
from qworkbench.formats.common.spec import CheckpointSpec
from qworkbench.grids.common.activations import Rounding
from qworkbench.grids.common.scheme import Scheme
from qworkbench.models.structure.blocks import Layer
from qworkbench.models.structure.experts import experts_path

# vLLM makes one matrix of each of these sets, under this name.
JOINED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}
# Each family has a class of its own there, and only some of those make room for packed embeddings or a packed head,
# or find float experts in 3-D tensors, as they are stored beside packed ones.
TAKE_PACKED_EMBEDDINGS = (
    *("llama", "llama4_text", "mistral", "ministral3", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "phi3"),
    *("smollm3", "granite", "olmo2", "olmo3", "gpt_neox", "deepseek_v3", "nemotron_h"),
)
TAKE_STACKED_EXPERTS = ("qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "glm4_moe")
REFUSE_A_PACKED_HEAD = ("qwen3_next", "mamba2", "opt", "gpt_oss", "gemma2")


def vllm_limits(format: Format, spec: CheckpointSpec) -> Iterator[str]:
    if format.kind != "packed":
        return
    for names in unlike_sets(spec):
        yield f"vLLM joins {some(names)} into one matrix, so they have to be stored alike. Give them one setting."
    yield from (*_of_kernels(format, spec), *format.vllm_limits(spec), *_of_experts(spec), *_of_embeddings(spec))


def llama4_limits(spec: CheckpointSpec, misread: Iterable[Layer]) -> Iterator[str]:
    """`misread` are the layers whose rows vLLM could not reorder, in the format at hand."""
    if spec.family == "llama4_text" and any(layer.name.endswith(("q_proj", "k_proj")) for layer in misread):
        yield (
            "vLLM reorders the rows of Llama 4's q_proj and k_proj, but not their zero points, nor in the GPTQ and AWQ "
            "layouts, and gives wrong weights. Use symmetric integers in compressed-tensors."
        )


def unlike_sets(spec: CheckpointSpec) -> list[tuple[str, ...]]:
    """The sets of joined layers whose members differ somewhere in the model."""
    stored = {layer.name: (scheme, spec.roundings.get(layer.name)) for layer, scheme in spec.layers.items()}
    present = {*stored, *spec.floats}
    unlike: list[tuple[str, ...]] = []
    for members in JOINED.values():
        parents = {name.rpartition(".")[0] for name in stored if name.endswith(members)}
        sets = ([stored.get(name) for m in members if (name := f"{parent}.{m}") in present] for parent in parents)
        unlike += [members] if any(each != ways[0] for ways in sets for each in ways) else []
    return unlike


def _of_kernels(format: Format, spec: CheckpointSpec) -> Iterator[str]:
    schemes = {layer.name: scheme for layer, scheme in spec.layers.items() if layer.role != "embeddings"}
    groups = {scheme.group_size for scheme in schemes.values() if scheme.kind.plain and scheme.group_size}
    least = 32 if spec.roundings else format.vllm_least_group
    if any(size < least or size.bit_count() > 1 for size in groups):
        yield f"vLLM's integer kernels need groups that are powers of two, from {least} up. Change the group size."
    if any(_is_float8(scheme) and scheme.group_size for scheme in schemes.values()):
        yield "vLLM has no kernel for FP8 weights in groups. Set group_size='channel'."
    if not all(_go_together(schemes[name], r) for name, r in spec.roundings.items() if name in schemes):
        yield (
            "vLLM rounds activations only beside symmetric 8-bit weights of the same kind with one scale per channel, "
            "or to int8 per token beside narrower integers. Use those, or leave activations out."
        )


def _is_float8(scheme: Scheme) -> bool:
    return scheme.bits == 8 and not scheme.kind.integer


def _go_together(scheme: Scheme, rounding: Rounding) -> bool:
    packed = scheme.kind.plain and not (scheme.bits == 8 and scheme.symmetric)  # the others are stored as int8
    return _is_w8a8(scheme, rounding) or (packed and rounding.kind == "int8" and rounding.peak is None)


def _is_w8a8(scheme: Scheme, rounding: Rounding) -> bool:
    per_channel = scheme == Scheme(8, None, True, scheme.grid)
    return per_channel and rounding.kind == ("int8" if scheme.kind.plain else scheme.grid)


def _of_experts(spec: CheckpointSpec) -> Iterator[str]:
    stored = {layer.name: (scheme, spec.roundings.get(layer.name)) for layer, scheme in spec.layers.items()}
    ways = {(path, stored.get(name)) for name in (*stored, *spec.floats) if (path := experts_path(name))}
    if len(ways) > len(dict(ways)):
        yield "vLLM runs a block's experts with one kernel, so they have to be stored alike. Give them one setting."
    packed = {way for _, way in ways if way}
    if packed and spec.family == "gpt_oss":
        yield "vLLM does not load a gpt_oss's experts one by one, as packed ones are stored. Skip 'experts'."
    if any(rounding and not _is_w8a8(scheme, rounding) for scheme, rounding in packed):
        yield (
            "vLLM rounds experts' activations only beside symmetric 8-bit weights of the same kind, with one scale per "
            "channel. Use those, or leave activations out."
        )
    if any(_is_float8(scheme) and not rounding for scheme, rounding in packed):
        yield "vLLM runs FP8 experts only with FP8 activations. Set activations='fp8', or change the grid."


def _of_embeddings(spec: CheckpointSpec) -> Iterator[str]:
    family = spec.family
    by_role = {layer.role: scheme for layer, scheme in spec.layers.items() if layer.role}
    if "head" in by_role and family in REFUSE_A_PACKED_HEAD:
        yield f"vLLM does not read a packed head in a {family}. Leave it in float."
    if (scheme := by_role.get("embeddings")) is None:
        return
    if spec.tied:
        yield "vLLM cannot tie a head to packed embeddings. Leave both in float."
    elif family not in TAKE_PACKED_EMBEDDINGS:
        yield f"vLLM is not known to read packed embeddings in a {family}. Leave them in float."
    elif not scheme.kind.plain or not scheme.symmetric or 32 % scheme.bits:
        yield "vLLM reads packed embeddings only as symmetric integers of 2, 4 or 8 bits. Change their width."
