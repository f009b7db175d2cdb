"""Continuous batching: which sequences each pass serves, and which KV caches stay within the budget."""

import threading
import time
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate, chain

import torch

from pagemoe.checkpoint import cache_layers, internals
from pagemoe.experts.module import experts_in
from pagemoe.loader.model import PagedCausalLM
from pagemoe.models.prefill import Segment
from pagemoe.pager.errors import PagemoeError
from pagemoe.serving.model_runner import ModelRunner
from pagemoe.serving.prefix_cache import Prefix, PrefixCache, common_start
from pagemoe.serving.sampler import draw_ahead
from pagemoe.serving.scoring import PassScorer
from pagemoe.serving.sequence import End, Sequence
from pagemoe.torch_internals import outside_function_modes

_HEADROOM_SHARE = 32  # a sequence starts only if this part of a context is free for it to grow into
_WORTH_WAITING = 16  # tokens that a sequence must stand to reuse, to sit out a pass
_WORTH_A_SNAPSHOT = 64  # tokens that two prompts must share, beyond what was reused, for a third to be expected
_SHORT_PASSES = 4  # a prompt that needs more does not start while a long one is under way


@dataclass(frozen=True, kw_only=True)
class Limits:
    context: int  # tokens in one sequence
    cache_tokens: int  # in all sequences, kept prefixes included; at least `context`
    pass_tokens: int  # in a pass that sequences share
    long_tokens: int = 0  # in a pass of its own, for a prompt that is too long for that
    batch: int
    queue: int
    prefixes: int = 64  # caches kept after their sequences end. Every new prompt is compared with each
    snapshots: int = 3  # of windows and recurrent states, that have room however full the cache is


class Busy(PagemoeError):
    """The queue is full."""


class _Abandoned(PagemoeError):
    """Nobody wants the result of the pass that is running. A graph's check would take any other type for a fault."""


