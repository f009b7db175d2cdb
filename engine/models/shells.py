"""Shallow copies of a model in which some modules run differently. They share its weights and never change it."""

import copy
import inspect
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from pagemoe.checkpoint import internals
from pagemoe.experts.module import experts_in
from pagemoe.torch_internals import unhooked_copy, with_children


def with_forward(module: nn.Module, forward: Callable[..., Any]) -> nn.Module:
    shell = copy.copy(module)
    shell.forward = forward
    return shell


def with_descendant(module: nn.Module, name: str, replacement: nn.Module) -> nn.Module:
    first, _, rest = name.partition(".")
    child = module.get_submodule(first)
    return with_children(module, {child: with_descendant(child, rest, replacement) if rest else replacement})


@dataclass(frozen=True)
class Stack:
    """Where a model's decoder layers are, and in each the modules that mix tokens: attention, or a recurrence."""

    name: str  # of their list, within the model
    mixers: list[dict[str, int]]  # for each layer: by name, the mixer's place in the cache

    @classmethod
    def of(cls, model: nn.Module) -> "Stack":
        experts = _experts_in(model)[0]
        lists = ((n, m) for n, m in model.named_modules() if isinstance(m, nn.ModuleList) and experts in m.modules())
        name, layers = next(lists)
        return cls(name, [dict(_mixers_in(layer, place)) for place, layer in enumerate(layers)])

    def layers(self, model: nn.Module) -> list[nn.Module]:
        return list(model.get_submodule(self.name).children())

    def with_layers(self, model: nn.Module, layers: list[nn.Module]) -> Any:
        return with_descendant(model, self.name, nn.ModuleList(layers))

    def first_alike(self, model: PreTrainedModel) -> list[int]:
        """For each layer, the first that is built as it is, and is given the same kind of mask and cache."""
        firsts: dict[Hashable, int] = {}
        types = dict(enumerate(getattr(model.config.get_text_config(), "layer_types", None) or ()))
        return [firsts.setdefault((types.get(n), _kind(layer)), n) for n, layer in enumerate(self.layers(model))]

    def sample(self, model: PreTrainedModel) -> Any:
        """A model that is cheap to try things on: one layer of each kind runs, with no experts and no hooks."""
        sample = unhooked_copy(model).eval()
        for experts in _experts_in(sample):
            experts.forward = _unchanged
        layers, extras = self.layers(sample), dict[int, tuple[Any, ...] | None]()

        def note(place: int, _: nn.Module, __: Any, output: Any) -> None:
            extras[place] = output[1:] if isinstance(output, tuple) else None

        def skip(first: int, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            return hidden_states if (rest := extras[first]) is None else (hidden_states, *rest)

        for place, first in enumerate(self.first_alike(model)):
            if first == place:
                layers[place].register_forward_hook(partial(note, place))
            else:
                layers[place].forward = partial(skip, first)
        return sample


def _unchanged(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return hidden_states


def _experts_in(model: nn.Module) -> list[nn.Module]:
    return [*experts_in(model), *internals.stock_experts(model).values()]


def _mixers_in(module: nn.Module, place: int, prefix: str = "") -> Iterator[tuple[str, int]]:
    for name, child in module.named_children():
        names = inspect.signature(type(child).forward).parameters
        if internals.cache_argument(names) in names:
            index = getattr(child, "layer_idx", None)
            yield prefix + name, place if index is None else index
        elif isinstance(child, nn.ModuleList):
            yield from _mixers_in(child, place, f"{prefix}{name}.")


def _kind(layer: nn.Module) -> tuple[object, ...]:
    """Its modules, shapes and settings. Numbers other than a window are left out, since one is the layer's own."""
    settings = (
        (name, type(module), key, value)
        for name, module in layer.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, bool | str) or (key == "sliding_window" and isinstance(value, int))
    )
    return *settings, *((name, weight.shape) for name, weight in layer.named_parameters())
