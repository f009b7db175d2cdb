"""A weight matrix as it is stored, and the best way on this machine to multiply by it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagemoe.kernels import backends, selfcheck
from pagemoe.kernels.precision import at_least_fp32, needs_widening, product, product_in_blocks
from pagemoe.kernels.scratch import scratch
from pagemoe.quant import codes
from pagemoe.quant.formats import Dense, Format
from pagemoe.torch_internals import cpu_has_amx, transforms_active

FEW_ROWS = 4  # up to here, reading the weights is the whole cost, and a kernel beats a matrix library
FEW_ROWS_ON_GPU = 16  # up to here, it beats dequantising for one
LEAST_WEIGHTS = 1 << 16  # a smaller matrix would never repay the seconds that compiling takes
_AMX_TOKENS = 64  # see `takes_many`
_BLOCK_WEIGHTS = 1 << 21  # dequantised at once
KINDS = {torch.float32: codes.F32, torch.bfloat16: codes.BF16, torch.float16: codes.F16}
_DENSE = {kind: Dense(kind=kind) for kind in KINDS.values()}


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


@functools.cache
def _dots() -> Any:
    from pagemoe.kernels.cpu import dots

    return dots


@functools.cache
def _panels() -> Any:
    from pagemoe.kernels.cpu import panels

    return panels


def _is_plain(x: Tensor) -> bool:
    """Whether nothing differentiates through `x`, so that a raw kernel may read it."""
    return not (x.requires_grad or transforms_active())


def may_round(dtype: torch.dtype) -> bool:
    """Whether a model of this dtype lets a kernel round its activations to 16-bit integers."""
    return dtype.itemsize < 4


@dataclass(frozen=True, slots=True)
class Matrix:
    """`[out, in]`, and quantised if it has a `format`. `data`, `scales` and `extra` are that format's tensors."""

    data: Tensor
    scales: Tensor | None = None
    format: Format | None = None
    extra: Tensor | None = None

    @classmethod
    def of(cls, format: Format, tensors: Sequence[Tensor]) -> "Matrix":
        return cls(tensors[0], tensors[1] if len(tensors) > 1 else None, format, *tensors[2:])

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.data, self.scales, self.extra) if tensor is not None]

    @property
    def shape(self) -> tuple[int, int]:
        return self.format.shape(self.data) if self.format else (len(self.data), self.data.shape[1])

    @property
    def suits_kernels(self) -> bool:
        rows, columns = self.shape
        if rows * columns < LEAST_WEIGHTS or columns % codes.GROUP or not self.data.is_contiguous():
            return False
        if self.format is None:
            return self.data.dtype in KINDS
        return self.format.cpu_decoder is not None and self.format.block[1] % codes.GROUP == 0

    def descriptor(self, dtype: torch.dtype = torch.float32) -> np.ndarray:
        """A job for the CPU kernels, lacking only its input and output. `dtype` is the model's.

        The first of each format compiles that format's kernels.
        """
        return self._job(self._rounds(dtype))

    def _rounds(self, dtype: torch.dtype) -> bool:
        format = self.cpu_format
        return may_round(dtype) and _dots().has_integer_levels(format) and cpu_kernel_passes(format, many=False)

    def _job(self, rounds: bool) -> np.ndarray:
        return np.array([*self.fields(), *_dots().kernels(self.cpu_format, rounds), 0, 0], np.int64)

    @property
    def cpu_format(self) -> Format:
        return self.format or _DENSE[KINDS[self.data.dtype]]

    def fields(self) -> list[int]:
        """A job's, up to `ROUND`."""
        (rows, columns), data, scales, extra = self.shape, self.data, self.scales, self.extra
        fields = [data.data_ptr(), data.nbytes // rows]
        fields += (0, 0) if scales is None else (scales.data_ptr(), scales.nbytes // len(scales))
        if extra is None:
            fields += 0, 0, 1
        else:
            fields += extra.data_ptr() - data.data_ptr(), extra.nbytes // len(extra), -(-rows // len(extra))
        return [*fields, rows, columns]

    def apply_to_few(self, x: Tensor) -> Tensor | None:
        """`x @ W.T` straight from the stored weights, or None if no kernel serves this case."""
        if not 0 < len(x) <= (FEW_ROWS_ON_GPU if x.is_cuda else FEW_ROWS) or x.dtype not in KINDS:
            return None
        if not self.suits_kernels or not _is_plain(x):
            return None
        if x.is_cuda:
            served = self.format and self.format.gpu_decoder and not backends.turned_off()
            return _on_cuda(self, x) if served and cuda_kernel_passes(self.format, x.device) else None
        return self._by_dots(x, self._rounds(x.dtype)) if cpu_kernels() else None

    def _by_dots(self, x: Tensor, rounds: bool) -> Tensor:
        cpu, wide = cpu_kernels(), x.float().contiguous()
        y, jobs = wide.new_empty((len(x), len(self.data))), np.tile(self._job(rounds), (len(x), 1))
        for row, job in enumerate(jobs):
            job[codes.INPUT], job[codes.OUTPUT] = (t.data_ptr() + 4 * row * t.shape[1] for t in (wide, y))
        cpu.multiply(jobs, cpu.use_threads(torch.get_num_threads()))
        return y.to(x.dtype)

    def takes_many(self, dtype: torch.dtype, tokens: int) -> bool:
        """Whether the CPU's kernel is the way to multiply about so many rows of a half-precision model.

        torch's bf16 products can use AMX, which ours cannot, and with enough rows that repays dequantising for it.
        """
        if dtype not in KINDS or not may_round(dtype) or not self.suits_kernels:
            return False
        if self.format is None and self.data.dtype != dtype:
            return False
        if dtype == torch.bfloat16 and tokens >= _AMX_TOKENS and cpu_has_amx():
            return False
        format = self.cpu_format
        return bool(cpu_kernels()) and _panels().suits(format, len(self.data)) and cpu_kernel_passes(format, many=True)

    def stages(self, kind: int) -> tuple[tuple[int, ...], np.ndarray]:
        """The functions that multiply many rows of a floating `kind`, and their task without its last four fields."""
        task = np.array([*self.fields(), *[0] * (_panels().FIELDS - codes.ROUND)], np.int64)
        return _panels().kernels(self.cpu_format, kind), task

    def apply_to_many(self, x: Tensor) -> Tensor | None:
        """As `apply_to_few`, for any number of rows, in half precision on a CPU."""
        if not (x.is_cpu and self.data.is_cpu and len(x) and _is_plain(x) and self.takes_many(x.dtype, len(x))):
            return None
        return self.by_panels(x)

    def by_panels(self, x: Tensor) -> Tensor:
        """`apply_to_many`, for a caller that has asked `takes_many`."""
        cpu, panels, (rows, columns), x = cpu_kernels(), _panels(), self.shape, x.contiguous()
        y, threads = x.new_empty((len(x), rows)), cpu.use_threads(torch.get_num_threads())
        (stages, task), step = self.stages(KINDS[x.dtype]), panels.tokens_at_once(len(x))
        task[panels.SCRATCH] = scratch(panels.scratch_bytes(step, columns, threads))
        for start in range(0, len(x), step):
            task[codes.INPUT] = x.data_ptr() + start * columns * x.itemsize
            task[codes.OUTPUT] = y.data_ptr() + start * rows * x.itemsize
            task[panels.TOKENS] = min(step, len(x) - start)
            for stage in stages:
                cpu.on_threads(stage, task, threads)
        return y

    def apply(self, x: Tensor) -> Tensor:
        """`x @ W.T`, in the dtype of `x`."""
        if (y := self.apply_to_few(x)) is not None:
            return y
        if self.format is None:
            return product(x, self.data.T)
        if (y := self.apply_to_many(x)) is not None:
            return y
        wide = x.float() if needs_widening(x.dtype, x.device) else x
        y = product_in_blocks(wide, len(self.data), self._blocks(), functools.partial(self.dense, wide.dtype))
        return y.to(x.dtype)

    def pull(self, dy: Tensor) -> Tensor:
        """`dy @ W`, in the dtype of `dy`."""
        if self.format is None:
            return product(dy, self.data)
        parts = (torch.mm(dy[:, rows], self.dense(dy.dtype, rows)) for rows in self._blocks())
        return functools.reduce(lambda total, part: total.to(at_least_fp32(dy.dtype)) + part, parts).to(dy.dtype)

    def dense(self, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
        """Dequantised rows. They must start a block."""
        assert self.format is not None
        start, stop, _ = rows.indices(len(self.data))
        if self.data.is_cpu and dtype in KINDS and self.suits_kernels and (cpu := cpu_kernels()):
            dense = self.data.new_empty((stop - start, self.shape[1]), dtype=dtype)
            cpu.use_threads(torch.get_num_threads())
            cpu.expand(self.descriptor(dtype), start, stop, KINDS[dtype], dense.data_ptr())
            return dense
        parts = zip(self.tensors, self._heights(), strict=False)
        return self.format.dequantise(*(t[start // height : -(-stop // height)] for t, height in parts)).to(dtype)

    def _heights(self) -> tuple[int, int, int]:
        """How many rows share a row of each tensor."""
        shared = 1 if self.extra is None else -(-len(self.data) // len(self.extra))
        return 1, self.format.block[0] if self.format else 1, shared

    def _blocks(self) -> list[slice]:
        height = math.lcm(*self._heights())
        step = max(1, _BLOCK_WEIGHTS // self.shape[1] // height) * height
        return [slice(start, start + step) for start in range(0, len(self.data), step)]


def sample_product(format: Format, tokens: int, rows: int = 40) -> tuple[Matrix, Tensor]:
    """A matrix and its input, to check a kernel with."""
    generator, columns = torch.Generator().manual_seed(0), -(-352 // format.unit.columns) * format.unit.columns
    matrix = Matrix.of(format, format.sample(rows, columns, generator))
    return matrix, torch.randn(tokens, columns, generator=generator, dtype=torch.float32)


@functools.cache
def cpu_kernel_passes(format: Format, *, many: bool) -> bool:
    """Of the kernel for many rows, or of the one that rounds a few. What LLVM makes of them differs with the CPU."""

    def compare() -> None:
        matrix, x = sample_product(format, 11)
        x = x.bfloat16()
        found = matrix.by_panels(x) if many else matrix._by_dots(x, rounds=True)
        selfcheck.assert_near(found, x.double() @ format.dequantise(*matrix.tensors).double().T, 2**-7)

    return selfcheck.passes(f"the CPU's {format.name} kernel", compare)


def _on_cuda(matrix: Matrix, x: Tensor) -> Tensor:
    from pagemoe.kernels.triton.products import multiply

    multiply(matrix, x.contiguous(), y := x.new_empty((len(x), len(matrix.data))))
    return y


@functools.cache
def cuda_kernel_passes(format: Format, device: torch.device) -> bool:
    def compare() -> None:
        matrix, x = sample_product(format, 2)
        on_device = Matrix.of(format, [tensor.to(device) for tensor in matrix.tensors])
        expected = x.double() @ format.dequantise(*matrix.tensors).double().T
        selfcheck.assert_near(_on_cuda(on_device, x.to(device)).cpu(), expected, 1e-5)

    return selfcheck.passes(f"the {format.name} kernel", compare)
