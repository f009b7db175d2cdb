"""A bank of experts as an `nn.Module`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from pagemoe.experts.function import run_experts
from pagemoe.experts.layer import ExpertLayer
from pagemoe.experts.maths import BIAS
from pagemoe.experts.pager import ExpertPager
from pagemoe.memory.machine import free_ram, resolve_device
from pagemoe.memory.plan import WINDOW
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.layout import Tensors
from pagemoe.pager.pool import Pool
from pagemoe.units import format_size


class ExpertsModule(nn.Module):
    """`anchor` is one number that stands for the pages wherever torch expects a tensor.

    Its `requires_grad` says whether they train. Its `grad` is -0.0 while they hold gradients: either
    form of `zero_grad` erases that, and clipping does not.
    """

    def __init__(self, bank: ExpertLayer, anchor: Tensor) -> None:
        super().__init__()
        self.bank, self.anchor = bank, anchor
        self.pager, self.layer, self.num_experts = bank.pager, bank.layer, bank.count
        self.pages_in_state_dict = True
        self._has_gradients = False
        self.pager.gradients.watchers.append(self._notice_zero_grad)

    def forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The weighted sum of each token's experts: `[tokens, hidden]`, and `[tokens, k]` twice."""
        if hidden.shape[-1:] != (self.bank.input_size,) or not (
            top_k_index.shape == top_k_weights.shape and top_k_index.shape[:-1] == hidden.shape[:-1]
        ):
            shapes = ", ".join(str(list(tensor.shape)) for tensor in (hidden, top_k_index, top_k_weights))
            raise PagemoeError(f"experts take [tokens, {self.bank.input_size}], [tokens, k], [tokens, k], not {shapes}")
        if top_k_index.is_floating_point():
            raise PagemoeError("top_k_index must hold integers; the order is hidden, top_k_index, top_k_weights")
        if hidden.device != self.anchor.device:
            raise PagemoeError(f"the input is on {hidden.device}, but the experts are on {self.anchor.device}")
        if hidden.dim() == 2:
            return run_experts(self, hidden, top_k_index, top_k_weights)
        flat = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (hidden, top_k_index, top_k_weights))
        return run_experts(self, *flat).view(*hidden.shape[:-1], self.bank.output_size)

    def expect_gradients(self) -> None:
        """Called before a backward pass adds to this layer's gradient pages."""
        self.pager.check_trainable(experts=True)
        self._notice_zero_grad()
        self.anchor.grad, self._has_gradients = torch.full_like(self.anchor, -0.0), True
        self.pager.guard.install()
        if self.pager.frozen:
            self.pager.frozen = False
            self.pager.planner.invalidate()
        self.pager.planner.begin_training()

    def stacked(self, pool: Pool) -> Tensors:
        """Copies of the pages that this rank holds, on the CPU, stacked by expert as transformers keeps them."""
        specs, held = pool.layers[self.layer].layout.specs, self.bank.held
        stacks = {name: torch.empty((len(held), *spec.shape), dtype=spec.dtype) for name, spec in specs.items()}
        with self.pager.in_use(), pool.stream(self.bank.keys(held), window=WINDOW) as pages:
            for (_, expert), tensors, _ in pages:
                for name, tensor in tensors.items():
                    stacks[name][expert - held.start] = tensor
        return stacks

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.anchor.requires_grad_(requires_grad)
        return super().requires_grad_(requires_grad)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self.anchor.grad = None

    def extra_repr(self) -> str:
        specs = self.pager.weights.layers[self.layer].layout.specs
        return f"{self.num_experts} paged experts: " + ", ".join(f"{n} {list(s.shape)}" for n, s in specs.items())

    def _notice_zero_grad(self) -> None:
        if self._has_gradients and (self.anchor.grad is None or not self.anchor.grad.signbit()):
            self._has_gradients = False
            self.pager.gradients.clear(self.layer)

    def _pools(self) -> Iterator[Pool]:
        return (pool for pool in (self.pager.weights, self.pager.adapters) if self.layer in pool.layers)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Make `to`, `cuda`, `double` and the rest move the pages too."""
        before = self.anchor.detach().clone()
        super()._apply(fn, recurse)
        if not isinstance(self.anchor, nn.Parameter):
            self.anchor.data = fn(self.anchor.data)
        if (self.anchor.dtype, self.anchor.device) != (before.dtype, before.device):
            layer = self.pager.weights.layers[self.layer]
            dense = [name for name in layer.layout.specs if self.bank.maths.format is None or name.endswith(BIAS)]
            self.pager.define(
                self.pager.weights, self.layer, replace(layer, layout=layer.layout.cast(self.anchor.dtype, dense))
            )
            self.pager.planner.invalidate(resolve_device(self.anchor.device))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for pool in self._pools() if self.pages_in_state_dict else ():
            # Every layer's copy is about to be made, and the first must already refuse.
            later = (i for i in pool.layers if i >= self.layer)
            remaining = sum(pool.layers[i].layout.nbytes * len(self.pager.layers[i].held) for i in later)
            if remaining > free_ram():
                raise PagemoeError(
                    f"state_dict needs {format_size(remaining)} for the experts, more than the free RAM; "
                    "use save_pretrained or Trainer.save, which stream"
                )
            destination.update({prefix + name: stack for name, stack in self.stacked(pool).items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **kwargs: Any) -> None:
        missing, unexpected, errors = rest[2:5]
        known = {name for pool in self._pools() for name in pool.layers[self.layer].layout.specs} | set(self._modules)
        unexpected += [key for key in state_dict if key.removeprefix(prefix).partition(".")[0] not in known]
        for pool in self._pools() if self.pages_in_state_dict else ():
            stacks = {}
            for name, spec in pool.layers[self.layer].layout.specs.items():
                value, shape = state_dict.get(prefix + name), (len(self.bank.held), *spec.shape)
                if value is None:
                    missing.append(prefix + name)
                elif value.shape != shape:
                    errors.append(f"size mismatch for {prefix + name}: {list(value.shape)}, expected {list(shape)}")
                else:
                    stacks[name] = value.detach()
            self._overwrite(pool, stacks)

    def _overwrite(self, pool: Pool, stacks: dict[str, Tensor]) -> None:
        keys = self.bank.keys(self.bank.held if stacks else ())
        self.bank.version += 1
        with self.pager.in_use(), pool.stream(keys, write=True, window=WINDOW) as pages:
            for (_, expert), tensors, _ in pages:
                for name, stack in stacks.items():
                    tensors[name].copy_(stack[expert - self.bank.held.start])


def experts_in(model: nn.Module) -> list[ExpertsModule]:
    return [module for module in model.modules() if isinstance(module, ExpertsModule)]


def pagers_of(model: nn.Module) -> list[ExpertPager]:
    return list(dict.fromkeys(module.pager for module in experts_in(model)))


def trunk_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    anchors = {id(module.anchor) for module in experts_in(model)}
    return {name: parameter for name, parameter in model.named_parameters() if id(parameter) not in anchors}
