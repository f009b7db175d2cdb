"""Reading, while the libraries that will want them are imported, what a model's last start read first.

What to read cannot be worked out without those libraries, so a `Manifest` remembers it as byte ranges. It is only a
hint. Bytes are handed over only to whoever asks for just those ranges, of a file that has not changed since.
"""

import contextlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pagemoe.pager.buffers import Bytes, aligned_bytes, bytes_of
from pagemoe.pager.extents import Extent, joined
from pagemoe.pager.files import DataFile
from pagemoe.pager.layout import Key

Range = tuple[str, int, int]  # a file, an offset and a size
PageRanges = list[tuple[Range, int]]  # each with its start in the slot

_LEAST_BYTES = 64 << 10  # a smaller tensor is not worth remembering
_THREADS = 4  # each waits for the GIL between its reads
_GROUP_BYTES = 32 << 20  # pages share an allocation, and so are kept or dropped together


class Manifest(NamedTuple):
    files: dict[str, tuple[int, int]]  # the size and time of each
    tensors: list[Range]
    slot_bytes: int
    pages: list[tuple[int, int, PageRanges]]  # by layer and expert, the most used first


class EarlyPage(NamedTuple):
    key: Key
    ranges: PageRanges
    buffer: Bytes


class EarlyReads:
    def __init__(self, manifest: Manifest, most_bytes: int) -> None:
        """Starts to read, the tensors first, as much as fits in `most_bytes`."""
        self.asked: list[tuple[DataFile, int, int]] = []  # this start's tensors, for the next one's manifest
        self._over = False
        self._stamps = manifest.files
        self._files: dict[str, DataFile] = {}
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="pagemoe-early")
        self._tensors: dict[Range, Future[torch.Tensor]] = {}
        self._groups: list[Future[list[EarlyPage]]] = []
        with contextlib.suppress(ValueError):  # the model has moved
            self._files = {path: DataFile.open(Path(path)) for path in manifest.files}
            if all(map(self.has_read, self._files.values())):
                self._begin(manifest, most_bytes)

    def stop(self) -> int:
        """Start no more reads, and let those under way end. Returns the memory that is held."""
        self._threads.shutdown(cancel_futures=True)
        pages = (page.buffer for group in self._groups if _succeeded(group) for page in group.result())
        tensors = (job.result() for job in self._tensors.values() if _succeeded(job))
        return sum(page.nbytes for page in pages) + sum(tensor.nbytes for tensor in tensors)

    def take_tensor(self, file: DataFile, offset: int, nbytes: int) -> torch.Tensor | None:
        """These bytes, if they have been read. They are given out once."""
        if nbytes < _LEAST_BYTES or self._over:
            return None
        if not self.asked and not self.has_read(file):
            self.drop()  # SOURCE now names another model, which needs the room
        self.asked.append((file, offset, nbytes))
        job = self._tensors.pop((str(file.path), offset, nbytes), None)
        return job.result() if job and not job.cancel() and not job.exception() and self.has_read(file) else None

    def take_pages(self) -> list[list[EarlyPage]]:
        """The groups that have arrived, the most used first. Nothing is held after this."""
        self.stop()
        groups = [group.result() for group in self._groups if _succeeded(group)]
        self.drop()
        self._over = True
        return groups

    def drop(self) -> None:
        self.stop()
        self._groups, self._tensors, self._files = [], {}, {}

    def has_read(self, file: DataFile) -> bool:
        """Whether what was read under this file's name is what it holds."""
        return self._stamps.get(str(file.path)) == (file.size, file.modified)

    def manifest(self, trunk_bytes: int, slot_bytes: int, pages: dict[Key, list[Extent]]) -> Manifest:
        """For the next start. It lists no more than `trunk_bytes` of tensors, which may be narrowed as they load."""
        files, tensors = {extent.file for extents in pages.values() for extent in extents}, []
        for file, offset, nbytes in dict.fromkeys(self.asked):
            if (trunk_bytes := trunk_bytes - nbytes) >= 0:
                files.add(file)
                tensors.append((str(file.path), offset, nbytes))
        stamps = {str(file.path): (file.size, file.modified) for file in files}
        return Manifest(stamps, tensors, slot_bytes, [(*key, _ranges(extents)) for key, extents in pages.items()])

    def holds(self, page: EarlyPage, extents: list[Extent] | None) -> bool:
        """Whether reading `extents` would give just this."""
        return extents is not None and _ranges(extents) == page.ranges and all(self.has_read(e.file) for e in extents)

    def _begin(self, manifest: Manifest, room: int) -> None:
        for wanted in manifest.tensors:
            if (room := room - wanted[2]) < 0:
                return
            self._tensors[wanted] = self._threads.submit(self._read_tensor, wanted)
        size = max(1, manifest.slot_bytes)
        pages, count = manifest.pages[: room // size], max(1, _GROUP_BYTES // size)
        for group in (pages[start : start + count] for start in range(0, len(pages), count)):
            self._groups.append(self._threads.submit(self._read_pages, group, size))

    def _read_tensor(self, wanted: Range) -> torch.Tensor:
        tensor = torch.empty(wanted[2], dtype=torch.uint8, device="cpu")
        self._files[wanted[0]].read_into(bytes_of(tensor), wanted[1])
        return tensor

    def _read_pages(self, group: list[tuple[int, int, PageRanges]], size: int) -> list[EarlyPage]:
        pages, buffers = [], aligned_bytes(len(group) * size).reshape(-1, size)
        for (layer, expert, ranges), buffer in zip(group, buffers, strict=True):
            for (path, offset, nbytes), start in ranges:
                self._files[path].read_into(buffer[start : start + nbytes], offset)
            pages.append(EarlyPage((layer, expert), ranges, buffer))
        return pages


def _ranges(extents: list[Extent]) -> PageRanges:
    return [((str(file.path), offset, nbytes), start) for file, offset, start, nbytes in joined(extents)]


def _succeeded(job: Future[Any]) -> bool:
    return not job.cancelled() and job.exception() is None


current: EarlyReads | None = None  # set by a command, while it runs
