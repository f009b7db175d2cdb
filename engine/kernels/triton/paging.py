"""Triton kernels that page without the host: the page table, and the pull from pinned memory.

A page's number is `layer * EXPERTS + expert`, counting only layers with experts.
"""

import triton
import triton.language as tl

# What an admission reports: the distinct pages asked for, those it had to move, and those that a guess had brought.
_WANTED, _MOVED, _FORESEEN = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
TALLY_FIELDS = 4  # rows stay aligned alike, so the kernels are compiled once


@triton.jit(do_not_specialize=["count", "base", "slots"])
def admit_kernel(
    choices: tl.tensor,
    addresses: tl.tensor,
    moves: tl.tensor,
    tally: tl.tensor,
    owners: tl.tensor,
    homes: tl.tensor,
    places: tl.tensor,
    sources: tl.tensor,
    rates: tl.tensor,
    loads: tl.tensor,
    early: tl.tensor,
    count: tl.tensor,
    base: tl.tensor,
    slots: tl.tensor,
    kept: tl.tensor,
    gain: tl.tensor,
    GUESS: tl.constexpr,
    EVICT: tl.constexpr,
    CHOICES_PAD: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_PAD: tl.constexpr,
    SLOTS_PAD: tl.constexpr,
) -> None:
    """Gives a slot to each of `count` choices in the layer whose pages start at `base`, by `PageTable`'s rule.

    For each slot, `owners` has its page or -1, and `homes` its address. For each page, `places` has its slot or -1,
    `sources` its address in pinned memory, `rates` its use rate, `loads` its latest load, and `early` whether a guess
    brought it. `moves` gets a source and a target address for each page that is missing, and `addresses` the slot
    of each choice. A `GUESS` is no use of a page, and spares the pages that the layer before has just been given.
    There must be enough slots. Barriers order what one thread writes and another reads.
    """
    expert, choice = tl.arange(0, EXPERTS_PAD), tl.arange(0, CHOICES_PAD)
    page, real = base + expert, expert < EXPERTS
    chosen = tl.load(choices + choice, choice < count, -1)
    load = tl.sum((chosen[None, :] == expert[:, None]).to(tl.int32), 1)
    missing = (load > 0) & (tl.load(places + page, real, 0) < 0)
    foreseen = (load > 0) & ~missing & (tl.load(early + page, real, 0) != 0)
    total, rate = tl.sum(missing.to(tl.int32), 0), tl.load(rates + page, real, 0.0)
    tl.store(tally + _WANTED, tl.sum((load > 0).to(tl.int32), 0))
    tl.store(tally + _MOVED, total)
    tl.store(tally + _FORESEEN, tl.sum(foreseen.to(tl.int32), 0))
    if EVICT:
        tl.debug_barrier()
        tl.store(loads + page, load, real)
        if GUESS:
            tl.store(early + page, 1, missing)
        else:
            tl.store(early + page, 0, load > 0)
            tl.store(rates + page, rate * kept + load * gain, real)
        tl.debug_barrier()
        if total > 0:
            slot = tl.arange(0, SLOTS_PAD)
            before = tl.load(owners + slot, slot < slots, -1)
            near = (before >= 0) & (before >= base - GUESS * EXPERTS) & (before < base + EXPERTS)
            pinned = (tl.load(loads + before, near, 0) > 0) | (slot >= slots)
            worth = tl.where(pinned, float("inf"), tl.load(rates + before, before >= 0, -1.0))
            after, done = before, total * 0
            while done < total:
                incoming, victim = tl.min(tl.where(missing, expert, EXPERTS_PAD), 0), tl.argmin(worth, 0)
                tl.store(moves + 2 * done, tl.load(sources + base + incoming))
                tl.store(moves + 2 * done + 1, tl.load(homes + victim))
                after = tl.where(slot == victim, base + incoming, after)
                worth = tl.where(slot == victim, float("inf"), worth)
                missing = missing & (expert != incoming)
                done += 1
            tl.debug_barrier()
            tl.store(owners + slot, after, after != before)
            tl.store(places + before, -1, (after != before) & (before >= 0))
            tl.store(places + after, slot, after != before)
        tl.debug_barrier()
    if not GUESS:
        place = tl.load(places + base + chosen, choice < count, 0)
        tl.store(addresses + choice, tl.load(homes + place), choice < count)


@triton.jit
def pull_kernel(moves: tl.tensor, tally: tl.tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Copies the pages of an admission. A few programs share the blocks of all, which leaves the GPU to others."""
    blocks: tl.constexpr = (WORDS + BLOCK - 1) // BLOCK
    block, end = tl.program_id(0), tl.load(tally + _MOVED) * blocks
    while block < end:
        move, at = moves + block // blocks * 2, block % blocks * BLOCK + tl.arange(0, BLOCK)
        source = tl.multiple_of(tl.load(move).to(tl.pointer_type(tl.int32)), 16)
        target = tl.multiple_of(tl.load(move + 1).to(tl.pointer_type(tl.int32)), 16)
        tl.store(target + at, tl.load(source + at, at < WORDS), at < WORDS)
        block += tl.num_programs(0)


@triton.jit
def locate_kernel(memory: tl.tensor, address: tl.tensor) -> None:
    """Where the device sees pinned memory. That need not be where the host does, and Triton's launcher translates."""
    tl.store(address, memory.to(tl.int64))
