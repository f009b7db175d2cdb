"""The gated delta rule over many tokens, one after another, on a piece of the state that stays in the nearest cache."""

from functools import cache

from pagemoe.kernels.cpu import native
from pagemoe.kernels.cpu.simd import Value

# A task's fields. All are fp32. Queries and keys are `[key heads, tokens, key size]`; values, which become the outputs,
# `[heads, tokens, value size]`; the state `[heads, key size, value size]`. CONTROLS is `[heads, tokens, 3]`: the decay,
# the strength of the write, and the query's product with the key.
QUERIES, KEYS, VALUES, CONTROLS, STATE, HEADS, SHARING, TOKENS, KEY_SIZE, VALUE_SIZE, SCRATCH = range(11)
COLUMNS = 32  # of the state, at once. Scratch memory has so many for each thread, and a row for each entry of a key.


def _scan(task: Value, thread: Value, threads: Value) -> None:
    code, (tokens, key_size, value_size) = task.code, map(task.field, (TOKENS, KEY_SIZE, VALUE_SIZE))
    across, zero = value_size // COLUMNS, code.constant(0, "f32", COLUMNS)
    near = task.field(SCRATCH) + thread * key_size * (4 * COLUMNS)

    def some_columns(number: Value) -> None:
        head, column = number // across, number % across * COLUMNS
        state = task.field(STATE) + (head * key_size * value_size + column) * 4

        def one_token(token: Value) -> None:
            at = (head // task.field(SHARING) * tokens + token) * key_size * 4
            query, key, place = task.field(QUERIES) + at, task.field(KEYS) + at, head * tokens + token
            decay, strength, overlap = ((task.field(CONTROLS) + place * 12 + 4 * n).load("f32") for n in range(3))
            value = task.field(VALUES) + (place * value_size + column) * 4

            def recall(at: Value, by_key: Value, by_query: Value) -> list[Value]:
                old = (near + at * COLUMNS).load("f32", COLUMNS)
                return [old.fma((key + at).load("f32"), by_key), old.fma((query + at).load("f32"), by_query)]

            def write(at: Value) -> None:
                row = near + at * COLUMNS
                row.store(change.fma((key + at).load("f32"), row.load("f32", COLUMNS) * decay))

            by_key, by_query = code.loop(0, key_size * 4, 4, recall, [zero, zero])
            change = (value.load("f32", COLUMNS) - by_key * decay) * strength
            value.store(change.fma(overlap, by_query * decay))
            code.loop(0, key_size * 4, 4, write)

        def places(row: Value) -> tuple[Value, Value]:
            return near + row * (4 * COLUMNS), state + row * value_size * 4

        code.loop(0, key_size, 1, lambda row: _copy(*places(row)))
        code.loop(0, tokens, 1, one_token)
        code.loop(0, key_size, 1, lambda row: _copy(*places(row)[::-1]))

    code.loop(*native.share(task.field(HEADS) * across, thread, threads), 1, some_columns)


def _copy(target: Value, source: Value) -> None:
    target.store(source.load("f32", COLUMNS))


FUNCTIONS: native.Functions = {"scan": (_scan, 3)}


@cache
def kernel() -> int:
    return native.compile_functions(FUNCTIONS)["scan"]
