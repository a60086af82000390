"""The inner loop of GPTQ and of descent: round a batch of columns in turn, each making up for those before it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from qworkbench.grids.common.levels import Integers, Table, levels_of
from qworkbench.grids.common.qparams import QParams
from qworkbench.kernels.reference import has_triton, trusted

# Errors are passed on column by column within a batch, and by one matrix product between batches.
BATCH = 64


@dataclass(frozen=True)
class Batch:
    """Transposed, so that each column of W is a contiguous row: all are (columns, outputs) but for `feedback`.

    Column j aims at aims[j] + Σ_{k<j} feedback[j, k] × errors[k], and its error is measured from `columns[j]`.
    Rounding fills in `errors`, and replaces each aim with the level that it chose.
    """

    aims: Tensor
    errors: Tensor
    columns: Tensor
    scales: Tensor
    zeros: Tensor
    feedback: Tensor
    levels: Integers | Table


def round_columns(batch: Batch) -> None:
    usual = type(batch.levels) in (Integers, Table)  # the kernel knows no others
    if (
        usual
        and batch.aims.is_cuda
        and has_triton()
        and _kernel_works(isinstance(batch.levels, Table), batch.aims.device)
    ):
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


@cache
def _kernel_works(table: bool, device: torch.device) -> bool:
    def agrees() -> bool:
        from qworkbench.methods.common.column_kernel import round_in_one_launch

        generator = torch.Generator().manual_seed(0)
        W, feedback = (
            torch.randn(BATCH, size, generator=generator, dtype=torch.float32).to(device) for size in (96, BATCH)
        )
        levels, scales = levels_of("nf4" if table else "int", 4, device), torch.full_like(W, 3.0 if table else 0.4)
        ours = Batch(W.clone(), torch.zeros_like(W), W, scales, torch.full_like(W, 8), 0.1 * feedback, levels)
        twins = replace(ours, aims=W.clone(), errors=torch.zeros_like(W))
        round_in_one_launch(ours)
        round_in_turn(twins)
        # Sums in another order may tip a near tie, and the rest of that output then differs too.
        return bool(((ours.errors - twins.errors).abs().amax(0) < 1e-3).float().mean() > 0.9)

    return trusted(f"The solver's kernel on {device}", agrees)


def nearest_in_column(qparams: QParams, inputs: int) -> Callable[[Tensor, int], Tensor]:
    """For a solver that is written plainly: from a column's values and its number, to the nearest that it can hold."""
    size, scales, zeros = (
        inputs // qparams.scales.shape[1],
        qparams.sizes.T.contiguous(),
        qparams.zero_codes.T.contiguous(),
    )

    def nearest(values: Tensor, column: int) -> Tensor:
        scale = scales[column // size]
        return qparams.levels.snap_(values.to(scale) / scale, zeros[column // size]).mul_(scale).to(values)

    return nearest
