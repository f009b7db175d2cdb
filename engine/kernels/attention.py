"""Half-precision attention of many queries on the CPU, where torch's own kernel is slow unless it has AMX."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from pagemoe.kernels import selfcheck
from pagemoe.kernels.matrix import KINDS, cpu_kernels
from pagemoe.kernels.scratch import scratch
from pagemoe.torch_internals import cpu_has_amx, transforms_active

_LEAST_WIDTH = 512  # of all heads together. A smaller model would never repay the compiling.
_NO_SINK = -1e30


def attend_on_cpu(
    query: Tensor, key: Tensor, value: Tensor, seen: Tensor | None, sinks: Tensor | None, scale: float
) -> Tensor | None:
    """`[batch, queries, heads, size]`, or None if no kernel serves this case.

    The inputs are `[batch, heads, tokens, size]`. `seen` is `[batch, 1, queries, keys]`; without it, query `n` sees
    the keys up to `n`. A query that sees nothing gives zeros.
    """
    inputs, dtype = (query, key, value), query.dtype
    if not query.is_cpu or transforms_active():
        return None
    if dtype not in (torch.bfloat16, torch.float16) or (dtype == torch.bfloat16 and cpu_has_amx()):
        return None
    if query.shape[1] * query.shape[3] < _LEAST_WIDTH or key.shape[1] != value.shape[1] or not cpu_kernels():
        return None
    from pagemoe.kernels.cpu import flash

    if any(t.dtype != dtype or t.shape[3] % flash.PIECE or t.stride(3) != 1 or len(t) != len(query) for t in inputs):
        return None
    ranges = _ranges(seen, query.shape[2], key.shape[2])
    if ranges is None or not _passes(dtype, torch.is_grad_enabled()):
        return None
    sinks = query.new_full(query.shape[1:2], _NO_SINK, dtype=torch.float32) if sinks is None else sinks.float()
    return _Attention.apply(query, key, value, sinks.clamp(_NO_SINK), ranges, scale)


def _ranges(seen: Tensor | None, queries: int, keys: int) -> np.ndarray | None:
    """`[batch, queries, 2]`: where the keys that each query sees start and stop. None if there are gaps."""
    if seen is None:
        return np.stack([np.zeros(queries), np.arange(1, queries + 1).clip(max=keys)], -1)[None].astype(np.int32, "C")
    if seen.shape[1:] != (1, queries, keys):
        return None
    mask = seen[:, 0].numpy()
    starts, counts = mask.argmax(-1), mask.sum(-1, dtype=np.int32)
    if np.count_nonzero(mask[..., 1:] > mask[..., :-1]) != np.count_nonzero(starts):  # a row turns on twice
        return None
    return np.stack([starts, starts + counts], -1).astype(np.int32, "C")


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, ranges: np.ndarray, scale: float
    ) -> Tensor:
        batch, heads, queries, _ = query.shape
        output = query.new_empty((batch, queries, heads, value.shape[3]))
        notes = sinks.new_empty((batch, queries, heads, 3))
        _run([query, key, value, output.transpose(1, 2)], sinks, notes, ranges, scale)
        ctx.save_for_backward(query, key, value, output, sinks, notes)
        ctx.rest = ranges, scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, sinks, notes = ctx.saved_tensors
        gradients = [t.new_empty(t.transpose(1, 2).shape).transpose(1, 2) for t in inputs]
        _run([*inputs, output.transpose(1, 2), *gradients, dy.contiguous().transpose(1, 2)], sinks, notes, *ctx.rest)
        best, inverse, mean = notes.unbind(-1)
        d_sinks = -((sinks - best).exp() * inverse * mean).sum((0, 1)) if ctx.needs_input_grad[3] else None
        return *gradients, d_sinks, None, None


def _run(tensors: Sequence[Tensor], sinks: Tensor, notes: Tensor, ranges: np.ndarray, scale: float) -> None:
    """`tensors` are those of a task, in order. With the gradients among them, this is the backward pass."""
    from pagemoe.kernels.cpu import flash, native

    (batch, heads, queries, key_size), (_, key_heads, keys, value_size) = tensors[0].shape, tensors[2].shape
    cpu, stages = cpu_kernels(), flash.kernels(KINDS[tensors[0].dtype], 3 * len(tensors) == flash.RANGES)
    threads = cpu.use_threads(torch.get_num_threads())
    room = scratch(threads * flash.thread_bytes(key_size, value_size))
    for row, own in enumerate(np.broadcast_to(ranges, (batch, queries, 2))):
        task = [n for t in tensors for n in (t[row].data_ptr(), 2 * t.stride(1), 2 * t.stride(2))]
        task += [0] * (flash.RANGES - len(task))
        task += own.ctypes.data, sinks.data_ptr(), notes[row].data_ptr(), native.bits_of(scale)
        task += queries, keys, key_heads, heads // key_heads, key_size, value_size, room
        for stage in stages:
            cpu.on_threads(stage, np.array(task, np.int64), threads)


@functools.cache
def _passes(dtype: torch.dtype, backward: bool) -> bool:
    def compare() -> None:
        generator, tokens = torch.Generator().manual_seed(0), 71
        *inputs, dy = torch.randn(4, 1, 2, tokens, 32, generator=generator, dtype=torch.float32).to(dtype)
        own, wide = ([t.to(kind, copy=True).requires_grad_() for t in inputs] for kind in (dtype, torch.float32))
        with torch.set_grad_enabled(backward):
            rest = wide[0].new_full((2,), _NO_SINK), _ranges(None, tokens, tokens), 0.2
            found = [_Attention.apply(*own, *rest).transpose(1, 2)]
            expected = [F.scaled_dot_product_attention(wide[0], wide[1], wide[2], is_causal=True, scale=0.2)]
        if backward:
            found += torch.autograd.grad(found, own, dy)
            expected += torch.autograd.grad(expected, wide, dy.float())
        for pair in zip(found, expected, strict=True):
            selfcheck.assert_near(*pair, 2**-6)

    return selfcheck.passes("the CPU's attention kernel", compare)
