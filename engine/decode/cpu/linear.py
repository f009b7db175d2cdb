"""The trunk's projections, through the few-row kernels when they apply."""

from functools import partial

import torch
from torch import Tensor, nn

from pagemoe.kernels.matrix import FEW_ROWS, Matrix
from pagemoe.torch_internals import transforms_active


def untracked() -> bool:
    """True where nothing differentiates or casts what is computed, so that a raw kernel may compute it."""
    return not (torch.is_grad_enabled() or transforms_active() or torch.is_autocast_enabled("cpu"))


def speed_up_linears(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu and Matrix(module.weight).suits_kernels:
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def _forward(linear: nn.Linear, input: Tensor) -> Tensor:
    weight, width = linear.weight, linear.in_features
    if (
        input.numel() <= FEW_ROWS * width
        and input.shape[-1] == width
        and input.is_cpu
        and weight.is_cpu
        and untracked()
    ):
        y = Matrix(weight).apply_to_few(input.reshape(-1, width))
        if y is not None:
            y = y.view(*input.shape[:-1], -1)
            return y if linear.bias is None else y + linear.bias
    return nn.Linear.forward(linear, input)
