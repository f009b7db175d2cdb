"""transformers' experts interface."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pagemoe.experts.maths import ExpertMaths, swiglu
from pagemoe.quant.formats import LayerFormat


def stock_experts(model: nn.Module) -> dict[str, Any]:
    """The modules that use the experts interface, by name."""
    return {name: m for name, m in model.named_modules() if hasattr(m, "is_transposed") and hasattr(m, "has_gate")}


def maths_of(stock: Any, lora_scale: float = 0.0, format: LayerFormat = None) -> ExpertMaths:
    activation = stock._apply_gate if stock.has_gate else stock.act_fn
    silu = type(getattr(stock, "act_fn", None)).__name__ in ("SiLU", "SiLUActivation")
    return ExpertMaths(
        first="gate_up_proj" if stock.has_gate else "up_proj",
        last="down_proj",
        activation=swiglu if silu and getattr(activation, "__name__", "") == "_default_apply_gate" else activation,
        transposed=stock.is_transposed,
        lora_scale=lora_scale,
    ).with_format(format)


def post_norm_of(stock: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    return stock._apply_post_expert_norm if getattr(stock, "has_post_expert_norm", False) else None


def strip_experts(model: nn.Module) -> None:
    """Remove the experts' parameters. Empty stand-ins stay, because `_init_weights` reaches for them."""
    for module in stock_experts(model).values():
        for name, parameter in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            setattr(module, name, torch.empty((0, *parameter.shape[1:]), device="cpu"))
