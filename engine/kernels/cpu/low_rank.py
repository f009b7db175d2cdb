"""`y += scale * x @ A.T @ B.T` in fp32, for any number of tokens. A result depends on its own token alone."""

from functools import cache, partial

from pagemoe.kernels.cpu import native
from pagemoe.kernels.cpu.simd import Value
from pagemoe.quant.codes import FLOAT_NAMES, GROUP

# A task's fields. A is `[rank, inputs]` and B is `[outputs, rank]`. SCALE holds a float's bits.
X, Y, A, B, SCALE, TOKENS, RANK, INPUTS, OUTPUTS, SCRATCH = range(10)


def scratch_bytes(tokens: int, rank: int, threads: int) -> int:
    """`x @ A.T`, and then each thread's piece of `B.T`."""
    return 4 * rank * (tokens + GROUP * threads)


def _lower(dtype: str, task: Value, thread: Value, threads: Value) -> None:
    code, size, lanes = task.code, 4 if dtype == "f32" else 2, task.code.target.vector_bytes // 4
    tokens, rank, inputs = map(task.field, (TOKENS, RANK, INPUTS))
    high, wide = 4 if lanes == 16 else 2, 4  # a tile's tokens and ranks. One at an edge repeats the last.
    across, scale = (rank + (wide - 1)) // wide, task.field(SCALE).to("i32").view("f32")

    def tile(number: Value) -> None:
        rows = [(number // across * high + n).minimum(tokens - 1) for n in range(high)]
        ranks = [(number % across * wide + n).minimum(rank - 1) for n in range(wide)]
        xs, downs = [task.field(X) + t * inputs * size for t in rows], [task.field(A) + r * inputs * 4 for r in ranks]

        def step(column: Value, *sums: Value) -> list[Value]:
            weights, before = [(a + column * 4).load("f32", lanes) for a in downs], iter(sums)
            values = [(x + column * size).load_floats(dtype, lanes) for x in xs]
            return [value.fma(weight, next(before)) for value in values for weight in weights]

        sums = iter(code.loop(0, inputs, lanes, step, [code.constant(0, "f32", lanes)] * (high * wide)))
        for t in rows:
            for r in ranks:
                (task.field(SCRATCH) + (t * rank + r) * 4).store(next(sums).sum() * scale)

    code.loop(*native.share((tokens + (high - 1)) // high * across, thread, threads), 1, tile)


def _raise(dtype: str, task: Value, thread: Value, threads: Value) -> None:
    code, size = task.code, 4 if dtype == "f32" else 2
    tokens, rank, outputs, low, y = map(task.field, (TOKENS, RANK, OUTPUTS, SCRATCH, Y))
    piece, high = low + (tokens + thread * GROUP) * rank * 4, 4 if code.target.vector_bytes == 64 else 2

    def group(number: Value) -> None:
        up = task.field(B) + number * rank * (4 * GROUP)

        def transpose(r: Value) -> None:
            for n in range(GROUP):
                (piece + r * (4 * GROUP) + 4 * n).store((up + (rank * n + r) * 4).load("f32"))

        def tile(first: Value) -> None:
            """All loads come before the stores, so a repeated token is added to once."""
            rows = [(first + n).minimum(tokens - 1) for n in range(high)]
            places = [y + (t * outputs + number * GROUP) * size for t in rows]

            def step(r: Value, *sums: Value) -> list[Value]:
                weights = (piece + r * (4 * GROUP)).load("f32", GROUP)
                return [weights.fma((low + (t * rank + r) * 4).load("f32"), s) for t, s in zip(rows, sums, strict=True)]

            sums = code.loop(0, rank, 1, step, [place.load_floats(dtype, GROUP) for place in places])
            for place, total in zip(places, sums, strict=True):
                place.store_floats(total, dtype)

        code.loop(0, rank, 1, transpose)
        code.loop(0, tokens, high, tile)

    code.loop(*native.share(outputs // GROUP, thread, threads), 1, group)


def functions(kind: int) -> native.Functions:
    return {"lower": (partial(_lower, FLOAT_NAMES[kind]), 3), "raise": (partial(_raise, FLOAT_NAMES[kind]), 3)}


@cache
def kernels(kind: int) -> tuple[int, ...]:
    """The addresses of the two stages, for an `x` and a `y` of a floating `kind`."""
    return tuple(native.compile_functions(functions(kind)).values())
