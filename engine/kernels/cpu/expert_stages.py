"""Many tokens through one expert, as a list of stages that run from compiled code. Between stages, rows are fp32."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch

from pagemoe.kernels.cpu import low_rank, native, panels, products
from pagemoe.kernels.cpu.blocks import pointwise
from pagemoe.kernels.cpu.blocks.arrays import Array
from pagemoe.kernels.cpu.simd import Value
from pagemoe.kernels.matrix import KINDS
from pagemoe.kernels.projection import Activation, Projection
from pagemoe.kernels.scratch import scratch
from pagemoe.quant import codes

# A piece is some of one expert's tokens: the addresses of the expert's slots, of the pass's input and output, of the
# numbers of the piece's rows in each of those, and of scratch memory; and the count. Its first entry is always 0.
_, WEIGHTS, ADAPTERS, INPUT, OUTPUT, INPUT_ROWS, OUTPUT_ROWS, SCRATCH, COUNT, PIECE_FIELDS = range(10)
# The task of a stage that takes a row at a time. Rows without numbers are taken in order.
_SOURCE, _SOURCE_ROWS, _TARGET, _TARGET_ROWS, _BIAS, _TOKENS = range(6)
_Field = tuple[int, int]  # an entry of the piece, and what to add to it
_Rows = tuple[int, str]  # width and type


def _each_row(
    source: _Rows, target: _Rows, bias: str | None, last: Callable[..., None], task: Value, *threads: Value
) -> None:
    """Add any bias to each row, in place, and then call `last(_, target, source)`."""

    def row(field: int, kind: _Rows, token: Value) -> Array:
        numbers = task.field(field + 1)
        number = (numbers + token * 8).where(numbers > 0, task).load("i64").where(numbers > 0, token)
        return Array(task.field(field), *kind).part(number * kind[0], kind[0])

    def step(token: Value) -> None:
        x = row(_SOURCE, source, token)
        if bias:
            pointwise.add(token, x, x, Array(task.field(_BIAS), x.count, bias))
        last(token, row(_TARGET, target, token), x)

    task.code.loop(*native.share(task.field(_TOKENS), *threads), 1, step)


@cache
def _row_kernel(source: _Rows, target: _Rows, bias: str | None, activation: Activation | None) -> int:
    last = pointwise.copy if activation is None else partial(pointwise.activate, activation=activation)
    return native.compile_functions({"rows": (partial(_each_row, source, target, bias, last), 3)})["rows"]


class ExpertStages:
    """The projections' tensors are on the meta device, where an address is an offset into a slot."""

    tokens_at_once = staticmethod(panels.tokens_at_once)

    def __init__(self, projections: Sequence[Projection], activation: Activation, dtype: torch.dtype) -> None:
        first, last = projections
        self._stages: list[tuple[int, dict[int, _Field]]] = []
        self._columns = max(first.inputs, last.inputs)
        self._rank = max(len(p.adapter.down) if p.adapter else 0 for p in projections)
        # Each projection reads one buffer and writes the other. The products' own scratch comes after both.
        x, y = (SCRATCH, 0), (SCRATCH, 4 * panels.MOST_TOKENS * self._columns)
        self._spare = y[1] + 4 * panels.MOST_TOKENS * max(first.outputs, last.outputs)
        name = codes.FLOAT_NAMES[KINDS[dtype]]
        gather = _row_kernel((first.inputs, name), (first.inputs, "f32"), None, None)
        self._stages.append(
            (gather, {_SOURCE: (INPUT, 0), _SOURCE_ROWS: (INPUT_ROWS, 0), _TARGET: x, _TOKENS: (COUNT, 0)})
        )
        self._project(first, x, y, (last.inputs, "f32"), activation, {_TARGET: x})
        self._project(last, x, y, (last.outputs, name), None, {_TARGET: (OUTPUT, 0), _TARGET_ROWS: (OUTPUT_ROWS, 0)})
        self._functions = np.array([function for function, _ in self._stages], np.int64)
        table = np.array([[task.get(n, (0, 0)) for n in range(panels.FIELDS)] for _, task in self._stages], np.int64)
        self._bases, self._tasks = table[..., 0].copy(), table[..., 1].copy()

    def _project(
        self,
        projection: Projection,
        x: _Field,
        y: _Field,
        result: _Rows,
        activation: Activation | None,
        target: dict[int, _Field],
    ) -> None:
        """The product and any adapter's, into `y`. Then the bias and any activation, into `target`."""
        (functions, job), spare, count = projection.matrix.stages(codes.F32), (SCRATCH, self._spare), (COUNT, 0)
        task = {n: (WEIGHTS if n in (codes.DATA, codes.SCALES) else 0, int(value)) for n, value in enumerate(job)}
        task |= {codes.INPUT: x, codes.OUTPUT: y, panels.TOKENS: count, panels.SCRATCH: spare}
        self._stages += [(function, task) for function in functions]
        if adapter := projection.adapter:
            task = {
                low_rank.X: x,
                low_rank.Y: y,
                low_rank.A: (ADAPTERS, adapter.down.data_ptr()),
                low_rank.B: (ADAPTERS, adapter.up.data_ptr()),
                low_rank.SCALE: (0, native.bits_of(adapter.scale)),
                low_rank.TOKENS: count,
                low_rank.RANK: (0, len(adapter.down)),
                low_rank.INPUTS: (0, projection.inputs),
                low_rank.OUTPUTS: (0, projection.outputs),
                low_rank.SCRATCH: spare,
            }
            self._stages += [(function, task) for function in low_rank.kernels(codes.F32)]
        task, bias = {_SOURCE: y, _TOKENS: count, **target}, None
        if projection.bias is not None:
            task[_BIAS], bias = (WEIGHTS, projection.bias.data_ptr()), codes.FLOAT_NAMES[KINDS[projection.bias.dtype]]
        self._stages.append((_row_kernel((projection.outputs, "f32"), result, bias, activation), task))

    def run(self, pieces: np.ndarray) -> None:
        """`pieces` lacks only its scratch memory. None may have more than `panels.MOST_TOKENS` tokens."""
        threads, most = products.use_threads(torch.get_num_threads()), panels.MOST_TOKENS
        spare = max(
            panels.scratch_bytes(most, self._columns, threads), low_rank.scratch_bytes(most, self._rank, threads)
        )
        pieces[:, SCRATCH] = scratch(self._spare + spare)
        products.for_each_piece(self._functions, self._tasks, self._bases, pieces, threads)
