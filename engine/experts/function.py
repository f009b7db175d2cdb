"""Paged experts under autograd and torch.func. Only inputs and routing are saved, never a slot."""

from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from pagemoe.pager.errors import PagemoeError
from pagemoe.torch_internals import transforms_active, will_execute

if TYPE_CHECKING:
    from pagemoe.experts.module import ExpertsModule


def run_experts(module: "ExpertsModule", hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    if not torch.is_grad_enabled() and not transforms_active():
        return module.dispatcher.forward(module.pager.step, hidden, index, weights)
    # The anchor stands for the pages: it puts them in the graph even when no input needs a gradient.
    placeholder = _Save.apply(module.anchor.view(1), hidden, index, weights, module)
    return _Compute.apply(placeholder, hidden.detach(), index, weights.detach(), module)


def _fold(size: int, dims: tuple[int | None, ...], *tensors: Tensor) -> list[Tensor]:
    """Tokens are independent, so a vmapped batch is just more tokens."""
    return [
        (tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)).flatten(0, 1)
        for tensor, dim in zip(tensors, dims, strict=False)
    ]


class _Save(torch.autograd.Function):
    """Saves the inputs and owns the backward pass, but computes nothing.

    Recomputing a checkpointed layer stops at its last saved tensor. Saving before computing lets
    it stop short of the experts, which backward recomputes for itself while it has them in slots.
    """

    @staticmethod
    def forward(anchor: Tensor, hidden: Tensor, index: Tensor, weights: Tensor, module: "ExpertsModule") -> Tensor:
        return hidden.new_zeros(()).expand(len(hidden), module.local.output_size)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, hidden, index, weights, ctx.module = inputs
        ctx.save_for_backward(hidden, index, weights)
        ctx.version = ctx.module.local.version

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.version != ctx.module.local.version:
            raise PagemoeError(
                "experts changed between forward and backward; run forward again after a step, and note "
                "that step_in_backward cannot train experts that are used twice in one pass"
            )
        # `torch.autograd.grad` for an input does not reach the anchor, and so leaves the pages alone.
        train = ctx.needs_input_grad[0] and will_execute(ctx.next_functions[0][0])
        d_hidden, d_weights = _Backward.apply(*ctx.saved_tensors, dy, ctx.module, train)
        return None, d_hidden, None, d_weights, None

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], anchor: Tensor, *args: Any) -> tuple[Tensor, int]:
        placeholder = _Save.apply(anchor, *_fold(info.batch_size, dims[1:], *args[:3]), args[3])
        return placeholder.unflatten(0, (info.batch_size, -1)), 0


class _Compute(torch.autograd.Function):
    """Computes the output, and passes its gradient to the placeholder."""

    @staticmethod
    def forward(placeholder: Tensor, hidden: Tensor, index: Tensor, weights: Tensor, module: "ExpertsModule") -> Tensor:
        return module.dispatcher.forward(module.pager.step, hidden, index, weights)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        """Nothing is saved."""

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return dy, None, None, None, None

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
        output = _Compute.apply(*_fold(info.batch_size, dims, *args[:4]), args[4])
        return output.unflatten(0, (info.batch_size, -1)), 0


class _Backward(torch.autograd.Function):
    """A function of its own, so that torch.func hands it plain tensors and can vmap it."""

    @staticmethod
    def forward(
        hidden: Tensor, index: Tensor, weights: Tensor, dy: Tensor, module: "ExpertsModule", train: bool
    ) -> tuple[Tensor, Tensor]:
        if train:
            module.expect_gradients()
        return module.dispatcher.backward(module.pager.step, hidden, index, weights, dy, train)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        """Nothing is saved."""

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise PagemoeError("paged experts have no second derivative")

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[tuple[Tensor, ...], tuple[int, int]]:
        found = _Backward.apply(*_fold(info.batch_size, dims, *args[:4]), *args[4:])
        return tuple(gradient.unflatten(0, (info.batch_size, -1)) for gradient in found), (0, 0)
