"""A fixed number of slots through which one kind of page flows."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch

from pagemoe.pager import interrupts
from pagemoe.pager.buffers import Bytes
from pagemoe.pager.copy_engine import CopyEngine
from pagemoe.pager.disk_tier import DiskTier, LayerPages
from pagemoe.pager.host_cache import HostCache
from pagemoe.pager.layout import Key, Tensors
from pagemoe.pager.origins import Origin, StoredPage
from pagemoe.pager.page_table import PageTable
from pagemoe.pager.slots import Slot, allocate_slots, drain
from pagemoe.pager.stats import Counters
from pagemoe.pager.workers import Workers, wait_for

_PRELOAD_AHEAD = 8


class Page(NamedTuple):
    key: Key
    tensors: Tensors  # views of a slot: valid until the next page is taken
    fresh: bool  # the page did not exist, and the tensors hold garbage


class Pool:
    """One thread at a time drives a pool, inside an `interrupts.Deferred`. Its workers only move bytes."""

    def __init__(self, workers: Workers, workdir: Callable[[], Path]) -> None:
        self.counters = Counters()
        self._table = PageTable()
        self._recall: Callable[[], None] | None = None
        self.store = DiskTier(workers, self.counters, workdir)
        self.slots: list[Slot] = []
        self.allocations = 0  # rises whenever the slots are freed. Whoever kept the list would keep their memory
        self.versions: dict[Key, int] = {}  # of every page that differs from its layer's origin
        self._clock = 0
        self._workers, self.reads = workers, workers.reads
        self._host: HostCache | None = None
        self._copy_engine: CopyEngine | None = None
        self._device: torch.device | None = None
        self.speculative: set[Key] = set()

    @property
    def table(self) -> PageTable:
        """Asking for it ends a loan, so everything that uses the pool sees what the device did."""
        if self._recall is not None:
            self.end_loan()
        return self._table

    @property
    def lent(self) -> bool:
        return self._recall is not None

    @property
    def host(self) -> HostCache | None:
        return self._host

    @property
    def layers(self) -> dict[int, LayerPages]:
        return self.store.layers

    @property
    def slot_bytes(self) -> int:
        return max((layer.layout.nbytes for layer in self.layers.values()), default=0)

    def exists(self, key: Key) -> bool:
        return key in self.versions or self.layers[key[0]].origin is not None

    def define(self, index: int, layer: LayerPages) -> None:
        """Add a layer, or change its dtypes. Call `allocate` before the next use."""
        self.release()
        self.store.define(index, layer)

    def allocate(
        self, slots: int, device: torch.device, *, copy_engine: CopyEngine | None = None, frames: int = 0
    ) -> None:
        """Set the number of slots, and with a `copy_engine` the number of host frames behind them. No page is lost."""
        self.shrink_to(slots, device, copy_engine, frames)
        if copy_engine is not None:
            self._host = self._host or HostCache(self.store, self._workers, copy_engine, self.slot_bytes)
            self._host.resize(frames)
        if len(self.slots) != slots:
            _, self.slots = allocate_slots(slots, self.slot_bytes, device)
            self.table.reset(slots)
            allocated = copy_engine and copy_engine.mark()  # queued kernels may still use the memory
            for slot in self.slots:
                slot.used = allocated
        self._copy_engine, self._device = copy_engine, device

    def shrink_to(self, slots: int, device: torch.device, copy_engine: CopyEngine | None, frames: int) -> None:
        """Free what `allocate` would not keep. The host's frames stay pinned, and keep their pages."""
        if (device, copy_engine) != (self._device, self._copy_engine):
            self.release()
        if slots != len(self.slots):
            self._free_slots(keep=True)
        if self._host is not None and frames != len(self._host.pinned.frames):
            self.end_loan()
            self._host.resize(min(frames, len(self._host.pinned.frames)))

    def release(self, *, keep: bool = True) -> None:
        """Free the slots and frames, after writing dirty pages to disk if `keep`."""
        self._free_slots(keep=keep)
        if self._host is not None:
            self._host.resize(0, keep=keep)
        self._host = None

    def visit(self, layer: int, loads: Sequence[float], tokens: int) -> None:
        """Tell the eviction policy of each tier how a layer's tokens were routed.

        The host hears only of the slots' misses. Otherwise it would keep just the pages that they already have.
        """
        self.table.visit(layer, loads, tokens)
        if self._host is not None:
            held, early = self.table.slot_of, self.speculative
            missed = [load * ((layer, e) not in held or (layer, e) in early) for e, load in enumerate(loads)]
            self._host.table.visit(layer, missed, tokens)

    @contextmanager
    def stream(
        self, keys: Sequence[Key], *, write: bool = False, window: int | None = None
    ) -> Iterator[Iterator[Page]]:
        """A `Stream`'s pages in the order given, each valid until the next is taken."""

        def pages(stream: Stream) -> Iterator[Page]:
            for key in keys:
                yield stream.open(key)
                stream.release([key])

        with Stream(self, keys, write=write, window=window) as stream:
            yield pages(stream)

    def slots_if_ready(self, keys: Sequence[Key]) -> list[Slot] | None:
        """The short cut for a pool that never evicts: where these pages are, if every one has been used before."""
        slot_of = self.table.slot_of
        slots = [self.slots[slot_of[key]] for key in keys if key in slot_of]
        if len(slots) < len(keys) or any(slot.job is not None for slot in slots):
            return None
        self.counters.hits += len(keys)
        return slots

    def addresses(self, layer: int) -> np.ndarray:
        """Where each of a layer's published pages is, or 0. It is always the same array, and eviction updates it."""
        if layer not in self.table.addresses:
            self.table.addresses[layer] = np.zeros(self.layers[layer].count, np.int64)
        return self.table.addresses[layer]

    def publish(self, layer: int, experts: Iterable[int]) -> None:
        """Enter in `addresses` those of these pages that are whole in their slots, and whose use would be a hit."""
        addresses, slot_of = self.addresses(layer), self.table.slot_of
        for expert in experts:
            key = layer, expert
            if key in slot_of and key not in self.speculative and self.slots[slot_of[key]].job is None:
                addresses[expert] = self.slots[slot_of[key]].address

    def preload(self, keys: Sequence[Key]) -> Iterator[int]:
        """Read pages into the free slots of an idle pool, yielding how many have arrived. They are not uses."""
        places = list(zip(keys, (index for index, key in enumerate(self.table.key_of) if key is None), strict=False))
        for done, (key, slot) in enumerate(places, 1):
            for later, free in places[done - 1 : done + _PRELOAD_AHEAD]:
                if later not in self.table.slot_of:
                    self._fill(later, free)
            self._await(key, self.slots[slot])
            yield done

    def adopt(self, key: Key, buffer: Bytes) -> None:
        """Take a page that has been read already. Its memory replaces that of a free slot that was never touched."""
        index = self.table.key_of.index(None)
        assert len(buffer) == self.slot_bytes and self.slots[index].job is None and self._host is None
        with torch.inference_mode(False):
            self.slots[index] = Slot(index, torch.from_numpy(buffer))
        self.table.place(key, index)
        self.counters.peak_resident = max(self.counters.peak_resident, len(self.table.slot_of))

    def finish_transfers(self) -> None:
        self._workers.check()
        for slot in [slot for slot in self.slots if slot.job is not None]:
            key = self.table.key_of[slot.index]
            self._await(key or (-1, -1), slot, fresh=key is None)

    def settle(self, keys: Sequence[Key]) -> list[int] | None:
        """Bring all these pages where a device can reach them without the host, and let every transfer end.

        That is in the slots if they fit there. Otherwise it is in the host cache, whose frames are then returned,
        and any slot may be overwritten.
        """
        self.finish_transfers()
        self.speculative.clear()
        frames = None
        if len(self.slots) >= len(keys):
            deque(self.preload([key for key in keys if key not in self.table.slot_of]), 0)
        else:
            assert self._host is not None
            self.write_back(sorted(self.table.dirty))
            frames = self._host.hold(keys)
        drain(self.slots)
        self._workers.check()
        return frames

    def lend(self, recall: Callable[[], None]) -> None:
        """Let a device keep the table of a settled pool. `recall` must bring `table` up to date."""
        self._recall = recall

    def end_loan(self) -> None:
        recall, self._recall = self._recall, None
        if recall is not None:
            recall()

    def evict_all(self) -> None:
        """Empty the slots, and any host cache, of pages that have not changed."""
        for table in (self.table, *([self._host.table] if self._host else [])):
            for key in table.slot_of.keys() - table.dirty:
                table.drop(key)
        self.speculative.clear()

    def prefetch(self, keys: Iterable[Key]) -> None:
        """Start to load pages that will probably be needed, as far as slots can be spared."""
        ordered = self.table.resident_first(keys)
        for key in ordered:
            if key not in self.table.slot_of:
                slot = self.table.victim(speculative=True)
                if slot is None:
                    break
                self._fill(key, slot, guess=True)
                self.speculative.add(key)
                self.counters.prefetched += 1
            self.table.expect(key)
        self.keep_reading()

    def keep_reading(self) -> bool:
        """Send the guesses that were held back, if the disk has become idle. Says whether they still wait."""
        if self.reads.held:
            self.reads.collect()
        return bool(self.reads.held)

    def favour(self, layer: int | None) -> None:
        """Evict this layer's pages last, in each tier."""
        self.table.favoured = layer
        if self._host is not None:
            self._host.table.favoured = layer

    def write_back(self, keys: Iterable[Key]) -> None:
        """Start to copy those of these pages that have changed to the next tier. They keep their slots."""
        for key in keys:
            if key in self.table.dirty:
                self._tier.save(key, self.slots[self.table.slot_of[key]])
                self.table.dirty.discard(key)

    def mark_changed(self, key: Key) -> None:
        """Note a write to a page that a read-only stream holds."""
        self.table.dirty.add(key)
        self._bump(key)

    def redirect(self, key: Key, origin: Origin) -> None:
        """Replace a page's values with those of `origin`, which is read when the page is next needed."""
        self.discard(key)
        self.store.redirect(key, origin)
        self._bump(key)

    def saved_origin(self, key: Key) -> StoredPage | None:
        """Where a changed page is in a save, if it has not changed since. No later change is written there."""
        dirty = key in self.table.dirty or (self._host is not None and key in self._host.table.dirty)
        origin = self.store.current(key)
        return origin if isinstance(origin, StoredPage) and not dirty else None

    def discard(self, key: Key) -> None:
        """Forget a page's changes without writing them."""
        self.table.drop(key)
        self._tier.forget(key)
        self.versions.pop(key, None)

    def clear(self) -> None:
        for key in list(self.versions):
            self.discard(key)

    def close(self) -> None:
        self.release(keep=False)
        self.store.close()
        self.versions.clear()

    @property
    def _tier(self) -> DiskTier | HostCache:
        return self._host or self.store

    def _free_slots(self, *, keep: bool) -> None:
        for key in sorted(self.table.dirty) if keep else ():
            self._tier.save(key, self.slots[self.table.slot_of[key]])
        drain(self.slots)
        self.slots, self.allocations = [], self.allocations + 1
        self.table.reset(0)
        self.speculative.clear()

    def _bump(self, key: Key) -> None:
        self._clock += 1
        self.versions[key] = self._clock

    def _acquire(self, key: Key) -> int | None:
        slot = self.table.slot_of.get(key)
        if slot is None:
            if (slot := self.table.victim()) is None:
                return None
            self._fill(key, slot)
            self.counters.misses += 1
        elif key in self.speculative:
            self.counters.misses += 1
            self.counters.prefetch_hits += 1
        else:
            self.counters.hits += 1
        self.speculative.discard(key)
        self.table.ref(slot)
        return slot

    def _fill(self, key: Key, slot: int, *, guess: bool = False) -> None:
        previous = self.table.key_of[slot]
        if previous is not None:
            self.speculative.discard(previous)
            if previous in self.table.dirty:
                self._tier.save(previous, self.slots[slot])
                self.table.dirty.discard(previous)
            self.table.drop(previous)
        if self.exists(key):
            self._tier.load(key, self.slots[slot], guess=guess)
        self.table.place(key, slot)
        self.counters.peak_resident = max(self.counters.peak_resident, len(self.table.slot_of))

    def _await(self, key: Key, slot: Slot, *, fresh: bool = False) -> None:
        interrupts.check()
        if slot.job is not None:
            start = time.perf_counter()
            if slot.read is not None:
                wait_for(slot.read)
            read, error, end = time.perf_counter(), wait_for(slot.job), time.perf_counter()
            self.counters.stall_seconds += end - start
            self.counters.link_seconds += 0.0 if self._copy_engine is None else end - read
            slot.job = slot.read = None
            self._workers.check()
            if error is not None and not fresh:
                self.table.drop(key)
                raise error

    def _unref(self, held: Mapping[Key, Slot]) -> None:
        used = self._copy_engine.mark() if held and self._copy_engine is not None else None
        for key, slot in held.items():
            self.table.unref(slot.index)
            slot.used = used
            if not self.exists(key):  # a slot was set aside for it, but the stream ended first
                self.table.drop(key)


