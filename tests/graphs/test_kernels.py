"""Each decoding kernel against float64 or plain Python, on a GPU or else under Triton's interpreter."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton.language as tl
from interpreter import interpreting
from kernel_cases import CASES, DENSE, case, exact_weights

from pagemoe.kernels.matrix import Matrix
from pagemoe.kernels.triton import layer as cuda_layer
from pagemoe.kernels.triton import paging as cuda_paging
from pagemoe.kernels.triton import products as cuda
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import PageLayout
from pagemoe.pager.page_table import HALF_LIFE_TOKENS, PageTable

pytestmark = pytest.mark.kernels
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def launch(kernel, grid, *arguments, **constants):
    if DEVICE == "cuda":
        kernel[grid](*arguments, **constants)
        return
    with interpreting() as run:
        run(kernel, grid, *arguments, **constants)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def unwritten(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


def integers(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def assert_near(found, expected, rounding=0.0):
    """Within a few fp32 roundings of the largest value, and the rounding of `found`'s own dtype."""
    allowed = (2e-6 + rounding) * expected.abs().max() + torch.finfo(found.dtype).eps / 2 * expected.abs()
    assert found.shape == expected.shape and ((found.double() - expected).abs() <= allowed).all()


def rms_norm(x, gain, epsilon):
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gain.double()


@pytest.mark.parametrize(("terms", "dtype"), [(0, torch.float32), (1, torch.bfloat16), (3, torch.float16)])
def test_the_residual_and_the_norms(terms, dtype):
    hidden, update, gains = normal(2, 45), normal(2, max(terms, 1), 45), normal(2, 45, dtype=dtype)
    weights, normed = normal(2, terms) if terms == 3 else None, unwritten(2, 2, 45, dtype=dtype)
    rows = update.double()[:, :terms] * (1 if weights is None else weights.double()[..., None])
    expected = hidden.double() + 0.25 * rows.sum(1)
    norms = gains[0], normed[0], gains[1] if terms == 1 else None, normed[1]
    ends = hidden, (summed := unwritten(2, 45)), update, weights
    launch(cuda_layer.add_norm_kernel, (2,), *ends, *norms, 0.25, 0.125, TERMS=terms, WIDTH=45, PAD=64)
    assert_near(summed, expected)
    assert_near(normed[0], rms_norm(expected, gains[0], 0.125))
    if terms == 1:
        assert_near(normed[1], rms_norm(expected, gains[1], 0.125))
    else:
        assert normed[1].isnan().all()


def caches_of(shapes, heads, size, dtype):
    """A store for each (length, first, capacity), with NaN wherever a step must not look, and their table."""
    stores = [unwritten(4, heads, capacity, size, dtype=dtype) for _, _, capacity in shapes]
    for store, (length, first, _) in zip(stores, shapes, strict=True):
        store[2:, :, first:length] = normal(2, heads, length - first, size)
    rows = [[*shape, *(part.data_ptr() for part in store)] for shape, store in zip(shapes, stores, strict=True)]
    return stores, integers(rows, torch.int64)


