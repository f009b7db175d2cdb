"""`paged_trainer`, and what it changes above the given trainer: how that gets, scores and samples its models."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar, cast
from unittest.mock import patch

import transformers
from torch import nn

from pagemoe.checkpoint.source import load_tokenizer
from pagemoe.integrations.log_probs import add_scoring
from pagemoe.integrations.reference import Reference, ReferenceSync, digest
from pagemoe.integrations.rollouts import rolling_out
from pagemoe.loader.build import build_paged
from pagemoe.loader.model import PagedCausalLM
from pagemoe.loader.plain_trainers import has_reference, trl_classes
from pagemoe.models.paged import paged_models_in
from pagemoe.pager.errors import PagemoeError

Trainer = TypeVar("Trainer")


def paged_trainer(cls: type[Trainer]) -> type[Trainer]:
    """A subclass of `transformers.Trainer`, or of a TRL trainer, for paged models. See docs/trainers.md."""
    if not transformers.utils.is_accelerate_available():
        raise PagemoeError("transformers' Trainer needs accelerate: pip install accelerate")
    if not isinstance(cls, type) or not issubclass(cls, transformers.Trainer):
        raise PagemoeError(f"paged_trainer takes the class transformers.Trainer or a subclass, not {cls!r:.100}")
    return cls if getattr(cls, "is_paged_trainer", False) else cast(type[Trainer], _subclass(cast(Any, cls)))


@functools.cache
def _subclass(cls: type[Any]) -> type:
    """`PagedBase` comes just before transformers' own class, so what `cls` overrides still builds on it."""
    from pagemoe.integrations.base import PagedBase  # it imports accelerate

    @functools.wraps(cls.__init__)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        args, kwargs = _with_defaults(cls, args, kwargs)
        with ExitStack() as stack:
            # TRL has no argument for these, and calls each by a global name while a trainer is made.
            for module in {sys.modules[kind.__module__] for kind in trl_classes(cls)}:
                for name, ours in _IN_PLACE_OF.items():
                    if theirs := getattr(module, name, None):
                        stack.enter_context(patch.object(module, name, functools.partial(ours, self, theirs)))
            super(paged, self).__init__(*args, **kwargs)

    def _generate_single_turn(self: Any, *args: Any, **kwargs: Any) -> Any:
        with rolling_out(self.model):
            return super(paged, self)._generate_single_turn(*args, **kwargs)

    members: dict[str, Any] = {"__init__": __init__, "__doc__": cls.__doc__, "__module__": __name__}
    members |= {"_generate_single_turn": _generate_single_turn} if hasattr(cls, "_generate_single_turn") else {}
    paged: Any = type(
        f"Paged{cls.__name__}", (PagedBase,) if cls is transformers.Trainer else (cls, PagedBase), members
    )
    return paged


def _with_defaults(cls: type[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Build a model that is given by name. TRL would also look for a tokenizer where a run or a GGUF has none."""
    given, model = (*args, *kwargs.values()), args[0] if args else kwargs.get("model")
    if isinstance(model, str | os.PathLike):
        settings: Any = next((value for value in given if isinstance(value, transformers.TrainingArguments)), None)
        options = getattr(settings, "model_init_kwargs", None) or {}
        if unknown := options.keys() - inspect.signature(build_paged).parameters.keys():
            raise PagemoeError(f"model_init_kwargs go to build_paged, which takes no {', '.join(sorted(unknown))}")
        device: dict[str, Any] = {"device": settings.device if settings else "auto"}
        model = build_paged(model, **device | options)
        args, kwargs = ((model, *args[1:]), kwargs) if args else (args, kwargs | {"model": model})
        if options:
            settings.model_init_kwargs = None  # or TRL warns that it ignores them
    built = paged_models_in(model) if isinstance(model, nn.Module) and trl_classes(cls) else []
    has_tokenizer = any(
        isinstance(v, transformers.PreTrainedTokenizerBase | transformers.ProcessorMixin) for v in given
    )
    if built and not has_tokenizer and "processing_class" in list(inspect.signature(cls).parameters)[len(args) :]:
        origin = built[0].provenance
        own = origin.adapter and origin.adapter.source.tokenizer_files and origin.adapter.source.folder
        kwargs = kwargs | {"processing_class": load_tokenizer(origin.run_folder or own or origin.checkpoint.folder)}
    return args, kwargs


def _create_model(trainer: Any, theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The one model that a trainer with a reference loads after its policy is that reference."""
    if not isinstance(getattr(trainer, "model", None), PagedCausalLM) or not has_reference(trainer.args):
        return theirs(*args, **kwargs)
    trainer.reference = Reference(trainer.model)
    return trainer.reference


def _add_fused_head(trainer: Any, theirs: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(model, PagedCausalLM):
        add_scoring(model, *args, **kwargs)
    elif not isinstance(model, Reference):  # which runs the policy's forward
        theirs(model, *args, **kwargs)


def _hash_module(trainer: Any, theirs: Callable[[Any], str], model: Any) -> str:
    return digest(model) if paged_models_in(model) else theirs(model)


def _sync_callback(trainer: Any, theirs: Callable[..., Any], ref_model: Any, accelerator: Any) -> Any:
    if not isinstance(ref_model, Reference):
        raise PagemoeError("sync_ref_model cannot move paged experts into a ref_model of your own; leave that out")
    return ReferenceSync(ref_model)


_IN_PLACE_OF: dict[str, Callable[..., Any]] = {
    "create_model_from_path": _create_model,
    "add_fused_lm_head": _add_fused_head,
    "hash_module": _hash_module,
    "SyncRefModelCallback": _sync_callback,
}
