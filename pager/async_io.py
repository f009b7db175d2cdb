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
import time
import weakref
from collections.abc import Callable

from pagemoe.pager.buffers import BLOCK, aligned_bytes
from pagemoe.pager.extents import ReadPlan

DEPTH = 64  # pages under way. With many more, submitting would block on the device's own queue
BOUNCE_BYTES = 256 << 10  # for each of them
MOST_REQUESTS = 16  # for one page
_EVENTS = DEPTH * MOST_REQUESTS // 2  # the kernel doubles it
_SYSTEM_CALLS = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}  # io_setup, io_submit, io_getevents
_IOCB, _IOVEC, _EVENT = struct.Struct("QIIHhIQQqQII"), struct.Struct("QQ"), struct.Struct("QQqq")
PREADV = 7
_BLOCKS_AT = BOUNCE_BYTES
_POINTERS_AT = _BLOCKS_AT + MOST_REQUESTS * _IOCB.size
_VECTORS_AT = _POINTERS_AT + MOST_REQUESTS * 8  # at most three for each request
SPIN_SECONDS, WAIT_SECONDS = 0.005, 0.05
# Some filesystems finish a read before `io_submit` returns, which overlaps nothing. Large reads show that.
_TELLING_BYTES, _MOST_BLOCKING = 256 << 10, 16

_tickets = itertools.count()
_spare_contexts: dict[int, list[int]] = {}  # by process. Destroying one takes the kernel tens of milliseconds


def is_async(plan: ReadPlan) -> bool:
    """Whether the kernel can carry out this plan by itself."""
    fits = plan.bounced <= BOUNCE_BYTES and 0 < len(plan.requests) <= MOST_REQUESTS
    return fits and all(request.file.suits_async_io for request in plan.requests)


class AsyncRead:
    """A page on its way to a slot. Only the thread that drives the pools may ask about it.

    Asking about a read that is being held back sends it.
    """

    __slots__ = ("_error", "_queue", "address", "failed", "left", "plan", "redo", "scratch", "tickets")

    def __init__(
        self, queue: "ReadQueue", plan: ReadPlan, address: int, scratch: "_Scratch", redo: Callable[[], None]
    ) -> None:
        self._queue, self.plan, self.address, self.scratch = queue, plan, address, scratch
        self.redo: Callable[[], None] | None = redo  # the plain way to read the page. It keeps the slot's memory alive
        self.tickets = [next(_tickets) for _ in plan.requests]
        self.left, self.failed = len(plan.requests), False
        self._error: BaseException | None = None

    def done(self) -> bool:
        return not self.left or self._queue.await_read(self, 0.0)

    def wait(self) -> bool:
        """For a short while at most. Says whether the read has ended."""
        return not self.left or self._queue.await_read(self, WAIT_SECONDS)

    def exception(self) -> BaseException | None:
        while not self.wait():
            pass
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


class _Scratch:
    """One read's bounce buffer, and after it the kernel's description of its requests."""

    def __init__(self) -> None:
        self._memory = aligned_bytes(BOUNCE_BYTES + BLOCK)
        self.address = self._memory.ctypes.data
        self.pointers = self.address + _POINTERS_AT
        blocks = (self.address + _BLOCKS_AT + number * _IOCB.size for number in range(MOST_REQUESTS))
        self._view = self._memory.data
        struct.pack_into(f"{MOST_REQUESTS}Q", self._view, _POINTERS_AT, *blocks)

    def describe(self, read: AsyncRead) -> None:
        block, vector = _BLOCKS_AT, _VECTORS_AT
        for ticket, (file, offset, _, targets) in zip(read.tickets, read.plan.requests, strict=True):
            fields = file.fileno(), self.address + vector, len(targets), offset
            _IOCB.pack_into(self._view, block, ticket, 0, 0, PREADV, 0, *fields, 0, 0, 0)
            block += _IOCB.size
            for in_slot, start, size in targets:
                _IOVEC.pack_into(self._view, vector, (read.address if in_slot else self.address) + start, size)
                vector += _IOVEC.size


