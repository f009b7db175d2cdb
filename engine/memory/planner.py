"""Keeps a pager's plan in step with what it is asked to do."""

import weakref
from collections.abc import Callable
from dataclasses import replace

import torch

from pagemoe.memory.machine import Machine
from pagemoe.memory.needs import Budget, Training, Trunk, Workload
from pagemoe.memory.plan import Alternatives, MemoryPlanner, Pages, Plan
from pagemoe.memory.watch import Watch
from pagemoe.pager.errors import PagemoeError

_SHARE_BESIDE_UNKNOWN_TRUNK = 0.5


class KeptLayer:
    """Counts as one layer's activations for as long as anything refers to it."""


class Replanner:
    def __init__(self, pools: Callable[[Workload], dict[str, Pages]], budget: Budget, device: torch.device) -> None:
        self.budget, self.device = budget, device
        self.trunk = Trunk()
        self.workload = Workload()
        self.max_context: int | None = None
        self.neighbours = 1  # ranks that divide this machine's free RAM
        self.is_alone = True
        self.default_training: Callable[[], Training] = Training  # until an optimiser says more
        self._pools = pools
        self._machine: Machine | None = None
        self._plan: Plan | None = None
        self._watch = Watch()
        self._kept: weakref.WeakSet[KeptLayer] = weakref.WeakSet()

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            self._plan = self.solve(self.workload)
        return self._plan

    def solve(self, workload: Workload, alternatives: Alternatives = ()) -> Plan:
        """The plan for `workload`, without adopting it."""
        if self._machine is None:
            self._machine = Machine.measure(self.device, 1.0 if self.trunk.nbytes else _SHARE_BESIDE_UNKNOWN_TRUNK)
            self._watch.foreign = self._machine.foreign
        runtime = self._machine.runtime
        machine = replace(self._machine, host=runtime + (self._machine.host - runtime) // self.neighbours)
        workload, alternatives = self.trunk.in_passes(workload), [(n, self.trunk.in_passes(w)) for n, w in alternatives]
        pools = self._pools(workload)
        return MemoryPlanner(pools, self.trunk, workload, self.budget, machine, alternatives, self.is_alone).solve()

    def adopt(self, workload: Workload, alternatives: Alternatives = ()) -> None:
        self._plan = self.solve(workload, alternatives)
        self.workload = self._plan.workload

    def keep_to_plan(self) -> None:
        """Call between layers on a CPU, where most of the room for activations should be free."""
        planned = self.plan.total("device") + self.plan.total("host")
        working = self.trunk.working_bytes(self.workload)
        reused = min(self.plan.host_limit - planned, working, 4 * self.trunk.layer_bytes(self.workload.tokens))
        self._watch.look(self.plan, planned - working * 3 // 4, reused)

    def keep_layer(self) -> KeptLayer | None:
        """Room for a layer's activations, if the plan has any left."""
        if not self.is_alone or len(self._kept) >= self.plan.kept_layers:
            return None
        self._kept.add(room := KeptLayer())
        return room

    def keep_to_budget(self) -> None:
        """Call before a pass. If the process has outgrown its budget, pools give back that much until the next plan."""
        self._plan = self._watch.corrected(self.plan)

    def invalidate(self, device: torch.device | None = None) -> None:
        """Plan again at the next use, because pages or the device changed."""
        self._plan = None
        if device is not None and device != self.device:
            self.device, self._machine = device, None

    def begin_training(self, training: Training | None = None, *, tokens: int = 0, micro_batches: int = 1) -> None:
        """Make room for training on at least `micro_batches` that may be interleaved, each of at least `tokens`."""
        current = self.workload if self.workload.training else Workload()
        training = training or current.training or self.default_training()
        if training is not current.training or tokens > current.tokens or micro_batches > current.micro_batches:
            tokens, micro_batches = max(tokens, current.tokens), max(micro_batches, current.micro_batches)
            self.adopt(replace(current, tokens=tokens, micro_batches=micro_batches, training=training))

    def offload_activations(self, offload: bool) -> None:
        if offload != self.workload.offload:
            self.adopt(replace(self.workload, offload=offload))

    def expect_pass(self, tokens: int, *, length: int, cached: int, scoring: bool, rows: int = 1) -> None:
        """Make room for an inference pass that leaves `cached` tokens in the cache, in sequences of `length`."""
        if self.max_context is not None and cached and length > self.max_context:
            raise PagemoeError(f"the context has reached {length} tokens, but max_context is {self.max_context}")
        now = self.workload
        exact = replace(
            now,
            tokens=max(tokens, now.tokens),
            rows=max(1 if now.training else rows, now.rows),
            context=max(cached, now.context),
            sequences=max(rows if cached else 1, now.sequences),
            scoring=now.scoring or (scoring and not now.training),
        )
        if exact == now:
            return
        try:  # new slots start empty, so a growing cache should not ask for them at every token
            self.adopt(replace(exact, context=max(cached, 2 * now.context)) if cached > now.context else exact)
        except PagemoeError:
            self.adopt(exact)
