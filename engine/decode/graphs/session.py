"""The graphs of one model, for as long as its weights and its number of slots stay as they are."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagemoe.checkpoint import internals
from pagemoe.decode.graphs.caches import GrowingCache, is_uniform
from pagemoe.decode.graphs.check import Probe, unrecorded
from pagemoe.decode.graphs.device import Device
from pagemoe.decode.graphs.device_page_table import DevicePageTable
from pagemoe.decode.graphs.segments import Segments
from pagemoe.decode.graphs.steps import FullGraph, PiecewiseGraph, Step
from pagemoe.decode.paths import most_experts, why_piecewise
from pagemoe.decode.watch import watch
from pagemoe.models.paged import PagedModel


class Kind(NamedTuple):
    """What a step's graphs depend on."""

    sequences: int
    piecewise: bool
    guess: bool


class Session:
    """Every call is made while holding the pager, inside `device.current()`."""

    def __init__(self, model: PagedModel, device: Device) -> None:
        self.device, self._pager, self._unchanged = device, model.pager, watch(model)
        self._slots = len(model.pager.cache.weights.slots)
        self._segments = Segments(model, device)
        self._table = DevicePageTable(model.pager, device, model.device, len(self._segments.addresses))
        self._steps: dict[Kind, Step] = {}
        self._caches: weakref.WeakKeyDictionary[Any, GrowingCache] = weakref.WeakKeyDictionary()

    def is_current(self) -> bool:
        return self._slots == len(self._pager.cache.weights.slots) and self._unchanged is not None and self._unchanged()

    def step_for(self, model: PagedModel, sequences: int, watched: bool) -> Step:
        """Captures and checks it if it is new. A `watched` step tells the pager's observer of each layer."""
        pager, segments, host = self._pager, self._segments, self._pager.cache.weights.host
        piecewise = watched or why_piecewise(pager, sequences) is not None
        piecewise = piecewise or (self._table.evicts and not (host is not None and host.pinned.complete()))
        needed = sum(most_experts(pager, sequences * k) for k in (segments.top_k, segments.guessed))
        kind = Kind(
            sequences, piecewise, pager.cache.prefetch and self._table.evicts and (piecewise or self._slots >= needed)
        )
        if kind not in self._steps:
            with torch.inference_mode(False), torch.no_grad(), unrecorded(pager):
                self._steps[kind] = self._checked(model, kind)
        return self._steps[kind]

    def advance(
        self, step: Step, ids: Tensor, positions: Tensor, caches: Sequence[Any], padding: Sequence[int] | None
    ) -> Tensor | None:
        """The logits, or None if the kernels cannot use these caches. They grow only if the whole step succeeds."""
        growing = [found for cache in caches if (found := self._growing(cache)) is not None]
        if len(growing) < len(caches) or sum(each.sequences for each in growing) != len(ids):
            return None
        self._load(ids, positions, np.concatenate([each.rows(padding) for each in growing]))
        step.start()
        longer = [each.longer(cache.layers) for each, cache in zip(growing, caches, strict=True)]  # while it runs
        step.end()
        for each, cache, views in zip(growing, caches, longer, strict=True):
            each.extend(cache.layers, views)
        return self._segments.logits[: len(ids)].clone()

    def _growing(self, cache: Any) -> GrowingCache | None:
        layers, segments = internals.plain_cache_layers(cache), self._segments
        if layers is None or len(layers) != len(segments.layers):
            return None
        if cache not in self._caches or not self._caches[cache].owns(layers):
            if not is_uniform(layers, segments.logits, segments.key_heads, segments.size):
                return None
            self._caches[cache] = GrowingCache(layers)
        return self._caches[cache]

    def _load(self, ids: Tensor, positions: Tensor, rows: np.ndarray) -> None:
        segments, n = self._segments, len(ids)
        segments.ids[:n].copy_(ids)
        segments.positions[:n].copy_(positions)
        self.device.write(segments.caches[:n], rows)

    def _checked(self, model: PagedModel, kind: Kind) -> Step:
        """The run before a capture has a probe of its own, or a graph that did nothing would find its results."""
        segments, pool, table = self._segments, self._pager.cache.weights, self._table
        rehearsal, probe = (Probe(model, segments, kind.sequences, seed) for seed in range(2))
        self._load(rehearsal.ids, rehearsal.positions, rehearsal.rows)
        step: Step
        table.trusted = False
        try:
            if kind.piecewise:
                step = PiecewiseGraph(segments, self._pager, kind.sequences, kind.guess)
            else:
                step = FullGraph(segments, table, kind.sequences, kind.guess)
                table.forget(layers=2)  # so that both streams have something to pull
            self._load(probe.ids, probe.positions, probe.rows)
            step.start()
            choices = step.end()
            pool.end_loan()  # the plain path must load for itself what the device has pulled
            probe.compare(choices)
        except BaseException:
            if not kind.piecewise:
                table.forget(layers=len(segments.layers))  # a faulty kernel may have written to any slot
            raise
        table.trusted = True
        return step
