"""The decode functions of dense weights and of the formats in `quant.formats`. See `decoding.Decoded`."""

from pagemoe.kernels.cpu.decoding import Decoded, Row
from pagemoe.kernels.cpu.simd import Value, concat
from pagemoe.quant.codes import FLOAT_NAMES, GROUP
from pagemoe.quant.formats import E2M1, Dense, Format


def dense(format: Dense, row: Row, first: Value, count: int) -> Decoded:
    weights = (row.data + first * format.unit.nbytes).load_floats(FLOAT_NAMES[format.kind], GROUP * count)
    return Decoded([(weights, range(GROUP * count))])


def int8(format: Format, row: Row, first: Value, count: int) -> Decoded:
    levels = (row.data + first * GROUP).load("i8", GROUP * count)
    return Decoded([(levels, range(GROUP * count))], row_scale=row.scales.load("f32"))


def int4(format: Format, row: Row, first: Value, count: int) -> Decoded:
    packed = (row.data + first * 16).load("u8", 16 * count)
    both = (row.scales + first * 4).load("u32", count)  # two bf16: the scale, then the offset
    low = [GROUP * group + byte for group in range(count) for byte in range(16)]
    levels = [(packed & 15, low), (packed >> 4, [column + 16 for column in low])]
    return Decoded(levels, (both << 16).view("f32"), (both & 0xFFFF0000).view("f32"))


def mxfp4(format: Format, row: Row, first: Value, count: int) -> Decoded:
    packed = (row.data + first * 16).load("u8", 16 * count)
    doubled = [int(sign * 2 * value) for sign in (1, -1) for value in E2M1]
    levels = [(v.lookup(doubled), range(odd, GROUP * count, 2)) for odd, v in enumerate((packed & 15, packed >> 4))]
    powers = ((row.scales + first).load("u8", count).to("u32") << 23).view("f32")
    return Decoded(levels, powers, row_scale=first.code.constant(0.5, "f32"))


def fp8(format: Format, row: Row, first: Value, count: int) -> Decoded:
    """The bits move into the fields of an fp16, so that the hardware deals with subnormals."""
    bits = (row.data + first * GROUP).load("u8", GROUP * count).to("u16")
    levels = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).view("f16").to("f32")
    scales = [(row.scales + (first + n) // (format.block[1] // GROUP) * 4).load("f32", 1) for n in range(count)]
    return Decoded([(levels, range(GROUP * count))], concat(scales) * 2.0**8)