class Scheduler:
    """One thread calls `step` or `finish`. Any thread may `submit`, and read the public attributes."""

    def __init__(self, model: PagedCausalLM, limits: Limits, *, interruptible: bool = True) -> None:
        """Stopping a pass half-way takes hooks on the model, and a new hook discards its captured graphs."""
        self._model, self.limits, self.totals = model, limits, Counter[str]()
        self.running: list[Sequence] = []  # oldest first
        self.cache_tokens = 0
        self.closing: Exception | None = None  # once set, every sequence ends with this error
        self._waiting: deque[Sequence] = deque()
        self._arrival = threading.Condition()  # guards moves between `_waiting` and `running`
        self._runner, self._prefixes = ModelRunner(model), PrefixCache(limits.prefixes)
        self._prefill, self._trunk = model.prefill, model.pager.cache.planner.trunk
        self._stale_length = internals.stale_cache_length(model.config)
        self._in_pass: dict[Sequence, int] = {}
        self._paused: dict[Sequence, int] = {}  # a long pass, while others run between its layers
        self._resumed = 0.0
        self._can_cut = not self._trunk.forgets  # a cache, to any length
        self._snapshots_within = True  # a pass, and not only at its end
        for module in experts_in(model) if interruptible else ():
            module.register_forward_pre_hook(self._check_wanted)

    @property
    def sequences(self) -> list[Sequence]:
        with self._arrival:
            return [*self.running, *self._waiting]

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Compile the kernels and try out the model's passes, before anyone waits for them."""
        segment = Segment([0], 0, None)
        for segment.start in range(min(2, self.limits.context)):
            self._runner.run([segment])
        self._can_cut = Prefix([], segment.cache).can_be_cut
        if not self._can_cut and self._prefill.continues and self.limits.context > 1:
            self._runner.run([segment := Segment([0, 0], 0, None, {1: {}})])
            self._snapshots_within = bool(segment.snapshots)
        _ = self.limits.batch > 1 and self._runner.shared

    def submit(self, sequences: list[Sequence]) -> None:
        """Takes all of them or none."""
        with self._arrival:
            self.check_room(len(sequences))
            self._waiting += sequences
            self._arrival.notify()

    def check_room(self, count: int) -> None:
        if sum(not sequence.cancelled for sequence in self.sequences) + count > self.limits.batch + self.limits.queue:
            raise Busy(f"the server is full, with {self.limits.batch} running and {self.limits.queue} queued at most")

    def wait(self, seconds: float) -> bool:
        """Whether there is work, after waiting this long at most for some."""
        with self._arrival:
            return bool(self._arrival.wait_for(lambda: self.sequences, seconds))

    @torch.inference_mode()
    def step(self) -> None:
        """Run one pass, or one for each sequence if the model's sequences cannot share; then one of a long prompt."""
        self._step()

    def _step(self) -> bool:
        """Whether there was anything to run."""
        for sequence in self.sequences:
            if (sequence.cancelled or self.closing) and sequence not in self._paused:
                self._end(sequence, End("cancelled", self.closing))
        self._admit()
        work, long = self._share_out()
        self._trim_prefixes()
        for group in [work] if len(work) > 1 and self._runner.shared else [{s: count} for s, count in work.items()]:
            self._serve(group)
        if long:
            self._serve(long, pausing=True)
        self._trim_prefixes()
        return bool(work or long)

    def _serve_others(self) -> None:
        """Between a long pass's layers, the other sequences get as much time as it has just had."""
        deadline = 2 * time.perf_counter() - self._resumed
        self._paused = self._in_pass
        try:
            with outside_function_modes():
                while len(self.sequences) > 1 and self._step() and time.perf_counter() < deadline:
                    pass
        finally:
            self._in_pass, self._paused, self._resumed = self._paused, {}, time.perf_counter()

    def finish(self, sequence: Sequence) -> str:
        """Step until this sequence ends. Returns the reason, or raises its error."""
        while sequence.ended is None:
            self.step()
        if sequence.ended.error is not None:
            raise sequence.ended.error
        return sequence.ended.reason

    @property
    def _room(self) -> int:
        """Bytes for every cache."""
        limits, trunk = self.limits, self._trunk
        return trunk.cache_bytes(limits.cache_tokens, limits.batch) + limits.snapshots * trunk.snapshot_bytes(
            limits.context
        )

    def _cost(self, holders: Iterable[Sequence | Prefix], *, growth: int = 0) -> int:
        return sum(self._trunk.cache_bytes(len(holder.tokens) + growth) for holder in holders)

    def _admit(self) -> None:
        """Few replies reach their limit, so none reserves it. A full cache preempts the youngest sequence."""
        headroom = max(1, self.limits.context // _HEADROOM_SHARE)
        with self._arrival:
            while len(self.running) > 1 and self._cost(self.running) > self._room:
                sequence = next(each for each in reversed(self.running) if each not in self._paused)
                self.running.remove(sequence)
                sequence.drop_cache()
                self._waiting.appendleft(sequence)
                self.totals["preemptions"] += 1
            while self._waiting and len(self.running) < self.limits.batch:
                if self.running and self._cost([*self.running, self._waiting[0]], growth=headroom) > self._room:
                    break
                self.running.append(self._waiting.popleft())

    def _share_out(self) -> tuple[dict[Sequence, int], dict[Sequence, int]]:
        """Each sequence's tokens in a shared pass, where prompts get what decoding leaves; and in a long one."""
        ready = [each for each in self.running if each not in self._paused]
        work, long = {each: 1 for each in ready if 0 < each.cached == len(each.tokens) - 1}, dict[Sequence, int]()
        most = self.limits.pass_tokens
        # Short prompts go first, and otherwise the oldest.
        for sequence in sorted(ready, key=lambda each: len(each.tokens) - each.cached > most):
            if sequence in work or (room := most - sum(work.values())) <= 0:
                continue
            if sequence.cache is None and self.limits.prefixes:
                self._reuse(sequence)
                if self._should_wait(sequence, work | long | self._paused):
                    sequence.drop_cache()
                    continue
            left = len(sequence.tokens) - sequence.cached
            if left <= most or self.limits.long_tokens <= most:
                work[sequence] = self._count(sequence, room)
            elif not long and not self._paused:
                long[sequence] = self._count(sequence, self.limits.long_tokens)
            elif left <= _SHORT_PASSES * most:
                work[sequence] = self._count(sequence, room)
        return work, long

    def _count(self, sequence: Sequence, room: int) -> int:
        ends = [len(sequence.tokens), *(() if self._snapshots_within else sequence.marks)]
        left = min(end - sequence.cached for end in ends if end > sequence.cached)
        return left if left <= room or not self._prefill.continues else room

    def _reuse(self, sequence: Sequence) -> None:
        """The last token is never reused, since it must give its logits."""
        if not self._prefill.continues or sequence.scores_prompt:
            return
        start = sequence.tokens[:-1]
        in_use = [other.prefix for other in self.running if other.cached and other not in self._paused]
        sequence.cached, sequence.cache = self._prefixes.find(start, in_use)
        if sequence.generated:
            return
        sequence.reused = sequence.cached
        if not self._can_cut:  # a system prompt that two have shared will come again
            shared = max((common_start(other.tokens, start) for other in (*in_use, *self._prefixes.kept)), default=0)
            sequence.marks |= {shared} if sequence.cached + _WORTH_A_SNAPSHOT <= shared < min(sequence.marks) else set()
            if sequence.cached in sequence.marks and sequence.cached and cache_layers.grows_by_itself(sequence.cache):
                sequence.snapshots[sequence.cached] = cache_layers.uncuttable(sequence.cache)

    def _should_wait(self, sequence: Sequence, work: dict[Sequence, int]) -> bool:
        """Whether this pass computes most of what is left of the prompt for another sequence, as with `n` choices."""
        shared = 0
        for other, count in work.items():
            common = common_start(other.tokens[: other.cached + count], sequence.tokens[:-1]) if count > 1 else 0
            lengths = [common] if self._can_cut else [mark for mark in other.marks if other.cached < mark <= common]
            shared = max([shared, *lengths])
        return not sequence.scores_prompt and shared - sequence.cached >= max(
            _WORTH_WAITING, len(sequence.tokens) - shared
        )

    def _trim_prefixes(self) -> None:
        """Finished sequences go first, and then the snapshots of the youngest that are running."""
        kept, room = self._prefixes.kept, self._room

        def used() -> int:
            holders: list[Sequence | Prefix] = [*self.running, *kept]
            copies = (layer for holder in holders for each in holder.snapshots.values() for layer in each.values())
            return self._cost(holders) + sum(map(cache_layers.bytes_of, copies))

        while (nbytes := used()) > room:
            if kept:
                del kept[0]
            elif holder := next((each for each in reversed(self.running) if each.snapshots), None):
                del holder.snapshots[min(holder.snapshots)]
            else:
                break
        self.cache_tokens = -(-nbytes * self.limits.cache_tokens // max(1, room))

    def _serve(self, work: dict[Sequence, int], *, pausing: bool = False) -> None:
        ends = {sequence: sequence.cached + count for sequence, count in work.items()}
        logits = self._run(work, pausing)
        if isinstance(logits, End):
            for sequence, last in ends.items():
                if len(work) == 1 or sequence.cancelled or self.closing:
                    self._end(sequence, logits)
                while sequence.ended is None and sequence.cached < last:  # alone, only the one at fault fails
                    self._serve({sequence: min(last - sequence.cached, self._count(sequence, self.limits.pass_tokens))})
            return
        ready = {s: row for s, row in zip(work, logits, strict=True) if s.cached == len(s.tokens)}
        draw_ahead({sequence.sampler: row for sequence, row in ready.items() if sequence.generated})
        for sequence, row in ready.items():
            try:
                end = self._advance(sequence, row)
            except Exception as error:  # whatever goes wrong with one reply is that reply's alone
                end = End("error", error)
            if end is not None:
                self._end(sequence, end)

    def _run(self, work: dict[Sequence, int], pausing: bool) -> torch.Tensor | End:
        """The logits, or why there are none. Either way each sequence's cache holds just `cached` tokens afterwards."""
        segments = [Segment(s.tokens[s.cached : s.cached + count], s.cached, s.cache) for s, count in work.items()]
        for sequence, segment in zip(work, segments, strict=True) if self.limits.prefixes and not self._can_cut else ():
            segment.snapshots = {mark: {} for mark in sequence.marks if segment.start < mark <= segment.end}
        self._in_pass, self._resumed, scorer = work, time.perf_counter(), PassScorer(self._model)
        try:
            with scorer.watching() if any(sequence.scores_prompt for sequence in work) else nullcontext():
                logits = self._runner.run(segments, self._serve_others if pausing else None)
            for sequence, end, row in zip(work, accumulate(work.values()), logits, strict=True):
                if sequence.scores_prompt:
                    sequence.score_prompt(
                        sequence.cached, chain(scorer.logits(end - work[sequence], end - 1), [row[None]])
                    )
        except Exception as error:  # a failed read, too little memory, or a fault in the model's code
            for sequence in work:  # only some layers have taken the new tokens
                prefix = sequence.prefix
                if length := sequence.cached if prefix.can_be_cut else max(sequence.snapshots, default=0):
                    sequence.cached, sequence.cache = length, prefix.fork(length)
                else:
                    sequence.drop_cache()
            return End("cancelled", self.closing) if isinstance(error, _Abandoned) else End("error", error)
        finally:
            self._in_pass = {}
        for sequence, segment in zip(work, segments, strict=True):
            sequence.cache, sequence.cached = segment.cache, segment.end
            sequence.snapshots |= segment.snapshots
        self.totals.update(passes=1, pass_sequences=len(work))
        return logits

    def _advance(self, sequence: Sequence, logits: torch.Tensor) -> End | None:
        if not sequence.generated:
            self.totals.update(prompt_tokens=sequence.prompt_length, reused_tokens=sequence.reused)
        end = sequence.advance(logits)
        self.totals["generated_tokens"] += bool(sequence.generated)
        if len(sequence.tokens) == self._stale_length and len(sequence.tokens) <= self.limits.pass_tokens:
            sequence.drop_cache()
        return end

    def _end(self, sequence: Sequence, end: End) -> None:
        with self._arrival:
            (self.running if sequence in self.running else self._waiting).remove(sequence)
        prefix = sequence.prefix
        sequence.end(end)
        if prefix.tokens and end.error is None:
            self._prefixes.keep(prefix)

    def _check_wanted(self, *_: object) -> None:
        """A long prompt can take minutes, so a pass stops at the next layer once nobody wants it."""
        if self._in_pass and (self.closing or all(sequence.cancelled for sequence in self._in_pass)):
            raise _Abandoned("the pass was abandoned")
