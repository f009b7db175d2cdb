"""Attention of many queries and its gradients, as flash attention does them, in fp32.

A *row* is one head of one query. A block of rows that share a key head lies one in each lane, so a softmax never
crosses lanes and a key is read once for the whole block. For their own gradients, keys take the lanes instead. Each
result is so summed by one thread, in one order.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import TypeVar

from pagemoe.kernels.cpu import native
from pagemoe.kernels.cpu.blocks.arrays import exp, has_many_registers, lanes_of
from pagemoe.kernels.cpu.simd import Value, concat
from pagemoe.quant.codes import FLOAT_NAMES

# A task's fields. Each of these is an address, followed by the bytes to the next head and to the next token.
QUERIES, KEYS, VALUES, OUTPUT, D_QUERIES, D_KEYS, D_VALUES, D_OUTPUT = range(0, 24, 3)
# RANGES is `i32 [queries, 2]`: where the keys that each sees start and stop. SINKS is `f32 [heads]`, and finite. NOTES
# is `f32 [queries, heads, 3]`: a row's best score, the inverse of its weights' sum, and its output times its gradient.
RANGES, SINKS, NOTES, SCALE, COUNT, KEY_COUNT, KEY_HEADS, SHARING, KEY_SIZE, VALUE_SIZE, SCRATCH = range(24, 35)
PIECE = 16  # values that are converted at once. Heads are whole pieces.
_TILE = 64  # keys between two rescalings
_FEW = 4  # keys, or columns of the values, whose sums are in registers at once
_MOST_LANES = 64
_Size = TypeVar("_Size", Value, int)
_Source = Callable[[Value], Value]  # from a number to the address of a head's vector


def thread_bytes(key_size: _Size, value_size: _Size) -> _Size:
    both = key_size + value_size
    return 4 * (_MOST_LANES * (2 * both + 2 * _TILE + 5) + _FEW * both + _TILE * PIECE)


class _Lanes:
    """One thread's buffers, each a *line* of lanes for every column or for every key of a tile, and their products."""

    def __init__(self, dtype: str, task: Value, thread: Value, threads: Value) -> None:
        self.dtype, self.task, self.thread, self.threads, self.code = dtype, task, thread, threads, task.code
        self.height = lanes_of(task.code) * (4 if has_many_registers(task.code) else 2)
        self.line, self.zero = 4 * self.height, task.code.constant(0, "f32", self.height)
        self.key_size, self.value_size, self.sharing = map(task.field, (KEY_SIZE, VALUE_SIZE, SHARING))
        self.scale = task.field(SCALE).to("i32").view("f32")
        places = [task.field(SCRATCH) + thread * thread_bytes(self.key_size, self.value_size)]
        sizes: list[Value | int] = [self.key_size, self.value_size] * 2
        for lines in (*sizes, _TILE, _TILE, 5):
            places.append(places[-1] + lines * self.line)
        self.keyed, self.valued, self.key_sums, self.value_sums, self.weights, self.slopes = places[:6]
        self.notes, self.staged = [places[6] + n * self.line for n in range(5)], places[7]

    def blocks(self, count: Value, body: Callable[[Value, Value], None]) -> None:
        """`body(key head, first of its lanes)`. Later queries see more keys, so the threads take turns."""
        blocks = (count + (self.height - 1)) // self.height

        def turn(number: Value) -> None:
            own = number * self.threads + self.thread
            body(own // blocks, own % blocks * self.height)

        turns = (blocks * self.task.field(KEY_HEADS) + self.threads - self.thread - 1) // self.threads
        self.code.loop(0, turns, 1, turn)

    def address(self, field: int, head: Value, token: Value) -> Value:
        return self.task.field(field) + head * self.task.field(field + 1) + token * self.task.field(field + 2)

    def notes_of(self, head: Value, query: Value) -> Value:
        return self.task.field(NOTES) + (query * self.task.field(KEY_HEADS) * self.sharing + head) * 12

    def load(self, line: Value, dtype: str = "f32") -> Value:
        return line.load(dtype, self.height)

    def clear(self, buffer: Value, size: Value) -> None:
        self.code.loop(0, size, 1, lambda column: (buffer + column * self.line).store(self.zero))

    def put(self, buffer: Value, size: Value, lane: Value, source: Value, factor: Value | float = 1.0) -> None:
        def transpose(column: Value) -> None:
            values = (source + column * 2).load_floats(self.dtype, PIECE) * factor
            for n in range(PIECE):
                (buffer + column * self.line + lane * 4 + n * self.line).store(values[n])

        self.code.loop(0, size, PIECE, transpose)

    def take(self, buffer: Value, size: Value, lane: Value, target: Value, factor: Value | float = 1.0) -> None:
        def transpose(column: Value) -> None:
            values = [(buffer + column * self.line + lane * 4 + n * self.line).load("f32", 1) for n in range(PIECE)]
            (target + column * 2).store_floats(concat(values) * factor, self.dtype)

        self.code.loop(0, size, PIECE, transpose)

    def dots(self, buffer: Value, size: Value, source: _Source, first: Value) -> list[Value]:
        """Of every lane with each of a few vectors."""
        staged = [self.staged + size * (4 * n) for n in range(_FEW)]
        sources = [(source(first + n), source(first + (n + 2 * _FEW))) for n in range(_FEW)]

        def convert(column: Value) -> None:
            for (now, later), target in zip(sources, staged, strict=True):
                (later + column * 2).prefetch()
                (target + column * 4).store((now + column * 2).load_floats(self.dtype, PIECE))

        def step(column: Value, *sums: Value) -> list[Value]:
            lanes = self.load(buffer + column * self.line)
            return [lanes.fma((row + column * 4).load("f32"), s) for row, s in zip(staged, sums, strict=True)]

        self.code.loop(0, size, PIECE, convert)
        return self.code.loop(0, size, 1, step, [self.zero] * _FEW)

    def mix(
        self, sums: Value, size: Value, weights: Value, source: _Source, count: Value, fade: Value | float = 1.0
    ) -> None:
        """Add `count` vectors to every lane's sum, each with its line of `weights`."""

        def convert(column: Value, number: Value) -> None:
            (at := source(number) + column * 2).prefetch()
            (at + 4 * PIECE).prefetch()
            (self.staged + number * (4 * PIECE)).store(at.load_floats(self.dtype, PIECE))

        def some_columns(column: Value, offset: Value) -> None:
            places = [sums + (column + offset + n) * self.line for n in range(_FEW)]

            def step(number: Value, *totals: Value) -> list[Value]:
                own, values = self.load(weights + number * self.line), self.staged + number * (4 * PIECE) + offset * 4
                return [own.fma((values + 4 * n).load("f32"), total) for n, total in enumerate(totals)]

            totals = self.code.loop(0, count, 1, step, [self.load(place) * fade for place in places])
            for place, total in zip(places, totals, strict=True):
                place.store(total)

        def piece(column: Value) -> None:
            self.code.loop(0, count, 1, partial(convert, column))
            self.code.loop(0, PIECE, _FEW, partial(some_columns, column))

        self.code.loop(0, size, PIECE, piece)


class _Rows(_Lanes):
    """The output, and the queries' gradient."""

    def _each_row(self, key_head: Value, top: Value, body: Callable[[Value, Value, Value], None]) -> None:
        """`body(lane, head, query)`. Lanes past the last row repeat it."""

        def call(lane: Value) -> None:
            row = (top + lane).minimum(self.task.field(COUNT) * self.sharing - 1)
            body(lane, key_head * self.sharing + row % self.sharing, row // self.sharing)

        self.code.loop(0, self.height, 1, call)

    def _put_query(self, lane: Value, head: Value, query: Value) -> None:
        self.put(self.keyed, self.key_size, lane, self.address(QUERIES, head, query), self.scale)
        for n, line in enumerate(self.notes[3:]):
            (line + lane * 4).store((self.task.field(RANGES) + query * 8 + 4 * n).load("i32"))

    def _keys_seen(self) -> tuple[Value, Value]:
        starts, stops = (self.load(line, "i32") for line in self.notes[3:])
        return starts.fold(Value.minimum).to("i64"), stops.fold(Value.maximum).to("i64")

    def _source(self, field: int, key_head: Value, first: Value, stop: Value) -> _Source:
        return lambda number: self.address(field, key_head, (first + number).minimum(stop - 1))

    def _sees(self, key: Value) -> Value:
        starts, stops = (self.load(line, "i32") for line in self.notes[3:])
        return (starts < key.to("i32") + 1) & (stops > key.to("i32"))

    def attend(self, key_head: Value, top: Value) -> None:
        def begin(lane: Value, head: Value, query: Value) -> None:
            self._put_query(lane, head, query)
            (self.notes[0] + lane * 4).store((self.task.field(SINKS) + head * 4).load("f32"))

        def end(lane: Value, head: Value, query: Value) -> None:
            best, inverse = ((line + lane * 4).load("f32") for line in self.notes[:2])
            self.take(self.value_sums, self.value_size, lane, self.address(OUTPUT, head, query), inverse)
            self.notes_of(head, query).store(best)
            (self.notes_of(head, query) + 4).store(inverse)

        self._each_row(key_head, top, begin)
        self.clear(self.value_sums, self.value_size)
        start, stop = self._keys_seen()
        # A sink is a first key with no value: so far it has the best score, and a weight of 1.
        sinks = [self.load(self.notes[0]), self.zero + 1]
        best, totals = self.code.loop(start, stop, _TILE, partial(self._attend_tile, key_head, stop), sinks)
        self.notes[0].store(best)
        self.notes[1].store((self.zero + 1) / totals)
        self._each_row(key_head, top, end)

    def _attend_tile(self, key_head: Value, stop: Value, first: Value, before: Value, totals: Value) -> list[Value]:
        """`before` is each row's best score so far, and `totals` the sum of its weights."""
        code, count = self.code, (stop - first).minimum(_TILE)
        keys, values = (self._source(field, key_head, first, stop) for field in (KEYS, VALUES))

        def score(key: Value, best: Value) -> list[Value]:
            for n, scores in enumerate(self.dots(self.keyed, self.key_size, keys, key)):
                scores = scores.where(self._sees(first + key + n), -math.inf)
                (self.weights + (key + n) * self.line).store(scores)
                best = scores.maximum(best)
            return [best]

        def weigh(key: Value, totals: Value) -> list[Value]:
            place = self.weights + key * self.line
            place.store(weights := exp(self.load(place) - best))
            return [totals + weights]

        (best,) = code.loop(0, count, _FEW, score, [before])
        fade = exp(before - best)
        (totals,) = code.loop(0, count, 1, weigh, [totals * fade])
        self.mix(self.value_sums, self.value_size, self.weights, values, count, fade)
        return [best, totals]

    def pull(self, key_head: Value, top: Value) -> None:
        def begin(lane: Value, head: Value, query: Value) -> None:
            ends, notes = [self.address(field, head, query) for field in (OUTPUT, D_OUTPUT)], self.notes_of(head, query)
            self._put_query(lane, head, query)
            self.put(self.valued, self.value_size, lane, ends[1])

            def add(column: Value, total: Value) -> list[Value]:
                y, dy = ((end + column * 2).load_floats(self.dtype, PIECE) for end in ends)
                return [y.fma(dy, total)]

            (notes + 8).store(self.code.loop(0, self.value_size, PIECE, add, [self.zero[:1][[0] * PIECE]])[0].sum())
            for n, line in enumerate(self.notes[:3]):
                (line + lane * 4).store((notes + 4 * n).load("f32"))

        def tile(first: Value) -> None:
            count = (stop - first).minimum(_TILE)
            keys, values = (self._source(field, key_head, first, stop) for field in (KEYS, VALUES))
            _weights_and_slopes(self, keys, values, count, lambda key: (self._sees(first + key), *notes()))
            self.mix(self.key_sums, self.key_size, self.slopes, keys, count)

        def notes() -> list[Value]:
            return [self.load(line) for line in self.notes[:3]]

        def end(lane: Value, head: Value, query: Value) -> None:
            self.take(self.key_sums, self.key_size, lane, self.address(D_QUERIES, head, query), self.scale)

        self._each_row(key_head, top, begin)
        self.clear(self.key_sums, self.key_size)
        start, stop = self._keys_seen()
        self.code.loop(start, stop, _TILE, tile)
        self._each_row(key_head, top, end)


class _Keys(_Lanes):
    """The gradients of keys and values. It needs the notes that `_Rows.pull` leaves."""

    def pull(self, key_head: Value, top: Value) -> None:
        code, last = self.code, self.task.field(KEY_COUNT) - 1
        keys = (code.constant(range(self.height), "i32") + top.to("i32")).minimum(last.to("i32"))

        def ranges(query: Value) -> list[Value]:
            return [(self.task.field(RANGES) + query * 8 + 4 * n).load("i32") for n in range(2)]

        def widen(query: Value, start: Value, stop: Value) -> list[Value]:
            low, high = (edge.to("i64") for edge in ranges(query))
            sees = (low < top + self.height) & (high > top)
            return [start.minimum(query).where(sees, start), (query + 1).where(sees, stop)]

        def begin(lane: Value) -> None:
            key = (top + lane).minimum(last)
            self.put(self.keyed, self.key_size, lane, self.address(KEYS, key_head, key), self.scale)
            self.put(self.valued, self.value_size, lane, self.address(VALUES, key_head, key))

        def tile(head: Value, first: Value) -> None:
            def source(field: int) -> _Source:
                return lambda number: self.address(field, head, (first + number).minimum(stop - 1))

            def about(number: Value) -> tuple[Value, ...]:
                (low, high), notes = ranges(first + number), self.notes_of(head, first + number)
                return (keys > low - 1) & (keys < high), *((notes + 4 * n).load("f32") for n in range(3))

            count = (stop - first).minimum(_TILE)
            _weights_and_slopes(self, source(QUERIES), source(D_OUTPUT), count, about)
            self.mix(self.key_sums, self.key_size, self.slopes, source(QUERIES), count)
            self.mix(self.value_sums, self.value_size, self.weights, source(D_OUTPUT), count)

        def end(lane: Value) -> None:
            key = (top + lane).minimum(last)
            self.take(self.key_sums, self.key_size, lane, self.address(D_KEYS, key_head, key), self.scale)
            self.take(self.value_sums, self.value_size, lane, self.address(D_VALUES, key_head, key))

        queries = self.task.field(COUNT)
        start, stop = code.loop(0, queries, 1, widen, [queries, code.constant(0, "i64")])
        code.loop(0, self.height, 1, begin)
        self.clear(self.key_sums, self.key_size + self.value_size)
        heads = key_head * self.sharing, (key_head + 1) * self.sharing
        code.loop(*heads, 1, lambda head: code.loop(start, stop, _TILE, partial(tile, head)))
        code.loop(0, self.height, 1, end)


def _weights_and_slopes(
    lanes: _Lanes, keyed: _Source, valued: _Source, count: Value, about: Callable[[Value], tuple[Value, ...]]
) -> None:
    """A tile's softmax again, and its scores' gradient. `about` gives who sees whom, and then a row's notes."""

    def multiply(first: Value) -> None:
        for target, buffer, size, source in (
            (lanes.weights, lanes.keyed, lanes.key_size, keyed),
            (lanes.slopes, lanes.valued, lanes.value_size, valued),
        ):
            for n, found in enumerate(lanes.dots(buffer, size, source, first)):
                (target + (first + n) * lanes.line).store(found)

    def derive(number: Value) -> None:
        (seen, best, inverse, mean), at = about(number), number * lanes.line
        weights = (exp(lanes.load(lanes.weights + at) - best) * inverse).where(seen, 0)
        (lanes.weights + at).store(weights)
        (lanes.slopes + at).store(weights * (lanes.load(lanes.slopes + at) - mean))

    lanes.code.loop(0, count, _FEW, multiply)
    lanes.code.loop(0, count, 1, derive)


def functions(kind: int, backward: bool) -> native.Functions:
    def over_rows(body: Callable[[_Rows, Value, Value], None], *arguments: Value) -> None:
        rows = _Rows(FLOAT_NAMES[kind], *arguments)
        rows.blocks(rows.task.field(COUNT) * rows.sharing, partial(body, rows))

    def over_keys(*arguments: Value) -> None:
        keys = _Keys(FLOAT_NAMES[kind], *arguments)
        keys.blocks(keys.task.field(KEY_COUNT), keys.pull)

    if backward:
        return {"pull_rows": (partial(over_rows, _Rows.pull), 3), "pull_keys": (over_keys, 3)}
    return {"attend": (partial(over_rows, _Rows.attend), 3)}


@cache
def kernels(kind: int, backward: bool) -> tuple[int, ...]:
    """The addresses of a pass's stages, for tensors of a half-precision `kind`."""
    return tuple(native.compile_functions(functions(kind, backward)).values())
