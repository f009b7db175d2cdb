"""One token's attention over a KV cache, as flash decoding does it.

The positions fall into chunks by their number alone. A task takes one key head's chunk, a tile at a time, with all the
query heads that share it, so that the cache is read once. `merge` then joins the chunks in order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pagemoe.kernels.cpu.blocks.arrays import (
    ITEM_BYTES,
    Array,
    add_product,
    each,
    exp,
    has_many_registers,
    lanes_of,
    like,
    run_sums,
    spans,
    zeros,
)
from pagemoe.kernels.cpu.simd import CACHE_LINE, Value
from pagemoe.pager.buffers import round_up

# A layer's state: where its first visible key and value are, how many rows lie from one head to the next, and how many
# are visible, the new one included.
KEYS, VALUES, CAPACITY, LENGTH = range(4)
CHUNKS = 16
_TILE = 64  # positions
_LEAST_CHUNK = 2 * _TILE
_MOST_HEADS, _POSITIONS, _VECTORS = 4, 4, 4  # in the registers at once


@dataclass(frozen=True, kw_only=True)
class Shape:
    """If `latent`, a score takes both the cached key and the cached value, and the output is a mix of the keys."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    dtype: str
    latent: bool = False

    @property
    def sharing(self) -> int:
        return self.heads // self.key_heads

    @property
    def output_size(self) -> int:
        return self.key_size if self.latent else self.value_size

    @property
    def tasks(self) -> int:
        return CHUNKS * self.key_heads

    @property
    def task_floats(self) -> int:
        """A tile's scores, and each head's mix, best score and total weight."""
        return round_up(_MOST_HEADS * _TILE + self.sharing * (self.output_size + 2), CACHE_LINE // 4)


class _Partial:
    """What one task has found so far."""

    def __init__(self, shape: Shape, scratch: Array, task: Value) -> None:
        own, mixes = scratch.part(task * shape.task_floats, shape.task_floats), shape.sharing * shape.output_size
        self.scores, self.mixes = own.part(0, _MOST_HEADS * _TILE), own.part(_MOST_HEADS * _TILE, mixes)
        self.best, self.totals = (self.mixes.part(mixes + n * shape.sharing, shape.sharing) for n in range(2))


def _rows(state: Array, shape: Shape, head: Value, position: Value) -> tuple[Array, Array]:
    """A position's key and value. Those of later positions follow them."""
    row = head * state.item(CAPACITY) + position
    keys, values = Array(state.item(KEYS), 0, shape.dtype), Array(state.item(VALUES), 0, shape.dtype)
    return keys.part(row * shape.key_size, shape.key_size), values.part(row * shape.value_size, shape.value_size)


def _chunk_length(state: Array) -> Value:
    return ((state.item(LENGTH) + (CHUNKS * _TILE - 1)) // (CHUNKS * _TILE) * _TILE).maximum(_LEAST_CHUNK)


def append(head: Value, state: Array, keys: Array, values: Array, *, shape: Shape) -> None:
    """A task for each key head."""
    for row, new in zip(_rows(state, shape, head, state.item(LENGTH) - 1), (keys, values), strict=True):
        _copy(row, new.part(head * row.count, row.count))


def _copy(target: Array, source: Array) -> None:
    each(target.code, target.count, lambda i, lanes: target.write(i, source.read(i, lanes)))


def attend(
    task: Value, scratch: Array, state: Array, queries: Array, rotated: Array | None, *, shape: Shape, scale: float
) -> None:
    """`rotated` is the part of latent attention's queries that meets the cached values."""
    code, chunk, length = task.code, task // shape.key_heads, _chunk_length(state)
    head = (task + chunk) % shape.key_heads
    start, found = chunk * length, _Partial(shape, scratch, chunk * shape.key_heads + head)
    stop = (start + length).minimum(state.item(LENGTH))

    def tile(position: Value) -> None:
        count, (keys, values) = (stop - position).minimum(_TILE), _rows(state, shape, head, position)

        def some_heads(first: Value, heads: int) -> None:
            parts = [(queries, keys), *([(rotated, values)] if rotated else [])]
            own = [(q.part((head * shape.sharing + first) * rows.count, rows.count), rows) for q, rows in parts]
            _score(found.scores, own, heads, count, scale)
            fades = [_weigh(found, first + n, found.scores.part(n * _TILE, _TILE), count) for n in range(heads)]
            mixes = found.mixes.part(first * shape.output_size, shape.output_size)
            _mix(mixes, found.scores, keys if shape.latent else values, fades, count)

        each(code, shape.sharing, some_heads, step=_MOST_HEADS if has_many_registers(code) else _MOST_HEADS // 2)

    with code.when(start < stop):
        for array, number in ((found.mixes, 0.0), (found.best, -math.inf), (found.totals, 0.0)):
            _fill(array, number)
        code.loop(start, stop, _TILE, tile)


def _fill(array: Array, number: float) -> None:
    each(array.code, array.count, lambda i, lanes: array.write(i, array.code.constant(number, "f32", lanes)))


def _fetch_next_tile(rows: Array, start: Value, count: int) -> None:
    for line in range(0, count * ITEM_BYTES[rows.dtype], CACHE_LINE):
        (rows.at(start + _TILE * rows.count) + line).prefetch(2)


def _score(scores: Array, parts: Sequence[tuple[Array, Array]], heads: int, count: Value, scale: float) -> None:
    code = count.code

    def some_positions(position: Value) -> None:
        totals: Sequence[Value] = [zeros(code)] * (heads * _POSITIONS)
        for queries, keys in parts:
            starts = [(position + n).minimum(count - 1) * keys.count for n in range(_POSITIONS)]
            totals = _add_products(totals, queries, keys, starts)
        found = run_sums(totals, lanes_of(code)) * scale
        for head, own in enumerate(found.split(_POSITIONS)):
            scores.write(position + head * _TILE, own)

    code.loop(0, count, _POSITIONS, some_positions)


def _add_products(totals: Sequence[Value], queries: Array, keys: Array, starts: Sequence[Value]) -> Sequence[Value]:
    code, heads = keys.code, len(totals) // len(starts)

    def step(i: Value, size: int, *totals: Value) -> Sequence[Value]:
        for start in starts:
            _fetch_next_tile(keys, start + i, size)
        for offset, lanes in spans(code, size):
            rows = [keys.read(start + i + offset, lanes) for start in starts]
            own = [queries.read(i + (head * keys.count + offset), lanes) for head in range(heads)]
            pairs = ((query, row) for query in own for row in rows)
            totals = tuple(add_product(total, *pair) for total, pair in zip(totals, pairs, strict=True))
        return totals

    return each(code, keys.count, step, totals, step=CACHE_LINE // 2)


def _weigh(found: _Partial, head: Value, scores: Array, count: Value) -> Value:
    """Turn a tile's scores into weights. Returns how much the earlier tiles fade, now that the best score is known."""
    code, lanes, before = count.code, lanes_of(count.code), found.best.item(head)

    def visible(i: Value) -> Value:
        return scores.read(i, lanes).where(code.constant(range(lanes), "i32") < (count - i).to("i32"), -math.inf)

    def weigh(i: Value, total: Value) -> list[Value]:
        scores.write(i, weights := exp(visible(i) - best))
        return [total + weights]

    (bests,) = code.loop(0, count, lanes, lambda i, most: [visible(i).maximum(most)], [before.splat(lanes)])
    best = bests.fold(Value.maximum)
    total, fade = code.loop(0, count, lanes, weigh, [zeros(code)])[0].sum(), exp(before - best)
    found.best.at(head).store(best)
    found.totals.at(head).store(found.totals.item(head).fma(fade, total))
    return fade


def _mix(mixes: Array, weights: Array, values: Array, fades: Sequence[Value], count: Value) -> None:
    code = count.code

    def some_columns(column: Value, size: int) -> None:
        vectors = spans(code, size)
        places = [(column + (h * mixes.count + at), lanes, h) for h in range(len(fades)) for at, lanes in vectors]

        def step(position: Value, *totals: Value) -> list[Value]:
            start = position * values.count + column
            _fetch_next_tile(values, start, size)
            row = [values.read(start + at, lanes) for at, lanes in vectors]
            own = [weights.item(position + head * _TILE) for head in range(len(fades))]
            pairs = ((value, weight) for weight in own for value in row)
            return [value.fma(weight, total) for total, (value, weight) in zip(totals, pairs, strict=True)]

        totals = code.loop(0, count, 1, step, [mixes.read(at, lanes) * fades[head] for at, lanes, head in places])
        for (at, _, _), total in zip(places, totals, strict=True):
            mixes.write(at, total)

    each(code, mixes.count, some_columns, step=_VECTORS * lanes_of(code))


def merge(head: Value, target: Array, scratch: Array, state: Array, sinks: Array | None, *, shape: Shape) -> None:
    """A task for each query head."""
    code, length, size, own = head.code, _chunk_length(state), shape.output_size, head % shape.sharing
    chunks, output = (state.item(LENGTH) + length - 1) // length, target.part(head * size, size)

    def found_in(chunk: Value) -> _Partial:
        return _Partial(shape, scratch, chunk * shape.key_heads + head // shape.sharing)

    def add_chunk(chunk: Value, total: Value) -> list[Value]:
        found = found_in(chunk)
        fade, mix = exp(found.best.item(own) - best), found.mixes.part(own * size, size)
        each(code, size, lambda i, lanes: output.write(i, mix.read(i, lanes).fma(fade, output.read(i, lanes))))
        return [found.totals.item(own).fma(fade, total)]

    sink = code.constant(-math.inf, "f32") if sinks is None else sinks.item(head)
    (best,) = code.loop(0, chunks, 1, lambda chunk, most: [found_in(chunk).best.item(own).maximum(most)], [sink])
    _fill(output, 0.0)
    (total,) = code.loop(0, chunks, 1, add_chunk, [like(sink, 0) if sinks is None else exp(sink - best)])
    each(code, size, lambda i, lanes: output.write(i, output.read(i, lanes) / total))
