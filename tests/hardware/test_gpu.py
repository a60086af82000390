"""The CUDA paths. Most run anywhere: under Triton's interpreter, compiled ahead of time, or with a recorded graph."""

import importlib
import math
import subprocess
from types import SimpleNamespace

import pytest
import torch

import qworkbench as qw
from qworkbench.grids import GRIDS
from qworkbench.grids.common.scheme import Scheme
from qworkbench.hardware import trust
from qworkbench.kernels import dispatch
from qworkbench.kernels.gpu import products, torch_op
from qworkbench.kernels.gpu.graphs import captured
from qworkbench.kernels.gpu.torch_op import as_int4
from qworkbench.kernels.tiles import Tiles
from qworkbench.methods.common import column_loop
from tests.support.helpers import python, unavailable
from tests.support.kernel_cases import CASES, error_of, random, weight_of

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture
def triton():
    try:
        import triton
    except ImportError:
        unavailable("Triton is not installed")
    return triton


def test_the_triton_kernels_match_their_references(triton):
    """In a process of its own, because the interpreter is chosen as Triton is imported."""
    env = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    done = python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/support/triton_checks.py", env=env, check=False
    )
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-4000:]


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "shared_kib"), [(75, 64), (80, 163), (86, 99), (89, 99), (90, 227)])
def test_the_triton_kernels_fit_real_devices_without_spilling(triton, capability, shared_kib, monkeypatch, tmp_path):
    """The launchers run as they are, on a driver that names a device and has none. Each launch only compiles."""
    from triton.backends.compiler import GPUTarget

    from qworkbench.kernels.gpu import triton_products
    from qworkbench.methods.common.column_kernel import round_in_one_launch

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # kernels are kept by device
        get_current_stream=lambda device: 0,
    )
    compiled, run = [], triton.JITFunction.run
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", lambda *a, **k: compiled.append(run(*a, **k | {"warmup": True})))
    monkeypatch.setattr(triton_products, "card_of", lambda device: triton_products.Card(40, capability // 10))

    half, brain = torch.float16, torch.bfloat16
    launches = [("int4", rows, dtype) for rows, dtype in [(1, half), (16, half), (100, brain), (300, half)]]
    launches += [("int2", 1, brain), ("int2", 9, half), ("int3-zeros", 1, half), ("int3-zeros", 9, brain)]
    launches += [("int8-channel", 1, brain), ("int8-channel", 9, half), ("nf4", 1, half), ("nvfp4", 9, half)]
    launches += [("q4_k", 1, half), ("q4_k", 9, half), ("q6_k", 1, brain), ("q4_1", 9, half)]
    launches += [("q2_k", 1, half), ("iq3_xxs", 1, half), ("iq2_s", 9, half)]
    launches += [("int3-zeros", rows, torch.float32) for rows in (1, 16, 300)] + [("int3-zeros", 100, half)]
    for case, rows, dtype in launches:
        tiles, x = Tiles.of(weight_of(*CASES[case][:2], 80, 4096)), random(rows, 4096).to(dtype)
        triton_products.triton_product(tiles, x, x[0, :80])
    error_of(triton_products.expanded_product, "int4", 2, brain)
    for grid in ("int", "nf4"):
        round_in_one_launch(column_loop.Batch(*[random(64, 64)] * 6, GRIDS[grid].levels(4, torch.device("cpu"))))

    assert {kernel.name for kernel in compiled} == {"one_row", "many_rows", "add_splits", "expand", "round_batch"}
    for kernel in compiled:
        assert f"sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"]
        assert kernel.metadata.shared <= shared_kib * 1024
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"])
        assert b" STACK:0 " in usage, (kernel.src.constants, usage)  # registers spill onto a thread's stack


@pytest.mark.parametrize("case", ["int4", "int2", "int3-zeros"])
def test_torchs_op_is_given_the_same_weight(case):
    """The CPU's form of the op takes the same codes and table."""
    scheme, dtype, _, inputs = CASES[case]
    weight, x = weight_of(scheme, dtype, 32, inputs), random(2, inputs)
    codes, group, table = as_int4(weight)
    packed, expected = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1), x @ weight.dequantize().T
    assert (
        torch._weight_int4pack_mm_for_cpu(x, packed, group, table.float()) - expected
    ).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("rows", "capability", "free", "expected"),
    [
        (1, (9, 0), 2, ["triton_product", "torch_int4_product"]),
        (1, (9, 0), 0, ["triton_product"]),
        (16, (7, 5), 2, ["triton_product", "expanded_product"]),
        (255, (9, 0), 2, ["triton_product", "expanded_product"]),
        (255, (7, 5), 2, ["expanded_product"]),
        (1024, (9, 0), 2, ["expanded_product"]),
    ],
)
def test_torchs_op_is_tried_only_where_it_runs_and_its_copy_fits(triton, monkeypatch, rows, capability, free, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 1)
    monkeypatch.setattr(torch_op, "free_memory", lambda device: free)
    layout = Tiles.of(weight_of(*CASES["int4"])).layout
    assert [p.__name__ for p in products.candidates(layout, torch.device("cuda"), torch.bfloat16, rows)] == expected


