"""What a format's one decode function is given and returns. Every CPU kernel of that format is made from it."""

import importlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pagemoe.kernels.cpu import native
from pagemoe.kernels.cpu.simd import Target, Value, concat
from pagemoe.quant import codes
from pagemoe.quant.formats import Format


class Row(NamedTuple):
    """Where a matrix's row starts in each of the format's tensors."""

    number: Value
    data: Value
    scales: Value
    extra: Value


class Decoded(NamedTuple):
    """Some units of a row. A weight is `(level * scale + offset) * row_scale`, less the parts that are None.

    Levels are vectors of `u8`, `i8` or `f32`, each with the columns of its lanes, in whatever order is cheapest.
    Vectors of bytes have 16, 32, 64 or more lanes, and each aligned four must share a scale.
    """

    levels: Sequence[tuple[Value, Sequence[int]]]
    scales: Value | None = None  # f32: a lane for each 32 columns, or for each 16
    offsets: Value | None = None  # laid out as the scales
    row_scale: Value | None = None  # an f32 scalar, the same for the whole row

    @property
    def columns(self) -> int:
        return sum(len(columns) for _, columns in self.levels)

    @property
    def span(self) -> int:
        """The columns that share a scale."""
        return codes.GROUP if self.scales is None else self.columns // len(self.scales)

    def in_order(self) -> Value:
        places = [column for _, columns in self.levels for column in columns]
        return concat([levels for levels, _ in self.levels])[sorted(range(len(places)), key=places.__getitem__)]

    def floats(self) -> list[Value]:
        """The weights in order, 16 to a vector, before the row's scale."""
        found = []
        for number, levels in enumerate(self.in_order().split(16)):
            group, weights = 16 * number // self.span, (levels if levels.is_float else levels.to("i32").to("f32"))
            if self.scales is not None:
                scale = self.scales[group]
                weights = weights * scale if self.offsets is None else weights.fma(scale, self.offsets[group])
            found.append(weights)
        return found


Decoder = Callable[[Format, Row, Value, int], Decoded]


def decode(format: Format, row: Row, column: Value, units: int) -> Decoded:
    module, _, name = str(format.cpu_decoder).rpartition(".")
    decoder: Decoder = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    return decoder(format, row, column // format.unit.columns, units)


def row_of(format: Format, job: Value, number: Value) -> Row:
    data = job.field(codes.DATA)
    return Row(
        number,
        data + number * job.field(codes.ROW_BYTES),
        job.field(codes.SCALES) + number // format.block[0] * job.field(codes.SCALE_ROW_BYTES),
        data + job.field(codes.EXTRA) + number // job.field(codes.EXTRA_ROWS) * job.field(codes.EXTRA_ROW_BYTES),
    )


def sample(format: Format, target: Target, units: int = 1) -> Decoded:
    """What the format decodes to, from a function that is never compiled. Only its shapes and types mean anything."""
    anywhere = native.scrap(target)
    return decode(format, Row(anywhere, anywhere, anywhere, anywhere), anywhere, units)


def over_row(
    format: Format,
    start: Value,
    stop: Value,
    body: Callable[..., Sequence[Value] | None],
    carried: Sequence[Value] = (),
    *,
    vectors: int = 1,
) -> list[Value]:
    """`carried = body(column, units, *carried)`: as many units as fill `vectors` with nibbles, then one at a time."""
    code, width = start.code, format.unit.columns
    units = max(1, 2 * vectors * code.target.vector_bytes // width)
    whole = stop - (stop - start) % (units * width)
    carried = code.loop(start, whole, units * width, lambda at, *rest: body(at, units, *rest), carried)
    return carried if units == 1 else code.loop(whole, stop, width, lambda at, *rest: body(at, 1, *rest), carried)
