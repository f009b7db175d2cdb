"""A pool's page table, on loan to the device."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2 as pad

from pagemoe.decode.graphs.device import Device
from pagemoe.experts.pager import ExpertPager
from pagemoe.kernels.triton import paging as kernels
from pagemoe.pager.page_table import HALF_LIFE_TOKENS
from pagemoe.pager.pool import Pool
from pagemoe.pager.slots import drain

_EMPTY = -1


class DevicePageTable:
    """Borrows the table when decoding starts, and hands it back when anything else uses the pool.

    So prefill, training and decoding share the slots, what is in them, and each expert's use rate.
    """

    def __init__(self, pager: ExpertPager, pool: Pool, device: Device, most_choices: int) -> None:
        self._pool, self._device, self._layers, where = pool, device, list(pager.layers), pager.cache.planner.device
        self._keys = [key for layer in pager.layers.values() for key in layer.keys(range(layer.count))]
        self._pages = {key: page for page, key in enumerate(self._keys)}
        pages, slots, layers = len(self._keys), len(self._pool.slots), len(self._layers)
        self._experts, self._most_choices, self.evicts = pages // layers, most_choices, slots < pages
        self.trusted = True  # while false, pages that the device has placed are dropped when the table comes back
        small, large = (partial(torch.zeros, dtype=dtype, device=where) for dtype in (torch.int32, torch.int64))
        self._owners, self._homes, self._places, self._sources = small(slots), large(slots), small(pages), large(pages)
        self._rates = torch.zeros(pages, dtype=torch.float32, device=where)
        self._loads, self._early = small(pages), small(pages)
        # For each layer, of its demands and then of the guess about it.
        self._moves, self._tally = large((layers, 2, 2 * most_choices)), small((layers, 2, kernels.TALLY_FIELDS))
        self._resident = 0

    def borrow(self) -> None:
        pool, write = self._pool, self._device.write
        if pool.lent:
            return
        frames = pool.settle(self._keys)
        table = pool.table
        write(self._owners, np.array([self._pages[key] if key else _EMPTY for key in table.key_of], np.int32))
        write(self._places, np.array([table.slot_of.get(key, _EMPTY) for key in self._keys], np.int32))
        write(self._homes, np.array([slot.address for slot in pool.slots], np.int64))
        write(self._rates, np.concatenate([table.rates(i, self._experts) for i in self._layers], dtype=np.float32))
        write(self._early, np.zeros(len(self._keys), np.int32))
        if frames is not None:
            write(self._sources, self._locate(np.array(frames, np.int64)))
        self._resident = len(table.slot_of)
        pool.lend(self._hand_back)

    def forget(self, layers: int) -> None:
        """Drop the first layers' pages, and fill every free slot with NaN, so that a pull that is missed shows."""
        if not self.evicts:
            return
        table = self._pool.table
        for key in set(self._keys[: layers * self._experts]) - table.dirty:
            table.drop(key)
        drain(self._pool.slots)
        for slot, owner in zip(self._pool.slots, table.key_of, strict=True):
            if owner is None:
                slot.buffer.fill_(0xFF)
        self._device.read(self._owners[:1])  # the fills must end before the host may load a slot again

    def admit(self, number: int, choices: Tensor, tokens: int, addresses: Tensor, *, guess: bool) -> None:
        kept, slots = 0.5 ** (tokens / HALF_LIFE_TOKENS), len(self._owners)
        self._device.launch(
            kernels.admit_kernel,
            (1,),
            *(choices, addresses, self._moves[number, int(guess)], self._tally[number, int(guess)]),
            *(self._owners, self._homes, self._places, self._sources, self._rates, self._loads, self._early),
            *(len(choices), number * self._experts, slots, kept, (1 - kept) / tokens),
            GUESS=int(guess),
            EVICT=self.evicts,
            CHOICES_PAD=pad(self._most_choices),
            EXPERTS=self._experts,
            EXPERTS_PAD=pad(self._experts),
            SLOTS_PAD=pad(slots),
            num_warps=4 if slots <= 1024 else 16,
        )

    def pull(self, number: int, *, guess: bool) -> None:
        if self.evicts:
            tiles, admitted = self._device.tiles, (number, int(guess))
            shape = {"WORDS": self._pool.slot_bytes // 4, "BLOCK": tiles.words}
            moves, tally = self._moves[admitted], self._tally[admitted]
            self._device.launch(kernels.pull_kernel, (tiles.pullers,), moves, tally, **shape)

    def count(self, *, guessed: bool) -> None:
        """Wait for a step, and add what it did to the pool's statistics."""
        (wanted, moved, foreseen, _), (_, ahead, _, _) = self._device.read(self._tally).sum(0).tolist()
        counters, ahead = self._pool.counters, ahead * guessed
        counters.hits += wanted - moved - foreseen
        counters.misses += moved + foreseen
        counters.prefetched += ahead
        counters.prefetch_hits += foreseen
        self._resident = min(len(self._owners), self._resident + moved + ahead)
        counters.peak_resident = max(counters.peak_resident, self._resident)

    def _locate(self, frames: np.ndarray) -> np.ndarray:
        assert self._pool.host is not None
        pinned = self._pool.host.pinned
        starts = self._sources.new_empty((len(pinned.pieces), 2))  # two wide, so that each is aligned alike
        for piece, start in zip(pinned.pieces, starts, strict=True):
            self._device.launch(kernels.locate_kernel, (1,), piece.memory, start)
        firsts = np.array([piece.first for piece in pinned.pieces])
        numbers = np.searchsorted(firsts, frames, "right") - 1
        return self._device.read(starts)[numbers, 0] + (frames - firsts[numbers]) * self._pool.slot_bytes

    def _hand_back(self) -> None:
        if not self.evicts:
            return
        table = self._pool.table
        try:
            with self._device.current():
                owners, rates = self._device.read(self._owners), self._device.read(self._rates)
        except BaseException:
            self._pool.evict_all()
            raise
        now = [None if page == _EMPTY else self._keys[page] for page in owners.tolist()]
        changed = [slot for slot, key in enumerate(now) if key != table.key_of[slot]]
        for key in filter(None, [table.key_of[slot] for slot in changed]):
            table.drop(key)
        if not self.trusted:
            return
        for slot in changed:
            table.place(self._keys[owners[slot]], slot)
        for layer, values in zip(self._layers, rates.reshape(len(self._layers), -1), strict=True):
            table.set_rates(layer, values.astype(np.float64))
