"""The pool against a dict, with slow jobs, failing jobs and a device whose work runs late."""

import errno
import random
import time
from itertools import islice

import pytest
import stand_in
import torch

from pagemoe.pager.copy_engine import CudaCopyEngine
from pagemoe.pager.disk_tier import LayerPages
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.files import DataFile
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import PageLayout
from pagemoe.pager.origins import ComputedPage
from pagemoe.pager.pool import Pool
from pagemoe.pager.workers import Workers

CPU, GPU, COUNT = torch.device("cpu"), torch.device("cuda", 0), 5
KEYS = [(layer, expert) for layer in range(3) for expert in range(COUNT)]


class SlowWorkers(Workers):
    def __init__(self, seed):
        super().__init__()
        self.rng = random.Random(seed)

    def submit(self, work, after, **options):
        delay = self.rng.choice([0, 0, 0, 0.001])
        return super().submit(lambda: (time.sleep(delay), work())[1], after, **options)


def filled(value, broken=()):
    def fill(tensors):
        if value in broken:
            raise OSError(errno.EIO, "Input/output error")
        for tensor in tensors.values():
            tensor.fill_(value)

    return ComputedPage(fill)


def original(key):
    """LayerPages 2 has no origin: its pages exist only once written."""
    return None if key[0] == 2 else 10 * key[0] + key[1]


@pytest.fixture
def make_pool(tmp_path):
    made = []

    def make(seed=0, broken=()):
        workers = SlowWorkers(seed)
        pool = Pool(workers, lambda: tmp_path)
        for layer in range(3):
            layout = PageLayout({"a": Spec((3, 7), torch.float32), "b": Spec((900 * layer + 1,), torch.float32)})
            origin = None if layer == 2 else lambda expert, layer=layer: filled(original((layer, expert)), broken)
            pool.define(layer, LayerPages(layout, COUNT, origin))
        made.append((pool, workers))
        return pool

    yield make
    for pool, workers in made:
        pool.close()
        workers.close()


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.stand_in)])
def device(request):
    return torch.device(request.param)


def link_to(device):
    return None if device.type == "cpu" else CudaCopyEngine(device)


def joined(tensors):
    """On a GPU this only queues a kernel, so a copy that does not wait for that meets the wrong bytes."""
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def read(pool, key):
    with pool.stream([key]) as pages:
        return set(joined(next(pages).tensors).tolist())


def write(pool, key, value):
    with pool.stream([key], write=True) as pages:
        filled(value).fill(next(pages).tensors)


def exercise(pool, device, seed):
    rng, model, seen, wanted = random.Random(seed), {key: original(key) for key in KEYS}, [], []
    copy_engine = link_to(device)

    def resize():
        pool.allocate(rng.choice([1, 2, 3, 7]), device, copy_engine=copy_engine, frames=rng.choice([1, 2, 5, 15]))

    def stream(keys, writing, value):
        with pool.stream(keys, write=writing, window=rng.choice([None, 1, 2])) as pages:
            taken = rng.choice([len(keys), rng.randint(0, len(keys))])
            for key, page in zip(keys[:taken], islice(pages, taken), strict=True):
                assert (page.key, page.fresh) == (key, model[key] is None)
                if not page.fresh:
                    wanted.append((key, {model[key]}))
                    seen.append((page.key, joined(page.tensors)))
                if writing:
                    model[key] = value
                    filled(value).fill(page.tensors)

    resize()
    for step in range(100, 350):
        action, key = rng.random(), rng.choice(KEYS)
        existing = [key for key in rng.sample(KEYS, rng.randint(1, 6)) if model[key] is not None]
        if action < 0.35:
            stream(existing, False, None)
        elif action < 0.65:
            stream(rng.sample(KEYS, rng.randint(1, 6)), True, step)
        elif action < 0.77:
            pool.prefetch(existing)
        elif action < 0.85:
            pool.discard(key)
            model[key] = original(key)
        elif action < 0.9:
            pool.redirect(key, filled(step))
            model[key] = step
        elif action < 0.96:
            pool.visit(key[0], [rng.randrange(3) for _ in range(COUNT)], 2)
        else:
            resize()
        pool.table.check()
    assert [(key, set(values.tolist())) for key, values in seen] == wanted
    assert {key: read(pool, key) if pool.exists(key) else {None} for key in KEYS} == {k: {model[k]} for k in KEYS}


