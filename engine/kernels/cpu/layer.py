"""One token through everything in a decoder layer that comes before its experts, in one call."""

import numpy as np
from numba import float32, float64, int64, njit, prange

from pagemoe.kernels.cpu.products import OPTIONS, Array, add_weighted, multiply, multiply_rows, read_row, swiglu_experts
from pagemoe.kernels.cpu.vectors import add_row, convert_row
from pagemoe.quant.codes import COLUMNS, DATA, F32, INPUT, KIND, OUTPUT, ROW_BYTES, ROWS

# The rows of a layer's job table. A norm that the layer lacks has no columns.
NORM, QUERY, KEY, VALUE, OUT, QUERY_NORM, KEY_NORM, EXPERT_NORM, ROUTER, NEXT_NORM, NEXT_ROUTER = range(11)
# The rows of the scratch array that the table's addresses point into.
HIDDEN, NORMED, QUERIES, KEYS, VALUES, MIXED, UPDATE, LOGITS, NEXT_NORMED, GAIN, COS, SIN = range(12)
SCRATCH_ROWS = 12


@njit(**OPTIONS)
def rms_norm(gain: Array, source: Array, target: Array, width: int, epsilon: float, scratch: Array) -> None:
    """Normalise the first `width` values, in stretches as long as the gain: all of them, or a head at a time."""
    size = gain[COLUMNS]
    if size == 0:
        return
    read_row(gain, 0, F32, np.int64(scratch[GAIN].ctypes.data))
    for start in range(0, width, size):
        values, normed, squares = source[start : start + size], target[start : start + size], 0.0
        for i in range(size):
            squares += values[i] * values[i]
        scale = np.float32(1 / np.sqrt(squares / size + epsilon))
        for i in range(size):
            normed[i] = values[i] * scale * scratch[GAIN, i]


@njit(**OPTIONS)
def _rotate(values: Array, width: int, head_size: int, scratch: Array) -> None:
    half = head_size // 2
    for start in range(0, width, head_size):
        low, high = values[start : start + half], values[start + half : start + head_size]
        for i in range(half):
            cos, sin = scratch[COS, i], scratch[SIN, i]
            low[i], high[i] = low[i] * cos - high[i] * sin, high[i] * cos + low[i] * sin


@njit(**OPTIONS)
def _attend_head(keys: Array, values: int, length: int, scale: float, scores: Array, mixed: Array) -> None:
    multiply_rows(keys, 0, length)
    best, total = scores[0], np.float32(0)
    for position in range(length):
        best = max(best, scores[position])
    mixed[:] = 0
    for position in range(length):
        weight = np.exp((scores[position] - best) * np.float32(scale))
        total += weight
        add_row(keys[KIND], values + position * keys[ROW_BYTES], weight, mixed.ctypes.data, len(mixed))
    for i in range(len(mixed)):
        mixed[i] /= total


@njit(parallel=True, **OPTIONS)
def _attend(heads: Array, to_values: int, length: int, scale: float, scores: Array, mixed: Array) -> None:
    size = heads[0, COLUMNS]
    for head in prange(len(heads)):
        start = np.int64(head) * size
        _attend_head(
            heads[head], heads[head, DATA] + to_values, length, scale, scores[head], mixed[start : start + size]
        )


@njit(**OPTIONS)
def _route(router: Array, logits: Array, index: Array, weights: Array, renormalise: bool) -> None:
    """Softmax, then top-k. A tie goes to the lowest expert."""
    count, best, total, kept = router[ROWS], logits[0], np.float32(0), np.float32(0)
    for expert in range(count):
        best = max(best, logits[expert])
    for expert in range(count):
        logits[expert] = np.exp(logits[expert] - best)
        total += logits[expert]
    for choice in range(len(index)):
        top = -1
        for expert in range(count):
            if not logits[expert] < 0 and (top < 0 or logits[expert] > logits[top]):  # NaN is chosen too
                top = expert
        index[choice], weights[choice], logits[top] = top, logits[top], -1
        kept += weights[choice]
    for choice in range(len(index)):
        weights[choice] /= kept if renormalise else total


@njit(**OPTIONS)
def before_experts(
    jobs: Array,
    scratch: Array,
    heads: Array,
    scores: Array,
    cache: int,
    position: int,
    numbers: Array,
    index: Array,
    weights: Array,
    guess: Array,
    threads: int,
) -> None:
    """Attention, the residual, the norm and the router. `guess`, unless empty, gets the next layer's likely experts.

    `cache` is the address of this layer's keys and values, `[2, key heads, capacity, head size]`.
    `heads` is a job for each query head. `numbers` is epsilon, the attention scale, the residual's
    factor, and whether the chosen experts' weights sum to 1.
    """
    epsilon, hidden, size, row_bytes = numbers[0], scratch[HIDDEN], heads[0, COLUMNS], heads[0, ROW_BYTES]
    width, key_heads, head_bytes = jobs[NORM, COLUMNS], jobs[KEY, ROWS] // size, scores.shape[1] * row_bytes
    rms_norm(jobs[NORM], hidden, scratch[NORMED], width, epsilon, scratch)
    multiply(jobs[QUERY : VALUE + 1], threads)
    for part in range(2):
        values, count = scratch[QUERIES + part], jobs[QUERY + part, ROWS]
        rms_norm(jobs[QUERY_NORM + part], values, values, count, epsilon, scratch)
        _rotate(values, count, size, scratch)
    for part in range(2):
        for head in range(key_heads):
            target = cache + (part * key_heads + head) * head_bytes + position * row_bytes
            convert_row(F32, scratch[KEYS + part, head * size :].ctypes.data, 0, 1, heads[0, KIND], target, size)
    for head in range(len(heads)):
        heads[head, DATA] = cache + head * key_heads // len(heads) * head_bytes
        heads[head, INPUT], heads[head, OUTPUT] = scratch[QUERIES, head * size :].ctypes.data, scores[head].ctypes.data
    _attend(heads, key_heads * head_bytes, position + 1, numbers[1], scores, scratch[MIXED])
    multiply(jobs[OUT : OUT + 1], threads)
    for i in range(width):
        hidden[i] += np.float32(numbers[2]) * scratch[UPDATE, i]
    if len(guess):
        rms_norm(jobs[NEXT_NORM], hidden, scratch[NEXT_NORMED], width, epsilon, scratch)
        multiply(jobs[NEXT_ROUTER : NEXT_ROUTER + 1], threads)
        _route(jobs[NEXT_ROUTER], scratch[LOGITS], guess, weights, False)
    rms_norm(jobs[EXPERT_NORM], hidden, scratch[NORMED], width, epsilon, scratch)
    multiply(jobs[ROUTER : ROUTER + 1], threads)
    _route(jobs[ROUTER], scratch[LOGITS], index, weights, numbers[3] != 0)


def compile_step() -> None:
    """Compile every kernel of a decoding step, or load it from the cache."""
    ints, table, row, rows = int64[::1], int64[:, ::1], float32[::1], float32[:, ::1]
    before_experts.compile((table, rows, table, rows, int64, int64, float64[::1], ints, row, ints, int64))
    swiglu_experts.compile((table, ints, ints, row, rows, rows, table, int64))
    add_weighted.compile((row, rows, row, float64))
    rms_norm.compile((ints, row, row, int64, float64, rows))
