"""Putting other code in place of a model's attention, or of its delta rule."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache, partial, update_wrapper, wraps
from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedConfig, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

_CHUNKED_DELTA_RULE = "torch_chunk_gated_delta_rule"
_delta_rule: ContextVar[Callable[..., Any] | None] = ContextVar("delta_rule", default=None)


def replace_chunked_delta_rule(module: nn.Module, rule: Callable[..., Any]) -> None:
    """If this is a gated delta net, have it call `rule(stock function, ...)` for several tokens.

    The function is a global of its family's file. So that gets a switch, which only this module's forward throws.
    """
    family = vars(sys.modules[type(module).__module__]) if type(module).__name__.endswith("GatedDeltaNet") else {}
    if _CHUNKED_DELTA_RULE not in family:
        return
    if getattr(family[_CHUNKED_DELTA_RULE], "func", None) is not _switched:
        stock = family[_CHUNKED_DELTA_RULE]
        family[_CHUNKED_DELTA_RULE] = update_wrapper(partial(_switched, stock), stock)
    kind: Any = type(module)
    module.__class__ = _with_delta_rule(kind, rule)


def _switched(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    rule = _delta_rule.get()
    return stock(*args, **kwargs) if rule is None else rule(stock, *args, **kwargs)


@cache
def _with_delta_rule(stock: type[nn.Module], rule: Callable[..., Any]) -> type[nn.Module]:
    """A subclass, so that a copy of the module runs on its own weights, and its signature can be read."""

    @wraps(stock.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        before = _delta_rule.set(rule)
        try:
            return stock.forward(self, *args, **kwargs)
        finally:
            _delta_rule.reset(before)

    return type(stock.__name__, (stock,), {"forward": forward, "__module__": stock.__module__})


def attention_of(model: Any) -> str:
    return model.config.get_text_config()._attn_implementation


def use_attention(model: nn.Module, name: str, attend: Callable[..., Any], mask: Callable[..., Any]) -> None:
    transformers.AttentionInterface.register(name, attend)
    transformers.AttentionMaskInterface.register(name, mask)
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            config._attn_implementation_internal = name


def branches_on_attention(model: nn.Module) -> bool:
    """Whether a module that attends also looks for a stock implementation by its name."""
    codes = (inspect.unwrap(kind.forward).__code__ for kind in {type(module) for module in model.modules()})
    constants = (c for code in codes if "_attn_implementation" in code.co_names for c in code.co_consts)
    return any(name in (c if isinstance(c, tuple) else (c,)) for c in constants for name in ("sdpa", "eager"))


def stock_attention(module: nn.Module, *, eager: bool) -> Callable[..., Any]:
    if not eager:
        return sdpa_attention_forward
    return inspect.unwrap(type(module).forward).__globals__["eager_attention_forward"]


def stock_mask(*, eager: bool) -> Callable[..., Any]:
    return masking_utils.eager_mask if eager else masking_utils.sdpa_mask


def is_plain_causal(mask: Mapping[str, Any]) -> bool:
    """Whether these arguments of a mask function ask for a square's lower triangle."""
    padding, length = mask.get("attention_mask"), mask["kv_length"]
    if not mask.get("allow_is_causal_skip") or mask["q_length"] != length or mask.get("q_offset"):
        return False
    return length <= (mask.get("local_size") or length) and (padding is None or bool(padding[:, :length].all()))


def wants_attention_weights(module: Any, options: Mapping[str, Any]) -> bool:
    return bool(options.get("output_attentions") or getattr(getattr(module, "config", None), "output_attentions", 0))
