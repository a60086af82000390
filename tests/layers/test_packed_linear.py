import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qworkbench as qw
from qworkbench.grids.common.scheme import Scheme
from qworkbench.kernels import dispatch as products
from qworkbench.kernels import tiles
from qworkbench.kernels.cpu import products as cpu
from qworkbench.kernels.tiles import Tiles
from qworkbench.layers.packed_linear import PackedLinear, packed_layers
from tests.support.helpers import logits, random_ids, study_of, weights
from tests.support.kernel_cases import CASES, random, weight_of


@pytest.fixture
def undecided(monkeypatch):
    monkeypatch.setattr(products, "_chosen", {})


def layer_of(scheme, dtype, outputs, inputs):
    weight, bias = weight_of(scheme, dtype, outputs, inputs), random(outputs)
    return PackedLinear(weight, bias), lambda x: x.float() @ weight.dequantize().T + bias


@given(st.integers(2, 8), st.integers(1, 40), st.integers(1, 5), st.integers(2, 33), st.booleans())
def test_tiles_give_back_the_weight_whatever_its_size(bits, outputs, groups, size, symmetric):
    weight = weight_of(Scheme(bits, size, symmetric), torch.float32, outputs, groups * size)
    rows, tiled = torch.tensor([outputs - 1, 0]), Tiles.of(weight)
    for found, expected in [(tiled.weight(), weight), (tiled.weight(rows), weight.rows(rows))]:
        assert torch.equal(found.codes, expected.codes)
        torch.testing.assert_close(
            [found.qparams.scales, found.qparams.zeros],
            [expected.qparams.scales, expected.qparams.zeros],
            rtol=0,
            atol=0,
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("case", "product"),
    [
        (CASES["int4"], cpu.packed_product),
        (CASES["fp8"], Tiles.plain_product),
        ((Scheme(4, 8, True), torch.bfloat16, 48, 128), Tiles.plain_product),
        ((Scheme(8, None, True), torch.bfloat16, 48, 584), Tiles.plain_product),
    ],
)
def test_a_layer_uses_a_kernel_where_one_applies(case, product, dtype):
    layer, exact = layer_of(*case)
    layer, x = layer.to(dtype), random(2, 3, 2 * layer.in_features).to(dtype)[..., ::2]
    assert products.product_for(layer.tiles, x[0]) is product
    assert layer(x).dtype == dtype and (layer(x) - exact(x)).norm() < 0.015 * exact(x).norm()
    assert layer(x[:0]).shape == (0, 3, layer.out_features)
    with pytest.raises(RuntimeError):
        layer(x[..., :32])


def test_a_large_weight_is_expanded_in_parts(monkeypatch):
    monkeypatch.setattr(tiles, "EXPANDED_AT_ONCE", 1)
    layer, exact = layer_of(*CASES["int4-zeros-ragged"])
    x = random(3, layer.in_features)
    for product in (Tiles.plain_product, cpu.expanded_product):
        torch.testing.assert_close(product(layer.tiles, x, layer.bias), exact(x), rtol=1e-4, atol=1e-4)


def test_a_cast_that_takes_the_integers_too_is_caught():
    layer = layer_of(*CASES["int4"])[0].type(torch.bfloat16)
    with pytest.raises(qw.QWorkbenchError, match="have been cast"):
        layer(random(1, 128).bfloat16())


def test_gradients_pass_through_a_packed_layer():
    layer, exact = layer_of(*CASES["int4"])
    x = random(2, 128).requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (layer, exact)))


@pytest.mark.parametrize(("fault", "message"), [(torch.zeros, "disagrees with its reference kernel"), (None, "failed")])
def test_a_bad_kernel_is_dropped_aloud(undecided, monkeypatch, fault, message):
    monkeypatch.setattr(cpu, "packed_product", lambda tiles, x, bias: fault(len(x), 48) + bias)
    layer, exact = layer_of(*CASES["int4"])
    with pytest.warns(qw.QWorkbenchWarning, match=message):
        torch.testing.assert_close(layer(random(2, 128)), exact(random(2, 128)))


@pytest.mark.parametrize(("rivals_time", "winner"), [(0.9, cpu.packed_product), (0.5, cpu.bfloat16_product)])
def test_a_rival_needs_a_clear_lead(undecided, monkeypatch, rivals_time, winner):
    monkeypatch.setattr(cpu, "candidates", lambda *_: [cpu.packed_product, cpu.bfloat16_product])
    monkeypatch.setattr(cpu, "seconds", lambda run, device: 1 if run.func is cpu.packed_product else rivals_time)
    assert products.product_for(layer_of(*CASES["int4"])[0].tiles, random(2, 128)) is winner


@pytest.mark.parametrize("bits", range(2, 9))
def test_variants_are_really_packed(study, bits):
    variant = study.quantize(qw.Recipe(method="rtn", bits=bits, group_size=32))
    layers = packed_layers(variant.model).values()
    held = sum(tensor.nbytes for layer in layers for tensor in layer.state_dict().values())
    assert variant.bits_per_weight == bits + 1
    assert 8 * held == (bits + 0.5) * sum(layer.in_features * layer.out_features for layer in layers)


def test_casting_a_variant_changes_neither_its_scales_nor_the_original(study):
    variant = study.quantize()
    rounded, original = weights(variant), logits(study.model)
    variant.model.to(torch.bfloat16)
    torch.testing.assert_close(weights(variant), rounded, rtol=0, atol=0)
    assert torch.equal(logits(study.model), original) and logits(variant.model).isfinite().all()


@pytest.mark.parametrize("bits", [4, 8])
def test_cached_decoding_matches_the_uncached_forward(bits):
    model = study_of("qwen2").quantize(qw.Recipe(bits=bits)).model
    output = model.generate(
        random_ids(1, 5), min_new_tokens=8, max_new_tokens=8, output_logits=True, return_dict_in_generate=True
    )
    expected = logits(model, output.sequences)[0, 4:-1]
    assert (torch.cat(output.logits) - expected).norm() < 1e-3 * expected.norm()
