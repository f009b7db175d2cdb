"""Triton kernels for the small operations of a decoder layer, with one token for each sequence.

Whatever changes between steps is read from tensors, so a CUDA graph can replay them. Sums are in fp32.
A `PAD` is the power of two that holds a size.
"""

import triton
import triton.language as tl

# A sequence's row in the table of caches. The addresses of each layer's keys and values follow these fields.
# Each is `[key heads, capacity, head size]`, and positions before `first` are padding.
_LENGTH, _FIRST, _CAPACITY, _ADDRESSES = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
CACHE_FIELDS = _ADDRESSES.value
_LOWEST = tl.constexpr(-1e30)  # finite, so that a stretch with no positions gives no NaN


@triton.jit
def add_norm_kernel(
    hidden: tl.tensor,
    summed: tl.tensor,
    update: tl.tensor,
    weights: tl.tensor,
    gain: tl.tensor,
    normed: tl.tensor,
    other_gain: tl.tensor,
    other_normed: tl.tensor,
    factor: tl.tensor,
    epsilon: tl.tensor,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAD: tl.constexpr,
) -> None:
    """Stores in `summed` `hidden` plus the sum of a token's `TERMS` rows of `update`, and then takes its RMSNorm.

    Those two must be different tensors. `weights` and the other norm may be None.
    """
    token, at = tl.program_id(0), tl.arange(0, PAD)
    inside = at < WIDTH
    total = tl.zeros((PAD,), tl.float32)
    for term in tl.static_range(TERMS):
        row = tl.load(update + (token * TERMS + term) * WIDTH + at, inside, 0.0).to(tl.float32)
        if weights is not None:
            row *= tl.load(weights + token * TERMS + term)
        total += row
    x = tl.load(hidden + token * WIDTH + at, inside, 0.0) + factor * total
    scaled = x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + epsilon)
    tl.store(summed + token * WIDTH + at, x, inside)
    tl.store(normed + token * WIDTH + at, scaled * tl.load(gain + at, inside, 0.0).to(tl.float32), inside)
    if other_gain is not None:
        other = tl.load(other_gain + at, inside, 0.0).to(tl.float32)
        tl.store(other_normed + token * WIDTH + at, scaled * other, inside)


@triton.jit
def _cache_part(row: tl.tensor, part: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(row + _ADDRESSES + part).to(tl.pointer_type(TYPE)), 16)


@triton.jit
def _rotated(
    source: tl.tensor,
    gain: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    epsilon: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    JOINT: tl.constexpr,
) -> tl.tensor:
    at, inside = tl.arange(0, SIZE)[None, :], head < HEADS
    opposite = (at + SIZE // 2) % SIZE
    x = tl.load(source + head * SIZE + at, inside, 0.0).to(tl.float32)
    turned = tl.load(source + head * SIZE + opposite, inside, 0.0).to(tl.float32)
    if gain is not None:
        if JOINT:
            scale, start = tl.rsqrt(tl.sum(tl.sum(x * x, 1), 0) / (HEADS * SIZE) + epsilon), head * SIZE
        else:
            scale, start = tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)[:, None], head * 0
        x *= scale * tl.load(gain + start + at, inside, 0.0).to(tl.float32)
        turned *= scale * tl.load(gain + start + opposite, inside, 0.0).to(tl.float32)
    return x * tl.load(cos + at) + tl.where(at < SIZE // 2, -turned, turned) * tl.load(sin + at)


@triton.jit(do_not_specialize=["layer"])
def rotate_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    rotated: tl.tensor,
    caches: tl.tensor,
    layer: tl.tensor,
    epsilon: tl.tensor,
    FIELDS: tl.constexpr,
    HEADS: tl.constexpr,
    HEADS_PAD: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_HEADS_PAD: tl.constexpr,
    SIZE: tl.constexpr,
    JOINT: tl.constexpr,
) -> None:
    """Norms and rotates queries and keys, and appends the keys and values to each sequence's cache.

    The gains may be None. A `JOINT` norm is over all heads at once.
    """
    token, at = tl.program_id(0), tl.arange(0, SIZE)[None, :]
    cos, sin, row = cos + token * SIZE, sin + token * SIZE, caches + token * FIELDS
    head, start = tl.arange(0, HEADS_PAD)[:, None], token * HEADS * SIZE
    query = _rotated(queries + start, query_gain, cos, sin, epsilon, head, HEADS, SIZE, JOINT)
    tl.store(rotated + start + head * SIZE + at, query, head < HEADS)
    head, start = tl.arange(0, KEY_HEADS_PAD)[:, None], token * KEY_HEADS * SIZE
    key = _rotated(keys + start, key_gain, cos, sin, epsilon, head, KEY_HEADS, SIZE, JOINT)
    value = tl.load(values + start + head * SIZE + at, head < KEY_HEADS)
    place = (head * tl.load(row + _CAPACITY) + tl.load(row + _LENGTH)) * SIZE + at
    tl.store(_cache_part(row, 2 * layer, keys.dtype.element_ty) + place, key, head < KEY_HEADS)
    tl.store(_cache_part(row, 2 * layer + 1, keys.dtype.element_ty) + place, value, head < KEY_HEADS)


