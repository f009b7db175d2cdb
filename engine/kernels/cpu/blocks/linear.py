"""Projections in a program. Most are jobs for `products`; the kernels here take the shapes that it does not."""

from collections.abc import Sequence

import torch
from llvmlite import ir

from pagemoe.kernels.cpu.blocks import machine, pointwise
from pagemoe.kernels.cpu.blocks.arrays import Array, add_product, each, lanes_of, run_sums, zeros
from pagemoe.kernels.cpu.blocks.program import Place, Program
from pagemoe.kernels.cpu.simd import Value, concat
from pagemoe.kernels.matrix import KINDS, Matrix
from pagemoe.kernels.projection import Activation, Projection
from pagemoe.quant import codes

Product = tuple[Projection, Place, Place]  # with its input and its output
_PULLED_COLUMNS = 1024  # by one thread
_PULLED_ROWS = 4  # at a time


def can_multiply(matrix: Matrix) -> bool:
    if matrix.format is not None:
        return _is_job(matrix)
    return matrix.data.dtype in KINDS and (matrix.data.is_contiguous() or matrix.data.T.is_contiguous())


def _is_job(matrix: Matrix) -> bool:
    format = matrix.format
    known = matrix.data.dtype in KINDS if format is None else format.cpu_decoder and not format.block[1] % codes.GROUP
    return bool(known) and matrix.shape[1] % codes.GROUP == 0 and matrix.data.is_contiguous()


def project(program: Program, products: Sequence[Product]) -> None:
    """Projections that do not depend on one another."""
    lows = [program.scratch(len(p.adapter.down)) if p.adapter else None for p, _, _ in products]
    plain = [(p.matrix, machine.WEIGHTS, x, y) for p, x, y in products]
    for (p, x, _), low in zip(products, lows, strict=True):
        plain += [(Matrix(p.adapter.down), machine.ADAPTERS, x, low)] if p.adapter and low else []
    assert all(matrix.shape == (y.size, x.size) for matrix, _, x, y in plain), "a block's sizes do not agree"
    with program.group():
        for matrix, page, x, y in plain:
            if _is_job(matrix):
                _add_job(program, matrix, page, x, y)
    with program.group():
        for matrix, page, x, y in plain:
            if not _is_job(matrix) and matrix.data.is_contiguous():
                program.call(dot_rows, y, program.place(matrix.data, page), x, spread=True)
            elif not _is_job(matrix):
                _pull_dense(program, program.place(matrix.data, page), x, y)
    with program.group():
        for (p, _, y), low in zip(products, lows, strict=True):
            if p.adapter:
                up = program.place(p.adapter.up, machine.ADAPTERS)
                program.call(dot_rows, y, up, low, spread=True, scale=p.adapter.scale)
    for p, _, y in products:
        if p.bias is not None:
            program.call(pointwise.add, y, y, p.bias)


def project_all(program: Program, projections: Sequence[Projection], x: Place) -> Place:
    """Their outputs, end to end."""
    y = program.scratch(sum(p.outputs for p in projections))
    parts = y.split([p.outputs for p in projections])
    project(program, [(p, x, part) for p, part in zip(projections, parts, strict=True)])
    return y


def mlp(program: Program, inner: Place, activation: Activation, output: Projection, y: Place) -> None:
    """All of an MLP that follows its first projection."""
    active = program.scratch(output.inputs)
    program.call(pointwise.activate, active, inner, activation=activation)
    project(program, [(output, active, y)])


def pull(program: Program, products: Sequence[Product]) -> None:
    """`y = x @ matrix` for projections of the trunk that have no bias."""
    with program.group():
        for p, x, y in products:
            if p.matrix.format is None:
                _pull_dense(program, program.place(p.matrix.data), x, y)
            else:
                program.hold(p.matrix)
                job, rows = torch.from_numpy(p.matrix.descriptor(program.dtype)), program.scratch(_PULLED_ROWS * y.size)
                program.call(add_quantised_rows, y, job, x, rows, spread=True)
    for p, x, y in products:
        if p.adapter:
            low = program.scratch(len(p.adapter.down))
            program.call(add_rows, low, p.adapter.up, x, stride=low.size)
            program.call(add_rows, y, p.adapter.down, low, stride=y.size, scale=p.adapter.scale)


