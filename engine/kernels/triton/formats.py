"""Each format's weights by row and column, in fp32 registers. It is integer arithmetic, and needs no FP8 hardware.

Triton's compiler evaluates annotations, and accepts only its own types there.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagemoe.kernels.matrix import Matrix
from pagemoe.quant.formats import Int4
from pagemoe.quant.gguf import IQ4_LEVELS, GgufFormat

TYPES = {
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.int8: tl.int8,
    torch.uint8: tl.uint8,
    torch.int32: tl.int32,
}
_IQ4_0, _IQ4_4, _IQ4_8, _IQ4_12 = (
    tl.constexpr(int.from_bytes(bytes(level % 256 for level in IQ4_LEVELS[at : at + 4]), "little", signed=True))
    for at in range(0, 16, 4)
)


def tensors_of(matrix: Matrix) -> tuple[Tensor, Tensor, Tensor]:
    """The data, scales and extra tensor, in the types that `decode` reads. The data stands in for a missing one."""
    data, scales, extra = matrix.data, matrix.scales, matrix.extra
    data = data if data.dtype == torch.int8 or matrix.format is None else data.view(torch.uint8)
    if scales is not None:
        scales = scales.view(torch.int32) if isinstance(matrix.format, Int4) else scales
        scales = scales.view(torch.uint8) if scales.itemsize == 1 else scales
    return data, data if scales is None else scales, data if extra is None else extra


def constants_of(matrix: Matrix) -> dict[str, Any]:
    """`MAJOR` and `MINOR` are dense strides, a GGUF block's bytes and columns, or a scale's rows and columns."""
    if (format := matrix.format) is None:
        major, minor = matrix.data.stride()
    else:
        major, minor = (format.unit.nbytes, format.unit.columns) if isinstance(format, GgufFormat) else format.block
    return {"KIND": format.gpu_decoder if format else "dense", "MAJOR": major, "MINOR": minor}


@triton.jit
def _byte(pointer: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointer, inside, 0).to(tl.int32)


@triton.jit
def _minifloat(bits: tl.tensor, SIGN_BIT: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    half = (((bits >> SIGN_BIT) & 1) << 15) | ((bits & ((1 << SIGN_BIT) - 1)) << SHIFT)
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _e2m1(bits: tl.tensor) -> tl.tensor:
    return _minifloat(bits, 3, 9) * 16384.0


@triton.jit
def _e4m3(bits: tl.tensor) -> tl.tensor:
    return _minifloat(bits, 7, 7) * 256.0


@triton.jit
def _half(pointer: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Every GGUF block that has one is aligned to two bytes."""
    return tl.load(pointer.to(tl.pointer_type(tl.float16)), inside, 0.0).to(tl.float32)


