"""What stands in a transformers model where its experts module was."""

from typing import Any

import torch
from torch import Tensor, nn

from pagemoe.checkpoint import internals
from pagemoe.experts.module import ExpertsModule
from pagemoe.experts.pager import ExpertPager
from pagemoe.experts.step import RouterRecord


class ModelExperts(ExpertsModule):
    def __init__(self, pager: ExpertPager, layer: int, stock: nn.Module, like: Tensor) -> None:
        flag = nn.Parameter(like.new_zeros(1), requires_grad=False)
        super().__init__(pager, layer, like.new_zeros(1), flag)
        self.gradient_flag = flag
        for name, child in stock.named_children():  # a post-expert norm stays in the trunk, under its stock name
            self.add_module(name, child)
        self._post_norm = internals.post_norm_of(stock)
        self.router_logits: Tensor | None = None

    @property
    def has_post_norm(self) -> bool:
        return self._post_norm is not None

    def forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        logits, self.router_logits = self.router_logits, None
        if self.pager.step.records is not None and logits is not None:
            self.pager.step.records.append(RouterRecord(logits, top_k_index.reshape(len(logits), -1)))
        if self._post_norm is None:
            return super().forward(hidden, top_k_index, top_k_weights)
        # The norm comes before the weighting, so each assignment goes through as a token of its own.
        index, top_k = top_k_index.reshape(-1, 1), top_k_index.shape[-1]
        rows = super().forward(hidden.repeat_interleave(top_k, 0), index, torch.ones_like(index, dtype=hidden.dtype))
        rows = self._post_norm(rows, index[:, 0]).view(*top_k_index.shape, -1)
        return (rows * top_k_weights.unsqueeze(-1)).sum(-2).to(hidden.dtype)

    def watch_router(self, router: nn.Module) -> None:
        def keep_logits(_: nn.Module, __: Any, output: Any) -> None:
            if self.pager.step.records is not None:
                floats = [t for t in tensors_in(output) if t.is_floating_point() and t.shape[-1] >= self.num_experts]
                self.router_logits = floats[0].reshape(-1, floats[0].shape[-1]) if floats else None

        router.register_forward_hook(keep_logits)


def router_beside(model: nn.Module, experts_name: str) -> nn.Module | None:
    siblings = dict(model.get_submodule(experts_name.rpartition(".")[0]).named_children())
    by_class = (module for module in siblings.values() if "router" in type(module).__name__.lower())
    return next(by_class, None) or siblings.get("router") or siblings.get("gate")


def tensors_in(output: Any) -> list[Tensor]:
    return [value for value in (output if isinstance(output, tuple) else (output,)) if isinstance(value, Tensor)]
