"""GGUF's K grids save room on their scales: each is a small whole number, times a float16 step that several share."""

import math

import torch
from torch import Tensor

LEAST_HALF = 2.0**-24
LARGEST_HALF = torch.finfo(torch.float16).max


def in_whole_steps(numbers: Tensor, sharing: int, least: int, most: int) -> Tensor:
    """(outputs, groups), with each size moved to between `least` and `most` steps. Signs are kept."""
    blocks = numbers.unflatten(1, (-1, math.gcd(sharing, numbers.shape[1])))
    step = (blocks.abs().amax(-1, keepdim=True) / most).clamp(LEAST_HALF, LARGEST_HALF).half().float()
    sizes = (blocks.abs() / step).round().clamp(least, most) * step
    return torch.where(blocks < 0, -sizes, sizes).flatten(1)
