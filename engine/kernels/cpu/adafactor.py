"""Adafactor on a bf16 matrix in three passes, where torch makes twenty. Matrices come as their `uint16` bits."""

from typing import Any

import numpy as np
from numba import njit, prange, types
from numba.extending import intrinsic

from pagemoe.kernels.cpu.products import OPTIONS, Array

BANDS = 16  # column sums are taken over this many runs of rows, so that the thread count changes no bit
_SUMS: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, **OPTIONS}


@intrinsic
def _widen(_: Any, half: Any) -> Any:
    def generate(context: Any, builder: Any, __: Any, arguments: Any) -> Any:
        word = context.get_value_type(types.uint32)
        bits = builder.shl(builder.zext(arguments[0], word), word(16))
        return builder.bitcast(bits, context.get_value_type(types.float32))

    return types.float32(types.uint16), generate


@intrinsic
def _narrow(_: Any, value: Any, noise: Any) -> Any:
    def generate(context: Any, builder: Any, __: Any, arguments: Any) -> Any:
        word = context.get_value_type(types.uint32)
        bits = builder.add(builder.bitcast(arguments[0], word), arguments[1])
        return builder.trunc(builder.lshr(bits, word(16)), context.get_value_type(types.uint16))

    return types.uint16(types.float32, types.int32), generate


@njit(parallel=True, **_SUMS)
def sum_squares(weight: Array, grad: Array, factor: float, by_row: Array, by_column: Array, of_weight: Array) -> None:
    """The squares of `factor * grad` by row and by `[band, column]`, and those of `weight` by row."""
    for band in prange(BANDS):
        columns = by_column[band]
        for row in range(len(grad) * np.int64(band) // BANDS, len(grad) * (np.int64(band) + 1) // BANDS):
            g, w, total, weights = grad[row], weight[row], np.float32(0), np.float32(0)
            for i in range(len(g)):
                value = _widen(g[i]) * factor
                columns[i] += value * value
                total += value * value
                weights += _widen(w[i]) * _widen(w[i])
            by_row[row], of_weight[row] = total, weights


@njit(parallel=True, **_SUMS)
def sum_directions(grad: Array, factor: float, shares: Array, variances: Array, floor: float, by_row: Array) -> None:
    """The squares of the update's direction by row. An element's variance is `shares[row] * variances[column]`."""
    for row in prange(len(grad)):
        g, share, total = grad[row], shares[row], np.float32(0)
        for i in range(len(g)):
            value = _widen(g[i]) * factor
            total += value * value / max(share * variances[i], floor)
        by_row[row] = total


@njit(parallel=True, **OPTIONS)
def step(
    weight: Array, grad: Array, size: float, shares: Array, variances: Array, floor: float, kept: float, noise: Array
) -> None:
    """`weight = kept * weight - size * grad / sqrt(variance)`, rounded down after adding `noise` to its low bits."""
    for row in prange(len(grad)):
        g, w, n, share = grad[row], weight[row], noise[row], shares[row]
        for i in range(len(g)):
            direction = _widen(g[i]) / np.sqrt(max(share * variances[i], floor))
            w[i] = _narrow(kept * _widen(w[i]) - size * direction, n[i])
