"""The products of a backward pass: `target = left @ matrix`, where the sum runs down the matrix's rows as stored.

That gives an input's gradient from a format's own bytes, and a weight's from a `left` that lies transposed. Both sides
are packed into *words*, each a float or, where the CPU multiplies those, two bf16 that follow each other in the sum.
A *tile* of results stays in registers for its whole sum, so it depends on its own rows and columns alone.
"""

from functools import cache, partial
from typing import NamedTuple

from pagemoe.kernels.cpu import native
from pagemoe.kernels.cpu.blocks.arrays import ITEM_BYTES, has_many_registers, lanes_of
from pagemoe.kernels.cpu.decoding import decode, over_row, row_of
from pagemoe.kernels.cpu.simd import CACHE_LINE, Value, concat
from pagemoe.quant import codes
from pagemoe.quant.formats import Dense, Format

# A task is a job whose input is `left` and whose output is the target, and then these fields. STRIDE is the bytes from
# one of `left`'s stored rows to the next. SCALE holds a float's bits. With ADDS, the target is added to.
HEIGHT, STRIDE, SCALE, ADDS, SCRATCH, FIELDS = range(codes.FIELDS, codes.FIELDS + 6)
HEIGHT_MULTIPLE = 4  # of a transposed `left`. The depth of any other is a multiple of `codes.GROUP`
_TALLEST = 12
_BLOCK = 128  # columns that a thread packs at once, so that it reads several cache lines of each row
_LINE_WORDS = CACHE_LINE // 4
_TURN = 2  # words in a turn of the inner loop
_ROWS_AHEAD = 16


class Form(NamedTuple):
    format: Format
    left: str  # a floating type
    target: str
    transposed: bool


def scratch_bytes(format: Format, height: int, depth: int, threads: int) -> int:
    return 4 * (depth + 2 * _TURN) * (height + _TALLEST + threads * max(_BLOCK, format.unit.columns))


