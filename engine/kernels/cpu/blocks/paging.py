"""The loop that runs a program while its experts come from disk. `machine` computes, and this pages around it.

A layer's misses are requested the moment that it is routed, and the next layer's guesses the moment that those have
arrived: a disk shares its time among its reads, so a guess sent earlier would delay them. Meanwhile it computes the
experts that are whole, and then the first projection of any whose head has arrived.
"""

import numpy as np
from numba import njit

from pagemoe.kernels.cpu.blocks import machine, reads
from pagemoe.kernels.cpu.products import OPTIONS, Array
from pagemoe.pager import loan
from pagemoe.pager.async_io import SPIN_SECONDS, WAIT_SECONDS
from pagemoe.pager.loan import GUESSED, NONE, PINS, Tables
from pagemoe.pager.page_table import EXPECTED, HALF_LIFE_TOKENS

# A layer of experts. Its program is the instructions from BEGIN to END, of which those before REST need only a
# page's head. EXPERTS comes just before. Its pages are COUNT from FIRST, and the guessed layer's from NEXT_FIRST.
BEGIN, REST, END, FIRST, COUNT, NEXT_FIRST = range(6)
# A page that the layer needs. Its STAGE is the field that says where its program goes on.
_PAGE, _SLOT, _STAGE = range(3)


