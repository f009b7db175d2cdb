"""The kernels with which a device pages for itself, against the host's page table."""

import random

import numpy as np
import pytest
import torch
from triton_support import DEVICE, integers, launch

from pagemoe.kernels.triton import paging as cuda_paging
from pagemoe.pager.page_table import HALF_LIFE_TOKENS, PageTable

pytestmark = pytest.mark.kernels


def admit_on_the_host(table, layer, experts, guess):
    """What `Pool` does with its table. Returns the pages that it had to place."""
    missing, pinned = [], []
    for key in table.resident_first((layer, expert) for expert in sorted(set(experts))):
        if key not in table.slot_of:
            table.place(key, table.victim(speculative=guess))
            missing.append(key)
        if guess:
            table.expect(key)
        else:
            table.ref(table.slot_of[key])
            pinned.append(table.slot_of[key])
    return missing, pinned


@pytest.mark.parametrize("slots", [6, 11])
def test_the_device_evicts_just_what_the_page_table_would(slots):
    rng, table, experts, pages = random.Random(slots), PageTable(slots), 5, 15
    owners, places, loads, early = integers([-1] * slots), *(integers([value] * pages) for value in (-1, 0, 0))
    homes, sources = integers(range(1000, 1000 + slots), torch.int64), integers(range(2000, 2015), torch.int64)
    rates, unused = torch.zeros(pages, device=DEVICE), set()
    shape = {"EVICT": True, "CHOICES_PAD": 4, "EXPERTS": experts, "EXPERTS_PAD": 8, "SLOTS_PAD": 16}

    def admit(layer, choices, tokens, guess):
        addresses, moves, tally = integers([0] * 4, torch.int64), integers([0] * 8, torch.int64), integers([0] * 4)
        state, kept = (owners, homes, places, sources, rates, loads, early), 0.5 ** (tokens / HALF_LIFE_TOKENS)
        numbers = len(choices), layer * experts, slots, kept, (1 - kept) / tokens
        given = integers(choices), addresses, moves, tally, *state, *numbers
        launch(cuda_paging.admit_kernel, (1,), *given, GUESS=int(guess), **shape)
        missing, pinned = admit_on_the_host(table, layer, choices, guess)
        assert owners.tolist() == [-1 if key is None else key[0] * experts + key[1] for key in table.key_of]
        assert places.tolist() == [table.slot_of.get(divmod(page, experts), -1) for page in range(pages)]
        expected = [[2000 + layer * experts + key[1], 1000 + table.slot_of[key]] for key in missing]
        assert moves.view(-1, 2)[: tally[1]].tolist() == expected
        wanted = {(layer, expert) for expert in choices}
        if guess:
            unused.update(missing)
        else:
            assert addresses[: len(choices)].tolist() == [1000 + table.slot_of[layer, e] for e in choices]
            assert tally[[0, 2]].tolist() == [len(wanted), len(wanted & unused - set(missing))]
            unused.difference_update(wanted)
        return pinned

    for _ in range(7):
        tokens = rng.choice([1, 2])
        for layer in range(3):
            choices = [expert for _ in range(tokens) for expert in rng.sample(range(experts), 2)]
            table.visit(layer, np.bincount(choices, minlength=experts), tokens)
            pinned = admit(layer, choices, tokens, guess=False)
            if layer < 2:
                admit(layer + 1, rng.choices(range(experts), k=tokens), tokens, guess=True)
            for slot in pinned:
                table.unref(slot)
    np.testing.assert_allclose(rates.cpu(), np.concatenate([table.rates(i, experts) for i in range(3)]), rtol=1e-5)


def test_a_pull_copies_its_pages_and_no_other_byte():
    frames = torch.randint(1, 1 << 30, (3, 1300), dtype=torch.int32, pin_memory=DEVICE == "cuda")
    slots, start = torch.zeros((4, 1300), dtype=torch.int32, device=DEVICE), integers([0], torch.int64)
    launch(cuda_paging.locate_kernel, (1,), frames, start)
    moves = [[int(start) + 5200 * frame, slots[slot].data_ptr()] for frame, slot in ((2, 0), (0, 2), (1, 3))]
    launch(cuda_paging.pull_kernel, (4,), integers(moves, torch.int64), integers([3, 2, 0, 0]), WORDS=1300, BLOCK=512)
    assert torch.equal(slots.cpu(), torch.stack([frames[2], 0 * frames[0], frames[0], 0 * frames[0]]))
