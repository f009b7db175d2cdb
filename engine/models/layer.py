"""What stands in a transformers model where its experts module was."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from pagemoe.checkpoint import internals
from pagemoe.experts.balance import RouterRecord
from pagemoe.experts.layer import ExpertLayer
from pagemoe.experts.module import ExpertsModule
from pagemoe.experts.routing import Routing

_GUESSED_SHARE = 0.75  # of a router's top-k; its last choices are wrong too often to be worth a read
_LEAST_ACCURACY = 0.6


def guessed(top_k: int) -> int:
    return max(1, int(top_k * _GUESSED_SHARE))


class ModelExperts(ExpertsModule):
    def __init__(self, bank: ExpertLayer, stock: Any, like: Tensor) -> None:
        super().__init__(bank, torch.zeros(1, dtype=like.dtype, device=like.device))
        self._modules.update(stock._modules)  # a post-expert norm stays in the trunk, under its stock name
        self._post_norm = internals.post_norm_of(stock)
        self.router_logits: Tensor | None = None

    def forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        logits, self.router_logits = self.router_logits, None
        if self.pager.records is not None and logits is not None:
            self.pager.records.append(RouterRecord(logits, top_k_index.reshape(len(logits), -1)))
        if self._post_norm is None:
            return super().forward(hidden, top_k_index, top_k_weights)
        # The norm comes before the weighting, so each assignment goes through as a token of its own.
        index, top_k = top_k_index.reshape(-1, 1), top_k_index.shape[-1]
        rows = super().forward(hidden.repeat_interleave(top_k, 0), index, torch.ones_like(index, dtype=hidden.dtype))
        rows = self._post_norm(rows, index[:, 0]).view(*top_k_index.shape, -1)
        return (rows * top_k_weights.unsqueeze(-1)).sum(-2).to(hidden.dtype)

    def watch_router(self, router: nn.Module) -> None:
        def keep_logits(_: nn.Module, __: Any, output: Any) -> None:
            if self.pager.records is not None:
                floats = [t for t in _tensors(output) if t.is_floating_point() and t.shape[-1] >= self.num_experts]
                self.router_logits = floats[0].reshape(-1, floats[0].shape[-1]) if floats else None

        router.register_forward_hook(keep_logits)


def router_beside(model: nn.Module, experts_name: str) -> nn.Module | None:
    siblings = dict(model.get_submodule(experts_name.rpartition(".")[0]).named_children())
    by_class = (module for module in siblings.values() if "router" in type(module).__name__.lower())
    return next(by_class, None) or siblings.get("router") or siblings.get("gate")


def norm_before(model: nn.Module, experts_name: str) -> nn.Module | None:
    """The norm that feeds the router, where the layer gives it one of the usual names."""
    layer = model.get_submodule(experts_name.rpartition(".")[0].rpartition(".")[0])
    names = ("pre_mlp_layernorm", "pre_ff_layernorm", "ffn_norm", "post_attention_layernorm", "norm")
    return next((getattr(layer, name) for name in names if hasattr(layer, name)), None)


class RoutePredictor:
    """Predicts the next layer's experts by giving its norm and router this layer's state.

    It checks itself against what the next layer then chose, and stays silent while it is mostly wrong.
    """

    def __init__(self, norm: nn.Module, next_norm: nn.Module, next_router: nn.Module, following: ExpertLayer) -> None:
        self._norm, self._router, self._following = next_norm, next_router, following
        self._state: Tensor | None = None
        self._guess: list[int] = []
        self._accuracy = 1.0
        self._usable = _required_arguments(next_router) == 1
        norm.register_forward_pre_hook(self._keep_state)

    def __call__(self, routing: Routing) -> list[int]:
        state, self._state = self._state, None
        if state is None or not self._usable:
            return []
        if self._guess:
            right = len(set(self._guess) & set(self._following.last_routed)) / len(self._guess)
            self._accuracy += 0.05 * (right - self._accuracy)
        try:
            self._guess = self._predict(state, routing.top_k)
        except Exception:  # a router of a shape this does not know may raise anything, and a guess is optional
            self._usable, self._guess = False, []
        return self._guess if self._accuracy >= _LEAST_ACCURACY else []

    def _keep_state(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # A router in training mode may draw noise, and a guess must not move the random generator.
        wanted = inputs and not torch.is_grad_enabled() and not self._router.training
        self._state = inputs[0] if wanted and not self._following.pager.all_loaded else None

    def _predict(self, state: Tensor, top_k: int) -> list[int]:
        # `forward` rather than a call, so that hooks which record router logits do not fire.
        outputs = _tensors(self._router.forward(self._norm.forward(state.reshape(-1, state.shape[-1]))))
        index = next(t for t in outputs if not t.is_floating_point())
        weights = next(t for t in reversed(outputs) if t.is_floating_point() and t.shape == index.shape)
        best = index.gather(-1, weights.topk(guessed(top_k)).indices)
        return [e for e in dict.fromkeys(best.T.reshape(-1).tolist()) if 0 <= e < self._following.count]


def _tensors(output: Any) -> list[Tensor]:
    return [value for value in (output if isinstance(output, tuple) else (output,)) if isinstance(value, Tensor)]


def _required_arguments(module: nn.Module) -> int:
    parameters = inspect.signature(module.forward).parameters.values()
    return sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
