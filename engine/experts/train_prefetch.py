"""Keeping a training layer's pages in their slots while it runs, and moving its neighbours' meanwhile.

This applies with a GPU, and while micro-batches take turns. A lone pass on a CPU uses each page once, and its
computing hides the reads.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pagemoe.experts.layer import ExpertLayer
    from pagemoe.experts.pager import ExpertPager


@contextmanager
def going_forward(bank: "ExpertLayer", *, recomputing: bool) -> Iterator[None]:
    """After a recompute the layer stays held, since its backward comes next."""
    if not _applies(bank.pager):
        yield
        return
    _hold(bank.pager, bank.layer)
    yield
    if not recomputing and _is_last(bank.pager):
        _hold(bank.pager, None)
        bank.read_ahead()


@contextmanager
def going_backward(bank: "ExpertLayer", *, train: bool) -> Iterator[None]:
    pager, gradients = bank.pager, bank.pager.gradients.pool
    if not _applies(pager):
        yield
        return
    _hold(pager, bank.layer)
    yield
    if not _is_last(pager):
        return
    _hold(pager, None)
    for pool in pager.pools.values():  # no visit ends a page's protection on the way back
        pool.table.forget_expected(bank.layer)
    # Sending gradients down now overlaps the next layer's uploads, and frees their slots before they are wanted.
    # In a pool that holds most of them, it would send many that were never going to leave.
    if (
        train
        and pager.copy_engine is not None
        and 2 * len(gradients.slots) <= pager.planner.plan.pools["gradients"].count
    ):
        gradients.write_back(bank.keys(bank.held))
    bank.read_ahead()
    if bank.previous is not None and pager.prefetch:
        keys = bank.previous.keys(bank.previous.last_routed)
        for pool in (pager.adapters, gradients):
            pool.prefetch(key for key in keys if key[0] in pool.layers and pool.slots and pool.exists(key))


def _applies(pager: "ExpertPager") -> bool:
    return pager.turns is not None or (pager.copy_engine is not None and pager.planner.workload.training is not None)


def _is_last(pager: "ExpertPager") -> bool:
    return pager.turns is None or pager.turns.is_last


def _hold(pager: "ExpertPager", layer: int | None) -> None:
    for pool in pager.pools.values():
        pool.favour(layer)
