"""KV caches that outlive their requests, so that a later prompt which starts the same way skips that part.

A plain cache can be cut to any length. One with a sliding window or a recurrent state has forgotten its earlier
lengths, so it serves only a prompt that continues all of it.
"""

import copy
from collections.abc import Iterable
from dataclasses import dataclass

from transformers import Cache

from pagemoe.checkpoint import internals


def common_start(first: list[int], second: list[int]) -> int:
    differences = (i for i, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


@dataclass(frozen=True, eq=False)
class Prefix:
    tokens: list[int]
    cache: Cache | None

    @property
    def can_be_cut(self) -> bool:
        return internals.plain_cache_layers(self.cache) is not None

    def covers(self, tokens: list[int]) -> int:
        """How many of these tokens it can stand for."""
        length = common_start(self.tokens, tokens)
        return length if length == len(self.tokens) or (length and self.can_be_cut) else 0

    def fork(self, length: int) -> Cache | None:
        """A cache of the first `length` tokens, which can grow without changing this one."""
        return internals.cache_prefix(self.cache, length) if self.can_be_cut else copy.deepcopy(self.cache)


class PrefixCache:
    def __init__(self, most: int) -> None:
        self._most = most
        self.kept: list[Prefix] = []  # least recently used first

    def keep(self, prefix: Prefix) -> None:
        """The cache must not be extended afterwards."""
        if not self._most or any(other.covers(prefix.tokens) == len(prefix.tokens) for other in self.kept):
            return
        self.kept = [other for other in self.kept if prefix.covers(other.tokens) < len(other.tokens)]
        if prefix.can_be_cut:  # its tensors may be views of larger ones, which nothing would count
            prefix = Prefix(prefix.tokens, internals.cache_prefix(prefix.cache, len(prefix.tokens), own=True))
        self.kept = [*self.kept, prefix][-self._most :]

    def find(self, tokens: list[int], in_use: Iterable[Prefix]) -> tuple[int, Cache | None]:
        """The length of the longest known start of `tokens`, and a cache of it; or 0 and None."""
        found = ((prefix.covers(tokens), prefix) for prefix in (*in_use, *reversed(self.kept)))
        length, best = max(found, key=lambda pair: pair[0], default=(0, None))
        if best is None or not length:
            return 0, None
        if best in self.kept:
            self.kept.remove(best)
            self.kept.append(best)
        return length, best.fork(length)
