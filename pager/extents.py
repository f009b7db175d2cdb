"""Turning a page's byte ranges into the block-aligned requests that direct I/O accepts."""

from collections.abc import Iterable
from typing import NamedTuple

from pagemoe.pager.buffers import BLOCK, round_up
from pagemoe.pager.files import DataFile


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


def plan_read(extents: Iterable[Extent]) -> ReadPlan:
    requests, copies, bounced, total = [], [], 0, 0
    for file, offset, start, nbytes in joined(extents):
        head, tail = -offset % BLOCK, (offset + nbytes) % BLOCK
        in_place = (start - offset) % BLOCK == 0 and nbytes >= head + BLOCK
        pieces = [(False, head), (True, nbytes - head - tail), (False, tail)] if in_place else [(False, nbytes)]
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
