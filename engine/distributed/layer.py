"""A layer whose experts are spread over ranks. It stands behind the dispatch seam, so autograd needs no change."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pagemoe.distributed.all_to_all import AllToAllDispatcher, Arrivals
from pagemoe.distributed.lanes import LaneCounts
from pagemoe.experts.layer import ExpertLayer, in_backward
from pagemoe.experts.parallel import PADDED
from pagemoe.experts.routing import DROPPED, Routing
from pagemoe.kernels.matrix import cpu_kernels
from pagemoe.kernels.precision import at_least_fp32

if TYPE_CHECKING:
    from pagemoe.distributed.ranks import Ranks


class ExpertParallelLayer(ExpertLayer):
    """Experts keep their numbers, so pages, rounding seeds and runs are those of one process."""

    @classmethod
    def convert(cls, bank: ExpertLayer, ranks: "Ranks") -> None:
        """In place, since its module and its neighbours refer to it."""
        bank.__class__ = cls
        assert isinstance(bank, cls)
        bank._join(ranks)

    def _join(self, ranks: "Ranks") -> None:
        self.ranks, self.lanes, self.lane_counts = ranks, ranks.lanes, LaneCounts()
        self.replicas, self.holders = ranks.groups_for(self.count)  # of the same experts, and of the others
        self.held = ranks.will_hold(self.count)
        for pool in self.pager.pools.values():
            for key in self.keys([expert for expert in range(self.count) if expert not in self.held]):
                pool.discard(key)

    def forward(self, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        with self._computing(hidden):
            index = self.ranks.padding.mark(index.long())
            routing, taken = Routing(index.masked_fill(index == PADDED, DROPPED), self.count), self.lanes.take(index)
            if not in_backward():
                self.lane_counts = self.lanes.count(index, taken)
                self.lanes.compare(index, weights)
            if self._alone:
                return super().forward(hidden, taken, weights)
            dispatcher = AllToAllDispatcher(self.holders, self.layer, self.count, taken, hidden.dtype)
            rows = self._outputs(dispatcher.arrivals, dispatcher.send_tokens(hidden))
            # A CPU may have computed half-precision rows in fp32, and rounding them here would change the sum.
            rows = dispatcher.return_assignments(
                rows.to(at_least_fp32(dispatcher.dtype) if rows.is_cpu else dispatcher.dtype)
            )
            return self.lanes.combine(routing, dispatcher.assignments, rows, weights).to(hidden.dtype)

    def backward(
        self, hidden: Tensor, index: Tensor, weights: Tensor, dy: Tensor, train: bool
    ) -> tuple[Tensor, Tensor]:
        if train and self.ranks.trunk is not None:
            self.ranks.trunk.hand_over()
        with self._computing(hidden):
            taken = self.lanes.take(self.ranks.padding.mark(index.long()))
            if self._alone:
                return super().backward(hidden, taken, weights, dy, train)
            dispatcher, size = (
                AllToAllDispatcher(self.holders, self.layer, self.count, taken, hidden.dtype),
                self.holders.size,
            )
            self._ahead = (self.previous, self.previous.last_routed) if self.previous else None
            # A page sums over `size` ranks and should hold their mean. Smaller weights give that with no pass over it.
            wide = weights.reshape(-1, 1).to(at_least_fp32(dispatcher.dtype))
            x, scales = dispatcher.send_tokens(hidden), dispatcher.send_assignments(wide[dispatcher.assignments] / size)
            dy = dispatcher.send_tokens(self.lanes.pull(dy))
            d_x, d_scales = self._backward(dispatcher.arrivals, x, scales, dy, train)
            d_weights = wide.new_zeros(weights.numel())
            d_weights[dispatcher.assignments] = dispatcher.return_assignments(d_scales)
            d_hidden = dispatcher.return_tokens(d_x).mul_(size)
            return d_hidden.to(hidden.dtype), d_weights.view(weights.shape).to(weights.dtype)

    def token_experts(self) -> None:
        """The fused decoder would go round the exchange."""

    @property
    def _alone(self) -> bool:
        return self.holders.size == self.lanes.size == 1

    def _outputs(self, arrivals: Arrivals, x: Tensor) -> Tensor:
        """A row for each assignment that came here."""
        self._ahead = None
        if not in_backward():
            self._record(arrivals.experts, arrivals.loads, len(x))
            self._ahead = (self.next, self._expected_next(arrivals)) if self.next else None
        if len(x) == 1 and len(arrivals.experts) == arrivals.tokens and (kernel := super().token_experts()):
            row = x[0].detach().float().contiguous().numpy()
            threads = cpu_kernels().use_threads(torch.get_num_threads())
            return torch.from_numpy(kernel.run(row, arrivals.choices(), threads))
        return self._forward(arrivals, x, x.new_ones(arrivals.tokens, 1))

    def _guess(self, routing: Routing) -> list[int]:
        """The next router sees only this rank's tokens, which are not those that will come here."""
        return []
