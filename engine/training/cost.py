"""How much trains, and what that will ask of the disk."""

import math
from dataclasses import dataclass

from pagemoe.experts.maths import BIAS
from pagemoe.experts.parallel import ALONE, ParallelContext
from pagemoe.loader.build import ModelLoader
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
        training = plan.workload.training
        assert training is not None
        size = spilled = dict.fromkeys((trained, "gradients", "state"), 0)
        if "gradients" in plan.pools:  # or no expert trains
            size = {kind: plan.pools["gradients"].count * plan.pools[kind].nbytes for kind in size}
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


def count_parameters(loader: ModelLoader) -> tuple[int, int]:
    """Those that train, and all of them, adapters included."""
    trunk, cache = list(loader.skeleton.parameters()), loader.pager.cache
    trainable, total = sum(p.numel() for p in trunk if p.requires_grad), sum(p.numel() for p in trunk)
    for index, layer in loader.pager.layers.items():
        maths, specs = layer.maths, cache.weights.layers[index].layout.specs
        weights = sum(math.prod(maths.shape(specs, name)) for name in maths.projections)
        weights += sum(math.prod(spec.shape) for name, spec in specs.items() if name.endswith(BIAS))
        adapters = cache.adapters.layers[index].layout.specs if index in cache.adapters.layers else {}
        added = sum(math.prod(spec.shape) for spec in adapters.values())
        trainable += len(cache.chosen.get(index, range(layer.count))) * (
            added if loader.trainable == "lora" else weights
        )
        total += layer.count * (weights + added)
    return trainable, total
