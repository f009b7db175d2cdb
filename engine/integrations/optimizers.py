"""The paged optimiser that a trainer's arguments ask for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pagemoe.experts.module import experts_in
from pagemoe.pager.errors import PagemoeError
from pagemoe.training.adafactor import AdafactorRule, PagedAdafactor
from pagemoe.training.adamw import PagedAdamW
from pagemoe.training.change import Change
from pagemoe.training.optimizer import PagedOptimizer

_ADAMW = ("adamw_torch", "adamw_torch_fused")
_FLAGS = {"true": True, "false": False}
_ABOVE_ANY_WEIGHT = 2.0**20


@dataclass(frozen=True, kw_only=True)
class _AbsoluteAdafactor(AdafactorRule):
    """As transformers runs it, where `lr` is not relative to a tensor's size.

    torch's step is `lr` times that size or a floor, whichever is larger. A floor that always wins makes it absolute.
    """

    def update(self, changes: Sequence[Change], group: Any) -> None:
        floor = _ABOVE_ANY_WEIGHT
        scaled = {"lr": group["lr"] / floor, "weight_decay": group["weight_decay"] * floor, "eps": (1e-15, floor)}
        super().update(changes, group | scaled)


def optimizer_from(trainer: Any) -> PagedOptimizer:
    """One that the user gave or named keeps its settings, but takes the trainer's clipping if it has none."""
    args, optimizer = trainer.args, trainer.optimizer
    if optimizer is None and trainer.optimizer_cls_and_kwargs is not None:
        kind, options = trainer.optimizer_cls_and_kwargs
        _check_paged(kind)
        optimizer = kind(trainer.model, **options)
    elif optimizer is None:
        optimizer = _named(args, trainer.model)
        _spare_from_decay(optimizer, set(trainer.get_decay_parameter_names(trainer.model)), trainer.model)
    _check_paged(type(optimizer))
    optimizer.max_grad_norm = optimizer.max_grad_norm or args.max_grad_norm or None
    if args.gradient_accumulation_steps > 1 and any(pager.cache.gradients.consumer for pager in optimizer.pagers):
        raise PagemoeError("stepping in backward keeps no gradients, so gradient_accumulation_steps must be 1")
    return optimizer


def _check_paged(kind: Any) -> None:
    if not isinstance(kind, type) or not issubclass(kind, PagedOptimizer):
        raise PagemoeError(
            f"{getattr(kind, '__name__', kind)} cannot see paged experts; "
            "leave the optimiser to the trainer, or give pagemoe.PagedAdamW or pagemoe.PagedAdafactor"
        )


def _named(args: Any, model: Any) -> PagedOptimizer:
    name = getattr(args.optim, "value", args.optim)
    if name not in (*_ADAMW, "adafactor"):
        raise PagemoeError(
            f"optim={name!r} has no paged form; use adamw_torch, "
            'for less state with optim_args="moment_dtype=bfloat16", or adafactor'
        )
    shared = {"lr": args.learning_rate, "weight_decay": args.weight_decay, "seed": args.seed}
    shared |= _extra_options(args.optim_args or "", name)
    if name in _ADAMW:
        return PagedAdamW(model, betas=(args.adam_beta1, args.adam_beta2), eps=args.adam_epsilon, **shared)
    optimizer = PagedAdafactor(model, **shared)
    optimizer.rule = _AbsoluteAdafactor(master_weights=optimizer.rule.master_weights)
    return optimizer


def _extra_options(text: str, optimizer: str) -> dict[str, Any]:
    readers: dict[str, Any] = dict.fromkeys(("master_weights", "step_in_backward"), lambda word: _FLAGS[word.lower()])
    readers |= {"trunk_lr_factor": float} | ({"moment_dtype": str} if optimizer in _ADAMW else {})
    options = {}
    for item in filter(None, text.replace(" ", "").split(",")):
        name, _, value = item.partition("=")
        try:
            options[name] = readers[name](value)
        except (KeyError, ValueError):
            raise PagemoeError(f"optim_args takes NAME=VALUE for {', '.join(readers)}, not {item!r}") from None
    return options


def _spare_from_decay(optimizer: PagedOptimizer, decayed: set[str], model: Any) -> None:
    """transformers decays neither biases nor norms."""
    trunk = optimizer.param_groups[1]
    spared = {parameter for name, parameter in model.named_parameters() if name not in decayed}
    kept, trunk["params"] = ([p for p in trunk["params"] if (p in spared) == side] for side in (True, False))
    optimizer.add_param_group(trunk | {"params": kept, "weight_decay": 0.0})
    optimizer.undecayed = {name for module in experts_in(model) for name in module.local.layout.specs if "bias" in name}
