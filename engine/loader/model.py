"""What a transformers model needs to do differently once its experts are paged."""

import functools
import inspect
import math
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from pagemoe.checkpoint import internals
from pagemoe.decode.cpu.runner import FusedDecoding
from pagemoe.decode.graphs.runner import GraphDecoding
from pagemoe.decode.warm_start import warm_up
from pagemoe.experts.balance import recording, router_losses
from pagemoe.experts.step import RouterRecord
from pagemoe.loader import peft_models, plain_trainers
from pagemoe.loader.checks import check_positions, finite_scores
from pagemoe.models.export import export_model
from pagemoe.models.loss import IGNORED, Head, LossOutput, summed_loss, targets_of
from pagemoe.models.paged import PagedModel
from pagemoe.models.prefill import Prefill
from pagemoe.models.recompute import precision_for
from pagemoe.pager import interrupts
from pagemoe.pager.errors import PagemoeError
from pagemoe.torch_internals import version_of


class PagedCausalLM(PagedModel, internals.NeverCompiled):
    """What `build_paged` returns."""

    fused_decoding: FusedDecoding
    graph_decoding: GraphDecoding

    @property
    def decoder_of_tokens(self) -> FusedDecoding | GraphDecoding:
        """What may take over a pass of single tokens on this device."""
        return self.graph_decoding if self.graph_decoding.applies_to(self) else self.fused_decoding

    @functools.cached_property
    def prefill(self) -> Prefill:
        return Prefill(self)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        *,
        max_shard_size: int | str = "5GB",
        state_dict: None = None,
        is_main_process: bool = True,
    ) -> None:
        """Stream a standard checkpoint, with any adapters merged, into a new or empty folder."""
        if state_dict is not None:
            raise PagemoeError("a paged model saves its own weights, so save_pretrained takes no state_dict")
        if not is_main_process:
            return
        if self.provenance.peft_configs:
            return peft_models.save_adapter(self, super().save_pretrained, save_directory)
        with plain_trainers.folder_to_export_to(self, Path(save_directory)) as folder:
            base = export_model(self, folder, max_shard_size=max_shard_size)
        if base is not None:
            warnings.warn(f"this model's experts are quantised, so the export holds {base}", stacklevel=2)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with interrupts.Deferred(), finite_scores(args, kwargs) as (args, kwargs):
            self.fused_decoding.prepare(self)
            warm_up(self)
            return super().generate(*args, **kwargs)

    def hidden_states(self, **arguments: Any) -> tuple[Any, Head]:
        """The backbone's output, in a pass that is planned as one with labels, and what makes logits of it."""
        self.pager.cache.check_process()
        arguments |= {"use_cache": False, "return_dict": True}
        with interrupts.Deferred(), precision_for(self.get_input_embeddings().weight):
            _make_room(self, arguments | {"labels": True}, tokens_in(arguments))
            output = self.prefill.chunked(self, arguments).base_model(**arguments)
        return output, Head(self, type(self).forward.__wrapped__, output)

    # Neither transformers' Trainer nor PEFT has a hook for a model, so it notices them in the calls that they make.

    @property
    def accepts_loss_kwargs(self) -> bool:
        plain_trainers.check_new_trainer(self)
        return vars(self).get("accepts_loss_kwargs", getattr(super(), "accepts_loss_kwargs", True))

    @accepts_loss_kwargs.setter
    def accepts_loss_kwargs(self, accepts: bool) -> None:
        self.__dict__["accepts_loss_kwargs"] = accepts

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        plain_trainers.check_resumed_weights(self, state_dict)
        return super().load_state_dict(state_dict, *args, **kwargs)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        peft_models.notice_peft(self)
        return super().named_modules(*args, **kwargs)

    def named_children(self) -> Any:
        peft_models.notice_peft(self)
        return super().named_children()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name == "peft_config":
            peft_models.release(self)


def paged_class(stock: type[PreTrainedModel]) -> type:
    names = list(inspect.signature(stock.forward).parameters)[1:]

    @functools.wraps(stock.forward)  # `generate` reads the signature
    def forward(self: PagedCausalLM, *args: Any, **kwargs: Any) -> Any:
        self.pager.cache.check_process()  # before torch's threads are wanted, which a forked child lacks too
        with interrupts.Deferred():
            interrupts.check()
            return _forward(self, stock.forward, dict(zip(names, args, strict=False)) | kwargs)

    return type(stock.__name__, (PagedCausalLM, stock), {"forward": forward, "__module__": stock.__module__})


