"""Continuous batching: which jobs each pass serves, and which KV caches stay within the budget."""

import threading
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pagemoe.checkpoint import internals
from pagemoe.experts.module import experts_in
from pagemoe.pager.errors import PagemoeError
from pagemoe.serving.model_runner import ModelRunner, Segment
from pagemoe.serving.prefix_cache import Prefix, PrefixCache, common_start
from pagemoe.serving.sequence import End, Job

_HEADROOM_SHARE = 32  # a job starts only if this part of a context is free for it to grow into
_WORTH_WAITING = 16  # tokens that a job must stand to reuse, to sit out a pass


@dataclass(frozen=True, kw_only=True)
class Limits:
    context: int  # tokens in one sequence
    cache_tokens: int  # in all sequences, kept prefixes included; at least `context`
    pass_tokens: int
    batch: int
    queue: int


class Busy(PagemoeError):
    """The queue is full."""


class _Abandoned(PagemoeError):
    """Nobody wants the result of the pass that is running. A graph's check would take any other type for a fault."""


class Scheduler:
    """One thread calls `step`. Any thread may `submit`, and read `jobs`, `running`, `cache_tokens` and `totals`."""

    def __init__(self, model: Any, limits: Limits) -> None:
        self.limits, self.totals = limits, Counter[str]()
        self.running: list[Job] = []  # oldest first
        self.cache_tokens = 0
        self.closing: Exception | None = None  # once set, every job ends with this error
        self._waiting: deque[Job] = deque()
        self._arrival = threading.Condition()  # guards moves between `_waiting` and `running`
        self._runner, self._prefixes = ModelRunner(model), PrefixCache()
        self._trunk = model.pager.planner.trunk
        self._in_pass: Sequence[Job] = ()
        self._state_tokens = 0
        self._can_cut = False  # whether a cache can stand for any start of its tokens
        for module in experts_in(model):
            module.register_forward_pre_hook(self._check_wanted)

    @property
    def jobs(self) -> list[Job]:
        with self._arrival:
            return [*self.running, *self._waiting]

    @torch.inference_mode()
    def rehearse(self) -> None:
        """Compile the kernels before anyone waits for them, and learn what a recurrent state costs."""
        segment = Segment([0], 0, None)
        for segment.start in range(min(2, self.limits.context)):
            self._runner.run([segment])
        self._state_tokens = -(-internals.recurrent_bytes(segment.cache) // self._trunk.cache_per_token)
        self._can_cut = Prefix([], segment.cache).can_be_cut

    def submit(self, jobs: Sequence[Job]) -> None:
        """Takes all of them or none."""
        with self._arrival:
            self.check_room(len(jobs))
            self._waiting += jobs
            self._arrival.notify()

    def check_room(self, count: int) -> None:
        if sum(not job.cancelled for job in self.jobs) + count > self.limits.batch + self.limits.queue:
            raise Busy(f"the server is full, with {self.limits.batch} running and {self.limits.queue} queued at most")

    def wait(self, seconds: float) -> bool:
        """Whether there is work, after waiting this long at most for some."""
        with self._arrival:
            return bool(self._arrival.wait_for(lambda: self.jobs, seconds))

    @torch.inference_mode()
    def step(self) -> None:
        """Run one pass, or one for each job if the model's sequences cannot share."""
        for job in self.jobs:
            if job.cancelled or self.closing:
                self._end(job, End("cancelled", self.closing))
        self._admit()
        work = self._share_out()
        self._trim_prefixes()
        for group in [work] if self._runner.shared and work else [{job: count} for job, count in work.items()]:
            self._serve(group)
        self._trim_prefixes()

    def _cost(self, holders: Sequence[Job | Prefix]) -> int:
        return sum(len(holder.tokens) + self._state_tokens for holder in holders)

    def _admit(self) -> None:
        """Few replies reach their limit, so none reserves it. When the cache is full, the youngest job steps back."""
        limits = self.limits
        with self._arrival:
            while len(self.running) > 1 and self._cost(self.running) > limits.cache_tokens:
                job = self.running.pop()
                job.cache, job.cached = None, 0
                self._waiting.appendleft(job)
                self.totals["preemptions"] += 1
            while self._waiting and len(self.running) < limits.batch:
                together = [*self.running, self._waiting[0]]
                headroom = len(together) * max(1, limits.context // _HEADROOM_SHARE)
                if self.running and self._cost(together) + headroom > limits.cache_tokens:
                    break
                self.running.append(self._waiting.popleft())

    def _share_out(self) -> dict[Job, int]:
        """The tokens that each job gets in the next pass: one for each reply under way, and the rest for prompts."""
        work = {job: 1 for job in self.running if job.cached and job.cached + 1 == len(job.tokens)}
        most = self.limits.pass_tokens
        for job in self.running:
            if job in work or (room := most - sum(work.values())) <= 0:
                continue
            if job.cache is None:
                self._reuse(job)
                if self._should_wait(job, work):
                    job.cache, job.cached = None, 0
                    continue
            if self._trunk.score_heads:  # the plan has room for a square of attention scores
                room = min(room, max(1, most * most // len(job.tokens)))
            work[job] = min(room, len(job.tokens) - job.cached)
        return work

    def _reuse(self, job: Job) -> None:
        in_use = (other.prefix for other in self.running if other.cached)
        job.cached, job.cache = self._prefixes.find(job.tokens[:-1], in_use)  # the last token must give its logits
        if not job.generated:
            job.reused = job.cached

    def _should_wait(self, job: Job, work: dict[Job, int]) -> bool:
        """Whether this pass computes most of what is left of the prompt for another job, as with `n` choices."""
        coming = (other.tokens[: other.cached + count] for other, count in work.items() if count > 1)
        shared = max((common_start(tokens, job.tokens[:-1]) for tokens in coming), default=0)
        return self._can_cut and shared - job.cached >= max(_WORTH_WAITING, len(job.tokens) - shared)

    def _trim_prefixes(self) -> None:
        kept = self._prefixes.kept
        while kept and self._cost([*self.running, *kept]) > self.limits.cache_tokens:
            del kept[0]
        self.cache_tokens = self._cost([*self.running, *kept])

    def _serve(self, work: dict[Job, int]) -> None:
        logits = self._run(work)
        if isinstance(logits, End):
            for job in work:
                if len(work) == 1 or job.cancelled or self.closing:
                    self._end(job, logits)
                else:  # alone, only the job that is at fault fails
                    self._serve({job: min(work[job], len(job.tokens) - job.cached)})
            return
        for job, row in zip(work, logits, strict=True):
            try:
                end = self._advance(job, row) if job.cached == len(job.tokens) else None
            except Exception as error:  # whatever goes wrong with one reply is that reply's alone
                job.cache, job.cached, end = None, 0, End("error", error)
            if end is not None:
                self._end(job, end)

    def _run(self, work: dict[Job, int]) -> torch.Tensor | End:
        """The logits, or why there are none. Either way each job's cache holds just `cached` tokens afterwards."""
        segments = [Segment(job.tokens[job.cached : job.cached + n], job.cached, job.cache) for job, n in work.items()]
        self._in_pass = list(work)
        try:
            logits = self._runner.run(segments)
        except Exception as error:  # a failed read, too little memory, or a fault in the model's code
            for job in work:  # only some layers have taken the new tokens
                sound = job.cached and job.prefix.can_be_cut
                job.cached, job.cache = (job.cached, job.prefix.fork(job.cached)) if sound else (0, None)
            return End("cancelled", self.closing) if isinstance(error, _Abandoned) else End("error", error)
        finally:
            self._in_pass = ()
        for job, segment in zip(work, segments, strict=True):
            job.cache, job.cached = segment.cache, job.cached + len(segment.tokens)
        self.totals.update(passes=1, pass_sequences=len(work))
        return logits

    def _advance(self, job: Job, logits: torch.Tensor) -> End | None:
        if not job.generated:
            self.totals.update(prompt_tokens=job.prompt_length, reused_tokens=job.reused)
            if not job.prefix.can_be_cut:  # the next turn may spell this reply differently, but not this prompt
                self._prefixes.keep(Prefix(list(job.tokens), job.prefix.fork(job.cached)))
        self.totals["generated_tokens"] += 1
        return job.advance(logits)

    def _end(self, job: Job, end: End) -> None:
        with self._arrival:
            (self.running if job in self.running else self._waiting).remove(job)
        prefix = job.prefix
        job.end(end)
        if prefix.tokens and end.error is None:
            self._prefixes.keep(prefix)

    def _check_wanted(self, *_: Any) -> None:
        """A long prompt can take minutes, so a pass stops at the next layer once all its jobs are cancelled."""
        if self._in_pass and (self.closing or all(job.cancelled for job in self._in_pass)):
            raise _Abandoned("the pass was abandoned")
