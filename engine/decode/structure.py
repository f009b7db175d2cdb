"""Recognising a model whose decoder layer the fused kernel computes exactly.

The kernel knows one layer: RMSNorm, rotary grouped-query attention, RMSNorm, a softmax top-k router and
SwiGLU experts. Other layers can look the same from outside, so families are admitted by name, and each is
tested against its stock forward. Every other model decodes through transformers' own modules.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from pagemoe.experts.layer import TokenDispatcher
from pagemoe.experts.module import ExpertsModule
from pagemoe.kernels.matrix import KINDS, Matrix
from pagemoe.models.layer import router_beside
from pagemoe.models.paged import PagedModel
from pagemoe.models.quantised_trunk import QuantisedLinear
from pagemoe.quant.codes import GROUP
from pagemoe.torch_internals import GLOBAL_HOOK_TABLES, hook_tables, member_tables

FAMILIES = ("granitemoe", "mixtral", "olmoe", "qwen3_moe")
_UNSUPPORTED = ("sliding_window", "clip_qkv", "output_hidden_states", "output_attentions")


class _Unfit(Exception):
    pass


@dataclass(frozen=True)
class LayerParts:
    matrices: list[Matrix | None]  # in the order of the kernel's job table, up to the router
    experts: ExpertsModule
    dispatcher: TokenDispatcher
    numbers: tuple[float, float, float, bool]
    head_size: int
    top_k: int


class _Watch:
    """Notices a new hook, patch, submodule or weight. It is asked at every token, so its loops all run in C."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules, self._attributes = modules, [vars(m) for m in modules]  # held, so that no id is reused
        self._hooks = [*GLOBAL_HOOK_TABLES, *(table for m in modules for table in hook_tables(m))]
        self._members: list[Any] = [table for m in modules for table in member_tables(m) if table]
        self._weights = [weight for m in modules for weight in m.parameters(recurse=False)]
        self._first = self._state()

    def unchanged(self) -> bool:
        return self._state() == self._first

    def _state(self) -> list[int]:
        members = chain.from_iterable(map(dict.values, self._members))
        patches = map(dict.get, self._attributes, repeat("forward"))
        return [*map(len, self._hooks), *map(id, chain(members, patches)), *map(Tensor.data_ptr, self._weights)]


@dataclass(frozen=True)
class Structure:
    layers: list[LayerParts]
    norm: Matrix
    head: Matrix
    unchanged: Callable[[], bool]  # whether all this still describes the model


def has_known_layers(config: PreTrainedConfig) -> bool:
    return config.model_type in FAMILIES and not any(getattr(config, name, None) for name in _UNSUPPORTED)


def watch(model: PagedModel) -> Callable[[], bool] | None:
    """What says whether the model is still as it is now, or None if a user's hook or module is in it."""
    modules = list(model.modules())
    try:
        for module in modules[1:]:
            _check_unhooked(module)
    except _Unfit:
        return None
    return None if any(GLOBAL_HOOK_TABLES) else _Watch(modules).unchanged


def structure_of(model: PagedModel) -> Structure | None:
    if not has_known_layers(model.config) or (unchanged := watch(model)) is None:
        return None
    try:
        layers = [_layer(layer) for layer in model.model.layers]
        return Structure(layers, _gain(model.model.norm), _projection(model.lm_head), unchanged)
    except (_Unfit, AttributeError):  # the second: somebody has replaced a module with one of another shape
        return None


def _layer(layer: Any) -> LayerParts:
    attention = layer.self_attn
    name, experts = next(((n, m) for n, m in layer.named_modules() if isinstance(m, ExpertsModule)), ("", None))
    if experts is None or attention.head_dim % GROUP or not experts.local.token_kernel():
        raise _Unfit
    if not isinstance(experts.dispatcher, TokenDispatcher):  # the kernel would go round an exchange between ranks
        raise _Unfit
    router: Any = router_beside(layer, name)
    matrices = [
        _gain(layer.input_layernorm),
        *(_projection(getattr(attention, f"{part}_proj")) for part in "qkvo"),
        *(_gain(getattr(attention, part)) if hasattr(attention, part) else None for part in ("q_norm", "k_norm")),
        _gain(layer.post_attention_layernorm),
        _checked(Matrix(router.weight)),
    ]
    epsilon, residual = layer.input_layernorm.variance_epsilon, getattr(layer, "residual_multiplier", 1.0)
    numbers = epsilon, attention.scaling, residual, getattr(router, "norm_topk_prob", True)
    return LayerParts(matrices, experts, experts.dispatcher, numbers, attention.head_dim, router.top_k)


def _check_unhooked(module: nn.Module) -> None:
    """The kernel calls no module, so it would silently skip a user's hook or patch."""
    patch = [vars(module)["forward"]] if "forward" in vars(module) else []
    for hook in chain(*(table.values() for table in hook_tables(module)), patch):
        if not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(("pagemoe.", "transformers.")):
            raise _Unfit
    if not type(module).__module__.startswith(("pagemoe.", "transformers.", "torch.nn.")):
        raise _Unfit


def _projection(module: Any) -> Matrix:
    if type(module) not in (nn.Linear, QuantisedLinear) or module.bias is not None:
        raise _Unfit
    return _checked(module.matrix if isinstance(module, QuantisedLinear) else Matrix(module.weight))


def _gain(norm: Any) -> Matrix:
    if not type(norm).__name__.endswith("RMSNorm"):
        raise _Unfit
    return _checked(Matrix(norm.weight.detach()[None]))


def _checked(matrix: Matrix) -> Matrix:
    known = matrix.format is not None or matrix.data.dtype in KINDS
    if not (known and matrix.data.is_cpu and matrix.data.is_contiguous() and matrix.shape[1] % GROUP == 0):
        raise _Unfit
    return matrix
