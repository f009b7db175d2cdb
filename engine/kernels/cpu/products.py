"""The CPU kernels. Numba compiles them on first use and caches the result on disk.

Arrays whose addresses are handed on always belong to the Python caller: Numba would free its own too early.
"""

from typing import Any

import numba
import numpy as np
from numba import njit, prange

from pagemoe.kernels.cores import cores
from pagemoe.kernels.cpu.dots import ROUNDED_BYTES, STREAMS
from pagemoe.kernels.cpu.native import call, keep_alive
from pagemoe.kernels.cpu.simd import CACHE_LINE
from pagemoe.quant.codes import COLUMNS, DOT, DOT_PAIR, F32, INPUT, OUTPUT, READ, ROUND, ROW_BYTES, ROWS

Array = Any
# The GIL is released so that the pager's threads can start their next reads.
OPTIONS = {"cache": True, "nogil": True, "error_model": "numpy"}


def use_threads(threads: int) -> int:
    """Have this thread's next kernels wake at most `threads` threads, and return how many that is."""
    threads = max(1, min(cores().for_kernels(threads), numba.config.NUMBA_NUM_THREADS))
    numba.set_num_threads(threads)
    return threads


@njit(**OPTIONS)
def _multiply_shared(jobs: Array, start: int, stop: int) -> None:
    """Rows `start` to `stop` of jobs that have one matrix, as `STREAMS` runs of consecutive rows."""
    job, count, run = jobs[0], len(jobs), -((start - stop) // STREAMS)
    size = (job[COLUMNS] * ROUNDED_BYTES // CACHE_LINE + 1) * CACHE_LINE if job[ROUND] else 0
    scratch = np.empty(count + (count * size + CACHE_LINE) // 8, np.int64)  # where each input is, then rounded ones
    rounded = (np.int64(scratch.ctypes.data) + 8 * count + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
    for n in range(count):
        scratch[n] = rounded + n * size if size else jobs[n, INPUT]
        if size:
            call(job[ROUND], (jobs[n, INPUT], job[COLUMNS], scratch[n]))
    step = run if count <= 2 else 1  # a few rows serve every input while they are in the nearest cache
    for first in range(start, start + run, max(step, 1)):
        rows = (np.int64(job.ctypes.data), first, first + step, run, stop)
        for n in range(0, count - 1, 2):
            call(job[DOT_PAIR], rows + (scratch[n], jobs[n, OUTPUT], scratch[n + 1], jobs[n + 1, OUTPUT]))  # noqa: RUF005
        if count % 2:
            call(job[DOT], rows + (scratch[count - 1], jobs[count - 1, OUTPUT]))  # noqa: RUF005
    keep_alive(scratch)


@njit(**OPTIONS)
def _multiply_share(jobs: Array, thread: int, threads: int) -> None:
    total = 0
    for job in range(len(jobs)):
        total += jobs[job, ROWS] * jobs[job, ROW_BYTES]
    start, stop, first = total * thread // threads, total * (thread + 1) // threads, 0
    while first < len(jobs):
        last, rows = first + 1, jobs[first, ROWS]
        while last < len(jobs) and _same_matrix(jobs[first], jobs[last]):
            last += 1
        cost = max(1, (last - first) * jobs[first, ROW_BYTES])  # of a row
        low, high = max(start // cost, 0), min(stop // cost, rows)
        if low < high:
            _multiply_shared(jobs[first:last], low, high)
        start, stop, first = start - rows * cost, stop - rows * cost, last


@njit(inline="always")
def _same_matrix(one: Array, other: Array) -> bool:
    same = True
    for field in range(INPUT):
        same &= one[field] == other[field]
    return same


@njit(parallel=True, **OPTIONS)
def multiply(jobs: Array, threads: int) -> None:
    """Each job's matrix times its input. The threads split the rows of all jobs, laid end to end.

    Consecutive jobs that have the same matrix read it once. Each still gets the bits that it would alone.
    """
    for thread in prange(threads):
        _multiply_share(jobs, np.int64(thread), threads)


@njit(parallel=True, **OPTIONS)
def on_threads(function: int, task: Array, threads: int) -> None:
    """Call a compiled function of `(task, thread, threads)` on every thread."""
    for thread in prange(threads):
        call(function, (np.int64(task.ctypes.data), np.int64(thread), threads))


@njit(**OPTIONS)
def for_each_piece(functions: Array, tasks: Array, bases: Array, pieces: Array, threads: int) -> None:
    """Run the stages in order for each piece. To each field of a task, a piece adds the entry that `bases` names."""
    task = np.empty(tasks.shape[1], np.int64)
    for piece in range(len(pieces)):
        for stage in range(len(functions)):
            for field in range(len(task)):
                task[field] = tasks[stage, field] + pieces[piece, bases[stage, field]]
            on_threads(functions[stage], task, threads)


@njit(**OPTIONS)
def read_row(matrix: Array, row: int, to: int, target: int) -> None:
    """Dequantise a row into the floating kind `to`."""
    call(matrix[READ], (np.int64(matrix.ctypes.data), np.int64(row), np.int64(to), np.int64(target)))


@njit(parallel=True, **OPTIONS)
def expand(matrix: Array, start: int, stop: int, to: int, target: int) -> None:
    """Dequantise rows `start` to `stop` into the floating kind `to`."""
    size = matrix[COLUMNS] * (4 if to == F32 else 2)
    for row in prange(stop - start):
        read_row(matrix, start + np.int64(row), to, target + np.int64(row) * size)
