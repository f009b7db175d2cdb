"""Recording how a generation was routed, and replaying that through a page table of any size."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pagemoe.experts.pager import ExpertPager
from pagemoe.experts.routing import bucket
from pagemoe.pager.layout import Key
from pagemoe.pager.page_table import PageTable


class Visit(NamedTuple):
    """One layer's routing in one forward pass."""

    layer: int
    experts: list[int]  # for a lone token, in top-k order
    loads: list[int]  # of each of those experts
    tokens: int


class Trace:
    """What a pager did while it was watched. A pass begins at each visit to the first layer."""

    def __init__(self, pager: ExpertPager) -> None:
        self.pager, self.counts = pager, {index: layer.count for index, layer in pager.layers.items()}
        self.warm = list(pager.cache.weights.table.slot_of)
        self.passes: list[list[Visit]] = []
        self._states: list[tuple[int, list[int]]] = []

    def watching(self) -> AbstractContextManager[None]:
        return self.pager.stepping(observer=self._observe)

    def misses_and_residents(self) -> tuple[np.ndarray, np.ndarray]:
        """Each pass's misses, and the experts of each layer that were resident when it ended."""
        misses, residents = zip(*self._states, self._state(), strict=True)
        return np.diff(misses), np.array(residents[1:])

    def save_routes(self, path: Path) -> None:
        """The choices of the passes that had one token, as `[token, layer, k]`."""
        routes = [[visit.experts for visit in visits] for visits in self.passes if visits[0].tokens == 1]
        with path.open("xb") as file:
            np.save(file, np.array(routes, np.int32) if routes else np.zeros((0, len(self.counts), 0), np.int32))

    def _observe(self, layer: int, experts: list[int], loads: list[int], tokens: int) -> None:
        if layer == next(iter(self.counts)):
            self.passes.append([])
            self._states.append(self._state())
        self.passes[-1].append(Visit(layer, experts, [loads[expert] for expert in experts], tokens))

    def _state(self) -> tuple[int, list[int]]:
        residents = dict.fromkeys(self.counts, 0)
        for layer, _ in self.pager.cache.weights.table.slot_of:
            residents[layer] += 1
        return self.pager.cache.weights.counters.misses, list(residents.values())


def replay(visits: Iterable[Visit], counts: Mapping[int, int], slots: int, warm: Iterable[Key] = ()) -> list[int]:
    """The hits of each visit that the pager's own eviction rule gives with `slots` slots and no prefetch."""
    table, hits = PageTable(slots), []
    for slot, key in zip(range(slots), warm, strict=False):
        table.place(key, slot)
    for visit in visits:
        loads = np.zeros(counts[visit.layer])
        loads[visit.experts] = visit.loads
        table.visit(visit.layer, loads.tolist(), visit.tokens)
        order = sorted(zip([-bucket(load) for load in visit.loads], visit.experts, strict=True))  # as dispatch has it
        experts = visit.experts if visit.tokens == 1 else [expert for _, expert in order]
        keys = table.resident_first((visit.layer, expert) for expert in experts)
        referenced: list[int] = []
        hits.append(sum(key in table.slot_of for key in keys))
        for key in keys:
            if key not in table.slot_of:
                if len(referenced) == slots:  # the next wave
                    table.unref(referenced.pop(0))
                victim = table.victim()
                assert victim is not None
                table.place(key, victim)
            referenced.append(table.slot_of[key])
            table.ref(referenced[-1])
        for slot in referenced:
            table.unref(slot)
    return hits