@triton.jit(do_not_specialize=["layer"])
def attend_kernel(
    rotated: tl.tensor,
    caches: tl.tensor,
    partial: tl.tensor,
    bests: tl.tensor,
    totals: tl.tensor,
    layer: tl.tensor,
    scale: tl.tensor,
    TYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    FIELDS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_PAD: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The queries of one key head against every `SPLITS`-th block of positions, the new one included."""
    split, key_head, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row, member, at = caches + token * FIELDS, tl.arange(0, GROUP_PAD), tl.arange(0, SIZE)[None, :]
    head, real = (token * KEY_HEADS + key_head) * GROUP + member, member < GROUP
    query = tl.load(rotated + head[:, None] * SIZE + at, real[:, None], 0.0)
    offset = key_head * tl.load(row + _CAPACITY) * SIZE
    keys, values = _cache_part(row, 2 * layer, TYPE) + offset, _cache_part(row, 2 * layer + 1, TYPE) + offset
    start, end = tl.load(row + _FIRST) + split * BLOCK, tl.load(row + _LENGTH) + 1
    best, total = tl.full((GROUP_PAD,), _LOWEST, tl.float32), tl.zeros((GROUP_PAD,), tl.float32)
    mixed = tl.zeros((GROUP_PAD, SIZE), tl.float32)
    while start < end:
        position = start + tl.arange(0, BLOCK)
        place, inside = position[:, None] * SIZE + at, (position < end)[:, None]
        key = tl.load(keys + place, inside, 0.0).to(tl.float32)
        value = tl.load(values + place, inside, 0.0).to(tl.float32)
        scores = tl.dot(query, tl.trans(key), input_precision=PRECISION) * scale
        scores = tl.where((position < end)[None, :], scores, _LOWEST)
        higher = tl.maximum(best, tl.max(scores, 1))
        kept, weights = tl.exp(best - higher), tl.exp(scores - higher[:, None])
        total = total * kept + tl.sum(weights, 1)
        mixed = mixed * kept[:, None] + tl.dot(weights, value, input_precision=PRECISION)
        best = higher
        start += SPLITS * BLOCK
    tl.store(partial + (head[:, None] * SPLITS + split) * SIZE + at, mixed, real[:, None])
    tl.store(bests + head * SPLITS + split, best, real)
    tl.store(totals + head * SPLITS + split, total, real)


@triton.jit
def merge_kernel(
    partial: tl.tensor, bests: tl.tensor, totals: tl.tensor, mixed: tl.tensor, SIZE: tl.constexpr, SPLITS: tl.constexpr
) -> None:
    """Joins the splits of one head of one token."""
    head, at = tl.program_id(0), tl.arange(0, SIZE)
    split = head * SPLITS + tl.arange(0, SPLITS)
    best = tl.load(bests + split)
    share = tl.exp(best - tl.max(best, 0))
    joined = tl.sum(tl.load(partial + split[:, None] * SIZE + at[None, :]) * share[:, None], 0)
    tl.store(mixed + head * SIZE + at, joined / tl.sum(tl.load(totals + split) * share, 0))


@triton.jit
def route_kernel(
    logits: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    RENORMALISE: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_PAD: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_K_PAD: tl.constexpr,
) -> None:
    """Softmax, then top-k. A tie goes to the lowest expert. `weights` may be None.

    The choices become addresses, so they are distinct and in range even when the logits are NaN.
    """
    token, expert, rank = tl.program_id(0), tl.arange(0, EXPERTS_PAD), tl.arange(0, TOP_K_PAD)
    logit = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, 0.0).to(tl.float32)
    logit = tl.where(expert < EXPERTS, logit, -float("inf"))
    share = tl.exp(logit - tl.max(logit, 0))
    left = tl.where(expert < EXPERTS, tl.where(share >= 0, share, 0.0), -1.0)
    chosen, kept = tl.zeros((TOP_K_PAD,), tl.int32), tl.zeros((TOP_K_PAD,), tl.float32)
    for k in tl.static_range(TOP_K):
        most, top = tl.max(left, 0, return_indices=True)
        chosen, kept = tl.where(rank == k, top, chosen), tl.where(rank == k, most, kept)
        left = tl.where(expert == top, -1.0, left)
    tl.store(choices + token * TOP_K + rank, chosen, rank < TOP_K)
    if weights is not None:
        total = tl.sum(share, 0)
        if RENORMALISE:
            total = tl.sum(kept, 0) + 0 * total  # a NaN must still show
        tl.store(weights + token * TOP_K + rank, kept / total, rank < TOP_K)
