"""The way of a layer's tokens to the ranks that hold their experts, and back."""

import torch
from torch import Tensor

from pagemoe.distributed.group import Group
from pagemoe.experts.routing import Block, Routing
from pagemoe.kernels.precision import at_least_fp32
from pagemoe.pager.errors import PagemoeError

_WIDE_TYPES = {4: torch.float32, 8: torch.float64}


def share_of(count: int, rank: int, size: int) -> range:
    """A rank's part of `count` things. Parts are consecutive, and differ in length by at most one."""
    return range(count * rank // size, count * (rank + 1) // size)


def sum_rows(rows: Tensor, targets: Tensor, count: int) -> Tensor:
    """`count` rows, each the sum of those that name it. Each device takes the kernel that adds in a fixed order."""
    total = rows.new_zeros((count, rows.shape[1]), dtype=at_least_fp32(rows.dtype))
    rows = rows.to(total.dtype)
    return total.index_add_(0, targets, rows) if rows.is_cpu else total.index_put_((targets,), rows, accumulate=True)


class Arrivals(Routing):
    """The assignments that came to this rank, for an executor. Each is a row of its own, with any token."""

    def __init__(self, experts: Tensor, tokens: Tensor, token_count: int, num_experts: int) -> None:
        super().__init__(experts[:, None], num_experts)
        self._tokens, self.token_count = tokens, token_count

    def blocks(self, sizes: dict[int, int]) -> dict[int, Block]:
        return {e: Block(block.assignments, self._tokens[block.tokens]) for e, block in super().blocks(sizes).items()}

    def by_expert(self) -> Block:
        assignments = super().by_expert().assignments
        return Block(assignments, self._tokens[assignments])

    def combine(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """Outputs stay apart, for the token's own rank to weight and sum. Input gradients are summed here."""
        return sum_rows(rows, self._tokens, self.token_count) if weights is None else rows


class AllToAllDispatcher:
    """A token goes to a rank once, however many of its experts are there. Making one is collective."""

    def __init__(self, group: Group, layer: int, num_experts: int, index: Tensor, dtype: torch.dtype) -> None:
        self._group, self._count = group, len(index)
        shares = (share_of(num_experts, rank, group.size) for rank in range(group.size))
        wanted = torch.stack([(index >= share.start) & (index < share.stop) for share in shares])  # [ranks, tokens, k]
        self._tokens = wanted.any(2).nonzero()[:, 1]
        ranks, tokens, choices = wanted.nonzero().unbind(1)
        self.assignments = tokens * index.shape[1] + choices

        header = index.new_tensor([layer, dtype.itemsize]).expand(group.size, 2)
        sent = torch.cat([wanted.any(2).sum(1, keepdim=True), wanted.sum((1, 2))[:, None], header], 1)
        tokens_in, assignments_in, layers, widths = group.swap(sent).T.tolist()
        if len(set(layers)) > 1:
            raise PagemoeError(f"the ranks are in different layers, {layers}; all must call the same ones in order")
        self._token_counts = sent[:, 0].tolist(), tokens_in
        self._assignment_counts = sent[:, 1].tolist(), assignments_in
        self.dtype = _WIDE_TYPES.get(max(widths), dtype)  # a rank with no tokens may not know the others' type

        visits = ranks * len(index) + tokens
        starts_token = visits.diff(prepend=visits.new_full((1,), -1)) != 0
        experts, starts = self.send_assignments(torch.stack([index[tokens, choices], starts_token.long()], 1)).T
        self.arrivals = Arrivals(experts, starts.cumsum(0) - 1, sum(tokens_in), num_experts)

    def send_tokens(self, rows: Tensor) -> Tensor:
        """From a row for each of this rank's tokens to one for each token that came here."""
        return self._group.exchange(rows[self._tokens].to(self.dtype), *self._token_counts)

    def return_tokens(self, rows: Tensor) -> Tensor:
        """The other way, summing what several ranks have for one token."""
        return sum_rows(self._group.exchange(rows, *self._token_counts[::-1]), self._tokens, self._count)

    def send_assignments(self, rows: Tensor) -> Tensor:
        """From a row for each of `assignments` to one for each of `arrivals`."""
        return self._group.exchange(rows, *self._assignment_counts)

    def return_assignments(self, rows: Tensor) -> Tensor:
        return self._group.exchange(rows, *self._assignment_counts[::-1])
