"""The decode functions of ggml's block types. See `decoding.Decoded`, and `quant.gguf` for the same in plain torch.

A level stays unsigned where it can, and its zero becomes an offset: that costs once a block and not once a weight.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from pagemoe.kernels.cpu.decoding import Decoded, Row, decode
from pagemoe.kernels.cpu.simd import Value, concat
from pagemoe.quant.formats import Format
from pagemoe.quant.gguf import IQ4_LEVELS, MXFP4_LEVELS
from pagemoe.quant.gguf_views import Mixed, Regrouped

Levels = list[tuple[Value, Sequence[int]]]

_IN_ORDER = [range(start, start + 64) for start in range(0, 256, 64)]
# Q4_K keeps two sub-blocks in each 32 bytes. In this order two vectors meet the same four scales, and share a sum.
_BY_NIBBLE = [
    [64 * pair + 32 * nibble + 16 * half + lane for pair in range(4) for lane in range(16)]
    for nibble in range(2)
    for half in range(2)
]


class _Blocks(NamedTuple):
    start: Value
    size: int  # of each, in bytes
    number: int


def _blocks(format: Format, row: Row, first: Value, count: int) -> _Blocks:
    return _Blocks(row.data + first * format.unit.nbytes, format.unit.nbytes, count)


def _gathered(blocks: _Blocks, offset: int, dtype: str, lanes: int) -> Value:
    """The same field of each block. Where the CPU can permute bytes, one instruction picks them from two loads."""
    (start, size, number), width = blocks, lanes * int(dtype[1:]) // 8
    places = [block * size + offset + byte for block in range(number) for byte in range(width)]
    low, high = min(places[0], size * number - 64), max(0, places[-1] + 1 - 64)
    if not start.code.target.has("avx512vbmi") or low < 0 or high - low > 64 or len(places) > 64:
        return concat([(start + (block * size + offset)).load(dtype, lanes) for block in range(number)])
    order = [place - low if place < low + 64 else 64 + place - high for place in places]
    return (start + low).load("u8", 64).shuffle((start + high).load("u8", 64), order).view(dtype)


def _halves(blocks: _Blocks, offset: int) -> Value:
    return _gathered(blocks, offset, "u16", 1).view("f16").to("f32")


def _nibbles(packed: Value) -> Levels:
    """Each 16 bytes hold 32 columns: the first half in their low nibbles."""
    low = [32 * (byte // 16) + byte % 16 for byte in range(len(packed))]
    return [(packed & 15, low), (packed >> 4, [column + 16 for column in low])]


def _looked_up(packed: Value, table: Sequence[int]) -> Levels:
    return [(nibbles.lookup(table), columns) for nibbles, columns in _nibbles(packed)]


def _five_bits(blocks: _Blocks, offset: int) -> Levels:
    fifths = (_gathered(blocks, offset + half, "u16", 1).view("u1") for half in (0, 2))
    nibbles = _nibbles(_gathered(blocks, offset + 4, "u8", 16))
    return [((low | 16).where(fifth, low), columns) for (low, columns), fifth in zip(nibbles, fifths, strict=True)]


def _field(packed: Value, bits: int, run: int, columns: Sequence[int], place: int = 0) -> Value:
    """Those columns of `quant.gguf._fields`, moved up by `place` bits. Each aligned four must share a shift."""
    per_byte = 8 // bits
    words = packed[[column // (run * per_byte) * run + column % run for column in columns]].view("u32")
    shifts = [column // run % per_byte * bits - place for column in columns[::4]]
    right, left = words >> [shift % 32 for shift in shifts], words << [-shift % 32 for shift in shifts]
    moved = right if min(shifts) >= 0 else left if max(shifts) <= 0 else right | left  # a rotation goes either way
    return moved.view("u8") & ((1 << bits) - 1 << place)


def small_field(packed: Value, bits: int, run: int, count: int) -> Value:
    """The first `count` columns of `quant.gguf._fields`, as `u32`."""
    per_byte = 8 // bits
    wide = packed[[column // (run * per_byte) * run + column % run for column in range(count)]].to("u32")
    return wide >> [column // run % per_byte * bits for column in range(count)] & (1 << bits) - 1


def floats(small: Value) -> Value:
    return small.to("i32").to("f32")


def q4_0(format: Format, row: Row, first: Value, count: int) -> Decoded:
    blocks = _blocks(format, row, first, count)
    scales = _halves(blocks, 0)
    return Decoded(_nibbles(_gathered(blocks, 2, "u8", 16)), scales, scales * -8.0)


def q4_1(format: Format, row: Row, first: Value, count: int) -> Decoded:
    blocks = _blocks(format, row, first, count)
    return Decoded(_nibbles(_gathered(blocks, 4, "u8", 16)), _halves(blocks, 0), _halves(blocks, 2))


def q5_0(format: Format, row: Row, first: Value, count: int) -> Decoded:
    blocks = _blocks(format, row, first, count)
    scales = _halves(blocks, 0)
    return Decoded(_five_bits(blocks, 2), scales, scales * -16.0)


def q5_1(format: Format, row: Row, first: Value, count: int) -> Decoded:
    blocks = _blocks(format, row, first, count)
    return Decoded(_five_bits(blocks, 4), _halves(blocks, 0), _halves(blocks, 2))


def q8_0(format: Format, row: Row, first: Value, count: int) -> Decoded:
    blocks = _blocks(format, row, first, count)
    return Decoded([(_gathered(blocks, 2, "i8", 32), range(32 * count))], _halves(blocks, 0))


def iq4_nl(format: Format, row: Row, first: Value, count: int) -> Decoded:
    blocks = _blocks(format, row, first, count)
    return Decoded(_looked_up(_gathered(blocks, 2, "u8", 16), IQ4_LEVELS), _halves(blocks, 0))


def mxfp4(format: Format, row: Row, first: Value, count: int) -> Decoded:
    blocks = _blocks(format, row, first, count)
    powers = (_gathered(blocks, 0, "u8", 1).to("u32") << 23).view("f32")
    return Decoded(_looked_up(_gathered(blocks, 1, "u8", 16), MXFP4_LEVELS), powers * 0.5)


def half(address: Value) -> Value:
    return address.load("f16").to("f32")


def q2_k(format: Format, row: Row, first: Value, count: int) -> Decoded:
    block = _blocks(format, row, first, 1).start
    both, packed = block.load("u8", 16).to("u32"), (block + 16).load("u8", 64)
    levels = [(_field(packed, 2, 32, columns), columns) for columns in _IN_ORDER]
    return Decoded(levels, floats(both & 15) * half(block + 80), floats(both >> 4) * -half(block + 82))


def q3_k(format: Format, row: Row, first: Value, count: int) -> Decoded:
    block = _blocks(format, row, first, 1).start
    high, low = block.load("u8", 32), (block + 32).load("u8", 64)
    levels = [(_field(low, 2, 32, columns) | _field(high, 1, 32, columns, 2), columns) for columns in _IN_ORDER]
    small = small_field((block + 96).load("u8", 8), 4, 8, 16) | small_field((block + 104).load("u8", 4), 2, 4, 16) << 4
    scales = floats(small - 32) * half(block + 108)
    return Decoded(levels, scales, scales * -4.0)


def _six_bit_scales(block: Value) -> list[Value]:
    """The eight scales and the eight offsets, worked out together."""
    head = block.load("u32", 4)  # two fp16, then four bytes each of scales, of minimums and of the rest of both
    low = head[[1, 3, 2, 3]] >> [0, 0, 0, 4] & [0x3F3F3F3F, 0x0F0F0F0F] * 2
    small = (low | head[[1, 1, 2, 2]] >> 2 & [0, 0x30303030] * 2).view("u8")
    both = (head ^ [0x80000000, 0, 0, 0]).view("f16")[:4].to("f32")
    return (floats(small) * both[[0] * 8 + [1] * 8]).split(8)


def q4_k(format: Format, row: Row, first: Value, count: int) -> Decoded:
    """Shifting and masking 16-bit words lets LLVM join that to the kernel's own widening."""
    block = _blocks(format, row, first, 1).start
    packed = (block + 16).load("u8", 128)
    words = [packed[[column // 64 * 32 + column % 32 for column in own]].view("u16") for own in _BY_NIBBLE[:2]]
    levels = [(word >> shift & 0x0F0F).view("u8") for shift in (0, 4) for word in words]
    return Decoded(list(zip(levels, _BY_NIBBLE, strict=True)), *_six_bit_scales(block))


def q5_k(format: Format, row: Row, first: Value, count: int) -> Decoded:
    block = _blocks(format, row, first, 1).start
    high, low = (block + 16).load("u8", 32), (block + 48).load("u8", 128)
    levels = [(_field(low, 4, 32, columns) | _field(high, 1, 32, columns, 4), columns) for columns in _BY_NIBBLE]
    return Decoded(levels, *_six_bit_scales(block))


def q6_k(format: Format, row: Row, first: Value, count: int) -> Decoded:
    block = _blocks(format, row, first, 1).start
    low, high = block.load("u8", 128), (block + 128).load("u8", 64)
    levels = [(_field(low, 4, 64, columns) | _field(high, 2, 32, columns, 4), columns) for columns in _IN_ORDER]
    scales = floats((block + 192).load("i8", 16)) * half(block + 208)
    return Decoded(levels, scales, scales * -32.0)


def iq4_xs(format: Format, row: Row, first: Value, count: int) -> Decoded:
    block = _blocks(format, row, first, 1).start
    low = (block + 4).load("u32").splat(8) >> list(range(0, 32, 4)) & 15
    high = block.load("u32").splat(8) >> list(range(12, 28, 2)) & 48
    return Decoded(_looked_up((block + 8).load("u8", 128), IQ4_LEVELS), floats((low | high) - 32) * half(block))


def _parts(format: Format, row: Row, column: Value, columns: int) -> Decoded:
    """So many columns in `format`, however many blocks that takes."""
    width = format.unit.columns
    if width == 32:
        return decode(format, row, column, columns // width)
    blocks = {start: decode(format, row, column + start, 1) for start in range(0, columns, width)}
    levels = [(v, [start + c for c in own]) for start, block in blocks.items() for v, own in block.levels]
    scales = [block.scales for block in blocks.values() if block.scales is not None]
    offsets = [block.offsets for block in blocks.values() if block.offsets is not None]
    return Decoded(levels, concat(scales), concat(offsets) if offsets else None)


def regrouped(format: Regrouped, row: Row, first: Value, count: int) -> Decoded:
    width = format.unit.columns
    stored = _parts(format.inner, row, first * width, count * width)
    sources = format.order.restore(torch.arange(count * width, device="cpu").view(count, width), 1).flatten()
    targets, groups = sources.argsort().tolist(), (sources[:: stored.span] // stored.span).tolist()
    levels = [(vector, [targets[column] for column in columns]) for vector, columns in stored.levels]
    return Decoded(levels, *(part[groups] for part in (stored.scales, stored.offsets) if part is not None))


def mixed(format: Mixed, row: Row, first: Value, count: int) -> Decoded:
    """Both ways, and the row's type chooses between them."""
    width = format.unit.columns
    ways = [_parts(kind, row, first * width, count * width) for kind in format.kinds]
    span, is_first = min(way.span for way in ways), row.scales.load("u8").equals(0)

    def spread(way: Decoded, part: Value | None) -> Value:
        groups = [column // way.span for column in range(0, count * width, span)]
        return first.code.constant(0, "f32", len(groups)) if part is None else part[groups]

    found = [(way.in_order().view("i8"), spread(way, way.scales), spread(way, way.offsets)) for way in ways]
    levels, scales, offsets = (one.where(is_first, other) for one, other in zip(*found, strict=True))
    return Decoded([(levels, range(count * width))], scales, offsets)
