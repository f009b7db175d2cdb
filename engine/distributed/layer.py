"""A layer whose experts are spread over ranks. It wraps the local layer, which computes what arrives here."""

from typing import TYPE_CHECKING

from torch import Tensor

from pagemoe.distributed.all_to_all import AllToAllDispatcher
from pagemoe.distributed.lanes import LaneCounts
from pagemoe.experts.layer import ExpertLayer, Gradients
from pagemoe.experts.parallel import PADDED
from pagemoe.experts.routing import DROPPED, Routing
from pagemoe.experts.step import StepContext
from pagemoe.kernels.precision import at_least_fp32
from pagemoe.torch_internals import in_backward

if TYPE_CHECKING:
    from pagemoe.distributed.ranks import Ranks


class ExpertParallelLayer:
    """Experts keep their numbers, so pages, rounding seeds and runs are those of one process."""

    def __init__(self, local: ExpertLayer, ranks: "Ranks") -> None:
        self.local, self.ranks, self.lanes, self.lane_counts = local, ranks, ranks.lanes, LaneCounts()
        self.holders = ranks.groups_for(local.count)[1]  # the ranks that divide this layer's experts
        self._alone = self.holders.size == self.lanes.size == 1

    def forward(self, step: StepContext, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        local = self.local
        with local.computing(hidden):
            index = self.ranks.padding.mark(index.long())
            routing, taken = Routing(index.masked_fill(index == PADDED, DROPPED), local.count), self.lanes.take(index)
            if not in_backward():
                self.lane_counts = self.lanes.count(index, taken)
                self.lanes.compare(index, weights)
            if self._alone:
                return local.forward(step, hidden, taken, weights)
            exchange = AllToAllDispatcher(self.holders, local.index, local.count, taken, hidden.dtype)
            x, arrivals = exchange.send_tokens(hidden), exchange.arrivals
            # No predictor: the next router sees only this rank's tokens, which are not those that will come here.
            ahead = local.announce(step, arrivals, None)
            rows = local.run_forward(step, arrivals, x, x.new_ones(arrivals.tokens, 1), ahead)
            # A CPU may have computed half-precision rows in fp32, and rounding them here would change the sum.
            rows = exchange.return_assignments(rows.to(at_least_fp32(x.dtype) if rows.is_cpu else x.dtype))
            return self.lanes.combine(routing, exchange.assignments, rows, weights).to(hidden.dtype)

    def backward(
        self, step: StepContext, hidden: Tensor, index: Tensor, weights: Tensor, dy: Tensor, train: bool
    ) -> Gradients:
        local, size = self.local, self.holders.size
        if train and self.ranks.trunk is not None:
            self.ranks.trunk.hand_over()
        with local.computing(hidden):
            taken = self.lanes.take(self.ranks.padding.mark(index.long()))
            if self._alone:
                return local.backward(step, hidden, taken, weights, dy, train)
            exchange = AllToAllDispatcher(self.holders, local.index, local.count, taken, hidden.dtype)
            # A page sums over `size` ranks and should hold their mean. Smaller weights give that with no pass over it.
            wide = weights.reshape(-1, 1).to(at_least_fp32(exchange.dtype))
            x, scales = exchange.send_tokens(hidden), exchange.send_assignments(wide[exchange.assignments] / size)
            dy = exchange.send_tokens(self.lanes.pull(dy))
            d_x, d_scales = local.run_backward(step, exchange.arrivals, x, scales, dy, train)
            d_weights = wide.new_zeros(weights.numel())
            d_weights[exchange.assignments] = exchange.return_assignments(d_scales)
            d_hidden = exchange.return_tokens(d_x).mul_(size)
            return d_hidden.to(hidden.dtype), d_weights.view(weights.shape).to(weights.dtype)
