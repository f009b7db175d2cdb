"""The decode functions of ggml's IQ1, IQ2 and IQ3 types, in which an index picks four or eight levels from a grid."""

from functools import cache

import numpy as np

from pagemoe.kernels.cpu.decoding import Decoded, Row
from pagemoe.kernels.cpu.gguf import floats, half, small_field
from pagemoe.kernels.cpu.simd import Value, concat
from pagemoe.quant.formats import Format

_COLUMNS = range(256)


@cache
def _grid(name: str) -> np.ndarray:
    """`[points, levels]`. The grids are tables with no formula, which the `gguf` package holds."""
    import gguf

    kind = getattr(gguf.quants, name)
    kind.init_grid()
    return kind.grid.reshape(kind.grid_shape).astype(np.int8)


def _points(format: Format, indices: Value) -> Value:
    grid = _grid(format.name)
    table, size = indices.code.table(format.name, grid.tobytes()), grid.shape[1]
    places = (table + indices[n].to("u64") * size for n in range(len(indices)))
    return concat([place.load(f"u{8 * size}", 1) for place in places]).view("i8")


def _signed(levels: Value, signs: Value, scales: Value) -> Decoded:
    """`signs` has a bit for each level."""
    pairs = zip(levels.split(64), signs.view("u8").split(8), strict=True)
    return Decoded([(concat([(-part).where(bits.view("u1"), part) for part, bits in pairs]), _COLUMNS)], scales)


def _with_parity(signs: Value) -> Value:
    """Seven signs are stored, and the eighth makes their number even."""
    signs = (signs & 127).to("u8")
    parity = signs
    for shift in (4, 2, 1):
        parity = parity ^ parity >> shift
    return signs | parity << 7


def _each(values: Value, times: int) -> Value:
    return values[[lane // times for lane in range(times * len(values))]]


def _by_words(format: Format, block: Value, indices: Value, words: Value, factor: float) -> Decoded:
    """Each 32 weights have a word: four sets of signs, then a scale."""
    signs = _with_parity(_each(words, 4) >> [0, 7, 14, 21] * 8)
    return _signed(_points(format, indices), signs, (floats(words >> 28) + 0.5) * half(block) * factor)


def _block(format: Format, row: Row, first: Value) -> Value:
    return row.data + first * format.unit.nbytes


def iq3_xxs(format: Format, row: Row, first: Value, count: int) -> Decoded:
    block = _block(format, row, first)
    return _by_words(format, block, (block + 2).load("u8", 64), (block + 66).load("u32", 8), 0.5)


def iq2_xxs(format: Format, row: Row, first: Value, count: int) -> Decoded:
    block = _block(format, row, first)
    words = (block + 2).load("u32", 16)
    return _by_words(format, block, words[::2].view("u8"), words[1::2], 0.25)


def _nibble_scales(block: Value, offset: int) -> Value:
    return (floats(small_field((block + offset).load("u8", 8), 4, 1, 16)) + 0.5) * half(block) * 0.25


def iq2_xs(format: Format, row: Row, first: Value, count: int) -> Decoded:
    block = _block(format, row, first)
    words = (block + 2).load("u16", 32)
    return _signed(_points(format, words & 511), _with_parity(words >> 9), _nibble_scales(block, 66))


def iq2_s(format: Format, row: Row, first: Value, count: int) -> Decoded:
    block = _block(format, row, first)
    indices = (block + 2).load("u8", 32).to("u32") | small_field((block + 66).load("u8", 8), 2, 1, 32) << 8
    return _signed(_points(format, indices), (block + 34).load("u8", 32), _nibble_scales(block, 74))


def iq3_s(format: Format, row: Row, first: Value, count: int) -> Decoded:
    block = _block(format, row, first)
    indices = (block + 2).load("u8", 64).to("u32") | small_field((block + 66).load("u8", 8), 1, 1, 64) << 8
    scales = floats(small_field((block + 106).load("u8", 4), 4, 1, 8) * 2 + 1) * half(block)
    return _signed(_points(format, indices), (block + 74).load("u8", 32), scales)


def _shifted(points: Value, down: Value, scales: Value) -> Decoded:
    """IQ1's levels are -1, 0 and 1, each moved an eighth up or `down`. In eighths they are whole."""
    return Decoded([(points * 8 + _each((down * -2 + 1).to("i8"), 256 // len(down)), _COLUMNS)], scales * 0.125)


def iq1_s(format: Format, row: Row, first: Value, count: int) -> Decoded:
    block = _block(format, row, first)
    words = (block + 34).load("u16", 8).to("u32")
    indices = (block + 2).load("u8", 32).to("u32") | (_each(words, 4) >> [0, 3, 6, 9] * 8 & 7) << 8
    return _shifted(_points(format, indices), words >> 15, floats((words >> 12 & 7) * 2 + 1) * half(block))


def iq1_m(format: Format, row: Row, first: Value, count: int) -> Decoded:
    """The block's fp16 scale lies in the top nibbles of its four words of small scales."""
    block = _block(format, row, first)
    nibbles, words = small_field((block + 32).load("u8", 16), 4, 1, 32), (block + 48).load("u16", 4)
    scale = (words >> 12 << [0, 4, 8, 12]).sum().view("f16").to("f32")
    small = _each(words.to("u32"), 4) >> [0, 3, 6, 9] * 4 & 7
    indices = block.load("u8", 32).to("u32") | (nibbles & 7) << 8
    return _shifted(_points(format, indices), nibbles >> 3, floats(small * 2 + 1) * scale)
