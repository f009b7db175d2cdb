"""A format's kernels for a few inputs, where reading the weights is the whole cost.

Turning each weight into a float takes longer than fetching it. So where rounding is allowed, each 32 (or 16) inputs
become 16-bit integers with a scale of their own, and meet the weights' levels in integer dot products. An input is
then off by at most 2 ** -16 of its group's largest, where bf16 is off by up to 2 ** -8 of the input itself.
"""

from collections.abc import Sequence
from functools import cache, partial

from pagemoe.kernels.cpu import native
from pagemoe.kernels.cpu.decoding import Decoded, decode, over_row, row_of, sample
from pagemoe.kernels.cpu.simd import CACHE_LINE, PairSums, Target, Value, concat, host
from pagemoe.quant import codes
from pagemoe.quant.formats import Format

STREAMS = 4  # rows read at once; one stream alone leaves the memory bus half idle
ROUNDED_BYTES = 3  # for each column of a rounded input: two for its level, then room for scales and for sums
_PREFETCH_BYTES = 1024
_TINY = 27 << 23  # the bits of 2 ** -100, whose inverse stays finite when it is scaled


def magnitudes(values: Value) -> Value:
    """Bits that order as the sizes do, with NaN above all."""
    return values.view("i32") & 0x7FFFFFFF


def scale_for(largest: Value) -> tuple[Value, Value]:
    """The size of a level, and its inverse, given `magnitudes`. An input that is not finite spoils its products."""
    size = largest.maximum(_TINY).view("f32")
    return size * (1 / 32767), size.code.constant(32767, "f32") / size


def to_levels(values: Value, inverse: Value) -> Value:
    """As `i32`. Adding 1.5 * 2 ** 23 leaves the nearest integer in a float's low bits."""
    return values.fma(inverse, 1.5 * 2**23).view("i32") - 0x4B400000


def widened(levels: Value) -> tuple[Value, Value]:
    """The even bytes and the odd bytes, as `i16`. That takes no shuffle."""
    words = levels.view(f"{levels.dtype[0]}16")
    return (words << 8 >> 8).view("i16"), (words >> 8).view("i16")


def _vectors(decoded: Decoded, target: Target) -> list[tuple[Value, Sequence[int]]]:
    width = target.vector_bytes
    return [
        (levels[start : start + width], columns[start : start + width])
        for levels, columns in decoded.levels
        for start in range(0, len(levels), width)
    ]


def _step_vectors(format: Format, target: Target) -> int:
    """With AVX2 a 4-bit product is bound by arithmetic, and a longer step shares the work on its scales."""
    return 2 if target.vector_bytes == 32 and format.unit.columns == codes.GROUP and format.unit.nbytes <= 20 else 1


def _places(rounded: Value, columns: Value, column: Value, span: int) -> tuple[Value, Value, Value]:
    """Of a rounded input's levels, scales and sums."""
    scales = rounded + columns * 2 + column // span * 4
    return rounded + column * 2, scales, scales + columns // 2


def _round(format: Format, source: Value, columns: Value, rounded: Value) -> None:
    """Levels are stored in the order in which `_integer_step` meets their weights."""
    code = source.code

    def step(column: Value, units: int) -> None:
        decoded = sample(format, code.target, units)
        levels_at, scales_at, sums_at = _places(rounded, columns, column, decoded.span)
        groups = []
        for number, values in enumerate((source + column * 4).load("f32", decoded.columns).split(decoded.span)):
            scale, inverse = scale_for(magnitudes(values).fold(Value.maximum))
            levels = to_levels(values, inverse)
            groups.append(levels.to("i16"))
            (scales_at + 4 * number).store(scale)
            if decoded.offsets is not None:
                (sums_at + 4 * number).store(levels.sum().to("f32") * scale)
        order = [c for _, own in _vectors(decoded, code.target) for c in (*own[::2], *own[1::2])]
        levels_at.store(concat(groups)[order])

    over_row(format, code.constant(0, "i64"), columns, step, vectors=_step_vectors(format, code.target))


