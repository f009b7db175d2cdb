"""Reads give the file's bytes whatever the alignment, and whatever the filesystem refuses."""

import errno
import os
import random
import sys

import numpy as np
import pytest

from pagemoe.pager import files
from pagemoe.pager.buffers import BLOCK, aligned_bytes
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.files import STAGING_BYTES, DataFile

linux = pytest.mark.skipif(sys.platform != "linux", reason="direct I/O is used on Linux only")
DATA = random.Random(0).randbytes(STAGING_BYTES + 5 * BLOCK + 77)
RANGES = {  # offset in the file, size, and offset of the target from a block boundary
    "aligned": (BLOCK, 3 * BLOCK, 0),
    "small": (5, 100, 0),
    "empty": (5, 0, 0),
    "larger than staging": (9, STAGING_BYTES + BLOCK, 0),
    "in phase": (BLOCK + 24, 70 * BLOCK + 10, 24),
    "in phase with a whole first block": (BLOCK, 3 * BLOCK + 10, 0),
    "in phase with a whole last block": (24, 4 * BLOCK - 24, 24),
    "in phase to the end of the file": (24, len(DATA) - 24, 24),
    "out of phase to the end of the file": (len(DATA) - 3 * BLOCK, 3 * BLOCK, 8),
}
every_range = pytest.mark.parametrize("span", RANGES.values(), ids=RANGES)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    return tmp_path / "data"


def assert_reads(file, offset, size, phase):
    memory = aligned_bytes(size + 3 * BLOCK)
    memory[:] = 0xAB
    start = BLOCK + phase
    file.read_into(memory[start : start + size], offset)
    assert memory.tobytes() == b"\xab" * start + DATA[offset : offset + size] + b"\xab" * (2 * BLOCK - phase)


def open_direct(path):
    file = DataFile.open(path)
    file.direct = True  # takes the direct paths even where the filesystem has none
    return file


@pytest.mark.parametrize(("count", "width"), [(3, 5), (2750, 1530), (1, STAGING_BYTES + 1)])
def test_rows_that_lie_apart_are_filled_up_to_the_end_of_the_file(path, count, width):
    pairs = np.zeros((count, 2, width), np.uint8)
    open_direct(path).read_rows_into(pairs[:, 1], len(DATA) - count * width)
    assert pairs[:, 1].tobytes() == DATA[-count * width :] and not pairs[:, 0].any()


@linux
@every_range
def test_direct_reads_fill_the_target_and_nothing_else_without_falling_back(path, monkeypatch, span):
    real = os.preadv

    def strict(descriptor, buffers, offset):
        addresses = [np.frombuffer(buffer, "u1").ctypes.data for buffer in buffers if len(buffer)]
        assert all(value % BLOCK == 0 for value in (offset, *map(len, buffers), *addresses))
        return real(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", strict)
    file = open_direct(path)
    assert_reads(file, *span)
    assert file.direct


@linux
@every_range
def test_direct_io_refused_at_open(path, monkeypatch, span):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr("fcntl.fcntl", refuse)
    file = DataFile.open(path)
    assert not file.direct
    assert_reads(file, *span)


@linux
@every_range
def test_direct_io_refused_at_read(path, monkeypatch, span):
    file, real = open_direct(path), os.preadv

    def refuse(*args):
        if file.direct:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(*args)

    monkeypatch.setattr(os, "preadv", refuse)
    assert_reads(file, *span)


@linux
@every_range
@pytest.mark.parametrize("most", [BLOCK, 3001])
def test_short_reads_are_continued(path, monkeypatch, span, most):
    def short(descriptor, buffers, offset):
        buffer = next(buffer for buffer in buffers if len(buffer))
        part = DATA[offset : offset + min(most, len(buffer))]
        buffer[: len(part)] = part
        return len(part)

    monkeypatch.setattr(os, "preadv", short)
    assert_reads(open_direct(path), *span)


@every_range
def test_systems_without_positional_reads_seek(path, monkeypatch, span):
    monkeypatch.delattr(os, "preadv", raising=False)
    assert_reads(DataFile(os.open(path, os.O_RDONLY | files._BINARY), path, direct=False), *span)


@pytest.mark.parametrize("phase", [0, 24])
def test_a_file_cut_short_while_open_is_named(path, phase):
    file = DataFile.open(path)
    os.truncate(path, 5 * BLOCK + 3)
    with pytest.raises(PagemoeError, match="data is truncated"):
        assert_reads(file, 24, 9 * BLOCK, phase)


@linux
def test_a_disk_error_names_the_file(path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "preadv", fail)
    with pytest.raises(OSError, match=r"Input/output error.*data"):
        assert_reads(open_direct(path), *RANGES["in phase"])


@linux
def test_short_writes_are_continued_and_scratch_has_no_name(tmp_path, monkeypatch):
    real = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, offset: real(descriptor, data[:1000], offset))
    file, data = DataFile.scratch(tmp_path, direct=True), aligned_bytes(2 * BLOCK)
    data[:] = list(DATA[: 2 * BLOCK])
    file.write(data, BLOCK)
    assert file.read(BLOCK, 2 * BLOCK) == DATA[: 2 * BLOCK]
    assert not list(tmp_path.iterdir())
