"""The optimisers' updates as fused kernels, which neither widen a tensor in memory nor make the host wait.

A tensor on disk goes through the same kernels a block at a time, and gets the bits that it would get on the device.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pagemoe.kernels import backends, selfcheck
from pagemoe.kernels.rounding import Index, Operand
from pagemoe.memory.needs import UPDATE_BLOCK_ELEMENTS

Update = Callable[[Operand, Operand, dict[str, Operand], int, Any], None]
_Types = tuple[tuple[str, torch.dtype], ...]
_STEP, _BAND = 1024, {"HEIGHT": 16, "WIDTH": 256}
_BLOCK_ROWS = 16  # a block is whole bands, and is aligned as its tensor is
_CHECK_SHAPE = (35, 272)
_CHECK_GROUP = {"lr": 0.25, "weight_decay": 0.5, "betas": (0.8, 0.9), "beta2_decay": -0.8, "d": 0.5}


def choose(fused: Update, plain: Update, weight: Operand, grad: Operand, state: dict[str, Operand]) -> Update:
    """The choice must not depend on where an operand lives."""
    if (
        not backends.runs_triton(weight.device)
        or weight.rows.dtype not in backends.DTYPES
        or not math.prod(weight.shape)
    ):
        return plain
    parameter = weight.rows if weight.mirror is None else weight.mirror
    if (isinstance(parameter, Tensor) and not parameter.is_contiguous()) or (
        fused is adafactor and len(weight.shape) != 2
    ):
        return plain
    named = {"weight": weight.rows, "grad": grad.rows, "mirror": weight.mirror} | {k: o.rows for k, o in state.items()}
    types = tuple((name, rows.dtype) for name, rows in named.items() if rows is not None)
    return fused if checked(fused, plain, weight.device, types) else plain


def adamw(weight: Operand, grad: Operand, state: dict[str, Operand], step: int, group: Any) -> None:
    from pagemoe.kernels.triton.updates import adamw_kernel

    changing, lr, (beta1, beta2) = (weight, state["exp_avg"], state["exp_avg_sq"]), float(group["lr"]), group["betas"]
    step_size, correction = lr / (1 - beta1**step), (1 - beta2**step) ** -0.5
    numbers = grad.factor, 1 - lr * group["weight_decay"], 1 - beta1, 1 - beta2, step_size, correction, group["eps"]
    seeds = [operand.kernel_seed() for operand in changing]
    for index, first in _blocks(grad, *changing):
        w, m, v = blocks = [operand.stored(index) for operand in changing]
        tensors = w, None if weight.mirror is None else weight.mirror[index], grad.stored(index), m, v
        arguments = *tensors, w.numel(), first, *seeds, *map(float, numbers), _STEP
        # Contraction could differ between the forms that Triton compiles for a block and for a whole tensor.
        backends.launch(adamw_kernel, (-(-w.numel() // _STEP),), *arguments, enable_fp_fusion=False)
        for operand, block in zip(changing, blocks, strict=True):
            operand.put_back(index, block)


def adafactor(weight: Operand, grad: Operand, state: dict[str, Operand], step: int, group: Any) -> None:
    """For a matrix. The step's size depends on the whole of it, so its gradient is read three times."""
    from pagemoe.kernels.triton.updates import adafactor_kernel, statistics_kernel

    (rows, columns), height = weight.shape, _BAND["HEIGHT"]
    options: dict[str, Any] = _BAND | {"enable_fp_fusion": False}
    blocks = list(_blocks(grad, weight))
    sums = torch.empty((3, rows), dtype=torch.float32, device=weight.device)  # squares by row
    of_weights, of_directions, of_gradients = sums
    bands = sums.new_empty((-(-rows // height), columns))
    for index, first in blocks:
        w, own = weight.stored(index), bands[first // columns // height :]
        arguments = w, grad.stored(index), of_gradients[index], own, of_weights[index], len(w), columns
        backends.launch(statistics_kernel, (-(-len(w) // height),), *arguments, float(grad.factor), **options)

    moments = {name: operand.stored(...) for name, operand in state.items()}
    for name, mean in (("row_var", of_gradients[:, None] / columns), ("col_var", bands.sum(0, keepdim=True) / rows)):
        state[name].put_back(..., moments[name].lerp_(mean, step ** group["beta2_decay"]))
    (least, least_scale), lr = group["eps"], float(group["lr"])
    least = torch.finfo(torch.float32).eps if least is None else least
    shares = moments["row_var"] / moments["row_var"].mean().clamp_(min=least)
    numbers = grad.factor, least * least, least_scale, 1 / (rows * columns), min(lr, step**-0.5), group["d"]
    constants = weight.kernel_seed(), *map(float, numbers), float(1 - lr * group["weight_decay"])

    def run(index: Index, first: int, *stepping: Tensor | None) -> None:
        g = grad.stored(index)
        arguments = g, shares[index], moments["col_var"], of_directions[index], *stepping, len(g), columns, first
        backends.launch(adafactor_kernel, (-(-len(g) // height),), *arguments, *constants, **options)

    for index, first in blocks:
        run(index, first, None, None, None)
    totals = sums[:2].sum(1)
    for index, first in blocks:
        run(index, first, w := weight.stored(index), None if weight.mirror is None else weight.mirror[index], totals)
        weight.put_back(index, w)


def _blocks(*operands: Operand) -> Iterator[tuple[Index, int]]:
    """Runs of rows, and the number of each one's first element. There is one run unless an operand is on disk."""
    shape = operands[0].shape
    if not shape or all(isinstance(operand.rows, Tensor) for operand in operands):
        yield ..., 0
        return
    width = math.prod(shape[1:])
    step = max(1, UPDATE_BLOCK_ELEMENTS // width // _BLOCK_ROWS) * _BLOCK_ROWS
    yield from ((slice(start, min(start + step, shape[0])), start * width) for start in range(0, shape[0], step))


@cache
def checked(fused: Update, plain: Update, device: torch.device, types: _Types) -> bool:
    def stepped(update: Update) -> dict[str, Tensor]:
        generator, (rows, columns) = torch.Generator().manual_seed(0), _CHECK_SHAPE
        shapes, tensors = {"row_var": (rows, 1), "col_var": (1, columns)}, {}
        for name, dtype in types:
            values = torch.rand(shapes.get(name, _CHECK_SHAPE), generator=generator, dtype=torch.float32, device="cpu")
            tensors[name] = (2 * values - 1 if name == "grad" else values + 0.5).to(device, dtype)
        operands = {name: Operand(tensor, torch.float32, device, (name,)) for name, tensor in tensors.items()}
        weight, grad, _ = operands.pop("weight"), operands.pop("grad"), operands.pop("mirror", None)
        weight.mirror, grad.factor = tensors.get("mirror"), 0.5
        update(weight, grad, operands, 3, _CHECK_GROUP | {"eps": 0.1 if fused is adamw else (None, 1e-3)})
        return tensors

    def compare() -> None:
        for found, expected in zip(stepped(fused).values(), stepped(plain).values(), strict=True):
            eps = torch.finfo(found.dtype).eps
            selfcheck.assert_near(found, expected, max(2 * eps, 1e-5))
            selfcheck.assert_near(
                found.double().mean(), expected.double().mean(), max(eps / 20, 1e-5)
            )  # rounding's bias

    return selfcheck.passes(f"the fused {fused.__name__} kernel", compare)
