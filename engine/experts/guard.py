"""Stops an optimiser from silently stepping on part of a gradient: the trunk's alone, or half a backward pass's."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from pagemoe.experts.gradients import GradientPages
from pagemoe.pager.errors import PagemoeError
from pagemoe.torch_internals import accumulating


class OptimizerGuard:
    """torch has only a process-wide hook for this, so it is held from the first backward until the pager goes."""

    def __init__(self, gradients: GradientPages) -> None:
        self.parameters: list[Callable[[], Iterable[Tensor]]] = []  # by which an optimiser shows it is this model's
        self.paged: Callable[[], Any] = lambda: None  # a weak reference to the optimiser that steps the pages
        self._gradients = gradients
        self._on_ranks = False
        self._passed: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # have stepped since the paged one last did
        self._removers: list[Callable[[], object]] = []
        self._watches: list[RemovableHandle] = []

    def install(self) -> None:
        if not self._removers:
            before = register_optimizer_step_pre_hook(weak_hook(self._before_step))
            after = register_optimizer_step_post_hook(weak_hook(self._after_step))
            self._removers = [weakref.finalize(self, handle.remove) for handle in (before, after)]

    def guard_trunk(self) -> None:
        """On several ranks a plain optimiser is wrong even with frozen experts."""
        self._on_ranks = True
        self.install()

    def watch(self, trunk: Iterable[Tensor]) -> None:
        """A backward pass may stop after it has reached some of these, and before it has reached an expert."""
        for handle in self._watches:
            handle.remove()
        self._watches = [parameter.register_hook(weak_hook(self._before_gradient)) for parameter in trunk]

    def check_whole(self) -> None:
        if self._gradients.are_partial():
            raise PagemoeError(
                "a backward pass stopped half-way and left part of its gradients; call zero_grad, then run it again"
            )

    def remove(self) -> None:
        self.watch(())
        for remove in self._removers:
            remove()

    def _before_gradient(self, _: Tensor) -> None:
        if accumulating():
            self._gradients.begin_backward()

    def _before_step(self, optimizer: Optimizer) -> None:
        if optimizer is self.paged():
            self._passed.clear()
        elif self.paged() is None or optimizer in self._passed:
            self._check(optimizer)

    def _after_step(self, optimizer: Optimizer) -> None:
        if self.paged() is None:
            self._check(optimizer)  # a closure makes the gradients only inside the step
        elif optimizer is not self.paged():
            self._passed.add(optimizer)

    def _check(self, optimizer: Optimizer) -> None:
        name, unreduced = type(optimizer).__name__, self._on_ranks and self.paged() is None
        if not (self._gradients.squares or unreduced):
            return
        ours = {id(parameter) for source in self.parameters for parameter in source()}
        if not any(id(parameter) in ours for group in optimizer.param_groups for parameter in group["params"]):
            return
        if unreduced:
            raise PagemoeError(
                f"{name} would not average gradients over the ranks; use pagemoe.PagedAdamW or pagemoe.PagedAdafactor"
            )
        self._gradients.refresh()
        if self._gradients.squares:
            way = "use" if self.paged() is None else "also step the model's"
            raise PagemoeError(
                f"{name} cannot see paged experts and would leave them untrained; {way} "
                "pagemoe.PagedAdamW or pagemoe.PagedAdafactor, or freeze the experts with requires_grad_(False); "
                "pagemoe.paged_trainer makes the optimiser for a trainer of transformers or TRL"
            )


def weak_hook(method: Callable[[Any], None]) -> Callable[..., None]:
    """A hook that passes on its first argument, and does not keep the method's object alive."""
    reference = weakref.WeakMethod(method)

    def hook(first: object, *_: object) -> None:
        if alive := reference():
            alive(first)

    return hook
