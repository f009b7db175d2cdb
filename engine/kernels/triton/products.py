"""Triton kernels that multiply a few rows by a matrix as it is stored, dequantising in registers.

They decode with integer arithmetic, so they need no FP8 hardware. They neither synchronise nor
read anything on the host, so a CUDA graph can capture them.

Triton's compiler evaluates annotations, and accepts only its own types there.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from pagemoe.kernels.matrix import KINDS, Matrix
from pagemoe.quant import codes

TILE = {"TILE_ROWS": 8, "TILE_COLUMNS": 256}
_INT8, _INT4, _MXFP4 = tl.constexpr(codes.INT8), tl.constexpr(codes.INT4), tl.constexpr(codes.MXFP4)
_FP8 = tl.constexpr(codes.FP8)
_ELEMENTS = {  # of the data and of the scales, as `_decode` reads them
    codes.F32: (tl.float32, tl.float32),
    codes.BF16: (tl.bfloat16, tl.bfloat16),
    codes.F16: (tl.float16, tl.float16),
    codes.INT8: (tl.int8, tl.float32),
    codes.INT4: (tl.uint8, tl.int32),
    codes.MXFP4: (tl.uint8, tl.uint8),
    codes.FP8: (tl.uint8, tl.float32),
}


@triton.jit
def _minifloat(bits: tl.tensor, SIGN_BIT: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    half = (((bits >> SIGN_BIT) & 1) << 15) | ((bits & ((1 << SIGN_BIT) - 1)) << SHIFT)
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _decode(
    data: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    columns: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    if KIND == _INT8:
        weights = tl.load(data + row * columns + column, inside, 0).to(tl.float32)
        weights *= tl.load(scales + row + 0 * column, inside, 0)
    elif KIND == _INT4:
        group = row * (columns // 32) + column // 32
        byte = tl.load(data + group * 16 + column % 16, inside, 0).to(tl.int32)
        both = tl.load(scales + group, inside, 0)  # two bf16: the scale, then the offset
        scale, offset = (both << 16).to(tl.float32, bitcast=True), (both >> 16 << 16).to(tl.float32, bitcast=True)
        weights = ((byte >> (column % 32 // 16 * 4)) & 15).to(tl.float32) * scale + offset
    elif KIND == _MXFP4:
        byte = tl.load(data + row * (columns // 2) + column // 2, inside, 0).to(tl.int32)
        exponent = tl.load(scales + row * (columns // 32) + column // 32, inside, 0).to(tl.int32)
        weights = _minifloat(byte >> (column % 2 * 4), 3, 9) * 16384.0 * (exponent << 23).to(tl.float32, bitcast=True)
    elif KIND == _FP8:
        byte = tl.load(data + row * columns + column, inside, 0).to(tl.int32)
        block = row // block_rows * tl.cdiv(columns, block_columns) + column // block_columns
        weights = _minifloat(byte, 7, 7) * 256.0 * tl.load(scales + block, inside, 0)
    else:
        weights = tl.load(data + row * columns + column, inside, 0.0).to(tl.float32)
    return weights


@triton.jit
def multiply_kernel(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(1)
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for start in range(0, COLUMNS, TILE_COLUMNS):
        column = start + tl.arange(0, TILE_COLUMNS)
        inside = (row < rows)[:, None] & (column < COLUMNS)[None, :]
        weights = _decode(data, scales, row[:, None], column[None, :], inside, COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS, KIND)
        total += weights * tl.load(x + token * COLUMNS + column, column < COLUMNS, 0)[None, :]
    tl.store(y + token * rows + row, tl.sum(total, 1), row < rows)


@triton.jit
def expert_kernel(
    addresses: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    SHARING: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DATA_OFFSET: tl.constexpr,
    DATA_TYPE: tl.constexpr,
    SCALES_OFFSET: tl.constexpr,
    SCALES_TYPE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """One projection for each assignment, from the slot at its address. An address of 0 leaves its row of `y` alone.

    `SHARING` assignments in turn read one row of `x`. A gated matrix is `ROWS` of gate, then `ROWS` of up.
    Assignments are the grid's fastest axis, so tokens that share an expert meet its tile in the cache.
    """
    assignment = tl.program_id(0)
    address = tl.load(addresses + assignment)
    if address != 0:
        slot = tl.multiple_of(address.to(tl.pointer_type(tl.uint8)), 16)
        data = (slot + DATA_OFFSET).to(tl.pointer_type(DATA_TYPE))
        scales = (slot + SCALES_OFFSET).to(tl.pointer_type(SCALES_TYPE))
        row = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
        first, second = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32), tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
        for start in range(0, COLUMNS, TILE_COLUMNS):
            column = start + tl.arange(0, TILE_COLUMNS)[None, :]
            inside = (row < ROWS)[:, None] & (column < COLUMNS)
            values = tl.load(x + assignment // SHARING * COLUMNS + column, column < COLUMNS, 0).to(tl.float32)
            at = row[:, None]
            first += values * _decode(data, scales, at, column, inside, COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS, KIND)
            if GATED:
                at += ROWS
                second += values * _decode(data, scales, at, column, inside, COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS, KIND)
        result = tl.sum(first, 1)
        if GATED:
            result = result * tl.sigmoid(result) * tl.sum(second, 1)
        tl.store(y + assignment * ROWS + row, result, row < ROWS)


def describe(matrix: Matrix) -> dict[str, Any]:
    """What `expert_kernel` must know of a matrix whose tensors are views of a page on the meta device."""
    kind = KINDS[matrix.data.dtype] if matrix.format is None else matrix.format.code
    scales = matrix.data if matrix.scales is None else matrix.scales
    block = (1, 1) if matrix.format is None else matrix.format.block
    return {
        "COLUMNS": matrix.shape[1],
        "DATA_OFFSET": matrix.data.storage_offset() * matrix.data.itemsize,
        "DATA_TYPE": _ELEMENTS[kind][0],
        "SCALES_OFFSET": scales.storage_offset() * scales.itemsize,
        "SCALES_TYPE": _ELEMENTS[kind][1],
        "BLOCK_ROWS": block[0],
        "BLOCK_COLUMNS": block[1],
        "KIND": kind,
    }


def multiply(matrix: Matrix, x: torch.Tensor) -> torch.Tensor:
    assert matrix.format is not None and matrix.scales is not None
    (rows, columns), kind = matrix.shape, matrix.format.code
    data = matrix.data.view(torch.uint8) if kind == codes.FP8 else matrix.data
    scales = matrix.scales.view(torch.int32) if kind == codes.INT4 else matrix.scales
    y = x.new_empty((len(x), rows), dtype=torch.float32)
    with torch.cuda.device_of(x):
        launch = multiply_kernel[triton.cdiv(rows, TILE["TILE_ROWS"]), len(x)]
        launch(x.float().contiguous(), data, scales, y, rows, columns, *matrix.format.block, kind, **TILE)
    return y.to(x.dtype)
