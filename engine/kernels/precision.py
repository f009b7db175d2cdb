"""Matrix products for CPUs that store half precision well but multiply it badly."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pagemoe.pager.reader import row_blocks
from pagemoe.torch_internals import cpu_has_bf16

_CAST_ELEMENTS = 1 << 20  # a block this size is still in cache when it is multiplied


def needs_widening(dtype: torch.dtype, device: torch.device) -> bool:
    return device.type == "cpu" and (dtype == torch.float16 or (dtype == torch.bfloat16 and not cpu_has_bf16()))


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def product(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """`rows @ matrix` in the dtype of `rows`. A matrix of another dtype is cast a block at a time."""
    if matrix.dtype == rows.dtype:
        return torch.mm(rows, matrix)
    if matrix.numel() <= _CAST_ELEMENTS:
        return torch.mm(rows, matrix.to(rows.dtype))
    if matrix.stride(0) == 1:
        blocks = row_blocks(tuple(matrix.T.shape), _CAST_ELEMENTS)
        return product_in_blocks(rows, matrix.shape[1], blocks, lambda block: matrix.T[block].to(rows.dtype))
    parts = (torch.mm(rows[:, b], matrix[b].to(rows.dtype)) for b in row_blocks(tuple(matrix.shape), _CAST_ELEMENTS))
    return functools.reduce(torch.add, parts)


def product_in_blocks(
    x: torch.Tensor, width: int, blocks: Sequence[Any], weights: Callable[[Any], torch.Tensor]
) -> torch.Tensor:
    """`x @ W.T`, where `weights(block)` makes those rows of `W`.

    No block's result outlives it. Kept for a final `cat`, each would stop glibc from reusing the memory of the
    block before, and a vocabulary's head would leave a hole in the heap as large as its fp32 copy.
    """
    if len(blocks) == 1:
        return torch.mm(x, weights(blocks[0]).T)
    y = x.new_empty((len(x), width))
    for block in blocks:
        y[:, block] = torch.mm(x, weights(block).T)
    return y


def add_product(target: torch.Tensor, left: torch.Tensor, right: torch.Tensor, *, fresh: bool) -> None:
    """`target += left @ right`, or `=` if the target is `fresh` and so holds garbage."""
    if target.dtype == left.dtype:
        if fresh:
            torch.mm(left, right, out=target)
        else:
            target.addmm_(left, right)
        return
    for block in row_blocks(tuple(target.shape), _CAST_ELEMENTS):
        add_into(target[block], torch.mm(left[block], right), fresh=fresh)


def add_into(target: torch.Tensor, value: torch.Tensor, *, fresh: bool) -> None:
    if fresh:
        target.copy_(value)
    else:
        target.add_(value)
