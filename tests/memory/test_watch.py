"""A process that outgrows its budget gives back heap, then slots, and then says so."""

import warnings
from unittest import mock

import pytest
import torch

import pagemoe
from pagemoe.memory import heap, watch
from pagemoe.memory.plan import WINDOW
from pagemoe.units import GIB
from support import assert_same_bits, token_batch


@pytest.fixture
def process(monkeypatch):
    """`over` is how far its memory is past the budget, and `holes` how much of that a trim frees."""
    state = mock.Mock(over=-GIB, holes=0, limit=0)

    def trim(_):
        state.over, state.holes = state.over - state.holes, 0

    for module in (heap, watch):
        monkeypatch.setattr(module, "resident_bytes", lambda: state.limit + state.over)
    monkeypatch.setattr(heap, "_malloc_trim", lambda: trim)
    monkeypatch.setattr(watch, "_SECONDS_APART", -1)
    monkeypatch.setattr(watch, "_MARGIN", 0)
    return state


def build(folder, process, **options):
    model = pagemoe.build_paged(folder, "cpu", host_memory=4 * GIB, **options)
    process.limit = 4 * GIB + model.pager.cache.planner._watch.foreign
    return model


@torch.no_grad()
def test_heap_goes_first_and_then_slots_with_the_same_logits(tiny, process):
    model, ids = build(tiny, process), token_batch()["input_ids"]
    expected, size = model(ids).logits, model.pager.cache.weights.slot_bytes
    with warnings.catch_warnings(action="error"):
        for over, holes, slots in ((5 * size, 5 * size, 16), (5 * size, 2 * size, 13), (0, 0, 13), (1, 0, 12)):
            process.over, process.holes = over, holes
            assert_same_bits(model(ids).logits, expected)
            assert model.pager.stats().slots == len(model.pager.cache.weights.slots) == slots


@pytest.mark.parametrize(("resident", "slots"), [(None, WINDOW), (9, 9)])
@torch.no_grad()
def test_what_slots_cannot_cover_is_reported_once(tiny, process, resident, slots):
    model, process.over = build(tiny, process, resident=resident), GIB
    with pytest.warns(UserWarning, match="holds 5.* GiB, over its memory budget of 4.* GiB") as caught:
        for _ in range(3):
            model(token_batch()["input_ids"])
    assert (len(caught), model.pager.stats().slots) == (1, slots)


def test_training_keeps_its_bits_when_pools_shrink_between_micro_batches(tiny, process):
    states = []
    for over in (-GIB, 1):
        model, process.over = build(tiny, process).train(), -GIB
        optimizer = pagemoe.PagedAdamW(model, lr=0.01)
        for seed in range(4):
            model(**token_batch(seed)).loss.backward()
            process.over = over * model.pager.cache.planner.plan.spare_bytes // 2
            if seed % 2:
                optimizer.step()
                optimizer.zero_grad()
        states.append(model.state_dict())
    assert len(model.pager.cache.gradients.pool.slots) == WINDOW
    assert_same_bits(*states)
