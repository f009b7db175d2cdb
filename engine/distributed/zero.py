"""The trunk on several ranks: replicated (stage 0), with its optimiser state sharded (1), or its gradients too (2).

Shards are whole tensors, so Adafactor's statistics, the rounding seeds and the saved state are those of one process.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pagemoe.distributed.gradients import reduce
from pagemoe.distributed.group import Group, in_contact
from pagemoe.experts.parallel import TrunkShare
from pagemoe.pager.spill_file import Rows


class _Shard(torch.optim.Optimizer):
    """The local optimiser that `ZeroRedundancyOptimizer` wants. The paged one does the work, since it can spill."""

    def __init__(self, params: Any) -> None:
        super().__init__(params, {})

    def step(self, closure: Any = None) -> Any:
        """Nothing is left to do."""


def _partition(parameters: list[Tensor], world: Group) -> list[Any]:
    """Each divides the tensors of one dtype between the ranks, and broadcasts them after a step."""
    from torch.distributed.optim import ZeroRedundancyOptimizer  # the import compiles TorchScript

    dtypes = dict.fromkeys(parameter.dtype for parameter in parameters)
    return [ZeroRedundancyOptimizer([p for p in parameters if p.dtype == d], _Shard, world.group) for d in dtypes]


class SharedTrunk(TrunkShare):
    def __init__(self, parameters: list[Tensor], world: Group, stage: int) -> None:
        self._parameters, self._world, self._stage = parameters, world, stage
        self._hooks: list[tuple[Any, Any]] = []
        self._zeros = _partition(parameters, world) if stage else []
        self._shard = {parameter for zero in self._zeros for parameter in zero.optim.param_groups[0]["params"]}
        if stage == 2:
            claims = world.gather([self.owns(parameter) for parameter in parameters])
            self._owners = [column.index(True) for column in zip(*claims, strict=True)]
            self._hooks = [self._divide_as_it_accumulates(parameter) for parameter in parameters]

    def keeps(self, parameter: Tensor) -> bool:
        return self._stage < 2 or parameter in self._shard

    def steps(self, parameter: Tensor) -> bool:
        return self._stage < 1 or parameter in self._shard

    def owns(self, parameter: Tensor) -> bool:
        return parameter in self._shard if self._stage else self._world.rank == 0

    def attach(self, gradient_of: Callable[[Tensor], Rows | None]) -> None:
        self._gradient_of = gradient_of

    def reduce(self) -> None:
        if self._stage == 2:
            self.hand_over()
        elif self._world.size > 1:
            used = self._world.any([self._gradient_of(p) is not None for p in self._parameters])
            reduce(
                self._world, [self._gradient(p) for p, anywhere in zip(self._parameters, used, strict=True) if anywhere]
            )

    def hand_over(self) -> None:
        """Collective: at stage 2, add the gradients so far to their owners' and free them.

        Each layer of experts calls this in its backward. Every rank gets there, whereas a parameter's own hook
        would not fire on a rank that did not use it.
        """
        if self._stage != 2:
            return
        waiting = self._world.any([not self.owns(p) and p.grad is not None for p in self._parameters])
        for owner in range(self._world.size):
            found = zip(self._parameters, self._owners, waiting, strict=True)
            self._send([parameter for parameter, rank, wanted in found if wanted and rank == owner], owner)

    def step(self, update: Callable[[], None]) -> None:
        update()
        with in_contact():
            for zero in self._zeros:
                zero.step()
        # The broadcast writes behind autograd's back, and logits that are computed late check this counter.
        torch.autograd.graph.increment_version([p for p in self._parameters if not self.steps(p)])

    def close(self) -> None:
        for _, hook in self._hooks:
            hook.remove()

    def _send(self, parameters: Sequence[Tensor], owner: int) -> None:
        with torch.no_grad():
            reduce(self._world, map(self._gradient, parameters), on=owner)
        for parameter in parameters if owner != self._world.rank else ():
            parameter.grad = None

    def _gradient(self, parameter: Tensor) -> Rows:
        gradient = self._gradient_of(parameter)
        if gradient is None:
            gradient = parameter.grad = torch.zeros_like(parameter)
        return gradient

    def _divide_as_it_accumulates(self, parameter: Tensor) -> tuple[Any, Any]:
        """Then sums are means at any moment. A hook on the node leaves `autograd.grad` alone, and dies with it."""
        node, size = torch.autograd.graph.get_gradient_edge(parameter).node, self._world.size
        return node, node.register_prehook(lambda found: tuple(g if g is None else g / size for g in found))
