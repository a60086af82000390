"""Codes of b bits, laid end to end: code i of a row starts at bit i × b of a little-endian stream.

This is the layout of compressed-tensors and (transposed) of GPTQ checkpoints. `kernels.tiles` builds on it.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def words_for(count: int, bits: int) -> int:
    return math.ceil(count * bits / 32)


def _run(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and how many bytes that is. At 3 bits: 8 codes, 3 bytes."""
    common = math.gcd(bits, 8)
    return 8 // common, bits // common


def _places(count: int, bits: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The word in which each code starts, and the bit."""
    starts = torch.arange(count, device=device) * bits
    return starts // 32, starts % 32


def pack(codes: Tensor, bits: int) -> Tensor:
    """(rows, count) to (rows, words) of int32. Codes are uint8, or int32 if they have more than 8 bits."""
    rows, count = codes.shape
    if bits > 8:
        word, bit = _places(count, bits, codes.device)
        spread, words = codes.long() << bit, codes.new_zeros(rows, words_for(count, bits) + 1)
        return (
            words.index_add_(1, word, spread.int()).index_add_(1, word + 1, (spread >> 32).int())[:, :-1].contiguous()
        )
    run_codes, run_bytes = _run(bits)
    runs = F.pad(codes, (0, -count % 32)).reshape(rows, -1, run_codes)
    packed = runs.new_zeros(rows, runs.shape[1], run_bytes)
    for i in range(run_codes):
        byte, shift = divmod(i * bits, 8)
        packed[..., byte] |= runs[..., i] << shift
        if shift + bits > 8:  # the code spills into the next byte
            packed[..., byte + 1] |= runs[..., i] >> (8 - shift)
    return packed.view(rows, -1).view(torch.int32)[:, : words_for(count, bits)].contiguous()


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    if bits > 8:
        word, bit = _places(count, bits, words.device)
        pairs = words.long() & 2**32 - 1 | F.pad(words[:, 1:], (0, 1)).long() << 32
        return (pairs[:, word] >> bit & 2**bits - 1).int()
    run_codes, run_bytes = _run(bits)
    stream = words.flatten().view(torch.uint8).view(len(words), -1)
    if stream.shape[1] % run_bytes:
        stream = F.pad(stream, (0, -stream.shape[1] % run_bytes))
    runs = stream.view(len(words), -1, run_bytes)
    codes = []
    for i in range(run_codes):
        byte, shift = divmod(i * bits, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << (8 - shift)
        codes.append(code & (2**bits - 1))
    return torch.stack(codes, -1).flatten(1)[:, :count]
