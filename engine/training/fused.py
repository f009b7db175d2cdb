"""The optimisers' updates as fused kernels, which neither widen a tensor in memory nor make the host wait.

The same tensor of a whole wave of experts goes through each launch. A tensor that is not on the device goes through
the same kernels a block at a time, and gets the bits that it would get there.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pagemoe.kernels import backends, selfcheck
from pagemoe.kernels.rounding import Index, Operand
from pagemoe.memory.needs import UPDATE_BAND_ROWS, UPDATE_BLOCK_ELEMENTS
from pagemoe.pager.buffers import round_up
from pagemoe.training.change import Change, Update

_Types = tuple[tuple[str, torch.dtype], ...]
_STEP, _BAND = 1024, {"HEIGHT": UPDATE_BAND_ROWS, "WIDTH": 64}
_CHECK_ROWS, _CHECK_COLUMNS = 67, 80
_CHECK_GROUP = {"lr": 0.25, "weight_decay": 0.5, "betas": (0.8, 0.9), "beta2_decay": -0.8, "d": 0.5}


def choose(fused: Update, plain: Update, change: Change) -> Update:
    """The choice must not depend on where an operand lives."""
    weight = change.weight
    if not backends.runs_triton(weight.device) or weight.rows.dtype not in backends.DTYPES or 0 in weight.shape:
        return plain
    parameter = weight.rows if weight.mirror is None else weight.mirror
    if (isinstance(parameter, Tensor) and not parameter.is_contiguous()) or (
        fused is adafactor and len(weight.shape) > 2
    ):
        return plain
    named = {"weight": weight.rows, "grad": change.grad.rows, "mirror": weight.mirror}
    named |= {name: operand.rows for name, operand in change.state.items()}
    types = tuple((name, rows.dtype) for name, rows in named.items() if rows is not None)
    return fused if checked(fused, plain, weight.device, types) else plain


def adamw(changes: Sequence[Change], group: Any) -> None:
    from pagemoe.kernels.triton.updates import adamw_kernel

    lr, (beta1, beta2), shape = float(group["lr"]), group["betas"], changes[0].weight.shape
    numbers = [(lr / (1 - beta1**change.step), (1 - beta2**change.step) ** -0.5) for change in changes]
    common = 1 - lr * group["weight_decay"], 1 - beta1, 1 - beta2, group["eps"]
    for rows in _blocks(changes[0]):
        size, first = math.prod(shape), 0
        if isinstance(rows, slice):
            size, first = (count * size // shape[0] for count in (rows.stop - rows.start, rows.start))
        moments = [(change.state["exp_avg"], change.state["exp_avg_sq"]) for change in changes]
        with _staged(changes, moments, numbers, rows, rows) as (table, launch):
            launch(adamw_kernel, -(-size // _STEP), table, size, first, *map(float, common), STEP=_STEP)


def adafactor(changes: Sequence[Change], group: Any) -> None:
    """A step's size depends on the whole tensor, so its gradient is read three times. The host reads no sum."""
    from pagemoe.kernels.triton import updates

    like, lr, (least, least_scale) = changes[0].weight, float(group["lr"]), group["eps"]
    is_matrix, least = len(like.shape) == 2, torch.finfo(torch.float32).eps if least is None else float(least)
    (rows, columns), height = like.shape if is_matrix else (1, math.prod(like.shape)), _BAND["HEIGHT"]
    bands, blocks = -(-rows // height), list(_blocks(changes[0])) if is_matrix else [...]
    by_column = round_up(updates.TOTALS.value + 2 * bands + rows, 16)
    sums = torch.empty(
        (len(changes), round_up(by_column + bands * columns, 16)), dtype=torch.float32, device=like.device
    )
    names = ("row_var", "col_var") if is_matrix else ("variance", "variance")
    moments = [(change.state[names[0]], change.state[names[1]]) for change in changes]
    numbers = [(change.step ** group["beta2_decay"], min(lr, change.step**-0.5)) for change in changes]
    common = least * least, least_scale, 1 / (rows * columns), group["d"], 1 - lr * group["weight_decay"]
    scratch, stage = (sums, sums.stride(0)), partial(_staged, changes, moments, numbers)

    def statistics(table: Tensor, launch: Callable[..., None], first: int, count: int) -> None:
        launch(updates.statistics_kernel, count, table, *scratch, by_column, rows, columns, first, **_BAND)
        if first + count == bands:
            grid = -(-columns // _BAND["WIDTH"]) + is_matrix, len(changes)
            given = table, *scratch, by_column, rows, columns, least
            backends.launch(updates.moments_kernel, grid, *given, MATRIX=is_matrix, **_BAND, enable_fp_fusion=False)

    def directions(table: Tensor, launch: Callable[..., None], first: int, count: int, *, steps: bool) -> None:
        given = table, *scratch, rows, columns, first, *map(float, common)
        launch(updates.adafactor_kernel, count, *given, STEPS=steps, MATRIX=is_matrix, **_BAND)
        if first + count == bands and not steps:
            backends.launch(updates.totals_kernel, (2, len(changes)), *scratch, bands, STEP=_STEP)

    passes = statistics, partial(directions, steps=False), partial(directions, steps=True)
    for together in [passes] if len(blocks) == 1 else [(each,) for each in passes]:
        for index in blocks:
            start, stop = (index.start, index.stop) if isinstance(index, slice) else (0, rows)
            moves = passes[0] in together and stop == rows
            with stage(index, ..., weights_change=passes[2] in together, moments_change=moves) as staged:
                for each in together:
                    each(*staged, start // height, -(-(stop - start) // height))


def _blocks(change: Change) -> Iterator[Index]:
    """Runs of whole bands of rows. There is one unless a large operand is not on the device."""
    shape, operands = change.weight.shape, (change.weight, change.grad, *change.state.values())
    if not shape or all(operand.is_on_device for operand in operands if operand.shape == shape):
        yield ...
        return
    step = max(1, UPDATE_BLOCK_ELEMENTS // math.prod(shape[1:]) // UPDATE_BAND_ROWS) * UPDATE_BAND_ROWS
    yield from (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


@contextmanager
def _staged(
    changes: Sequence[Change],
    moments: Sequence[tuple[Operand, Operand]],
    numbers: Sequence[tuple[float, float]],
    rows: Index,
    moment_rows: Index,
    *,
    weights_change: bool = True,
    moments_change: bool = True,
) -> Iterator[tuple[Tensor, Callable[..., None]]]:
    """The kernels' table of these rows of each tensor, and what launches one over a number of programs for each."""
    from pagemoe.kernels.triton.formats import TYPES

    fields, held, changed = [], [], list[tuple[Operand, Index, Any]]()
    for change, pair in zip(changes, moments, strict=True):
        weight, own = change.weight, {moment: moment.stored(moment_rows) for moment in dict.fromkeys(pair)}
        mirror = None if weight.mirror is None else weight.mirror[rows]
        held.append(tensors := (weight.stored(rows), mirror, change.grad.stored(rows), *map(own.get, pair)))
        changed += [(weight, rows, tensors[0])] * weights_change
        changed += [(moment, moment_rows, block) for moment, block in own.items()] * moments_change
        seeds = (operand.kernel_seed() for operand in (weight, *pair))
        fields.append([*(0 if t is None else t.data_ptr() for t in tensors), *seeds, change.step, change.fresh])
    values = np.array([(c.grad.factor, *own) for c, own in zip(changes, numbers, strict=True)], np.float32)
    table = np.concatenate([np.array(fields, np.int64), values.view(np.int32)], 1)
    types = zip(("WEIGHT", "MIRROR", "GRAD", "MOMENT"), held[0], strict=False)
    constants = {name: None if tensor is None else TYPES[tensor.dtype] for name, tensor in types}

    def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
        # Contraction could differ between the forms that Triton compiles for a block and for a whole tensor.
        options |= constants | {"ALIGNED": not (table[:, : len(held[0])] % 16).any(), "enable_fp_fusion": False}
        backends.launch(kernel, (programs, len(changes)), *arguments, **options)

    yield backends.upload(table, changes[0].weight.device), launch
    for operand, index, block in changed:
        operand.put_back(index, block)


@cache
def checked(fused: Update, plain: Update, device: torch.device, types: _Types) -> bool:
    shape = (_CHECK_COLUMNS,) if "variance" in dict(types) else (_CHECK_ROWS, _CHECK_COLUMNS)
    shapes = {"row_var": (_CHECK_ROWS, 1), "col_var": (1, _CHECK_COLUMNS)}

    def stepped(update: Update) -> list[Tensor]:
        generator, changes, every = torch.Generator().manual_seed(0), [], list[Tensor]()
        for step in (3, 1):
            tensors = {}
            for name, dtype in types:
                values = torch.rand(shapes.get(name, shape), generator=generator, dtype=torch.float32, device="cpu")
                tensors[name] = (2 * values - 1 if name == "grad" else values + 0.5).to(device, dtype)
            operands = {name: Operand(tensor, torch.float32, device, (name,)) for name, tensor in tensors.items()}
            weight, grad, _ = operands.pop("weight"), operands.pop("grad"), operands.pop("mirror", None)
            weight.mirror, grad.factor = tensors.get("mirror"), 0.5
            changes.append(Change(weight, grad, operands, step, fresh=step == 1))
            every += tensors.values()
        update(changes, _CHECK_GROUP | {"eps": 0.1 if fused is adamw else (None, 1e-3)})
        return every

    def compare() -> None:
        for found, expected in zip(stepped(fused), stepped(plain), strict=True):
            eps = torch.finfo(found.dtype).eps
            selfcheck.assert_near(found, expected, max(2 * eps, 1e-5))
            bias = max(3 * eps * found.numel() ** -0.5, 1e-5)  # of the rounding
            selfcheck.assert_near(found.double().abs().mean(), expected.double().abs().mean(), bias)

    return selfcheck.passes(f"the fused {fused.__name__} kernel", compare)
