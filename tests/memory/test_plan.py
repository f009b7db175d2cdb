"""Plans for made-up models on made-up machines."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from pagemoe.memory.machine import Machine
from pagemoe.memory.needs import Budget, LayerState, Training, Trunk, Workload
from pagemoe.memory.plan import MemoryPlanner, Pages
from pagemoe.pager.errors import PlanError
from pagemoe.pager.header import Spec
from pagemoe.units import GIB, MIB, parse_size

TRUNK = Trunk(
    nbytes=256 * MIB,
    layers=24,
    hidden=1024,
    widest=1024,
    vocabulary=50_000,
    top_k=8,
    itemsize=2,
    states=(LayerState(per_token=49152),),
)
TRAINING = Training(
    trunk=16 * (Spec((8192, 1024), torch.bfloat16),),
    state=lambda spec: dict.fromkeys("mv", Spec(spec.shape, torch.float32)),
)


def problem(*, host=8 * GIB, gpu=None, experts=768, training=False, tokens=512, **budget):
    pools = {"weights": Pages(experts, 3 * MIB)}
    if training:
        pools |= {"gradients": Pages(experts, 3 * MIB), "state": Pages(experts, 12 * MIB)}
    workload = Workload(tokens=tokens, training=TRAINING) if training else Workload(tokens=tokens, context=tokens)
    return MemoryPlanner(pools, TRUNK, workload, Budget(**budget), Machine(host, gpu, 400 * MIB))


def random_problem(rng):
    def size():
        return int(2 ** rng.uniform(28, 34.5))

    made = problem(
        host=size() + GIB,
        gpu=rng.choice([None, size()]),
        experts=rng.choice([4, 768, 6144]),
        training=rng.random() < 0.5,
        tokens=rng.choice([64, 2048]),
        resident=rng.choice([None, None, 1, 7, "25%", "100%"]),
        device_memory=rng.choice([None, size()]),
        host_memory=rng.choice([None, size()]),
    )
    return replace(made, alternatives=[({"tokens": 32}, replace(made.workload, tokens=32))])


def with_fix(made, fix):
    budget = {name: parse_size(name, value) for name, value in fix.items() if name.endswith("memory")}
    budget |= {name: value for name, value in fix.items() if name == "resident"}
    workload = made.alternatives[0][1] if "tokens" in fix else made.workload
    return replace(made, budget=replace(made.budget, **budget), workload=workload)


def assert_keeps_limits(made, plan):
    device, host = (
        sum(n * made.pools[kind].nbytes for kind, n in counts.items()) for counts in (plan.slots, plan.frames)
    )
    assert plan.total("device") >= device + TRUNK.nbytes + TRUNK.cache_per_token * made.workload.context
    assert plan.total("host") >= host + made.machine.runtime
    device, host = plan.total("device"), plan.total("host")
    assert device <= (made.budget.device_memory or made.machine.device or device)
    assert host + (device if made.machine.device is None else 0) <= (made.budget.host_memory or made.machine.host)
    assert all(1 <= plan.slots[kind] <= pool.count for kind, pool in made.pools.items())


def test_budgets_are_kept_and_every_suggested_fix_fits():
    rng, outcomes = random.Random(0), Counter()
    for _ in range(3000):
        made = random_problem(rng)
        try:
            made.solve()
        except PlanError as error:
            assert "\n" not in str(error)
            outcomes.update(list(error.fix))
            if not error.fix:
                with pytest.raises(PlanError):  # nothing would have helped
                    replace(made, budget=Budget(), workload=made.alternatives[0][1]).solve()
                continue
            made = with_fix(made, error.fix)
        assert_keeps_limits(made, made.solve())
    assert set(outcomes) == {"resident", "tokens", "device_memory", "host_memory"}


def test_with_no_flags_the_slots_take_what_is_free():
    assert problem().solve().slots == {"weights": 768}
    plan = problem(host=2 * GIB).solve()
    assert 0 <= 2 * GIB - plan.total("device") - plan.total("host") < 3 * MIB
    assert problem(host=2 * GIB, tokens=2048).solve().slots["weights"] < plan.slots["weights"]


def test_an_explicit_resident_is_kept_or_refused():
    assert problem(resident="25%").solve().slots["weights"] == 192
    with pytest.raises(PlanError, match=r"needs .* of host memory, but only 2.00 GiB is free; it fits with resident="):
        problem(host=2 * GIB, resident="100%").solve()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("budget", [{"resident": 24}, {"host_memory": 2 * GIB}])
def test_memory_does_not_grow_with_the_number_of_experts(training, budget):
    few, many = (problem(experts=n, training=training, **budget).solve() for n in (768, 7680))
    assert (few.total("device"), few.total("host")) == (many.total("device"), many.total("host"))


def test_a_gpu_has_a_host_cache_only_as_large_as_is_useful():
    small, large = problem(gpu=GIB).solve(), problem(gpu=8 * GIB).solve()
    assert small.slots["weights"] < 768 == small.frames["weights"]
    assert large.frames["weights"] < 10 < large.slots["weights"] == 768
    assert problem().solve().frames == {}


def test_the_trunks_optimiser_state_spills_only_when_memory_is_short():
    roomy, tight = (problem(training=True, host=size).solve() for size in (32 * GIB, 2 * GIB))
    assert not (roomy.spill_trunk_state or roomy.spills("state"))
    assert tight.spill_trunk_state and tight.spills("state")