class Stream:
    """Loads distinct pages in the order given, each once, and keeps each in its slot until it is released.

    It holds `window` pages at a time, or as many as there are slots. Each release starts the next load at once.
    """

    def __init__(self, pool: Pool, keys: Sequence[Key], *, write: bool = False, window: int | None = None) -> None:
        self.held: dict[Key, Slot] = {}  # loading or loaded, earliest first
        self._pool, self._waiting, self._write, self._window = pool, deque(keys), write, window

    def __enter__(self) -> Self:
        self._pool._workers.check()
        try:
            self.release(())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting.clear()
        self.release(list(self.held))

    def arrived(self, keys: Iterable[Key]) -> list[Key]:
        """Those that `open` would not wait for."""
        return [key for key in keys if key in self.held and self.held[key].idle]

    def wait(self, key: Key) -> None:
        """Until a page that is held has arrived."""
        self._pool._await(key, self.held[key], fresh=not self._pool.exists(key))

    def open(self, key: Key) -> Page:
        """Wait for a page that is held."""
        pool, slot = self._pool, self.held[key]
        fresh = not pool.exists(key)
        assert self._write or not fresh, f"page {key} was never written"
        pool._await(key, slot, fresh=fresh)
        if self._write:
            pool.mark_changed(key)
        return Page(key, slot.views(pool.layers[key[0]].layout), fresh)

    def release(self, keys: Iterable[Key]) -> None:
        pool, held, waiting = self._pool, self.held, self._waiting
        pool._unref({key: held.pop(key) for key in keys})
        while waiting and len(held) != self._window and (slot := pool._acquire(waiting[0])) is not None:
            held[waiting.popleft()] = pool.slots[slot]
        pool.keep_reading()
        assert held or not waiting, "another stream holds every slot"
