"""What paged optimisers share: clipping, and one pass over the trunk and every expert that has a gradient."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from pagemoe.experts.gradients import Consume, Finished, squared_norm
from pagemoe.experts.guard import weak_hook
from pagemoe.experts.module import experts_in, pagers_of, trunk_parameters
from pagemoe.experts.pager import ExpertPager
from pagemoe.experts.parallel import ALONE, PARALLEL_ATTRIBUTE, ParallelContext
from pagemoe.kernels.precision import at_least_fp32
from pagemoe.kernels.rounding import Operand
from pagemoe.loader.plain_trainers import warn_of_partial_clipping
from pagemoe.memory.needs import Training
from pagemoe.models.saved_view import SavedView
from pagemoe.options import check_number
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.header import Spec
from pagemoe.pager.interrupts import Deferred
from pagemoe.pager.layout import Key
from pagemoe.pager.pool import Stream
from pagemoe.pager.spill_file import Rows
from pagemoe.training.change import Change
from pagemoe.training.state import load_state, materialise_state
from pagemoe.training.trunk import TrunkStorage
from pagemoe.training.waves import ExpertPages, wave_and_window, waves_to_step


class DivergedError(PagemoeError):
    """A non-finite gradient came after some experts had already been stepped."""


@dataclass(frozen=True, kw_only=True)
class Rule:
    """An optimiser's maths, for one tensor or the same one of several experts."""

    master_weights: bool = False

    def describe(self) -> str:
        """Names the layout of the state. Runs store this, so it must never change."""
        raise NotImplementedError

    def moments(self, spec: Spec) -> dict[str, Spec]:
        raise NotImplementedError

    def update(self, changes: Sequence[Change], group: Any) -> None:
        raise NotImplementedError

    def state(self, spec: Spec) -> dict[str, Spec]:
        # fp16 has too few exponents for stochastic rounding to save small updates.
        master = spec.dtype == torch.float16 or (self.master_weights and spec.dtype == torch.bfloat16)
        return self.moments(spec) | ({"master": Spec(spec.shape, torch.float32)} if master else {})


def parallel_context_of(model: nn.Module) -> ParallelContext:
    parallel = getattr(model, PARALLEL_ATTRIBUTE, ALONE)
    inner = [pager.parallel for pager in pagers_of(model)] + [
        getattr(m, PARALLEL_ATTRIBUTE, parallel) for m in model.modules()
    ]
    if any(other is not parallel for other in inner):
        raise PagemoeError("distribute and the optimiser must be given the same module, with all its layers")
    return parallel


