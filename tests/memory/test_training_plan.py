"""Plans for micro-batches that take turns, for double-buffered layers and for offloaded activations."""

import random
from dataclasses import replace

import pytest
import torch

from pagemoe.memory.machine import Machine
from pagemoe.memory.needs import Budget, Training, Trunk, Workload
from pagemoe.memory.plan import MemoryPlanner, Pages
from pagemoe.pager.errors import PlanError
from pagemoe.pager.header import Spec
from pagemoe.training.cost import DiskCost
from pagemoe.units import GIB, MIB

LAYERS, LAYER, TOKENS, HIDDEN = 48, 128, 4096, 2048
TRUNK = Trunk(nbytes=3 * GIB, layers=LAYERS, hidden=HIDDEN, widest=4096, vocabulary=150_000, top_k=8, itemsize=2)
TRAINING = Training(trunk=48 * (Spec((16384, 2048), torch.bfloat16),))
POOLS = {kind: Pages(LAYERS * LAYER, 9 * MIB, LAYER) for kind in ("weights", "gradients")} | {
    "state": Pages(LAYERS * LAYER, 32 << 10)
}


def plan(*, host=64 * GIB, gpu=None, trunk=TRUNK, resident=None, **work):
    workload = Workload(**{"tokens": TOKENS, "training": TRAINING} | work)
    return MemoryPlanner(POOLS, trunk, workload, Budget(resident=resident), Machine(host, gpu, 400 * MIB)).solve()


def layers_in(plan):
    return [plan.slots[kind] // LAYER for kind in ("weights", "gradients")]


def test_a_gpu_holds_two_layers_of_weights_and_of_gradients():
    assert min(layers_in(plan(gpu=24 * GIB))) == 2
    assert layers_in(plan(gpu=80 * GIB, resident="25%")) == [12, 2]
    assert layers_in(plan())[1] == 0  # a CPU streams its gradients


def test_as_many_take_turns_as_the_memory_allows():
    found = [plan(host=size * GIB, micro_batches=8) for size in (10, 14, 24)]
    assert [each.together for each in found] == [1, 2, 8]
    assert min(layers_in(found[1])) >= 1
    single = DiskCost.of(plan(host=24 * GIB), "weights", 1)
    costs = [DiskCost.of(each, "weights", 8) for each in found[1:]]
    assert [cost.per_step - single.per_step for cost in costs] == [3 * LAYERS * LAYER * 9 * MIB, 0]


def test_a_tied_head_holds_a_gradient_for_each_that_waits():
    def waiting(trunk):
        return next(row.device for row in plan(trunk=trunk, micro_batches=3).rows if "waiting" in row.label)

    assert waiting(replace(TRUNK, tied=True)) - waiting(TRUNK) == 2 * TRAINING.trunk[0].nbytes


def test_offloading_moves_the_checkpoints_to_the_host():
    kept, moved = (plan(gpu=16 * GIB, micro_batches=8, offload=offload) for offload in (False, True))
    assert kept.together < moved.together == 8
    assert moved.offloaded == Pages(8 * LAYERS, TOKENS * HIDDEN * 2) and kept.offloaded is None
    assert plan(offload=True).rows == plan().rows


@pytest.mark.parametrize("on_gpu", [False, True])
def test_turns_never_cost_a_fit_or_push_the_trunk_to_disk(on_gpu):
    rng, sizes = random.Random(0), set()
    for _ in range(100):
        host, gpu = (int(2 ** rng.uniform(32.5, 35.5)) for _ in range(2))
        settings = {"host": host, "gpu": gpu if on_gpu else None, "offload": rng.random() < 0.5}
        try:
            alone = plan(**settings)
        except PlanError:
            continue
        shared = plan(**settings, micro_batches=rng.choice([2, 5, 100]))
        sizes.add(shared.together)
        assert shared.spill_trunk_gradients == alone.spill_trunk_gradients
        assert shared.total("host") + shared.total("device") * (not on_gpu) <= host
        assert not on_gpu or shared.total("device") <= gpu
    assert {1, 2, 5} < sizes
