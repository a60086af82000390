import pytest
import torch
from torch.profiler import profile

import qworkbench as qw
from qworkbench.quant.scales import full_range_grid
from qworkbench.recipe import Scheme
from qworkbench.runtime import kernels
from qworkbench.runtime.packed_linear import PackedLinear, packed_layers
from tests.support import logits, random_ids, study_of, weights


def layer_of(scheme, outputs=48, inputs=128):
    generator = torch.Generator().manual_seed(0)
    W, bias = torch.randn(outputs, inputs, generator=generator), torch.randn(outputs, generator=generator)
    weight = full_range_grid(W, scheme, torch.bfloat16).round(W)
    return PackedLinear(weight, bias), weight.dequantize(), torch.randn(2, 1, inputs, generator=generator)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("scheme", "shape", "op"),
    [
        (Scheme(4, 64, True), (48, 128), "_weight_int4pack_mm_for_cpu"),
        (Scheme(4, 32, False), (48, 128), "_weight_int4pack_mm_for_cpu"),
        (Scheme(4, None, True), (48, 192), "_weight_int4pack_mm_for_cpu"),
        (Scheme(3, 64, False), (48, 128), "_weight_int4pack_mm_for_cpu"),
        (Scheme(2, 64, True), (48, 128), "_weight_int4pack_mm_for_cpu"),
        (Scheme(8, None, True), (48, 128), "_weight_int8pack_mm"),
        (Scheme(6, None, True), (48, 128), "_weight_int8pack_mm"),
        (Scheme(4, 16, True), (48, 128), None),
        (Scheme(4, 64, True), (40, 128), None),
        (Scheme(8, 64, True), (48, 128), None),
        (Scheme(8, None, False), (48, 128), None),
        (Scheme(8, None, True), (48, 584), None),  # the op crashes on this width
    ],
)
def test_decoding_uses_the_packed_op_where_it_applies(scheme, shape, op, dtype):
    layer, W, x = layer_of(scheme, *shape)
    expected = x @ W.T + layer.bias
    layer, x = layer.to(dtype), x.to(dtype)
    layer(x)
    with profile() as trace:
        y = layer(x)
    used = {event.name.removeprefix("aten::") for event in trace.events() if "pack_mm" in event.name}
    assert used == ({op} if op else set())
    assert y.dtype == dtype and (y - expected).norm() < 0.015 * expected.norm()


def test_a_kernel_that_disagrees_is_dropped_aloud(monkeypatch):
    monkeypatch.setattr(kernels, "_int4", lambda weight: lambda x: torch.zeros(len(x), 48))
    layer, W, x = layer_of(Scheme(4, 64, True))
    with pytest.warns(qw.QWorkbenchWarning, match="disagrees with the plain product"):
        torch.testing.assert_close(layer(x), x @ W.T + layer.bias)


@pytest.mark.parametrize("bits", range(2, 9))
def test_variants_are_really_packed(study, bits):
    variant = study.quantize(qw.Recipe(method="rtn", bits=bits, group_size=32))
    layers = packed_layers(variant.model).values()
    held = sum(tensor.nbytes for layer in layers for tensor in layer.state_dict().values())
    assert variant.bits_per_weight == bits + 1
    assert 8 * held == (bits + 1) * sum(layer.in_features * layer.out_features for layer in layers)


def test_casting_a_variant_changes_neither_its_scales_nor_the_original(study):
    variant = study.quantize()
    rounded, original = weights(variant), logits(study.model)
    variant.model.to(torch.bfloat16)
    torch.testing.assert_close(weights(variant), rounded, rtol=0, atol=0)
    assert torch.equal(logits(study.model), original) and logits(variant.model).isfinite().all()


@pytest.mark.parametrize("bits", [4, 8])
def test_p3_cached_decoding_matches_the_uncached_forward(bits):
    model = study_of("qwen2").quantize(qw.Recipe(bits=bits)).model
    output = model.generate(
        random_ids(1, 5), min_new_tokens=8, max_new_tokens=8, output_logits=True, return_dict_in_generate=True
    )
    expected = logits(model, output.sequences)[0, 4:-1]
    assert (torch.cat(output.logits) - expected).norm() < 0.02 * expected.norm()