@triton.jit
def _field(start: tl.tensor, at: tl.tensor, inside: tl.tensor, BITS: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Each `RUN` bytes give their lowest `BITS` bits, then their next, and so on."""
    fields: tl.constexpr = 8 // BITS * RUN
    return (_byte(start + at // fields * RUN + at % RUN, inside) >> (at % fields // RUN * BITS)) & ((1 << BITS) - 1)


@triton.jit
def _iq4(nibble: tl.tensor) -> tl.tensor:
    word = tl.where(nibble < 8, tl.where(nibble < 4, _IQ4_0, _IQ4_4), tl.where(nibble < 12, _IQ4_8, _IQ4_12))
    return ((word << (24 - nibble % 4 * 8)) >> 24).to(tl.float32)


@triton.jit
def _six_bit_scaled(block: tl.tensor, at: tl.tensor, inside: tl.tensor, level: tl.tensor) -> tl.tensor:
    own = block + at // 32 % 4
    scale, minimum, rest = _byte(own + 4, inside), _byte(own + 8, inside), _byte(own + 12, inside)
    scale = tl.where(at < 128, scale & 63, (rest & 15) | (scale >> 6 << 4))
    minimum = tl.where(at < 128, minimum & 63, (rest >> 4) | (minimum >> 6 << 4))
    return _half(block, inside) * scale * level - _half(block + 2, inside) * minimum


@triton.jit
def _gguf(block: tl.tensor, at: tl.tensor, inside: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "Q8_0":
        weights = _half(block, inside) * (_byte(block + 2 + at, inside) << 24 >> 24)
    elif KIND == "Q4_0":
        weights = _half(block, inside) * (_field(block + 2, at, inside, 4, 16) - 8)
    elif KIND == "Q4_1":
        weights = _half(block, inside) * _field(block + 4, at, inside, 4, 16) + _half(block + 2, inside)
    elif KIND == "Q5_0":
        level = _field(block + 6, at, inside, 4, 16) | _field(block + 2, at, inside, 1, 1) << 4
        weights = _half(block, inside) * (level - 16)
    elif KIND == "Q5_1":
        level = _field(block + 8, at, inside, 4, 16) | _field(block + 4, at, inside, 1, 1) << 4
        weights = _half(block, inside) * level + _half(block + 2, inside)
    elif KIND == "Q2_K":
        both, level = _byte(block + at // 16, inside), _field(block + 16, at, inside, 2, 32)
        weights = _half(block + 80, inside) * (both & 15) * level - _half(block + 82, inside) * (both >> 4)
    elif KIND == "Q3_K":
        level = _field(block + 32, at, inside, 2, 32) | _field(block, at, inside, 1, 32) << 2
        scale = _field(block + 96, at // 16, inside, 4, 8) | _field(block + 104, at // 16, inside, 2, 4) << 4
        weights = _half(block + 108, inside) * (scale - 32) * (level - 4)
    elif KIND == "Q4_K":
        weights = _six_bit_scaled(block, at, inside, _field(block + 16, at, inside, 4, 32))
    elif KIND == "Q5_K":
        level = _field(block + 48, at, inside, 4, 32) | _field(block + 16, at, inside, 1, 32) << 4
        weights = _six_bit_scaled(block, at, inside, level)
    elif KIND == "Q6_K":
        level = _field(block, at, inside, 4, 64) | _field(block + 128, at, inside, 2, 32) << 4
        weights = _half(block + 208, inside) * (_byte(block + 192 + at // 16, inside) << 24 >> 24) * (level - 32)
    elif KIND == "IQ4_NL":
        weights = _half(block, inside) * _iq4(_field(block + 2, at, inside, 4, 16))
    elif KIND == "IQ4_XS":
        scale = _field(block + 4, at // 32, inside, 4, 1) | _field(block + 2, at // 32, inside, 2, 1) << 4
        weights = _half(block, inside) * (scale - 32) * _iq4(_field(block + 8, at, inside, 4, 16))
    else:
        tl.static_assert(KIND == "MXFP4")
        weights = _e2m1(_field(block + 1, at, inside, 4, 16)) * (_byte(block, inside) << 23).to(
            tl.float32, bitcast=True
        )
    return weights


@triton.jit
def decode(
    data: tl.tensor,
    scales: tl.tensor,
    extra: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    columns: tl.constexpr,
    KIND: tl.constexpr,
    MAJOR: tl.constexpr,
    MINOR: tl.constexpr,
) -> tl.tensor:
    """`row` and `column` broadcast to the shape of `inside`, outside which the weights are zero."""
    if KIND == "dense":
        weights = tl.load(data + row * MAJOR + column * MINOR, inside, 0.0).to(tl.float32)
    elif KIND == "int8":
        weights = tl.load(data + row * columns + column, inside, 0).to(tl.float32)
        weights *= tl.load(scales + row + 0 * column, inside, 0)
    elif KIND == "int4":
        both = tl.load(scales + row * (columns // 32) + column // 32, inside, 0)  # two bf16: the scale, then the offset
        scale, offset = (both << 16).to(tl.float32, bitcast=True), (both >> 16 << 16).to(tl.float32, bitcast=True)
        weights = _field(data + row * (columns // 2), column, inside, 4, 16) * scale + offset
    elif KIND == "mxfp4":
        exponent = _byte(scales + row * (columns // 32) + column // 32, inside)
        weights = _e2m1(_field(data + row * (columns // 2), column, inside, 4, 1))
        weights *= (exponent << 23).to(tl.float32, bitcast=True)
    elif KIND == "fp8":
        scale = tl.load(scales + row // MAJOR * ((columns + MINOR - 1) // MINOR) + column // MINOR, inside, 0)
        weights = _e4m3(_byte(data + row * columns + column, inside)) * scale
    elif KIND == "nvfp4":
        weights = _e2m1(_field(data + row * (columns // 2), column, inside, 4, 1))
        weights *= _e4m3(_byte(scales + row * (columns // 16) + column // 16, inside))
        weights *= tl.load(extra + row + 0 * column, inside, 0)
    elif (KIND == "grouped4" or KIND == "grouped8") or (KIND == "zeroed4" or KIND == "zeroed8"):
        bits: tl.constexpr = 4 if KIND == "grouped4" or KIND == "zeroed4" else 8
        group = row * ((columns + MINOR - 1) // MINOR) + column // MINOR
        level = _field(data + row * (columns * bits // 8), column, inside, bits, 1)
        if KIND == "zeroed4" or KIND == "zeroed8":
            level -= _byte(extra + group, inside)
        else:
            level -= 1 << bits - 1
        weights = level * tl.load(scales + group, inside, 0).to(tl.float32)
    else:
        weights = _gguf(data + (row * (columns // MINOR) + column // MINOR) * MAJOR, column % MINOR, inside, KIND)
    return weights
