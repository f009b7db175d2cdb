"""Measuring this machine for a plan: its disk, its memory and its products, with the kernels that a model would use."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from pagemoe.kernels.matrix import Matrix
from pagemoe.kernels.precision import needs_widening
from pagemoe.pager.buffers import BLOCK, aligned_bytes, round_up
from pagemoe.pager.files import DataFile
from pagemoe.quant.formats import Format
from pagemoe.units import MIB

MOST_SAMPLE_BYTES = 256 * MIB  # more than a processor's caches hold
_COLUMNS, _SAMPLE_ROWS = 2048, 32
_TRIAL_SECONDS, _MOST_TRIALS = 0.2, 15
_READS_AT_ONCE = 4


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """The median of a few calls, after one that compiles and warms up."""
    times: list[float] = []
    while len(times) < 2 or (sum(times[1:]) < _TRIAL_SECONDS and len(times) <= _MOST_TRIALS):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median_low(times[1:])


def random_row(shape: Sequence[int]) -> Tensor:
    """Small values to fill a tensor of this shape with. How long a product takes does not depend on them."""
    return 0.02 * torch.randn(tuple(shape[-1:]), generator=torch.Generator().manual_seed(0))


def random_matrix(format: Format | None, rows: int, columns: int, like: Tensor) -> Matrix:
    """A few random rows, repeated. A dense one has the dtype of `like`."""
    generator = torch.Generator().manual_seed(0)
    if format is None:
        weights = torch.randn(_SAMPLE_ROWS, columns, generator=generator) * columns**-0.5
        return Matrix(_repeated(weights.to(like), rows))
    sample = format.sample(_SAMPLE_ROWS, columns, generator)
    specs = format.specs(rows, columns)
    return Matrix.of(format, [_repeated(t.to(like.device), s.shape[0]) for t, s in zip(sample, specs, strict=True)])


def stream_rate(format: Format | None, nbytes: int, like: Tensor) -> float:
    """Bytes a second at which one token goes through `nbytes` of weights."""
    row = sum(tensor.nbytes for tensor in random_matrix(format, 1, _COLUMNS, like).tensors)
    matrix = random_matrix(format, max(_SAMPLE_ROWS, min(nbytes, MOST_SAMPLE_BYTES) // row), _COLUMNS, like)
    x = like.new_ones(1, _COLUMNS)
    return sum(tensor.nbytes for tensor in matrix.tensors) / seconds_of(lambda: matrix.apply(x), like.device)


def product_rate(tokens: int, width: int, like: Tensor) -> float:
    """Floating-point operations a second, for many tokens through a dense square projection."""
    width = min(round_up(width, 256), _COLUMNS)
    matrix, x = random_matrix(None, width, width, like), random_matrix(None, tokens, width, like).data
    x = x.float() if needs_widening(x.dtype, x.device) else x
    return 2 * tokens * width**2 / seconds_of(lambda: matrix.apply(x), like.device)


def link_rate(nbytes: int, device: torch.device) -> float:
    """Bytes a second from pinned memory to a GPU."""
    source = torch.ones(min(nbytes, MOST_SAMPLE_BYTES), dtype=torch.uint8).pin_memory()
    return len(source) / seconds_of(lambda: source.to(device, non_blocking=True), device)


def disk_rate(folder: Path, page_bytes: int, total: int) -> float:
    """Bytes a second for random pages of a scratch file, which stands for weights that are not here yet."""
    size = round_up(min(page_bytes, MOST_SAMPLE_BYTES // 8), BLOCK)
    offsets = list(range(0, max(size, min(total, MOST_SAMPLE_BYTES) - size), size))
    file, page = DataFile.scratch(folder, direct=True), aligned_bytes(size)
    try:
        page[:] = memoryview(random.Random(0).randbytes(size))
        for offset in offsets:
            file.write(page, offset)
        file.sync()
        random.Random(0).shuffle(offsets)

        def read(first: int) -> None:
            target = aligned_bytes(size)
            for offset in offsets[first::_READS_AT_ONCE]:
                file.read_into(target, offset)

        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            start = time.perf_counter()
            list(pool.map(read, range(_READS_AT_ONCE)))
            return size * len(offsets) / (time.perf_counter() - start)
    finally:
        file.close()


def _repeated(tensor: Tensor, rows: int) -> Tensor:
    as_bytes = tensor.contiguous().view(torch.uint8)  # indexing has no kernels for the 8-bit floats
    return as_bytes[torch.arange(rows, device=tensor.device) % len(tensor)].view(tensor.dtype)
