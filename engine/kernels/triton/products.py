"""Triton kernels that multiply a few rows by a matrix as it is stored, dequantising in registers.

They neither synchronise nor read anything on the host, so a CUDA graph can capture them.
Tokens are each grid's fastest axis, so those that share a tile meet it in the cache.

Triton's compiler evaluates annotations, and accepts only its own types there.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pagemoe.kernels import backends
from pagemoe.kernels.matrix import Matrix
from pagemoe.kernels.projection import Activation, Projection
from pagemoe.kernels.triton.formats import TYPES, constants_of, decode, tensors_of
from pagemoe.kernels.triton.pointwise import activate, activation_constants
from pagemoe.quant.gguf_views import Regrouped

TILE = 8, 256  # rows and columns


@triton.jit
def _dots(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    extra: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    MAJOR: tl.constexpr,
    MINOR: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((row.shape[0], TILE_COLUMNS), tl.float32)
    for start in range(0, COLUMNS, TILE_COLUMNS):
        column = start + tl.arange(0, TILE_COLUMNS)[None, :]
        inside = real[:, None] & (column < COLUMNS)
        weights = decode(data, scales, extra, row[:, None], column, inside, COLUMNS, KIND, MAJOR, MINOR)
        total += weights * tl.load(x + column, column < COLUMNS, 0).to(tl.float32)
    return tl.sum(total, 1)


@triton.jit
def multiply_kernel(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    extra: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    START: tl.constexpr,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    MAJOR: tl.constexpr,
    MINOR: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """A token has an input for each head, and head `h` takes `rows` rows of the matrix from `START + h * STRIDE`."""
    head = tl.program_id(2)
    vector, at = tl.program_id(0) * tl.num_programs(2) + head, tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    row = (START + head * STRIDE + at).to(tl.int64)
    total = _dots(x + vector * COLUMNS, data, scales, extra, row, at < rows, COLUMNS, KIND, MAJOR, MINOR, TILE_COLUMNS)
    tl.store(y + vector * rows + at, total, at < rows)


@triton.jit
def fold_kernel(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    extra: tl.tensor,
    y: tl.tensor,
    ROWS: tl.constexpr,
    STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    MAJOR: tl.constexpr,
    MINOR: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """The other way round: the first `ROWS` values of each head, times that head's first `ROWS` rows of the matrix."""
    head = tl.program_id(2)
    vector = tl.program_id(0) * tl.num_programs(2) + head
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for start in range(0, ROWS, TILE_ROWS):
        at = start + tl.arange(0, TILE_ROWS)[:, None]
        inside = (at < ROWS) & (column < COLUMNS)[None, :]
        weights = decode(data, scales, extra, head * STRIDE + at, column[None, :], inside, COLUMNS, KIND, MAJOR, MINOR)
        total += weights * tl.load(x + vector * X_STRIDE + at, at < ROWS, 0).to(tl.float32)
    tl.store(y + vector * COLUMNS + column, tl.sum(total, 0), column < COLUMNS)


