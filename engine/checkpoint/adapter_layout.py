"""What each tensor of a PEFT adapter does to a model. One that fits nowhere raises by name."""

import functools
import re
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from torch import nn
from transformers import PreTrainedModel

from pagemoe.checkpoint import internals
from pagemoe.checkpoint.adapter import PEFT_PREFIX, Adapter
from pagemoe.checkpoint.towers import language_model_name, left_out_pattern
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.reader import StoredTensor

WRAPPED = ".base_layer"  # PEFT's name for the module inside one of its wrappers
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
_EXPERT_NUMBER = re.compile(r".*\.(\d+)\.")
_TOWER = re.compile(r"(model\.)?visual\.")  # a class for text alone has no stub to know it by


class Factors(NamedTuple):
    """`scale * b @ a` is added to a matrix of `[out, in]`. For all of a layer's experts, see `ExpertUpdates`."""

    a: StoredTensor
    b: StoredTensor
    rank: int
    scale: float


@dataclass
class ExpertUpdates:
    """Of one projection of one layer."""

    stacked: Factors | None = None  # `a` is [experts * rank, in], and `b` is [out, rank * experts]
    single: dict[int, list[tuple[int, Factors]]] = field(default_factory=dict)  # by expert: a first row, and factors

    @property
    def rank(self) -> int:
        return self.stacked.rank if self.stacked else max(sum(f.rank for _, f in own) for own in self.single.values())

    @property
    def scale(self) -> float:
        return (self.stacked or next(iter(self.single.values()))[0][1]).scale


class Replacement(NamedTuple):
    value: StoredTensor
    is_own: bool  # the module has its own copy, so a weight that was tied to it keeps its value


@dataclass
class AdapterLayout:
    """Names are the model's."""

    adapter: Adapter
    trunk: dict[str, Factors] = field(default_factory=dict)  # by module. An embedding's update is transposed
    experts: dict[str, dict[str, ExpertUpdates]] = field(default_factory=dict)  # by module, then projection
    replaced: dict[str, Replacement] = field(default_factory=dict)  # by parameter


def locate_adapter(skeleton: PreTrainedModel, adapter: Adapter) -> AdapterLayout:
    """`skeleton` must still have its experts."""
    return _Locator(skeleton, adapter).locate()


