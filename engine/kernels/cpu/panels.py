"""A format's kernels for many inputs: a matrix product that reads the weights as they are stored.

A *panel* of rows is unpacked, a *chunk* of columns at a time, into vectors that stay in the nearest cache and have a
row in each lane. A few tokens at a time then meet it, so any number of tokens fills the vectors. Weights are exact.
Where they are integers, each chunk of an input is rounded to 16-bit integers with a scale of its own. A result depends
on its own row and token alone.
"""

from functools import cache, partial
from typing import NamedTuple

from pagemoe.kernels.cpu import native
from pagemoe.kernels.cpu.decoding import decode, over_row, row_of, sample
from pagemoe.kernels.cpu.dots import magnitudes, scale_for, to_levels, widened
from pagemoe.kernels.cpu.simd import CACHE_LINE, PairSums, Value, concat
from pagemoe.quant import codes
from pagemoe.quant.formats import Dense, Format

# A task is a job whose input and output are `[tokens, columns]` and `[tokens, rows]`, and then these fields.
TOKENS, SCRATCH, FIELDS = range(codes.FIELDS, codes.FIELDS + 3)
CHUNK = 256  # so many products of 8 bits and 16 bits fit in 32
MOST_TOKENS = 192  # in a task, so that their prepared form stays in the cache
LEAST_ROWS = 32  # the tallest panel
_VECTORS = 2  # of rows in a panel
_NOTES = 128  # bytes after a chunk: of a row, its scales and offsets; of a token, its groups' sums and its scale
_THREAD_BYTES = LEAST_ROWS * (2 * (4 * CHUNK + _NOTES) + 4 + 4 * MOST_TOKENS)


def suits(format: Format, rows: int) -> bool:
    return rows >= LEAST_ROWS and CHUNK % format.unit.columns == 0


