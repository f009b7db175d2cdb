"""Keeping a training layer's pages in their slots while it runs, and moving its neighbours' meanwhile.

This applies with a GPU, and while micro-batches are interleaved. A lone pass on a CPU uses each page once, and its
computing hides the reads.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pagemoe.experts.cache import ExpertCache
from pagemoe.experts.step import StepContext
from pagemoe.pager.layout import Key
from pagemoe.torch_internals import in_backward


@contextmanager
def going_forward(cache: ExpertCache, step: StepContext, layer: int, ahead: Sequence[Key]) -> Iterator[None]:
    """After a recompute the layer stays favoured, since its backward comes next."""
    if applies := _applies(cache, step):
        cache.favour(layer)
    yield
    if applies and not in_backward() and _is_last(step):
        cache.favour(None)
        cache.read_ahead(ahead)


@contextmanager
def going_backward(
    cache: ExpertCache, step: StepContext, layer: int, ahead: Sequence[Key], *, train: bool
) -> Iterator[None]:
    if applies := _applies(cache, step):
        cache.favour(layer)
    yield
    if not applies or not _is_last(step):
        return
    cache.favour(None)
    for pool in cache.pools.values():  # no visit ends a page's protection on the way back
        pool.table.forget_expected(layer)
    # Sending gradients down now overlaps the next layer's uploads, and frees their slots before they are wanted.
    # In a pool that holds most of them, it would send many that were never going to leave.
    gradients = cache.gradients.pool
    if train and cache.copy_engine and 2 * len(gradients.slots) <= cache.planner.plan.pools["gradients"].count:
        gradients.write_back((layer, expert) for expert in cache.held[layer])
    cache.read_ahead(ahead)
    for pool in (cache.adapters, gradients) if cache.prefetch else ():
        pool.prefetch(key for key in ahead if key[0] in pool.layers and pool.slots and pool.exists(key))


def _applies(cache: ExpertCache, step: StepContext) -> bool:
    training_on_gpu = cache.copy_engine is not None and cache.planner.workload.training is not None
    return training_on_gpu or step.interleaver is not None


def _is_last(step: StepContext) -> bool:
    return step.interleaver is None or step.interleaver.is_last
