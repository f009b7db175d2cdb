"""A step whose experts come from disk, run by the compiled loop that pages for as far as that can take it."""

from collections.abc import Sequence

import numpy as np

from pagemoe.decode.cpu.lowering import ExpertsSite
from pagemoe.kernels.cpu.blocks import paging, reads
from pagemoe.kernels.cpu.blocks.program import Frames
from pagemoe.pager import interrupts
from pagemoe.pager.loan import NONE, WANTED, Loan


class Paging:
    def __init__(self, sites: Sequence[tuple[int, ExpertsSite]]) -> None:
        """`sites` are a program's layers of experts, each with the number of its instruction."""
        modules = [site.block.paged for _, site in sites]
        self._layers, self._cache = [module.local for module in modules], modules[0].local.cache
        self._all_here = all(module.dispatcher is module.local for module in modules)
        heads, rows = dict[int, int](), []
        self._loan = loan = Loan(self._cache.weights, heads)
        for (number, site), layer in zip(sites, self._layers, strict=True):
            kernel, following = layer.token_kernel(), layer.next or layer
            assert kernel is not None
            heads[layer.index], stages = kernel.head_bytes, (number + 1, number + 1 + kernel.head_instructions)
            rows.append(
                (*stages, site.resume, loan.first_page[layer.index], layer.count, loan.first_page[following.index])
            )
        self._table = np.array(rows, np.int64)

    def run(self, frames: Frames, threads: int, guessing: bool) -> int:
        """Returns the instruction from which `frames` must go on, and leaves the layers before it to be noted.

        It stops short at a stock block, at a page that only a thread can read, and at a read that fails. The plain
        way then recovers, or names the fault.
        """
        if self._cache.holds_everything or not self._all_here or not self._loan.is_possible or not self._has_adapters():
            return 0
        start, paused = 0, True
        with self._loan.tables(reads.finish) as tables:
            while paused:
                start, paused = paging.run(*frames.arguments(threads, start, guessing=guessing), self._table, tables)
                interrupts.check()
                if (page := tables.words[WANTED]) != NONE:
                    paused = self._loan.describe(page)
        return start

    def _has_adapters(self) -> bool:
        """Only weights are paged there, so any adapters must all fit their pool."""
        pool = self._cache.adapters
        layers = [layer for layer in self._layers if layer.index in pool.layers]
        if len(pool.slots) < sum(pages.count for pages in pool.layers.values()):
            return False
        for layer in layers:
            if not pool.addresses(layer.index).all():
                pool.settle(layer.keys(layer.held))
                pool.publish(layer.index, layer.held)
        return True
