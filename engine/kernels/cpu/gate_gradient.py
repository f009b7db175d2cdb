"""All of an expert's backward pass that lies between its two products, in one visit to each row."""

import math
from functools import cache, partial

from pagemoe.kernels.cpu import native
from pagemoe.kernels.cpu.blocks.arrays import Array, add_product, clamp, each, exp, like, sigmoid, zeros
from pagemoe.kernels.cpu.blocks.pointwise import GELU_CUBE, GELU_FACTOR, normal_below
from pagemoe.kernels.cpu.simd import Value
from pagemoe.kernels.projection import Activation, Curve, Gating

# A task's fields. The first projection's output H becomes its gradient. D_INNER, the gradient of the activation's
# output before the row's scale, becomes that output times the scale. SCALES, in fp32, become their gradients.
H, D_INNER, SCALES, TOKENS = range(4)


def _curve_and_slope(activation: Activation, x: Value) -> tuple[Value, Value]:
    match activation.curve:
        case Curve.SWISH:
            share, rate = sigmoid(x * activation.slope), like(x, activation.slope)
        case Curve.GELU_TANH:
            share = sigmoid((x * x).fma(GELU_CUBE, 1) * x * GELU_FACTOR)
            rate = (x * x).fma(3 * GELU_CUBE * GELU_FACTOR, GELU_FACTOR)
        case Curve.GELU:
            share = normal_below(x)
            return x * share, (exp(x * x * -0.5) * (2 * math.pi) ** -0.5).fma(x, share)
        case Curve.RELU:
            return clamp(x, 0), like(x, 1).where(x > 0, 0)
        case _:
            return clamp(x, 0) * clamp(x, 0), clamp(x, 0) * 2
    return x * share, (x * share * (like(x, 1) - share)).fma(rate, share)


def _pull_back(activation: Activation, h: Array, i: Value, d_inner: Value) -> Value:
    """Replace these columns' part of `h` with its gradient, and return their activation."""
    lanes, limit, half = len(d_inner), activation.limit, h.count // 2
    if activation.gating == Gating.NONE:
        curve, slope = _curve_and_slope(activation, h.read(i, lanes))
        h.write(i, d_inner * slope)
        return curve
    if activation.gating == Gating.HALVES:
        gate, up = h.read(i, lanes), h.read(i + half, lanes)
    else:
        both = h.read(i * 2, 2 * lanes)
        gate, up = both[::2], both[1::2]
    curve, slope = _curve_and_slope(activation, clamp(gate, high=limit))
    factor = clamp(up, -limit, limit) + activation.shift
    d_gate, d_up = d_inner * factor * slope, d_inner * curve
    if limit < math.inf:
        d_gate, d_up = like(up, 0).where(gate > limit, d_gate), like(up, 0).where((up > limit) | (up < -limit), d_up)
    if activation.gating == Gating.HALVES:
        h.write(i, d_gate)
        h.write(i + half, d_up)
    else:
        h.write(i * 2, d_gate.shuffle(d_up, [n // 2 + n % 2 * lanes for n in range(2 * lanes)]))
    return curve * factor


def _rows(activation: Activation, width: int, dtype: str, task: Value, *threads: Value) -> None:
    outputs = width * (1 if activation.gating == Gating.NONE else 2)

    def row(token: Value) -> None:
        h, inner = (Array(task.field(f), n, dtype).part(token * n, n) for f, n in ((H, outputs), (D_INNER, width)))
        scale = (place := task.field(SCALES) + token * 4).load("f32")

        def step(i: Value, lanes: int, total: Value) -> list[Value]:
            active = _pull_back(activation, h, i, (d_inner := inner.read(i, lanes)) * scale)
            inner.write(i, active * scale)
            return [add_product(total, d_inner, active)]

        place.store(each(task.code, width, step, [zeros(task.code)])[0].sum())

    task.code.loop(*native.share(task.field(TOKENS), *threads), 1, row)


def functions(activation: Activation, width: int, dtype: str) -> native.Functions:
    return {"rows": (partial(_rows, activation, width, dtype), 3)}


@cache
def kernel(activation: Activation, width: int, dtype: str) -> int:
    """`width` is that of the activation's output."""
    return native.compile_functions(functions(activation, width, dtype))["rows"]