class ReadQueue:
    """The kernel's queue, for one thread at a time. It takes nothing from the system until its first read.

    A disk shares its time among all the reads that it has, and some report none until all have ended. So a guess is
    made ready but held back, and sent the moment that the disk is seen to be idle.
    """

    def __init__(self) -> None:
        self.usable = _system_call() is not None and os.environ.get("PAGEMOE_ASYNC_IO") != "0"
        self.spins = False  # whether a core can be spared to wait awake. Waking one can take half as long as a read
        self.held: dict[AsyncRead, None] = {}  # in order
        self._context: int | None = None
        self._flying: dict[int, tuple[AsyncRead, int]] = {}  # by ticket, with the bytes that the request must bring
        self._free: list[_Scratch] = []
        self._made = self._blocking = 0

    def open(self) -> bool:
        """Whether the system offers such reads, and they have proved worth it."""
        return self.usable and (self._context is not None or self._set_up())

    def lend(self) -> tuple[tuple[int, int, int], list[int]]:
        """End every read, so that compiled code can use an open queue. It must end its own likewise.

        Returns the context with the numbers of `io_submit` and `io_getevents`, and `DEPTH` bounce buffers.
        """
        assert self._context is not None
        while self._flying or self.held:
            self.collect(sleep=True)
        self._free += (_Scratch() for _ in range(self._made, DEPTH))
        self._made = DEPTH
        return (self._context, self._submit, self._get_events), [scratch.address for scratch in self._free]

    def start(self, plan: ReadPlan, address: int, redo: Callable[[], None], *, guess: bool = False) -> AsyncRead | None:
        """Begin to fill the block-aligned slot at `address`. None means that a thread must read this page."""
        if not is_async(plan) or not self.open() or (scratch := self._take_scratch()) is None:
            return None
        read = AsyncRead(self, plan, address, scratch, redo)
        scratch.describe(read)
        if guess:
            self.held[read] = None
            return read
        alone = not self._flying
        self._send(read)
        if alone and plan.nbytes >= _TELLING_BYTES:
            self._blocking = self._blocking + 1 if read.done() else 0
            self.usable = self._blocking < _MOST_BLOCKING
        return read

    def collect(self, *, sleep: bool = False) -> None:
        """Note the requests that have ended, and if none is left, send the reads that were held back."""
        ended = []
        if self._flying:
            count = self._call(self._get_events, self._context, sleep, _EVENTS, self._events_at, self._timeouts[sleep])
            for number in range(count):  # a signal gives -1
                ticket, _, brought, _ = _EVENT.unpack_from(self._events, number * _EVENT.size)
                if ticket in self._flying:  # or it is a leftover of the context's last owner
                    read, needed = self._flying.pop(ticket)
                    read.failed |= brought < needed
                    ended.append(read)
        for read in () if self._flying else list(self.held):
            self._send(read)
        for read in ended:
            read.left -= 1
            if not read.left:
                self._land(read)

    def await_read(self, read: AsyncRead, seconds: float) -> bool:
        if read in self.held:
            self._send(read)
        self.collect()
        if seconds and read.left:
            awake_until = time.perf_counter() + SPIN_SECONDS * self.spins
            while read.left and time.perf_counter() < awake_until:
                self.collect()
            if read.left:
                self.collect(sleep=True)
        return not read.left

    def _send(self, read: AsyncRead) -> None:
        self.held.pop(read, None)
        sent = max(0, self._call(self._submit, self._context, read.left, read.scratch.pointers, 0, 0))
        read.failed, read.left = sent < read.left, sent
        for ticket, request in zip(read.tickets[:sent], read.plan.requests, strict=False):
            self._flying[ticket] = read, request.needed
        if not sent:
            self._free.append(read.scratch)

    def _land(self, read: AsyncRead) -> None:
        for start, source, size in read.plan.copies:
            ctypes.memmove(read.address + start, read.scratch.address + source, size)
        self._free.append(read.scratch)
        read.failed |= any(file.has_changed() for file in {request.file for request in read.plan.requests})

    def _take_scratch(self) -> _Scratch | None:
        if not self._free and self._made == DEPTH:
            self.collect()
        if self._free or self._made == DEPTH:
            return self._free.pop() if self._free else None
        self._made += 1
        return _Scratch()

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
        self._events = ctypes.create_string_buffer(_EVENTS * _EVENT.size)
        self._events_at = ctypes.addressof(self._events)
        self._timespecs = (ctypes.c_long * 4)(0, 0, 0, int(WAIT_SECONDS * 1e9))
        self._timeouts = ctypes.addressof(self._timespecs), ctypes.addressof(self._timespecs) + 16
        return True


@functools.cache
def _system_call() -> Callable[..., int] | None:
    """The C library has no wrappers for these calls."""
    if sys.platform != "linux" or platform.machine() not in _SYSTEM_CALLS or sys.maxsize < 2**32:
        return None
    call = ctypes.CDLL(None).syscall
    call.argtypes, call.restype = [ctypes.c_long] * 6, ctypes.c_long
    return call
