"""The training loop of `pagemoe train`: steps, evaluations, metrics and saves."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

from pagemoe.models.paged import PagedModel
from pagemoe.pager.errors import PagemoeError
from pagemoe.training.best import BestRun
from pagemoe.training.evaluation import evaluate, on_device
from pagemoe.training.metrics import Metrics
from pagemoe.training.optimizer import DivergedError
from pagemoe.training.setup import Phase, TrainingSetup

OnEvaluation = Callable[[int, float, bool], None]  # the step, its held-out loss, and whether it was kept as the best

MOST_SKIPS = 10  # non-finite steps in a row
_EVALUATIONS_FOR_BEST = 10  # unless their interval is given
_LOGGED_STATS = ("hits", "misses", "bytes_read", "bytes_written")
_LOGGED_TIMES = ("stall_seconds", "link_seconds")


@dataclass(frozen=True, kw_only=True)
class Summary:
    step: int
    loss: float | None
    val_loss: float | None
    initial_val_loss: float | None
    best_step: int | None
    best_val_loss: float | None
    tok_s: float | None
    bytes_written: int
    interrupted: bool


class _Stopped(Exception):
    """Ends an evaluation early."""


class Loop:
    def __init__(self, setup: TrainingSetup, phase: Phase, *, eval_every: int | None = None) -> None:
        self.setup, self.trainer = setup, setup.start()
        self.model = cast(PagedModel, self.trainer.model)
        self.parallel = setup.parallel
        self.stop_requested = False  # set from a signal handler: the step in hand ends, then the run is saved
        self._phase, self._eval_every, self._out = phase, eval_every, setup.request.out
        self._saved_step = self.trainer.steps if setup.saved else None
        self._saved_bytes = self._tokens = 0
        self._seconds = 0.0
        self.parallel.agree({"--eval-every": eval_every})
        self._metrics: Metrics | None = None
        self._best: BestRun | None = None
        with ExitStack() as stack:
            stack.enter_context(closing(self.trainer))
            if setup.request.keep_best and setup.held_out is not None:
                best = BestRun(self._out, self.trainer, setup.held_out.fingerprint, resumed=setup.saved is not None)
                self._best = stack.enter_context(closing(best))
                self._eval_every = eval_every or -(-(setup.recipe.steps or 1) // _EVALUATIONS_FOR_BEST)
            with self.parallel.together():
                if self.parallel.leads:
                    metrics = Metrics(self._out, self._saved_step, setup.request.log_to, self.trainer.notes)
                    self._metrics = stack.enter_context(closing(metrics))
            self.close = stack.pop_all().close

    def run(self, on_step: Callable[[dict[str, Any]], None], on_evaluation: OnEvaluation) -> Summary:
        trainer, notes, last = self.trainer, self.trainer.notes, self.setup.recipe.steps or 0
        if self._saved_step is None:
            notes["initial_val_loss"] = self._evaluate(on_evaluation)
        skips = 0
        while trainer.steps < last and not self._stopping():
            record = self._step()
            on_step(record)
            skips = skips + 1 if record["skipped"] else 0
            if skips == MOST_SKIPS:
                raise PagemoeError(f"{skips} steps in a row had non-finite gradients; {self._way_back()}")
            if not skips and trainer.steps < last:
                self._between_steps(on_evaluation)
        self._save()
        val_loss = self._evaluate(on_evaluation)
        [spilled] = self.parallel.total([self.model.pager.stats().bytes_written])
        return Summary(
            step=trainer.steps,
            loss=notes.get("loss"),
            val_loss=val_loss,
            initial_val_loss=notes.get("initial_val_loss"),
            best_step=self._best.step if self._best else None,
            best_val_loss=self._best.loss if self._best and self._best.step is not None else None,
            tok_s=self._tokens / self._seconds if self._tokens else None,
            bytes_written=spilled + self._saved_bytes,
            interrupted=self._stopping(),
        )

    def _stopping(self) -> bool:
        """A signal reaches each rank at another moment, or only one, and all must stop at the same point."""
        return any(self.parallel.gather(self.stop_requested))

    def _step(self) -> dict[str, Any]:
        recipe, notes = self.setup.recipe, self.trainer.notes
        start, before = time.perf_counter(), self.model.pager.stats()
        edges = [notes["position"] + i * recipe.batch_size // recipe.grad_accum for i in range(recipe.grad_accum + 1)]
        batches = [self.setup.data.batch(a, b - a, recipe.seed) for a, b in pairwise(edges)]
        try:
            result = self.trainer.train_step(on_device(batch, self.model) for batch in batches)
        except DivergedError as error:
            raise PagemoeError(f"{error}; {self._way_back()}") from error
        notes["position"] = edges[-1]
        if not result.skipped:
            notes["loss"] = result.loss
        tokens, seconds = sum(int(b["attention_mask"].sum()) for b in batches), time.perf_counter() - start
        self._tokens, self._seconds, after = self._tokens + tokens, self._seconds + seconds, self.model.pager.stats()
        names = (*_LOGGED_STATS, *_LOGGED_TIMES)
        moved = dict(zip(names, self.parallel.total([after[name] - before[name] for name in names]), strict=True))
        moved |= {name: moved[name] / self.parallel.size for name in _LOGGED_TIMES}
        return self._log(**vars(result), tokens=tokens, seconds=seconds, **moved)

    def _between_steps(self, on_evaluation: OnEvaluation) -> None:
        save_every, steps = self.setup.request.save_every, self.trainer.steps
        if self._eval_every and steps % self._eval_every == 0:
            self._evaluate(on_evaluation)
        if save_every and steps % save_every == 0:
            self._save()

    def _evaluate(self, on_evaluation: OnEvaluation) -> float | None:
        if self.setup.held_out is None or self._stopping():
            return None
        report = self._phase("Evaluating")

        def progress(done: int, total: int) -> None:
            stopping = self._stopping()
            report(total if stopping else done, total)
            if stopping:
                raise _Stopped

        try:
            loss = evaluate(self.model, self.setup.held_out, self.setup.recipe.micro_batch_size, progress).loss
        except _Stopped:
            return None
        record, improves = self._log(val_loss=loss), self._best is not None and loss < self._best.loss
        if self._best is not None and improves:
            saving = self._phase("Saving the best")
            self._saved_bytes += self._best.save(loss)
            saving(1, 1)
        on_evaluation(self.trainer.steps, loss, improves)
        return record["val_loss"]

    def _save(self) -> None:
        if self._saved_step != self.trainer.steps:
            progress = self._phase("Saving")
            self._saved_bytes += self._log(saved_bytes=self.trainer.save(self._out))["saved_bytes"]
            self._saved_step = self.trainer.steps
            progress(1, 1)

    def _way_back(self) -> str:
        if self._saved_step is None:
            return "nothing was saved, so start again with a lower --lr"
        return f"the last save is step {self._saved_step} in {self._out}: train on from it as SOURCE with a lower --lr"

    def _log(self, **values: Any) -> dict[str, Any]:
        record = {"step": self.trainer.steps} | {k: v if math.isfinite(v) else None for k, v in values.items()}
        if self._metrics is not None:
            self._metrics.add(record)
        return record