@triton.jit
def _in_slot(address: tl.tensor, OFFSET: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    return (tl.multiple_of(address.to(tl.pointer_type(tl.uint8)), 16) + OFFSET).to(tl.pointer_type(TYPE))


@triton.jit
def expert_kernel(
    addresses: tl.tensor,
    adapters: tl.tensor,
    x: tl.tensor,
    low: tl.tensor,
    y: tl.tensor,
    SHARING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DATA: tl.constexpr,
    DATA_TYPE: tl.constexpr,
    SCALES: tl.constexpr,
    SCALES_TYPE: tl.constexpr,
    EXTRA: tl.constexpr,
    EXTRA_TYPE: tl.constexpr,
    BIAS: tl.constexpr,
    BIAS_TYPE: tl.constexpr,
    UP: tl.constexpr,
    RANK: tl.constexpr,
    RANK_PAD: tl.constexpr,
    LORA_SCALE: tl.constexpr,
    KIND: tl.constexpr,
    MAJOR: tl.constexpr,
    MINOR: tl.constexpr,
    CURVE: tl.constexpr,
    GATING: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """One projection for each assignment, from the slot at its address. An address of 0 leaves its row of `y` alone.

    `SHARING` assignments in turn read one row of `x`. `ROWS` counts the outputs after any gate. `low` is the input
    through the first half of an adapter, whose second half lies at `UP` in the slot that `adapters` names.
    """
    assignment = tl.program_id(0)
    address = tl.load(addresses + assignment)
    if address != 0:
        # With a gate, a tile's rows alternate between a gate and its value.
        parts: tl.constexpr = 1 if GATING == "NONE" else 2
        at = tl.program_id(1) * (parts * TILE_ROWS) + tl.arange(0, parts * TILE_ROWS)
        row, real = at, at < parts * ROWS
        if GATING == "HALVES":
            row = at // 2 + at % 2 * ROWS
        data, scales = _in_slot(address, DATA, DATA_TYPE), _in_slot(address, SCALES, SCALES_TYPE)
        own, extra = x + assignment // SHARING * COLUMNS, _in_slot(address, EXTRA, EXTRA_TYPE)
        total = _dots(own, data, scales, extra, row, real, COLUMNS, KIND, MAJOR, MINOR, TILE_COLUMNS)
        if BIAS is not None:
            total += tl.load(_in_slot(address, BIAS, BIAS_TYPE) + row, real, 0.0).to(tl.float32)
        if RANK > 0:
            up, lows = _in_slot(tl.load(adapters + assignment), UP, tl.float32), low + assignment * RANK
            total += LORA_SCALE * _dots(lows, up, up, up, row, real, RANK, "dense", RANK, 1, RANK_PAD)
        if GATING == "NONE":
            result = activate(total, None, CURVE, SLOPE, LIMIT, SHIFT)
        else:
            gate, value = tl.split(tl.reshape(total, (TILE_ROWS, 2)))
            result = activate(gate, value, CURVE, SLOPE, LIMIT, SHIFT)
        output = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
        tl.store(y + assignment * ROWS + output, result, output < ROWS)


def tiling(matrix: Matrix, tile: tuple[int, int] = TILE) -> dict[str, Any]:
    """The constants that each of these kernels takes."""
    columns = matrix.shape[1]
    sizes = {"COLUMNS": columns, "TILE_ROWS": tile[0], "TILE_COLUMNS": min(tile[1], triton.next_power_of_2(columns))}
    return constants_of(matrix) | sizes


def expert_constants(projection: Projection, activation: Activation | None, tile: tuple[int, int]) -> dict[str, Any]:
    """For a projection whose tensors are views of pages on the meta device."""
    found, adapter = tiling(projection.matrix, tile) | activation_constants(activation), projection.adapter
    for name, tensor in zip(
        ("DATA", "SCALES", "EXTRA", "BIAS"), (*tensors_of(projection.matrix), projection.bias), strict=True
    ):
        found |= (
            {name: None, f"{name}_TYPE": None}
            if tensor is None
            else {name: _offset(tensor), f"{name}_TYPE": TYPES[tensor.dtype]}
        )
    rank = len(adapter.down) if adapter else 0
    return found | {
        "ROWS": projection.outputs // (1 if found["GATING"] == "NONE" else 2),
        "UP": _offset(adapter.up) if adapter else 0,
        "RANK": rank,
        "RANK_PAD": min(tile[1], triton.next_power_of_2(max(2, rank))),
        "LORA_SCALE": float(adapter.scale) if adapter else 0.0,
    }


def _offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def multiply(
    matrix: Matrix,
    x: Tensor,
    y: Tensor,
    *,
    heads: int = 1,
    start: int = 0,
    tile: tuple[int, int] = TILE,
    launch: Callable[..., None] | None = None,
) -> None:
    """`y = x @ W.T`, both contiguous. With `heads`, each takes its own equal share of `W`, from row `start` of that."""
    if isinstance(format := matrix.format, Regrouped):  # the inputs go in the file's order instead
        order = format.order
        x = x.view(-1, order.heads, order.repeats, order.width).transpose(1, 2).reshape(x.shape)
        matrix = Matrix(matrix.data, format=format.inner)
    rows, places = y.shape[1] // heads, {"START": start, "STRIDE": len(matrix.data) // heads if heads > 1 else 0}
    grid = len(x), triton.cdiv(rows, tile[0]), heads
    (launch or backends.launch)(
        multiply_kernel, grid, x, *tensors_of(matrix), y, rows, **places, **tiling(matrix, tile)
    )
