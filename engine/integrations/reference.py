"""The reference model of preference tuning: the policy itself, run on a frozen copy of whatever it trains."""

import hashlib
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from pagemoe.checkpoint.identity import fingerprint
from pagemoe.checkpoint.manifest import REFERENCE_TRUNK
from pagemoe.checkpoint.run import Run
from pagemoe.experts.cache import ExpertCache
from pagemoe.experts.module import experts_in, trunk_parameters
from pagemoe.loader.model import PagedCausalLM
from pagemoe.memory.plan import WINDOW
from pagemoe.models.paged import paged_models_in
from pagemoe.models.restore import check_match, restore_pages
from pagemoe.models.saved_view import SavedView
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.interrupts import Deferred
from pagemoe.pager.layout import Key
from pagemoe.pager.spill_file import copy_rows

# A cache has one pool for a reference, so a newer one takes over the room of the last.
_trunks: "weakref.WeakKeyDictionary[ExpertCache, dict[str, Tensor]]" = weakref.WeakKeyDictionary()


class Reference(nn.Module):
    """Frozen weights, and with LoRA the slots of the base experts, are the policy's own."""

    def __init__(self, policy: PagedCausalLM) -> None:
        super().__init__()
        vars(self)["policy"] = policy  # not a child: a trainer must not find the policy's parameters here
        self._cache = cache = policy.pager.cache
        trained = {name: p for name, p in trunk_parameters(policy).items() if p.requires_grad}
        earlier = _trunks.pop(cache, {})
        more = sum(p.nbytes for p in trained.values()) - sum(tensor.nbytes for tensor in earlier.values())
        earlier.clear()
        with Deferred(whole=True):
            cache.planner.trunk = replace(cache.planner.trunk, nbytes=cache.planner.trunk.nbytes + more)
            cache.reference.clear()
            for layer, pages in cache.trained.layers.items():
                cache.define(cache.reference, layer, pages)
            # Planned as training from here on, and its slots are given up before the copy needs their room.
            cache.planner.begin_training()
            with cache.in_use():
                self.trunk = _trunks[cache] = {name: p.detach().clone() for name, p in trained.items()}
                self._copy_changed_pages()

    def __getattr__(self, name: str) -> Any:
        """The config, the device and the rest are the policy's."""
        return getattr(vars(self)["policy"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if _trunks.get(self._cache) is not self.trunk:
            raise PagemoeError("a newer trainer has taken over this model's reference")
        # Beside a loss, logits are computed when read, which would be with the policy's head.
        if kwargs.get("labels") is not None and not kwargs.get("fused_lm_head"):
            raise PagemoeError("the reference model gives logits or log-probabilities, not a loss; leave out labels")
        args, kwargs = tuple(map(_detached, args)), {name: _detached(value) for name, value in kwargs.items()}
        with Deferred(), self._cache.reading_reference(), self._frozen():
            return torch.func.functional_call(self.policy, self.trunk, args, kwargs)

    def restore(self, run: Run) -> None:
        """Become the reference that a checkpoint was trained against."""
        if not (files := run.files(REFERENCE_TRUNK)):
            raise PagemoeError(
                f"{run.folder} was trained with no reference model; give it to build_paged to start anew"
            )
        saved = files[0][1]
        for name in saved.keys() | self.trunk.keys():
            check_match(run, name, saved.get(name), self.trunk.get(name))
        restore_pages(run, {0: self.policy.pager}, ("reference",))
        for name, tensor in self.trunk.items():
            copy_rows(tensor, saved[name])

    @torch.no_grad()
    def move_toward_policy(self, share: float) -> None:
        with Deferred(whole=True):
            for name, tensor in self.trunk.items():
                tensor.lerp_(self.policy.get_parameter(name).to(tensor.dtype), share)
            for ours, theirs in self._side_by_side(sorted(self._cache.trained.versions)):
                ours.lerp_(theirs, share)

    @contextmanager
    def _frozen(self) -> Iterator[None]:
        """With gradients on but nothing to take them, it runs the policy's kernels, and so starts with its bits."""
        with ExitStack() as stack, torch.enable_grad():
            stack.callback(self.policy.train, self.policy.training)
            self.policy.eval()
            for module in experts_in(self.policy):
                stack.callback(module.anchor.requires_grad_, module.anchor.requires_grad)
                module.anchor.requires_grad_(False)
            yield

    def _copy_changed_pages(self) -> None:
        """Pages that are still as a checkpoint or a run holds them are read from there."""
        origins = {key: self._cache.trained.saved_origin(key) for key in sorted(self._cache.trained.versions)}
        for key, origin in origins.items():
            if origin is not None:
                self._cache.reference.redirect(key, origin)
        for ours, theirs in self._side_by_side([key for key, origin in origins.items() if origin is None]):
            ours.copy_(theirs)

    def _side_by_side(self, keys: list[Key]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tensor of these pages, to be written, with the policy's."""
        with (
            self._cache.in_use(),
            self._cache.reference.stream(keys, write=True, window=WINDOW) as ours,
            self._cache.trained.stream(keys, window=WINDOW) as theirs,
        ):
            for own, other in zip(ours, theirs, strict=True):
                yield from ((tensor, other.tensors[name]) for name, tensor in own.tensors.items())


class ReferenceSync(TrainerCallback):
    """TRL's `sync_ref_model`, whose own callback would move only parameters."""

    def __init__(self, reference: Reference) -> None:
        if reference.provenance.lora is not None:
            raise PagemoeError("sync_ref_model cannot mix adapters as it mixes weights; turn it off, or train those")
        self._reference = reference

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step % args.ref_model_sync_steps == 0:
            self._reference.move_toward_policy(args.ref_model_mixup_alpha)


def digest(module: nn.Module) -> str:
    """Names a model's weights, as TRL's cache of log-probabilities needs. It streams what its source lacks."""
    view, total = SavedView(module), hashlib.sha256()

    def add(name: object, tensor: Tensor) -> None:
        total.update(repr((name, tensor.dtype)).encode())
        total.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)

    tensors = view.tensors()
    for name in sorted(view.changed()):
        add(name, tensors[name])
    for model in paged_models_in(module):
        origin, cache = model.provenance, model.pager.cache
        total.update(repr((fingerprint(origin.checkpoint), model.dtype, origin.lora, origin.adapter_checksum)).encode())
        for pool in (cache.weights, cache.adapters):
            with cache.in_use(), pool.stream(sorted(pool.versions), window=WINDOW) as pages:
                for key, page, _ in pages:
                    for name, tensor in page.items():
                        add((key, name), tensor)
    return total.hexdigest()


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
