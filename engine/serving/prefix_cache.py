"""Caches that outlive their requests, so that a later prompt which starts the same way skips that part.

A layer of full attention can be cut to any length. One with a sliding window or a recurrent state has forgotten its
earlier lengths, so such layers are copied at the places where a later prompt is likely to part from this one.
"""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from transformers import Cache, PreTrainedTokenizerBase

from pagemoe.checkpoint import cache_layers
from pagemoe.models.prefill import Snapshot

_GENERATION_PROMPT = 64  # tokens, at most


def common_start(first: list[int], second: list[int]) -> int:
    differences = (i for i, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


@dataclass(frozen=True, eq=False)
class Prefix:
    tokens: list[int]
    cache: Cache | None
    snapshots: Mapping[int, Snapshot] = field(default_factory=dict)  # by length

    @cached_property
    def can_be_cut(self) -> bool:
        if self.cache is None or not cache_layers.grows_by_itself(self.cache):
            return False
        return all(map(cache_layers.can_be_cut, self.cache.layers))

    def covers(self, tokens: list[int]) -> int:
        """How many of these tokens it can stand for."""
        length = common_start(self.tokens, tokens)
        if length in (0, len(self.tokens)) or self.can_be_cut:
            return length
        return max((kept for kept in self.snapshots if kept <= length), default=0)

    def replaces(self, other: "Prefix") -> bool:
        return all(self.covers(other.tokens[:length]) == length for length in (len(other.tokens), *other.snapshots))

    def fork(self, length: int) -> Cache | None:
        """A cache of the first `length` tokens, which can grow without changing this one."""
        if not cache_layers.grows_by_itself(self.cache):
            return copy.deepcopy(self.cache)
        return cache_layers.prefix_of(self.cache, length, self.snapshots.get(length, {}))


class PrefixCache:
    def __init__(self, most: int) -> None:
        self._most = most
        self.kept: list[Prefix] = []  # least recently used first

    def keep(self, prefix: Prefix) -> None:
        """The cache must not be extended afterwards."""
        if not self._most or any(other.replaces(prefix) for other in self.kept):
            return
        self.kept = [other for other in self.kept if not prefix.replaces(other)]
        if cache_layers.grows_by_itself(prefix.cache):
            # Its tensors may be views of larger ones, which nothing would count.
            cache = cache_layers.prefix_of(prefix.cache, len(prefix.tokens), {}, own=True)
            prefix = Prefix(prefix.tokens, cache, prefix.snapshots)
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


class NextTurn:
    """How much of a prompt the next turn's will repeat. A template may leave a thinking prefix out of the history."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        def render(*texts: str, asking: bool = True) -> list[int]:
            messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=asking, tokenize=False)
            return tokenizer(text, add_special_tokens=False)["input_ids"]

        try:
            prompt, bare = render("Why?"), render("Why?", asking=False)
            end = min(common_start(prompt, render("Why?", reply, "And?")) for reply in ("Because.", "42"))
        except Exception:  # there is no template, or it wants another kind of talk
            prompt, bare, end = [], [], 0
        self._opening, self._omitted = prompt[common_start(bare, prompt) : end], prompt[end:]

    def repeats(self, prompt: list[int]) -> int:
        # What follows the opening of the assistant's turn depends on the request's own template variables.
        size, length = len(self._opening), len(prompt)
        for end in range(length, max(size, length - _GENERATION_PROMPT), -1) if size else ():
            if prompt[end - size : end] == self._opening:
                return end
        return length - len(self._omitted) * (prompt[length - len(self._omitted) :] == self._omitted)
