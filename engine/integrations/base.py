"""What `paged_trainer` changes in transformers' Trainer itself: the optimiser, the norm, saving and resuming."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Trainer
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from pagemoe.experts.module import pagers_of
from pagemoe.integrations import checkpoints
from pagemoe.integrations.optimizers import optimizer_from
from pagemoe.integrations.reference import Reference
from pagemoe.models.paged import paged_models_in
from pagemoe.pager.errors import PagemoeError
from pagemoe.training.optimizer import PagedOptimizer

_REFUSED = {
    "fp16": "paged gradients cannot be unscaled; use bf16",
    "deepspeed": "it cannot see paged experts; for several GPUs, use pagemoe.distribute and pagemoe.Trainer",
    "fsdp": "it cannot see paged experts; for several GPUs, use pagemoe.distribute and pagemoe.Trainer",
    "torch_compile": "the pager reads each routing on the host",
    "use_liger_kernel": "it replaces the model's forward",
    "use_vllm": "vLLM would load every expert; without it, rollouts are paged",
    "use_transformers_continuous_batching": "its cache is outside the budget; rollouts are batched without it",
}


class PagedBase(Trainer):
    """Under PEFT the experts are frozen, so the optimiser, clipping and checkpoints stay transformers' own."""

    is_paged_trainer = True
    reference: Reference | None = None
    optimizer: Any
    _reads_a_checkpoint = False  # so the pager must move on to each newer one, before that one is deleted

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not pagers_of(self.model):
            raise PagemoeError(f"{type(self).__name__} needs a paged model; load it with pagemoe.build_paged")
        self.args._n_gpu = min(self.args.n_gpu, 1)  # as for any model that `nn.DataParallel` cannot copy
        self.accelerator.prepare_model = partial(_prepare_model, self.accelerator.prepare_model)
        for model in paged_models_in(self.model):
            checkpoints.check_vocabulary(model)

    def create_accelerator_and_postprocess(self) -> None:
        for name, reason in _REFUSED.items():
            if getattr(self.args, name, None):
                raise PagemoeError(f"a paged model cannot train with {name}: {reason}")
        if self.args.world_size > 1:
            raise PagemoeError(
                "paged_trainer runs in one process; for more, use pagemoe.distribute and pagemoe.Trainer"
            )
        super().create_accelerator_and_postprocess()

    @property
    def _under_peft(self) -> bool:
        return any(model.provenance.peft_configs for model in paged_models_in(self.model))

    @property
    def _paged_optimizer(self) -> PagedOptimizer:
        return self.create_optimizer().optimizer

    def autocast_smart_context_manager(self, *args: Any, **kwargs: Any) -> Any:
        return self.accelerator.autocast()

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self._under_peft:
            return super().create_optimizer(*args, **kwargs)
        if not isinstance(getattr(self.optimizer, "optimizer", None), PagedOptimizer):
            # Placing it on the device would copy its whole state into RAM and back.
            self.optimizer = self.accelerator.prepare(optimizer_from(self), device_placement=[False])
        return self.optimizer

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        return super()._clip_grad_norm(model) if self._under_peft else None  # the optimiser clips as it steps

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        return super()._get_grad_norm(model, grad_norm) if self._under_peft else self._paged_optimizer.pending_norm()

    def prediction_step(self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kw: Any) -> Any:
        """transformers reads a batch's logits even when it wants only the loss."""
        if not prediction_loss_only or inputs.get("labels") is None:
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kw)
        inputs = self._prepare_inputs(inputs)
        with torch.no_grad(), self.compute_loss_context_manager():
            count = self._get_num_items_in_batch([inputs], self.args.device)
            return self.compute_loss(model, inputs, num_items_in_batch=count).detach().mean(), None, None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = str(checkpoints.last_whole(Path(self.args.output_dir)))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A run folder. Only a checkpoint holds the optimiser's state and the reference model."""
        self._resumable = _internal_call and not self.args.save_only_model
        super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self._under_peft:
            return super()._save(output_dir, state_dict)
        folder, optimizer = Path(output_dir or self.args.output_dir), self._paged_optimizer
        notes = {"learning_rates": [float(group["lr"]) for group in optimizer.param_groups]}
        checkpoints.save(
            folder,
            optimizer,
            tokenizer=self.processing_class,
            steps=self.state.global_step,
            notes=notes | {"precomputed": getattr(self, "_precompute_model_hash", None)},
            resumable=self._resumable,
            reference=self.reference,
            follow=self._reads_a_checkpoint and folder.name.startswith(f"{PREFIX_CHECKPOINT_DIR}-"),
        )
        torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """The trainer's state is written last and marks it as whole. Older ones go only once it is on the disk."""
        output = self._get_output_dir(trial=trial)
        folder = Path(output, f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self.args.save_total_limit = limit
        torch.save(self.args, folder / TRAINING_ARGS_NAME)
        checkpoints.sync_files(folder)
        rotate_checkpoints(output, limit, self.state.best_model_checkpoint, use_mtime=True)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._under_peft:
            return super()._save_optimizer_and_scheduler(output_dir)
        torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str | os.PathLike[str], model: Any = None) -> None:
        if self._under_peft:
            return super()._load_from_checkpoint(resume_from_checkpoint, model)
        precomputed = getattr(self, "_precompute_model_hash", None)
        checkpoints.load(Path(resume_from_checkpoint), self._paged_optimizer, self.reference, precomputed)
        self._reads_a_checkpoint = True

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self._under_peft or checkpoint is None:
            return super()._load_optimizer_and_scheduler(checkpoint)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))
        rates = checkpoints.notes_in(Path(checkpoint))["learning_rates"]
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _load_best_model(self) -> None:
        if self._under_peft:
            return super()._load_best_model()
        checkpoints.load_weights(Path(self.state.best_model_checkpoint), self._paged_optimizer)
        self._reads_a_checkpoint = True


def _prepare_model(prepare: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """Accelerate would wrap the forward for good, in an autocast that the fast decoder declines and a cast of all
    outputs that computes every logit. The trainer enters autocast itself."""
    return model if isinstance(model, Reference) or paged_models_in(model) else prepare(model, *args, **kwargs)
