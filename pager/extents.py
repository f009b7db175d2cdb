"""Turning a page's byte ranges into the block-aligned requests that direct I/O accepts."""

from collections.abc import Iterable
from typing import NamedTuple

from pagemoe.pager.buffers import BLOCK, round_up
from pagemoe.pager.files import DataFile

_WORTH_A_REQUEST = 1 << 20


class Extent(NamedTuple):
    """Bytes that a slot holds just as a file does."""

    file: DataFile
    offset: int  # in the file
    start: int  # in the slot
    nbytes: int


class Request(NamedTuple):
    """One positional read, scattered over `targets`: whether each lies in the slot, where it starts, and its size."""

    file: DataFile
    offset: int
    needed: int  # the last block of a file may come back short
    targets: tuple[tuple[bool, int, int], ...]


class ReadPlan(NamedTuple):
    """Whole blocks land in the slot if they lie alike there and in the file. The rest lands in a bounce buffer."""

    requests: tuple[Request, ...]
    copies: tuple[tuple[int, int, int], ...]  # to the slot, from the bounce buffer, so many bytes
    bounced: int  # the size of that buffer
    nbytes: int


def joined(extents: Iterable[Extent]) -> list[Extent]:
    """Neighbours in both the file and the slot become one."""
    found: list[Extent] = []
    for extent in extents:
        last = found[-1] if found else None
        if last and extent[:3] == (last.file, last.offset + last.nbytes, last.start + last.nbytes):
            found[-1] = last._replace(nbytes=last.nbytes + extent.nbytes)
        elif extent.nbytes:
            found.append(extent)
    return found


def _cut(extent: Extent, head: int) -> list[Extent]:
    file, offset, start, nbytes = extent
    first = round_up(offset + head - start, BLOCK) - offset
    if min(first, nbytes - first) < _WORTH_A_REQUEST:
        return [extent]
    return [Extent(file, offset, start, first), Extent(file, offset + first, start + first, nbytes - first)]


def plan_read(extents: Iterable[Extent], head: int = 0) -> ReadPlan:
    """The slot's first `head` bytes can be used alone, so a long request is cut after them."""
    requests, copies, bounced, total = [], [], 0, 0
    for file, offset, start, nbytes in (part for extent in joined(extents) for part in _cut(extent, head)):
        lead, tail = -offset % BLOCK, (offset + nbytes) % BLOCK
        in_place = (start - offset) % BLOCK == 0 and nbytes >= lead + BLOCK
        pieces = [(False, lead), (True, nbytes - lead - tail), (False, tail)] if in_place else [(False, nbytes)]
        targets, done = [], 0
        for in_slot, size in pieces:
            if in_slot:
                targets.append((True, start + done, size))
            elif size:
                skip = (offset + done) % BLOCK
                targets.append((False, bounced, round_up(skip + size, BLOCK)))
                copies.append((start + done, bounced + skip, size))
                bounced += targets[-1][2]
            done += size
        requests.append(Request(file, offset - offset % BLOCK, offset % BLOCK + nbytes, tuple(targets)))
        total += nbytes
    return ReadPlan(tuple(requests), tuple(copies), bounced, total)
