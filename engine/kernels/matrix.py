"""A weight matrix as it is stored, and the best way on this machine to multiply by it."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagemoe.kernels import backends, selfcheck
from pagemoe.kernels.precision import product, product_in_blocks
from pagemoe.quant import codes
from pagemoe.quant.formats import Format
from pagemoe.torch_internals import transforms_active

FEW_ROWS = 4  # up to here, reading the weights is the whole cost, and a kernel beats a matrix library
LEAST_WEIGHTS = 1 << 16  # a smaller matrix would never repay the seconds that compiling takes
_BLOCK_WEIGHTS = 1 << 21  # dequantised at once
KINDS = {torch.float32: codes.F32, torch.bfloat16: codes.BF16, torch.float16: codes.F16}


@functools.cache
def cpu_kernels() -> Any:
    """The module of CPU kernels, or None with a warning if they cannot run here."""
    threads, kernels = torch.get_num_threads(), None
    with selfcheck.Check("the CPU kernels"):
        import numba

        from pagemoe.kernels.cpu import products

        numba.get_num_threads()  # starts the thread pool, which cached code expects to find
        weight, x, y = torch.ones(1, codes.GROUP, dtype=torch.float32), *np.ones((2, codes.GROUP), np.float32)
        job = Matrix(weight).descriptor()
        job[codes.INPUT], job[codes.OUTPUT] = x.ctypes.data, y.ctypes.data
        products.multiply(job[None], 1)
        np.testing.assert_equal(y[0], codes.GROUP)
        kernels = products
    torch.set_num_threads(threads)  # starting Numba's pool resets OpenMP's count
    return kernels


@dataclass(frozen=True, slots=True)
class Matrix:
    """`[out, in]`, and quantised if it has a `format`."""

    data: Tensor
    scales: Tensor | None = None
    format: Format | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data), self.data.shape[1] * (self.format.per_byte if self.format else 1)

    @property
    def suits_kernels(self) -> bool:
        rows, columns = self.shape
        if rows * columns < LEAST_WEIGHTS or columns % codes.GROUP or not self.data.is_contiguous():
            return False
        return self.data.dtype in KINDS if self.format is None else self.format.block[1] % codes.GROUP == 0

    def descriptor(self) -> np.ndarray:
        """A job for the CPU kernels, lacking only its input and output."""
        rows, columns = self.shape
        kind, block = (
            (self.format.code, self.format.block) if self.format else (KINDS[self.data.dtype], (1, codes.GROUP))
        )
        scales = (0, 0) if self.scales is None else (self.scales.data_ptr(), self.scales.nbytes // len(self.scales))
        fields = kind, self.data.data_ptr(), self.data.nbytes // rows, *scales, block[0], block[1] // codes.GROUP
        return np.array([*fields, rows, columns, 0, 0], np.int64)

    def apply_to_few(self, x: Tensor) -> Tensor | None:
        """`x @ W.T` straight from the stored weights, or None if no kernel serves this case."""
        if not 0 < len(x) <= FEW_ROWS or x.dtype not in KINDS or not self.suits_kernels:
            return None
        if x.requires_grad or transforms_active():
            return None
        if x.is_cuda:
            served = self.format and not backends.turned_off() and cuda_kernel_passes(self.format, x.device)
            return _on_cuda(self, x) if served else None
        if (cpu := cpu_kernels()) is None:
            return None
        wide, threads = x.float().contiguous(), cpu.use_threads(torch.get_num_threads())
        y, jobs = wide.new_empty((len(x), len(self.data))), np.tile(self.descriptor(), (len(x), 1))
        for row, job in enumerate(jobs):
            job[codes.INPUT], job[codes.OUTPUT] = (t.data_ptr() + 4 * row * t.shape[1] for t in (wide, y))
            cpu.multiply(jobs[row : row + 1], threads)
        return y.to(x.dtype)

    def apply(self, x: Tensor) -> Tensor:
        """`x @ W.T`, in the dtype of `x`."""
        if (y := self.apply_to_few(x)) is not None:
            return y
        if self.format is None:
            return product(x, self.data.T)
        return product_in_blocks(x, len(self.data), self._blocks(), functools.partial(self.dense, x.dtype))

    def pull(self, dy: Tensor) -> Tensor:
        """`dy @ W`, in the dtype of `dy`."""
        if self.format is None:
            return product(dy, self.data)
        return functools.reduce(
            torch.add, (torch.mm(dy[:, rows], self.dense(dy.dtype, rows)) for rows in self._blocks())
        )

    def dense(self, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
        """Dequantised rows. They must start a block."""
        assert self.format is not None and self.scales is not None
        start, stop, _ = rows.indices(len(self.data))
        if self.data.is_cpu and dtype in KINDS and self.suits_kernels and (cpu := cpu_kernels()):
            dense = self.data.new_empty((stop - start, self.shape[1]), dtype=dtype)
            cpu.use_threads(torch.get_num_threads())
            cpu.expand(self.descriptor(), start, stop, KINDS[dtype], dense.data_ptr())
            return dense
        height = self.format.block[0]
        return self.format.dequantise(self.data[rows], self.scales[start // height : -(-stop // height)]).to(dtype)

    def _blocks(self) -> list[slice]:
        height = self.format.block[0] if self.format else 1
        step = max(1, _BLOCK_WEIGHTS // self.shape[1] // height) * height
        return [slice(start, start + step) for start in range(0, len(self.data), step)]


def _on_cuda(matrix: Matrix, x: Tensor) -> Tensor:
    from pagemoe.kernels.triton.products import multiply

    return multiply(matrix, x)


@functools.cache
def cuda_kernel_passes(format: Format, device: torch.device) -> bool:
    def compare() -> None:
        generator = torch.Generator().manual_seed(0)
        data, scales = (tensor.to(device) for tensor in format.sample(40, 288, generator))
        x = torch.randn(2, 288, generator=generator, dtype=torch.float32).to(device)
        expected = x.double() @ format.dequantise(data, scales).double().T
        selfcheck.assert_near(_on_cuda(Matrix(data, scales, format), x), expected, 1e-5)

    return selfcheck.passes(f"the {format.name} kernel", compare)
