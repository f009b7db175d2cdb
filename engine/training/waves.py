"""Streaming the pages of the experts that an optimiser steps, so that one wave arrives while another computes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import NamedTuple

from pagemoe.experts.cache import ExpertCache
from pagemoe.kernels import backends
from pagemoe.memory.plan import WINDOW
from pagemoe.pager.layout import Tensors
from pagemoe.pager.pool import Page, Pool, Stream


class ExpertPages(NamedTuple):
    weights: Tensors
    gradient: Page
    state: Page


def wave_and_window(cache: ExpertCache, pools: Sequence[Pool]) -> tuple[int, int]:
    """The experts that are stepped at once, and those that are held. Only kernels gain from more than one."""
    if not backends.runs_triton(cache.planner.device):
        return 1, WINDOW
    most = max(map(len, cache.held.values()))
    size = min(most, *(len(pool.slots) // (1 if len(pool.slots) >= cache.experts else 2) or 1 for pool in pools))
    return size, max(WINDOW, 2 * size)


@contextmanager
def waves_to_step(cache: ExpertCache) -> Iterator[Iterator[list[ExpertPages]]]:
    """Every expert that has a gradient. The first start to load at once, and a wave is valid until the next."""
    with cache.in_use(), ExitStack() as stack:
        pools = cache.trained, cache.gradients.pool, cache.state
        keys = cache.trained.table.resident_first(sorted(cache.gradients.squares))
        size, window = wave_and_window(cache, pools) if keys else (1, WINDOW)
        streams = [stack.enter_context(Stream(p, keys, write=p is cache.state, window=window)) for p in pools]

        def waves() -> Iterator[list[ExpertPages]]:
            for run in (list(run) for _, run in groupby(keys, lambda key: key[0])):
                for wave in (run[start : start + size] for start in range(0, len(run), size)):
                    opened = ([stream.open(key) for stream in streams] for key in wave)
                    yield [ExpertPages(weights.tensors, gradient, state) for weights, gradient, state in opened]
                    for stream in streams:
                        stream.release(wave)

        yield waves()
