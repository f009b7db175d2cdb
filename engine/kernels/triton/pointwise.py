"""Triton kernels for a decoder's norms, activations and routers, with one token for each sequence.

Sums are in fp32. A `PAD` is the power of two that holds a size.
"""

import math
from typing import Any

import triton
import triton.language as tl

from pagemoe.kernels.projection import Activation

_LARGE = tl.constexpr(1e37)  # scores stay within this, below which come those that are left out, and then those taken


def activation_constants(activation: Activation | None) -> dict[str, Any]:
    if activation is None:
        return activation_constants(Activation()) | {"CURVE": "NONE"}
    limit = None if math.isinf(activation.limit) else float(activation.limit)
    names = {"CURVE": activation.curve.name, "GATING": activation.gating.name}
    return names | {"SLOPE": float(activation.slope), "LIMIT": limit, "SHIFT": float(activation.shift)}


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def clamp(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """NaN stays."""
    return tl.where(x > LIMIT, LIMIT, tl.where(x < -LIMIT, -LIMIT, x))


@triton.jit
def activate(
    gate: tl.tensor, up: tl.tensor, CURVE: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr
) -> tl.tensor:
    """What `Activation` computes. `up` may be None."""
    if up is not None:  # noqa: SIM102
        if LIMIT is not None:
            gate, up = tl.where(gate > LIMIT, LIMIT, gate), clamp(up, LIMIT)
    if CURVE == "SWISH":
        gate *= tl.sigmoid(SLOPE * gate)
    elif CURVE == "GELU":
        gate *= 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    elif CURVE == "GELU_TANH":
        gate *= tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    elif CURVE != "NONE":
        gate = tl.where(gate < 0, 0.0, gate)
        if CURVE == "RELU_SQUARED":
            gate *= gate
    if up is not None:
        gate *= up + SHIFT
    return gate


@triton.jit
def activate_kernel(
    gates: tl.tensor,
    ups: tl.tensor,
    y: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    CURVE: tl.constexpr,
    GATING: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    token, at = tl.program_id(0), tl.program_id(1) * STEP + tl.arange(0, STEP)
    gate = tl.load(gates + token * STRIDE + at, at < WIDTH, 0.0).to(tl.float32)
    if GATING == "NONE":
        result = activate(gate, None, CURVE, SLOPE, LIMIT, SHIFT)
    else:
        up = tl.load(ups + token * STRIDE + at, at < WIDTH, 0.0).to(tl.float32)
        result = activate(gate, up, CURVE, SLOPE, LIMIT, SHIFT)
    tl.store(y + token * WIDTH + at, result, at < WIDTH)


@triton.jit
def add_norm_kernel(
    hidden: tl.tensor,
    update: tl.tensor,
    weights: tl.tensor,
    summed: tl.tensor,
    gain: tl.tensor,
    normed: tl.tensor,
    factor: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    GAINS: tl.constexpr,
    PAD: tl.constexpr,
) -> None:
    """`summed` is a row of `hidden` plus `factor` times the sum of its `TERMS` rows of `update`; `normed` its RMSNorm.

    Any tensor may be None. `GAINS` rows in turn share the gain.
    """
    row, at = tl.program_id(0), tl.arange(0, PAD)
    inside = at < WIDTH
    x = tl.zeros((PAD,), tl.float32)
    for term in tl.static_range(TERMS):
        part = tl.load(update + (row * TERMS + term) * WIDTH + at, inside, 0.0).to(tl.float32)
        if weights is not None:
            part *= tl.load(weights + row * TERMS + term)
        x += part
    x *= factor
    if hidden is not None:
        x += tl.load(hidden + row * WIDTH + at, inside, 0.0).to(tl.float32)
    if summed is not None:
        tl.store(summed + row * WIDTH + at, x, inside)
    if normed is not None:
        x *= tl.rsqrt(tl.sum(x * x, 0) / WIDTH + epsilon)
        if gain is not None:
            x *= tl.load(gain + row % GAINS * WIDTH + at, inside, 0.0).to(tl.float32) + offset
        tl.store(normed + row * WIDTH + at, x, inside)


@triton.jit
def _first_best(keys: tl.tensor, number: tl.tensor) -> tl.tensor:
    """Along the last axis: where the largest is, and a tie goes to the lowest number."""
    best = keys == tl.max(keys, 1)[:, None]
    return number == tl.min(tl.where(best, number, 1 << 30), 1)[:, None]


@triton.jit
def route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    factors: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    epsilon: tl.tensor,
    factor: tl.tensor,
    SIGMOID: tl.constexpr,
    RENORMALISE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_PAD: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_PAD: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_RANK: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_K_PAD: tl.constexpr,
) -> None:
    """What `Router` describes, for `GROUPS` groups of `SIZE` experts. `bias`, `factors` and `weights` may be None.

    The choices become addresses, so they are distinct and in range even when the logits are NaN.
    """
    token, rank = tl.program_id(0), tl.arange(0, TOP_K_PAD)
    group, member = tl.arange(0, GROUPS_PAD)[:, None], tl.arange(0, SIZE_PAD)[None, :]
    expert, real = group * SIZE + member, (group < GROUPS) & (member < SIZE)
    logit = tl.load(logits + token * (GROUPS * SIZE) + expert, real, -float("inf")).to(tl.float32)
    if SIGMOID:
        score = tl.sigmoid(logit)
    else:
        score = tl.exp(logit - tl.max(logit))
        score /= tl.sum(score)
    keys = score
    if bias is not None:
        keys += tl.load(bias + expert, real, 0.0).to(tl.float32)
    elif GROUPS == 1:
        keys = logit  # which cannot round to a tie
    keys = tl.where(real, tl.where(keys == keys, clamp(keys, _LARGE), _LARGE), -float("inf"))
    if GROUPS > 1:
        left, worth = keys, tl.zeros((GROUPS_PAD,), tl.float32)
        for _ in tl.static_range(GROUP_RANK):
            worth += tl.max(left, 1)
            left = tl.where(_first_best(left, member), -float("inf"), left)
        others, other = worth[None, :], tl.arange(0, GROUPS_PAD)[None, :]
        ahead = (others > worth[:, None]) | ((others == worth[:, None]) & (other < group))
        keys = tl.where(real & (tl.sum(ahead.to(tl.int32), 1) >= TOP_GROUPS)[:, None], -2 * _LARGE, keys)
    chosen, kept = tl.zeros((TOP_K_PAD,), tl.int32), tl.zeros((TOP_K_PAD,), tl.float32)
    for k in tl.static_range(TOP_K):
        top = tl.min(tl.where(keys == tl.max(keys), expert, 1 << 30))
        taken = real & (expert == top)
        chosen, kept = tl.where(rank == k, top, chosen), tl.where(rank == k, tl.sum(tl.where(taken, score, 0.0)), kept)
        keys = tl.where(taken, -float("inf"), keys)
    tl.store(choices + token * TOP_K + rank, chosen, rank < TOP_K)
    if weights is not None:
        if RENORMALISE:
            kept /= tl.sum(kept, 0) + epsilon
        if factors is not None:
            kept *= tl.load(factors + chosen).to(tl.float32)
        tl.store(weights + token * TOP_K + rank, kept * factor, rank < TOP_K)
