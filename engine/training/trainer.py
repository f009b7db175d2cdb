"""`Trainer`: accumulation, the router's losses, the schedule and saving, around any module."""

import inspect
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pagemoe.checkpoint.manifest import read_manifest
from pagemoe.checkpoint.run import Run
from pagemoe.experts.balance import recording, router_losses
from pagemoe.experts.parallel import PARALLEL_ATTRIBUTE
from pagemoe.loader.model import tokens_in
from pagemoe.models.loss import IGNORED, targets_of
from pagemoe.models.paged import PagedModel
from pagemoe.options import TrainConfig, check_type
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.interrupts import Deferred
from pagemoe.torch_internals import accumulating, transforms_active
from pagemoe.training.accumulation import may_interleave, run_interleaved
from pagemoe.training.configured import learning_rate, optimizer_for
from pagemoe.training.forward_passes import ForwardPass, passes_behind
from pagemoe.training.resume import resume, view_for
from pagemoe.training.run_writer import RunWriter


@dataclass(frozen=True, kw_only=True)
class StepResult:
    loss: float  # over the whole batch, without the router's losses
    grad_norm: float  # before clipping
    lr: float
    skipped: bool  # the gradient was not finite, and nothing changed


@dataclass
class _Accumulation:
    """`divisor` is the step's total weight, or a guess at it that the optimiser corrects for.

    Weights are sums over the ranks, and the loss is this rank's part.
    """

    divisor: int = 0
    weights: list[int] = field(default_factory=list)
    loss: float = 0.0