def tokens_at_once(tokens: int) -> int:
    """Equal runs, of whole tiles."""
    return 12 * -(-tokens // (12 * -(-tokens // MOST_TOKENS)))


def scratch_bytes(tokens: int, columns: int, threads: int) -> int:
    return threads * _THREAD_BYTES + (tokens + 1) * -(-columns // CHUNK) * (4 * CHUNK + 2 * _NOTES)


class _Buffers(NamedTuple):
    """One thread's. All but the first have a lane for each row of the panel."""

    staged: Value  # [row]: a decoded chunk and its notes
    weights: Value  # [word of columns]
    notes: Value  # [group] of scales, then of offsets
    row_scales: Value
    totals: Value  # [token]


class _Product:
    """Writes the two stages of a product. Each is called with a task, its thread's number and the threads' count."""

    def __init__(self, format: Format, dtype: str, task: Value, thread: Value, threads: Value) -> None:
        self.format, self.dtype, self.task, self.thread, self.threads = format, dtype, task, thread, threads
        self.code, self.kind, self.size = task.code, sample(format, task.code.target), 4 if dtype == "f32" else 2
        target = task.code.target
        self.integers = not self.kind.levels[0][0].is_float
        halves = format == Dense(kind=codes.BF16) and target.has("avx512bf16")
        # What is multiplied, and the bytes of a weight while it is staged.
        self.operand, self.staged_size = ("i16", 1) if self.integers else ("bf16", 2) if halves else ("f32", 4)
        self.step = max(CHUNK // 2, format.unit.columns) if self.operand == "f32" else CHUNK  # to fit the cache
        self.operand_size = 4 if self.operand == "f32" else 2
        self.record_bytes, self.staged_bytes = (self.step * n + _NOTES for n in (self.operand_size, self.staged_size))
        self.lanes = target.vector_bytes // 4
        self.height = _VECTORS * self.lanes
        self.line = 4 * self.height  # bytes of a word of every row
        self.rows, self.columns, self.tokens = map(task.field, (codes.ROWS, codes.COLUMNS, TOKENS))
        self.padded = self.tokens + (self.tokens & 1)
        self.scratch = task.field(SCRATCH)

    def _record(self, chunk: Value, token: Value) -> Value:
        """A token's prepared chunk."""
        return (
            self.scratch + self.threads * _THREAD_BYTES + (chunk // self.step * self.padded + token) * self.record_bytes
        )

    def prepare(self) -> None:
        def prepare_chunk(token: Value, chunk: Value) -> None:
            first = token.minimum(self.tokens - 1) * self.columns + chunk
            source, record = self.task.field(codes.INPUT) + first * self.size, self._record(chunk, token)

            def convert(at: Value) -> None:
                values = (source + at * self.size).load_floats(self.dtype, codes.GROUP)
                (record + at * self.operand_size).store_floats(values, self.operand)

            width = (self.columns - chunk).minimum(self.step)
            self._round(source, record, width) if self.integers else self.code.loop(0, width, codes.GROUP, convert)

        def prepare_token(token: Value) -> None:
            self.code.loop(0, self.columns, self.step, partial(prepare_chunk, token))

        self.code.loop(*native.share(self.padded, self.thread, self.threads), 1, prepare_token)

    def _round(self, source: Value, record: Value, width: Value) -> None:
        code, span, notes = self.code, self.kind.span, record + 2 * self.step
        order = [4 * four + place for four in range(span // 4) for place in (0, 2, 1, 3)]  # as `widened` pairs them

        def widen(at: Value, largest: Value) -> list[Value]:
            return [largest.maximum(magnitudes((source + at * self.size).load_floats(self.dtype, codes.GROUP)))]

        (largest,) = code.loop(0, width, codes.GROUP, widen, [code.constant(0, "i32", codes.GROUP)])
        scale, inverse = scale_for(largest.fold(Value.maximum))
        (notes + _NOTES // 2).store(scale)

        def round_group(at: Value) -> None:
            levels = to_levels((source + at * self.size).load_floats(self.dtype, span), inverse)
            (record + at * 2).store(levels.to("i16")[order])
            if self.kind.offsets is not None:
                (notes + at // span * 4).store(levels.sum().to("f32"))

        code.loop(0, width, span, round_group)

    def multiply(self) -> None:
        places = [self.scratch + self.thread * _THREAD_BYTES]
        for size in (self.staged_bytes, self.operand_size * self.step, _NOTES, 4):
            places.append(places[-1] + size * self.height)
        panels = (self.rows + (self.height - 1)) // self.height
        self.code.loop(*native.share(panels, self.thread, self.threads), 1, partial(self._panel, _Buffers(*places)))

    def _panel(self, buffers: _Buffers, number: Value) -> None:
        """The last panel overlaps the one before, and writes the same values again."""
        code, height = self.code, self.height
        top, zero = (number * height).minimum(self.rows - height), code.constant(0, "f32", height)
        code.loop(0, self.padded, 1, lambda token: (buffers.totals + token * self.line).store(zero))
        code.loop(0, self.columns, self.step, partial(self._chunk, buffers, top))

        def store(token: Value) -> None:
            totals = (buffers.totals + token * self.line).load("f32", height)
            totals = totals if self.kind.row_scale is None else totals * buffers.row_scales.load("f32", height)
            (self.task.field(codes.OUTPUT) + (token * self.rows + top) * self.size).store_floats(totals, self.dtype)

        code.loop(0, self.tokens, 1, store)

    def _chunk(self, buffers: _Buffers, top: Value, chunk: Value) -> None:
        """The next panel's rows lie end to end. Each chunk fetches its share of them, little by little as it works."""
        code, width = self.code, (self.columns - chunk).minimum(self.step)
        following = row_of(self.format, self.task, top + self.height)

        def due(start: Value, field: int) -> tuple[Value, Value]:
            size = self.task.field(field) * self.height
            return start + size * chunk // self.columns, start + size * (chunk + width) // self.columns

        if self.kind.scales is not None and len(self.format.suffixes) > 1:
            code.loop(*due(following.scales, codes.SCALE_ROW_BYTES), CACHE_LINE, lambda line: line.prefetch(2))
        ahead, limit = due(following.data, codes.ROW_BYTES)
        (ahead,) = code.loop(0, self.height, 1, partial(self._stage, buffers, top, chunk, width, limit), [ahead])
        ahead, done = self._unpack(buffers, width, limit, ahead), code.constant(0, "i64")
        by_groups = self.integers and self.kind.scales is not None  # a cell then takes two registers
        for count in (4, 2) if self.lanes < 16 else (6, 4, 2) if by_groups else (12, 6, 4, 2):
            stop = self.padded - (self.padded - done) % count
            tile = partial(self._tile, buffers, chunk, width, count, limit)
            (ahead,), done = code.loop(done, stop, count, tile, [ahead]), stop
        code.loop(ahead, limit, CACHE_LINE, lambda line: line.prefetch(2))

    def _stage(
        self, buffers: _Buffers, top: Value, chunk: Value, width: Value, limit: Value, place: Value, ahead: Value
    ) -> list[Value]:
        row, staged = row_of(self.format, self.task, top + place), buffers.staged + place * self.staged_bytes

        def step(column: Value, units: int) -> None:
            decoded, at = decode(self.format, row, column, units), column - chunk
            if self.operand == "bf16":
                (staged + at * 2).store((row.data + column * 2).load("u16", decoded.columns))
            elif self.operand == "f32":
                (staged + at * 4).store(concat(decoded.floats()))
            else:
                (staged + at).store(decoded.in_order())
                for start, values in ((self.step, decoded.scales), (self.step + _NOTES // 2, decoded.offsets)):
                    if values is not None:
                        (staged + start + at // decoded.span * 4).store(values)

        over_row(self.format, chunk, chunk + width, step)
        if (scale := decode(self.format, row, chunk, 1).row_scale) is not None:
            (buffers.row_scales + place * 4).store(scale)
        return [_fetch(ahead, limit, self.staged_size)]

    def _unpack(self, buffers: _Buffers, width: Value, limit: Value, ahead: Value) -> Value:
        """Transpose what was staged, so that each lane has a row."""

        def move(source: Value, target: Value, levels: bool, at: Value, ahead: Value) -> list[Value]:
            for vector in range(_VECTORS):
                words = self._transposed(source + at, vector)
                if levels:
                    words = [half for fours in words for half in widened(fours.view(self.kind.levels[0][0].dtype))]
                for number, word in enumerate(words):
                    (
                        target + at * (len(words) * self.line // 16) + (number * self.line + 4 * self.lanes * vector)
                    ).store(word)
            return [_fetch(ahead, limit, max(1, self.lanes // 8))]

        weights = partial(move, buffers.staged, buffers.weights, self.integers)
        (ahead,) = self.code.loop(0, width * self.staged_size, 16, weights, [ahead])
        for start, values in ((0, self.kind.scales), (_NOTES // 2, self.kind.offsets)):
            if self.integers and values is not None:
                notes = partial(move, buffers.staged + (self.step + start), buffers.notes + start * self.height, False)
                (ahead,) = self.code.loop(0, width // self.kind.span * 4, 16, notes, [ahead])
        return ahead

    def _transposed(self, source: Value, vector: int) -> list[Value]:
        """Four words of each staged row, as four vectors. Loads cross the 128-bit lanes, so that no shuffle must."""
        quarters, rows = range(0, self.lanes, 4), range(vector * self.lanes, (vector + 1) * self.lanes)
        pieces = [(source + row * self.staged_bytes).load("u32", 4) for row in rows]
        a, b, c, d = (concat(pieces[n::4]) for n in range(4))

        def mix(left: Value, right: Value, *picks: int) -> Value:
            return left.shuffle(right, [q + pick % 4 + pick // 4 * self.lanes for q in quarters for pick in picks])

        halves = [(mix(a, b, *picks), mix(c, d, *picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
        return [mix(*half, *picks) for half in halves for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]

    def _tile(
        self, buffers: _Buffers, chunk: Value, width: Value, count: int, limit: Value, token: Value, ahead: Value
    ) -> list[Value]:
        """Add the products of `count` tokens with the unpacked chunk to their totals."""
        code, lanes, line, pairs = self.code, self.lanes, self.line, PairSums(self.code.target)
        records = [self._record(chunk, token) + t * self.record_bytes for t in range(count)]
        cells, span = [(t, v) for t in range(count) for v in range(_VECTORS)], self.kind.span
        words = 2 if lanes == 8 or count > 6 else 4  # in a turn of the loop. With more, registers run out.

        def add(total: Value, weights: Value, x: Value) -> Value:
            if self.integers:
                return pairs.add(total, weights.view("i16"), x.view("i16"))
            return total.add_bf16_pairs(weights, x) if self.operand == "bf16" else weights.fma(x, total)

        def step(at: Value, ahead: Value, *given: Value) -> list[Value]:
            sums, word_type = list(given), "f32" if self.operand == "f32" else "i32"
            for word in range(words):
                weights = (buffers.weights + at * self.height + word * line).load(word_type, self.height).split(lanes)
                x = [(record + at + 4 * word).load(word_type).splat(lanes) for record in records]
                sums = [add(total, weights[v], x[t]) for total, (t, v) in zip(sums, cells, strict=True)]
            return [_fetch(ahead, limit, max(1, lanes // 8)), *sums]

        def dots(start: Value, stop: Value, ahead: Value) -> list[Value]:
            zero, size = pairs.zero(code, lanes) if self.integers else code.constant(0, "f32", lanes), self.operand_size
            ahead, *sums = code.loop(start * size, stop * size, 4 * words, step, [ahead, *[zero] * len(cells)])
            return [ahead, *(map(pairs.finish, sums) if self.integers else sums)]

        def group(at: Value, ahead: Value, *given: Value) -> list[Value]:
            (ahead, *sums), notes = dots(at, at + span, ahead), buffers.notes + at // span * line
            scales = notes.load("f32", self.height).split(lanes)
            totals = [found.fma(scales[v], total) for found, total, (_, v) in zip(sums, given, cells, strict=True)]
            if self.kind.offsets is not None:
                offsets = (notes + _NOTES // 2 * self.height).load("f32", self.height).split(lanes)
                inputs = [(record + at // span * 4 + 2 * self.step).load("f32") for record in records]
                totals = [offsets[v].fma(inputs[t], total) for total, (t, v) in zip(totals, cells, strict=True)]
            return [ahead, *totals]

        if self.integers and self.kind.scales is not None:
            ahead, *found = code.loop(0, width, span, group, [ahead, *[code.constant(0, "f32", lanes)] * len(cells)])
        else:
            ahead, *found = dots(code.constant(0, "i64"), width, ahead)
        for n, (value, (t, _)) in enumerate(zip(found, cells, strict=True)):
            place = buffers.totals + token * line + 4 * lanes * n
            total, scale = place.load("f32", lanes), records[t] + (2 * self.step + _NOTES // 2)
            place.store(value.fma(scale.load("f32"), total) if self.integers else value + total)
        return [ahead]


def _fetch(ahead: Value, limit: Value, lines: int) -> Value:
    for line in range(lines):
        (ahead + line * CACHE_LINE).prefetch(2)
    return (ahead + lines * CACHE_LINE).minimum(limit)


def functions(format: Format, kind: int) -> native.Functions:
    product = partial(_Product, format, codes.FLOAT_NAMES[kind])
    return {"prepare": (lambda *a: product(*a).prepare(), 3), "multiply": (lambda *a: product(*a).multiply(), 3)}


@cache
def kernels(format: Format, kind: int) -> tuple[int, ...]:
    """The addresses of a product's stages, for inputs and outputs of a floating `kind`."""
    return tuple(native.compile_functions(functions(format, kind)).values())
