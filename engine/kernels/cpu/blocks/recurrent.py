"""One token through the mixers whose state has a fixed size. They update it where transformers' cache keeps it."""

import math
from collections.abc import Callable, Sequence
from functools import reduce, wraps
from typing import Any

from pagemoe.kernels.cpu.blocks.arrays import (
    ITEM_BYTES,
    Array,
    add_product,
    dot,
    each,
    exp,
    has_many_registers,
    inverse_root,
    lanes_of,
    sigmoid,
    silu,
    softplus,
    spans,
    zeros,
)
from pagemoe.kernels.cpu.simd import CACHE_LINE, Value

# A layer's state: the addresses of the convolution's last inputs, `[channels, taps]`, and of the recurrent state.
HISTORY, MEMORY = range(2)
_L2_EPSILON = 1e-6
_AHEAD_BYTES = 4096
_HEADS = 4  # of a task, so that each but the first is fetched while the one before it is computed


def convolve(
    _: Value, target: Array, x: Array, state: Array, weight: Array, bias: Array | None, *, dtype: str, activate: bool
) -> None:
    taps, history = weight.count // x.count, Array(state.item(HISTORY), weight.count, dtype)

    def step(i: Value, lanes: int) -> None:
        size = lanes * taps
        order = [n + 1 if (n + 1) % taps else size + n // taps for n in range(size)]
        recent = history.read(i * taps, size).shuffle(x.read(i, lanes).padded(size), order)
        history.write(i * taps, recent)
        products = recent * weight.read(i * taps, size)
        total = reduce(Value.__add__, (products[tap::taps] for tap in range(taps)))
        total = total if bias is None else total + bias.read(i, lanes)
        target.write(i, silu(total) if activate else total)

    each(x.code, x.count, step)


def tasks_for(heads: int) -> int:
    return heads // math.gcd(heads, _HEADS)


def _for_each_head(kernel: Callable[..., None]) -> Callable[..., None]:
    """Of a task's few. The last array has an entry for every head."""

    @wraps(kernel)
    def run(task: Value, *arrays: Array, **constants: Any) -> None:
        count = math.gcd(arrays[-1].count, _HEADS)
        task.code.loop(task * count, (task + 1) * count, 1, lambda head: kernel(head, *arrays, **constants))

    return run


@_for_each_head
def delta_rule(
    head: Value,
    target: Array,
    mixed: Array,
    controls: Array,
    state: Array,
    log_rate: Array,
    step_bias: Array,
    *,
    key_heads: int,
    dtype: str,
) -> None:
    """`mixed` is queries, keys and values; `controls` is write strengths, then time steps."""
    code, heads = head.code, log_rate.count
    keys, value_size = (mixed.count - target.count) // 2, target.count // heads
    key_size = keys // key_heads
    query, key = (mixed.part(head // (heads // key_heads) * key_size + start, key_size) for start in (0, keys))
    value, output = mixed.part(head * value_size + 2 * keys, value_size), target.part(head * value_size, value_size)
    memory = Array(state.item(MEMORY), 0, dtype).part(head * (key_size * value_size), key_size * value_size)
    query_scale = inverse_root(dot(query, query) + _L2_EPSILON) * key_size**-0.5
    key_scale = inverse_root(dot(key, key) + _L2_EPSILON)
    overlap, strength = dot(query, key), sigmoid(controls.item(head))
    decay = _decay(log_rate, head, softplus(controls.item(head + heads) + step_bias.item(head)))

    def some_columns(column: Value, size: int) -> None:
        vectors = spans(code, size)

        def recall(row: Value, *totals: Value) -> list[Value]:
            own = memory.part(row * value_size + column, size)
            _fetch_ahead(own, _AHEAD_BYTES)
            old = [own.read(at, lanes) for at, lanes in vectors]
            pairs = ((part, factor) for factor in (key.item(row), query.item(row)) for part in old)
            return [part.fma(factor, total) for total, (part, factor) in zip(totals, pairs, strict=True)]

        def write(row: Value) -> None:
            own, factor = memory.part(row * value_size + column, size), key.item(row)
            _fetch_ahead(own, memory.count * ITEM_BYTES[dtype], level=2)
            for (at, lanes), change in zip(vectors, changes, strict=True):
                own.write(at, change.fma(factor, own.read(at, lanes) * decay))

        totals, changes = code.loop(0, key_size, 1, recall, [zeros(code, lanes) for _, lanes in vectors] * 2), []
        for (at, lanes), by_key, by_query in zip(vectors, totals, totals[len(vectors) :], strict=False):
            changes.append((value.read(column + at, lanes) - by_key * (decay * key_scale)) * (strength * key_scale))
            output.write(column + at, changes[-1].fma(overlap, by_query * decay) * query_scale)
        code.loop(0, key_size, 1, write)

    each(code, value_size, some_columns, step=lanes_of(code) * (8 if has_many_registers(code) else 4))


@_for_each_head
def selective_scan(
    head: Value,
    target: Array,
    mixed: Array,
    steps: Array,
    state: Array,
    log_rate: Array,
    step_bias: Array,
    skip: Array,
    *,
    groups: int,
    dtype: str,
) -> None:
    """Mamba-2's step. `mixed` is x, B and C."""
    code, heads, shared = head.code, log_rate.count, (mixed.count - target.count) // 2
    head_size, size = target.count // heads, shared // groups
    write, read = (mixed.part(head // (heads // groups) * size + (target.count + at), size) for at in (0, shared))
    memory, step = Array(state.item(MEMORY), 0, dtype), softplus(steps.item(head) + step_bias.item(head))
    decay = _decay(log_rate, head, step)

    def channel(number: Value) -> None:
        x, own = mixed.item(number), memory.part(number * size, size)
        _fetch_ahead(own, _AHEAD_BYTES)

        def update(i: Value, lanes: int, total: Value) -> Sequence[Value]:
            own.write(i, new := write.read(i, lanes).fma(x * step, own.read(i, lanes) * decay))
            return [add_product(total, new, read.read(i, lanes))]

        target.at(number).store(x.fma(skip.item(head), each(code, size, update, [zeros(code)])[0].sum()))

    code.loop(head * head_size, (head + 1) * head_size, 1, channel)


def _decay(log_rate: Array, head: Value, step: Value) -> Value:
    return exp(-exp(log_rate.item(head)) * step)


def _fetch_ahead(row: Array, distance: int, level: int = 1) -> None:
    for line in range(0, row.count, CACHE_LINE // 4):
        (row.at(line) + distance).prefetch(level)
