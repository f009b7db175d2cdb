"""Guessing the next layer's experts, so that their reads can start early."""

import inspect
from itertools import pairwise

import torch
from torch import Tensor, nn

from pagemoe.experts.layer import ExpertLayer
from pagemoe.experts.module import ExpertsModule
from pagemoe.experts.routing import Routing
from pagemoe.models.layer import router_beside, tensors_in

_GUESSED_SHARE = 0.75  # of a router's top-k; its last choices are wrong too often to be worth a read
_LEAST_ACCURACY = 0.6


def guessed(top_k: int) -> int:
    return max(1, int(top_k * _GUESSED_SHARE))


def attach_predictors(model: nn.Module) -> None:
    modules = [(name, module) for name, module in model.named_modules() if isinstance(module, ExpertsModule)]
    for (name, experts), (next_name, following) in pairwise(modules):
        norm, next_norm = _norm_before(model, name), _norm_before(model, next_name)
        if norm and next_norm and (router := router_beside(model, next_name)):
            experts.local.predictor = RoutePredictor(norm, next_norm, router, following.local)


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
        self._state = inputs[0] if wanted and not self._following.cache.all_loaded else None

    def _predict(self, state: Tensor, top_k: int) -> list[int]:
        # `forward` rather than a call, so that hooks which record router logits do not fire.
        outputs = tensors_in(self._router.forward(self._norm.forward(state.reshape(-1, state.shape[-1]))))
        index = next(t for t in outputs if not t.is_floating_point())
        weights = next(t for t in reversed(outputs) if t.is_floating_point() and t.shape == index.shape)
        best = index.gather(-1, weights.topk(guessed(top_k)).indices)
        return [e for e in dict.fromkeys(best.T.reshape(-1).tolist()) if 0 <= e < self._following.count]


def _norm_before(model: nn.Module, experts_name: str) -> nn.Module | None:
    """The norm that feeds the router, where the layer gives it one of the usual names."""
    layer = model.get_submodule(experts_name.rpartition(".")[0].rpartition(".")[0])
    names = ("pre_mlp_layernorm", "pre_ff_layernorm", "ffn_norm", "post_attention_layernorm", "norm")
    return next((getattr(layer, name) for name in names if hasattr(layer, name)), None)


def _required_arguments(module: nn.Module) -> int:
    parameters = inspect.signature(module.forward).parameters.values()
    return sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
