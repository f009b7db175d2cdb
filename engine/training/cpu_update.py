"""Adafactor through the CPU kernels, for the bf16 matrices that experts are made of."""

import math
from typing import Any

import numpy as np
import torch

from pagemoe.kernels.matrix import LEAST_WEIGHTS, cpu_kernels
from pagemoe.kernels.rounding import NOISE_RUN, Operand, noise_for

_MOST_WEIGHTS = 1 << 23  # a tensor on disk is read whole


def suits(weight: Operand, grad: Operand) -> bool:
    """This must not depend on where an operand lives, or spilling would change the result."""
    if weight.device.type != "cpu" or not weight.rows.dtype == grad.rows.dtype == torch.bfloat16:
        return False
    sized = len(weight.shape) == 2 and LEAST_WEIGHTS <= math.prod(weight.shape) <= _MOST_WEIGHTS
    return sized and weight.shape[1] <= NOISE_RUN and cpu_kernels() is not None


def adafactor(weight: Operand, grad: Operand, state: dict[str, Operand], step: int, group: Any) -> None:
    from pagemoe.kernels.cpu import adafactor as kernels

    cpu_kernels().use_threads(torch.get_num_threads())
    (rows, columns), matrix = weight.shape, weight.rows[...].contiguous()
    w, g = (tensor.view(torch.uint16).numpy() for tensor in (matrix, grad.rows[...].contiguous()))
    (by_row, of_weight), by_column = np.empty((2, rows), np.float32), np.zeros((kernels.BANDS, columns), np.float32)
    kernels.sum_squares(w, g, np.float32(grad.factor), by_row, by_column, of_weight)

    moments = {name: operand.read(...) for name, operand in state.items()}
    for name, mean in (("row_var", by_row[:, None] / columns), ("col_var", by_column.sum(0, keepdims=True) / rows)):
        state[name].write(..., moments[name].lerp_(torch.from_numpy(mean), step ** group["beta2_decay"]))
    (least, least_scale), lr = group["eps"], float(group["lr"])
    least = torch.finfo(torch.float32).eps if least is None else least
    shares = (moments["row_var"] / moments["row_var"].mean().clamp_(min=least)).view(-1).numpy()
    variances = moments["col_var"].view(-1).numpy(), np.float32(least * least)
    kernels.sum_directions(g, np.float32(grad.factor), shares, *variances, by_row)

    direction, scale = (math.sqrt(sums.sum(dtype=np.float64) / w.size) for sums in (by_row, of_weight))
    size = np.float32(grad.factor * max(least_scale, scale) * min(lr, step**-0.5) / max(1.0, direction / group["d"]))
    kept, height = np.float32(1 - lr * group["weight_decay"]), NOISE_RUN // columns
    for start in range(0, rows, height):
        run = slice(start, start + height)
        noise = noise_for(w[run].size, weight.device, *weight.seed, start).view(-1, columns).numpy()
        kernels.step(w[run], g[run], size, shares[run], *variances, kept, noise)
    weight.rows[...] = matrix  # free where `matrix` is the weight itself, and it tells autograd of the change
