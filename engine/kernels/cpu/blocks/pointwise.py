"""Kernels that take a vector once from end to end: norms, gates, sums and the rotary embedding."""

import math
from collections.abc import Callable

from pagemoe.kernels.cpu.blocks.arrays import (
    Array,
    clamp,
    dot,
    each,
    exp,
    inverse_root,
    like,
    magnitude,
    polynomial,
    sigmoid,
    silu,
    zeros,
)
from pagemoe.kernels.cpu.simd import Value
from pagemoe.kernels.projection import Activation, Curve, Gating

# Abramowitz and Stegun, 7.1.26: erfc(x) is within 1.5e-7 of exp(-x * x) times this series in 1 / (1 + p * x).
_ERFC_P, _ERFC_SERIES = 0.3275911, (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
GELU_CUBE, GELU_FACTOR = 0.044715, 2 * math.sqrt(2 / math.pi)


def _map(target: Array, function: Callable[..., Value], *sources: Array) -> None:
    """A source of one number serves every place."""

    def step(i: Value, lanes: int) -> None:
        values = (s.item(0).splat(lanes) if s.count == 1 else s.read(i, lanes) for s in sources)
        target.write(i, function(*values))

    assert all(source.count in (1, target.count) for source in sources), "a block's sizes do not agree"
    each(target.code, target.count, step)


def copy(_: Value, target: Array, x: Array, *, limit: float = math.inf) -> None:
    _map(target, lambda value: clamp(value, -limit, limit), x)


def add(_: Value, target: Array, x: Array, y: Array, *, factor: float = 1.0) -> None:
    _map(target, lambda a, b: (b if factor == 1 else b * factor) + a, x, y)


def multiply(_: Value, target: Array, x: Array, y: Array, *, factor: float = 1.0) -> None:
    _map(target, lambda a, b: a * b if factor == 1 else a * b * factor, x, y)


def sigmoid_gate(_: Value, target: Array, x: Array, gate: Array) -> None:
    _map(target, lambda a, b: a * sigmoid(b), x, gate)


def silu_gate(_: Value, target: Array, x: Array, gate: Array) -> None:
    _map(target, lambda a, b: a * silu(b), x, gate)


def finish_logits(_: Value, target: Array, x: Array, *, divisor: float, cap: float | None) -> None:
    def finish(logits: Value) -> Value:
        return logits / divisor if cap is None else sigmoid(logits * (2 / cap / divisor)).fma(2 * cap, -cap)

    _map(target, finish, x)


def gather(_: Value, target: Array, x: Array, order: Array, *, run: int) -> None:
    """`order` holds where each `run` values of the target start."""

    def step(n: Value) -> None:
        _map(target.part(n * run, run), lambda value: value, x.part(order.item(n), run))

    target.code.loop(0, order.count, 1, step)


def rms_norm(
    task: Value, target: Array, x: Array, gain: Array | None, *, size: int, epsilon: float, offset: float
) -> None:
    """A task for each run of `size` values."""
    source, normed = x.part(task * size, size), target.part(task * size, size)
    scale = inverse_root(dot(source, source) / size + epsilon)
    if gain is None:
        _map(normed, lambda value: value * scale, source)
    else:
        own = gain.part(task * size % gain.count, size)
        _map(normed, lambda value, g: value * scale * (g + offset if offset else g), source, own)


def activate(_: Value, target: Array, x: Array, *, activation: Activation) -> None:
    def step(i: Value, lanes: int) -> None:
        if activation.gating == Gating.NONE:
            return target.write(i, _curve(activation, x.read(i, lanes)))
        if activation.gating == Gating.HALVES:
            gate, up = x.read(i, lanes), x.read(i + target.count, lanes)
        else:
            both = x.read(i * 2, 2 * lanes)
            gate, up = both[::2], both[1::2]
        gate, up = clamp(gate, high=activation.limit), clamp(up, -activation.limit, activation.limit)
        target.write(i, _curve(activation, gate) * (up + activation.shift if activation.shift else up))

    assert x.count == target.count * (1 if activation.gating == Gating.NONE else 2), "a block's sizes do not agree"
    each(target.code, target.count, step)


def _curve(activation: Activation, x: Value) -> Value:
    match activation.curve:
        case Curve.SWISH:
            return x / (exp(x * -activation.slope) + 1)
        case Curve.GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2 * u)
            return x * sigmoid((x * x).fma(GELU_CUBE, 1) * x * GELU_FACTOR)
        case Curve.GELU:
            return x * normal_below(x)
        case Curve.RELU:
            return clamp(x, 0)
    return clamp(x, 0) * clamp(x, 0)


def normal_below(x: Value) -> Value:
    """The normal distribution's share."""
    size = magnitude(x) * math.sqrt(0.5)
    tail = polynomial(like(x, 1) / size.fma(_ERFC_P, 1), _ERFC_SERIES) * exp(-(size * size)) * 0.5
    return tail.where(x < 0, like(x, 1) - tail)


def rotate(
    task: Value, target: Array, x: Array, angles: Array, *, start: int, size: int, from_halves: bool, to_halves: bool
) -> None:
    """A task for each head of `size` values, which turn from `start` on. `angles` is the cosines, then the sines.

    Only those that turn are written. `target` may be `x` if pairs stay where they are.
    """
    pairs = angles.count // 2
    source = x.part(task * size + start, 2 * pairs)
    turned = target.part(task * size + start if target.count == x.count else task * (2 * pairs), 2 * pairs)

    def step(i: Value, lanes: int) -> None:
        if from_halves:
            first, second = source.read(i, lanes), source.read(i + pairs, lanes)
        else:
            both = source.read(i * 2, 2 * lanes)
            first, second = both[::2], both[1::2]
        cos, sin = angles.read(i, lanes), angles.read(i + pairs, lanes)
        first, second = first * cos - second * sin, second * cos + first * sin
        if to_halves:
            turned.write(i, first)
            turned.write(i + pairs, second)
        else:
            turned.write(i * 2, first.shuffle(second, [n // 2 + n % 2 * lanes for n in range(2 * lanes)]))

    each(x.code, pairs, step)


def weighted_sum(_: Value, target: Array, rows: Array, weights: Array) -> None:
    """In the order of the rows."""

    def step(i: Value, lanes: int) -> None:
        def add_row(n: Value, total: Value) -> list[Value]:
            return [rows.read(n * target.count + i, lanes).fma(weights.item(n), total)]

        target.write(i, target.code.loop(0, weights.count, 1, add_row, [zeros(target.code, lanes)])[0])

    each(target.code, target.count, step)
