"""The expert cache: the pools of one model, kept as large as the memory plan says."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from pagemoe.experts.gradients import GradientPages
from pagemoe.kernels.cores import cores
from pagemoe.memory.machine import resolve_workdir
from pagemoe.memory.needs import Budget, StateSpecs, Workload
from pagemoe.memory.offload import Offload
from pagemoe.memory.plan import WINDOW, Pages, Plan
from pagemoe.memory.planner import Replanner
from pagemoe.pager.copy_engine import CopyEngine, CudaCopyEngine
from pagemoe.pager.disk_tier import LayerPages
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.interrupts import Deferred
from pagemoe.pager.layout import Key, PageLayout
from pagemoe.pager.pool import Pool
from pagemoe.pager.stats import Counters
from pagemoe.pager.workers import Workers

_KINDS = ("weights", "adapters", "gradients", "state", "reference")


class ExpertCache:
    """It knows each layer's pages, and nothing of what they compute. Hold `in_use` around any use of a pool."""

    def __init__(
        self,
        budget: Budget,
        device: torch.device,
        workdir: str | os.PathLike[str] | None = None,
        trainable: str | None = "all",
    ) -> None:
        self.workdir = partial(resolve_workdir, workdir)
        self._workers = Workers()
        self.pools = {kind: Pool(self._workers, self.workdir) for kind in _KINDS}
        self.weights, self.adapters, self.state = self.pools["weights"], self.pools["adapters"], self.pools["state"]
        self.trained = self.adapters if trainable == "lora" else self.weights
        self.reference = self.pools["reference"]  # a frozen copy of the trained pages, if a trainer compares with one
        self.gradients = GradientPages(self.pools["gradients"])
        self.trunk_counters = Counters()  # for the trunk's spilled gradients and optimiser state
        self.planner = Replanner(self._pages, budget, device)
        self.prefetch = True
        self.held: dict[int, range] = {}  # by layer, the experts that this rank pages
        self.chosen: dict[int, frozenset[int]] = {}  # for the layers in which only some experts train
        self.elsewhere: frozenset[int] = frozenset()  # layers that another process runs
        self.experts = self.local_experts = 0  # held in all layers, and in those that are not elsewhere
        self.copy_engine: CopyEngine | None = None
        self.offload: Offload | None = None  # if the plan keeps checkpointed activations on the host
        self.before_plan: Callable[[Plan], None] = lambda _: None  # frees what a new plan has no room for
        self.frozen = trainable is None  # no expert trains, so a training plan needs no room for them
        self._never_trained: set[int] = set()
        self._applied: Plan | None = None
        self._lock = threading.RLock()
        self._closed = False
        self._process = os.getpid()

    def define(self, pool: Pool, layer: int, pages: LayerPages) -> None:
        """Add a layer's pages, or change their dtypes."""
        self.check_process()
        with Deferred():
            pool.define(layer, pages)
            if pool is self.trained:
                self.gradients.pool.define(layer, LayerPages(PageLayout(pages.layout.specs), pages.count))
            self.held.setdefault(layer, range(pages.count))
            self._recount()

    def define_state(self, state: StateSpecs) -> None:
        """Start a new optimiser's state."""
        with Deferred():
            self.state.clear()
            for layer, pages in self.trained.layers.items():
                self.define(self.state, layer, LayerPages(_state_layout(pages.layout, state), pages.count))

    def hold_only(self, layer: int, experts: range) -> None:
        """Give up a layer's other experts, and any changes to them."""
        for pool in self.pools.values():
            for expert in set(self.held[layer]) - set(experts):
                pool.discard((layer, expert))
        self.held[layer] = experts
        self._recount()

    def leave_out(self, layers: Iterable[int]) -> None:
        """Neither plan for these layers nor read them ahead. They can still be paged on demand."""
        self.elsewhere = frozenset(layers)
        self._recount()

    def train_only(self, layer: int, experts: Iterable[int] | None) -> None:
        """None means all of them."""
        if layer not in self._never_trained:
            self.chosen.pop(layer, None)
            self.chosen |= {} if experts is None else {layer: frozenset(experts)}
            self.planner.invalidate()

    def never_train(self, layer: int) -> None:
        self.train_only(layer, ())
        self._never_trained.add(layer)

    def begin_training(self) -> None:
        """Make room for the experts' gradients, also in a model that was loaded frozen."""
        if self.frozen:
            self.frozen = False
            self.planner.invalidate()
        self.planner.begin_training()

    def freeze(self) -> None:
        """Plan no room for the experts' gradients, until some arrive."""
        self.frozen = True
        self.planner.invalidate()

    @contextmanager
    def reading_reference(self) -> Iterator[None]:
        """Hold the cache, with the reference's pages in place of the trained ones. Forward passes only."""
        with self.in_use():
            usual = self.weights, self.adapters
            self.weights, self.adapters = (self.reference if pool is self.trained else pool for pool in usual)
            try:
                yield
            finally:
                self.weights, self.adapters = usual

    def inputs_of(self, layer: int) -> list[Pool]:
        """The pools whose pages a layer computes with."""
        return [self.weights, self.adapters] if layer in self.adapters.layers else [self.weights]

    def read_ahead(self, keys: Sequence[Key]) -> None:
        """Start to load weights of one layer that will probably be wanted next."""
        if keys and self.prefetch and keys[0][0] not in self.elsewhere:
            self.weights.prefetch(keys)

    def favour(self, layer: int | None) -> None:
        """Evict this layer's pages last."""
        for pool in self.pools.values():
            pool.favour(layer)

    @property
    def holds_everything(self) -> bool:
        return len(self.weights.slots) >= self.local_experts

    @property
    def all_loaded(self) -> bool:
        return len(self.weights.table.slot_of) == self.experts

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Hold the cache for this thread, with its slots allocated as the plan says.

        Meanwhile Ctrl-C is raised only where a page is awaited, or at another `interrupts.check`.
        """
        self.check_process()
        with Deferred(), self._lock:
            if self._closed:
                raise PagemoeError("this model's pager is closed")
            if self.planner.plan is not self._applied:
                self._apply(self.planner.plan)
            if self.copy_engine is None:
                self._workers.reads.spins = cores().look(torch.get_num_threads())
            yield

    def check_process(self) -> None:
        """A forked child has none of the threads and reads that the pools wait for, and shares their scratch files."""
        if os.getpid() != self._process:
            raise PagemoeError(
                "a paged model cannot be used in a forked child; load it in the child, "
                'and start that with multiprocessing\'s "spawn" method'
            )

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with Deferred(), self._lock:
            self._closed = True
            for pool in self.pools.values():
                pool.close()
            self._workers.close()
            self._offload_to(None)

    def _recount(self) -> None:
        self.experts = sum(map(len, self.held.values()))
        self.local_experts = sum(len(held) for layer, held in self.held.items() if layer not in self.elsewhere)
        self.planner.invalidate()

    def _apply(self, plan: Plan) -> None:
        device = self.planner.device
        if device.type == "cuda" and (self.copy_engine is None or self.copy_engine.device != device):
            self.copy_engine = CudaCopyEngine(device)
        if plan.frames:
            self._workers.duplex()
        self.before_plan(plan)
        self._offload_to(plan.offloaded)
        copy_engine = self.copy_engine if plan.frames else None
        for kind, slots in plan.slots.items():  # free first, so that the old and new plans never add up
            self.pools[kind].shrink_to(slots, device, copy_engine, plan.frames.get(kind, 0))
        for kind, slots in plan.slots.items():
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
        per_layer = max((len(held) for layer, held in self.held.items() if layer not in self.elsewhere), default=0)
        pages = {"weights": Pages(experts, self.weights.slot_bytes, per_layer)}
        if self.adapters.layers:
            pages["adapters"] = Pages(experts, self.adapters.slot_bytes, per_layer)
        if workload.training and not self.frozen:
            counts = [min(len(held), len(self.chosen.get(layer, held))) for layer, held in self.held.items()]
            pages["gradients"] = Pages(sum(counts), self.trained.slot_bytes, max(counts, default=0))
            if state := workload.training.state:
                sizes = (_state_layout(layer.layout, state).nbytes for layer in self.trained.layers.values())
                pages["state"] = Pages(sum(counts), max(sizes))
        if self.reference.layers:
            pages["reference"] = Pages(experts, self.reference.slot_bytes, per_layer)
        return pages


def _state_layout(layout: PageLayout, state: StateSpecs) -> PageLayout:
    return PageLayout({f"{name}.{k}": part for name, spec in layout.specs.items() for k, part in state(spec).items()})
