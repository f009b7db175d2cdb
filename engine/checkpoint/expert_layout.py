"""Where each expert lies in a checkpoint, checked against what the model expects."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from pagemoe.checkpoint import internals
from pagemoe.experts.maths import BIAS
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import PageLayout, Tensors
from pagemoe.pager.origins import Assembly, StoredPage
from pagemoe.pager.reader import StoredTensor

_LAST_NUMBER = re.compile(r"(.*\.)(\d+)(\..*)")


@dataclass(frozen=True)
class ParameterLayout:
    """One parameter of one layer's experts, such as `gate_up_proj`."""

    route: internals.KeyRoute
    conversions: list[internals.Conversion]

    def assembly(self, tensors: Mapping[str, Any], expert: int) -> Assembly:
        if self.route.per_expert:
            parts = [tensors[keys[expert]] for keys in self.route.parts]
        else:
            parts = [tensors[keys[0]].item(expert) for keys in self.route.parts]
        return Assembly(tuple(parts), self.join if self.conversions else None)

    def join(self, parts: list[Tensor]) -> Tensor:
        for conversion in self.conversions:
            parts = conversion.load(parts)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def split(self, tensor: Tensor, expert: int) -> Iterator[tuple[str, Tensor]]:
        """The inverse: each checkpoint key, with this expert's share of it."""
        parts = [tensor] if self.conversions else list(tensor.chunk(len(self.route.parts)))
        for conversion in reversed(self.conversions):
            parts = conversion.store(parts)
        for keys, part in zip(self.route.parts, parts, strict=True):
            yield keys[expert if self.route.per_expert else 0], part


@dataclass(frozen=True)
class LayerLayout:
    name: str  # of the experts module
    index: int  # of its decoder layer
    count: int
    page: PageLayout
    parameters: dict[str, ParameterLayout]

    def stored_keys(self) -> set[str]:
        return {key for layout in self.parameters.values() for keys in layout.route.parts for key in keys}

    def origin(self, tensors: Mapping[str, StoredTensor], expert: int) -> StoredPage:
        return StoredPage({name: layout.assembly(tensors, expert) for name, layout in self.parameters.items()})

    def split(self, page: Tensors, expert: int) -> Iterator[tuple[str, Tensor]]:
        for name, layout in self.parameters.items():
            yield from layout.split(page[name], expert)


def locate_experts(skeleton: PreTrainedModel, tensors: Mapping[str, Any]) -> list[LayerLayout]:
    """`tensors` need only have shapes and dtypes. Anything missing, extra or misshapen raises by name."""
    modules = internals.stock_experts(skeleton)
    stacks = {name: _stacked_parameters(name, module) for name, module in modules.items()}
    routes = internals.route_keys(skeleton, tensors, [f"{m}.{p}" for m, stack in stacks.items() for p in stack])
    layers = []
    for name, stack in stacks.items():
        count = len(stack["down_proj"])
        page = PageLayout({p: Spec(tuple(value.shape[1:]), value.dtype) for p, value in stack.items()})
        found = {p: _checked(f"{name}.{p}", routes[f"{name}.{p}"], tensors, count, page.specs[p]) for p in stack}
        layers.append(LayerLayout(name, decoder_layer_of(name), count, page, found))
    if len({layer.index for layer in layers}) < len(layers):
        raise PagemoeError(f"{skeleton.config.model_type} has several sets of experts in a layer, which is unsupported")
    return layers


def decoder_layer_of(name: str) -> int:
    return next((int(part) for part in name.split(".") if part.isdecimal()), 0)


def _stacked_parameters(name: str, module: Any) -> Tensors:
    stack = dict(module.named_parameters(recurse=False))
    projections = internals.maths_of(module).projections
    expected = {p + suffix for p in projections for suffix in (("", BIAS) if module.has_bias else ("",))}
    inner = {key for key, _ in module.named_parameters() if key not in stack and "norm" not in key}
    if odd := (set(stack) ^ expected) | inner:
        raise PagemoeError(f"{name} has an unsupported layout: pagemoe cannot page {', '.join(sorted(odd))}")
    return stack


def _checked(
    target: str, route: internals.KeyRoute, tensors: Mapping[str, Any], count: int, wanted: Spec
) -> ParameterLayout:
    if not route.parts:
        raise PagemoeError(f"the checkpoint is missing the tensors for {target}")
    parts = [_one_experts_part(keys, tensors, count, route.per_expert) for keys in route.parts]
    layout = ParameterLayout(route, internals.conversions_of(target, route, parts[0], wanted))
    try:
        shape = tuple(layout.join([torch.empty(part.shape, device="meta") for part in parts]).shape)
    except (RuntimeError, IndexError):
        shape = ()
    if shape != wanted.shape or len({part.shape for part in parts}) > 1:
        given = " and ".join(f"{keys[0]} {list(tensors[keys[0]].shape)}" for keys in route.parts)
        raise PagemoeError(f"{given} cannot make {target}, whose shape is {[count, *wanted.shape]}")
    return layout


def _one_experts_part(keys: list[str], tensors: Mapping[str, Any], count: int, per_expert: bool) -> Spec:
    specs = [Spec.of(tensors[key]) for key in keys]
    for key, spec in zip(keys, specs, strict=True):
        if not spec.dtype.is_floating_point or spec.dtype.itemsize < 2:
            raise PagemoeError(f"{key} is {spec.dtype}, but config.json declares no quantisation that covers it")
    if not per_expert:
        if len(keys) > 1:
            raise PagemoeError(f"the checkpoint holds both {keys[0]} and {keys[1]}, which are the same parameter")
        if specs[0].shape[:1] != (count,):
            raise PagemoeError(f"{keys[0]} has shape {list(specs[0].shape)}, but the model has {count} experts")
        return Spec(specs[0].shape[1:], specs[0].dtype)
    _check_numbering(keys, count)
    usual = max(set(specs), key=specs.count)
    for key, spec in zip(keys, specs, strict=True):
        if spec.shape != usual.shape:
            raise PagemoeError(f"{key} has shape {list(spec.shape)}, but its fellows have {list(usual.shape)}")
    return usual


def _check_numbering(keys: list[str], count: int) -> None:
    match = _LAST_NUMBER.fullmatch(keys[0])
    if match is None:
        raise PagemoeError(f"{keys[0]} has an unsupported layout: its name holds no expert number")
    expected = [f"{match[1]}{expert}{match[3]}" for expert in range(count)]
    if keys != expected:
        missing, extra = sorted(set(expected) - set(keys)), sorted(set(keys) - set(expected))
        if missing:
            raise PagemoeError(f"the checkpoint is missing the tensor {missing[0]}")
        raise PagemoeError(f"the checkpoint has the unknown tensor {extra[0]}: the model has {count} experts")
