"""Positional reads and writes that any number of threads may issue at once."""

import contextlib
import errno
import os
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pagemoe.pager.buffers import BLOCK, Bytes, aligned_bytes, round_up
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.stats import Counters
from pagemoe.pager.system import bypass_cache, most_held_open, sync

STAGING_BYTES = 4 << 20
_BINARY = getattr(os, "O_BINARY", 0)


class _Staging(threading.local):
    """One bounce buffer per thread, for ranges that direct I/O cannot read in place."""

    buffer: Bytes | None = None

    def get(self) -> Bytes:
        if self.buffer is None:
            self.buffer = aligned_bytes(STAGING_BYTES)
        return self.buffer


_staging = _Staging()
_held_open: "weakref.WeakSet[DataFile]" = weakref.WeakSet()


class DataFile:
    """An open file. It bypasses the page cache where asked and possible, and closes when nothing refers to it."""

    def __init__(self, descriptor: int, path: Path, *, direct: bool) -> None:
        self.path = path
        self.direct = False
        self.counters: Counters | None = None  # only for a file that one thread uses
        self._descriptor: int | None = descriptor  # None for a file that is opened again for each use
        self._opened_as: os.stat_result | None = None  # of a file that nobody should write
        self._seeking = threading.Lock()
        self.close = weakref.finalize(self, os.close, descriptor)
        if direct:
            self.direct = bypass_cache(descriptor, True)

    @classmethod
    def open(cls, path: Path) -> "DataFile":
        """For reading. Every read checks that the file has not been written since."""
        file = cls(_open_for_reading(path), path, direct=True)
        file._opened_as = os.fstat(file.fileno())
        if len(_held_open) < most_held_open():
            _held_open.add(file)
        else:
            file.close()
            file._descriptor, file.path = None, path.absolute()
        return file

    @classmethod
    def create(cls, path: Path) -> "DataFile":
        return cls(os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC | _BINARY, 0o666), path, direct=False)

    @classmethod
    def scratch(cls, folder: Path, *, direct: bool) -> "DataFile":
        """A file with no name: no other process can reach it, and a crash leaves nothing behind."""
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            return cls(os.dup(file.fileno()), folder, direct=direct)

    @property
    def size(self) -> int:
        return self._status().st_size

    @property
    def modified(self) -> int:
        return self._status().st_mtime_ns

    @property
    def suits_async_io(self) -> bool:
        return self.direct and self._descriptor is not None

    def fileno(self) -> int:
        assert self._descriptor is not None
        return self._descriptor

    def has_changed(self) -> bool:
        """Writing sets a file's time before its bytes, so a read that this follows and passes was of the old ones."""
        try:
            return self._opened_as is not None and _differ(self._status(), self._opened_as)
        except (OSError, PagemoeError):
            return True

    def check_unchanged(self, *, at_path: bool = False) -> None:
        """With `at_path`, another file under its name counts too, though this one can still be read."""
        changed = self.has_changed()
        if at_path and self._opened_as is not None:
            with contextlib.suppress(OSError):  # it may have been moved
                changed |= _differ(self.path.stat(), self._opened_as)
        if changed:
            raise self.changed_error()

    def changed_error(self) -> PagemoeError:
        return PagemoeError(f"{self.path} changed while it was in use; restore it, then start again")

    def read(self, offset: int, size: int) -> bytes:
        data = np.empty(size, np.uint8)
        self.read_into(data, offset)
        return data.tobytes()

    def read_into(self, target: Bytes, offset: int) -> None:
        """Fill `target` from `offset`, or raise."""
        if self.counters is not None:
            self.counters.bytes_read += len(target)
        self._read(target, offset)
        self.check_unchanged()

    def read_rows_into(self, rows: Bytes, offset: int) -> None:
        """Fill rows that lie end to end in the file but apart in memory, with one copy."""
        width = rows.shape[1]
        staging = _staging.get() if width + 2 * BLOCK <= STAGING_BYTES else aligned_bytes(width + 2 * BLOCK)
        step = (len(staging) - 2 * BLOCK) // width
        for start in range(0, len(rows), step):
            target, at = rows[start : start + step], offset + start * width
            skip = at % BLOCK
            self._fill(staging[: round_up(skip + target.size, BLOCK)], at - skip, skip + target.size)
            target[:] = staging[skip : skip + target.size].reshape(target.shape)
        self.check_unchanged()

    def write(self, data: Bytes, offset: int) -> None:
        if self.counters is not None:
            self.counters.bytes_written += len(data)
        done = 0
        while done < len(data):
            done += self._transfer(data[done:], offset + done, write=True)

    def sync(self) -> None:
        """Make what was written durable, and let the page cache forget it."""
        sync(self.fileno())
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _status(self) -> os.stat_result:
        return self.path.stat() if self._descriptor is None else os.fstat(self._descriptor)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        if self._descriptor is not None:
            yield self._descriptor
            return
        descriptor = _open_for_reading(self.path)
        try:
            bypass_cache(descriptor, self.direct or sys.platform == "darwin")  # where `direct` is never set
            yield descriptor
        finally:
            os.close(descriptor)

    def _read(self, target: Bytes, offset: int) -> None:
        if not self.direct or _is_aligned(target, offset):
            self._fill(target, offset, len(target))
            return
        if (target.ctypes.data - offset) % BLOCK == 0 and len(target) >= 2 * BLOCK:
            self._read_in_phase(target, offset)
            return
        staging, done = _staging.get(), 0
        while done < len(target):
            skip = (offset + done) % BLOCK
            count = min(len(target) - done, len(staging) - skip)
            self._fill(staging[: round_up(skip + count, BLOCK)], offset + done - skip, skip + count)
            target[done : done + count] = staging[skip : skip + count]
            done += count

    def _read_in_phase(self, target: Bytes, offset: int) -> None:
        """The whole blocks land in place. Only the ragged ends are copied."""
        skip, tail = offset % BLOCK, (offset + len(target)) % BLOCK
        head, staging = -skip % BLOCK, _staging.get()
        first, last = staging[: skip + head], staging[BLOCK : BLOCK + round_up(tail, BLOCK)]
        middle = target[head : len(target) - tail]
        try:
            with self._opened() as descriptor:
                count = os.preadv(descriptor, [first.data, middle.data, last.data], offset - skip)
        except OSError:
            count = 0
        if count < skip + len(target):  # refused or short: `_fill` recovers, or names the fault
            self._fill(first, offset - skip, len(first))
            self._fill(middle, offset + head, len(middle))
            self._fill(last, offset + head + len(middle), tail)
        target[:head], target[len(target) - tail :] = first[skip:], last[:tail]

    def _fill(self, target: Bytes, offset: int, needed: int) -> None:
        done = 0
        while done < needed:
            count = self._transfer(target[done:], offset + done, write=False)
            if count == 0:
                raise PagemoeError(f"{self.path} is truncated: it ends before byte {offset + needed}")
            done += count

    def _transfer(self, data: Bytes, offset: int, *, write: bool) -> int:
        was_direct, start = self.direct, time.perf_counter()
        try:
            return self._call(data, offset, write=write)
        except OSError as error:
            if error.errno != errno.EINVAL or not was_direct:
                raise OSError(error.errno, error.strerror, str(self.path)) from error
        finally:
            if self.counters is not None:
                self.counters.stall_seconds += time.perf_counter() - start
        # Some filesystems accept the flag and then refuse the transfer.
        self.direct = self._descriptor is not None and bypass_cache(self._descriptor, False)
        return self._call(data, offset, write=write)

    def _call(self, data: Bytes, offset: int, *, write: bool) -> int:
        with self._opened() as descriptor:
            if hasattr(os, "preadv"):
                return os.pwrite(descriptor, data.data, offset) if write else os.preadv(descriptor, [data.data], offset)
            with self._seeking, open(descriptor, "r+b" if write else "rb", buffering=0, closefd=False) as file:
                file.seek(offset)
                return (file.write(data.data) if write else file.readinto(data.data)) or 0


def _open_for_reading(path: Path) -> int:
    try:
        return os.open(path, os.O_RDONLY | _BINARY)
    except OSError as error:
        raise PagemoeError(f"cannot open {path}: {error.strerror}") from error


def _differ(one: os.stat_result, other: os.stat_result) -> bool:
    return one.st_mtime_ns != other.st_mtime_ns or one.st_size != other.st_size


def _is_aligned(data: Bytes, offset: int) -> bool:
    return (offset | len(data)) % BLOCK == 0 and data.ctypes.data % BLOCK == 0


def write_durably(path: Path, data: bytes) -> None:
    file = DataFile.create(path)
    try:
        file.write(np.frombuffer(data, np.uint8), 0)
        file.sync()
    finally:
        file.close()


def replace_file(path: Path, data: bytes) -> None:
    """Readers see the old content or the new, never a part. It is not made durable."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Make the names in `folder` durable. Windows has no such call, and does not need one."""
    if sys.platform != "win32":
        with contextlib.ExitStack() as stack:
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            sync(descriptor)
