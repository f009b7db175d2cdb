"""The disk tier: a copy-on-write store over files that are never written."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor

from pagemoe.pager.extents import Extent, ReadPlan, plan_read
from pagemoe.pager.files import DataFile
from pagemoe.pager.layout import Key, PageLayout
from pagemoe.pager.origins import Origin, SpilledPage
from pagemoe.pager.slots import Slot
from pagemoe.pager.stats import Counters
from pagemoe.pager.workers import Transfer, Workers

# A store this small is rewritten so often that the page cache spares the disk nearly every write.
_BUFFERED_BYTES = 128 << 20


@dataclass(frozen=True)
class LayerPages:
    """The pages of one layer. Without an `origin`, a page exists only once it has been written."""

    layout: PageLayout
    count: int
    origin: Callable[[int], Origin] | None = None


class DiskTier:
    """A page is read from its origin until it is first written, and from a scratch file after that.

    The bookkeeping is done as a job is queued, by the thread that queues it.
    """

    def __init__(self, workers: Workers, counters: Counters, workdir: Callable[[], Path]) -> None:
        self.layers: dict[int, LayerPages] = {}
        self._workers, self._counters, self._workdir = workers, counters, workdir
        self._current: dict[Key, Origin] = {}
        self._places: dict[Key, SpilledPage] = {}
        self._last_job: dict[Key, Transfer] = {}
        self._plans: dict[Key, tuple[LayerPages, ReadPlan]] = {}  # for reading from the layer's origin
        self._scratch: DataFile | None = None
        self._end = 0
        self.edition = 0  # rises whenever a page comes to lie somewhere else

    def define(self, index: int, layer: LayerPages) -> None:
        self.layers[index] = layer
        self.edition += 1

    def load(self, key: Key, slot: Slot, *, guess: bool = False, on_a_thread: bool = False) -> None:
        """A `guess` may wait until the disk is idle. `on_a_thread` is for a read that other jobs will wait for."""
        layer, current = self.layers[key[0]], self._current.get(key)
        work = partial(_read, layer, key[1], current, slot.buffer)
        if on_a_thread or (plan := self._plan(key, layer, current)) is None:
            self._counters.bytes_read += (current or _first_origin(layer, key[1])).nbytes
            self._submit(key, slot, work, vital=False)
        else:
            self._counters.bytes_read += plan.nbytes
            after = slot.job, self._last_job.get(key)
            self._note(key, slot, self._workers.read(work, after, plan, slot.address, guess=guess))

    def extents(self, key: Key) -> list[Extent] | None:
        """Where a page's bytes are on disk, if it can be read as it lies there."""
        layer = self.layers[key[0]]
        return (self._current.get(key) or _first_origin(layer, key[1])).extents(layer.layout)

    def save(self, key: Key, slot: Slot) -> None:
        self.redirect(key, place := self._place(key))
        self._counters.bytes_written += place.nbytes
        image = slot.buffer.numpy()[: place.nbytes]
        self._submit(key, slot, partial(place.file.write, image, place.offset), vital=True)

    def forget(self, key: Key) -> None:
        """Return a page to its layer's origin. Its place in the scratch file is kept for its next write."""
        self.edition += self._current.pop(key, None) is not None

    def current(self, key: Key) -> Origin | None:
        return self._current.get(key)

    def redirect(self, key: Key, origin: Origin) -> None:
        self._current[key] = origin
        self.edition += 1

    def close(self) -> None:
        self.layers.clear()
        self._current.clear()
        self._places.clear()
        self._last_job.clear()
        self._plans.clear()
        self._scratch = None

    def _submit(self, key: Key, slot: Slot, work: Callable[[], None], *, vital: bool) -> None:
        self._note(key, slot, self._workers.submit(work, (slot.job, self._last_job.get(key)), vital=vital))

    def _note(self, key: Key, slot: Slot, job: Transfer) -> None:
        slot.job = job
        if key in self._places:
            self._last_job[key] = job

    def _plan(self, key: Key, layer: LayerPages, current: Origin | None) -> ReadPlan | None:
        if current is None and (known := self._plans.get(key)) and known[0] is layer:
            return known[1]
        if (extents := self.extents(key)) is None:
            return None
        plan = plan_read(extents)
        if current is None:
            self._plans[key] = layer, plan
        return plan

    def _place(self, key: Key) -> SpilledPage:
        layout = self.layers[key[0]].layout
        if key not in self._places or self._places[key].layout is not layout:
            if self._scratch is None:
                total = sum(layer.layout.nbytes * layer.count for layer in self.layers.values())
                self._scratch = DataFile.scratch(self._workdir(), direct=total > _BUFFERED_BYTES)
            self._places[key] = SpilledPage(self._scratch, self._end, layout)
            self._end += layout.nbytes
        return self._places[key]


def _first_origin(layer: LayerPages, expert: int) -> Origin:
    assert layer.origin is not None
    return layer.origin(expert)


def _read(layer: LayerPages, expert: int, current: Origin | None, buffer: Tensor) -> None:
    (current or _first_origin(layer, expert)).read(layer.layout, buffer.numpy())