@njit(**OPTIONS)
def _pages_named(own: Array, based: Array, tokens: Array, field: int, count: int, first: int) -> Array:
    """Every token's best, then every token's second best, and so on."""
    pages = np.empty(count * len(tokens), np.int64)
    for n in range(len(pages)):
        pages[n] = first + machine.entry(own[field] + tokens[n % len(tokens), based[field]], n // len(tokens))
    return pages


@njit(**OPTIONS)
def _lacks_a_plan(tables: Tables, pages: Array) -> bool:
    for page in pages:
        if not tables.sizes[page, 0]:
            tables.words[loan.WANTED] = page
            return True
    return False


@njit(**OPTIONS)
def _claim(tables: Tables, layer: Array, chosen: Array, guesses: Array, tokens: int) -> Array:
    """Visit the layer as `PageTable` does, and keep what it and the next need. Returns its distinct pages."""
    kept, rates, slot_of = 0.5 ** (tokens / HALF_LIFE_TOKENS), tables.rates, tables.slot_of
    needed, count = np.empty((len(chosen), _STAGE + 1), np.int64), 0
    for page in range(layer[FIRST], layer[FIRST] + layer[COUNT]):
        load, slot = 0, slot_of[page]
        for other in chosen:
            load += other == page
        rates[page] = rates[page] * kept + load * ((1 - kept) / tokens)
        if slot != NONE:
            tables.worth[slot] = rates[page]
            tables.slots[slot, PINS] = load > 0
    for page in chosen:  # in the table's order, which decides between slots of equal worth
        is_new = True
        for earlier in range(count):
            is_new &= needed[earlier, _PAGE] != page
        if is_new:
            needed[count, _PAGE], needed[count, _SLOT], needed[count, _STAGE] = page, slot_of[page], BEGIN
            count += 1
    for page in guesses:
        if slot_of[page] != NONE:
            tables.worth[slot_of[page]] = EXPECTED
    return needed[:count]


@njit(**OPTIONS)
def _request(tables: Tables, needed: Array, guesses: Array) -> bool:
    """Start what reads can start. Says whether any page that is needed has yet to arrive."""
    awaited, has_room = False, True
    for need in needed:
        if need[_SLOT] == NONE and has_room:
            need[_SLOT] = reads.start(tables, need[_PAGE], np.inf)
            has_room = need[_SLOT] != NONE
            if has_room:
                tables.slots[need[_SLOT], PINS] = 1
        if need[_STAGE] != END and _reach(tables, need[_SLOT]) != END:
            awaited = True
    for page in guesses:
        if not awaited and tables.slot_of[page] == NONE:
            slot = reads.start(tables, page, EXPECTED)
            if slot == NONE:
                break
            tables.slots[slot, GUESSED], tables.worth[slot] = 1, EXPECTED
            tables.words[loan.PREFETCHED] += 1
    return awaited


@njit(**OPTIONS)
def _reach(tables: Tables, slot: int) -> int:
    """How far an expert's program can run on what has arrived."""
    if slot == NONE or tables.slots[slot, loan.HEAD_LEFT]:
        return BEGIN
    return REST if tables.slots[slot, loan.LEFT] else END


@njit(**OPTIONS)
def _assign(own: Array, based: Array, tokens: Array, choices: Array, layer: Array, chosen: Array) -> bool:
    """Give each choice its bases, but for its weights. False if an adapter has not been published."""
    for n in range(len(chosen)):
        at, choice = tokens[n % len(tokens)], choices[n]
        adapters = own[machine.ADAPTER_PAGES]
        choice[machine.ADAPTERS] = machine.entry(adapters, chosen[n] - layer[FIRST]) if adapters else -1
        choice[machine.SOURCE] = own[machine.INPUT] + at[based[machine.INPUT]]
        outputs = own[machine.OUTPUTS] + at[based[machine.OUTPUTS]]
        choice[machine.TARGET] = outputs + n // len(tokens) * own[machine.OUTPUT_BYTES]
        if not choice[machine.ADAPTERS]:
            return False
    return True


@njit(**OPTIONS)
def _next_wave(
    tables: Tables, needed: Array, chosen: Array, choices: Array, wave: Array, awaited: bool
) -> tuple[int, int, int]:
    """Fill `wave` with the bases of choices that can go on alike. Returns their number, and both of their stages.

    Nobody sees the disk fall idle during a wave, so it is one expert while any is awaited.
    """
    count, stage, reach = 0, BEGIN, BEGIN
    for need in needed:
        its = _reach(tables, need[_SLOT])
        if its > need[_STAGE] and its > reach:
            stage, reach = need[_STAGE], its
    for need in needed:
        if stage < reach and need[_STAGE] == stage and _reach(tables, need[_SLOT]) == reach:
            for n in range(len(chosen)):
                if chosen[n] == need[_PAGE]:
                    for base in range(machine.BASES):
                        wave[count, base] = choices[n, base]
                    wave[count, machine.WEIGHTS] = tables.slots[need[_SLOT], loan.ADDRESS]
                    count += 1
            need[_STAGE], tables.slots[need[_SLOT], PINS] = reach, reach != END
            if awaited:
                break
    return count, stage, reach


@njit(**OPTIONS)
def run(
    code: Array,
    based: Array,
    start: int,
    tokens: Array,
    choices: Array,
    jobs: Array,
    guessing: bool,
    threads: int,
    layers: Array,
    tables: Tables,
) -> tuple[int, bool]:
    """As `machine.run`. Also says whether it only paused, to let signals be handled or for the plan of WANTED."""
    words, wave, pause = tables.words, np.empty_like(choices), reads.nanoseconds() + int(WAIT_SECONDS * 1e9)
    words[loan.WANTED] = NONE
    for layer in layers:
        number = layer[BEGIN] - 1
        if number < start:
            continue
        start = machine.run(code[:number], based, start, tokens, choices, jobs, guessing, threads)
        if start < number:
            return start, False
        own, bases = code[number], based[number]
        chosen = _pages_named(own, bases, tokens, np.int64(machine.CHOICES), own[machine.TOP_K], layer[FIRST])
        count = own[machine.GUESS_COUNT] * guessing
        guesses = _pages_named(own, bases, tokens, np.int64(machine.GUESSES), count, layer[NEXT_FIRST])
        if _lacks_a_plan(tables, chosen) or _lacks_a_plan(tables, guesses):
            return number, True
        if not _assign(own, bases, tokens, choices, layer, chosen):
            return number, False
        needed, absent, guessed = _claim(tables, layer, chosen, guesses, len(tokens)), 0, 0
        for need in needed:
            if need[_SLOT] == NONE:
                absent += 1
            else:
                guessed += tables.slots[need[_SLOT], GUESSED]
                tables.slots[need[_SLOT], GUESSED] = 0
        idle_since = 0  # the time at which nothing was left to compute, if so
        while True:
            idle = reads.nanoseconds() - idle_since if idle_since else 0
            reads.collect(tables, np.int64(idle > SPIN_SECONDS * 1e9 * words[loan.SPINS]))
            awaited = _request(tables, needed, guesses)
            if words[loan.FAILED]:
                return number, False
            count, stage, reach = _next_wave(tables, needed, chosen, choices, wave, awaited)
            if count:
                words[loan.STALL_NS] += reads.nanoseconds() - idle_since if idle_since else 0
                machine.run(code[: layer[reach]], based, layer[stage], wave[:count], choices, jobs, guessing, threads)
            elif not awaited:
                break
            idle_since = 0 if count else idle_since or reads.nanoseconds()
        words[loan.MISSES] += absent + guessed
        words[loan.PREFETCH_HITS] += guessed
        start = layer[END]
        if reads.nanoseconds() > pause:
            return start, True
    return machine.run(code, based, start, tokens, choices, jobs, guessing, threads), False
