"""The inner loop of GPTQ and of descent: round a batch of columns in turn, each making up for those before it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from qworkbench.core.errors import SettingError
from qworkbench.grids import QParams
from qworkbench.grids.common.levels import Codebook, Integers, Levels, Table
from qworkbench.hardware.trust import has_triton, trusted

# Errors are passed on column by column within a batch, and by one matrix product between batches.
BATCH = 64


@dataclass(frozen=True)
class Batch:
    """Transposed, so that each column of W is a contiguous row: all are (columns, outputs) but for `feedback`.

    Column j aims at aims[j] + Σ_{k<j} feedback[j, k] × errors[k], and its error is measured from `columns[j]`.
    Rounding fills in `errors`, and replaces each aim with the level that it chose.
    A codebook rounds `dim` columns at a time, and `metrics` (vectors, dim, dim) says what an error in each costs.
    If `columns` are `on_grid` already, none moves to a level that costs more.
    """

    aims: Tensor
    errors: Tensor
    columns: Tensor
    scales: Tensor
    zeros: Tensor
    feedback: Tensor
    levels: Levels
    metrics: Tensor | None = None
    on_grid: bool = False


def round_columns(batch: Batch) -> None:
    levels, device = batch.levels, batch.aims.device
    usual = isinstance(levels, Table) or levels == Integers(levels.top)  # the kernel knows no others
    if isinstance(levels, Codebook):
        round_vectors_in_turn(batch, levels)
    elif usual and batch.aims.is_cuda and has_triton() and _kernel_works(isinstance(levels, Table), device):
        from qworkbench.methods.common.column_kernel import round_in_one_launch

        round_in_one_launch(batch)
    else:
        round_in_turn(batch)


def round_in_turn(batch: Batch) -> None:
    errors, feedback, snap_ = batch.errors, batch.feedback, batch.levels.snap_
    for j, (aim, scale, zero) in enumerate(zip(batch.aims, batch.scales, batch.zeros, strict=True)):
        # Aim off target, to cancel the error made in earlier columns. Then round, in place.
        aim.addmv_(errors[:j].T, feedback[j, :j])
        torch.addcmul(batch.columns[j], snap_(aim.div_(scale), zero), scale, value=-1, out=errors[j])


def round_vectors_in_turn(batch: Batch, codebook: Codebook) -> None:
    assert batch.metrics is not None
    for index, metric in enumerate(batch.metrics):
        own = slice(start := index * len(metric), start + len(metric))
        aim = torch.addmm(batch.aims[own], batch.feedback[own, :start], batch.errors[:start]) / batch.scales[own]
        batch.aims[own] = codebook.values(codebook.codes(aim.T, batch.zeros, metric), batch.zeros).T
        if batch.on_grid:  # a lattice finds a near level, and not always the nearest
            levels = torch.stack([batch.columns[own] / batch.scales[own], batch.aims[own]])
            stays, moves = (metric @ (levels - aim) * (levels - aim)).sum(1)
            batch.aims[own] = torch.where(moves < stays, levels[1], levels[0])
        torch.addcmul(batch.columns[own], batch.aims[own], batch.scales[own], value=-1, out=batch.errors[own])


@cache
def _kernel_works(table: bool, device: torch.device) -> bool:
    def agrees() -> bool:
        from qworkbench.methods.common.column_kernel import round_in_one_launch

        generator = torch.Generator().manual_seed(0)
        W, feedback = (
            torch.randn(BATCH, size, generator=generator, dtype=torch.float32).to(device) for size in (96, BATCH)
        )
        levels, scales = (
            Table(torch.linspace(-1, 1, 16).to(W) ** 3) if table else Integers(15),
            torch.full_like(W, 3.0 if table else 0.4),
        )
        ours = Batch(W.clone(), torch.zeros_like(W), W, scales, torch.full_like(W, 8), 0.1 * feedback, levels)
        reference = replace(ours, aims=W.clone(), errors=torch.zeros_like(W))
        round_in_one_launch(ours)
        round_in_turn(reference)
        # Sums in another order may tip a near tie, and the rest of that output then differs too.
        return bool(((ours.errors - reference.errors).abs().amax(0) < 1e-3).float().mean() > 0.9)

    return trusted(f"The solver's kernel on {device}", agrees)


def nearest_in_column(qparams: QParams, inputs: int) -> Callable[[Tensor, int], Tensor]:
    """For a solver that is written plainly: from a column's values and its number, to the nearest that it can hold.

    Where one code stands for several weights, it takes those columns together, and the number of the first.
    """
    size, dim = inputs // qparams.scales.shape[1], qparams.scheme.kind.dim

    def nearest(values: Tensor, column: int) -> Tensor:
        if values.numel() != dim * len(qparams.scales):
            given = f"W[:, j : j + {dim}]" if dim > 1 else "W[:, j]"
            raise SettingError(f"On this grid, nearest() rounds {dim} of the columns at a time.", f"Give it {given}.")
        scale, zero = qparams.sizes[:, column // size, None], qparams.zero_codes[:, column // size, None]
        return (
            qparams.levels.snap_(values.to(scale).reshape(-1, dim) / scale, zero).mul_(scale).view_as(values).to(values)
        )

    return nearest
