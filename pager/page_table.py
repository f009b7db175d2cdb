"""The page table: which page is in which slot, and which one leaves next. It holds no tensors and does no I/O."""

from collections.abc import Iterable, Sequence

import numpy as np

from pagemoe.pager.layout import Key

HALF_LIFE_TOKENS = 16
EXPECTED = 2.0  # above every use rate, so a page read ahead outlasts the others until its layer has run
_FAVOURED = 3.0
FREE = -1.0


class PageTable:
    """Evicts the page with the lowest use rate: the share of recent tokens that chose it.

    A model visits its layers in a cycle, so on a small pool LRU always evicts the page needed soonest.
    Rates belong to pages, not slots, and so survive eviction and resizing.
    """

    def __init__(self, slots: int = 0) -> None:
        self._rates: dict[int, np.ndarray] = {}
        # By layer, the address of each page that compiled code may read without asking, or 0. See `Pool.publish`.
        self.addresses: dict[int, np.ndarray] = {}
        self.reset(slots)

    def reset(self, slots: int) -> None:
        """Forget what is resident, and manage `slots` slots from now on."""
        self.slot_of: dict[Key, int] = {}
        self.key_of: list[Key | None] = [None] * slots
        self.dirty: set[Key] = set()
        self.favoured: int | None = None  # a layer that is about to run again: its pages leave last
        self._refs = np.zeros(slots, np.int64)
        self._worth = np.full(slots, FREE)
        self._layer = np.full(slots, -1)
        self._expert = np.zeros(slots, np.int64)
        for addresses in self.addresses.values():
            addresses[:] = 0

    def resize(self, slots: int) -> None:
        """Add free slots, or forget the last ones and their pages."""
        for key in filter(None, self.key_of[slots:]):
            self.drop(key)
        more = max(0, slots - len(self.key_of))
        self.key_of = self.key_of[:slots] + [None] * more
        for name, free in (("_refs", 0), ("_worth", FREE), ("_layer", -1), ("_expert", 0)):
            setattr(self, name, np.pad(getattr(self, name)[:slots], (0, more), constant_values=free))

    def visit(self, layer: int, loads: Sequence[float], tokens: int) -> None:
        """Record that `loads[e]` of `tokens` tokens chose expert `e`. Ends the protection that `expect` gave."""
        kept = 0.5 ** (tokens / HALF_LIFE_TOKENS)
        rates = self._rates.get(layer, 0.0) * kept + np.asarray(loads) * ((1 - kept) / max(tokens, 1))
        self.set_rates(layer, rates)

    def rates(self, layer: int, count: int) -> np.ndarray:
        return self._rates.get(layer, np.zeros(count))

    def set_rates(self, layer: int, rates: np.ndarray) -> None:
        self._rates[layer] = rates
        slots = np.flatnonzero(self._layer == layer)
        self._worth[slots] = rates[self._expert[slots]]

    @property
    def is_at_rest(self) -> bool:
        """Whether any page could leave at once, in the order of the use rates."""
        return not self.dirty and self.favoured is None and not self._refs.any()

    def owners(self) -> tuple[np.ndarray, np.ndarray]:
        """Each slot's layer, which is negative if it is free, and expert. Do not change them."""
        return self._layer, self._expert

    def expect(self, key: Key) -> None:
        """Keep a resident page until its layer's next visit, unless a demand has no other slot to take."""
        self._worth[self.slot_of[key]] = EXPECTED

    def forget_expected(self, layer: int) -> None:
        slots, rates = np.flatnonzero(self._layer == layer), self._rates.get(layer)
        self._worth[slots] = 0.0 if rates is None else rates[self._expert[slots]]

    def victim(self, *, speculative: bool = False) -> int | None:
        """The slot to fill next, or None if all are referenced. A speculative fill spares expected pages too."""
        worth = self._worth if self.favoured is None else np.where(self._layer == self.favoured, _FAVOURED, self._worth)
        worth = np.where(self._refs > 0, np.inf, worth)
        slot = int(worth.argmin())
        return slot if worth[slot] < (EXPECTED if speculative else np.inf) else None

    def place(self, key: Key, slot: int) -> None:
        """Put `key` in `slot`. The slot's page, if any, must be clean and unreferenced."""
        previous = self.key_of[slot]
        assert key not in self.slot_of and not self._refs[slot] and previous not in self.dirty
        if previous is not None:
            self.drop(previous)
        self.slot_of[key], self.key_of[slot] = slot, key
        self._layer[slot], self._expert[slot] = key
        rates = self._rates.get(key[0])
        self._worth[slot] = 0.0 if rates is None else rates[key[1]]

    def drop(self, key: Key) -> None:
        """Forget a page, even a dirty one. Its slot is free once nothing refers to it."""
        slot = self.slot_of.pop(key, None)
        if slot is not None:
            self.dirty.discard(key)
            self.key_of[slot], self._layer[slot], self._worth[slot] = None, -1, FREE
            if key[0] in self.addresses:
                self.addresses[key[0]][key[1]] = 0

    def ref(self, slot: int) -> None:
        self._refs[slot] += 1

    def unref(self, slot: int) -> None:
        assert self._refs[slot] > 0
        self._refs[slot] -= 1

    def resident_first(self, keys: Iterable[Key]) -> list[Key]:
        return sorted(keys, key=lambda key: key not in self.slot_of)

    def check(self) -> None:
        """Assert that the table agrees with itself."""
        assert self.slot_of == {key: slot for slot, key in enumerate(self.key_of) if key is not None}
        assert self.dirty <= self.slot_of.keys()
        assert [key is None for key in self.key_of] == (self._worth == FREE).tolist()
        assert (self._refs >= 0).all()
