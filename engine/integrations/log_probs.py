"""The forward pass that TRL asks for with `fused_lm_head=True`: statistics of each labelled token's logits.

TRL's own goes round the model's forward, and so round the plan. It reads the head's weight, which may be quantised,
and on a CPU it scores the prompts too, in tiles of gigabytes.
"""

import functools
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pagemoe.kernels.precision import at_least_fp32
from pagemoe.loader.model import PagedCausalLM
from pagemoe.memory.needs import LOSS_CHUNK_ELEMENTS
from pagemoe.models.loss import IGNORED, Head
from pagemoe.models.recompute import checkpointed, precision_for
from pagemoe.models.tiled_loss import Squash, Tiles, in_product_dtype
from pagemoe.pager import interrupts
from pagemoe.pager.errors import PagemoeError

_FIELDS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")  # the first two have gradients
_CHUNK_ELEMENTS = LOSS_CHUNK_ELEMENTS // 2  # the entropy keeps twice as much for backward as a loss does
_LEAST_CHUNK = 16


def add_scoring(
    model: PagedCausalLM, temperature: float = 1.0, cast_lm_head_to_fp32: bool = False, outputs: Any = ()
) -> None:
    """In place of TRL's `add_fused_lm_head`. All of `outputs` are cheap enough to be given always."""

    @functools.wraps(type(model).forward)
    def forward(self: PagedCausalLM, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        if not fused_lm_head:
            return type(self).forward(self, *args, **kwargs)
        with interrupts.Deferred():
            return _scored(self, temperature, cast_lm_head_to_fp32, *args, **kwargs)

    model.forward = MethodType(forward, model)


def _scored(
    model: PagedCausalLM,
    temperature: float,
    in_fp32: bool,
    input_ids: Tensor | None = None,
    *,
    labels: Any = None,
    shift_labels: Tensor | None = None,
    num_items_in_batch: Any = None,
    router_aux_loss_coef: float | None = None,
    **arguments: Any,
) -> Any:
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
    from trl.trainer.utils import FusedCausalLMOutput

    for name in ("support_ids", "score_ids"):
        if arguments.pop(name, None) is not None:
            raise PagemoeError(f"this trainer asks for {name}, which a paged model does not score")
    config = model.config.get_text_config()
    if getattr(config, "output_router_logits", False):
        arguments.setdefault("output_router_logits", True)
    backbone, head = model.hidden_states(input_ids=input_ids, **arguments)
    targets = (labels[:, 1:] if shift_labels is None else shift_labels).to(model.device)
    mask = targets != IGNORED
    rows = backbone.last_hidden_state[:, : mask.shape[1]][mask]
    kind = rows.device.type
    with torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind) and not in_fp32):
        found = token_statistics(head, rows, targets[mask], temperature)
    fields = {name: t.new_zeros(mask.shape).masked_scatter(mask, t) for name, t in zip(_FIELDS, found, strict=True)}
    loss = -fields["log_probs"].sum() / (mask.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch)
    balance = None
    if arguments.get("output_router_logits"):  # TRL's loss, which pools the layers, so that its settings carry over
        balance, routers = loss.new_zeros(()), backbone.router_logits
        if routers:
            top_k, real = config.num_experts_per_tok, arguments.get("attention_mask")
            balance = load_balancing_loss_func(routers, routers[0].shape[-1], top_k, real)
        usual = getattr(config, "router_aux_loss_coef", 0.0)
        loss = loss + balance * (usual if router_aux_loss_coef is None else router_aux_loss_coef)
    return FusedCausalLMOutput(loss=loss, label_mask=mask, aux_loss=balance, **fields)


