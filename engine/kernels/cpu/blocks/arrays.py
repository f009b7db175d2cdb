"""What the block kernels are written with: arrays of a known size, loops over them, and a few functions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pagemoe.kernels.cpu.simd import Code, Value, concat

ITEM_BYTES = {"f32": 4, "bf16": 2, "f16": 2, "i64": 8}
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits


@dataclass(frozen=True)
class Array:
    address: Value
    count: int
    dtype: str = "f32"

    @property
    def code(self) -> Code:
        return self.address.code

    def at(self, index: Value | int) -> Value:
        return self.address + index * ITEM_BYTES[self.dtype]

    def part(self, start: Value | int, count: int) -> "Array":
        return replace(self, address=self.at(start), count=count)

    def read(self, index: Value | int, lanes: int) -> Value:
        return self.at(index).load_floats(self.dtype, lanes)

    def write(self, index: Value | int, value: Value) -> None:
        self.at(index).store_floats(value, self.dtype)

    def item(self, index: Value | int) -> Value:
        return self.at(index).load("i64") if self.dtype == "i64" else self.read(index, 1)[0]


def lanes_of(code: Code) -> int:
    return code.target.vector_bytes // 4


def has_many_registers(code: Code) -> bool:
    """32 of them, and not 16."""
    return code.target.has("avx512bw") or not code.target.triple.startswith("x86")


def each(
    code: Code, count: int, body: Callable[..., Sequence[Value] | None], carried: Sequence[Value] = (), step: int = 0
) -> Sequence[Value]:
    """`body(start, size, *carried)` for each `step` of `count` things, by default a vector's, and for the rest."""
    step = step or lanes_of(code)
    whole = count // step * step
    if whole:
        carried = code.loop(0, whole, step, lambda start, *values: body(start, step, *values), carried)
    return carried if whole == count else body(code.constant(whole, "i64"), count - whole, *carried) or ()


def spans(code: Code, count: int) -> list[tuple[int, int]]:
    """The start and lanes of each vector, for code that keeps them all in registers."""
    return [(start, min(lanes_of(code), count - start)) for start in range(0, count, lanes_of(code))]


def zeros(code: Code, lanes: int = 0) -> Value:
    return code.constant(0, "f32", lanes or lanes_of(code))


def add_product(total: Value, a: Value, b: Value) -> Value:
    """The last vector of an array may be shorter than the total."""
    return a.padded(len(total)).fma(b.padded(len(total)), total)


def dot(a: Array, b: Array) -> Value:
    def step(i: Value, lanes: int, total: Value) -> list[Value]:
        return [add_product(total, a.read(i, lanes), b.read(i, lanes))]

    return each(a.code, a.count, step, [zeros(a.code)])[0].sum()


def run_sums(vectors: Sequence[Value], run: int) -> Value:
    """The sum of each `run` lanes of these vectors, laid end to end. Their width and `run` are powers of two."""
    lanes, count = len(vectors[0]), len(vectors) * len(vectors[0]) // run
    evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    while run > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors, run = [a.shuffle(b, evens) + a.shuffle(b, odds) for a, b in pairs], run // 2
    return concat(vectors)[:count]


def like(value: Value, number: float) -> Value:
    return value.code.constant(number, value.dtype, value.lanes)


def clamp(value: Value, low: float = -math.inf, high: float = math.inf) -> Value:
    """NaN stays NaN."""
    value = value if low == -math.inf else like(value, low).where(value < low, value)
    return value if high == math.inf else like(value, high).where(value > high, value)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant's comes first."""
    total = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def exp(x: Value) -> Value:
    """Within two units of the last place. It is 0 below -87, and stops growing at 88."""
    within = clamp(x, -87, 88)
    shifted = within.fma(math.log2(math.e), _ROUNDER)
    power = shifted - _ROUNDER
    rest = power.fma(0.693359375 - math.log(2), power.fma(-0.693359375, within))  # the first product is exact
    series = polynomial(rest, [1 / math.factorial(n) for n in range(8)])
    return like(x, 0).where(x < -87, series * (shifted.view("i32") + 127 << 23).view("f32"))


def sigmoid(x: Value) -> Value:
    return like(x, 1) / (exp(-x) + 1)


def silu(x: Value) -> Value:
    return x / (exp(-x) + 1)


def magnitude(x: Value) -> Value:
    return (x.view("i32") & 0x7FFFFFFF).view("f32")


def softplus(x: Value) -> Value:
    """log(1 + e) is 2 atanh(e / (2 + e)), whose series keeps its precision for a small e."""
    small = exp(-magnitude(x))
    ratio = small / (small + 2)
    return polynomial(ratio * ratio, [2 / n for n in range(1, 17, 2)]).fma(ratio, clamp(x, 0))


def inverse_root(x: Value) -> Value:
    return like(x, 1) / Value(x.code, x.code.call("llvm.sqrt.f32", x.ir.type, x.ir), "f32")
