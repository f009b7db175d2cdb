"""Gradient accumulation in which micro-batches share each load of a layer's experts."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from pagemoe.experts.interleave import Interleaver, Work, default_generators, keeping_random_state
from pagemoe.experts.pager import ExpertPager
from pagemoe.experts.parallel import ParallelContext
from pagemoe.seeds import derive_seed


def may_interleave(model: nn.Module, parallel: ParallelContext) -> bool:
    """Micro-batches change places at the checkpoints of a built model. Ranks would have to agree on a plan."""
    return parallel.size == 1 and getattr(model, "supports_gradient_checkpointing", False)


def run_interleaved(pager: ExpertPager, works: Sequence[Work]) -> None:
    """Run as many together as the plan says. Each has a random stream of its own, so that number changes nothing."""
    device, together, step = pager.cache.planner.device, pager.cache.planner.plan.together, pager.step
    seed = int(torch.randint(2**62, (), device="cpu"))

    def work(number: int, interleaver: Interleaver | None) -> None:
        for generator in default_generators(device):
            generator.manual_seed(derive_seed(seed, number))
        with pager.stepping(**vars(step) | {"interleaver": interleaver}):
            works[number]()

    with keeping_random_state(device):
        for start in range(0, len(works), together):
            numbers, interleaver = range(len(works))[start : start + together], Interleaver(device)
            try:
                if len(numbers) == 1:
                    work(start, None)
                else:
                    interleaver.run([partial(work, number, interleaver) for number in numbers])
            finally:
                pager.cache.favour(None)
