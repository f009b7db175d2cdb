"""The loop that runs a program: a table of instructions, for any number of rows.

An instruction's operands are offsets. Each row has a few base addresses, and a second table says which of them an
operand counts from. A row is a sequence's token, or, within a layer's experts, one of a token's choices.
"""

import numba
import numpy as np
from numba import njit, prange

from pagemoe.kernels.cpu.native import call
from pagemoe.kernels.cpu.products import OPTIONS, Array, multiply
from pagemoe.kernels.cpu.simd import Value, intrinsic
from pagemoe.quant.codes import FIELDS

ABSOLUTE, SCRATCH, KEPT, WEIGHTS, ADAPTERS, SOURCE, TARGET = range(7)
BASES = 7

# An instruction is a job or the operands of a kernel, and then these. The first of a group says how many are in it.
KIND, GROUP, KERNEL, TASKS = range(FIELDS, FIELDS + 4)
WIDTH = FIELDS + 4
OPERANDS = 8
MULTIPLY, CALL, SPREAD, EXPERTS, GUESS, LEAVE = range(6)
# The fields of EXPERTS. The rest of its group is one expert's program. GUESS only heads the group that guesses.
PAGES, ADAPTER_PAGES, CHOICES, TOP_K, INPUT, OUTPUTS, OUTPUT_BYTES, NEXT_PAGES, GUESSES, GUESS_COUNT = range(10)


@intrinsic(numba.int64, numba.int64, numba.int64)
def entry(address: Value, index: Value) -> Value:
    return (address + index * 8).load("i64")


@njit(**OPTIONS)
def _call_share(code: Array, based: Array, bases: Array, thread: int, threads: int) -> None:
    turn = 0
    for n in range(len(code)):
        for task in range(code[n, TASKS]):
            for row in range(len(bases)):
                if turn == thread:
                    a, b, at = code[n], based[n], bases[row]
                    first = task, a[0] + at[b[0]], a[1] + at[b[1]], a[2] + at[b[2]], a[3] + at[b[3]]
                    call(a[KERNEL], first + (a[4] + at[b[4]], a[5] + at[b[5]], a[6] + at[b[6]], a[7] + at[b[7]]))  # noqa: RUF005
                turn = turn + 1 if turn + 1 < threads else 0


@njit(parallel=True, **OPTIONS)
def _spread(code: Array, based: Array, bases: Array, threads: int) -> None:
    for thread in prange(threads):
        _call_share(code, based, bases, np.int64(thread), threads)


@njit(**OPTIONS)
def _assign(own: Array, based: Array, bases: Array, choices: Array, guessing: bool) -> int:
    """Give each choice its bases, with those of one expert side by side. Return their number, or 0 at any miss."""
    count = 0
    for row in range(len(bases)):
        at = bases[row]
        for n in range(own[GUESS_COUNT] if guessing else 0):
            if not entry(own[NEXT_PAGES], entry(own[GUESSES] + at[based[GUESSES]], n)):
                return 0
        for n in range(own[TOP_K]):
            expert = entry(own[CHOICES] + at[based[CHOICES]], n)
            weights = entry(own[PAGES], expert) if own[PAGES] else 0
            adapters = entry(own[ADAPTER_PAGES], expert) if own[ADAPTER_PAGES] else -1
            if not weights or not adapters:
                return 0
            place = count
            while place and choices[place - 1, WEIGHTS] > weights:
                for base in range(WEIGHTS, BASES):
                    choices[place, base] = choices[place - 1, base]
                place -= 1
            choices[place, WEIGHTS], choices[place, ADAPTERS] = weights, adapters
            choices[place, SOURCE] = own[INPUT] + at[based[INPUT]]
            choices[place, TARGET] = own[OUTPUTS] + at[based[OUTPUTS]] + n * own[OUTPUT_BYTES]
            count += 1
    return count


@njit(**OPTIONS)
def run(
    code: Array, based: Array, start: int, tokens: Array, choices: Array, jobs: Array, guessing: bool, threads: int
) -> int:
    """Run from instruction `start` to the end, or to one that needs Python, whose number is returned.

    `tokens` holds each row's bases. `choices` is room for those of their choices, with SCRATCH already set.
    """
    bases, experts_end = tokens, -1
    while start < len(code):
        kind, stop = code[start, KIND], start + code[start, GROUP]
        if kind == MULTIPLY:
            count = 0
            for n in range(start, stop):
                for row in range(len(bases)):
                    for field in range(FIELDS):
                        jobs[count, field] = code[n, field] + bases[row, based[n, field]]
                    count += 1
            multiply(jobs[:count], threads)
        elif kind == SPREAD and threads > 1 and (stop - start) * code[start, TASKS] * len(bases) > 1:
            _spread(code[start:stop], based[start:stop], bases, threads)
        elif kind in (CALL, SPREAD):
            _call_share(code[start:stop], based[start:stop], bases, np.int64(0), np.int64(1))
        elif kind == GUESS:
            stop = start + 1 if guessing else stop
        elif kind == EXPERTS:
            count = _assign(code[start], based[start], tokens, choices, guessing)
            if count == 0:
                break
            bases, experts_end, stop = choices[:count], stop, start + 1
        else:
            break
        start = stop
        if start == experts_end:
            bases = tokens
    return start
