"""The CPU's kernels, for this processor and for the lesser ones whose code it can also run."""

import math
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch

from qworkbench.formats.gguf import blocks
from qworkbench.grids import GRIDS
from qworkbench.grids.common.qparams import QParams, QuantizedWeight
from qworkbench.grids.common.scheme import Scheme
from qworkbench.hardware import jit, threads
from qworkbench.hardware.jit import Processor
from qworkbench.kernels.cpu import primitives, products
from qworkbench.kernels.cpu.kernels import Packed, can_read, packed_kernel
from qworkbench.kernels.tiles import Tiles
from tests.support.helpers import python
from tests.support.kernel_cases import CASES, error_of, random, random_blocks, weight_of

HERE = jit.this_processor()
AVX2 = Processor("haswell", frozenset({"avx2", "fma", "f16c"}))
VNNI = Processor("cascadelake", AVX2.features | {"avx512f", "avx512bw", "avx512vnni"})
OLDEST = Processor("x86-64", frozenset({"sse2"}))
RUNNABLE = [HERE, *(other for other in (AVX2, OLDEST) if other.features <= HERE.features)]


@pytest.fixture(params=RUNNABLE, ids=lambda processor: processor.name)
def processor(request, monkeypatch):
    monkeypatch.setattr(jit, "this_processor", lambda: request.param)
    return request.param


@pytest.mark.parametrize("case", CASES)
def test_the_kernels_match_the_plain_product(case, processor):
    scheme, layout = CASES[case][0], Tiles.of(weight_of(*CASES[case])).layout
    if not can_read(layout, processor):
        assert case == "fp8" or (processor is OLDEST and (scheme.kind.super_block or layout.held == torch.float16))
        return
    limit = 5e-4 if case == "nf4" else 5e-5  # NF4's levels are rounded to 12 bits
    for rows in (1, 3, 29) if processor is HERE else (1, 3):
        assert error_of(products.packed_product, case, rows, with_bias=rows != 3) < limit
    assert error_of(products.expanded_product, case, 2) < limit


@pytest.mark.parametrize("grid", blocks.gguf_grids())
def test_any_of_ggufs_blocks_are_held_in_little_more_than_their_bytes_and_read_by_a_kernel(grid):
    data, x = random_blocks(grid, 32 * 512 // GRIDS[grid].block).view(32, -1), random(1, 512)
    tiles, W = Tiles.of(blocks.decode(grid, data)), blocks.decode(grid, data).dequantize()
    assert sum(tensor.nbytes for tensor in (tiles.words, *tiles.numbers.values())) <= 1.11 * data.nbytes
    assert torch.equal(tiles.weight().dequantize(), W)
    assert products.candidates(tiles.layout, x.device, x.dtype, 1) == [products.packed_product]
    assert (products.packed_product(tiles, x, None) - x @ W.T).norm() < 5e-5 * (x @ W.T).norm()
    torch.testing.assert_close(torch.from_numpy(products.row_reader(tiles)(21)), W[21], rtol=1e-5, atol=1e-4)


def test_a_lattice_needs_no_shuffle_instruction(monkeypatch):
    if "f16c" not in HERE.features:
        pytest.skip("this is an x86 processor")
    monkeypatch.setattr(jit, "this_processor", lambda: Processor("ivybridge", frozenset({"avx", "f16c"})))
    assert error_of(products.packed_product, "iq3_xxs", 1) < 5e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_float_weights_are_widened_as_they_are_read(dtype, processor):
    W, x = random(1001, 96).to(dtype), random(2, 96, seed=1)
    assert products.can_read_floats(W) == (dtype != torch.float16 or processor is not OLDEST)
    if products.can_read_floats(W):
        torch.testing.assert_close(products.float_product(W, x), x @ W.float().T)


@pytest.mark.parametrize(("target", "instruction"), [(VNNI, "vpdpwssd"), (AVX2, "vpmaddwd")])
@pytest.mark.parametrize("rows", [1, 4])
def test_each_processor_gets_its_dot_product_instruction(target, instruction, rows):
    if "sse2" not in HERE.features:
        pytest.skip("these are x86 processors")
    assert (
        packed_kernel(Packed(4, 64, GRIDS["int"], False, torch.bfloat16), rows, target).assembly().count(instruction)
        >= 32 * rows
    )


def test_a_lattice_compiles_for_avx_512():
    if "sse2" not in HERE.features:
        pytest.skip("this is an x86 processor")
    assert "vpermw" in packed_kernel(Packed(2, 32, GRIDS["iq2_xxs"], False, torch.int8), 1, VNNI).assembly()


@pytest.mark.parametrize(("scheme", "code"), [(Scheme(8, None, True), 255), (Scheme(4, 64, True, "nf4"), 15)])
def test_the_largest_codes_and_inputs_do_not_overflow(scheme, code):
    weight = QuantizedWeight(torch.full((16, 64), code, dtype=torch.uint8), QParams(scheme, torch.ones(16, 1)))
    x = torch.tensor([[1e30], [-1e-20], [0.0]]).expand(3, 64)
    torch.testing.assert_close(
        products.packed_product(Tiles.of(weight), x, None), x @ weight.dequantize().T, rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("case", ["int4", "nf4"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_only(case, bad):
    x = random(3, 128)
    x[1, 77] = bad
    y = products.packed_product(Tiles.of(weight_of(*CASES[case])), x, None)
    assert y.isfinite().sum(1).tolist() == [y.shape[1], 0, y.shape[1]]


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("rows", [1, 700])
def test_any_number_of_threads_and_callers_give_the_same_bits(monkeypatch, openmp, rows):
    tiles, x = Tiles.of(weight_of(*CASES["int4-zeros-ragged"])), random(rows, 1120)
    expected = products.packed_product(tiles, x, None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    if not openmp:
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    with ThreadPoolExecutor(3) as callers:
        assert all(
            torch.equal(y, expected) for y in callers.map(lambda _: products.packed_product(tiles, x, None), range(6))
        )


def test_matrix_units_are_tried_only_where_their_noise_is_hidden(monkeypatch):
    monkeypatch.setattr(jit, "this_processor", lambda: Processor("sapphirerapids", VNNI.features | {"amx-bf16"}))

    def tried(bits, rows):
        layout = Tiles.of(weight_of(Scheme(bits, 64, True), torch.bfloat16, 16, 256)).layout
        return products.bfloat16_product in products.candidates(layout, torch.device("cpu"), torch.float32, rows)

    assert (tried(4, 512), tried(8, 512), tried(4, 8)) == (True, False, False)


def test_exp_is_accurate_and_keeps_nan():
    exp = numba.njit(lambda x: primitives.exp(np.float32(x)))
    xs = np.linspace(-20, 20, 999, dtype=np.float32)
    assert np.allclose([exp(x) for x in xs], np.exp(xs), rtol=3e-6, atol=0)
    assert math.isnan(exp(np.float32("nan"))) and 0 <= exp(np.float32(-1e4)) < 1e-37 and exp(np.float32(1e4)) > 1e37


def test_compiled_workers_are_kept_for_the_next_process():
    products._worker()
    assert (
        python("-c", "from qworkbench.kernels.cpu.products import _worker; print(_worker().cache_hits)").stdout == "1\n"
    )
