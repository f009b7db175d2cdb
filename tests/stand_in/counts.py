"""What the host asked of the device."""

import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple


class Transfer(NamedTuple):
    direction: str  # "up" or "down"
    pinned: bool
    from_main_thread: bool


@dataclass
class Counts:
    """Launches and syncs are by the `module:line` in pagemoe or transformers that caused them."""

    launches: Counter = field(default_factory=Counter)  # of torch's operations, copies and Triton's kernels
    syncs: Counter = field(
        default_factory=Counter
    )  # waits for the device. One on an event counts only on the main thread
    kernels: Counter = field(default_factory=Counter)  # Triton's, by name
    transfers: list = field(default_factory=list)  # between host and device, on any stream but the default one


active = []


@contextmanager
def counting():
    active.append(counts := Counts())
    try:
        yield counts
    finally:
        active.pop()


def count(what):
    for counts in active:
        getattr(counts, what)[_site()] += 1


def _site():
    frame = sys._getframe()
    while frame := frame.f_back:
        if (module := frame.f_globals.get("__name__", "")).startswith(("pagemoe.", "transformers.")):
            return f"{module}:{frame.f_lineno}"
    return "elsewhere"
