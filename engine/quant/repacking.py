"""GPTQ and AWQ keep a matrix as `[in, out]`. These turn their tensors into a `GroupedInt`'s, as a page is read.

Each takes a list of stored tensors. They use numpy, which starts no threads beside those that compute.
"""

import numpy as np
import torch
from torch import Tensor

from pagemoe.pager.errors import PagemoeError
from pagemoe.quant.grouped import unpacked

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight outputs
_SWAPS = ((1, 0x0F0F0F0F), (2, 0x00FF00FF), (4, 0x0000FFFF))
_BAND = 64  # rows that are transposed at once, so that they stay in the cache


def transposed(stored: list[Tensor]) -> Tensor:
    """GPTQ's words already hold neighbouring columns."""
    source = stored[0].view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[stored[0].dtype.itemsize]).numpy()
    target = np.empty(source.shape[::-1], source.dtype)
    for start in range(0, len(source), _BAND):
        target[:, start : start + _BAND] = source[start : start + _BAND].T
    return torch.from_numpy(target).view(stored[0].dtype)


def gptq_levels(name: str, group: int, stored: list[Tensor]) -> Tensor:
    """`qweight`, and any `g_idx`, which is checked."""
    for groups in stored[1:]:
        if not np.array_equal(groups.numpy(), np.arange(len(groups)) // group):
            raise PagemoeError(f"{name} scatters its groups, but config.json does not declare desc_act")
    return transposed(stored)


def gptq_zeros(bits: int, offset: int, stored: list[Tensor]) -> Tensor:
    """With an offset, the highest stored value wraps round to 0, as in GPTQModel."""
    return transposed([(unpacked(stored[0], bits) + offset) & (1 << bits) - 1])


def awq_levels(stored: list[Tensor]) -> Tensor:
    """A word holds eight outputs of one input. Eight words are a square of nibbles, which three swaps transpose."""
    inputs, width = stored[0].shape
    words = stored[0].numpy().view(np.uint32).reshape(inputs // 8, 8, width).transpose(1, 0, 2).copy()
    for step, mask in _SWAPS:
        pairs = words.reshape(4 // step, 2, -1)
        low, high = pairs[:, 0], pairs[:, 1]
        moved = low >> 4 * step
        moved ^= high
        moved &= mask
        high ^= moved
        moved <<= 4 * step
        low ^= moved
    rows = np.empty((width, 8, inputs // 8), np.uint32)
    for output, place in enumerate(_AWQ_PLACES):
        rows[:, output] = words[place].T
    return torch.from_numpy(rows.view(np.int32)).flatten(0, 1)


def awq_zeros(stored: list[Tensor]) -> Tensor:
    return transposed([unpacked(stored[0], 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1)])


def compressed_zeros(bits: int, rows: int, stored: list[Tensor]) -> Tensor:
    """compressed-tensors packs its zeros down the rows."""
    return transposed([unpacked(stored[0].T, bits)[:, :rows]])


def for_each_row(rows: int, stored: list[Tensor], *, inverse: bool = False) -> Tensor:
    """One number for the whole matrix, or one for each row, as `[rows, 1]`."""
    values = stored[0].float().reshape(-1, 1)
    return (1 / values if inverse else values).expand(rows, 1).contiguous()