class PagedOptimizer(torch.optim.Optimizer):
    """`param_groups[0]` holds the experts' settings and no tensors; `param_groups[1]` is the trunk."""

    def __init__(
        self,
        model: nn.Module,
        rule: Rule,
        defaults: dict[str, Any],
        *,
        max_grad_norm: float | None,
        trunk_lr_factor: float,
        step_in_backward: bool,
        seed: int,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise PagemoeError(f"{type(self).__name__} takes the model itself, not its parameters")
        for name, value in (*((k, defaults[k]) for k in ("lr", "weight_decay")), ("trunk_lr_factor", trunk_lr_factor)):
            check_number(name, value)
        if max_grad_norm is not None:
            check_number("max_grad_norm", max_grad_norm, positive=True)
        for module in experts_in(model):
            module.pager.check_trainable(experts=module.anchor.requires_grad)
        self._trunk = {name: p for name, p in trunk_parameters(model).items() if p.requires_grad}
        trunk: list[Tensor] = list(self._trunk.values())
        super().__init__([{"params": []}, {"params": trunk, "lr": defaults["lr"] * trunk_lr_factor}], defaults)
        self.rule, self.max_grad_norm, self.seed = rule, max_grad_norm, seed
        self.view = SavedView(model)
        self.pagers, self.parallel = self.view.pagers, parallel_context_of(model)
        for pager in self.pagers if step_in_backward else ():
            self.parallel.check_unreplicated(pager)
        self.share = self.parallel.share_trunk(trunk)
        self.expert_steps: list[dict[Key, int]] = [{} for _ in self.pagers]
        self.undecayed: set[str] = set()  # tensors of an expert that weight decay leaves alone
        self.grad_norm: float | None = None  # of the last step, before clipping
        self.grad_scale = 1.0  # the next step multiplies every gradient by this
        self.diverged = False  # a step stopped half-way, so the weights are those of no step
        self._stepped_squares: list[float] = []
        self._in_backward, self._reduced = step_in_backward, False
        for number, pager in enumerate(self.pagers):
            self._take_over(pager, number, trunk, step_in_backward)
        planned = next((p for p in (*self.view.trained_pagers, *self.pagers) if p.cache.planner.trunk.nbytes), None)
        self.storage = TrunkStorage([parameter for parameter in trunk if self.share.keeps(parameter)], planned)
        self.share.attach(self.storage.gradient)
        if planned is not None:
            planned.cache.before_plan = weak_hook(self._place_trunk_state)

    @property
    def device(self) -> torch.device:
        """Of the model, whose generator its dropout draws from."""
        devices = chain((pager.cache.planner.device for pager in self.pagers), (p.device for p in self._trunk.values()))
        return next(devices, torch.device("cpu"))

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Only an enabled `GradScaler` asks. It would unscale the trunk's gradients and not the pages."""
        if any(pager.cache.gradients.squares for pager in self.pagers):
            raise PagemoeError("GradScaler cannot unscale paged gradients; use bfloat16, which needs no scaling")
        return False

    def reduce_gradients(self) -> None:
        """Average the gradients over the ranks now, so that `step` need not."""
        with Deferred(whole=True), torch.no_grad():
            for pager in self.pagers:
                self.parallel.reduce_experts(pager)
            self.share.reduce()
            self._reduced = True

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Clip and update. If the gradient is not finite nothing changes, and `grad_norm` shows it."""
        if any(pager.guard.paged() is not self for pager in self.pagers):
            raise PagemoeError("a newer optimiser has taken over this model's experts")
        with torch.enable_grad():
            loss = closure() if closure else None
        self._check_not_diverged()
        for pager in self.pagers:
            pager.guard.check_whole()
        if self.grad_norm is None:
            warn_of_partial_clipping(self.pagers)
        with Deferred(whole=True), torch.no_grad():
            if closure or not self._reduced:
                self.reduce_gradients()
            gradients = self._trunk_gradients()
            norm = self._norm(gradients)
            scale = self.grad_scale * self._clipping(norm)
            stepped = self._stepped_on_all_ranks()
            self.grad_norm = math.hypot(norm, math.sqrt(math.fsum(stepped)))
            if not math.isfinite(norm) and stepped:
                self._diverge()
            self._stepped_squares, self.grad_scale, self._reduced = [], 1.0, False
            if math.isfinite(norm):
                self.diverged = True  # an error, or a second Ctrl-C, leaves this set
                with ExitStack() as stack:  # the first experts arrive while the trunk is stepped
                    waves = [stack.enter_context(waves_to_step(pager.cache)) for pager in self.pagers]
                    self.share.step(partial(self._step_trunk, gradients, scale))
                    for number, own in enumerate(waves):
                        for wave in own:
                            self._step_wave(number, wave, [scale] * len(wave))
                self.diverged = False
        return loss

    def pending_norm(self) -> float:
        """What the next `step` will report as `grad_norm`, if the gradients need no more reducing."""
        with Deferred(), torch.no_grad():
            return math.hypot(self._norm(self._trunk_gradients()), math.sqrt(math.fsum(self._stepped_on_all_ranks())))

    def zero_grad(self, set_to_none: bool = True) -> None:
        with Deferred():
            super().zero_grad(set_to_none)
            self._reduced = False
            if self._stepped_squares:  # experts were stepped in backward, and the trunk now never will be
                self._stepped_squares, self.diverged = [], True
            for pager in self.pagers:
                pager.cache.gradients.clear()

    def state_dict(self) -> dict[str, Any]:
        """Copies the experts' state into memory. `Trainer.save` streams it instead."""
        return materialise_state(self, super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with Deferred(whole=True):
            load_state(self, state_dict)

    def trunk(self) -> dict[str, nn.Parameter]:
        """The parameters that it steps, by the names that seed their rounding and that a run saves them under."""
        return self.view.named(self._trunk)

    def trunk_state(self, parameter: Tensor) -> dict[str, Any]:
        """A trunk parameter's step count and state, made on first use."""
        state = self.state[parameter]
        for key, spec in self.rule.state(Spec.of(parameter)).items():
            known = state.get(key)
            made = self.storage.new_state(key, spec, parameter.device) if known is None else known
            state[key] = self.storage.placed(key, made)
        state.setdefault("step", 0)
        return state

    def _place_trunk_state(self, _: object) -> None:
        for parameter in [parameter for parameter, state in self.state.items() if state]:
            self.trunk_state(parameter)

    def _take_over(self, pager: ExpertPager, number: int, trunk: list[Tensor], step_in_backward: bool) -> None:
        specs = tuple(map(Spec.of, trunk)) if pager.cache.planner.trunk.nbytes else ()
        if (previous := pager.guard.paged()) is not None:
            previous.storage.close()
        pager.cache.define_state(self.rule.state)
        kept, stepped = (
            tuple(spec for spec, parameter in zip(specs, trunk, strict=False) if belongs(parameter))
            for belongs in (self.share.keeps, self.share.steps)
        )
        pager.cache.planner.begin_training(
            Training(trunk=specs, kept=kept, stepped=stepped, state=self.rule.state, step_in_backward=step_in_backward)
        )
        pager.guard.paged = weakref.ref(self)
        pager.guard.watch(trunk)
        pager.cache.gradients.consumer = partial(self._stepping, pager, number) if step_in_backward else None

    def _trunk_gradients(self) -> list[tuple[Tensor, Rows, dict[str, Any]]]:
        found = ((p, self.storage.gradient(p), group) for group in self.param_groups for p in group["params"])
        return [(p, gradient, group) for p, gradient, group in found if gradient is not None and self.share.steps(p)]

    def _norm(self, gradients: list[tuple[Tensor, Rows, dict[str, Any]]]) -> float:
        """Of the whole model: each tensor counts on the one rank that owns it."""
        squares = [squared_norm(gradient, device=p.device) for p, gradient, _ in gradients if self.share.owns(p)]
        for pager in self.pagers:
            pager.cache.gradients.refresh()
            owned = {index: self.parallel.owned(layer) for index, layer in pager.layers.items()}
            squares += [square for (i, e), square in pager.cache.gradients.squares.items() if e in owned[i]]
        # fsum is exact, so the order in which experts happened to finish cannot matter.
        own = math.fsum(torch.stack(squares).tolist()) if squares else 0.0
        return self.grad_scale * math.sqrt(math.fsum(self.parallel.gather(own)))

    def _stepped_on_all_ranks(self) -> list[float]:
        return list(chain(*self.parallel.gather(self._stepped_squares))) if self._in_backward else []

    def _clipping(self, norm: float) -> float:
        return 1.0 if self.max_grad_norm is None else min(1.0, self.max_grad_norm / (norm + 1e-6))

    def _step_trunk(self, gradients: list[tuple[Tensor, Rows, dict[str, Any]]], scale: float) -> None:
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.trunk().items()}
        for parameter, gradient, group in gradients:
            state = self.trunk_state(parameter)
            state["step"] += 1
            tensors = {key: value for key, value in state.items() if key != "step"}
            change = self._change(parameter.detach(), gradient, tensors, state["step"], scale, names.get(parameter, ""))
            self.rule.update([change], group)

    @contextmanager
    def _stepping(self, pager: ExpertPager, number: int, keys: Sequence[Key]) -> Iterator[Consume]:
        """Step each expert as its backward ends. The global norm is not known yet, so each is clipped alone."""
        self._check_not_diverged()
        size, window = wave_and_window(pager.cache, [pager.cache.state])
        with Stream(pager.cache.state, keys, write=True, window=window) as states:

            def consume(finished: Sequence[Finished]) -> None:
                for part in (finished[start : start + size] for start in range(0, len(finished), size)):
                    squares = [float(square) for _, _, square in part]
                    self._stepped_squares += squares
                    if not all(map(math.isfinite, squares)):
                        self._diverge()
                    wave = [ExpertPages(weights, gradient, states.open(gradient.key)) for gradient, weights, _ in part]
                    self._step_wave(number, wave, [self._clipping(math.sqrt(square)) for square in squares])
                    states.release(gradient.key for gradient, _, _ in part)

            yield consume

    def _check_not_diverged(self) -> None:
        if self.diverged:
            raise PagemoeError(
                "a step or a load stopped half-way, so only some weights have changed; "
                "load the last save, or make a new optimiser to go on from these weights"
            )

    def _diverge(self) -> None:
        self.diverged = True
        raise DivergedError("a gradient is not finite, and stepping in backward cannot undo the experts it has stepped")

    def _step_wave(self, number: int, wave: Sequence[ExpertPages], scales: Sequence[float]) -> None:
        """Its experts are of one layer."""
        pager, steps, changes = self.pagers[number], self.expert_steps[number], defaultdict(list)
        for (weights, (key, gradients, _), state), scale in zip(wave, scales, strict=True):
            steps[key] = steps.get(key, 0) + 1
            pager.cache.trained.mark_changed(key)
            pager.layers[key[0]].version += 1
            for name, grad in gradients.items():
                own = {k.removeprefix(name + "."): t for k, t in state.tensors.items() if k.startswith(name + ".")}
                change = self._change(weights[name], grad, own, steps[key], scale, f"{number} {key} {name}")
                changes[name].append(replace(change, fresh=state.fresh))
        for name, alike in changes.items():
            self.rule.update(alike, self.param_groups[0] | ({"weight_decay": 0.0} if name in self.undecayed else {}))

    def _change(
        self, tensor: Tensor, grad: Rows, state: Mapping[str, Rows], step: int, scale: float, name: str
    ) -> Change:
        def operand(rows: Rows, part: str) -> Operand:
            return Operand(rows, at_least_fp32(tensor.dtype), tensor.device, (self.seed, step, name, part))

        operands = {part: operand(rows, part) for part, rows in state.items()}
        weight, gradient = operand(tensor, "weight"), operand(grad, "grad")
        gradient.factor = scale
        if "master" in operands:
            weight = operands.pop("master")
            weight.mirror = tensor
        return Change(weight, gradient, operands, step)