class Trainer:
    def __init__(self, model: nn.Module, config: TrainConfig | None = None) -> None:
        check_type("config", config or TrainConfig(), TrainConfig)
        self.model, self.config = model.train(), config or TrainConfig()
        self.optimizer = optimizer_for(model, self.config)
        self.parallel = self.optimizer.parallel
        self.steps = 0  # taken so far, not counting skipped ones
        self.notes: dict[str, Any] = {}  # saved and loaded with the run
        self._pending, self._last_pass = _Accumulation(), ForwardPass()
        self._in_backward = False
        self._writer: RunWriter | None = None
        self._set_learning_rate()
        for pager in self.optimizer.pagers:
            pager.on_close.append(self.close)
            pager.cache.planner.offload_activations(self.config.offload_activations)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or transforms_active():
            return self.model(*args, **kwargs)
        config, arguments, penalty = self.config, _by_name(self.model, args) | kwargs, None
        pagers = self.optimizer.view.trained_pagers or self.optimizer.pagers
        with Deferred(), recording(pagers if config.balance_coef or config.z_coef else []) as records:
            output = self.model(*args, **kwargs)
        if records:
            balance, z = router_losses(records, arguments.get("attention_mask"), self.parallel)
            penalty = config.balance_coef * balance + config.z_coef * z
        self._last_pass, loss = ForwardPass(self._weight_of(arguments), penalty), _loss_in(output)
        self._last_pass.mark(self, loss, output, getattr(output, "__dict__", None))
        if loss is not None and loss.grad_fn is not None:
            loss.register_hook(self._refuse_direct_backward)
        return output

    def backward(self, loss: Tensor) -> None:
        """Add one micro-batch, weighted by its labelled tokens, to this step's gradients."""
        with Deferred(whole=self.config.step_in_backward):
            earlier = len(self._pending.weights)
            try:
                self._backward(loss)
            except BaseException as error:
                if len(self._pending.weights) > earlier:
                    self._start_step_again()
                    error.add_note("This step's gradients were dropped: give all of its micro-batches again.")
                raise
            if len(self._pending.weights) >= self.config.grad_accum:
                self.optimizer.reduce_gradients()

    def _backward(self, loss: Tensor) -> None:
        if getattr(self.model, PARALLEL_ATTRIBUTE, self.parallel) is not self.parallel:
            raise PagemoeError("call distribute before making the optimiser or the Trainer")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise PagemoeError("backward needs a scalar loss; a language model gives one when it is given labels")
        passes, pending = passes_behind(loss, self) or [self._last_pass], self._pending
        self._last_pass = ForwardPass()
        weights = self.parallel.total([each.weight for each in passes])
        own, weight = sum(each.weight for each in passes), sum(weights)
        pending.weights.append(weight)
        for each in passes:
            each.counted = True
        if weight == 0:
            return
        pending.divisor = pending.divisor or weight * self.config.grad_accum
        # A rank with no labels goes through backward all the same, since the others need its experts.
        pending.loss += float(loss.detach()) * own if own else 0.0
        total = loss * (own * self.parallel.size / weight)
        for each, share in zip(passes, weights, strict=True):
            total = total if each.penalty is None else total + each.penalty * (share / weight)
        self._in_backward = True
        try:
            (total * (weight / pending.divisor)).backward()
        finally:
            self._in_backward = False

    def step(self) -> StepResult | None:
        """Update once `grad_accum` micro-batches have been through `backward`. Until then, do nothing."""
        return self._update() if len(self._pending.weights) >= self.config.grad_accum else None

    def train_step(self, micro_batches: Iterable[Mapping[str, Any]]) -> StepResult:
        """One whole step, over any number of micro-batches of keyword arguments."""
        batches = list(micro_batches)
        if not batches or not all(isinstance(batch, Mapping) for batch in batches):
            raise PagemoeError("train_step takes a list of one or more dicts of keyword arguments")
        if self.config.step_in_backward and len(batches) > 1:
            raise PagemoeError("stepping in backward keeps no gradients to accumulate, so give one micro-batch")
        self._check_between_steps("train_step")
        self.parallel.agree({"number of micro-batches": len(batches)})
        with Deferred(whole=self.config.step_in_backward):
            [self._pending.divisor] = self.parallel.total([sum(map(self._weight_of, batches))])
            try:
                self._accumulate(batches)
            except BaseException:
                self._start_step_again()
                raise
            return self._update()

    def save(self, path: str | os.PathLike[str]) -> int:
        """Write what changed since the last save, atomically, and return the bytes written.

        The folder is this trainer's alone until it is closed or saves elsewhere.
        """
        self._check_between_steps("save")
        if self.optimizer.diverged:
            raise PagemoeError("this trainer stopped in the middle of a step or a load, so its state must not be saved")
        with Deferred():
            return self.claim(path).save(self.optimizer, {"steps": self.steps, "notes": self.notes})

    @Deferred(whole=True)
    def load(self, path: str | os.PathLike[str]) -> None:
        """Continue a run: its weights, optimiser state, step count and random state replace the present ones."""
        with self.parallel.together():
            read_manifest(Path(path).expanduser())  # claiming would make a folder of a mistyped path
        held, writer = self._writer, self.claim(path)
        try:
            with self.parallel.together():
                run = Run(writer.folder)
                view = view_for(run, self.optimizer)
                self._start_step_again()
                resume(run, view, self.optimizer)
        except BaseException:
            if writer is not held:
                self.close()
            raise
        writer.continue_from(run, view)
        self.steps, self.notes = run.manifest.training["steps"], run.manifest.training["notes"]
        self._set_learning_rate()

    def claim(self, path: str | os.PathLike[str]) -> RunWriter:
        folder = Path(path).expanduser().resolve()
        if self._writer is None or self._writer.folder != folder:
            writer = RunWriter(folder, self.parallel)
            self.close()
            self._writer = writer
        return self._writer

    def close(self) -> None:
        """Let another writer have the run folder."""
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _accumulate(self, batches: list[Mapping[str, Any]]) -> None:
        def work(batch: Mapping[str, Any]) -> None:
            self._backward(_loss_in(self(**batch)))  # type: ignore[arg-type]

        # A wrapper may keep state on itself around its call of the model, so it is not interleaved.
        model, several = self.model, len(batches) > 1
        if several and isinstance(model, PagedModel) and model.training and may_interleave(model, self.parallel):
            model.pager.cache.planner.begin_training(tokens=max(map(tokens_in, batches)), micro_batches=len(batches))
            run_interleaved(model.pager, [partial(work, batch) for batch in batches])
        else:
            for batch in batches:
                work(batch)

    def _start_step_again(self) -> None:
        self._pending = _Accumulation()
        self.optimizer.zero_grad()

    @Deferred(whole=True)
    def _update(self) -> StepResult:
        pending, self._pending = self._pending, _Accumulation()
        total, lr = sum(pending.weights), self.optimizer.param_groups[0]["lr"]
        self.optimizer.grad_scale = pending.divisor / total if total else 1.0
        self.optimizer.step()
        self.optimizer.zero_grad()
        norm = self.optimizer.grad_norm
        assert norm is not None
        if math.isfinite(norm):
            self.steps += 1
            self._set_learning_rate()
        [loss] = self.parallel.total([pending.loss])
        return StepResult(loss=loss / max(total, 1), grad_norm=norm, lr=lr, skipped=not math.isfinite(norm))

    def _set_learning_rate(self) -> None:
        experts, trunk = self.optimizer.param_groups[:2]
        experts["lr"] = learning_rate(self.config, self.steps)
        trunk["lr"] = experts["lr"] * self.config.trunk_lr_factor

    def _weight_of(self, arguments: Mapping[str, Any]) -> int:
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        labels, built = tensors.pop("labels", None), self.optimizer.view.built
        per_token = labels is not None and labels.dim() == 2 and labels.shape in [t.shape[:2] for t in tensors.values()]
        speaker = built if per_token and built is not None else self.model
        if "shift_labels" in arguments or getattr(speaker, "generation_config", None) is not None:
            labels = targets_of(dict(arguments))
        if isinstance(labels, Tensor) and not labels.is_floating_point():
            return int((labels != IGNORED).sum())
        return int(not tensors or any(tensor.numel() for tensor in tensors.values()))

    def _check_between_steps(self, action: str) -> None:
        if self._pending.weights:
            raise PagemoeError(f"cannot {action} with {len(self._pending.weights)} micro-batches waiting for a step")

    def _refuse_direct_backward(self, _: Tensor) -> None:
        if not self._in_backward and accumulating():  # `torch.autograd.grad` is welcome
            raise RuntimeError("call trainer.backward(loss), not loss.backward(): the trainer weights micro-batches")


def _by_name(model: nn.Module, args: tuple[Any, ...]) -> dict[str, Any]:
    """Positional arguments under their names in `forward`, or their numbers where it takes `*args`."""
    parameters = inspect.signature(model.forward).parameters.values() if args else ()
    names = [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]
    return {names[place] if place < len(names) else str(place): value for place, value in enumerate(args)}


def _loss_in(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        output = output["loss"] if "loss" in output else None  # noqa: SIM401
    elif isinstance(output, tuple | list) and output and not hasattr(output, "loss"):
        output = output[0]
    output = getattr(output, "loss", output)
    return output if isinstance(output, Tensor) else None
