"""The load-balancing and z losses, layer by layer."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from pagemoe.experts.pager import ExpertPager
from pagemoe.experts.parallel import ALONE, ParallelContext
from pagemoe.experts.step import RouterRecord
from pagemoe.kernels.precision import at_least_fp32


@contextmanager
def recording(pagers: Sequence[ExpertPager]) -> Iterator[list[RouterRecord]]:
    """Collect what the routers decide. A recompute runs later, outside the block, and so adds nothing."""
    records: list[RouterRecord] = []
    outer = {id(found): found for pager in pagers if (found := pager.step.records) is not None}
    with ExitStack() as stack:
        for pager in pagers:
            stack.enter_context(pager.stepping(records=records))
        yield records
    for enclosing in outer.values():
        enclosing += records


class RouterLosses(NamedTuple):
    """Means over the layers. Pooling the layers first would let one layer's imbalance cancel another's."""

    balance: Tensor  # the Switch Transformer loss, on transformers' scale: `top_k` when balanced
    z: Tensor  # the mean square of each token's log-sum-exp, as in ST-MoE


def router_losses(
    records: Sequence[RouterRecord], mask: Tensor | None, parallel: ParallelContext = ALONE
) -> RouterLosses:
    """Over the tokens of all ranks. Balance is not linear in its statistics, so those are pooled, not the losses."""
    sums = [_sums(record, mask) for record in records]
    layers = []
    for pooled in parallel.pooled(torch.cat(sums)).split([len(each) for each in sums]):
        loads, probabilities = pooled[:-2].chunk(2)
        tokens = pooled[-1].clamp(min=1)
        layers.append(torch.stack([len(loads) * (loads / tokens * probabilities / tokens).sum(), pooled[-2] / tokens]))
    return RouterLosses(*torch.stack(layers).mean(0))


def _sums(record: RouterRecord, mask: Tensor | None) -> Tensor:
    """Each expert's load, each one's probability, the z loss and the tokens, summed over the real tokens."""
    logits, index, real = record
    if real is None and mask is not None and mask.dim() == 2 and mask.numel() >= len(logits) > 0:
        # With a KV cache, the mask also covers earlier tokens.
        real = mask[:, -(len(logits) // len(mask)) :].reshape(-1).bool()
    if real is not None:
        logits, index = logits[real], index[real]
    logits = logits.to(at_least_fp32(logits.dtype))
    loads = torch.bincount(index.reshape(-1), minlength=logits.shape[1]).to(logits.dtype)
    z = logits.logsumexp(-1).square().sum(0, keepdim=True)
    return torch.cat([loads, logits.softmax(-1).sum(0), z, torch.full_like(z, len(logits))])
