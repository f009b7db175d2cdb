"""A layer of experts as an `nn.Module`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from pagemoe.experts.function import run_experts
from pagemoe.experts.layer import Dispatcher
from pagemoe.experts.pager import ExpertPager
from pagemoe.experts.zero_grad import GradientFlag
from pagemoe.memory.machine import free_ram, resolve_device
from pagemoe.memory.plan import WINDOW
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.interrupts import Deferred
from pagemoe.pager.layout import Tensors
from pagemoe.pager.pool import Pool
from pagemoe.torch_internals import member_tables
from pagemoe.units import format_size


class ExpertsModule(nn.Module):
    """`anchor` is one number that stands for the pages in autograd. Its `requires_grad` says whether they train.

    `flag` is the parameter through which `zero_grad` reaches them. It may be the anchor itself.
    """

    def __init__(self, pager: ExpertPager, layer: int, anchor: Tensor, flag: nn.Parameter) -> None:
        super().__init__()
        self.pager, self.layer, self.local, self.anchor = pager, layer, pager.layers[layer], anchor
        self.num_experts, self.pages_in_state_dict = self.local.count, True
        self.local.dtype = anchor.dtype
        pager.cache.gradients.flags[layer] = GradientFlag(flag)

    @property
    def dispatcher(self) -> Dispatcher:
        return self.pager.dispatchers[self.layer]

    def forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The weighted sum of each token's experts: `[tokens, hidden]`, and `[tokens, k]` twice."""
        if hidden.shape[-1:] != (self.local.input_size,) or not (
            top_k_index.shape == top_k_weights.shape and top_k_index.shape[:-1] == hidden.shape[:-1]
        ):
            shapes = ", ".join(str(list(tensor.shape)) for tensor in (hidden, top_k_index, top_k_weights))
            raise PagemoeError(
                f"experts take [tokens, {self.local.input_size}], [tokens, k], [tokens, k], not {shapes}"
            )
        if top_k_index.is_floating_point():
            raise PagemoeError("top_k_index must hold integers; the order is hidden, top_k_index, top_k_weights")
        if hidden.device != self.anchor.device:
            raise PagemoeError(f"the input is on {hidden.device}, but the experts are on {self.anchor.device}")
        if hidden.dim() == 2:
            return run_experts(self, hidden, top_k_index, top_k_weights)
        flat = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (hidden, top_k_index, top_k_weights))
        return run_experts(self, *flat).view(*hidden.shape[:-1], self.local.output_size)

    def expect_gradients(self) -> None:
        """Called before a backward pass adds to this layer's gradient pages."""
        self.pager.check_trainable(experts=True)
        with Deferred():
            self.pager.cache.gradients.begin_backward()
            self.pager.cache.gradients.expect([self.layer])
            self.pager.guard.install()
            self.pager.cache.begin_training()

    def stacked(self, pool: Pool) -> Tensors:
        """Copies of the pages that this rank holds, on the CPU, stacked by expert as transformers keeps them."""
        specs, held = pool.layers[self.layer].layout.specs, self.local.held
        stacks = {name: torch.empty((len(held), *spec.shape), dtype=spec.dtype) for name, spec in specs.items()}
        with self.pager.cache.in_use(), pool.stream(self.local.keys(held), window=WINDOW) as pages:
            for (_, expert), tensors, _ in pages:
                for name, tensor in tensors.items():
                    stacks[name][expert - held.start] = tensor
        return stacks

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.anchor.requires_grad_(requires_grad)
        return super().requires_grad_(requires_grad)

    def extra_repr(self) -> str:
        specs = self.local.layout.specs
        return f"{self.num_experts} paged experts: " + ", ".join(f"{n} {list(s.shape)}" for n, s in specs.items())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Make `to`, `cuda`, `double` and the rest move the pages too."""
        before = self.anchor.detach().clone()
        super()._apply(fn, recurse)
        if not isinstance(self.anchor, nn.Parameter):
            self.anchor.data = fn(self.anchor.data)
        if (self.anchor.dtype, self.anchor.device) != (before.dtype, before.device):
            layer = self.pager.cache.weights.layers[self.layer]
            dense = [name for name in layer.layout.specs if name not in self.local.maths.quantised_tensors()]
            self.local.dtype = self.anchor.dtype
            self.pager.cache.define(
                self.pager.cache.weights, self.layer, replace(layer, layout=layer.layout.cast(self.anchor.dtype, dense))
            )
            self.pager.cache.planner.invalidate(resolve_device(self.anchor.device))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for pool in self.pager.cache.inputs_of(self.layer) if self.pages_in_state_dict else ():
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
        known = {
            name for pool in self.pager.cache.inputs_of(self.layer) for name in pool.layers[self.layer].layout.specs
        } | set(member_tables(self)[0])
        unexpected += [key for key in state_dict if key.removeprefix(prefix).partition(".")[0] not in known]
        for pool in self.pager.cache.inputs_of(self.layer) if self.pages_in_state_dict else ():
            stacks = {}
            for name, spec in pool.layers[self.layer].layout.specs.items():
                value, shape = state_dict.get(prefix + name), (len(self.local.held), *spec.shape)
                if value is None:
                    missing.append(prefix + name)
                elif value.shape != shape:
                    errors.append(f"size mismatch for {prefix + name}: {list(value.shape)}, expected {list(shape)}")
                else:
                    stacks[name] = value.detach()
            self._overwrite(pool, stacks)

    def _overwrite(self, pool: Pool, stacks: dict[str, Tensor]) -> None:
        keys = self.local.keys(self.local.held if stacks else ())
        self.local.version += 1
        with Deferred(whole=True), self.pager.cache.in_use(), pool.stream(keys, write=True, window=WINDOW) as pages:
            for (_, expert), tensors, _ in pages:
                for name, stack in stacks.items():
                    tensors[name].copy_(stack[expert - self.local.held.start])


def experts_in(model: nn.Module) -> list[ExpertsModule]:
    return [module for module in model.modules() if isinstance(module, ExpertsModule)]


def pagers_of(model: nn.Module) -> list[ExpertPager]:
    return list(dict.fromkeys(module.pager for module in experts_in(model)))


def trunk_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    flags = {id(flag.parameter) for pager in pagers_of(model) for flag in pager.cache.gradients.flags.values()}
    return {name: parameter for name, parameter in model.named_parameters() if id(parameter) not in flags}
