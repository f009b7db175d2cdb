"""A router in front of paged experts."""

import torch
from torch import Tensor, nn

from pagemoe.experts.balance import RouterLosses, router_losses
from pagemoe.experts.parallel import ALONE, PADDED
from pagemoe.experts.routing import DROPPED
from pagemoe.experts.standalone import PagedExperts
from pagemoe.experts.step import RouterRecord
from pagemoe.kernels.precision import at_least_fp32
from pagemoe.options import check_count, check_number, check_type
from pagemoe.pager.errors import PagemoeError
from pagemoe.torch_internals import in_backward, transforms_active


class PagedMoE(nn.Module):
    """Sends each token to its `top_k` most probable experts. Several layers may share one `experts`."""

    def __init__(
        self, experts: PagedExperts, *, top_k: int, jitter: float = 0.0, capacity_factor: float | None = None
    ) -> None:
        super().__init__()
        check_type("experts", experts, PagedExperts)
        check_count("top_k", top_k)
        check_number("jitter", jitter, below=1)
        if capacity_factor is not None:
            check_number("capacity_factor", capacity_factor, positive=True)
        if top_k > experts.num_experts:
            raise PagemoeError(f"top_k is {top_k}, but there are only {experts.num_experts} experts")
        like = experts.anchor
        self.router = nn.Linear(experts.hidden_size, experts.num_experts, False, like.device, like.dtype)
        self.experts, self.pager = experts, experts.pager
        self.top_k, self.jitter, self.capacity_factor = top_k, jitter, capacity_factor
        self.dropped = 0  # assignments that the capacity limit has refused so far
        self._last: RouterRecord | None = None
        self.pager.guard.parameters.append(self.parameters)

    def forward(self, hidden: Tensor, *, mask: Tensor | None = None) -> Tensor:
        """Tokens where `mask` is 0 are padding: they give zeros, and count in neither the capacity nor the losses."""
        if mask is not None and mask.shape != hidden.shape[:-1]:
            raise PagemoeError(f"the mask has shape {list(mask.shape)}, but the tokens have {list(hidden.shape[:-1])}")
        tokens = noisy = hidden.reshape(-1, hidden.shape[-1])
        if self.training and self.jitter:
            noisy = tokens * torch.empty_like(tokens).uniform_(1 - self.jitter, 1 + self.jitter)
        logits = self.router(noisy)
        weights, index = logits.softmax(-1, dtype=at_least_fp32(logits.dtype)).topk(self.top_k)
        if self.top_k > 1:  # a single weight would always be 1, and the router would get no gradient
            weights = weights / weights.sum(-1, keepdim=True)
        record = RouterRecord(logits, index, None if mask is None else mask.reshape(-1).bool())
        if self.pager.step.records is not None:
            self.pager.step.records.append(record)
        if _counts():
            self._last = record
        if record.real is not None:
            index = index.masked_fill(~record.real[:, None], DROPPED if self.pager.parallel is ALONE else PADDED)
        if self.capacity_factor is not None:
            index = self._limit(index, self.capacity_factor)
        return self.experts(tokens, index, weights).view(hidden.shape)

    def balance_loss(self) -> Tensor:
        """Of the last call, for a loop without a `Trainer`."""
        return self._losses().balance

    def z_loss(self) -> Tensor:
        return self._losses().z

    def _losses(self) -> RouterLosses:
        if self._last is None:
            raise PagemoeError("the router has no losses until the layer has been called")
        return router_losses([self._last], None, self.pager.parallel)

    def _limit(self, index: Tensor, factor: float) -> Tensor:
        """Drop what exceeds an expert's capacity. First choices are served before second ones, in token order.

        The tokens of all ranks stand in one queue, so the same ones are dropped at any world size.
        """
        parallel = ALONE if transforms_active() else self.pager.parallel
        asks = index.T[:, :, None] == torch.arange(
            self.experts.num_experts, device=index.device
        )  # [k, tokens, experts]
        loads = parallel.by_data_rank(asks.sum(1))
        totals = loads.sum(0)
        ahead = totals.cumsum(0) - totals + loads[: parallel.data_rank].sum(0)
        capacity = (factor * totals.sum().double() / self.experts.num_experts).ceil()
        late = (asks & (asks.cumsum(1) + ahead[:, None] > capacity)).any(2).T
        if _counts():
            self.dropped += int(late.sum())
        return index.masked_fill(late, DROPPED)


def _counts() -> bool:
    """False in a recompute and under torch.func, which must leave no trace."""
    return not in_backward() and not transforms_active()
