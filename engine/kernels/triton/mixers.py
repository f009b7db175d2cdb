"""Triton kernels that meet a cache, with one token for each sequence.

They find it through a table of addresses, so a CUDA graph can replay them for any cache at any length.
A sequence has a row of `FIELDS` there. Sums are in fp32, and a `PAD` is the power of two that holds a size.
"""

import triton
import triton.language as tl

from pagemoe.kernels.triton.pointwise import clamp, tanh

# A layer's fields. Keys and values are `[heads, capacity, size]` from the first position in sight, and the length
# counts the new token. A recurrent layer has the addresses of its two states in place of those.
KEYS, VALUES, _CAPACITY, _LENGTH = map(tl.constexpr, range(4))
GROUP_TILE = tl.constexpr(16)  # query heads that one program takes
_LOWEST = tl.constexpr(-1e30)  # finite, so that a stretch with no positions gives no NaN


@triton.jit
def _head_in(
    state: tl.tensor, PART: tl.constexpr, head: tl.tensor, TYPE: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    start = tl.load(state + PART).to(tl.pointer_type(TYPE))
    if SIZE * TYPE.primitive_bitwidth % 128 == 0:
        start = tl.multiple_of(start, 16)
    return start + head * tl.load(state + _CAPACITY) * SIZE


@triton.jit
def _normed(
    source: tl.tensor,
    gain: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    CLIP: tl.constexpr,
) -> tl.tensor:
    x = tl.load(source + at, inside, 0.0).to(tl.float32) * scale
    if gain is not None:
        x *= tl.load(gain + at, inside, 0.0).to(tl.float32) + offset
    if CLIP is not None:
        x = clamp(x, CLIP)
    return x


@triton.jit
def heads_kernel(
    x: tl.tensor,
    target: tl.tensor,
    gain: tl.tensor,
    angles: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    START: tl.constexpr,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    PAD: tl.constexpr,
    NORMED: tl.constexpr,
    CLIP: tl.constexpr,
    PAIRS: tl.constexpr,
    PAIRING: tl.constexpr,
    PART: tl.constexpr,
    TYPE: tl.constexpr,
    FIELDS: tl.constexpr,
) -> None:
    """Norms, clips and rotates one head, which lies at `START + head * STRIDE` in a row of `WIDTH`.

    With a `PART`, the result is appended to the cache that `target` names. `angles` has cosines, then sines.
    """
    token, head, at = tl.program_id(0), tl.program_id(1), tl.arange(0, PAD)
    source, inside, scale = x + token * WIDTH + START + head * STRIDE, at < SIZE, 1.0
    if NORMED:
        raw = tl.load(source + at, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(raw * raw, 0) / SIZE + epsilon)
    y = _normed(source, gain, at, inside, scale, offset, CLIP)
    if PAIRS > 0:
        turning, pair, is_second = at < 2 * PAIRS, at % PAIRS, at >= PAIRS
        if PAIRING == "ADJACENT":
            pair, is_second = at // 2, at % 2 == 1
        one, other = 2 * pair, 2 * pair + 1
        if PAIRING == "HALVES":
            one, other = pair, pair + PAIRS
        first = _normed(source, gain, one, turning, scale, offset, CLIP)
        second = _normed(source, gain, other, turning, scale, offset, CLIP)
        own = angles + token * (2 * PAIRS) + pair
        cos, sin = tl.load(own, turning, 0.0), tl.load(own + PAIRS, turning, 0.0)
        y = tl.where(turning, tl.where(is_second, second * cos + first * sin, first * cos - second * sin), y)
    if PART is None:
        tl.store(target + (token * tl.num_programs(1) + head) * SIZE + at, y, inside)
    else:
        state = target + token * FIELDS
        tl.store(_head_in(state, PART, head, TYPE, SIZE) + (tl.load(state + _LENGTH) - 1) * SIZE + at, y, inside)


@triton.jit
def _tile(start: tl.tensor, row: tl.tensor, real: tl.tensor, SIZE: tl.constexpr, PAD: tl.constexpr) -> tl.tensor:
    at = tl.arange(0, PAD)[None, :]
    return tl.load(start + row[:, None] * SIZE + at, real[:, None] & (at < SIZE), 0.0)


@triton.jit
def attend_kernel(
    queries: tl.tensor,
    rotated: tl.tensor,
    states: tl.tensor,
    partial: tl.tensor,
    bests: tl.tensor,
    totals: tl.tensor,
    scale: tl.tensor,
    CAP: tl.constexpr,
    FIELDS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_PAD: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_PAD: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Some queries of one key head, which have the cache's dtype, against every `SPLITS`-th block of positions.

    With `rotated` it is latent attention: those score against the cache's values, and its keys are what is mixed.
    """
    tiles: tl.constexpr = (GROUP + GROUP_TILE - 1) // GROUP_TILE
    dtype: tl.constexpr = queries.dtype.element_ty
    size: tl.constexpr = VALUE_SIZE if rotated is None else KEY_SIZE
    pad: tl.constexpr = VALUE_PAD if rotated is None else KEY_PAD
    split, key_head, token = tl.program_id(0), tl.program_id(1) // tiles, tl.program_id(2)
    state, member = states + token * FIELDS, tl.program_id(1) % tiles * GROUP_TILE + tl.arange(0, GROUP_TILE)
    head, real = (token * KEY_HEADS + key_head) * GROUP + member, member < GROUP
    query = _tile(queries, head, real, KEY_SIZE, KEY_PAD)
    if rotated is not None:
        turned = _tile(rotated, head, real, VALUE_SIZE, VALUE_PAD)
    keys, values = (
        _head_in(state, KEYS, key_head, dtype, KEY_SIZE),
        _head_in(state, VALUES, key_head, dtype, VALUE_SIZE),
    )
    end = tl.load(state + _LENGTH)
    start = end * 0 + split * BLOCK
    best, total = tl.full((GROUP_TILE,), _LOWEST, tl.float32), tl.zeros((GROUP_TILE,), tl.float32)
    mixed = tl.zeros((GROUP_TILE, pad), tl.float32)
    while start < end:
        position = start + tl.arange(0, BLOCK)
        key = _tile(keys, position, position < end, KEY_SIZE, KEY_PAD)
        value = _tile(values, position, position < end, VALUE_SIZE, VALUE_PAD)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if rotated is not None:
            scores = tl.dot(turned, tl.trans(value), scores, input_precision="ieee")
        scores *= scale
        if CAP is not None:
            scores = CAP * tanh(scores / CAP)
        scores = tl.where((position < end)[None, :], scores, _LOWEST)
        higher = tl.maximum(best, tl.max(scores, 1))
        kept, weights = tl.exp(best - higher), tl.exp(scores - higher[:, None])
        total = total * kept + tl.sum(weights, 1)
        if rotated is None:
            mixed = tl.dot(weights.to(dtype), value, mixed * kept[:, None], input_precision="ieee")
        else:
            mixed = tl.dot(weights.to(dtype), key, mixed * kept[:, None], input_precision="ieee")
        best = higher
        start += SPLITS * BLOCK
    at = tl.arange(0, pad)[None, :]
    tl.store(partial + (head[:, None] * SPLITS + split) * size + at, mixed, real[:, None] & (at < size))
    tl.store(bests + head * SPLITS + split, best, real)
    tl.store(totals + head * SPLITS + split, total, real)


@triton.jit
def merge_kernel(
    partial: tl.tensor,
    bests: tl.tensor,
    totals: tl.tensor,
    sinks: tl.tensor,
    gates: tl.tensor,
    mixed: tl.tensor,
    SIZE: tl.constexpr,
    PAD: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Joins the splits of one head of one token. `gates` has each head's query and then its gate, and may be None."""
    head, at = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.arange(0, PAD)
    split = head * SPLITS + tl.arange(0, SPLITS)
    best = tl.load(bests + split)
    share = tl.exp(best - tl.max(best, 0))
    total = tl.sum(tl.load(totals + split) * share, 0)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + tl.program_id(1)).to(tl.float32) - tl.max(best, 0))
    joined = tl.sum(_tile(partial, split, split >= 0, SIZE, PAD) * share[:, None], 0) / total
    if gates is not None:
        joined *= tl.sigmoid(tl.load(gates + (2 * head + 1) * SIZE + at, at < SIZE, 0.0).to(tl.float32))
    tl.store(mixed + head * SIZE + at, joined, at < SIZE)


@triton.jit
def move_kernel(
    batch: tl.tensor,
    states: tl.tensor,
    BACK: tl.constexpr,
    FIELDS: tl.constexpr,
    SIZE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Gathers each sequence's recurrent state, at the address in `states`, into a row of `batch`; or puts it `BACK`."""
    token, at = tl.program_id(0), tl.program_id(1) * STEP + tl.arange(0, STEP)
    own, row = (
        tl.load(states + token * FIELDS).to(tl.pointer_type(batch.dtype.element_ty)) + at,
        batch + token * SIZE + at,
    )
    if BACK:
        tl.store(own, tl.load(row, at < SIZE), at < SIZE)
    else:
        tl.store(row, tl.load(own, at < SIZE), at < SIZE)
