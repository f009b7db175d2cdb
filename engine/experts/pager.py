"""`model.pager`: the public face of one expert cache and of the layers that share it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

from pagemoe.experts.cache import ExpertCache
from pagemoe.experts.guard import OptimizerGuard
from pagemoe.experts.layer import Dispatcher, ExpertLayer
from pagemoe.experts.maths import ExpertMaths
from pagemoe.experts.parallel import ALONE
from pagemoe.experts.step import StepContext
from pagemoe.pager.disk_tier import LayerPages
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.layout import Tensors
from pagemoe.pager.stats import PagerStats


class _ThreadsStep(threading.local):
    context = StepContext()


class ExpertPager:
    """`stats`, `grad` and `close` are public. The rest is for the engine."""

    def __init__(self, cache: ExpertCache, *, frozen_trunk: bool = False) -> None:
        """`frozen_trunk` says that training would have to change trunk weights that are quantised."""
        self.cache, self.frozen_trunk = cache, frozen_trunk
        self.layers: dict[int, ExpertLayer] = {}
        self.dispatchers: dict[int, Dispatcher] = {}  # each is that layer itself, or a wrapper around it
        self.parallel = ALONE
        self.guard = OptimizerGuard(cache.gradients)
        self.on_close: list[Callable[[], None]] = [self.guard.remove]
        self._step = _ThreadsStep()

    def stats(self) -> PagerStats:
        cache, weights = self.cache, self.cache.weights.counters
        every = [cache.trunk_counters, *(pool.counters for pool in cache.pools.values())]
        return PagerStats(
            slots=cache.planner.plan.slots["weights"],
            peak_resident=weights.peak_resident,
            hits=weights.hits,
            misses=weights.misses,
            hit_rate=weights.hits / max(1, weights.hits + weights.misses),
            prefetched=weights.prefetched,
            prefetch_hits=weights.prefetch_hits,
            bytes_read=sum(counters.bytes_read for counters in every),
            bytes_written=sum(counters.bytes_written for counters in every),
            stall_seconds=sum(counters.stall_seconds for counters in every),
            link_seconds=sum(counters.link_seconds for counters in every),
        )

    def grad(self, layer: int, expert: int) -> Tensors | None:
        """A copy of one expert's gradients in transformers' layout, or None if it has none."""
        layers, gradients = self.layers, self.cache.gradients
        if layer not in layers or not 0 <= expert < layers[layer].count:
            raise PagemoeError(f"there is no expert {expert} in layer {layer}; layers with experts: {list(layers)}")
        if expert not in (held := layers[layer].held):
            raise PagemoeError(f"expert {expert} is on another rank; this one holds {held[0]} to {held[-1]}")
        with self.cache.in_use():
            gradients.refresh()
            if (layer, expert) not in gradients.squares:
                return None
            with gradients.pool.stream([(layer, expert)]) as pages:
                return {name: tensor.clone() for name, tensor in next(pages).tensors.items()}

    def close(self) -> None:
        """Free the slots, files and threads. Changes that were not saved are gone."""
        self.cache.close()
        while self.on_close:
            self.on_close.pop()()

    @property
    def step(self) -> StepContext:
        """That of this thread. transformers passes an experts module only tensors, so the module asks here."""
        return self._step.context

    @contextmanager
    def stepping(self, **changes: Any) -> Iterator[None]:
        outer, self._step.context = self.step, replace(self.step, **changes)
        try:
            yield
        finally:
            self._step.context = outer

    def add(
        self, index: int, weights: LayerPages, maths: ExpertMaths, dispatch: str, adapters: LayerPages | None = None
    ) -> ExpertLayer:
        self.cache.define(self.cache.weights, index, weights)
        if adapters is not None:
            self.cache.define(self.cache.adapters, index, adapters)
        layer = ExpertLayer(self.cache, index, maths, dispatch, previous=next(reversed(self.layers.values()), None))
        self.layers[index] = self.dispatchers[index] = layer
        return layer

    def local_layers(self) -> list[ExpertLayer]:
        return [layer for layer in self.layers.values() if layer.index not in self.cache.elsewhere]

    @property
    def is_wrapped(self) -> bool:
        """Whether any layer's experts are called through another process."""
        return self.dispatchers != self.layers

    def check_trainable(self, *, experts: bool) -> None:
        """Raise if training cannot start. `experts` says whether they would be trained."""
        format = next(filter(None, (layer.maths.quantised for layer in self.layers.values())), None)
        if experts and format is not None and self.cache.trained is self.cache.weights:
            raise PagemoeError(
                f"these experts are quantised to {format.name}, which is too coarse to hold a gradient step; "
                "train LoRA adapters (--trainable lora), or start from a dense checkpoint"
            )
        if self.frozen_trunk:
            raise PagemoeError(
                "this model's trunk is quantised, which is too coarse to hold a gradient step; "
                "train LoRA adapters (--trainable lora), or start from a dense checkpoint"
            )

    def __reduce__(self) -> NoReturn:
        raise PagemoeError("paged experts cannot be pickled or deep-copied; use state_dict or Trainer.save")
