"""The graphs of one model, for as long as its weights and its numbers of slots stay as they are."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagemoe.decode.blocks import Decoder, following_routers
from pagemoe.decode.graphs.check import Probe, made_up, unrecorded
from pagemoe.decode.graphs.device import Device
from pagemoe.decode.graphs.device_page_table import DevicePageTable
from pagemoe.decode.graphs.lowering import Lowering
from pagemoe.decode.graphs.operations import Flow
from pagemoe.decode.graphs.steps import FullGraph, PiecewiseGraph, Step
from pagemoe.decode.paths import most_experts, paged_pools, why_piecewise
from pagemoe.decode.state import Bindings, Sequences, Unfit
from pagemoe.decode.watch import watch
from pagemoe.memory.needs import SPARE_POSITIONS
from pagemoe.models.paged import PagedModel


class Kind(NamedTuple):
    """What a step's graphs depend on."""

    sequences: int
    piecewise: bool
    guess: bool


class Session:
    """Every call is made while holding the pager, inside `device.current()`."""

    def __init__(self, model: PagedModel, decoder: Decoder, device: Device) -> None:
        self.decoder, self.device, self._pager, self._unchanged = decoder, device, model.pager, watch(model)
        self._pools = list(paged_pools(model.pager).values())
        self._allocations = [pool.allocations for pool in self._pools]
        like, top_k = torch.empty(0, dtype=model.dtype, device=model.device), model.pager.cache.planner.trunk.top_k
        self.lowering = lowering = Lowering(decoder, device, like, top_k, made_up(model, 1, 0).sequences.cache)
        lowering.following, program = following_routers(decoder.layers), lowering.program
        ids = program.kept(1, torch.int64)
        x: Flow = lowering.apply(self._embed, decoder.width, ids, dtype=torch.float32)
        self._ids, self._residuals = program.keep(ids), list[Tensor]()  # entering each layer, then the last norm
        for chain in (*((layer,) for layer in decoder.layers), decoder.head):
            entering, x = x, lowering.chain(chain, x)
            self._residuals.append(program.keep(lowering.solid(entering)))
        self._logits, self.bindings = lowering.finish(x), Bindings(lowering.keeps)
        self._tables = [DevicePageTable(model.pager, p, device, lowering.addresses.shape[1]) for p in self._pools]
        self._steps: dict[Kind, Step] = {}

    def is_current(self) -> bool:
        same = self._allocations == [pool.allocations for pool in self._pools]
        return same and self._unchanged is not None and self._unchanged()

    def step_for(self, model: PagedModel, sequences: int, watched: bool) -> Step:
        """Captures and checks it if it is new. A `watched` step tells the pager's observer of each layer."""
        pager, lowering = self._pager, self.lowering
        hosts = (pool.host for pool, table in zip(self._pools, self._tables, strict=True) if table.evicts)
        piecewise = watched or why_piecewise(pager, sequences) is not None
        piecewise = piecewise or not all(host is not None and host.pinned.complete() for host in hosts)
        guessed = max(site.guessed for site in lowering.sites)
        has_room = len(self._pools[0].slots) >= sum(
            most_experts(pager, sequences * k) for k in (lowering.top_k, guessed)
        )
        kind = Kind(sequences, piecewise, pager.cache.prefetch and self._tables[0].evicts and (piecewise or has_room))
        if kind not in self._steps:
            with torch.inference_mode(False), torch.no_grad(), unrecorded(pager):
                self._steps[kind] = self._checked(model, kind)
        return self._steps[kind]

    def advance(self, step: Step, ids: Tensor, batch: Sequence[Sequences]) -> Tensor | None:
        """The logits, or None if the kernels cannot use these caches. They grow only if the whole step succeeds."""
        try:
            self._load(ids, batch)
        except Unfit:
            return None
        self._run(step, batch)
        return self._logits[: len(ids)].clone()

    def _embed(self, y: Tensor, ids: Tensor) -> None:
        y.copy_(self.decoder.embedding(ids[:, 0])).mul_(self.decoder.embedding_factor)

    def _load(self, ids: Tensor, batch: Sequence[Sequences]) -> None:
        self._ids[: len(ids), 0].copy_(ids)
        self.lowering.load(self.bindings.table(batch, SPARE_POSITIONS), batch)

    def _run(self, step: Step, batch: Sequence[Sequences]) -> np.ndarray:
        step.start()
        self.bindings.advance(batch)  # while it runs
        return step.end()

    def _checked(self, model: PagedModel, kind: Kind) -> Step:
        """The run before a capture has tokens of its own, or a graph that did nothing would find its results."""
        lowering, (rehearsal, trial) = self.lowering, (made_up(model, kind.sequences, seed) for seed in range(2))
        probe = Probe(model, self.decoder, lowering, trial)
        step: Step
        self._load(rehearsal.ids, [rehearsal.sequences])
        try:
            for table in self._tables:
                table.trusted = False
            if kind.piecewise:
                step = PiecewiseGraph(lowering, self._pager, kind.sequences, kind.guess)
            else:
                step = FullGraph(lowering, self._tables, kind.sequences, kind.guess)
                self._forget(layers=2)  # so that both streams have something to pull
            self._load(trial.ids, [trial.sequences])
            choices = self._run(step, [trial.sequences])
            for pool in self._pools:  # the plain path must load for itself what the device has pulled
                pool.end_loan()
            probe.compare(choices, self._residuals, self._logits)
        except BaseException:
            if not kind.piecewise:
                self._forget(layers=len(lowering.sites))  # a faulty kernel may have written to any slot
            raise
        for table in self._tables:
            table.trusted = True
        return step

    def _forget(self, layers: int) -> None:
        for table in self._tables:
            table.forget(layers)
