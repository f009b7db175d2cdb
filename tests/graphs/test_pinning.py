"""Host memory is pinned in the background, a piece at a time."""

import threading

import pytest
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
