"""The CPU's product kernels alone, beside this machine's limits. See docs/benchmarks.md.

To time them as on an AVX2 machine, set NUMBA_CPU_NAME=haswell and NUMBA_CPU_FEATURES=+avx2,+fma,+f16c.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import torch
from common import print_table, run_cases

from pagemoe.kernels.matrix import Matrix, cpu_kernels
from pagemoe.pager.slots import allocate_slots
from pagemoe.quant import codes
from pagemoe.quant.formats import Format, Int4, Int8, Mxfp4

POOL_BYTES = 1 << 29  # of weights, far more than any cache holds
# A format, a matrix's shape, and how many such matrices a token meets in one call.
CASES: dict[str, tuple[Format | None, int, int, int]] = {
    "int4, Qwen3-30B's gate and up": (Int4(), 1536, 2048, 8),
    "int4, Qwen3-30B's down": (Int4(), 2048, 768, 8),
    "int4, Qwen3.5-35B's down": (Int4(), 2048, 512, 8),
    "MXFP4, gpt-oss's gate and up": (Mxfp4(), 5760, 2880, 4),
    "int8, a trunk projection": (Int8(), 4096, 2048, 1),
    "bf16, Granite's gate and up": (None, 1024, 1024, 8),
}


def seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The least of several times, since a neighbour on the machine only ever adds to one."""
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def copies(format: Format | None, rows: int, columns: int, pool: torch.Tensor) -> list[Matrix]:
    """One random matrix, over and over, in all of `pool`."""
    generator = torch.Generator().manual_seed(0)
    parts = format.sample(rows, columns, generator) if format else [torch.randn(rows, columns).bfloat16()]
    sizes, matrices = [part.nbytes for part in parts], []
    for page in pool.split(sum(sizes))[:-1]:
        own = [raw.view(p.dtype).view(p.shape).copy_(p) for raw, p in zip(page.split(sizes), parts, strict=True)]
        matrices.append(Matrix.of(format, own) if format else Matrix(*own))
    return matrices


def new_pool() -> torch.Tensor:
    """Memory such as slots have."""
    return allocate_slots(1, POOL_BYTES, torch.device("cpu"))[1][0].buffer


def ram_rate(pool: torch.Tensor) -> float:
    """Bytes a second, at best, of a sum. Not of zeros: a virtual machine may keep only one page of those."""
    return pool.nbytes / seconds(pool.view(torch.float32).fill_(1.5).sum)


def decode_rate(matrices: list[Matrix], together: int, tokens: int, dtype: torch.dtype) -> float:
    cpu, (rows, columns) = cpu_kernels(), matrices[0].shape
    x, y = torch.randn(tokens, columns), torch.empty(together * tokens, rows)
    order = np.random.default_rng(0).permutation(len(matrices))[: len(matrices) // together * together]
    jobs = np.stack([matrices[n].descriptor(dtype) for n in order]).repeat(tokens, 0).reshape(-1, len(y), codes.FIELDS)
    jobs[..., codes.INPUT] = [row.data_ptr() for row in x] * together
    jobs[..., codes.OUTPUT] = [row.data_ptr() for row in y]
    threads, size = cpu.use_threads(torch.get_num_threads()), sum(t.nbytes for t in matrices[0].tensors)
    return len(order) * size / seconds(lambda: [cpu.multiply(call, threads) for call in jobs])


def decode(_: argparse.Namespace) -> None:
    """GB/s of weights read from RAM, for one token unless it says otherwise."""
    pool, rows = new_pool(), []
    limit = ram_rate(pool)
    for name, (format, height, width, together) in CASES.items():
        matrices = copies(format, height, width, pool)
        settings = (1, torch.bfloat16), (4, torch.bfloat16), (1, torch.float32)
        one, four, exact = (decode_rate(matrices, together, *setting) for setting in settings)
        rows.append([name, one / 1e9, one / limit, four / 1e9, exact / 1e9])
    print_table(["Matrix", "GB/s", f"Share of {limit / 1e9:.1f} GB/s", "4 tokens", "Without rounding"], rows)


def prefill(_: argparse.Namespace) -> None:
    """GFLOP/s of bf16 tokens times weights that come from RAM."""
    pool, rows, counts = new_pool()[: POOL_BYTES // 4], [], (8, 16, 32, 64, 512)
    for name, (format, height, width, _) in CASES.items():
        matrices, rates = copies(format, height, width, pool), []
        for tokens in counts:
            x, some = torch.randn(tokens, width).bfloat16(), matrices[: max(1, len(matrices) * 16 // max(tokens, 16))]
            spent = seconds(lambda x=x, some=some: [matrix.apply_to_many(x) is None for matrix in some], 3)
            rates.append(2e-9 * tokens * height * width * len(some) / spent)
        rows.append([name, *rates])
    print_table(["Matrix", *(f"{tokens} tokens" for tokens in counts)], rows)


if __name__ == "__main__":
    with torch.inference_mode():
        run_cases(argparse.ArgumentParser(description=__doc__), decode, prefill)