def _integer_step(decoded: Decoded, total: Value, rounded: Value, columns: Value, column: Value) -> Value:
    target, span = total.code.target, decoded.span
    levels_at, scales_at, sums_at = _places(rounded, columns, column, span)
    pairs, groups = PairSums(target), decoded.columns // span
    sums: dict[tuple[int, ...], Value] = {}  # by the group of each lane
    for levels, own in _vectors(decoded, target):
        lanes = tuple(c // span for c in own[::4])
        if any(c // span != lanes[byte // 4] for byte, c in enumerate(own)):
            raise ValueError("four neighbouring levels do not share a scale")
        for half in widened(levels):
            sums[lanes] = pairs.add(sums.get(lanes), half, levels_at.load("i16", len(half)))
            levels_at += 2 * len(half)
    scales = scales_at.load("f32", groups)
    scales = scales if decoded.scales is None else scales * decoded.scales
    for lanes, found in sums.items():
        total = pairs.finish(found).padded(len(total)).fma(scales[lanes].padded(len(total)), total)
    if decoded.offsets is not None:
        for part in (decoded.offsets * sums_at.load("f32", groups)).split(len(total)):
            total += part.padded(len(total))
    return total


def _float_step(decoded: Decoded, total: Value, x: Value, column: Value) -> Value:
    for number, weights in enumerate(decoded.floats()):
        total = weights.fma((x + column * 4 + 64 * number).load("f32", 16), total)
    return total


def _dot(
    format: Format, rounds: bool, job: Value, first: Value, last: Value, run: Value, stop: Value, *ends: Value
) -> None:
    """Rows `first` to `last`, and those a `run`, two and three further on, short of `stop`.

    `ends` is an input and an output, or two of each. A result depends on its own row and input alone.
    """
    code, columns, inputs, outputs = job.code, job.field(codes.COLUMNS), ends[::2], ends[1::2]
    zero = code.constant(0, "f32", code.target.vector_bytes // 4 if rounds else 16)

    def multiply(number: Value) -> None:
        rows = [row_of(format, job, (number + run * stream).minimum(stop - 1)) for stream in range(STREAMS)]

        def step(column: Value, units: int, *totals: Value) -> list[Value]:
            found, before = [], iter(totals)
            for row in rows:
                at = row.data + column // format.unit.columns * format.unit.nbytes
                for line in range(0, units * format.unit.nbytes, CACHE_LINE):
                    (at + (line + _PREFETCH_BYTES)).prefetch()
                decoded = decode(format, row, column, units)
                for x in inputs:
                    total = next(before)
                    found.append(
                        _integer_step(decoded, total, x, columns, column)
                        if rounds
                        else _float_step(decoded, total, x, column)
                    )
            return found

        zeros, start = [zero] * (STREAMS * len(inputs)), code.constant(0, "i64")
        if rounds:
            totals = iter(over_row(format, start, columns, step, zeros, vectors=_step_vectors(format, code.target)))
        else:
            totals = iter(code.loop(0, columns, format.unit.columns, lambda at, *rest: step(at, 1, *rest), zeros))
        for row in rows:
            scale = decode(format, row, start, 1).row_scale
            for output in outputs:
                total = next(totals).sum()
                (output + row.number * 4).store(total if scale is None else total * scale)

    code.loop(first, last, 1, multiply)


def _read(format: Format, job: Value, number: Value, kind: Value, target: Value) -> None:
    """Dequantise a row into the floating `kind`."""
    code, row, columns = job.code, row_of(format, job, number), job.field(codes.COLUMNS)
    scale = decode(format, row, code.constant(0, "i64"), 1).row_scale

    def step(dtype: str, column: Value) -> None:
        size = 4 if dtype == "f32" else 2
        for part, weights in enumerate(decode(format, row, column, 1).floats()):
            (target + (column + 16 * part) * size).store_floats(weights if scale is None else weights * scale, dtype)

    for known, dtype in codes.FLOAT_NAMES.items():
        with code.when(kind.equals(known)):
            code.loop(0, columns, format.unit.columns, partial(step, dtype))


def functions(format: Format, rounds: bool) -> native.Functions:
    dot = partial(_dot, format, rounds)
    found: native.Functions = {"dot": (dot, 7), "dot_pair": (dot, 9), "read": (partial(_read, format), 4)}
    return {**found, "round": (partial(_round, format), 3)} if rounds else found


@cache
def has_integer_levels(format: Format) -> bool:
    return not sample(format, host()).levels[0][0].is_float


@cache
def kernels(format: Format, rounds: bool) -> tuple[int, ...]:
    """A job's fields from `ROUND` to `READ`. Only a format with integer levels `rounds`."""
    found = native.compile_functions(functions(format, rounds))
    return tuple(found.get(name, 0) for name in ("round", "dot", "dot_pair", "read"))
