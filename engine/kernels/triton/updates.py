"""Triton kernels for the optimisers: each reads a tensor's operands once, works in fp32 and writes them back rounded.

A launch steps any number of tensors of one shape, and gives each the bits that it would get alone.
Triton's compiler evaluates annotations, and accepts only its own types there.
"""

import triton
import triton.language as tl

# A tensor's row of the table: five addresses, a seed for the weight and for each moment, the step's number, whether
# the moments hold garbage, and as the bits of fp32 values the gradient's factor and two numbers of the rule's.
_WEIGHT, _MIRROR, _GRAD, _MOMENTS, _SEEDS, _STEP, _FRESH, _FACTOR, _NUMBERS, FIELDS = map(
    tl.constexpr, (0, 1, 2, 3, 5, 8, 9, 10, 11, 13)
)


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


@triton.jit
def _pointer(field: tl.tensor, TYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(field).to(tl.pointer_type(TYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _number(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _weights(
    own: tl.tensor,
    place: tl.tensor,
    inside: tl.tensor,
    WEIGHT: tl.constexpr,
    MIRROR: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """Master weights start as their mirror."""
    values = _read(_pointer(own + _WEIGHT, WEIGHT, ALIGNED) + place, inside)
    if MIRROR is not None:  # noqa: SIM102
        if tl.load(own + _STEP) == 1:
            values = _read(_pointer(own + _MIRROR, MIRROR, ALIGNED) + place, inside)
    return values


@triton.jit
def _moment(source: tl.tensor, inside: tl.tensor, own: tl.tensor) -> tl.tensor:
    return tl.where(tl.load(own + _FRESH) == 0, _read(source, inside), 0.0)


@triton.jit
def _write_weights(
    own: tl.tensor,
    values: tl.tensor,
    place: tl.tensor,
    inside: tl.tensor,
    first: tl.tensor,
    WEIGHT: tl.constexpr,
    MIRROR: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    tl.debug_barrier()  # a value may be read by one thread and overwritten by another
    _write(_pointer(own + _WEIGHT, WEIGHT, ALIGNED) + place, values, inside, tl.load(own + _SEEDS), first + place)
    if MIRROR is not None:
        tl.store(_pointer(own + _MIRROR, MIRROR, ALIGNED) + place, values.to(MIRROR), inside)


@triton.jit(do_not_specialize=["first"])
def adamw_kernel(
    table: tl.tensor,
    size: tl.tensor,
    first: tl.tensor,
    kept: tl.tensor,
    mean_rate: tl.tensor,
    square_rate: tl.tensor,
    eps: tl.tensor,
    WEIGHT: tl.constexpr,
    MIRROR: tl.constexpr,
    GRAD: tl.constexpr,
    MOMENT: tl.constexpr,
    ALIGNED: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`first` is the number, in the whole tensor, of the first element given. The rates are one minus the betas.

    A tensor's two numbers are its step's size and the correction of its second moment.
    """
    own, place = table + tl.program_id(1) * FIELDS, tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    mean, square = (
        _pointer(own + _MOMENTS, MOMENT, ALIGNED) + place,
        _pointer(own + _MOMENTS + 1, MOMENT, ALIGNED) + place,
    )
    inside = place < size
    g = _read(_pointer(own + _GRAD, GRAD, ALIGNED) + place, inside) * _number(own + _FACTOR)
    m, v = _moment(mean, inside, own), _moment(square, inside, own)
    m += mean_rate * (g - m)
    v += square_rate * (g * g - v)
    w = _weights(own, place, inside, WEIGHT, MIRROR, ALIGNED) * kept
    w -= _number(own + _NUMBERS) * m / (tl.sqrt_rn(v) * _number(own + _NUMBERS + 1) + eps)
    _write_weights(own, w, place, inside, first, WEIGHT, MIRROR, ALIGNED)
    _write(mean, m, inside, tl.load(own + _SEEDS + 1), first + place)
    _write(square, v, inside, tl.load(own + _SEEDS + 2), first + place)


# Adafactor keeps sums in `sums`, a row for each tensor: three totals, two sums for each band of `HEIGHT` rows,
# one for each row, and from `by_column` one for each column of each band. A vector is a matrix of one row.
_WEIGHT_TOTAL, _DIRECTION_TOTAL, _ROW_MEAN, TOTALS = map(tl.constexpr, range(4))


@triton.jit(do_not_specialize=["first_band"])
def statistics_kernel(
    table: tl.tensor,
    sums: tl.tensor,
    stride: tl.tensor,
    by_column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    first_band: tl.tensor,
    WEIGHT: tl.constexpr,
    MIRROR: tl.constexpr,
    GRAD: tl.constexpr,
    MOMENT: tl.constexpr,
    ALIGNED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One band's squared gradient by row and by column, and its squared weights. The table starts at `first_band`."""
    own, sums = table + tl.program_id(1) * FIELDS, sums + tl.program_id(1).to(tl.int64) * stride
    band, given = (
        first_band + tl.program_id(0).to(tl.int64),
        tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT),
    )
    row, grad, factor = given + first_band * HEIGHT, _pointer(own + _GRAD, GRAD, ALIGNED), _number(own + _FACTOR)
    squares, weights = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, columns, WIDTH):
        column = start + tl.arange(0, WIDTH)
        place, inside = given[:, None] * columns + column[None, :], (row < rows)[:, None] & (column < columns)[None, :]
        g, w = _read(grad + place, inside) * factor, _weights(own, place, inside, WEIGHT, MIRROR, ALIGNED)
        squares += g * g
        weights += w * w
        tl.store(sums + by_column + band * columns + column, tl.sum(g * g, 0), column < columns)
    tl.store(sums + TOTALS + band, tl.sum(tl.sum(weights, 1), 0))
    tl.store(sums + TOTALS + 2 * tl.cdiv(rows, HEIGHT) + row, tl.sum(squares, 1), row < rows)


@triton.jit
def _moved(moment: tl.tensor, mean: tl.tensor, inside: tl.tensor, own: tl.tensor) -> tl.tensor:
    value = _moment(moment, inside, own)
    value += _number(own + _NUMBERS) * (mean - value)
    tl.debug_barrier()
    tl.store(moment, value, inside)
    return value


@triton.jit
def moments_kernel(
    table: tl.tensor,
    sums: tl.tensor,
    stride: tl.tensor,
    by_column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    least: tl.tensor,
    MATRIX: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Moves some columns' variances by the first of a tensor's numbers; in a matrix's last program, the rows'."""
    own, sums = table + tl.program_id(1) * FIELDS, sums + tl.program_id(1).to(tl.int64) * stride
    bands = tl.cdiv(rows, HEIGHT)
    if tl.program_id(0) * WIDTH < columns:
        column, total = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), tl.zeros((HEIGHT, WIDTH), tl.float32)
        for start in range(0, bands, HEIGHT):
            band = (start + tl.arange(0, HEIGHT)[:, None]).to(tl.int64)
            total += _read(
                sums + by_column + band * columns + column[None, :], (band < bands) & (column < columns)[None, :]
            )
        _moved(_pointer(own + _MOMENTS + 1, tl.float32, False) + column, tl.sum(total, 0) / rows, column < columns, own)
    elif MATRIX:
        variances = tl.zeros((HEIGHT * WIDTH,), tl.float32)
        for start in range(0, rows, HEIGHT * WIDTH):
            row = start + tl.arange(0, HEIGHT * WIDTH)
            mean = _read(sums + TOTALS + 2 * bands + row, row < rows) / columns
            variances += _moved(_pointer(own + _MOMENTS, tl.float32, False) + row, mean, row < rows, own)
        tl.store(sums + _ROW_MEAN, tl.maximum(tl.sum(variances, 0) / rows, least))


@triton.jit
def totals_kernel(sums: tl.tensor, stride: tl.tensor, bands: tl.tensor, STEP: tl.constexpr) -> None:
    """Adds up the bands' squared weights, or in the second program their squared directions."""
    sums, total = sums + tl.program_id(1).to(tl.int64) * stride, tl.zeros((STEP,), tl.float32)
    for start in range(0, bands, STEP):
        band = start + tl.arange(0, STEP)
        total += _read(sums + TOTALS + tl.program_id(0) * bands + band, band < bands)
    tl.store(sums + tl.program_id(0), tl.sum(total, 0))


@triton.jit(do_not_specialize=["first_band"])
def adafactor_kernel(
    table: tl.tensor,
    sums: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    first_band: tl.tensor,
    least_variance: tl.tensor,
    least_scale: tl.tensor,
    per_element: tl.tensor,
    threshold: tl.tensor,
    kept: tl.tensor,
    STEPS: tl.constexpr,
    MATRIX: tl.constexpr,
    WEIGHT: tl.constexpr,
    MIRROR: tl.constexpr,
    GRAD: tl.constexpr,
    MOMENT: tl.constexpr,
    ALIGNED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Sums a band's squared direction, or `STEPS` it by a size that the totals and the tensor's second number give."""
    own, sums = table + tl.program_id(1) * FIELDS, sums + tl.program_id(1).to(tl.int64) * stride
    given, shares = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None], 1.0
    row, grad, factor = given + first_band * HEIGHT, _pointer(own + _GRAD, GRAD, ALIGNED), _number(own + _FACTOR)
    if MATRIX:
        shares = tl.load(_pointer(own + _MOMENTS, MOMENT, False) + row, row < rows, 1.0) / tl.load(sums + _ROW_MEAN)
    if STEPS:
        scale = tl.maximum(tl.sqrt_rn(tl.load(sums + _WEIGHT_TOTAL) * per_element), least_scale)
        size = tl.sqrt_rn(tl.load(sums + _DIRECTION_TOTAL) * per_element)
        alpha = scale * _number(own + _NUMBERS + 1) / tl.maximum(size / threshold, 1.0)
    variances, squares = _pointer(own + _MOMENTS + 1, MOMENT, False), tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, columns, WIDTH):
        column = start + tl.arange(0, WIDTH)[None, :]
        place, inside = given * columns + column, (row < rows) & (column < columns)
        variance = shares * tl.load(variances + column, column < columns, 1.0)
        direction = _read(grad + place, inside) * factor / tl.sqrt_rn(tl.maximum(variance, least_variance))
        if STEPS:
            w = _weights(own, place, inside, WEIGHT, MIRROR, ALIGNED) * kept - alpha * direction
            _write_weights(own, w, place, inside, first_band.to(tl.int64) * HEIGHT * columns, WEIGHT, MIRROR, ALIGNED)
        else:
            squares += direction * direction
    if not STEPS:
        tl.store(sums + TOTALS + tl.cdiv(rows, HEIGHT) + first_band + tl.program_id(0), tl.sum(tl.sum(squares, 1), 0))
