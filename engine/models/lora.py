"""Low-rank adapters: parameters on the trunk's projections, and pages for the experts."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pagemoe.experts.maths import LORA_A, LORA_B, ExpertMaths
from pagemoe.kernels.adapters import add_update, with_update
from pagemoe.models.quantised_trunk import QuantisedLinear, quantised_class
from pagemoe.options import LoraConfig
from pagemoe.pager.disk_tier import LayerPages
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import PageLayout, Tensors
from pagemoe.pager.origins import ComputedPage
from pagemoe.seeds import generator_for

_PLAIN = (nn.Linear, QuantisedLinear)  # any other subclass has a forward of its own
_MLP_PROJECTIONS = (
    "gate_proj",
    "up_proj",
    "gate_up_proj",
    "down_proj",
    "w1",
    "w2",
    "w3",
    "input_linear",
    "output_linear",
)
_SHARED = re.compile(r"(^|\.)shared_(experts?|mlp)\.")


class LoraLinear(nn.Linear):
    """An `nn.Linear` with fp32 adapters beside its weight, which keeps its name."""

    lora_A: nn.Parameter
    lora_B: nn.Parameter
    lora_scale: float

    def forward(self, input: Tensor) -> Tensor:
        y = super().forward(input)
        if not torch.is_grad_enabled() and add_update(y, input, self.lora_A, self.lora_B, self.lora_scale):
            return y
        if (updated := with_update(y, input, self.lora_A, self.lora_B, self.lora_scale)) is not None:
            return updated
        update = F.linear(F.linear(input.to(self.lora_A.dtype), self.lora_A), self.lora_B)
        return (y + self.lora_scale * update).to(y.dtype)

    def update(self) -> Tensor:
        """What merging adds to the weight."""
        return self.lora_scale * (self.lora_B @ self.lora_A).detach()


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A", ".lora_B"))


def is_adaptable(module: nn.Module) -> bool:
    return type(module) in _PLAIN


def adapt_linear(linear: Any, a: Tensor, b: Tensor, scale: float) -> None:
    linear.__class__ = quantised_class(LoraLinear) if isinstance(linear, QuantisedLinear) else LoraLinear
    linear.lora_A, linear.lora_B, linear.lora_scale = nn.Parameter(a), nn.Parameter(b), scale


def adapt_trunk(model: nn.Module, config: LoraConfig) -> None:
    """A projection that has an adapter already keeps it."""
    for name, linear in list(_projections(model, config.targets)):
        down = _random_down(config.rank, linear.in_features, config.seed, name).to(linear.weight.device)
        adapt_linear(linear, down, down.new_zeros(linear.out_features, config.rank), config.scale)


def adapter_pages(
    index: int,
    weights: LayerPages,
    maths: ExpertMaths,
    config: LoraConfig,
    overwrite: Callable[[int, Tensors], None] = lambda expert, page: None,
) -> LayerPages:
    def fill(expert: int, page: Tensors) -> None:
        _initialise(config.seed, index, expert, page)
        overwrite(expert, page)

    specs = {}
    for name in maths.projections:
        outputs, inputs = maths.shape(weights.layout.specs, name)
        specs[name + LORA_A] = Spec((config.rank, inputs), torch.float32)
        specs[name + LORA_B] = Spec((outputs, config.rank), torch.float32)
    return LayerPages(PageLayout(specs), weights.count, lambda expert: ComputedPage(partial(fill, expert)))


def _projections(model: nn.Module, targets: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    attention = tuple(
        f"{name}."
        for name, module in model.named_modules()
        if name.endswith(("attn", "attention")) or type(module).__name__.endswith("Attention")
    )
    for name, module in model.named_modules():
        if f"{name}.".startswith(attention):
            kind = "attention"
        elif name.rpartition(".")[2] in _MLP_PROJECTIONS:
            kind = "shared" if _SHARED.search(name) else "dense"
        else:
            continue
        if kind in targets and is_adaptable(module):
            yield name, module


def _random_down(rank: int, inputs: int, *seed: int | str) -> Tensor:
    bound = inputs**-0.5
    return torch.empty(rank, inputs, dtype=torch.float32).uniform_(-bound, bound, generator=generator_for(*seed))


def _initialise(seed: int, layer: int, expert: int, page: Tensors) -> None:
    for name, tensor in page.items():
        if name.endswith(LORA_A):
            tensor.copy_(_random_down(len(tensor), tensor.shape[1], seed, layer, expert, name))
        else:
            tensor.zero_()
