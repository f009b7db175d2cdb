"""Direct reads that the kernel carries out by itself, through Linux's asynchronous I/O.

A reader thread needs the GIL and a core to start each read, and while decoding it has neither. Here the thread that
drives the pools starts all of a layer's reads itself. io_uring would do as well, but containers usually forbid it.
"""

import ctypes
import functools
import itertools
import os
import platform
import struct
import sys
import weakref
from collections.abc import Callable

from pagemoe.pager.buffers import Bytes, aligned_bytes
from pagemoe.pager.extents import ReadPlan

DEPTH = 32  # pages under way. With many more, submitting would block on the device's own queue
BOUNCE_BYTES = 256 << 10  # for each of them
_MOST_REQUESTS = 16  # for one page
_EVENTS = 256
_SYSTEM_CALLS = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}  # io_setup, io_submit, io_getevents
_IOCB, _IOVEC, _EVENT = struct.Struct("QIIHhIQQqQII"), struct.Struct("QQ"), struct.Struct("QQqq")
_PREADV = 7
_WAIT_NANOSECONDS = 50_000_000
# Some filesystems finish a read before `io_submit` returns, which overlaps nothing. Large reads show that.
_TELLING_BYTES, _MOST_BLOCKING = 256 << 10, 16

_tickets = itertools.count()
_spare_contexts: dict[int, list[int]] = {}  # by process. Destroying one takes the kernel tens of milliseconds


class AsyncRead:
    """A page on its way to a slot. Only the thread that drives the pools may ask about it."""

    __slots__ = ("_error", "_queue", "address", "bounce", "failed", "left", "plan", "redo")

    def __init__(
        self, queue: "ReadQueue", plan: ReadPlan, address: int, bounce: int, redo: Callable[[], None] | None
    ) -> None:
        self._queue, self.plan, self.address, self.bounce = queue, plan, address, bounce
        self.redo = redo  # the plain way to read the page. It also keeps the slot's memory alive
        self.left, self.failed = 0, False
        self._error: BaseException | None = None

    def done(self) -> bool:
        if self.left:
            self._queue.collect(wait=False)
        return not self.left

    def wait(self) -> bool:
        """For a short while at most. Says whether the read has ended."""
        if self.left:
            self._queue.collect(wait=True)
        return not self.left

    def exception(self) -> BaseException | None:
        while self.left:
            self._queue.collect(wait=True)
        redo, self.redo = self.redo, None
        if self.failed and redo is not None:
            try:
                redo()  # it recovers from a refused or short read, or names the fault
            except Exception as error:
                self._error = error
        return self._error

    def result(self) -> None:
        if (error := self.exception()) is not None:
            raise error