class _Product:
    """Writes the two stages of a product. Each is called with a task, its thread's number and the threads' count."""

    def __init__(self, form: Form, task: Value, thread: Value, threads: Value) -> None:
        self.form, self.task, self.thread, self.threads, self.code = form, task, thread, threads, task.code
        format, self.lanes = form.format, lanes_of(task.code)
        holds_bf16 = not isinstance(format, Dense) or format.kind == codes.BF16
        self.per_word = 2 if form.left == "bf16" and holds_bf16 and task.code.target.has("avx512bf16") else 1
        self.tall = _TALLEST if self.lanes == 16 else _TALLEST // 2
        self.wide = self.lanes * (4 if self.lanes == 4 and has_many_registers(task.code) else 2)
        self.height, self.depth, self.columns = map(task.field, (HEIGHT, codes.ROWS, codes.COLUMNS))
        self.words = (self.depth + (_TURN * self.per_word - 1)) // (_TURN * self.per_word) * _TURN
        self.tiles = (self.height + (self.tall - 1)) // self.tall
        self.block = max(_BLOCK, format.unit.columns)
        self.packed = task.field(SCRATCH) + thread * self.words * (4 * self.block)

    def _left(self, tile: Value, word: Value, row: int) -> Value:
        """A tile's words lie in the order of reading: a cache line of each row, or if transposed a word of each."""
        start = self.task.field(SCRATCH) + self.words * (self.threads * (4 * self.block) + tile * (4 * self.tall))
        if self.form.transposed:
            return start + word * (4 * self.tall) + 4 * row
        return start + word // _LINE_WORDS * (CACHE_LINE * self.tall) + word % _LINE_WORDS * 4 + CACHE_LINE * row

    def _words(self, word: Value, rows: list[Value]) -> Value:
        """From the `f32` or the bf16 bits of the rows that make up a word. Those past the last are zero."""
        bits = [row.view("u32") if row.is_float else row.to("u32") for row in rows]
        bits = [row.where(word * self.per_word + n < self.depth, 0) for n, row in enumerate(bits)]
        return bits[0] if self.per_word == 1 else bits[0] | bits[1] << 16

    def _rows_of(self, word: Value) -> list[Value]:
        return [(word * self.per_word + n).minimum(self.depth - 1) for n in range(self.per_word)]

    def _read_left(self, row: Value, column: Value, count: int) -> Value:
        at = self.task.field(codes.INPUT) + row * self.task.field(STRIDE) + column * ITEM_BYTES[self.form.left]
        return at.load("u16", count) if self.per_word == 2 else at.load_floats(self.form.left, count)

    def prepare(self) -> None:
        """Pack `left`. A last tile is filled with repeats of the last rows."""
        code, tall, own = self.code, self.tall, native.share(self.tiles, self.thread, self.threads)

        def copy_lines(tile: Value, word: Value) -> None:
            for row in range(tall):
                source = (tile * tall + row).minimum(self.height - 1), word * self.per_word
                self._left(tile, word, row).store(self._read_left(*source, _LINE_WORDS * self.per_word))

        def copy_words(word: Value, tile: Value) -> None:
            for row in range(0, tall, count := tall // 3):
                first = (tile * tall + row).minimum(self.height - count)
                rows = [self._read_left(source, first, count) for source in self._rows_of(word)]
                self._left(tile, word, row).store(self._words(word, rows))

        if self.form.transposed:
            code.loop(0, self.words, 1, lambda word: code.loop(*own, 1, partial(copy_words, word)))
        else:
            code.loop(*own, 1, lambda tile: code.loop(0, self.words, _LINE_WORDS, partial(copy_lines, tile)))

    def multiply(self) -> None:
        """The threads share the tiles, counted down each *panel* of `wide` columns in turn."""
        code, wide, unit = self.code, self.wide, self.form.format.unit.columns
        first, last = native.share(self.columns // wide * self.tiles, self.thread, self.threads)
        start = first // self.tiles * wide // unit * unit
        stop = ((last + self.tiles - 1) // self.tiles * wide + (unit - 1)) // unit * unit

        def block(left_edge: Value) -> None:
            right_edge = (left_edge + self.block).minimum(stop)
            code.loop(0, self.words, 1, partial(self._pack, left_edge, right_edge))

            def panel(column: Value) -> None:
                before, packed = column // wide * self.tiles, self.packed + (column - left_edge) * self.words * 4
                tiles = (first - before).maximum(0), (last - before).minimum(self.tiles)
                code.loop(*tiles, 1, partial(self._tile, packed, column))

            code.loop(left_edge, right_edge, wide, panel)

        with code.when(first < last):
            code.loop(start, stop, self.block, block)

    def _pack(self, start: Value, stop: Value, word: Value) -> None:
        format, wide = self.form.format, self.wide
        rows = [row_of(format, self.task, number) for number in self._rows_of(word)]

        def step(column: Value, units: int) -> None:
            found = []
            for row in rows:
                at = row.data + column // format.unit.columns * format.unit.nbytes
                for line in range(0, units * format.unit.nbytes, CACHE_LINE):
                    (at + self.task.field(codes.ROW_BYTES) * _ROWS_AHEAD + line).prefetch()
                decoded = decode(format, row, column, units)
                weights = concat(decoded.floats())
                weights = weights if decoded.row_scale is None else weights * decoded.row_scale
                if self.per_word == 2:
                    weights = at.load("u16", len(weights)) if isinstance(format, Dense) else weights.bf16_bits()
                found.append(weights)
            for number, words in enumerate(self._words(word, found).split(wide)):
                (self.packed + ((column - start + number * wide) * self.words + word * wide) * 4).store(words)

        over_row(format, start, stop, step)

    def _tile(self, packed: Value, column: Value, tile: Value) -> None:
        """One that is far from full goes a third at a time."""
        rows, third = self.height - tile * self.tall, self.tall // 3
        with self.code.when(is_full := rows > 2 * third):
            self._sums(packed, column, tile, self.code.constant(0, "i64"), self.tall)
        with self.code.when(is_full ^ 1):
            self.code.loop(0, rows, third, lambda top: self._sums(packed, column, tile, top, third))

    def _sums(self, packed: Value, column: Value, tile: Value, top: Value, count: int) -> None:
        code, lanes, wide, dtype = self.code, self.lanes, self.wide, self.form.target
        kind, row_bytes = "f32" if self.per_word == 1 else "i32", 4 if self.form.transposed else CACHE_LINE
        numbers = [tile * self.tall + top + row for row in range(count)]

        def place(number: Value) -> Value:
            return self.task.field(codes.OUTPUT) + (number * self.columns + column) * ITEM_BYTES[dtype]

        def step(word: Value, *given: Value) -> list[Value]:
            sums = list(given)
            for n in range(_TURN):
                weights, before = (packed + word * (4 * wide) + 4 * wide * n).load(kind, wide).split(lanes), iter(sums)
                at = self._left(tile, word, 0) + top * row_bytes + 4 * n * (self.tall if self.form.transposed else 1)
                xs = [(at + row * row_bytes).load(kind).splat(lanes) for row in range(count)]
                pairs = ((next(before), w, x) for x in xs for w in weights)
                sums = [w.fma(x, total) if kind == "f32" else total.add_bf16_pairs(w, x) for total, w, x in pairs]
            return sums

        for number in numbers:
            place(number).prefetch()
        vectors = wide // lanes
        sums = code.loop(0, self.words, _TURN, step, [code.constant(0, "f32", lanes)] * (count * vectors))
        scale, adds = self.task.field(SCALE).to("i32").view("f32"), self.task.field(ADDS) > 0
        for row, number in enumerate(numbers):
            with code.when(number < self.height):
                before = place(number).load_floats(dtype, wide).where(adds, 0)
                place(number).store_floats(concat(sums[row * vectors : (row + 1) * vectors]).fma(scale, before), dtype)


def functions(form: Form) -> native.Functions:
    product = partial(_Product, form)
    return {"prepare": (lambda *a: product(*a).prepare(), 3), "multiply": (lambda *a: product(*a).multiply(), 3)}


@cache
def kernels(form: Form) -> tuple[int, ...]:
    """The addresses of a product's stages."""
    return tuple(native.compile_functions(functions(form)).values())
