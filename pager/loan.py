"""Lending a CPU's pool to compiled code, which evicts pages and reads others with no Python in between.

The code gets the pool as arrays, in which the pages of all layers are numbered end to end. It reads by the plans that
`ReadQueue` would follow. It is told a page's plan when it first wants one, since a model may have tens of thousands.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from pagemoe.pager.async_io import DEPTH, MOST_REQUESTS, is_async
from pagemoe.pager.extents import ReadPlan, plan_read
from pagemoe.pager.files import DataFile
from pagemoe.pager.page_table import FREE
from pagemoe.pager.pool import Pool

# A slot. It stays while it has PINS. LEFT requests have not ended, of which HEAD_LEFT bring bytes of its page's head.
ADDRESS, PAGE, PINS, LEFT, HEAD_LEFT, GUESSED, SPOILT = range(7)
# A request, and then each of its targets. One that is not IN_SLOT is copied there from the bounce buffer.
FILE, OFFSET, NEEDED, IN_HEAD, TARGET_COUNT, TARGETS = range(6)
IN_SLOT, START, SIZE, COPY_TO, COPY_FROM, COPY_SIZE, TARGET_FIELDS = range(7)
MOST_TARGETS = 3
# A read that is under way, or with no SLOT room for one.
SLOT, BOUNCE = range(2)
# What the code needs of the system; then what it tells. WANTED is a page whose plan it lacks.
CONTEXT, SUBMIT, GET_EVENTS, SPINS, WANTED, FAILED, MISSES, PREFETCHED, PREFETCH_HITS, BYTES, STALL_NS = range(11)
NONE = -1


class Tables(NamedTuple):
    slots: np.ndarray
    worth: np.ndarray  # of each slot, as in `PageTable`
    slot_of: np.ndarray  # by page
    rates: np.ndarray  # by page. Changes are not taken back: the borrower reports its visits afterwards
    requests: np.ndarray  # `[MOST_REQUESTS, pages, fields]`, so that the memory of unused ones is never touched
    sizes: np.ndarray  # by page, the number of its requests and its bytes, or zeros
    reads: np.ndarray
    words: np.ndarray


class Loan:
    def __init__(self, pool: Pool, heads: Mapping[int, int]) -> None:
        """`heads` gives, by layer, how many of a page's first bytes are of use before the rest has arrived."""
        self._pool, self._heads = pool, heads
        self._keys = [(layer, expert) for layer, pages in pool.layers.items() for expert in range(pages.count)]
        self.first_page = np.zeros(max(pool.layers) + 1, np.int64)  # by layer
        self.first_page[list(pool.layers)] = [page for page, key in enumerate(self._keys) if key[1] == 0]
        self._requests = np.zeros((MOST_REQUESTS, len(self._keys), TARGETS + MOST_TARGETS * TARGET_FIELDS), np.int64)
        self._sizes = np.zeros((len(self._keys), 2), np.int64)
        self._files: weakref.WeakSet[DataFile] = weakref.WeakSet()  # an old save frees no space while it is open
        self._edition = pool.store.edition

    @property
    def is_possible(self) -> bool:
        return self._pool.host is None and self._pool.table.is_at_rest and self._pool.reads.open()

    @contextmanager
    def tables(self, finish_reads: Callable[[Tables], None]) -> Iterator[Tables]:
        """Nothing else may use the pool meanwhile. The borrower is then to report every use as a hit."""
        tables = self._lend()
        before = tables.slots[:, PAGE].copy()
        try:
            yield tables
        finally:
            finish_reads(tables)
            self._take_back(tables, before)
        counters, words = self._pool.counters, tables.words.tolist()
        counters.hits -= words[MISSES]
        counters.misses += words[MISSES]
        counters.prefetch_hits += words[PREFETCH_HITS]

    def describe(self, page: int) -> bool:
        """Enter a page's plan. False if only a thread can read it."""
        key = self._keys[page]
        extents, head = self._pool.store.extents(key), self._heads[key[0]]
        if extents is None or not is_async(plan := plan_read(extents, head)):
            return False
        for number, row in enumerate(_rows(plan, head)):
            self._requests[number, page, : len(row)] = row
        self._sizes[page] = len(plan.requests), plan.nbytes
        self._files.update(request.file for request in plan.requests)
        return True

    def _lend(self) -> Tables:
        pool, table = self._pool, self._pool.table
        pool.finish_transfers()
        if self._edition != pool.store.edition:
            self._edition, self._sizes[:] = pool.store.edition, 0
            self._files.clear()
        layers, experts = table.owners()
        filled = np.flatnonzero(layers >= 0)
        pages = self.first_page[layers[filled]] + experts[filled]
        slots = np.zeros((len(layers), SPOILT + 1), np.int64)
        slots[:, ADDRESS], slots[:, PAGE] = [slot.address for slot in pool.slots], NONE
        slots[filled, PAGE] = pages
        slots[[table.slot_of[key] for key in pool.speculative if key in table.slot_of], GUESSED] = 1
        rates = np.concatenate([table.rates(layer, held.count) for layer, held in pool.layers.items()])
        worth, slot_of = np.full(len(slots), FREE), np.full(len(rates), NONE)
        worth[filled], slot_of[pages] = rates[pages], filled
        reads, words = np.full((DEPTH, BOUNCE + 1), NONE), np.zeros(STALL_NS + 1, np.int64)
        words[:SPINS], reads[:, BOUNCE] = pool.reads.lend()
        words[SPINS] = pool.reads.spins
        return Tables(slots, worth, slot_of, rates, self._requests, self._sizes, reads, words)

    def _take_back(self, tables: Tables, before: np.ndarray) -> None:
        pool, table, slots, words = self._pool, self._pool.table, tables.slots, tables.words.tolist()
        changed = [file for file in self._files if words[BYTES] and file.has_changed()]
        pages = np.where(slots[:, SPOILT] | bool(changed), NONE, slots[:, PAGE])
        moved = np.flatnonzero(pages != before)
        for page in before[moved].tolist():
            if page != NONE:
                table.drop(self._keys[page])
        for slot, page in zip(moved.tolist(), pages[moved].tolist(), strict=True):
            if page != NONE:
                table.place(self._keys[page], slot)
        pool.speculative = {self._keys[page] for page in pages[slots[:, GUESSED] != 0].tolist() if page != NONE}
        counters = pool.counters
        counters.prefetched += words[PREFETCHED]
        counters.bytes_read += words[BYTES]
        counters.stall_seconds += words[STALL_NS] / 1e9
        counters.peak_resident = max(counters.peak_resident, len(table.slot_of))
        for file in changed:
            raise file.changed_error()


def _rows(plan: ReadPlan, head: int) -> Iterator[list[int]]:
    copies = iter(plan.copies)
    for file, offset, needed, targets in plan.requests:
        fields = [(*target, *((target[1], 0, 0) if target[0] else next(copies))) for target in targets]
        in_head = any(target[COPY_TO] < head for target in fields)
        yield [file.fileno(), offset, needed, in_head, len(targets), *(field for row in fields for field in row)]
