"""Finding the forward passes that a loss was computed from, by marks left on autograd's graph."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass

from torch import Tensor
from torch.autograd.graph import Node


@dataclass(eq=False)
class ForwardPass:
    weight: int = 1  # labelled tokens; where there are no labels to count, 1 unless the micro-batch is empty
    penalty: Tensor | None = None  # the router's losses, times their coefficients
    counted: bool = False  # by a backward pass
    number: int = field(default_factory=itertools.count().__next__)

    def mark(self, trainer: object, *outputs: object) -> None:
        """A mark keeps the penalty's graph alive, so one within that graph would never be freed."""
        within = _nodes_behind(self.penalty)
        for tensor in _tensors_in(outputs):
            if tensor.grad_fn is not None and tensor.grad_fn not in within:
                tensor.grad_fn.metadata[id(trainer)] = self  # type: ignore[index]


def passes_behind(loss: Tensor, trainer: object) -> list[ForwardPass]:
    """Those of this trainer that are not yet counted, in the order that they ran."""
    found = {node.metadata.get(id(trainer)) for node in _nodes_behind(loss)}  # type: ignore[attr-defined]
    return sorted((each for each in found if each and not each.counted), key=lambda each: each.number)


def _nodes_behind(tensor: Tensor | None) -> set[Node]:
    seen: set[Node] = set()
    waiting = [None if tensor is None else tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


def _tensors_in(value: object) -> Iterator[Tensor]:
    """A dataclass is read through its attributes, which leaves lazy logits uncomputed."""
    value = getattr(value, "__dict__", None) if is_dataclass(value) else value
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
