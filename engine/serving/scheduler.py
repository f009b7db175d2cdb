"""Continuous batching: which sequences each pass serves, and which KV caches stay within the budget."""

import threading
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from pagemoe.checkpoint import internals
from pagemoe.experts.module import experts_in
from pagemoe.loader.model import PagedCausalLM
from pagemoe.pager.errors import PagemoeError
from pagemoe.serving.model_runner import ModelRunner, Segment
from pagemoe.serving.prefix_cache import Prefix, PrefixCache, common_start
from pagemoe.serving.sequence import End, Sequence

_HEADROOM_SHARE = 32  # a sequence starts only if this part of a context is free for it to grow into
_WORTH_WAITING = 16  # tokens that a sequence must stand to reuse, to sit out a pass


@dataclass(frozen=True, kw_only=True)
class Limits:
    context: int  # tokens in one sequence
    cache_tokens: int  # in all sequences, kept prefixes included; at least `context`
    pass_tokens: int
    batch: int
    queue: int
    prefixes: int = 64  # caches kept after their sequences end. Every new prompt is compared with each


class Busy(PagemoeError):
    """The queue is full."""


class _Abandoned(PagemoeError):
    """Nobody wants the result of the pass that is running. A graph's check would take any other type for a fault."""


class Scheduler:
    """One thread calls `step` or `finish`. Any thread may `submit`, and read the public attributes."""

    def __init__(self, model: PagedCausalLM, limits: Limits, *, interruptible: bool = True) -> None:
        """Stopping a pass half-way takes hooks on the model, and a new hook discards its captured graphs."""
        self.limits, self.totals = limits, Counter[str]()
        self.running: list[Sequence] = []  # oldest first
        self.cache_tokens = 0
        self.closing: Exception | None = None  # once set, every sequence ends with this error
        self._waiting: deque[Sequence] = deque()
        self._arrival = threading.Condition()  # guards moves between `_waiting` and `running`
        self._runner, self._prefixes = ModelRunner(model), PrefixCache(limits.prefixes)
        self._trunk = model.pager.cache.planner.trunk
        self._stale_length = internals.stale_cache_length(model.config)
        self._in_pass: list[Sequence] = []
        self._state_tokens = 0
        self._can_cut = False  # whether a cache can stand for any start of its tokens
        for module in experts_in(model) if interruptible else ():
            module.register_forward_pre_hook(self._check_wanted)

    @property
    def sequences(self) -> list[Sequence]:
        with self._arrival:
            return [*self.running, *self._waiting]

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Compile the kernels before anyone waits for them, and learn what a recurrent state costs."""
        segment = Segment([0], 0, None)
        for segment.start in range(min(2, self.limits.context)):
            self._runner.run([segment])
        self._state_tokens = -(-internals.recurrent_bytes(segment.cache) // self._trunk.cache_per_token)
        self._can_cut = Prefix([], segment.cache).can_be_cut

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
        """Run one pass, or one for each sequence if the model's sequences cannot share."""
        for sequence in self.sequences:
            if sequence.cancelled or self.closing:
                self._end(sequence, End("cancelled", self.closing))
        self._admit()
        work = self._share_out()
        self._trim_prefixes()
        groups = [work] if self._runner.shared and work else [{each: count} for each, count in work.items()]
        for group in groups:
            self._serve(group)
        self._trim_prefixes()

    def finish(self, sequence: Sequence) -> str:
        """Step until this sequence ends. Returns the reason, or raises its error."""
        while sequence.ended is None:
            self.step()
        if sequence.ended.error is not None:
            raise sequence.ended.error
        return sequence.ended.reason

    def _cost(self, holders: Iterable[Sequence | Prefix]) -> int:
        return sum(len(holder.tokens) + self._state_tokens for holder in holders)

    def _admit(self) -> None:
        """Few replies reach their limit, so none reserves it. A full cache preempts the youngest sequence."""
        limits = self.limits
        with self._arrival:
            while len(self.running) > 1 and self._cost(self.running) > limits.cache_tokens:
                sequence = self.running.pop()
                sequence.drop_cache()
                self._waiting.appendleft(sequence)
                self.totals["preemptions"] += 1
            while self._waiting and len(self.running) < limits.batch:
                together = [*self.running, self._waiting[0]]
                headroom = len(together) * max(1, limits.context // _HEADROOM_SHARE)
                if self.running and self._cost(together) + headroom > limits.cache_tokens:
                    break
                self.running.append(self._waiting.popleft())

    def _share_out(self) -> dict[Sequence, int]:
        """Each sequence's tokens in the next pass: one for each that decodes, and the rest for chunked prefill."""
        work = {each: 1 for each in self.running if 0 < each.cached == len(each.tokens) - 1}
        most = self.limits.pass_tokens
        for sequence in self.running:
            if sequence in work or (room := most - sum(work.values())) <= 0:
                continue
            if sequence.cache is None:
                self._reuse(sequence)
                if self._should_wait(sequence, work):
                    sequence.drop_cache()
                    continue
            if self._trunk.score_heads:  # the plan has room for a square of attention scores
                room = min(room, max(1, most * most // len(sequence.tokens)))
            work[sequence] = min(room, len(sequence.tokens) - sequence.cached)
        return work

    def _reuse(self, sequence: Sequence) -> None:
        """The last token is never reused, since it must give its logits."""
        in_use = (other.prefix for other in self.running if other.cached)
        sequence.cached, sequence.cache = self._prefixes.find(sequence.tokens[:-1], in_use)
        if not sequence.generated:
            sequence.reused = sequence.cached

    def _should_wait(self, sequence: Sequence, work: dict[Sequence, int]) -> bool:
        """Whether this pass computes most of what is left of the prompt for another sequence, as with `n` choices."""
        coming = (other.tokens[: other.cached + count] for other, count in work.items() if count > 1)
        shared = max((common_start(tokens, sequence.tokens[:-1]) for tokens in coming), default=0)
        return self._can_cut and shared - sequence.cached >= max(_WORTH_WAITING, len(sequence.tokens) - shared)

    def _trim_prefixes(self) -> None:
        kept = self._prefixes.kept
        while kept and self._cost([*self.running, *kept]) > self.limits.cache_tokens:
            del kept[0]
        self.cache_tokens = self._cost([*self.running, *kept])

    def _serve(self, work: dict[Sequence, int]) -> None:
        logits = self._run(work)
        if isinstance(logits, End):
            for sequence in work:
                if len(work) == 1 or sequence.cancelled or self.closing:
                    self._end(sequence, logits)
                else:  # alone, only the sequence that is at fault fails
                    self._serve({sequence: min(work[sequence], len(sequence.tokens) - sequence.cached)})
            return
        for sequence, row in zip(work, logits, strict=True):
            try:
                end = self._advance(sequence, row) if sequence.cached == len(sequence.tokens) else None
            except Exception as error:  # whatever goes wrong with one reply is that reply's alone
                end = End("error", error)
            if end is not None:
                self._end(sequence, end)

    def _run(self, work: dict[Sequence, int]) -> torch.Tensor | End:
        """The logits, or why there are none. Either way each sequence's cache holds just `cached` tokens afterwards."""
        segments = [Segment(s.tokens[s.cached : s.cached + count], s.cached, s.cache) for s, count in work.items()]
        self._in_pass = list(work)
        try:
            logits = self._runner.run(segments)
        except Exception as error:  # a failed read, too little memory, or a fault in the model's code
            for sequence in work:  # only some layers have taken the new tokens
                if sequence.cached and sequence.prefix.can_be_cut:
                    sequence.cache = sequence.prefix.fork(sequence.cached)
                else:
                    sequence.drop_cache()
            return End("cancelled", self.closing) if isinstance(error, _Abandoned) else End("error", error)
        finally:
            self._in_pass = []
        for sequence, segment in zip(work, segments, strict=True):
            sequence.cache, sequence.cached = segment.cache, sequence.cached + len(segment.tokens)
        self.totals.update(passes=1, pass_sequences=len(work))
        return logits

    def _advance(self, sequence: Sequence, logits: torch.Tensor) -> End | None:
        if not sequence.generated:
            self.totals.update(prompt_tokens=sequence.prompt_length, reused_tokens=sequence.reused)
            if self.limits.prefixes and not sequence.prefix.can_be_cut:
                # The next turn may spell this reply differently, but not this prompt.
                self._prefixes.keep(Prefix(list(sequence.tokens), sequence.prefix.fork(sequence.cached)))
        self.totals["generated_tokens"] += 1
        end = sequence.advance(logits)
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
