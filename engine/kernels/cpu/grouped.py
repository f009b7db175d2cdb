"""The decode functions of the formats in `quant.grouped`. See `decoding.Decoded`."""

import torch

from pagemoe.kernels.cpu.decoding import Decoded, Row
from pagemoe.kernels.cpu.simd import Value, concat
from pagemoe.quant.codes import GROUP
from pagemoe.quant.formats import E2M1
from pagemoe.quant.grouped import GroupedInt, Nvfp4

_FLOATS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
_DOUBLED_E2M1 = [int(sign * 2 * value) for sign in (1, -1) for value in E2M1]


def grouped_int(format: GroupedInt, row: Row, first: Value, count: int) -> Decoded:
    packed = (row.data + first * format.unit.nbytes).load("u8", format.unit.nbytes * count)
    levels = [(packed, range(GROUP * count))] if format.bits == 8 else _nibbles(packed)
    span = format.block[1] // GROUP  # in units
    # Runs start at a multiple of `count`, so one that divides the group lies within it.
    groups = [first // span] if span % count == 0 else [(first + n) // span for n in range(count)]
    lanes = [n * len(groups) // count for n in range(count)]
    kind, size = _FLOATS[format.scale_type], format.scale_type.itemsize
    scales = concat([(row.scales + group * size).load_floats(kind, 1) for group in groups])
    if not format.has_zeros:
        return Decoded(levels, scales[lanes], (scales * -float(1 << format.bits - 1))[lanes])
    zeros = concat([(row.extra + group).load("u8", 1) for group in groups]).to("i32").to("f32")
    return Decoded(levels, scales[lanes], (-zeros * scales)[lanes])


def nvfp4(format: Nvfp4, row: Row, first: Value, count: int) -> Decoded:
    """A scale's bits move into the fields of an fp16, which makes it 2 ** 8 too small. Levels are doubled."""
    packed = (row.data + first * 16).load("u8", 16 * count)
    bits = (row.scales + first * 2).load("u8", 2 * count).to("u16")
    scales = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).view("f16").to("f32")
    levels = [(codes.lookup(_DOUBLED_E2M1), columns) for codes, columns in _nibbles(packed)]
    return Decoded(levels, scales, row_scale=row.extra.load("f32") * 2.0**7)


def _nibbles(packed: Value) -> list[tuple[Value, range]]:
    return [(packed & 15, range(0, 2 * len(packed), 2)), (packed >> 4, range(1, 2 * len(packed), 2))]
