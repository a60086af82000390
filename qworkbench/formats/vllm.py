"""What vLLM refuses, of the formats that it reads."""

from collections.abc import Iterator

from qworkbench.errors import some
from qworkbench.formats import DENSE, GPTQ
from qworkbench.formats.cargo import Cargo
from qworkbench.formats.format import Format
from qworkbench.models.experts import is_expert
from qworkbench.quant.activations import Rounding
from qworkbench.recipe import Scheme

# vLLM makes one matrix of each of these sets.
JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
VLLM_GROUPS = (32, 64, 128)
VLLM_GPTQ_BITS = (4, 8)


def vllm_limits(format: Format, cargo: Cargo) -> Iterator[str]:
    if format is DENSE:
        return
    schemes = {layer.name: scheme for layer, scheme in cargo.layers.items()}
    for names in unlike_sets(cargo):
        yield f"vLLM joins {some(names)} into one matrix, so they have to be stored alike. Give them one setting."
    experts = [name for name in (*schemes, *cargo.floats) if is_expert(name)]
    if len({schemes.get(name) for name in experts}) > 1:
        yield "vLLM runs all experts with one kernel, so they have to be stored alike. Give them one setting."
    if cargo.has_packed_embeddings:
        yield "vLLM is not known to read packed embeddings, which a tied head has too. Leave them in float."
    if any(s.grid == "int" and s.group_size not in (None, *VLLM_GROUPS) for s in schemes.values()):
        yield "vLLM's integer kernels need groups of 32, 64 or 128, or one scale per channel. Change the group size."
    if any(scheme.grid == "fp8" and scheme.group_size for scheme in schemes.values()):
        yield "vLLM has no kernel for FP8 weights in groups. Set group_size='channel'."
    if not all(_go_together(schemes[name], r) for name, r in cargo.roundings.items() if name in schemes):
        yield (
            "vLLM rounds activations only beside symmetric 8-bit weights of the same kind, with one scale per channel. "
            "Use those, or leave activations out."
        )
    if format is GPTQ:
        if any(scheme.bits not in VLLM_GPTQ_BITS for scheme in schemes.values()):
            yield "vLLM reads the GPTQ layout only at 4 or 8 bits. Change the width."
        if not all(scheme.symmetric for scheme in schemes.values()):
            yield "vLLM reads the GPTQ layout only with symmetric grids. Leave symmetric out, or use the format 'awq'."
        if any(scheme.scattered for scheme in schemes.values()):
            yield "vLLM refuses groups that were scattered by desc_act. Quantize the original here."


def _go_together(scheme: Scheme, rounding: Rounding) -> bool:
    return (rounding.kind, scheme) in (("int8", Scheme(8, None, True)), ("fp8", Scheme(8, None, True, "fp8")))


def unlike_sets(cargo: Cargo) -> list[tuple[str, ...]]:
    """The sets of joined layers whose members differ somewhere in the model."""
    stored = {layer.name: (scheme, cargo.roundings.get(layer.name)) for layer, scheme in cargo.layers.items()}
    present = {*stored, *cargo.floats}
    unlike: list[tuple[str, ...]] = []
    for members in JOINED:
        parents = {name.rpartition(".")[0] for name in stored if name.endswith(members)}
        sets = ([stored.get(name) for m in members if (name := f"{parent}.{m}") in present] for parent in parents)
        unlike += [members] if any(each != ways[0] for ways in sets for each in ways) else []
    return unlike
