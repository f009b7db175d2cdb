"""The kernel that turns a router's logits into choices and weights."""

import math

from pagemoe.kernels.cpu.blocks.arrays import Array, clamp, each, exp, like, sigmoid
from pagemoe.kernels.cpu.simd import Value

_LARGE = 1e37  # scores stay within this, below which come those that are left out, and then those already taken


def route(
    _: Value,
    choices: Array,
    weights: Array,
    logits: Array,
    bias: Array | None,
    factors: Array | None,
    scratch: Array,
    *,
    is_sigmoid: bool,
    groups: int,
    top_groups: int,
    group_rank: int,
    renormalise: bool,
    epsilon: float,
    factor: float,
) -> None:
    """Choices come best first, and a tie goes to the lowest expert. They are distinct even if logits are NaN.

    `scratch` is four times as long as the logits.
    """
    code, count = logits.code, logits.count
    scores, keys, spare, group_keys = (scratch.part(n * count, count) for n in range(4))
    if is_sigmoid:
        each(code, count, lambda i, lanes: scores.write(i, sigmoid(logits.read(i, lanes))))
    else:
        _softmax(scores, logits)

    def set_keys(i: Value, lanes: int) -> None:
        key = (logits if bias is None and groups == 1 else scores).read(i, lanes)  # logits cannot round to a tie
        key = key if bias is None else key + bias.read(i, lanes)
        key = clamp(key, -_LARGE, _LARGE).where(key.equals(key), _LARGE)
        keys.write(i, key)
        spare.write(i, key)

    each(code, count, set_keys)
    if groups > 1:
        _leave_out_groups(keys, spare, group_keys.part(0, groups), top_groups, min(group_rank, count // groups))

    def choose(n: Value, total: Value) -> list[Value]:
        expert = _take_best(keys)[0]
        choices.at(n).store(expert)
        weights.write(n, scores.read(expert, 1))
        return [total + scores.item(expert)]

    (total,) = code.loop(0, choices.count, 1, choose, [code.constant(0, "f32")])

    def weigh(n: Value) -> None:
        weight = (weights.read(n, 1) / (total + epsilon) if renormalise else weights.read(n, 1)) * factor
        weights.write(n, weight if factors is None else weight * factors.read(choices.item(n), 1))

    code.loop(0, choices.count, 1, weigh)


def _softmax(scores: Array, logits: Array) -> None:
    code, count = logits.code, logits.count
    (best,) = code.loop(1, count, 1, lambda i, best: [best.maximum(logits.item(i))], [logits.item(0)])
    each(code, count, lambda i, lanes: scores.write(i, exp(logits.read(i, lanes) - best)))
    (total,) = code.loop(0, count, 1, lambda i, total: [total + scores.item(i)], [like(best, 0)])
    each(code, count, lambda i, lanes: scores.write(i, scores.read(i, lanes) / total))


def _take_best(keys: Array) -> tuple[Value, Value]:
    """The place and value of the largest, which will not be taken again."""

    def step(i: Value, place: Value, best: Value) -> list[Value]:
        key = keys.item(i)
        return [i.where(key > best, place), key.maximum(best)]

    place, best = keys.code.loop(1, keys.count, 1, step, [keys.code.constant(0, "i64"), keys.item(0)])
    keys.at(place).store(like(best, -math.inf))
    return place, best


def _leave_out_groups(keys: Array, spare: Array, worth: Array, top_groups: int, rank: int) -> None:
    code, size = keys.code, keys.count // worth.count

    def rate(group: Value) -> None:
        first, *rest = (_take_best(spare.part(group * size, size))[1] for _ in range(rank))
        worth.at(group).store(sum(rest, first))

    def leave_out(group: Value) -> None:
        with code.when(worth.item(group) > -math.inf):
            each(code, size, lambda i, lanes: keys.write(group * size + i, code.constant(-2 * _LARGE, "f32", lanes)))

    def keep_one(_: Value) -> None:
        _take_best(worth)

    code.loop(0, worth.count, 1, rate)
    code.loop(0, top_groups, 1, keep_one)
    code.loop(0, worth.count, 1, leave_out)
