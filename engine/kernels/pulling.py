"""A backward pass's products on the CPU, from weights as they are stored and for any number of tokens."""

import functools

import numpy as np
import torch
from torch import Tensor

from pagemoe.kernels import selfcheck
from pagemoe.kernels.matrix import KINDS, Matrix, cpu_kernels, sample_product
from pagemoe.kernels.projection import Activation, Gating
from pagemoe.quant import codes
from pagemoe.quant.formats import Dense, Format


def pull_into(target: Tensor, left: Tensor, matrix: Matrix, *, fresh: bool, scale: float = 1.0) -> Tensor:
    """`target += scale * left @ matrix`, or `=` if the target is `fresh`. Autograd does not see it.

    The matrix's width is a multiple of 32. So is that of `left`, unless it lies transposed: its height is then a
    multiple of 4. On a CPU with bf16 products, a bf16 `left` meets quantised weights rounded to bf16.
    """
    from pagemoe.kernels.cpu import native, pulls

    (height, depth), transposed = left.shape, left.stride(1) != 1
    assert target.is_contiguous() and target.shape == (height, matrix.shape[1]) and depth == matrix.shape[0]
    assert left.stride(0) == 1 and height % pulls.HEIGHT_MULTIPLE == 0 if transposed else depth % codes.GROUP == 0
    cpu, format = cpu_kernels(), matrix.cpu_format
    threads, names = cpu.use_threads(torch.get_num_threads()), codes.FLOAT_NAMES
    room = left.new_empty(pulls.scratch_bytes(format, height, depth, threads), dtype=torch.uint8)
    job = [*matrix.fields(), *[0] * (codes.INPUT - codes.ROUND), left.data_ptr(), target.data_ptr()]
    stride = left.stride(int(transposed)) * left.itemsize
    task = np.array([*job, height, stride, native.bits_of(scale), not fresh, room.data_ptr()], np.int64)
    for stage in pulls.kernels(pulls.Form(format, names[KINDS[left.dtype]], names[KINDS[target.dtype]], transposed)):
        cpu.on_threads(stage, task, threads)
    return target


def pull(left: Tensor, matrix: Matrix, dtype: torch.dtype | None = None, *, scale: float = 1.0) -> Tensor:
    target = left.new_empty((len(left), matrix.shape[1]), dtype=dtype)
    return pull_into(target, left, matrix, fresh=True, scale=scale)


def transpose(rows: Tensor) -> Tensor:
    """`rows.T`, whose strides say that it is transposed even if it has one column."""
    return rows.as_strided(rows.shape[::-1], (1, max(2, rows.stride(0))))


def pull_through_gate(activation: Activation, h: Tensor, d_inner: Tensor, scales: Tensor) -> None:
    """For `scales * activation(h)`, in place: `d_inner` becomes that, and `h` and the fp32 `scales` their gradients."""
    from pagemoe.kernels.cpu import gate_gradient

    cpu, kernel = cpu_kernels(), gate_gradient.kernel(activation, d_inner.shape[1], codes.FLOAT_NAMES[KINDS[h.dtype]])
    task = np.array([h.data_ptr(), d_inner.data_ptr(), scales.data_ptr(), len(h)], np.int64)
    cpu.on_threads(kernel, task, cpu.use_threads(torch.get_num_threads()))


@functools.cache
def gate_passes(activation: Activation, width: int, dtype: torch.dtype) -> bool:
    def compare() -> None:
        generator, widths = (
            torch.Generator().manual_seed(0),
            (width * (1 + (activation.gating != Gating.NONE)), width, 1),
        )
        h, d_inner, scales = (3 * torch.randn(3, n, generator=generator, dtype=torch.float32) for n in widths)
        h, d_inner = h.to(dtype), d_inner.to(dtype)
        with torch.enable_grad():
            exact = [t.double().requires_grad_() for t in (h, scales)]
            scaled = activation(exact[0]) * exact[1]
            expected = *torch.autograd.grad(scaled, exact, d_inner.double()), scaled
        pull_through_gate(activation, h, d_inner, scales)
        for pair in zip((h, scales, d_inner), expected, strict=True):
            selfcheck.assert_near(*pair, 2**-7)

    return selfcheck.passes("the CPU's gate kernel", compare)


@functools.cache
def pull_passes(format: Format, dtype: torch.dtype) -> bool:
    """Of both forms of `left`, in a model of this dtype."""

    def compare() -> None:
        matrix, x = sample_product(format, 16, rows=64)
        dy, rows = x[:, :64].to(dtype), Matrix(x.to(dtype))
        expected = dy.double() @ format.dequantise(*matrix.tensors).double()
        selfcheck.assert_near(pull(dy, matrix), expected, 2**-6)
        if isinstance(format, Dense):
            selfcheck.assert_near(pull(transpose(dy), rows), dy.double().T @ rows.data.double(), 2**-7)

    return cpu_kernels() is not None and selfcheck.passes(f"the CPU's backward {format.name} kernel", compare)
