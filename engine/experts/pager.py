"""`model.pager`: the pools of one model, and the layers of experts that share them."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import torch

from pagemoe.experts.balance import RouterRecord
from pagemoe.experts.gradients import GradientPages
from pagemoe.experts.guard import OptimizerGuard
from pagemoe.experts.layer import ExpertLayer
from pagemoe.experts.maths import ExpertMaths
from pagemoe.experts.parallel import ALONE
from pagemoe.memory.machine import resolve_workdir
from pagemoe.memory.needs import Budget, StateSpecs, Workload
from pagemoe.memory.offload import Offload
from pagemoe.memory.plan import WINDOW, Pages, Plan
from pagemoe.memory.planner import Replanner
from pagemoe.pager.copy_engine import CopyEngine, CudaCopyEngine
from pagemoe.pager.disk_tier import Layer
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.layout import PageLayout, Tensors
from pagemoe.pager.pool import Pool
from pagemoe.pager.stats import Counters, PagerStats
from pagemoe.pager.workers import Workers

if TYPE_CHECKING:
    from pagemoe.experts.interleave import Interleaver

# Told of each layer's routing before its experts are fetched: the bank, its experts, every load, and the tokens.
Observer = Callable[[ExpertLayer, list[int], list[int], int], None]


def state_layout(layout: PageLayout, state: StateSpecs) -> PageLayout:
    return PageLayout({f"{name}.{k}": part for name, spec in layout.specs.items() for k, part in state(spec).items()})


class ExpertPager:
    """`stats`, `grad` and `close` are public. The rest is for the engine."""

    def __init__(self, budget: Budget, device: torch.device, workdir: str | os.PathLike[str] | None = None) -> None:
        self.workdir = partial(resolve_workdir, workdir)
        self._workers = Workers()
        self.pools = {k: Pool(self._workers, self.workdir) for k in ("weights", "adapters", "gradients", "state")}
        self.weights, self.adapters, self.state = self.pools["weights"], self.pools["adapters"], self.pools["state"]
        self.trained = self.weights  # or the adapters
        self.frozen = False  # no expert trains, so a training plan needs no room for them
        self.gradients = GradientPages(self.pools["gradients"])
        self.planner = Replanner(self._pages, budget, device)
        self.guard = OptimizerGuard(self.gradients)
        self.layers: dict[int, ExpertLayer] = {}
        self.parallel = ALONE
        self.trunk_counters = Counters()  # for the trunk's spilled gradients and optimiser state
        self.experts = 0  # in all layers
        self.elsewhere: frozenset[int] = frozenset()  # layers that another process runs
        self.local_experts = 0  # in the other layers
        self.inference_only = False
        self.observer: Observer | None = None
        self.prefetch = True
        self.records: list[RouterRecord] | None = None  # routers report here while it is a list
        self.on_close: list[Callable[[], None]] = [self.guard.remove]
        self.copy_engine: CopyEngine | None = None
        self.turns: Interleaver | None = None  # while micro-batches go through each layer together
        self.offload: Offload | None = None  # if the plan keeps checkpointed activations on the host
        self._applied: Plan | None = None
        self._lock = threading.RLock()
        self._closed = False

    def stats(self) -> PagerStats:
        weights = self.weights.counters
        every = [self.trunk_counters, *(pool.counters for pool in self.pools.values())]
        return PagerStats(
            slots=self.planner.plan.slots["weights"],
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
        if layer not in self.layers or not 0 <= expert < self.layers[layer].count:
            raise PagemoeError(
                f"there is no expert {expert} in layer {layer}; layers with experts: {list(self.layers)}"
            )
        if expert not in (held := self.layers[layer].held):
            raise PagemoeError(f"expert {expert} is on another rank; this one holds {held[0]} to {held[-1]}")
        with self.in_use():
            self.gradients.refresh()
            if (layer, expert) not in self.gradients.squares:
                return None
            with self.gradients.pool.stream([(layer, expert)]) as pages:
                return {name: tensor.clone() for name, tensor in next(pages).tensors.items()}

    def close(self) -> None:
        """Free the slots, files and threads. Changes that were not saved are gone."""
        with self._lock:
            self._closed = True
            for pool in self.pools.values():
                pool.close()
            self._workers.close()
            self._offload_to(None)
            while self.on_close:
                self.on_close.pop()()

    def add(
        self,
        index: int,
        weights: Layer,
        maths: ExpertMaths,
        dispatch: str,
        adapters: Layer | None = None,
        kind: Callable[["ExpertPager", int, ExpertMaths, str], ExpertLayer] = ExpertLayer,
    ) -> ExpertLayer:
        self.define(self.weights, index, weights)
        if adapters is not None:
            self.define(self.adapters, index, adapters)
        bank = kind(self, index, maths, dispatch)
        if self.layers:
            bank.previous = self.layers[next(reversed(self.layers))]
            bank.previous.next = bank
        self.layers[index] = bank
        self.experts += bank.count
        self.local_experts += bank.count
        return bank

    def leave_out(self, layers: Iterable[int]) -> None:
        """Neither plan for these layers nor read them ahead. They can still be paged on demand."""
        self.elsewhere = frozenset(layers)
        self.count_experts()

    def count_experts(self) -> None:
        """Call when layers or experts have gone to other processes."""
        self.experts = sum(len(bank.held) for bank in self.layers.values())
        self.local_experts = sum(len(bank.held) for bank in self.local_layers())
        self.planner.invalidate()

    def local_layers(self) -> list[ExpertLayer]:
        return [bank for layer, bank in self.layers.items() if layer not in self.elsewhere]

    def define(self, pool: Pool, index: int, layer: Layer) -> None:
        pool.define(index, layer)
        if pool is self.trained:
            self.gradients.pool.define(index, Layer(PageLayout(layer.layout.specs), layer.count))
        self.planner.invalidate()

    def define_state(self, state: StateSpecs) -> None:
        """Start a new optimiser's state."""
        self.state.clear()
        for index, layer in self.trained.layers.items():
            self.define(self.state, index, Layer(state_layout(layer.layout, state), layer.count))

    def check_trainable(self, *, experts: bool) -> None:
        """Raise if training cannot start. `experts` says whether they would be trained."""
        if self.inference_only:
            raise PagemoeError("this store has an int8 trunk, which is for inference; build one without it to train")
        format = next((bank.maths.format for bank in self.layers.values() if bank.maths.format), None)
        if experts and format is not None and self.trained is self.weights:
            raise PagemoeError(
                f"these experts are quantised to {format.name}, which is too coarse to hold a gradient step; "
                "train LoRA adapters (--trainable lora), or start from a dense checkpoint"
            )

    @property
    def holds_everything(self) -> bool:
        return len(self.weights.slots) >= self.local_experts

    @property
    def all_loaded(self) -> bool:
        return len(self.weights.table.slot_of) == self.experts

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Hold the pager for this thread, with its slots allocated as the plan says."""
        with self._lock:
            if self._closed:
                raise PagemoeError("this model's pager is closed")
            if self.planner.plan is not self._applied:
                self._apply(self.planner.plan)
            yield

    def _apply(self, plan: Plan) -> None:
        device = self.planner.device
        if device.type == "cuda" and (
            self.copy_engine is None or getattr(self.copy_engine, "device", device) != device
        ):
            self.copy_engine = CudaCopyEngine(device)
        if plan.frames:
            self._workers.duplex()
        self._offload_to(plan.offloaded)
        for kind, slots in plan.slots.items():  # free first, so that the old and new plans never add up
            if slots != len(self.pools[kind].slots):
                self.pools[kind].release()
        for kind, slots in plan.slots.items():
            copy_engine = self.copy_engine if plan.frames else None
            self.pools[kind].allocate(slots, device, copy_engine=copy_engine, frames=plan.frames.get(kind, 0))
        self._applied = plan

    def _offload_to(self, frames: Pages | None) -> None:
        if self.offload is not None and self.offload.frames != frames:
            self.offload.close()
            self.offload = None
        if self.offload is None and frames is not None and self.copy_engine is not None:
            self.offload = Offload(self.copy_engine, frames)

    def _pages(self, workload: Workload) -> dict[str, Pages]:
        experts = max(self.local_experts, min(WINDOW, self.experts))
        layer = max((len(bank.held) for bank in self.local_layers()), default=0)
        pages = {"weights": Pages(experts, self.weights.slot_bytes, layer)}
        if self.adapters.layers:
            pages["adapters"] = Pages(experts, self.adapters.slot_bytes, layer)
        if workload.training and not self.frozen:
            layers = self.layers.values()
            counts = [len(b.held) if b.chosen is None else min(len(b.held), len(b.chosen)) for b in layers]
            pages["gradients"] = Pages(count := sum(counts), self.trained.slot_bytes, max(counts, default=0))
            if state := workload.training.state:
                sizes = (state_layout(layer.layout, state).nbytes for layer in self.trained.layers.values())
                pages["state"] = Pages(count, max(sizes))
        return pages

    def __reduce__(self) -> NoReturn:
        raise PagemoeError("paged experts cannot be pickled or deep-copied; use state_dict or Trainer.save")