def _add_job(program: Program, matrix: Matrix, page: int, x: Place, y: Place) -> None:
    program.hold(matrix)
    job: list[int | Place] = matrix.descriptor(program.dtype).tolist()
    for field in (codes.DATA, codes.SCALES) if matrix.data.is_meta else ():
        job[field] = Place(page, int(job[field]), 0)  # type: ignore[arg-type]
    job[codes.INPUT], job[codes.OUTPUT] = x, y
    program.add(machine.MULTIPLY, job)


def _pull_dense(program: Program, matrix: Place, x: Place, y: Place) -> None:
    for start in range(0, y.size, _PULLED_COLUMNS):
        part = y.part(start, min(_PULLED_COLUMNS, y.size - start))
        program.call(add_rows, part, matrix.part(start, part.size), x, spread=True, stride=y.size)


def dot_rows(_: Value, y: Array, matrix: Array, x: Array, *, scale: float | None = None) -> None:
    """`y = matrix @ x`, or with a `scale` that multiple of it added to `y`."""
    code, columns, width = y.code, x.count, lanes_of(y.code)

    def some_rows(first: Value, count: int) -> None:
        def step(i: Value, lanes: int, *totals: Value) -> list[Value]:
            rows, values = (matrix.read((first + n) * columns + i, lanes) for n in range(count)), x.read(i, lanes)
            return [add_product(total, row, values) for total, row in zip(totals, rows, strict=True)]

        if width % columns == 0 and count == width:  # whole rows fit a vector, as with an adapter of low rank
            repeated = concat([x.read(0, columns)] * (width // columns))
            found = run_sums(
                [matrix.read(first * columns + n * width, width) * repeated for n in range(columns)], columns
            )
        else:
            found = run_sums(each(code, columns, step, [zeros(code)] * count), width)
        y.write(first, found if scale is None else found.fma(scale, y.read(first, count)))

    each(code, y.count, some_rows)


def add_rows(_: Value, y: Array, matrix: Array, x: Array, *, stride: int, scale: float | None = None) -> None:
    """`y = x @ matrix`, or with a `scale` that multiple of it added to `y`."""
    if scale is None:
        _clear(y)

    def some_rows(first: Value, count: int) -> None:
        rows = [matrix.part((first + n) * stride, y.count) for n in range(count)]
        _add_to(y, rows, [x.item(first + n) * (1 if scale is None else scale) for n in range(count)], count * stride)

    each(y.code, x.count, some_rows, step=_PULLED_ROWS)


def add_quantised_rows(_: Value, y: Array, job: Array, x: Array, scratch: Array) -> None:
    """`y = x @ matrix`, for the matrix that `job` describes."""
    code, i64 = y.code, ir.IntType(64)
    read = code.builder.inttoptr(job.item(codes.READ).ir, ir.FunctionType(ir.VoidType(), [i64] * 4).as_pointer())
    _clear(y)

    def some_rows(first: Value, count: int) -> None:
        rows = [scratch.part(n * y.count, y.count) for n in range(count)]
        for n, row in enumerate(rows):
            code.builder.call(read, [job.address.ir, (first + n).ir, i64(codes.F32), row.address.ir])
        _add_to(y, rows, [x.item(first + n) for n in range(count)])

    each(code, x.count, some_rows, step=_PULLED_ROWS)


def _clear(y: Array) -> None:
    each(y.code, y.count, lambda i, lanes: y.write(i, zeros(y.code, lanes)))


def _add_to(y: Array, rows: Sequence[Array], factors: Sequence[Value], ahead: int = 0) -> None:
    def step(i: Value, lanes: int) -> None:
        total = y.read(i, lanes)
        for row, factor in zip(rows, factors, strict=True):
            if ahead:
                row.at(i + ahead).prefetch()
            total = row.read(i, lanes).fma(factor, total)
        y.write(i, total)

    each(y.code, y.count, step)