class ReadQueue:
    """The kernel's queue, for one thread at a time. It takes nothing from the system until its first read."""

    def __init__(self) -> None:
        self.usable = _system_call() is not None and os.environ.get("PAGEMOE_ASYNC_IO") != "0"
        self._context: int | None = None
        self._flying: dict[int, tuple[AsyncRead, int]] = {}  # by ticket, with the bytes that the request must bring
        self._buffers: list[Bytes] = []
        self._free_buffers: list[int] = []
        self._blocking = 0

    def start(self, plan: ReadPlan, address: int, redo: Callable[[], None]) -> AsyncRead | None:
        """Begin to fill the block-aligned slot at `address`. None means that a thread must read this page."""
        if not self.usable or plan.bounced > BOUNCE_BYTES or not 0 < len(plan.requests) <= _MOST_REQUESTS:
            return None
        if not all(request.file.suits_async_io for request in plan.requests):
            return None
        if (self._context is None and not self._set_up()) or (bounce := self._take_buffer()) is None:
            return None
        read = AsyncRead(self, plan, address, bounce, redo)
        tickets = self._describe(read)
        read.left = max(0, self._call(self._submit, self._context, len(tickets), self._pointers, 0, 0))
        if not read.left:
            self._free_buffers.append(bounce)
            return None
        read.failed = read.left < len(tickets)
        for ticket, request in zip(tickets[: read.left], plan.requests, strict=False):
            self._flying[ticket] = read, request.needed
        if plan.nbytes >= _TELLING_BYTES:
            self._blocking = self._blocking + 1 if read.done() else 0
            self.usable = self._blocking < _MOST_BLOCKING
        return read

    def collect(self, *, wait: bool) -> None:
        """Note the requests that have ended. With `wait`, give one a short while to."""
        count = self._call(self._get_events, self._context, wait, _EVENTS, self._events_at, self._timeouts[wait])
        for number in range(count):  # a signal gives -1
            ticket, _, brought, _ = _EVENT.unpack_from(self._events, number * _EVENT.size)
            if ticket in self._flying:  # or it is a leftover of the context's last owner
                read, needed = self._flying.pop(ticket)
                read.failed |= brought < needed
                read.left -= 1
                if not read.left:
                    self._land(read)

    def _land(self, read: AsyncRead) -> None:
        for start, source, size in read.plan.copies:
            ctypes.memmove(read.address + start, read.bounce + source, size)
        self._free_buffers.append(read.bounce)
        read.failed |= any(request.file.has_changed() for request in read.plan.requests)

    def _describe(self, read: AsyncRead) -> list[int]:
        """Write the kernel's description of each request, which it copies when they are submitted."""
        tickets, vector = [], 0
        for number, (file, offset, _, targets) in enumerate(read.plan.requests):
            tickets.append(next(_tickets))
            fields = file.fileno(), self._vectors_at + vector, len(targets), offset
            _IOCB.pack_into(self._blocks, number * _IOCB.size, tickets[-1], 0, 0, _PREADV, 0, *fields, 0, 0, 0)
            for in_slot, start, size in targets:
                _IOVEC.pack_into(self._vectors, vector, (read.address if in_slot else read.bounce) + start, size)
                vector += _IOVEC.size
        return tickets

    def _take_buffer(self) -> int | None:
        if not self._free_buffers and self._flying:
            self.collect(wait=False)
        if self._free_buffers or len(self._buffers) == DEPTH:
            return self._free_buffers.pop() if self._free_buffers else None
        self._buffers.append(aligned_bytes(BOUNCE_BYTES))
        return self._buffers[-1].ctypes.data

    def _set_up(self) -> bool:
        call, spare, context = _system_call(), _spare_contexts.setdefault(os.getpid(), []), ctypes.c_ulong()
        assert call is not None
        set_up, self._submit, self._get_events = _SYSTEM_CALLS[platform.machine()]
        try:
            context.value = spare.pop()
        except IndexError:
            if call(set_up, _EVENTS, ctypes.addressof(context), 0, 0, 0):  # a sandbox, or the system's limit
                self.usable = False
                return False
        weakref.finalize(self, spare.append, context.value)
        self._call, self._context = call, context.value
        self._blocks = ctypes.create_string_buffer(_MOST_REQUESTS * _IOCB.size)
        self._vectors = ctypes.create_string_buffer(_MOST_REQUESTS * 3 * _IOVEC.size)
        self._events = ctypes.create_string_buffer(_EVENTS * _EVENT.size)
        self._vectors_at, self._events_at = ctypes.addressof(self._vectors), ctypes.addressof(self._events)
        blocks = (ctypes.addressof(self._blocks) + number * _IOCB.size for number in range(_MOST_REQUESTS))
        self._constants = (ctypes.c_long * (4 + _MOST_REQUESTS))(0, 0, 0, _WAIT_NANOSECONDS, *blocks)
        start = ctypes.addressof(self._constants)
        self._timeouts, self._pointers = (start, start + 16), start + 32  # two `timespec`s, then the list of blocks
        return True


@functools.cache
def _system_call() -> Callable[..., int] | None:
    """The C library has no wrappers for these calls."""
    if sys.platform != "linux" or platform.machine() not in _SYSTEM_CALLS or sys.maxsize < 2**32:
        return None
    call = ctypes.CDLL(None).syscall
    call.argtypes, call.restype = [ctypes.c_long] * 6, ctypes.c_long
    return call
