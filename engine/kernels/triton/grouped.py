"""Triton kernels that multiply for a whole wave of experts at once, reading and writing pages in their slots.

A program finds its work in one *entry* of a table. Tiles have one size whatever the wave, start at an expert's
first row, and are summed in a fixed order with no atomics. An expert's result therefore has the same bits in any wave.

Triton's compiler evaluates annotations, and accepts only its own types there.
"""

import triton
import triton.language as tl

from pagemoe.kernels.triton.formats import decode

# An entry: where its rows start among the layer's sorted assignments and in the wave's scratch, and their number;
# how many bytes its three pages lie past those of the wave's first expert; whether its gradient holds garbage.
SORTED, ROW, COUNT, WEIGHTS, ADAPTERS, GRADIENT, FRESH, EXPERT = map(tl.constexpr, range(8))
FIELDS = tl.constexpr(8)
PLAIN, GATE, GATE_GRADIENT = map(tl.constexpr, range(3))  # how a projection ends
_RANK_STEP = tl.constexpr(16)


@triton.jit
def _in_slot(first: tl.tensor, distance: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(first + distance // (first.dtype.element_ty.primitive_bitwidth // 8), ALIGNMENT)


@triton.jit
def _rows(entry: tl.tensor, index: tl.tensor, number: tl.tensor) -> tl.tensor:
    """The rows of a tensor that these rows of the entry are: through `index`, or else in scratch."""
    if index is not None:  # noqa: SIM108
        rows = tl.load(index + tl.load(entry + SORTED) + number)
    else:
        rows = tl.load(entry + ROW) + number
    return rows


@triton.jit
def _place(
    output: tl.tensor, inner: tl.tensor, outputs: tl.tensor, inputs: tl.tensor, FLIPPED: tl.constexpr
) -> tl.tensor:
    """Offsets `[inner, output]` in a matrix that is stored `[outputs, inputs]`, or the other way if `FLIPPED`."""
    if FLIPPED:  # noqa: SIM108
        place = inner[:, None] * outputs + output[None, :]
    else:
        place = inner[:, None] + output[None, :] * inputs
    return place


@triton.jit
def project_kernel(
    table: tl.tensor,
    x: tl.tensor,
    x_index: tl.tensor,
    y: tl.tensor,
    y_index: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    extra: tl.tensor,
    bias: tl.tensor,
    low: tl.tensor,
    adapter: tl.tensor,
    gate_up: tl.tensor,
    assignments: tl.tensor,
    factors: tl.tensor,
    dots: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    rank: tl.tensor,
    alpha: tl.tensor,
    PAGE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    FLIPPED: tl.constexpr,
    ADAPTER_FLIPPED: tl.constexpr,
    KIND: tl.constexpr,
    MAJOR: tl.constexpr,
    MINOR: tl.constexpr,
    ENDING: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One tile of `p = alpha * (x @ weight.T + low @ adapter.T + bias)`, and then by `ENDING`:

    PLAIN stores `p` in `y`. GATE stores `silu(gate) * up`, where `p` is both side by side.
    GATE_GRADIENT takes `p` for the gradient of that product, before each row's factor. It replaces `gate_up` by
    its gradient, stores the product times the factor in `y`, and this tile's part of the factor's gradient in `dots`.
    """
    across = tl.cdiv(outputs, WIDTH)
    entry, tile = table + tl.program_id(0) // across * FIELDS, tl.program_id(0) % across
    count = tl.load(entry + COUNT)
    real = tl.arange(0, HEIGHT) < count
    number = tl.minimum(tl.arange(0, HEIGHT), count - 1)  # rows past the end repeat the last, and are never stored
    column = tile * WIDTH + tl.arange(0, WIDTH)
    wanted = column < outputs
    output = column
    if ENDING == GATE:  # each gate beside its up, so that one thread holds both
        output = column // 2 + column % 2 * (outputs // 2)
    dtype: tl.constexpr = x.dtype.element_ty
    distance = tl.load(entry + PAGE)
    matrix = _in_slot(weight, distance, ALIGNMENT)
    starts = x + _rows(entry, x_index, number)[:, None] * inputs

    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, inputs, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        inside = (inner < inputs)[:, None] & wanted[None, :]
        if KIND == "dense":
            right = tl.load(matrix + _place(output, inner, outputs, inputs, FLIPPED), inside, 0.0)
        else:
            if FLIPPED:
                at_row, at_column, width = inner[:, None], output[None, :], outputs
            else:
                at_row, at_column, width = output[None, :], inner[:, None], inputs
            own_scales, own_extra = _in_slot(scales, distance, 1), _in_slot(extra, distance, 1)
            right = decode(matrix, own_scales, own_extra, at_row, at_column, inside, width, KIND, MAJOR, MINOR)
        left = tl.load(starts + inner[None, :], (inner < inputs)[None, :], 0.0)
        total = tl.dot(left, right.to(dtype), total, input_precision="ieee")
    if low is not None:
        lows = low + _rows(entry, None, number)[:, None] * rank
        ups = _in_slot(adapter, tl.load(entry + ADAPTERS), 16)
        for first in tl.range(0, rank, _RANK_STEP, num_stages=1):
            ranks = first + tl.arange(0, _RANK_STEP)
            used = (ranks < rank)[:, None] & wanted[None, :]
            ups_tile = tl.load(ups + _place(output, ranks, outputs, rank, ADAPTER_FLIPPED), used, 0.0)
            lows_tile = tl.load(lows + ranks[None, :], (ranks < rank)[None, :], 0.0)
            total = tl.dot(lows_tile, ups_tile.to(dtype), total, input_precision="ieee")
    if bias is not None:
        total += tl.load(_in_slot(bias, distance, 1) + output, wanted, 0.0).to(tl.float32)[None, :]
    total *= alpha

    rows, stored = _rows(entry, y_index, number)[:, None], real[:, None] & wanted[None, :]
    if ENDING == GATE:
        gate, up = tl.split(tl.reshape(total, (HEIGHT, WIDTH // 2, 2)))
        half = tile * (WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :]
        product = (gate * tl.sigmoid(gate) * up).to(dtype)
        tl.store(y + rows * (outputs // 2) + half, product, real[:, None] & (half < outputs // 2))
    elif ENDING == GATE_GRADIENT:
        gates = gate_up + rows * (2 * outputs) + column[None, :]
        gate, up = tl.load(gates, stored, 0.0).to(tl.float32), tl.load(gates + outputs, stored, 0.0).to(tl.float32)
        own = _rows(entry, assignments, number)
        factor, share = tl.load(factors + own).to(tl.float32)[:, None], tl.sigmoid(gate)
        soft = gate * share
        tl.store(dots + own * across + tile, tl.sum(total * soft * up, 1), real)
        tl.store(y + rows * outputs + column[None, :], (soft * up * factor).to(dtype), stored)
        total *= factor
        d_gate = total * up * (share + soft * (1 - share))
        tl.debug_barrier()  # a value may be read by one thread and overwritten by another
        tl.store(gates, d_gate.to(dtype), stored)
        tl.store(gates + outputs, (total * soft).to(dtype), stored)
    else:
        tl.store(y + rows * outputs + column[None, :], total.to(dtype), stored)


@triton.jit
def outer_kernel(
    table: tl.tensor,
    left: tl.tensor,
    left_index: tl.tensor,
    right: tl.tensor,
    right_index: tl.tensor,
    gradient: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One tile of `gradient += left.T @ right`, over all the rows of one expert."""
    entry, across = table + tl.program_id(1) * FIELDS, tl.cdiv(width, WIDTH)
    row = tl.program_id(0) // across * HEIGHT + tl.arange(0, HEIGHT)
    column = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)
    count = tl.load(entry + COUNT).to(tl.int32)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, count, DEPTH):
        number = start + tl.arange(0, DEPTH)
        real, number = (number < count)[:, None], tl.minimum(number, count - 1)
        lefts = left + _rows(entry, left_index, number)[:, None] * height + row[None, :]
        rights = right + _rows(entry, right_index, number)[:, None] * width + column[None, :]
        a, b = (
            tl.load(lefts, real & (row < height)[None, :], 0.0),
            tl.load(rights, real & (column < width)[None, :], 0.0),
        )
        total = tl.dot(tl.trans(a), b, total, input_precision="ieee")
    target = _in_slot(gradient, tl.load(entry + GRADIENT), 16) + row[:, None] * width + column[None, :]
    inside = (row < height)[:, None] & (column < width)[None, :]
    if tl.load(entry + FRESH) == 0:
        total += tl.load(target, inside, 0.0).to(tl.float32)
    tl.store(target, total.to(gradient.dtype.element_ty), inside)


@triton.jit
def squares_kernel(
    table: tl.tensor, gradient: tl.tensor, parts: tl.tensor, size: tl.tensor, PARTS: tl.constexpr, STEP: tl.constexpr
) -> None:
    """Adds one part of a gradient tensor's squared norm to `parts[expert, part]`."""
    entry, part = table + tl.program_id(1) * FIELDS, tl.program_id(0)
    values = _in_slot(gradient, tl.load(entry + GRADIENT), 16)
    total = tl.zeros((STEP,), tl.float32)
    for start in range(part * STEP, size, PARTS * STEP):
        place = start + tl.arange(0, STEP)
        value = tl.load(values + place, place < size, 0.0).to(tl.float32)
        total += value * value
    target = parts + tl.load(entry + EXPERT) * PARTS + part
    before = tl.load(target)
    tl.debug_barrier()
    tl.store(target, before + tl.sum(total))
