"""A format's kernels for many inputs: an integer matrix product that reads the weights as they are stored.

A *panel* of rows is unpacked, a *chunk* of columns at a time, into 16-bit levels that stay in the nearest cache, with
a row in each lane. A few tokens at a time then meet it, so any number of tokens fills the vectors. Weights are exact,
and each chunk of an input is rounded to 16-bit integers with a scale of its own. A result depends on its own row and
token alone.
"""

from functools import cache, partial
from typing import NamedTuple

from pagemoe.kernels.cpu import native
from pagemoe.kernels.cpu.decoding import decode, over_row, row_of, sample
from pagemoe.kernels.cpu.dots import has_integer_levels, magnitudes, scale_for, to_levels, widened
from pagemoe.kernels.cpu.simd import CACHE_LINE, PairSums, Value, concat
from pagemoe.quant import codes
from pagemoe.quant.formats import Format

# A task is a job whose input and output are `[tokens, columns]` and `[tokens, rows]`, and then these fields.
TOKENS, SCRATCH, FIELDS = range(codes.FIELDS, codes.FIELDS + 3)
CHUNK = 256  # so many products of 8 bits and 16 bits fit in 32
MOST_TOKENS = 192  # in a task, so that their rounded form stays in the cache
LEAST_ROWS = 32  # the tallest panel
_VECTORS = 2  # of rows in a panel
# A rounded chunk of a token: its levels, the sum of each group's, and its scale.
_SUMS, _SCALE, _RECORD = 2 * CHUNK, 2 * CHUNK + 64, 2 * CHUNK + 128
# A decoded chunk of a row: its levels as bytes, its scales and its offsets.
_SCALES, _OFFSETS, _STAGED = CHUNK, CHUNK + 64, CHUNK + 128
_THREAD_BYTES = LEAST_ROWS * (_STAGED + 2 * CHUNK + 128 + 4 + 4 * MOST_TOKENS)


def suits(format: Format) -> bool:
    return CHUNK % format.unit.columns == 0 and has_integer_levels(format)


