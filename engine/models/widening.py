"""fp32 products for a half-precision trunk, on CPUs where half-precision products are slow."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pagemoe.kernels.matrix import Matrix
from pagemoe.kernels.precision import add_product, product

_HALVES = (torch.bfloat16, torch.float16)
_PRODUCTS = frozenset(
    {torch.matmul, torch.bmm, Tensor.matmul, Tensor.__matmul__, F.conv1d, F.scaled_dot_product_attention}
)


class Widening(TorchFunctionMode):
    """A mode, because routers and attention call these functions directly and not through a module."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and not kwargs and _is_half(args[0]) and args[0].numel() > args[0].shape[-1]:
            x, weight, *bias = args
            y = _WideLinear.apply(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], len(weight))
            return y if not bias or bias[0] is None else y + bias[0]
        if func in _PRODUCTS and args and _is_half(args[0]):
            wide = func(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})
            return wide.to(args[0].dtype)
        return func(*args, **kwargs)


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in _HALVES


def _widened(value: Any) -> Any:
    return value.float() if _is_half(value) else value


class _WideLinear(torch.autograd.Function):
    """Casts the weight a block at a time, and saves it uncast: no fp32 copy of it ever exists."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        y = Matrix(weight.detach()).apply_to_many(x.detach())
        return product(x.float(), weight.T).to(x.dtype) if y is None else y

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        dy, dx, d_weight = dy.float(), None, None
        if ctx.needs_input_grad[0]:
            dx = product(dy, weight).to(x.dtype)
        if ctx.needs_input_grad[1]:
            d_weight = dy.new_empty(weight.shape, dtype=weight.dtype)
            add_product(d_weight, dy.T, x.float(), fresh=True)
        return dx, d_weight
