"""An unmerged low-rank adapter in the CPU's kernels, where torch would cast, and is slow at thin products."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pagemoe.kernels.matrix import KINDS, LEAST_WEIGHTS, Matrix, cpu_kernels, may_round
from pagemoe.kernels.pulling import pull, pull_into, pull_passes, transpose
from pagemoe.kernels.scratch import scratch
from pagemoe.pager.buffers import round_up
from pagemoe.quant.codes import GROUP
from pagemoe.quant.formats import Dense
from pagemoe.torch_internals import transforms_active


def _suits(y: Tensor, x: Tensor, down: Tensor, up: Tensor) -> bool:
    inputs, outputs = down.shape[1], up.shape[0]
    if inputs * outputs < LEAST_WEIGHTS or inputs % GROUP or outputs % GROUP or not x.is_cpu or transforms_active():
        return False
    if x.dtype != y.dtype or x.dtype not in KINDS or not down.dtype == up.dtype == torch.float32:
        return False
    return y.is_contiguous() and down.is_contiguous() and up.is_contiguous() and cpu_kernels() is not None


def add_update(y: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> bool:
    """`y += scale * x @ down.T @ up.T`, unseen by autograd. False, with nothing done, if no kernel serves this case."""
    if not _suits(y, x, down, up):
        return False
    from pagemoe.kernels.cpu import low_rank, native

    (rank, inputs), outputs, cpu = down.shape, up.shape[0], cpu_kernels()
    x, tokens, threads = x.contiguous(), y.numel() // outputs, cpu.use_threads(torch.get_num_threads())
    addresses = x.data_ptr(), y.data_ptr(), down.data_ptr(), up.data_ptr()
    room = scratch(low_rank.scratch_bytes(tokens, rank, threads))
    task = np.array([*addresses, native.bits_of(scale), tokens, rank, inputs, outputs, room])
    for stage in low_rank.kernels(KINDS[x.dtype]):
        cpu.on_threads(stage, task, threads)
    return True


def with_update(y: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor | None:
    """`y + scale * x @ down.T @ up.T` under autograd, or None if no kernel serves this case."""
    if not (may_round(x.dtype) and x.numel() and _suits(y, x, down, up) and pull_passes(Dense(), x.dtype)):
        return None
    return _Update.apply(y, x, down, up, scale)


class PaddedAdapter:
    """An adapter for one pass over one input. Its rank is padded with zeros to suit the kernels' tiles."""

    def __init__(self, down: Tensor, up: Tensor, scale: float, dtype: torch.dtype) -> None:
        """`dtype` is that of the thin side of each product."""
        self._down, self._up, self._scale, self._dtype = down, up, scale, dtype
        self._low: Tensor | None = None
        self._d_low: Tensor | None = None

    def _padded(self, matrix: Tensor, dim: int) -> Matrix:
        shape = list(matrix.shape)
        shape[dim] = round_up(shape[dim], GROUP)
        padded = matrix.new_zeros(shape, dtype=self._dtype)
        padded.narrow(dim, 0, matrix.shape[dim]).copy_(matrix)
        return Matrix(padded)

    def _lowered(self, x: Tensor) -> Tensor:
        if self._low is None:
            self._low = pull(x, self._padded(self._down.T, 1), self._dtype)
        return self._low

    def _d_lowered(self, dy: Tensor) -> Tensor:
        if self._d_low is None:
            self._d_low = pull(dy, self._padded(self._up, 1), self._dtype)
        return self._d_low

    def add_update(self, y: Tensor, x: Tensor) -> None:
        pull_into(y, self._lowered(x), self._padded(self._up.T, 0), fresh=False, scale=self._scale)

    def add_pull(self, dx: Tensor, dy: Tensor, *, fresh: bool = False) -> None:
        pull_into(dx, self._d_lowered(dy), self._padded(self._down, 0), fresh=fresh, scale=self._scale)

    def gradients(self, x: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
        """Of `down` and `up`, in fp32."""
        rank = len(self._down)
        d_down, d_up = (
            pull(transpose(thin[:, : round_up(rank, 4)]), Matrix(rows), torch.float32, scale=self._scale)[:rank]
            for thin, rows in ((self._d_lowered(dy), x), (self._lowered(x), dy))
        )
        return d_down, d_up.T


class _Update(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(x, down, up)
        ctx.scale, y = scale, y.clone()
        add_update(y, x, down, up, scale)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, down, up = ctx.saved_tensors
        rows, d_rows = (t.reshape(-1, t.shape[-1]).contiguous() for t in (x, dy))
        adapter, dx = PaddedAdapter(down, up, ctx.scale, torch.float32), None
        if ctx.needs_input_grad[1]:
            adapter.add_pull((dx := x.new_empty(x.shape)).view(rows.shape), d_rows, fresh=True)
        return dy, dx, *(adapter.gradients(rows, d_rows) if any(ctx.needs_input_grad[2:]) else (None, None)), None
