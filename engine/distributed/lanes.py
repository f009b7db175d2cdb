"""Lanes: ranks that hold the same tokens, and split the routed work between them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pagemoe.distributed.group import Group
from pagemoe.experts.parallel import PADDED
from pagemoe.experts.routing import DROPPED, Routing
from pagemoe.kernels.precision import at_least_fp32
from pagemoe.pager.errors import PagemoeError

_WEIGHT_ROUNDING = 2**-6  # two devices may round a router's bf16 weights differently


@dataclass(frozen=True, kw_only=True)
class LaneCounts:
    """Assignments in one forward pass of a layer. Padded and dropped ones are in neither `total` nor `local`."""

    total: int = 0  # over the lanes
    local: int = 0  # dealt to this lane
    padded: int = 0
    dropped: int = 0


def deal(index: Tensor, lanes: int) -> Tensor:
    """The lane of each assignment, or -1: an expert's assignments go to the lanes in turn, in token order."""
    experts, order = index.reshape(-1).sort(stable=True)
    numbers = torch.arange(len(experts), device=index.device) - torch.searchsorted(experts, experts)
    return torch.empty_like(order).scatter_(0, order, numbers % lanes).view(index.shape).masked_fill(index < 0, -1)


class Lanes:
    """Every lane gets the whole output. The gradients of the lanes add up to those of the sum of their losses."""

    def __init__(self, group: Group, *, check_coverage: bool = True, check_routing: bool = True) -> None:
        self.group, self.size = group, group.size
        self._checks_coverage, self._checks_routing = check_coverage, check_routing

    def take(self, index: Tensor) -> Tensor:
        """`index` with everything dropped but this lane's assignments."""
        return index.masked_fill(index < 0 if self.size == 1 else deal(index, self.size) != self.group.rank, DROPPED)

    @staticmethod
    def count(index: Tensor, taken: Tensor) -> LaneCounts:
        kinds = torch.stack([index >= 0, taken >= 0, index == PADDED, index == DROPPED])
        total, local, padded, dropped = kinds.sum((1, 2)).tolist()
        return LaneCounts(total=total, local=local, padded=padded, dropped=dropped)

    def compare(self, index: Tensor, weights: Tensor) -> None:
        """Raise on every lane unless they all routed alike. Every row is compared, not a sample or a digest."""
        if self.size == 1 or not self._checks_routing:
            return
        first, *others = self.group.collect(torch.stack([index.double(), weights.detach().double()], -1).view(-1, 2))
        for lane, other in enumerate(others, 1):
            if len(other) != len(first):
                where = f"lane 0 has {len(first)} assignments and lane {lane} has {len(other)}"
            else:
                close = torch.isclose(first[:, 1], other[:, 1], rtol=_WEIGHT_ROUNDING, equal_nan=True)
                rows = (((first[:, 0] != other[:, 0]) | ~close).nonzero() // index.shape[1]).unique()
                if not len(rows):
                    continue
                where = f"lanes 0 and {lane} disagree on {len(rows)} of {len(index)} tokens, first on token {rows[0]}"
            raise PagemoeError(f"routing differs between lanes: {where}; lanes need the same input and random state")

    def combine(self, routing: Routing, assignments: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum, in top-k order. `rows` are this lane's results, for `assignments`.

        Rows travel, not partial sums: adding those would make the rounding depend on the deal.
        """
        lengths = self.group.lengths(rows)
        assignments, rows = (self.group.concatenate(part, lengths) for part in (assignments, rows))
        if self.size > 1 and self._checks_coverage:
            _check_coverage(routing, assignments)
        restored = rows.new_zeros((routing.tokens * routing.top_k, rows.shape[1])).index_copy_(0, assignments, rows)
        return routing.combine(restored, weights).to(rows.dtype)

    def pull(self, dy: Tensor) -> Tensor:
        """What the losses of all lanes ask of the output. A lane's rows went to all of them."""
        if self.size == 1:
            return dy
        wide = dy.to(at_least_fp32(dy.dtype), memory_format=torch.contiguous_format, copy=True)
        return self.group.sum_(wide).to(dy.dtype)


def _check_coverage(routing: Routing, assignments: Tensor) -> None:
    wanted = (routing.index.reshape(-1) >= 0).long()
    done = torch.bincount(assignments, minlength=len(wanted))
    if len(done) > len(wanted):
        raise PagemoeError("routing differs between lanes: another lane has more tokens than this one")
    for wrong, fault in ((done < wanted, "no lane computed"), (done > wanted, "the lanes computed too many rows for")):
        if places := wrong.nonzero().view(-1).tolist():
            token, choice = divmod(places[0], routing.top_k)
            more = f" (and {len(places) - 1} more)" if len(places) > 1 else ""
            raise PagemoeError(f"{fault} choice {choice} of token {token}{more}")
