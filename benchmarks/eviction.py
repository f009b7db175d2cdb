"""Replay a trace from `pagemoe generate --record-routes` through several eviction rules, and print their hit rates."""

import argparse
import itertools
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
from common import print_table

from pagemoe.tools.report.trace import Visit, replay

Key = tuple[int, int]
Worth = Callable[[int, Key], float]  # of a page, told at each step that uses it; the least worth leaves first


def hits_with(steps: list[list[Key]], slots: int, worth: Worth) -> int:
    """A step is one layer's experts for one token. They are needed together, so none evicts another."""
    resident: dict[Key, float] = {}
    hits = 0
    for time, keys in enumerate(steps):
        hits += sum(resident.pop(key, None) is not None for key in keys)
        while resident and len(resident) + len(keys) > slots:
            del resident[min(resident, key=resident.__getitem__)]
        resident |= {key: worth(time, key) for key in keys}
    return hits


def least_frequent() -> Worth:
    counts: Counter[Key] = Counter()

    def worth(_: int, key: Key) -> float:
        counts[key] += 1
        return counts[key]

    return worth


def belady(steps: list[list[Key]]) -> Worth:
    """The optimum: it knows the future, and evicts the page that is needed last."""
    uses: dict[Key, list[float]] = {}
    for time, keys in enumerate(steps):
        for key in keys:
            uses.setdefault(key, []).append(time)
    following = {(a, key): b for key, times in uses.items() for a, b in itertools.pairwise([*times, np.inf])}
    return lambda time, key: -following[time, key]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a .npy file of [token, layer, k]")
    routes = np.load(parser.parse_args().trace)
    counts = dict.fromkeys(range(routes.shape[1]), int(routes.max()) + 1)
    visits = [Visit(layer, row, [1] * len(row), 1) for token in routes.tolist() for layer, row in enumerate(token)]
    steps = [[(visit.layer, expert) for expert in visit.experts] for visit in visits]
    rows = []
    for share in (0.125, 0.25, 0.5, 0.75):
        slots = int(share * sum(counts.values()))
        lru, lfu, best = (hits_with(steps, slots, w) for w in (lambda time, _: time, least_frequent(), belady(steps)))
        ours = sum(replay(visits, counts, slots))
        rows.append([f"{share:.1%}", *(f"{hits / routes.size:.1%}" for hits in (lru, lfu, ours, best))])
    print_table(["Resident", "LRU", "LFU", "pagemoe", "Belady"], rows)


if __name__ == "__main__":
    main()
