"""Triton kernels for the optimisers: each reads a tensor's operands once, works in fp32 and writes them back rounded.

Triton's compiler evaluates annotations, and accepts only its own types there.
"""

import triton
import triton.language as tl


@triton.jit
def _mixed(bits: tl.tensor) -> tl.tensor:
    """MurmurHash3's finaliser: each bit of the result depends on every bit given."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _write(target: tl.tensor, value: tl.tensor, inside: tl.tensor, seed: tl.tensor, number: tl.tensor) -> None:
    """bf16 is rounded stochastically. The noise depends on the seed and the element's number, not on the launch."""
    if target.dtype.element_ty == tl.bfloat16:
        noise = _mixed(_mixed(number.to(tl.uint32)) + seed.to(tl.uint32)) >> 16
        # The sum would carry a GPU's NaN, whose bits are all set, over into a zero.
        bits = tl.where(value == value, value.to(tl.uint32, bitcast=True) + noise, 0x7FC00000)
        tl.store(target, (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True), inside)
    else:
        tl.store(target, value.to(target.dtype.element_ty), inside)


@triton.jit
def _read(source: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(source, inside, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["first", "weight_seed", "mean_seed", "square_seed"])
def adamw_kernel(
    weight: tl.tensor,
    mirror: tl.tensor,
    grad: tl.tensor,
    mean: tl.tensor,
    square: tl.tensor,
    size: tl.tensor,
    first: tl.tensor,
    weight_seed: tl.tensor,
    mean_seed: tl.tensor,
    square_seed: tl.tensor,
    factor: tl.tensor,
    kept: tl.tensor,
    mean_rate: tl.tensor,
    square_rate: tl.tensor,
    step_size: tl.tensor,
    correction: tl.tensor,
    eps: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    """`first` is the number, in the whole tensor, of the first element given. The rates are one minus the betas."""
    place = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    inside = place < size
    g, m, v = _read(grad + place, inside) * factor, _read(mean + place, inside), _read(square + place, inside)
    m += mean_rate * (g - m)
    v += square_rate * (g * g - v)
    w = _read(weight + place, inside) * kept - step_size * m / (tl.sqrt_rn(v) * correction + eps)
    tl.debug_barrier()  # a value may be read by one thread and overwritten by another
    _write(weight + place, w, inside, weight_seed, first + place)
    _write(mean + place, m, inside, mean_seed, first + place)
    _write(square + place, v, inside, square_seed, first + place)
    if mirror is not None:
        tl.store(mirror + place, w.to(mirror.dtype.element_ty), inside)


@triton.jit
def statistics_kernel(
    weight: tl.tensor,
    grad: tl.tensor,
    row_sums: tl.tensor,
    column_sums: tl.tensor,
    weight_sums: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    factor: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Adafactor's sums over one band of rows: the squared gradient by row and by column, and the squared weights."""
    band = tl.program_id(0).to(tl.int64)
    row = band * HEIGHT + tl.arange(0, HEIGHT)
    squares, weights = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, columns, WIDTH):
        column = start + tl.arange(0, WIDTH)
        place, inside = row[:, None] * columns + column[None, :], (row < rows)[:, None] & (column < columns)[None, :]
        g, w = _read(grad + place, inside) * factor, _read(weight + place, inside)
        squares += g * g
        weights += w * w
        tl.store(column_sums + band * columns + column, tl.sum(g * g, 0), column < columns)
    tl.store(row_sums + row, tl.sum(squares, 1), row < rows)
    tl.store(weight_sums + row, tl.sum(weights, 1), row < rows)


@triton.jit(do_not_specialize=["first", "seed"])
def adafactor_kernel(
    grad: tl.tensor,
    row_shares: tl.tensor,
    column_variances: tl.tensor,
    direction_sums: tl.tensor,
    weight: tl.tensor,
    mirror: tl.tensor,
    totals: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    seed: tl.tensor,
    factor: tl.tensor,
    least_variance: tl.tensor,
    least_scale: tl.tensor,
    per_element: tl.tensor,
    rate: tl.tensor,
    threshold: tl.tensor,
    kept: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Without `weight`, sums each row's squared direction. With it, steps a band, by a size that `totals` gives:
    the whole tensor's sums of squared weights and of squared directions. The host never reads them.
    """
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    shares = tl.load(row_shares + row, row < rows, 1.0)[:, None]
    squares = tl.zeros((HEIGHT, WIDTH), tl.float32)
    if weight is not None:
        scale = tl.maximum(tl.sqrt_rn(tl.load(totals) * per_element), least_scale)
        alpha = scale * rate / tl.maximum(tl.sqrt_rn(tl.load(totals + 1) * per_element) / threshold, 1.0)
    for start in range(0, columns, WIDTH):
        column = start + tl.arange(0, WIDTH)
        place, inside = row[:, None] * columns + column[None, :], (row < rows)[:, None] & (column < columns)[None, :]
        variance = shares * tl.load(column_variances + column, column < columns, 1.0)[None, :]
        direction = _read(grad + place, inside) * factor / tl.sqrt_rn(tl.maximum(variance, least_variance))
        if weight is None:
            squares += direction * direction
        else:
            w = _read(weight + place, inside) * kept - alpha * direction
            tl.debug_barrier()
            _write(weight + place, w, inside, seed, first + place)
            if mirror is not None:
                tl.store(mirror + place, w.to(mirror.dtype.element_ty), inside)
    if weight is None:
        tl.store(direction_sums + row, tl.sum(squares, 1), row < rows)
