"""Host memory is pinned in the background, a piece at a time."""

import threading
import weakref
from dataclasses import replace

import pytest
import torch
from fake_gpu import FakeGpu
from graph_support import assert_pool_is_sound, build_on, module_passes
from quant_support import run, step, tokens

from pagemoe.pager import pinning
from support import assert_within, load_stock


@pytest.mark.kernels
def test_loading_goes_on_while_later_pieces_are_pinned_and_the_graph_reads_them_all(small, monkeypatch):
    model = build_on(gpu := FakeGpu(), small(), resident=3)
    pool, pin, go = model.pager.cache.weights, gpu.copy_engine.pin, threading.Event()
    monkeypatch.setattr(pinning, "PIECE_BYTES", 5 * pool.slot_bytes + 1)
    monkeypatch.setattr(gpu.copy_engine, "pin", lambda piece: (gpu.pinned and go.wait(60), pin(piece)))
    try:
        with model.pager.cache.in_use(), pool.stream([(0, 1), (1, 4)]) as pages:
            assert len(list(pages)) == 2 and len(gpu.pinned) == 1
    finally:
        go.set()
    with module_passes(model, 1):
        assert_within(run(model, tokens(4), [3, 1])[0], step(load_stock(small()), tokens(4))[0], 2e-5)
    assert [size // pool.slot_bytes for size in gpu.pinned.values()] == [5, 5, 2]
    assert_pool_is_sound(model)
    model.pager.close()
    assert not gpu.pinned


def test_a_new_plan_keeps_the_pinned_frames_and_their_pages(small, monkeypatch):
    model = build_on(gpu := FakeGpu(), small(), resident=3)
    pool, keys = model.pager.cache.weights, [(layer, expert) for layer in range(2) for expert in range(6)]
    monkeypatch.setattr(pinning, "PIECE_BYTES", 5 * pool.slot_bytes)

    def resized(slots, frames):
        pool.allocate(slots, model.device, copy_engine=gpu.copy_engine, frames=frames)
        assert pool.host.pinned.complete() and sum(gpu.pinned.values()) == frames * pool.slot_bytes
        pool.host.table.check()
        return list(gpu.pinned), dict(pool.host.table.slot_of)

    with model.pager.cache.in_use():
        with pool.stream(keys, write=True) as pages:
            for number, page in enumerate(pages):
                page.tensors["down_proj"].fill_(number)
        pieces, held = resized(2, 12)
        assert resized(4, 12) == resized(4, 12) == (pieces, held) and len(held) == 12
        assert pool.counters.bytes_written == 0
        fewer, kept = resized(4, 8)
        assert fewer[0] == pieces[0] and kept == {key: frame for key, frame in held.items() if frame < 5}
        assert resized(1, 11)[0][:2] == fewer
        with pool.stream(keys) as pages:
            assert [page.tensors["down_proj"].unique().tolist() for page in pages] == [[n] for n in range(12)]


@pytest.mark.kernels
def test_graphs_do_not_keep_the_slots_of_an_earlier_plan(small):
    model = build_on(FakeGpu(), small(), resident="100%")
    cache, planner = run(model, tokens(3), [2, 1])[1], model.pager.cache.planner
    slot = weakref.ref(model.pager.cache.weights.slots[0].buffer)
    planner.budget = replace(planner.budget, resident=4)
    planner.invalidate()
    with model.pager.cache.in_use():
        assert slot() is None
    with module_passes(model, 0):
        found = step(model, tokens(4)[:, 3:], cache)[0]
    assert_within(found, step(load_stock(small()), torch.cat([tokens(3), tokens(4)[:, 3:]], 1))[0][:, 3:], 2e-5)