def _forward(model: PagedCausalLM, stock_forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    as_dict = arguments.pop("return_dict", None)
    wants_routers = arguments.get("output_router_logits")
    # The config's setting is left over from training, and would keep decoding off its fast paths.
    if wants_routers is None and (torch.is_grad_enabled() or internals.cache_in(arguments) is None):
        wants_routers = getattr(model.config, "output_router_logits", False)
    arguments |= {"output_router_logits": False, "return_dict": True}
    shell = arguments.pop("shell", None)  # from `Prefill.in_segments`
    passes = [arguments] if wants_routers or shell is not None else model.prefill.passes(model, arguments)
    _make_room(model, arguments, max(map(tokens_in, passes)))
    output: Any = None if wants_routers or shell is not None else model.decoder_of_tokens.forward(model, arguments)
    if output is None and (cache := internals.cache_in(arguments)) is not None:
        model.decoder_of_tokens.release(cache)
    for each in passes if output is None else ():
        if output is not None:
            each.update(internals.cache_keyword(internals.cache_in(output), each))
        through = model.prefill.chunked(model, each) if shell is None else shell
        output = _forward_through_modules(through, stock_forward, each, bool(wants_routers))
    return output if (getattr(model.config, "return_dict", True) if as_dict is None else as_dict) else output.to_tuple()


def _forward_through_modules(
    model: PagedModel, stock_forward: Callable[..., Any], arguments: dict[str, Any], wants_routers: bool
) -> Any:
    with ExitStack() as stack:
        if tokens_in(arguments) > 1 or torch.is_grad_enabled():
            stack.enter_context(precision_for(model.get_input_embeddings().weight))
        records = stack.enter_context(recording([model.pager])) if wants_routers else []
        targets = targets_of(arguments)
        if targets is None:
            output = stock_forward(model, **arguments)
        else:
            output = _forward_with_loss(model, stock_forward, arguments, targets)
    return _with_balance(model, output, records, arguments.get("attention_mask")) if records else output


def tokens_in(arguments: Mapping[str, Any]) -> int:
    return math.prod(_input_shape(arguments) or (0,))


def _input_shape(arguments: Mapping[str, Any]) -> tuple[int, ...] | None:
    given = arguments.get("input_ids")
    given = arguments.get("inputs_embeds") if given is None else given
    return None if given is None or given.dim() < 2 else given.shape[:2]


def _make_room(model: PagedCausalLM, arguments: dict[str, Any], tokens: int) -> None:
    """Tell the planner about this call, whose longest pass has `tokens`."""
    if (shape := _input_shape(arguments)) is None:
        return  # the stock model has the error message for this
    sequences, length = shape
    planner, cache = model.pager.cache.planner, internals.cache_in(arguments)
    if model.training and torch.is_grad_enabled():
        check_positions(model.config, length)
        planner.begin_training(tokens=tokens)
        if arguments.get("use_cache") is None and cache is None:
            arguments["use_cache"] = False
    else:
        total = length + internals.cache_length(cache)
        if cache is not None and (positions := arguments.get("position_ids")) is not None:
            total = int(positions.max()) + 1
        check_positions(model.config, total)
        cached = 0 if arguments.get("use_cache") is False else sequences * total
        scoring = any(arguments.get(name) is not None for name in ("labels", "shift_labels"))
        planner.expect_pass(tokens, length=total, cached=cached, scoring=scoring, rows=sequences)
    planner.keep_to_budget()


def _forward_with_loss(
    model: PagedModel, stock_forward: Callable[..., Any], arguments: dict[str, Any], targets: Tensor
) -> Any:
    count = arguments.get("num_items_in_batch")
    rest = {k: v for k, v in arguments.items() if k not in ("labels", "shift_labels", "num_items_in_batch")}
    seen: list[Any] = []
    with model.base_model.register_forward_hook(lambda _, __, output: seen.append(output)):
        stock = stock_forward(model, **rest | {"logits_to_keep": 1})
    # Interleaved micro-batches see each other's outputs, and this one's came last.
    hidden, head = seen[-1].last_hidden_state, Head(model, stock_forward, seen[-1])
    weight = model.get_output_embeddings().weight
    if count is None:  # a batch with no labels has a loss of 0, not NaN
        count = (targets != IGNORED).sum().clamp(min=1).to(hidden.device)
    output = LossOutput(loss=summed_loss(head, hidden, targets, stock.logits.shape[-1]) / count)
    for name, value in stock.items():
        if name != "logits":
            output[name] = value
    version, with_grad = version_of(weight), torch.is_grad_enabled()

    def logits() -> Tensor:
        if version_of(weight) != version:
            raise PagemoeError("logits are computed when first read, so read them before the optimiser steps")
        with torch.set_grad_enabled(with_grad), precision_for(weight):
            return head(hidden)

    output.defer_logits(logits, hidden)
    return output


def _with_balance(model: PagedModel, output: Any, records: list[RouterRecord], mask: Tensor | None) -> Any:
    output["aux_loss"] = balance = router_losses(records, mask, model.pager.parallel).balance
    output["router_logits"] = tuple(record.logits for record in records)
    if getattr(output, "loss", None) is not None:
        output["loss"] = output.loss + getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0) * balance
    return output
