"""The CPU kernels. Numba compiles them on first use and caches the result on disk.

Arrays whose addresses are handed on always belong to the Python caller: Numba would free its own too early.
"""

from typing import Any

import numba
import numpy as np
from numba import njit, prange

from pagemoe.kernels.cpu.vectors import STREAMS, convert_row, dot_rows, store_float
from pagemoe.quant.codes import (
    BLOCK_GROUPS,
    BLOCK_ROWS,
    COLUMNS,
    DATA,
    F32,
    INPUT,
    KIND,
    OUTPUT,
    ROW_BYTES,
    ROWS,
    SCALE_ROW_BYTES,
    SCALES,
)

Array = Any
# The GIL is released so that the pager's threads can start their next reads.
OPTIONS = {"cache": True, "nogil": True, "error_model": "numpy"}


def use_threads(threads: int) -> int:
    """Have this thread's next kernels wake at most `threads` threads, and return how many that is."""
    threads = max(1, min(threads, numba.config.NUMBA_NUM_THREADS))
    numba.set_num_threads(threads)
    return threads


@njit(inline="always")
def _scales_of(matrix: Array, row: int) -> int:
    return matrix[SCALES] + (row if matrix[BLOCK_ROWS] == 1 else row // matrix[BLOCK_ROWS]) * matrix[SCALE_ROW_BYTES]


@njit(**OPTIONS)
def multiply_rows(job: Array, start: int, stop: int) -> None:
    """Rows `start` to `stop` of one job, as `STREAMS` runs of consecutive rows."""
    run, data, size = -((start - stop) // STREAMS), job[DATA], job[ROW_BYTES]
    for a in range(start, start + run):
        b, c, d = min(a + run, stop - 1), min(a + 2 * run, stop - 1), min(a + 3 * run, stop - 1)
        rows = (data + a * size, data + b * size, data + c * size, data + d * size)
        scales = (_scales_of(job, a), _scales_of(job, b), _scales_of(job, c), _scales_of(job, d))
        found = dot_rows(job[KIND], rows, scales, job[BLOCK_GROUPS], job[INPUT], job[COLUMNS])
        for stream, row in enumerate((a, b, c, d)):
            store_float(job[OUTPUT] + 4 * row, found[stream])


@njit(parallel=True, **OPTIONS)
def multiply(jobs: Array, threads: int) -> None:
    """Each job's matrix times its input. The threads split the rows of all jobs, laid end to end."""
    total = 0
    for job in range(len(jobs)):
        total += jobs[job, ROWS]
    for thread in prange(threads):
        start, stop = total * np.int64(thread) // threads, total * (np.int64(thread) + 1) // threads
        for job in range(len(jobs)):
            rows = jobs[job, ROWS]
            if start < rows and stop > 0:
                multiply_rows(jobs[job], max(start, 0), min(stop, rows))
            start, stop = start - rows, stop - rows


@njit(**OPTIONS)
def read_row(matrix: Array, row: int, to: int, target: int) -> None:
    data = matrix[DATA] + row * matrix[ROW_BYTES]
    convert_row(matrix[KIND], data, _scales_of(matrix, row), matrix[BLOCK_GROUPS], to, target, matrix[COLUMNS])


@njit(parallel=True, **OPTIONS)
def expand(matrix: Array, start: int, stop: int, to: int, target: int) -> None:
    """Dequantise rows `start` to `stop` into the floating kind `to`."""
    size = matrix[COLUMNS] * (4 if to == F32 else 2)
    for row in prange(stop - start):
        read_row(matrix, start + np.int64(row), to, target + np.int64(row) * size)


@njit(**OPTIONS)
def swiglu_experts(
    matrices: Array, slots: Array, choices: Array, x: Array, inner: Array, rows: Array, jobs: Array, threads: int
) -> None:
    """One token through the experts in `slots`. Their outputs go to `rows[choices]`.

    `matrices` describes the two projections, with addresses counted from the start of a slot.
    """
    count, width = len(slots), inner.shape[1] // 2
    for stage in range(2):
        for n in range(count):
            for field in range(INPUT):
                jobs[n, field] = matrices[stage, field]
            jobs[n, DATA] += slots[n]
            jobs[n, SCALES] += slots[n]
            jobs[n, INPUT] = x.ctypes.data if stage == 0 else inner[n].ctypes.data
            jobs[n, OUTPUT] = inner[n].ctypes.data if stage == 0 else rows[choices[n]].ctypes.data
            for i in range(width * stage):
                inner[n, i] = inner[n, i] / (np.float32(1) + np.exp(-inner[n, i])) * inner[n, width + i]
        multiply(jobs[:count], threads)


@njit(**OPTIONS)
def add_weighted(target: Array, rows: Array, weights: Array, factor: float) -> None:
    """`target += factor * (weights @ rows)`, summed in top-k order. `rows[0]` is overwritten."""
    for i in range(len(target)):
        rows[0, i] *= weights[0]
    for choice in range(1, len(weights)):
        for i in range(len(target)):
            rows[0, i] += weights[choice] * rows[choice, i]
    for i in range(len(target)):
        target[i] += np.float32(factor) * rows[0, i]
