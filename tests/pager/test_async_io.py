"""Pages that the kernel reads by itself hold the file's bytes, whatever their ranges and whatever goes wrong."""

import os
import random

import pytest
import torch

from pagemoe.pager import async_io
from pagemoe.pager.async_io import AsyncRead, ReadQueue
from pagemoe.pager.buffers import BLOCK, aligned_bytes
from pagemoe.pager.disk_tier import LayerPages
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.extents import Extent, plan_read
from pagemoe.pager.files import DataFile
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import PageLayout
from pagemoe.pager.origins import Assembly, StoredPage
from pagemoe.pager.pool import Pool, Stream
from pagemoe.pager.reader import StoredTensor
from pagemoe.pager.workers import Workers

SIZE, COUNT, START = 70 * BLOCK + 24, 2 * async_io.DEPTH, 136
DATA = random.Random(0).randbytes(START + SIZE + COUNT * BLOCK)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    file, slot = DataFile.open(tmp_path / "data"), aligned_bytes(BLOCK)
    if not ReadQueue().start(plan_read([Extent(file, 0, 0, BLOCK)]), slot.ctypes.data, lambda: slot):
        pytest.skip("needs Linux's asynchronous I/O, and direct I/O in the temporary folder")
    return file


@pytest.fixture
def pool(file, tmp_path, monkeypatch):
    """Page `n` is the `SIZE` bytes from `START + n * BLOCK`, so the last one ends the file short of a block."""

    def origin(expert):
        return StoredPage({"a": Assembly((StoredTensor(file, "a", (SIZE,), torch.uint8, START + expert * BLOCK),))})

    monkeypatch.setattr(async_io, "_MOST_BLOCKING", 10**9)  # a busy machine may end a read before we look
    pool = Pool(workers := Workers(), lambda: tmp_path)
    pool.define(0, LayerPages(PageLayout({"a": Spec((SIZE,), torch.uint8)}, {"a": START}), COUNT + 1, origin))
    pool.allocate(COUNT + 1, torch.device("cpu"))
    yield pool
    pool.close()
    workers.close()


def assert_reads(pool, experts):
    with pool.stream([(0, expert) for expert in experts]) as pages:
        for (_, expert), tensors, _ in pages:
            assert tensors["a"].numpy().tobytes() == DATA[START + expert * BLOCK :][:SIZE]


def never():
    raise AssertionError("the read had to be done again")


@pytest.mark.parametrize("seed", range(20))
def test_random_ranges_fill_their_places_and_nothing_else(file, seed):
    rng, extents, end = random.Random(seed), [], 0
    for _ in range(rng.randint(1, 6)):
        size = rng.choice([1, BLOCK, 2 * BLOCK, rng.randrange(1, 8 * BLOCK)])
        follows = extents[-1].offset + extents[-1].nbytes if extents else 0
        offset = min(rng.choice([follows, 3 * BLOCK, len(DATA), rng.randrange(len(DATA))]), len(DATA) - size)
        start = end + rng.choice([0, 5, (offset - end) % BLOCK, (offset - end) % BLOCK])
        extents.append(Extent(file, offset, start, size))
        end = start + size
    slot, expected = aligned_bytes(end + BLOCK), bytearray(b"\xab" * (end + BLOCK))
    slot[:] = 0xAB
    for _, offset, start, size in extents:
        expected[start : start + size] = DATA[offset : offset + size]
    ReadQueue().start(plan_read(extents), slot.ctypes.data, never).result()
    assert slot.tobytes() == expected


def test_decoding_needs_no_thread_and_more_reads_than_the_queue_holds_still_arrive(pool, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Workers, "submit", never)
        assert_reads(pool, [COUNT, 3, 5])
    assert pool.counters.bytes_read == 3 * SIZE
    monkeypatch.setattr(async_io, "DEPTH", 3)
    assert_reads(pool, range(COUNT))


def test_a_slot_is_not_given_away_while_a_guess_is_landing_in_it(pool):
    pool.allocate(1, torch.device("cpu"))
    for expert in range(0, 20, 2):
        pool.prefetch([(0, expert)])
        assert isinstance(pool.slots[0].job, AsyncRead)
        assert_reads(pool, [expert + 1])


@pytest.mark.parametrize("refused", ["set-up", "submit", "transfer"])
def test_threads_take_over_what_the_kernel_refuses(pool, monkeypatch, refused):
    real, (set_up, submit, _) = async_io._system_call(), async_io._SYSTEM_CALLS[os.uname().machine]
    number = {"set-up": set_up, "submit": submit}.get(refused)
    monkeypatch.setattr(async_io, "_spare_contexts", {})
    monkeypatch.setattr(async_io, "_system_call", lambda: lambda *words: -1 if words[0] == number else real(*words))
    if refused == "transfer":  # the kernel fails a misaligned request, as some filesystems fail all
        monkeypatch.setattr(pool.slots[0], "address", pool.slots[0].address + 1)
    assert_reads(pool, [4, 9])


def test_a_filesystem_that_reads_before_it_returns_is_left_to_threads(pool, monkeypatch):
    monkeypatch.setattr(async_io, "_MOST_BLOCKING", 2)
    monkeypatch.setattr(AsyncRead, "done", lambda read: read.exception() is None)
    with Stream(pool, [(0, expert) for expert in range(3)]):
        assert [isinstance(slot.job, AsyncRead) for slot in pool.slots[:3]] == [True, True, False]
    assert_reads(pool, range(3))


def test_guesses_wait_for_the_reads_that_are_needed_unless_they_are_needed_themselves(pool, monkeypatch):
    real, (_, submit, get_events), sent = async_io._system_call(), async_io._SYSTEM_CALLS[os.uname().machine], []
    slow = [True]

    def call(number, *words):
        sent.extend([number] * (number == submit))
        return 0 if number == get_events and slow else real(number, *words)

    monkeypatch.setattr(async_io, "_system_call", lambda: call)
    with Stream(pool, [(0, 0)]) as stream:
        pool.prefetch([(0, 1), (0, 2), (0, 3)])
        assert len(sent) == 1 and pool.keep_reading()
        with Stream(pool, [(0, 2)]) as other:
            assert (other.arrived([(0, 2)]), len(sent)) == ([], 2)
            slow.clear()
            other.wait((0, 2))
        stream.wait((0, 0))
    assert len(sent) == 4 and not pool.keep_reading()
    assert_reads(pool, range(4))


@pytest.mark.parametrize(("change", "named"), [("cut", "is truncated"), ("overwritten", "changed while it was in use")])
def test_a_file_that_changes_is_named(pool, file, change, named):
    assert_reads(pool, [0])
    file.path.write_bytes(DATA[: 9 * BLOCK] if change == "cut" else DATA[::-1])
    os.utime(file.path, ns=(1, 1))  # the clock may not have ticked since the file was made
    with pytest.raises(PagemoeError, match=f"data {named}"):
        assert_reads(pool, [1])
