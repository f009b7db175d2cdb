"""The page table and its eviction policy."""

import functools
import random

import pytest

from pagemoe.pager.page_table import PageTable


@pytest.mark.parametrize("seed", range(5))
def test_random_operations_agree_with_a_plain_model(seed):
    rng, table = random.Random(seed), PageTable(5)
    held, pins = {}, []
    for _ in range(1500):
        key, action = (rng.randrange(3), rng.randrange(4)), rng.randrange(7)
        if action <= 1 and key not in held.values():
            slot, available = table.victim(), set(range(5)) - set(pins)
            assert slot in (available - set(held) or available or {None})
            if slot is not None:
                table.place(key, slot)
                held[slot] = key
        elif action == 2 and held:
            pins.append(rng.choice(sorted(held)))
            table.ref(pins[-1])
        elif action == 3 and pins:
            table.unref(pins.pop(rng.randrange(len(pins))))
        elif action == 4:
            table.drop(key)
            held = {slot: other for slot, other in held.items() if other != key}
        elif action == 5:
            table.visit(key[0], [rng.randrange(4) for _ in range(4)], 3)
        elif key in held.values():
            table.expect(key)
        table.check()
        assert table.slot_of == {other: slot for slot, other in held.items()}


def test_an_expected_page_yields_to_a_demand_but_not_to_another_guess():
    table = PageTable(1)
    table.place((0, 0), 0)
    table.expect((0, 0))
    assert (table.victim(speculative=True), table.victim()) == (None, 0)
    table.visit(0, [1], 1)
    assert table.victim(speculative=True) == 0


def test_eviction_beats_lru_when_layers_are_visited_in_a_cycle():
    rng, table, hits = random.Random(0), PageTable(8), 0
    lru = functools.lru_cache(8)(lambda key: None)
    for step in range(1200):
        layer, expert = step % 12, rng.choices(range(8), [16, 4, 2, 1, 1, 1, 1, 1])[0]
        table.visit(layer, [int(e == expert) for e in range(8)], 1)
        lru((layer, expert))
        if (layer, expert) in table.slot_of:
            hits += 1
        else:
            table.place((layer, expert), table.victim())
    assert lru.cache_info().hits == 0
    assert hits > 300
