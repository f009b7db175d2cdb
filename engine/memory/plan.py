"""Dividing a budget between the trunk, the batch and the slots of each pool."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pagemoe.memory.machine import Machine
from pagemoe.memory.needs import UPDATE_BAND_ROWS, Budget, Trunk, Workload
from pagemoe.pager.buffers import BLOCK, round_up
from pagemoe.pager.errors import PlanError
from pagemoe.pager.files import STAGING_BYTES
from pagemoe.pager.workers import THREADS
from pagemoe.units import MIB, format_size, parse_resident

WINDOW = 6  # slots that keep a pool's transfers overlapped with compute
_MOST_TOGETHER = 32  # micro-batches that are interleaved. Each has a thread
_THREAD_BYTES = 16 * MIB  # its stack, its heap's slack and the matrix library's buffers
_WORKSPACE_BYTES = 33 * MIB  # that cuBLAS keeps on a GPU for each thread. This is Hopper's size, and the largest
_DISK_COST = 10  # of a byte, against one that crosses only a GPU's link
_SMALL_POOL_BYTES = 32 * MIB
# Staging buffers, and what the tokenizer, the kernels, their compiler and the allocator add to the runtime once in use.
_OVERHEAD_BYTES = (THREADS + 1) * STAGING_BYTES + 224 * MIB
_WORKSPACES = 3  # of the main thread, autograd's, and the one that checks kernels
_GRAPH_BYTES = 96 * MIB  # buffers for the largest batch, the graphs' scratch, and a cuBLAS workspace
Alternatives = Sequence[tuple[dict[str, Any], Workload]]  # lighter work, and the settings that ask for it
CACHE, _KEPT = "KV cache", "kept activations"
_LABELS = {
    "weights": "experts",
    "adapters": "expert adapters",
    "gradients": "expert gradients",
    "state": "expert optimiser state",
    "reference": "reference experts",
}


def halvings(value: int, *, least: int = 1) -> list[int]:
    return [value >> shift for shift in range(1, value.bit_length()) if value >> shift >= least]


@dataclass(frozen=True)
class Pages:
    count: int
    nbytes: int  # of each
    per_layer: int = 0  # the most that one layer's forward or backward uses


@dataclass(frozen=True)
class Row:
    """One kind of data, and its bytes in each tier."""

    label: str
    device: int = 0
    host: int = 0
    disk: int = 0


@dataclass
class Plan:
    workload: Workload
    pools: Mapping[str, Pages]
    rows: list[Row] = field(default_factory=list)
    slots: dict[str, int] = field(default_factory=dict)
    frames: dict[str, int] = field(default_factory=dict)  # in the pinned host cache, with a GPU only
    trunk_state_on_host: bool = False  # with a GPU only
    spill_trunk_state: bool = False
    spill_trunk_gradients: bool = False
    together: int = 1  # micro-batches that go through each layer before any goes through the next
    kept_layers: int = 0  # of all micro-batches together, that keep their activations and are not recomputed
    offloaded: Pages | None = None  # host frames for checkpointed activations
    host_limit: int = 0  # for the whole process
    device_limit: int = 0
    least: dict[str, int] = field(default_factory=dict)  # of each pool's slots or frames in RAM, however short it is

    @property
    def spare_bytes(self) -> int:
        """The RAM that pools and kept activations could do without."""
        pools = sum((count - self.least[kind]) * self.pools[kind].nbytes for kind, count in self._in_ram.items())
        return pools + self._kept_in_ram

    @property
    def _kept_in_ram(self) -> int:
        return 0 if self.frames else sum(row.device for row in self.rows if row.label == _KEPT)

    @property
    def _in_ram(self) -> dict[str, int]:
        return self.frames or self.slots

    def without(self, nbytes: int) -> "Plan":
        """The same work in that much less RAM, as far as it has any. Kept activations go first, and weights last."""
        plan = replace(self, slots=dict(self.slots), frames=dict(self.frames), rows=self.rows[: -len(self.pools)])
        if self._kept_in_ram:
            size = self._kept_in_ram // self.kept_layers
            plan.kept_layers = max(0, self.kept_layers + nbytes // -size)
            plan.rows = [Row(_KEPT, plan.kept_layers * size) if row.label == _KEPT else row for row in plan.rows]
            nbytes -= (self.kept_layers - plan.kept_layers) * size
        for kind, pool in reversed(list(self.pools.items())):
            count = max(0, min(plan._in_ram[kind] - self.least[kind], -(-nbytes // pool.nbytes)))
            plan._in_ram[kind] -= count
            nbytes -= count * pool.nbytes
        plan.rows += map(plan.pool_row, self.pools)
        return plan

    def pool_row(self, kind: str) -> Row:
        pool, on_disk = self.pools[kind], kind == "weights" or self.spills(kind)
        counts = self.slots[kind], self.frames.get(kind, 0), on_disk * pool.count
        return Row(_LABELS[kind], *(count * pool.nbytes for count in counts))

    def rounds(self, micro_batches: int) -> int:
        """How often a step goes through the layers."""
        return -(-micro_batches // self.together)

    def total(self, tier: str) -> int:
        return sum(getattr(row, tier) for row in self.rows)

    @property
    def cache_bytes(self) -> int:
        return sum(row.device for row in self.rows if row.label == CACHE)

    def spills(self, kind: str) -> bool:
        """Whether changed pages of this kind reach the disk."""
        if kind == "gradients" and self.workload.training and self.workload.training.step_in_backward:
            return False
        return max(self.slots[kind], self.frames.get(kind, 0)) < self.pools[kind].count


@dataclass(frozen=True)
class MemoryPlanner:
    pools: Mapping[str, Pages]  # in order of what a slot saves: weights are read most often
    trunk: Trunk
    workload: Workload
    budget: Budget
    machine: Machine
    alternatives: Alternatives = ()
    is_alone: bool = True  # recomputing may call other ranks, which would all have to keep the same layers

    def solve(self) -> Plan:
        plan = self._lay_out()
        if excess := self._excess(plan):
            raise PlanError(excess, self._fix())
        return plan

    @property
    def _on_cpu(self) -> bool:
        return self.machine.device is None

    @property
    def _host_limit(self) -> int:
        return self.machine.host if self.budget.host_memory is None else self.budget.host_memory

    @property
    def _device_limit(self) -> int:
        explicit = self.budget.device_memory
        if self.machine.device is not None:
            return self.machine.device if explicit is None else explicit
        ram = self._host_limit - self.machine.runtime - _OVERHEAD_BYTES
        return ram if explicit is None else min(ram, explicit)

    def _lay_out(self) -> Plan:
        """The best plan for the limits, or the smallest one if none fits."""
        plans, count = [self._lay_out_for(1)], self.workload.micro_batches
        if self.workload.training and not self._excess(plans[0]):
            fewest = -(-count // _MOST_TOGETHER)
            for size in sorted({-(-count // rounds) for rounds in range(fewest, count)}):
                plan = self._lay_out_for(size)
                if not self._excess(plan) and all(plan.slots[k] >= pool.per_layer for k, pool in self.pools.items()):
                    plans.append(plan)
        return min(plans, key=self._traffic)

    def _traffic(self, plan: Plan) -> int:
        """In proportion to the bytes that a step moves. Memory for waiting micro-batches is taken from the slots."""
        total = 0
        for kind, pool in self.pools.items():
            off_device = pool.count - plan.slots[kind]
            on_disk = max(0, min(off_device, pool.count - plan.frames.get(kind, 0)))
            passes = 1 if kind == "state" else plan.rounds(self.workload.micro_batches)
            total += passes * pool.nbytes * (off_device + _DISK_COST * on_disk)
        return total

    def _lay_out_for(self, together: int) -> Plan:
        plan = Plan(self.workload, self.pools, together=together)
        workload = replace(self.workload, offload=self.workload.offload and not self._on_cpu)
        plan.rows = [Row("trunk", self.trunk.nbytes), Row("activations", self.trunk.working_bytes(workload))]
        plan.slots = dict.fromkeys(self.pools, 1)
        if self.budget.resident is not None:
            plan.slots["weights"] = parse_resident(self.budget.resident, self.pools["weights"].count)
        if self.workload.context:
            copies = workload.snapshots * self.trunk.snapshot_bytes(workload.longest or workload.context)
            plan.rows.append(Row(CACHE, self.trunk.cache_bytes(workload.context, workload.sequences) + copies))
            plan.rows.append(self._decoding(workload))
        if self.workload.training:
            self._place_trunk_training(plan)
            self._place_checkpoints(plan, workload)
        workspaces = 0 if self._on_cpu else _WORKSPACES * _WORKSPACE_BYTES
        if (gradients := self.pools.get("gradients")) and not self._on_cpu:  # Adafactor's sums, of a whole wave
            workspaces += 2 * gradients.per_layer * gradients.nbytes // UPDATE_BAND_ROWS
        plan.rows.append(Row("runtime and buffers", workspaces, self.machine.runtime + _OVERHEAD_BYTES))
        self._grow(plan.slots, self._room(plan), self._slot_ceilings(plan), self._buffers(plan))
        self._keep_activations(plan)
        if not self._on_cpu:
            plan.frames = dict.fromkeys(self.pools, 1)
            room = self._host_limit - plan.total("host") - self._bytes(plan.frames)
            ceilings = {k: pool.count if plan.slots[k] < pool.count else WINDOW for k, pool in self.pools.items()}
            self._grow(plan.frames, room, ceilings)
        plan.rows += map(plan.pool_row, self.pools)
        plan.host_limit, plan.device_limit, plan.least = self._host_limit, self._device_limit, self._least(plan)
        return plan

    def _decoding(self, workload: Workload) -> Row:
        if self._on_cpu:
            return Row("spare cache rows", self.trunk.spare_bytes(workload))
        return Row("decoding graphs", _GRAPH_BYTES + self.trunk.graph_bytes(workload))

    def _room(self, plan: Plan) -> int:
        return self._device_limit - plan.total("device") - self._bytes(plan.slots)

    def _bytes(self, counts: Mapping[str, int]) -> int:
        return sum(count * self.pools[kind].nbytes for kind, count in counts.items())

    def _place_trunk_training(self, plan: Plan) -> None:
        """Gradients, then optimiser state, stay on the device if they leave the slots a third of the room.

        The state's next place is a GPU's host, by the same rule.
        """
        training = self.workload.training
        assert training is not None

        def spills(label: str, size: int) -> bool:
            spill = size > max(0, self._room(plan) * 2 // 3)
            plan.rows.append(Row(label, disk=size) if spill else Row(label, size))
            return spill

        plan.spill_trunk_gradients = spills("trunk gradients", training.trunk_gradient_bytes)
        plan.spill_trunk_state = spills("trunk optimiser state", training.trunk_state_bytes)
        host_room = self._host_limit - self.machine.runtime - _OVERHEAD_BYTES - plan.total("host")
        if plan.spill_trunk_state and not self._on_cpu and (row := plan.rows[-1]).disk <= host_room * 2 // 3:
            plan.rows[-1] = Row(row.label, host=row.disk)
            plan.trunk_state_on_host, plan.spill_trunk_state = True, False

    def _place_checkpoints(self, plan: Plan, workload: Workload) -> None:
        if others := plan.together - 1:
            waiting = self.trunk.waiting_bytes(workload, self.pools["weights"].per_layer)
            threads = others * min(_THREAD_BYTES, self.trunk.layer_bytes(workload.tokens))
            beside, host = (threads, 0) if self._on_cpu else (others * _WORKSPACE_BYTES, threads)
            plan.rows.append(Row("waiting micro-batches", others * waiting + beside, host))
        if workload.offload and (size := round_up(self.trunk.checkpoint_bytes(workload.tokens), BLOCK)):
            plan.offloaded = Pages(plan.together * self.trunk.layers, size)
            plan.rows.append(Row("offloaded activations", host=plan.offloaded.count * size))

    def _keep_activations(self, plan: Plan) -> None:
        """With what the pools leave of a budget that was given. Free memory is not taken unasked for this."""
        given = self.budget.device_memory or (self._on_cpu and self.budget.host_memory)
        if given and self.is_alone and self.workload.training and not plan.offloaded and not self.trunk.score_heads:
            size = self.trunk.kept_bytes(self.workload.tokens)
            if size and (count := min(plan.together * self.trunk.layers, self._room(plan) // size)) > 0:
                plan.kept_layers = count
                plan.rows.append(Row(_KEPT, count * size))

    def _buffers(self, plan: Plan) -> list[dict[str, int]]:
        """Slots for whole layers: one that micro-batches share, and on a GPU a second that is in transit."""
        layers = 0 if not self.workload.training else 2 if not self._on_cpu else int(plan.together > 1)
        return [{kind: n * pool.per_layer for kind, pool in self.pools.items()} for n in range(1, layers + 1)]

    def _slot_ceilings(self, plan: Plan) -> dict[str, int]:
        ceilings = {kind: pool.count for kind, pool in self.pools.items()}
        if self.budget.resident is not None:
            resident = plan.slots["weights"]
            has_budget = self.budget.device_memory is not None or self.budget.host_memory is not None
            if resident < ceilings["weights"] and not has_budget:
                # Asking for few experts is asking for little memory, so the other pools only stream.
                for kind, pool in self.pools.items():
                    layers = (buffer[kind] for buffer in self._buffers(plan))
                    ceilings[kind] = min(resident, max(WINDOW, _SMALL_POOL_BYTES // pool.nbytes, *layers))
            ceilings["weights"] = resident
        if self.workload.training and self.workload.training.step_in_backward and "gradients" in ceilings:
            # A GPU computes a wave of experts at once.
            ceilings["gradients"] = 1 if self._on_cpu else min(ceilings["gradients"], self.pools["gradients"].per_layer)
        return ceilings

    def _grow(
        self, counts: dict[str, int], room: int, ceilings: Mapping[str, int], buffers: Sequence[Mapping[str, int]] = ()
    ) -> None:
        """Give every pool its window, then its `buffers`, then whole pools that are small, then the rest in order."""
        small = {kind: top for kind, top in ceilings.items() if top * self.pools[kind].nbytes <= room // 8}
        for targets in (dict.fromkeys(counts, 2), dict.fromkeys(counts, WINDOW), *buffers, small, ceilings):
            for kind, target in targets.items():
                size = self.pools[kind].nbytes
                more = max(0, min(min(target, ceilings[kind]) - counts[kind], room // size))
                counts[kind] += more
                room -= more * size

    def _least(self, plan: Plan) -> dict[str, int]:
        layers = (self._buffers(plan) or [{}])[-1]
        least = {kind: min(n, max(WINDOW, layers.get(kind, 0))) for kind, n in (plan.frames or plan.slots).items()}
        return least | ({"weights": plan.slots["weights"]} if self._on_cpu and self.budget.resident is not None else {})

    def _use(self, plan: Plan) -> dict[str, int]:
        """What the plan takes of each budget. On a CPU, the device's memory is part of the host's."""
        device, host = plan.total("device"), plan.total("host")
        return {"device_memory": device, "host_memory": host + device if self._on_cpu else host}

    def _excess(self, plan: Plan) -> str | None:
        free = {"device_memory": self.machine.device, "host_memory": self.machine.host}
        for name, used in self._use(plan).items():
            explicit = getattr(self.budget, name)
            limit = free[name] if explicit is None else explicit
            if limit is not None and used > limit:
                work = "training" if self.workload.training else "running"
                bound = (
                    f"only {format_size(limit)} is free" if explicit is None else f"the budget is {format_size(limit)}"
                )
                return f"{work} this model needs {format_size(used)} of {name.replace('_', ' ')}, but {bound}"
        return None

    def _fits(self) -> bool:
        return self._excess(self._lay_out()) is None

    def _fix(self) -> dict[str, Any]:
        """The gentlest change that fits: fewer slots, then one of `alternatives`, then a larger budget."""
        for changes, workload in (({}, self.workload), *self.alternatives):
            changed = replace(self, workload=workload)
            if changed._fits():
                return changes
            unpinned = replace(changed, budget=replace(self.budget, resident=None))
            if unpinned._fits():
                return changes | {"resident": unpinned._lay_out().slots["weights"] * 3 // 4 or 1}
        for changes, workload in (({}, self.workload), *self.alternatives):
            for slots in ({}, {"resident": 1}):
                changed = replace(self, workload=workload, budget=replace(self.budget, **slots))
                if budgets := changed._larger_budgets(changed._lay_out()):
                    return changes | slots | budgets
        return {}

    def _larger_budgets(self, plan: Plan) -> dict[str, Any]:
        if not replace(self, budget=Budget(resident=self.budget.resident))._fits():
            return {}
        spare = {"device_memory": 0, "host_memory": 128 * MIB}  # the runtime's size varies a little
        return {
            name: f"{round_up(used + spare[name], MIB) // MIB}MiB"
            for name, used in self._use(plan).items()
            if getattr(self.budget, name) is not None and used > getattr(self.budget, name)
        }
