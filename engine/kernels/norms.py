"""The squared norm of a gradient, summed in at least fp32."""

import functools

import numpy as np
import torch
from torch import Tensor

from pagemoe.kernels import selfcheck
from pagemoe.kernels.matrix import LEAST_WEIGHTS, cpu_kernels
from pagemoe.kernels.precision import at_least_fp32

_RUN = 4096  # values in each of the kernel's sums


def sum_of_squares(flat: Tensor) -> Tensor:
    """Of a contiguous vector."""
    suits = flat.is_cpu and flat.dtype == torch.bfloat16 and len(flat) >= LEAST_WEIGHTS and len(flat) % _RUN == 0
    if suits and _passes():
        return _by_kernel(flat)
    wide = flat.to(at_least_fp32(flat.dtype))
    return torch.dot(wide, wide)


def _by_kernel(flat: Tensor) -> Tensor:
    from pagemoe.kernels.cpu import squares

    cpu, totals = cpu_kernels(), flat.new_empty(len(flat) // _RUN, dtype=torch.float32)
    task = np.array([flat.data_ptr(), totals.data_ptr(), len(totals)], np.int64)
    cpu.on_threads(squares.kernel(_RUN), task, cpu.use_threads(torch.get_num_threads()))
    return totals.sum()


@functools.cache
def _passes() -> bool:
    def compare() -> None:
        flat = torch.linspace(-1, 3, 3 * _RUN, dtype=torch.bfloat16, device="cpu")
        selfcheck.assert_near(_by_kernel(flat), flat.double().square().sum(), 1e-5)

    return cpu_kernels() is not None and selfcheck.passes("the CPU's norm kernel", compare)
