"""Which of a checkpoint's keys transformers loads into which parameter, and how it converts them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.header import Spec

Step = Callable[[list[Tensor]], list[Tensor]]


class Conversion(NamedTuple):
    """One of transformers' load-time operations, for a single expert, and its inverse."""

    load: Step
    store: Step


class Place(NamedTuple):
    """Where a checkpoint key goes in the model."""

    name: str
    pattern: str | None  # which input of a conversion it is; None if it is only renamed


@dataclass
class KeyRoute:
    """The checkpoint keys that make up one expert parameter."""

    parts: list[list[str]] = field(default_factory=list)  # gate, then up: each one fused key, or a key per expert
    operations: list[Any] = field(default_factory=list)

    @property
    def per_expert(self) -> bool:
        return any(isinstance(operation, loading.MergeModulelist) for operation in self.operations)


def places_of(skeleton: PreTrainedModel, keys: Iterable[str]) -> dict[str, Place]:
    """Where transformers would load each checkpoint key, in the order in which it takes them."""
    mapping, state = get_model_conversion_mapping(skeleton), skeleton.state_dict()
    renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
    places = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, skeleton.base_model_prefix, state)
        places[key] = Place(key, None) if name not in state and key in state else Place(name, pattern)
    return places


def route_keys(skeleton: PreTrainedModel, keys: Iterable[str], targets: Iterable[str]) -> dict[str, KeyRoute]:
    """Which checkpoint keys transformers would load into each of the parameters named in `targets`."""
    found: dict[str, dict[str | None, list[str]]] = {target: {} for target in targets}
    places = places_of(skeleton, keys)
    for key, (name, pattern) in places.items():
        if name in found:
            found[name].setdefault(pattern, []).append(key)
    converters = _converters(skeleton)
    routes = {target: _route(target, patterns, converters) for target, patterns in found.items()}
    return {target: route if route.parts else _unfused(skeleton, target, places) for target, route in routes.items()}


def _unfused(skeleton: PreTrainedModel, target: str, places: Mapping[str, Place]) -> KeyRoute:
    """Quantisers save each expert's projections as modules, even in a family that transformers knows only fused."""
    owner, _, leaf = target.rpartition(".")
    module = skeleton.get_submodule(owner)
    if module.is_transposed or module.has_bias or not getattr(module, "is_concatenated", True):
        return KeyRoute()
    names = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
    own = {key: place.name for key, place in places.items() if place.name.startswith(f"{owner}.")}
    parts = [[key for key, name in own.items() if name.endswith(f".{part}.weight")] for part in names]
    joins = [loading.MergeModulelist(dim=0), loading.Concatenate(dim=1)]
    return KeyRoute(parts, joins[: len(parts)]) if all(parts) else KeyRoute()


def share_of(skeleton: PreTrainedModel, pattern: str) -> tuple[int, int] | None:
    """Which of how many equal runs of an expert's rows a key is. None unless that is all that loading it does."""
    converter = next(c for c in _converters(skeleton) if pattern in c.source_patterns)
    steps = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in converter.operations]
    if steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
        return None
    return converter.source_patterns.index(pattern), len(converter.source_patterns)


def _converters(skeleton: PreTrainedModel) -> list[Any]:
    return [entry for entry in get_model_conversion_mapping(skeleton) if isinstance(entry, loading.WeightConverter)]


def _route(target: str, patterns: dict[str | None, list[str]], converters: list[Any]) -> KeyRoute:
    if set(patterns) <= {None}:
        return KeyRoute(list(patterns.values()))
    converter = next((c for c in converters if set(patterns) <= set(c.source_patterns)), None)
    if converter is None:
        names = " and ".join(keys[0] for keys in patterns.values())
        raise PagemoeError(f"the checkpoint holds {target} in two layouts at once: {names}")
    return KeyRoute([patterns[p] for p in converter.source_patterns if p in patterns], converter.operations)


def conversions_of(target: str, route: KeyRoute, stored: Spec, wanted: Spec) -> list[Conversion]:
    """What turns one expert's stored parts into its tensor. Empty if laying them end to end does."""
    steps, plain, count = [], True, len(route.parts)
    for operation in route.operations:
        kind, dim = type(operation).__name__, getattr(operation, "dim", 0)
        if kind == "MergeModulelist" and dim == 0:
            continue
        if kind == "Concatenate" and dim != 0:
            steps.append(Conversion(partial(_join, _inner(dim)), partial(_split, _inner(dim), count)))
            plain &= dim == 1
        elif kind == "Transpose" and 0 not in (operation.dim0, operation.dim1):
            if not (operation.check_dims and stored.shape == wanted.shape):
                flip = partial(_flip, _inner(operation.dim0), _inner(operation.dim1))
                steps.append(Conversion(flip, flip))
                plain = False
        elif kind == "Interleave" and dim != 0:
            steps.append(Conversion(partial(_weave, operation), partial(_weave, operation.reverse_op)))
            plain = False
        elif not ("Dequantize" in kind and count == 1 and stored.dtype.itemsize > 1):  # else it has nothing to do
            raise PagemoeError(f"{target} is stored in a layout that needs {kind}, which pagemoe does not support")
    return [] if plain else steps


def _inner(dim: int) -> int:
    return dim - 1 if dim > 0 else dim


def _join(dim: int, parts: list[Tensor]) -> list[Tensor]:
    return [torch.cat(parts, dim)]


def _split(dim: int, count: int, parts: list[Tensor]) -> list[Tensor]:
    return list(parts[0].chunk(count, dim))


def _flip(first: int, second: int, parts: list[Tensor]) -> list[Tensor]:
    return [part.transpose(first, second) for part in parts]


def _weave(operation: Any, parts: list[Tensor]) -> list[Tensor]:
    return [operation.convert({"part": part[None]}, ["part"], ["part"])["part"][0] for part in parts]


def to_stored_names(skeleton: PreTrainedModel, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dict under the names and layout that `save_pretrained` gives it. Works on meta tensors."""
    return loading.revert_weight_conversion(skeleton, dict(state))