def tokens_at_once(tokens: int) -> int:
    """Equal runs, of whole tiles."""
    return 12 * -(-tokens // (12 * -(-tokens // MOST_TOKENS)))


def scratch_bytes(tokens: int, columns: int, threads: int) -> int:
    return threads * _THREAD_BYTES + (tokens + 1) * -(-columns // CHUNK) * _RECORD + CACHE_LINE


class _Buffers(NamedTuple):
    """One thread's. All but the first have a lane for each row of the panel."""

    staged: Value  # [row, _STAGED]
    levels: Value  # [pair of columns]
    scales: Value  # [group], then the offsets likewise
    row_scales: Value
    totals: Value  # [token]


class _Product:
    """Writes the two functions of a product. Each is called with a task, its thread's number and the threads' count."""

    def __init__(self, format: Format, dtype: str, task: Value, thread: Value, threads: Value) -> None:
        self.format, self.dtype, self.task, self.thread, self.threads = format, dtype, task, thread, threads
        self.code, self.kind, self.size = task.code, sample(format, task.code.target), 4 if dtype == "f32" else 2
        self.lanes = task.code.target.vector_bytes // 4
        self.height = _VECTORS * self.lanes
        self.rows, self.columns, self.tokens = map(task.field, (codes.ROWS, codes.COLUMNS, TOKENS))
        self.padded = self.tokens + (self.tokens & 1)
        self.scratch = (task.field(SCRATCH) + (CACHE_LINE - 1)) & -CACHE_LINE

    def record(self, chunk: Value, token: Value | int) -> Value:
        return self.scratch + self.threads * _THREAD_BYTES + (chunk // CHUNK * self.padded + token) * _RECORD

    def round(self) -> None:
        code, span = self.code, self.kind.span
        order = [4 * four + place for four in range(span // 4) for place in (0, 2, 1, 3)]  # as `widened` pairs them

        def round_chunk(token: Value, chunk: Value) -> None:
            first = token.minimum(self.tokens - 1) * self.columns + chunk
            source, record = self.task.field(codes.INPUT) + first * self.size, self.record(chunk, token)
            width = (self.columns - chunk).minimum(CHUNK)

            def widen(at: Value, largest: Value) -> list[Value]:
                return [largest.maximum(magnitudes((source + at * self.size).load_floats(self.dtype, 32)))]

            (largest,) = code.loop(0, width, 32, widen, [code.constant(0, "i32", 32)])
            scale, inverse = scale_for(largest.fold(Value.maximum))
            (record + _SCALE).store(scale)

            def round_group(at: Value) -> None:
                levels = to_levels((source + at * self.size).load_floats(self.dtype, span), inverse)
                (record + at * 2).store(levels.to("i16")[order])
                if self.kind.offsets is not None:
                    (record + _SUMS + at // span * 4).store(levels.sum().to("f32"))

            code.loop(0, width, span, round_group)

        def round_token(token: Value) -> None:
            code.loop(0, self.columns, CHUNK, partial(round_chunk, token))

        code.loop(*native.share(self.padded, self.thread, self.threads), 1, round_token)

    def multiply(self) -> None:
        places = [self.scratch + self.thread * _THREAD_BYTES]
        for size in (_STAGED, 2 * CHUNK, 128, 4):
            places.append(places[-1] + size * self.height)
        panels = (self.rows + (self.height - 1)) // self.height
        self.code.loop(*native.share(panels, self.thread, self.threads), 1, partial(self._panel, _Buffers(*places)))

    def _panel(self, buffers: _Buffers, number: Value) -> None:
        """The last panel overlaps the one before, and writes the same values again."""
        code, height = self.code, self.height
        top, zero = (number * height).minimum(self.rows - height), code.constant(0, "f32", height)
        code.loop(0, self.padded, 1, lambda token: (buffers.totals + token * (4 * height)).store(zero))
        code.loop(0, self.columns, CHUNK, partial(self._chunk, buffers, top))

        def store(token: Value) -> None:
            totals = (buffers.totals + token * (4 * height)).load("f32", height)
            totals = totals if self.kind.row_scale is None else totals * buffers.row_scales.load("f32", height)
            (self.task.field(codes.OUTPUT) + (token * self.rows + top) * self.size).store_floats(totals, self.dtype)

        code.loop(0, self.tokens, 1, store)

    def _chunk(self, buffers: _Buffers, top: Value, chunk: Value) -> None:
        code, width = self.code, (self.columns - chunk).minimum(CHUNK)
        code.loop(0, self.height, 1, partial(self._stage, buffers, top, chunk, width))
        self._unpack(buffers, width)
        # The next panel's rows lie end to end. Each chunk fetches its share of them while it multiplies.
        following = row_of(self.format, self.task, top + self.height)

        def due(start: Value, field: int) -> list[Value]:
            size = self.task.field(field) * self.height
            return [start + size * column // self.columns for column in (chunk, chunk + width)]

        if self.kind.scales is not None and len(self.format.suffixes) > 1:
            code.loop(*due(following.scales, codes.SCALE_ROW_BYTES), CACHE_LINE, lambda line: line.prefetch(2))
        ahead, limit = due(following.data, codes.ROW_BYTES)
        done = code.constant(0, "i64")
        for count in (6, 4, 2) if code.target.vector_bytes == 64 else (4, 2):
            stop = self.padded - (self.padded - done) % count
            tile = partial(self._tile, buffers, chunk, width, count, limit)
            (ahead,), done = code.loop(done, stop, count, tile, [ahead]), stop

    def _stage(self, buffers: _Buffers, top: Value, chunk: Value, width: Value, place: Value) -> None:
        row, staged = row_of(self.format, self.task, top + place), buffers.staged + place * _STAGED

        def step(column: Value, units: int) -> None:
            decoded, at = decode(self.format, row, column, units), column - chunk
            (staged + at).store(decoded.in_order())
            for start, values in ((_SCALES, decoded.scales), (_OFFSETS, decoded.offsets)):
                if values is not None:
                    (staged + start + at // decoded.span * 4).store(values)

        over_row(self.format, chunk, chunk + width, step)
        if (scale := decode(self.format, row, chunk, 1).row_scale) is not None:
            (buffers.row_scales + place * 4).store(scale)

    def _unpack(self, buffers: _Buffers, width: Value) -> None:
        """Transpose what was staged, so that each lane has a row."""
        line, signed = 4 * self.height, self.kind.levels[0][0].dtype

        def levels(at: Value) -> None:
            for vector in range(_VECTORS):
                for number, fours in enumerate(self._transposed(buffers.staged + at, vector)):
                    for half, pairs in enumerate(widened(fours.view(signed))):
                        place = (2 * number + half) * line + 4 * self.lanes * vector
                        (buffers.levels + at * (line // 2) + place).store(pairs)

        def floats(start: int, at: Value) -> None:
            for vector in range(_VECTORS):
                for number, values in enumerate(self._transposed(buffers.staged + _SCALES + at + start, vector)):
                    (buffers.scales + ((at + start) // 4 + number) * line + 4 * self.lanes * vector).store(values)

        self.code.loop(0, width, 16, levels)
        for start, values in ((0, self.kind.scales), (_OFFSETS - _SCALES, self.kind.offsets)):
            if values is not None:
                self.code.loop(0, width // self.kind.span * 4, 16, partial(floats, start))

    def _transposed(self, source: Value, vector: int) -> list[Value]:
        """Four words of each staged row, as four vectors. Loads cross the 128-bit lanes, so no shuffle need."""
        first, quarters = vector * self.lanes, range(0, self.lanes, 4)
        a, b, c, d = (concat([(source + (first + q + n) * _STAGED).load("u32", 4) for q in quarters]) for n in range(4))

        def mix(left: Value, right: Value, *picks: int) -> Value:
            return left.shuffle(right, [q + pick % 4 + pick // 4 * self.lanes for q in quarters for pick in picks])

        halves = [(mix(a, b, *picks), mix(c, d, *picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
        return [mix(*half, *picks) for half in halves for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]

    def _tile(
        self, buffers: _Buffers, chunk: Value, width: Value, count: int, limit: Value, token: Value, ahead: Value
    ) -> list[Value]:
        """Add the products of `count` tokens with the unpacked chunk to their totals."""
        code, lanes, line, pairs = self.code, self.lanes, 4 * self.height, PairSums(self.code.target)
        records, span = self.record(chunk, token), self.kind.span
        cells = [(t * _RECORD, v) for t in range(count) for v in range(_VECTORS)]
        lines = -(-4 * self.format.unit.nbytes * self.height // (32 * self.format.unit.columns))

        def eight_columns(at: Value, ahead: Value, *given: Value) -> list[Value]:
            sums = list(given)
            for n in range(lines):
                (ahead + n * CACHE_LINE).prefetch(2)
            levels, inputs = buffers.levels + at * (line // 2), records + at * 2
            for pair in range(4):
                weights = [(levels + (pair * line + 4 * lanes * v)).load("i16", 2 * lanes) for v in range(_VECTORS)]
                x = {t: (inputs + (t + 4 * pair)).load("i32").splat(lanes).view("i16") for t, v in cells if v == 0}
                sums = [pairs.add(total, weights[v], x[t]) for total, (t, v) in zip(sums, cells, strict=True)]
            return [(ahead + lines * CACHE_LINE).minimum(limit), *sums]

        def dots(start: Value | int, stop: Value, ahead: Value) -> list[Value]:
            ahead, *sums = code.loop(start, stop, 8, eight_columns, [ahead, *[pairs.zero(code, lanes)] * len(cells)])
            return [ahead, *map(pairs.finish, sums)]

        def group(at: Value, ahead: Value, *given: Value) -> list[Value]:
            (ahead, *sums), number = dots(at, at + span, ahead), at // span
            scales = (buffers.scales + number * line).load("f32", self.height).split(lanes)
            totals = [found.fma(scales[v], total) for found, total, (_, v) in zip(sums, given, cells, strict=True)]
            if self.kind.offsets is not None:
                offsets = (buffers.scales + (number + (_OFFSETS - _SCALES) // 4) * line).load("f32", self.height)
                for n, (t, v) in enumerate(cells):
                    inputs = (records + number * 4 + (t + _SUMS)).load("f32")
                    totals[n] = offsets.split(lanes)[v].fma(inputs, totals[n])
            return [ahead, *totals]

        if self.kind.scales is None:
            ahead, *found = dots(0, width, ahead)
        else:
            ahead, *found = code.loop(0, width, span, group, [ahead, *[code.constant(0, "f32", lanes)] * len(cells)])
        for n, (value, (t, _)) in enumerate(zip(found, cells, strict=True)):
            total = buffers.totals + token * line + 4 * lanes * n
            total.store(value.fma((records + (t + _SCALE)).load("f32"), total.load("f32", lanes)))
        return [ahead]


def functions(format: Format, kind: int) -> native.Functions:
    product = partial(_Product, format, codes.FLOAT_NAMES[kind])
    return {"round": (lambda *a: product(*a).round(), 3), "multiply": (lambda *a: product(*a).multiply(), 3)}


@cache
def kernels(format: Format, kind: int) -> tuple[int, ...]:
    """The addresses of a product's stages, for inputs and outputs of a floating `kind`."""
    return tuple(native.compile_functions(functions(format, kind)).values())
