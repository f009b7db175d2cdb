"""A trainer of transformers or TRL that `paged_trainer` did not make: it can save, and is told what it gets wrong."""

import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pagemoe.checkpoint.folder import INDEX_FILE
from pagemoe.checkpoint.manifest import is_run
from pagemoe.experts.module import ExpertsModule
from pagemoe.experts.pager import ExpertPager
from pagemoe.loader.callers import callers
from pagemoe.models.lora import is_adapter
from pagemoe.models.paged import PagedModel
from pagemoe.models.quantised_trunk import QuantisedWeight
from pagemoe.models.saved_view import SavedView
from pagemoe.pager.errors import PagemoeError


def trl_classes(trainer: type) -> list[type]:
    return [kind for kind in trainer.__mro__ if kind.__module__.startswith("trl.")]


def has_reference(args: Any) -> bool:
    """Whether these are the settings of a trainer that loads its policy a second time, to compare with."""
    return hasattr(args, "sync_ref_model") and args.beta != 0 and not getattr(args, "precompute_ref_log_probs", False)


def check_new_trainer(model: PagedModel) -> None:
    calls = _plain_calls("__init__")
    if not calls or not trl_classes(type(trainer := calls[0]["self"])):
        return
    name = type(trainer).__name__
    if isinstance(model.get_output_embeddings(), QuantisedWeight):
        raise PagemoeError(f"{name} cannot read this model's quantised head; {_advice(trainer)}")
    given = any(call.get("ref_model") is not None for call in calls if call["self"] is trainer)
    if given or trainer.model is not model or not has_reference(trainer.args):
        return
    origin, message = model.provenance, f"{name} would load {model.name_or_path} whole, unpaged, as its reference"
    changed = any(not is_adapter(name) for name in SavedView(model).changed())
    if origin.run_folder or origin.adapter or changed or model.pager.cache.trained.versions:
        raise PagemoeError(f"{message}, without what this model has learnt since; {_advice(trainer)}")
    warnings.warn(f"{message}; {_advice(trainer)}", stacklevel=2)


def warn_of_partial_clipping(pagers: Sequence[ExpertPager]) -> None:
    for call in _plain_calls("train")[:1] if any(pager.cache.gradients.squares for pager in pagers) else ():
        if (trainer := call["self"]).args.max_grad_norm:
            warnings.warn(
                f"{type(trainer).__name__} measures and clips only the trunk's gradients, not the experts'; "
                f"{_advice(trainer)}, or set its max_grad_norm to 0 and give that to the optimiser",
                stacklevel=2,
            )


def check_resumed_weights(model: PagedModel, state: Mapping[str, Any]) -> None:
    """A trainer loads a checkpoint's tensors by name, and only logs those that it did not find."""
    for call in _plain_calls("_load_from_checkpoint", "_load_best_model")[:1]:
        wanted = (
            f"{prefix}.{name}"
            for prefix, module in model.named_modules()
            if isinstance(module, ExpertsModule) and module.pages_in_state_dict
            for pool in model.pager.cache.inputs_of(module.layer)
            for name in pool.layers[module.layer].layout.specs
        )
        if (missing := next((name for name in wanted if name not in state), None)) is not None:
            trainer = call["self"]
            raise PagemoeError(
                f"{type(trainer).__name__} cannot restore {missing} from its checkpoint; "
                f"give that folder to build_paged, and {_advice(trainer)}, which resumes its own"
            )


@contextmanager
def folder_to_export_to(model: PagedModel, folder: Path) -> Iterator[Path]:
    """A trainer's folder holds its other files, and perhaps its last save, which is replaced once this one is whole."""
    if not _plain_calls("_save"):
        yield folder
        return
    if is_run(folder) or folder.samefile(model.provenance.checkpoint.folder):
        raise PagemoeError(f"{folder} holds a run or this model's source; save to another folder")
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as draft:
        yield Path(draft)
        new = {path.replace(folder / path.name) for path in list(Path(draft).iterdir())}
    for stale in {*folder.glob("model*.safetensors"), *folder.glob(INDEX_FILE)} - new:
        stale.unlink()


def _plain_calls(*methods: str) -> list[dict[str, Any]]:
    calls = callers("transformers.trainer", "Trainer", methods)
    return [call for call in calls if not getattr(call["self"], "is_paged_trainer", False)]


def _advice(trainer: Any) -> str:
    return f"use pagemoe.paged_trainer({type(trainer).__name__})"