@pytest.mark.parametrize("seed", range(5))
def test_random_use_agrees_with_a_dict(make_pool, seed):
    exercise(make_pool(seed), CPU, seed)


@pytest.mark.stand_in
@pytest.mark.parametrize("seed", range(4))
def test_copies_through_the_host_cache_never_race_compute(make_pool, seed):
    with stand_in.counting() as counts:
        exercise(pool := make_pool(seed), GPU, seed)
    pool.close()
    assert {(copy.pinned, copy.from_main_thread) for copy in counts.transfers} == {(True, False)}
    assert not stand_in.pinned


@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(3))
def test_random_use_on_a_gpu_agrees_with_a_dict(make_pool, seed):
    exercise(make_pool(seed), GPU, seed)


def test_only_dirty_pages_are_written_and_only_once(make_pool, device):
    pool = make_pool()
    pool.allocate(1, device, copy_engine=link_to(device), frames=1)
    write(pool, (0, 0), 99)
    for key in 2 * KEYS[:10]:
        read(pool, key)
    assert pool.counters.bytes_written == pool.layers[0].layout.nbytes


@pytest.mark.stand_in
def test_the_host_cache_spares_the_disk(make_pool):
    pool = make_pool()
    pool.allocate(1, GPU, copy_engine=link_to(GPU), frames=COUNT)
    for key in KEYS[:COUNT]:
        write(pool, key, 50 + key[1])
    assert [read(pool, key) for key in KEYS[:COUNT]] == [{50 + expert} for expert in range(COUNT)]
    assert (pool.counters.bytes_read, pool.counters.bytes_written) == (0, 0)


def test_statistics_tell_hits_from_misses_and_prefetches(make_pool):
    pool = make_pool()
    pool.allocate(4, CPU)
    pool.prefetch([(0, 0), (0, 1)])
    for key in [(0, 0), (0, 0), (0, 2)]:
        read(pool, key)
    found = pool.counters
    assert (found.hits, found.misses, found.prefetched, found.prefetch_hits, found.peak_resident) == (1, 2, 2, 1, 3)


def test_a_failed_read_is_raised_harms_no_other_page_and_can_be_retried(make_pool, device):
    broken = {3}
    pool = make_pool(broken=broken)
    pool.allocate(2, device, copy_engine=link_to(device), frames=3)
    write(pool, (0, 0), 99)
    pool.prefetch([(0, 3)])
    assert [read(pool, (1, expert)) for expert in range(3)] == [{10}, {11}, {12}]
    for attempt in (lambda: read(pool, (0, 3)), lambda: write(pool, (0, 3), 98)):
        with pytest.raises(OSError, match="Input/output"):
            attempt()
    broken.clear()
    assert (read(pool, (0, 3)), read(pool, (0, 0))) == ({3}, {99})


def test_a_page_that_could_not_be_written_is_never_replaced_by_its_stale_copy(make_pool, device, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    pool = make_pool()
    pool.allocate(1, device, copy_engine=link_to(device), frames=1)
    write(pool, (0, 0), 99)
    monkeypatch.setattr(DataFile, "write", full)
    for key in [(0, 1), (0, 0)]:
        with pytest.raises(PagemoeError, match="No space left"):
            read(pool, key)


def test_a_workdir_that_cannot_be_made_loses_no_page(make_pool, device, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EACCES, "Permission denied")

    pool = make_pool()
    pool.allocate(1, device, copy_engine=link_to(device), frames=1)
    write(pool, (0, 0), 99)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Permission"):
        patch.setattr(DataFile, "scratch", refuse)
        read(pool, (0, 1))
    assert (read(pool, (0, 1)), read(pool, (0, 0))) == ({1}, {99})


@pytest.mark.stand_in
def test_the_host_keeps_the_pages_that_the_slots_do_not(make_pool):
    """Page 0 is used twice as often as the others, and so never leaves its slot. They must share the frames."""
    pool = make_pool()
    pool.allocate(2, GPU, copy_engine=link_to(GPU), frames=3)
    for rounds in (30, 5):
        before = pool.counters.misses, dict.fromkeys(pool.host.table.slot_of)
        for expert in rounds * [1, 2, 3]:
            pool.visit(0, [2 * (e == 0) + (e == expert) for e in range(COUNT)], 2)
            assert [read(pool, (0, e)) for e in (0, expert)] == [{0}, {expert}]
    assert pool.counters.misses - before[0] == 15
    assert before[1].keys() == pool.host.table.slot_of.keys() == {(0, 1), (0, 2), (0, 3)}