class _Locator:
    def __init__(self, skeleton: PreTrainedModel, adapter: Adapter) -> None:
        self._skeleton, self._adapter, self._layout = skeleton, adapter, AdapterLayout(adapter)
        self._state, self._experts = skeleton.state_dict(), internals.stock_experts(skeleton)
        self._share_of = functools.cache(functools.partial(internals.share_of, skeleton))
        self._inner = language_model_name(skeleton) + "."
        self._pairs: dict[str, dict[str, StoredTensor]] = {}
        self._whole: dict[str, StoredTensor] = {}
        for key, tensor in adapter.weights.tensors.items():
            if not tensor.dtype.is_floating_point or tensor.dtype.itemsize < 2:
                self._refuse(tensor, f"it is {tensor.dtype}")
            if match := _FACTOR.fullmatch(name := key.removeprefix(PEFT_PREFIX)):
                self._pairs.setdefault(match[1], {})[match[3]] = tensor
            else:
                self._whole[name] = tensor
        keys = [f"{_bare(name)}.{leaf}" for name in self._pairs for leaf in ("weight", "down_proj")]
        keys += map(_bare, self._whole)
        self._places = internals.places_of(skeleton, {*keys, *map(self._inside, keys)})

    def locate(self) -> AdapterLayout:
        left_out, unused = left_out_pattern(self._skeleton), []
        for name in (*self._pairs, *self._whole):
            place = self._place(_bare(name) if name in self._whole else f"{_bare(name)}.weight")
            if left_out.match(place.name) or _TOWER.match(place.name):
                unused.append(name)
            elif name in self._whole:
                self._replace(name, place)
            else:
                self._add(name, place)
        if unused:
            message = f"the adapter's {unused[0]} (and {len(unused) - 1} more) plays no part in text, and is left out"
            warnings.warn(message, stacklevel=5)
        if not (self._layout.trunk or self._layout.experts or self._layout.replaced):
            raise PagemoeError(f"the adapter in {self._adapter.folder} holds nothing for the language model")
        return self._layout

    def _inside(self, key: str) -> str:
        """An adapter may have been trained on the class for text alone."""
        return self._inner + key.removeprefix("model.")

    def _place(self, key: str) -> internals.Place:
        inside = self._places[self._inside(key)]
        return inside if self._places[key].name not in self._state and inside.name in self._state else self._places[key]

    def _replace(self, name: str, place: internals.Place) -> None:
        value = self._whole[name]
        if place.name not in self._state or place.pattern or place.name.rpartition(".")[0] in self._experts:
            self._refuse(value, "the model's trunk has no such tensor")
        self._check_shape(value, self._state[place.name].shape)
        self._layout.replaced[place.name] = Replacement(value, self._adapter.lists("modules_to_save", name))

    def _add(self, name: str, place: internals.Place) -> None:
        owner, _, leaf = place.name.rpartition(".")
        stack = self._place(f"{_bare(name)}.down_proj").name.removesuffix(".down_proj")
        if stack in self._experts:
            self._add_stacked(name, stack)
        elif owner in self._experts and place.pattern and place.name in self._state:
            self._add_single(name, place, owner, leaf)
        elif place.name in self._state and self._state[place.name].dim() == 2 and not place.pattern:
            outputs, inputs = self._state[place.name].shape
            module = self._skeleton.get_submodule(owner)
            shape = (inputs, outputs) if isinstance(module, nn.Embedding) else (outputs, inputs)
            as_parameter = self._adapter.lists("target_parameters", f"{name}.weight")
            self._layout.trunk[owner] = self._factors(name, f"{name}.weight" if as_parameter else name, shape)
        else:
            self._refuse(next(iter(self._pairs[name].values())), "the model has no such matrix")

    def _add_stacked(self, name: str, owner: str) -> None:
        """PEFT wraps the module once for each parameter that it adapts, the first innermost."""
        module, bare = self._experts[owner], _bare(name)
        first, last = internals.maths_of(module).projections
        if bare + WRAPPED in self._pairs:
            projection = last if name == bare else first
        else:
            projection = last if self._adapter.lists("target_parameters", f"{bare}.{last}") else first
        count, shape = self._shape(module, projection)
        factors = self._factors(name, f"{bare}.{projection}", shape, count)
        self._updates(owner, projection, name, stacked=True).stacked = factors

    def _add_single(self, name: str, place: internals.Place, owner: str, projection: str) -> None:
        """Before transformers 5, each expert's gate, up and down projections were modules."""
        count, (outputs, inputs) = self._shape(self._experts[owner], projection)
        number, share = _EXPERT_NUMBER.match(name), self._share_of(place.pattern)
        if number is None or share is None or int(number[1]) >= count:
            self._refuse(next(iter(self._pairs[name].values())), "the model has no such expert")
        part, parts = share
        factors = self._factors(name, name, (outputs // parts, inputs))
        single = self._updates(owner, projection, name, stacked=False).single
        single.setdefault(int(number[1]), []).append((part * outputs // parts, factors))

    def _updates(self, owner: str, projection: str, name: str, *, stacked: bool) -> ExpertUpdates:
        updates = self._layout.experts.setdefault(owner, {}).setdefault(projection, ExpertUpdates())
        if updates.stacked or (stacked and updates.single):
            self._refuse(self._pairs[name]["A"], f"it adapts {owner}.{projection} a second time")
        return updates

    def _shape(self, module: Any, projection: str) -> tuple[int, tuple[int, int]]:
        count, rows, columns = getattr(module, projection).shape
        return count, (columns, rows) if module.is_transposed else (rows, columns)

    def _factors(self, name: str, known_as: str, shape: tuple[int, int], count: int = 1) -> Factors:
        pair, (rank, scale) = self._pairs[name], self._adapter.rank_and_scale(known_as)
        if len(pair) < 2:
            self._refuse(next(iter(pair.values())), "its other factor is missing")
        self._check_shape(pair["A"], (count * rank, shape[1]))
        self._check_shape(pair["B"], (shape[0], count * rank))
        return Factors(pair["A"], pair["B"], rank, scale)

    def _check_shape(self, tensor: StoredTensor, shape: tuple[int, ...]) -> None:
        if tensor.shape != tuple(shape):
            self._refuse(tensor, f"its shape is {list(tensor.shape)}, but the model needs {list(shape)}")

    def _refuse(self, tensor: StoredTensor, reason: str) -> NoReturn:
        raise PagemoeError(f"cannot apply {tensor.name} of the adapter in {self._adapter.folder}: {reason}")


def _bare(name: str) -> str:
    return name.replace(WRAPPED, "")
