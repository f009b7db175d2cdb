"""What one step hands down to the layers of experts. Nothing in it outlives the step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from pagemoe.experts.interleave import Interleaver

# Told of each layer's routing before its experts are fetched: the layer, its experts, every load, and the tokens.
Observer = Callable[[int, list[int], list[int], int], None]


class RouterRecord(NamedTuple):
    logits: Tensor  # [tokens, experts]
    chosen: Tensor  # [tokens, top_k]: the choices that were really made
    real: Tensor | None = None  # [tokens]: false for padding, if the layer itself was told


@dataclass(frozen=True, kw_only=True)
class StepContext:
    records: list[RouterRecord] | None = None  # routers report here
    observer: Observer | None = None
    interleaver: Interleaver | None = None  # of the micro-batches that go through each layer together