def token_statistics(head: Head, rows: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, ...]:
    """`_FIELDS`, for each of `rows`."""

    def of_chunk(rows: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        interrupts.check()
        logits = head(rows[None])[0]
        logits = logits.to(at_least_fp32(logits.dtype)) / temperature
        logs = logits.log_softmax(-1)
        with torch.no_grad():
            rest = (2 * logs).logsumexp(-1), logits.mean(-1), logits.argmax(-1) == targets
        return logs.gather(1, targets[:, None])[:, 0], -(logs.exp() * logs).sum(-1), *rest

    weight, vocabulary = head.linear.weight, head.linear.out_features
    if ((targets < 0) | (targets >= vocabulary)).any():
        raise PagemoeError(f"a label must be {IGNORED} or a token below {vocabulary}")
    size = max(_LEAST_CHUNK, _CHUNK_ELEMENTS // vocabulary)
    if len(rows) > size and (squash := head.squash()) is not None:
        squash = Squash(squash.scale / temperature, squash.cap and squash.cap / temperature)
        return _TiledStatistics.apply(in_product_dtype(rows, weight), weight, head.linear.bias, targets, squash)
    with precision_for(weight):
        chunks = [checkpointed(weight, of_chunk, *c) for c in zip(rows.split(size), targets.split(size), strict=True)]
    return tuple(map(torch.cat, zip(*chunks, strict=True)))


class _TiledStatistics(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, squash: Squash) -> Any:
        tiles = Tiles(rows, weight, bias, targets, squash)
        # Over the vocabulary so far: the log-sum-exp of the logits and of their doubles, and the largest.
        totals, doubled, best = rows.new_full((3, len(rows), 1), -torch.inf, dtype=tiles.wide)
        picked, expected, sums = rows.new_zeros((3, len(rows), 1), dtype=tiles.wide)
        likeliest = torch.zeros_like(targets)[:, None]
        with torch.autocast(rows.device.type, enabled=False):
            for part, head in tiles.parts():
                for chunk in tiles.chunks:
                    logits, (columns, hit) = tiles.logits(chunk, part, head), tiles.places(chunk, part)
                    picked[chunk] = logits.gather(1, columns).where(hit, picked[chunk])
                    sums[chunk] += logits.sum(1, keepdim=True)
                    peaks, places = logits.max(1, keepdim=True)
                    likeliest[chunk] = (places + part.start).where(peaks > best[chunk], likeliest[chunk])
                    best[chunk] = torch.maximum(best[chunk], peaks)
                    odds = torch.exp(logits.sub_(peaks), out=tiles.buffer("odds", tiles.wide, *logits.shape))
                    mass = odds.sum(1, keepdim=True)
                    own, mean = mass.log() + peaks, logits.mul_(odds).sum(1, keepdim=True) / mass + peaks
                    totals[chunk] = torch.logaddexp(totals[chunk], own)
                    expected[chunk] = expected[chunk].lerp(mean, (own - totals[chunk]).exp())
                    squares = odds.square_().sum(1, keepdim=True).log_() + 2 * peaks
                    doubled[chunk] = torch.logaddexp(doubled[chunk], squares)
        ctx.save_for_backward(rows, weight, bias, targets, totals.clone(), expected.clone())
        ctx.squash = squash
        ctx.set_materialize_grads(False)
        found = picked - totals, totals - expected, doubled - 2 * totals, sums / len(weight)
        outputs = *(column[:, 0].clone() for column in found), likeliest[:, 0] == targets
        ctx.mark_non_differentiable(*outputs[2:])
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_logs: Tensor | None, d_entropy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        rows, weight, bias, targets, totals, expected = ctx.saved_tensors
        tiles = Tiles(rows, weight, bias, targets, ctx.squash)
        of_logs, of_entropy = (torch.zeros_like(totals) if d is None else d[:, None] for d in (d_logs, d_entropy))
        # Taken out of the tiles, so that they do not underflow in half precision.
        largest = torch.maximum(of_logs.abs().max(), of_entropy.abs().max()).clamp(min=torch.finfo(totals.dtype).tiny)
        of_logs, of_entropy = of_logs / largest, of_entropy / largest

        def derive(logits: Tensor, chunk: slice, part: slice) -> Tensor:
            spread = None
            if d_entropy is not None:
                spread = torch.sub(logits, expected[chunk], out=tiles.buffer("odds", tiles.wide, *logits.shape))
            probabilities = logits.sub_(totals[chunk]).exp_()
            spread = None if spread is None else spread.mul_(probabilities).mul_(of_entropy[chunk])
            minus = tiles.minus_targets_(probabilities, chunk, part).mul_(of_logs[chunk])
            return minus if spread is None else minus.add_(spread)

        return *tiles.gradients(ctx.needs_input_grad, derive, -largest), None, None
