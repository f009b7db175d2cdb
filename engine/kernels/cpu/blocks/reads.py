"""Evicting and reading pages in compiled code, on the tables of a `pager.loan.Loan`. Only Linux has the calls."""

import numpy as np
from numba import njit, types

from pagemoe.kernels.cpu.native import keep_alive
from pagemoe.kernels.cpu.products import OPTIONS
from pagemoe.pager import loan
from pagemoe.pager.async_io import MOST_REQUESTS, PREADV, WAIT_SECONDS
from pagemoe.pager.loan import HEAD_LEFT, LEFT, NONE, PAGE, PINS, Tables

_syscall = types.ExternalFunction("syscall", types.int64(*[types.int64] * 6))
_clock_gettime = types.ExternalFunction("clock_gettime", types.int32(types.int32, types.int64))
_memmove = types.ExternalFunction("memmove", types.int64(*[types.int64] * 3))
_MONOTONIC = 1
_IOCB_WORDS, _EVENTS = 8, 64


@njit(**OPTIONS)
def nanoseconds() -> int:
    now = np.empty(2, np.int64)
    _clock_gettime(_MONOTONIC, np.int64(now.ctypes.data))
    return now[0] * 1_000_000_000 + now[1]


@njit(**OPTIONS)
def start(tables: Tables, page: int, below: float) -> int:
    """Begin to read a page into the slot of least worth, if that is `below` this. Returns the slot, or NONE."""
    slots, slot, read = tables.slots, NONE, 0
    while read < len(tables.reads) and tables.reads[read, loan.SLOT] != NONE:
        read += 1
    for other in range(len(slots)):
        if tables.worth[other] < below and not slots[other, PINS] and not slots[other, LEFT]:
            slot, below = other, tables.worth[other]
    if slot == NONE or read == len(tables.reads):
        return NONE
    if slots[slot, PAGE] != NONE:
        tables.slot_of[slots[slot, PAGE]] = NONE
    slots[slot, PAGE], slots[slot, loan.GUESSED], slots[slot, loan.SPOILT] = page, 0, 0
    tables.slot_of[page], tables.worth[slot] = slot, tables.rates[page]

    count, words = tables.sizes[page, 0], tables.words
    blocks = np.empty((count, _IOCB_WORDS + 2 * loan.MOST_TARGETS), np.int64)  # `struct iocb`, then its `struct iovec`s
    pointers = np.empty(count, np.int64)
    for number in range(count):
        request, block = tables.requests[number, page], blocks[number]
        pointers[number] = block.ctypes.data
        block[0] = -1 - (read * MOST_REQUESTS + number)  # no ticket of `ReadQueue` is negative
        block[1], block[2], block[3] = 0, PREADV | request[loan.FILE] << 32, pointers[number] + 8 * _IOCB_WORDS
        block[4], block[5], block[6], block[7] = request[loan.TARGET_COUNT], request[loan.OFFSET], 0, 0
        for n in range(request[loan.TARGET_COUNT]):
            target = request[loan.TARGETS + n * loan.TARGET_FIELDS :]
            base = slots[slot, loan.ADDRESS] if target[loan.IN_SLOT] else tables.reads[read, loan.BOUNCE]
            block[_IOCB_WORDS + 2 * n], block[_IOCB_WORDS + 2 * n + 1] = base + target[loan.START], target[loan.SIZE]
    sent = _syscall(words[loan.SUBMIT], words[loan.CONTEXT], count, np.int64(pointers.ctypes.data), 0, 0)
    keep_alive(blocks)
    keep_alive(pointers)
    for number in range(sent):
        tables.reads[read, loan.SLOT] = slot
        slots[slot, LEFT] += 1
        slots[slot, HEAD_LEFT] += tables.requests[number, page, loan.IN_HEAD]
    if sent < count:
        words[loan.FAILED] = slots[slot, loan.SPOILT] = 1
    words[loan.BYTES] += tables.sizes[page, 1]
    return slot


@njit(**OPTIONS)
def collect(tables: Tables, least: int) -> None:
    """Note the requests that have ended, after sleeping a short while at most for `least` of them."""
    slots, words, events = tables.slots, tables.words, np.empty((_EVENTS + 1, 4), np.int64)
    timeout = events[_EVENTS]
    timeout[0], timeout[1] = 0, int(WAIT_SECONDS * 1e9) * least
    places = np.int64(events.ctypes.data), np.int64(timeout.ctypes.data)
    for event in range(_syscall(words[loan.GET_EVENTS], words[loan.CONTEXT], least, _EVENTS, places[0], places[1])):
        if events[event, 0] >= 0:  # a leftover of the context's last owner
            continue
        read, number = divmod(-1 - events[event, 0], MOST_REQUESTS)
        slot, bounce = tables.reads[read, loan.SLOT], tables.reads[read, loan.BOUNCE]
        request, address = tables.requests[number, slots[slot, PAGE]], slots[slot, loan.ADDRESS]
        if events[event, 2] < request[loan.NEEDED]:
            words[loan.FAILED] = slots[slot, loan.SPOILT] = 1
        for n in range(request[loan.TARGET_COUNT]):
            target = request[loan.TARGETS + n * loan.TARGET_FIELDS :]
            _memmove(address + target[loan.COPY_TO], bounce + target[loan.COPY_FROM], target[loan.COPY_SIZE])
        slots[slot, HEAD_LEFT] -= request[loan.IN_HEAD]
        slots[slot, LEFT] -= 1
        if not slots[slot, LEFT]:
            tables.reads[read, loan.SLOT] = NONE
    keep_alive(events)


@njit(**OPTIONS)
def finish(tables: Tables) -> None:
    for read in range(len(tables.reads)):
        while tables.reads[read, loan.SLOT] != NONE:
            collect(tables, np.int64(1))