def test_the_ops_copy_is_counted_follows_an_overwrite_and_is_not_made_without_room(monkeypatch):
    room = [True, True, False]
    monkeypatch.setattr(torch_op, "has_room", lambda device: room.pop(0))
    monkeypatch.setattr(torch_op, "_repacked", lambda tiles: (tiles.words.clone(), 64, tiles.numbers["scales"]))
    tiles, later = (Tiles.of(weight_of(*CASES["int4"])) for _ in range(2))
    assert (
        torch_op.copy_of(tiles) is torch_op.copy_of(tiles) and torch_op.copied_bytes(tiles.words) > tiles.words.nbytes
    )
    tiles.words.zero_()
    assert not torch_op.copy_of(tiles)[0].any() and torch_op.copy_of(later) is None


def test_a_gpu_without_triton_is_told_so(monkeypatch):
    monkeypatch.setattr(trust, "find_spec", lambda name: None)
    with pytest.warns(qw.QWorkbenchWarning, match="Install triton"):
        assert not trust.has_triton.__wrapped__()


@pytest.mark.gpu
@needs_cuda
def test_torchs_op_matches_the_plain_product_on_cuda():
    if not products.fits_torch_op(
        Tiles.of(weight_of(Scheme(4, 64, True), torch.bfloat16, 16, 64)).layout, "cuda", torch.bfloat16
    ):
        pytest.skip("it needs capability 8.0")
    assert error_of(products.torch_int4_product, "int4", 2, torch.bfloat16, "cuda") < 0.02


def test_the_gpu_benchmark_runs_from_end_to_end_at_a_toy_size():
    """On the CPU's kernels, so that a machine with a GPU is not where its first mistake is found."""
    benchmark = vars(importlib.import_module("benchmarks.gpu"))
    benchmark |= {"seconds": lambda run, device: run() is None or 1, "BEYOND_CACHE": 10**4, "NEW": 8}
    shape = benchmark["SHAPES"]["1B"] | {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 256}
    shape, cpu = shape | {"num_hidden_layers": 2}, torch.device("cpu")
    assert len(list(benchmark["kernel_rows"](shape, cpu, torch.bfloat16, benchmark["SCHEMES"][:2]))) == 9
    study = benchmark["random_study"](shape, cpu, torch.bfloat16)
    assert "× stock" in list(benchmark["decode_rows"](study))[-1]
    assert len(list(benchmark["grid_rows"](study, 4, 64, benchmark["GRIDS"][1:4:2]))) == 2
    assert benchmark["quantize_row"](study, 4, 64, math.inf).endswith(" s")
    assert "not measured" in benchmark["quantize_row"](study, 4, 64, 0)


def test_layers_that_differ_in_their_unit_share_a_choice_and_a_failure_to_time_is_survived(monkeypatch):
    def second(tiles, x, bias):
        return tiles.plain_product(x, bias)

    def failing(run, device):
        raise RuntimeError("operation failed due to a previous error during capture")

    backend = SimpleNamespace(ROW_COUNTS=(1,), candidates=lambda *_: [Tiles.plain_product, second], seconds=failing)
    monkeypatch.setattr(dispatch, "import_module", lambda name: backend)
    monkeypatch.setattr(dispatch, "_chosen", {})
    scheme = CASES["nvfp4"][0]
    layers = [Tiles.of(scheme.kind.min_max(W, scheme, W.dtype).round(W)) for W in (random(16, 64), 3 * random(16, 64))]
    assert layers[0].layout.unit != layers[1].layout.unit
    with pytest.warns(qw.QWorkbenchWarning, match="Timing") as caught:
        assert {dispatch.product_for(tiles, random(1, 64)) for tiles in layers} == {Tiles.plain_product}
    assert len(caught) == 2


@pytest.mark.gpu
@needs_cuda
def test_a_failed_capture_leaves_the_device_as_it_was():
    x, stream = torch.ones(4, device="cuda"), torch.cuda.current_stream()
    with pytest.raises(RuntimeError):
        captured(lambda: float(x.sum()), x.device)
    assert torch.cuda.current_stream() == stream and torch.randn(4, device="cuda").isfinite().all()
    torch.cuda.empty_cache()
    replay = captured(lambda: x.mul_(2), x.device)
    replay()
    assert x.tolist() == [4] * 4


@pytest.mark.gpu
@needs_cuda
def test_the_doctor_finds_this_gpu_sound(run):
    assert "checks passed." in run("doctor", "--gpu").out