@pytest.mark.parametrize("norm", ["none", "each head", "all heads"])
def test_rotation_and_the_append_to_each_cache(norm):
    shapes, size = [(2, 0, 5), (6, 1, 7)], 16
    stores, table = caches_of(shapes, 3, size, torch.float32)
    before = [store.clone() for store in stores]
    queries, keys, values = normal(2, 6, size), normal(2, 3, size), normal(2, 3, size)
    gains = [{"none": None, "each head": normal(size), "all heads": normal(n * size)}[norm] for n in (6, 3)]
    cos, sin, rotated = normal(2, size), normal(2, size), unwritten(2, 6, size)
    heads = {"HEADS": 6, "HEADS_PAD": 8, "KEY_HEADS": 3, "KEY_HEADS_PAD": 4, "JOINT": norm == "all heads"}
    given = queries, keys, values, *gains, cos, sin, rotated, table, 1, 0.125
    launch(cuda_layer.rotate_kernel, (2,), *given, FIELDS=table.shape[1], SIZE=size, **heads)

    def expected(x, gain):
        x = x.double() if gain is None else rms_norm(x.double().view(2, -1, len(gain)), gain, 0.125).view(x.shape)
        return x * cos[:, None] + torch.cat([-x[..., size // 2 :], x[..., : size // 2]], -1) * sin[:, None]

    assert_near(rotated, expected(queries, gains[0]))
    for row, (store, old, (length, _, _)) in enumerate(zip(stores, before, shapes, strict=True)):
        assert_near(store[2, :, length], expected(keys, gains[1])[row])
        old[2, :, length], old[3, :, length] = store[2, :, length], values[row]
        torch.testing.assert_close(store, old, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "kind"), [(torch.float32, tl.float32), (torch.bfloat16, tl.bfloat16)])
def test_attention_over_caches_of_different_lengths(dtype, kind):
    """The first leaves a split with nothing to do, and the second gives one several blocks."""
    shapes, size = [(2, 0, 3), (76, 3, 90)], 16
    stores, table = caches_of(shapes, 2, size, dtype)
    for store, (length, _, _) in zip(stores, shapes, strict=True):
        store[2:, :, length] = normal(2, 2, size)
    queries, mixed = 3 * normal(2, 6, size), unwritten(2, 6, size)
    splits, precision = (
        (unwritten(12, 2, size), unwritten(12, 2), unwritten(12, 2)),
        "ieee" if kind.is_fp32() else "tf32",
    )
    shape = {
        "FIELDS": table.shape[1],
        "KEY_HEADS": 2,
        "GROUP": 3,
        "GROUP_PAD": 16,
        "SIZE": size,
        "SPLITS": 2,
        "BLOCK": 16,
    }
    launch(cuda_layer.attend_kernel, (2, 2, 2), queries, table, *splits, 1, 0.25, kind, precision, **shape)
    launch(cuda_layer.merge_kernel, (12,), *splits, mixed, SIZE=size, SPLITS=2)
    for row, (store, (length, first, _)) in enumerate(zip(stores, shapes, strict=True)):
        keys, values = store[2:, :, first : length + 1].double().repeat_interleave(3, 1)
        shares = (0.25 * keys @ queries[row, :, :, None].double()).softmax(1)
        assert_near(mixed[row], (shares * values).sum(1), 2**-7 if (DEVICE, precision) == ("cuda", "tf32") else 0)


@pytest.mark.parametrize("renormalise", [False, True])
def test_routing_with_ties_and_nan(renormalise):
    logits = torch.stack([normal(11), torch.zeros(11, device=DEVICE), unwritten(11), 200 * normal(11)])
    choices, weights = integers([[-1] * 3] * 4), unwritten(4, 3)
    shape = {"EXPERTS": 11, "EXPERTS_PAD": 16, "TOP_K": 3, "TOP_K_PAD": 4}
    launch(cuda_layer.route_kernel, (4,), logits, choices, weights, RENORMALISE=renormalise, **shape)
    best = logits.double().softmax(1).topk(3)
    expected = best.values / (best.values.sum(1, keepdim=True) if renormalise else 1)
    assert choices[:3].tolist() == [best.indices[0].tolist(), [0, 1, 2], [0, 1, 2]]
    assert choices[3, 0] == best.indices[3, 0] and len(set(choices[3].tolist()) & set(range(11))) == 3
    assert_near(weights[[0, 1, 3]], expected[[0, 1, 3]])
    assert not weights[2].isfinite().any()


@pytest.mark.parametrize("name", [*DENSE, *CASES])
def test_experts_multiply_from_the_slot_at_each_address(name):
    matrix = case(name, 134, 160)
    parts = {"before": torch.zeros(3), "data": matrix.data} | ({"scales": matrix.scales} if matrix.format else {})
    layout = PageLayout({key: Spec.of(tensor) for key, tensor in parts.items()})
    slots = torch.zeros(2, layout.nbytes, dtype=torch.uint8, device=DEVICE)  # the first holds an expert of zeros
    for key, view in layout.views(slots[1]).items():
        view.copy_(parts[key])
    page = layout.views(torch.empty(layout.nbytes, dtype=torch.uint8, device="meta"))
    known = cuda.describe(Matrix(page["data"], page.get("scales"), matrix.format)) | {"TILE_COLUMNS": 128}
    addresses = integers([slots[1].data_ptr(), 0, slots[0].data_ptr(), slots[1].data_ptr()], torch.int64)
    x, inner, plain = normal(2, 160) / 8, unwritten(4, 67), unwritten(1, 134)
    launch(cuda.expert_kernel, (4, 1), addresses, x, inner, SHARING=2, GATED=True, ROWS=67, TILE_ROWS=128, **known)
    launch(cuda.expert_kernel, (1, 2), addresses, x, plain, SHARING=1, GATED=False, ROWS=134, TILE_ROWS=128, **known)
    product = x.double() @ exact_weights(matrix).to(DEVICE).T
    assert_near(plain, product[:1])
    assert_near(inner[[0, 3]], F.silu(product[:, :67]) * product[:, 67:])
    assert inner[1].isnan().all() and not inner[2].any()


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
