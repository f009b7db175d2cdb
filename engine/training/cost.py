"""What training will ask of the disk."""

from dataclasses import dataclass

from pagemoe.experts.parallel import ALONE, ParallelContext
from pagemoe.memory.plan import Plan


@dataclass(frozen=True, kw_only=True)
class DiskCost:
    """Upper bounds in bytes: they suppose that every trainable expert is used in every micro-batch."""

    scratch: int  # held in the workdir while training runs, by the ranks of this machine
    save: int  # the size of one save
    per_step: int  # written

    @classmethod
    def of(cls, plan: Plan, trained: str, micro_batches: int, parallel: ParallelContext = ALONE) -> "DiskCost":
        """`trained` is the pool whose pages change: weights or adapters."""
        training, experts = plan.workload.training, plan.pools["gradients"].count
        assert training is not None
        size = {kind: experts * plan.pools[kind].nbytes for kind in (trained, "gradients", "state")}
        spilled = {kind: total * plan.spills(kind) for kind, total in size.items()}
        trunk, trunk_state = sum(spec.nbytes for spec in training.trunk), sum(map(training.state_bytes, training.trunk))
        trunk_gradients = trunk * plan.spill_trunk_gradients
        # Micro-batches that are interleaved add to an expert's gradient while it is in its slot.
        gradients = spilled["gradients"] * plan.rounds(micro_batches) + trunk_gradients * micro_batches
        rest = spilled[trained] + spilled["state"] + trunk_state * plan.spill_trunk_state
        return cls(
            scratch=(spilled["gradients"] + trunk_gradients + rest) * parallel.neighbours,
            save=(size[trained] + size["state"]) * parallel.expert_parallel + trunk + trunk_state,
            per_step=(gradients + rest) * parallel.size,
        )

    def run_folder(self, saves: int) -> int:
        """A save replaces the one before only when it is whole, so for a moment there are two."""
        return self.save * min(saves, 2)

    def per_run(self, steps: int, saves: int) -> int:
        return steps * self.per_step + saves * self.save
