"""`distribute`: one model on every rank, starting from the weights of rank 0."""

import atexit
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pagemoe.checkpoint.identity import fingerprint
from pagemoe.distributed.ranks import Ranks, start_process_group
from pagemoe.experts.module import pagers_of
from pagemoe.experts.pager import ExpertPager
from pagemoe.experts.parallel import PARALLEL_ATTRIBUTE
from pagemoe.memory.plan import WINDOW
from pagemoe.models.paged import paged_models_in
from pagemoe.options import Parallelism
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.layout import Key, Tensors
from pagemoe.pager.origins import ComputedPage
from pagemoe.pager.pool import Pool
from pagemoe.pager.reader import row_blocks


def distribute(
    model: nn.Module,
    *,
    expert_parallel: int = Parallelism.expert_parallel,
    lanes: int = Parallelism.lanes,
    zero_stage: int = Parallelism.zero_stage,
    check_coverage: bool = Parallelism.check_coverage,
    check_routing: bool = Parallelism.check_routing,
    timeout: float = Parallelism.timeout,
) -> Ranks:
    """Spread `model` over the ranks of torch.distributed, in place. docs/api.md describes the arguments."""
    settings = Parallelism(
        expert_parallel=expert_parallel,
        lanes=lanes,
        zero_stage=zero_stage,
        check_coverage=check_coverage,
        check_routing=check_routing,
        timeout=timeout,
    )
    if not isinstance(model, nn.Module):
        raise PagemoeError(f"distribute takes the model itself, not a {type(model).__name__}")
    if hasattr(model, PARALLEL_ATTRIBUTE):
        raise PagemoeError("this model is already distributed")
    pagers, trunk = pagers_of(model), [*model.parameters(), *model.buffers()]
    device = trunk[0].device if trunk else torch.device("cpu")
    if start_process_group(device, timeout):
        atexit.register(_leave)
    ranks = Ranks(settings, device)
    ranks.agree(_description(model, pagers, trunk))
    for pager in pagers:
        ranks.check_placeable(pager)
    for pager in pagers:
        _copy_pages(ranks, pager)
        ranks.place(pager)
    for tensor in trunk:
        for index in row_blocks(tuple(tensor.shape)):
            _take(tensor.detach()[index], ranks.world.from_first(tensor[index]))
    torch.set_rng_state(ranks.lanes.group.from_first(torch.get_rng_state()))
    if device.type == "cuda":
        torch.cuda.set_rng_state(ranks.lanes.group.from_first(torch.cuda.get_rng_state(device)), device)
    ranks.adopt(model)
    return ranks


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _description(model: nn.Module, pagers: list[ExpertPager], trunk: list[Tensor]) -> dict[str, Any]:
    origins = [built.provenance for built in paged_models_in(model)]
    layers = [layer for pager in pagers for layer in pager.cache.weights.layers.values()]
    return {
        "checkpoint": [fingerprint(origin.checkpoint) for origin in origins],
        "adapter": [origin.adapter_checksum for origin in origins],
        "LoRA settings": [origin.lora and asdict(origin.lora) for origin in origins],
        "parameters and buffers": [[list(tensor.shape), str(tensor.dtype)] for tensor in trunk],
        "experts": [[layer.count, repr(layer.layout.specs)] for layer in layers],
    }


def _copy_pages(ranks: Ranks, pager: ExpertPager) -> None:
    """Pages that a rank has changed, or made from its own seed. The rest come from a checkpoint that all have."""
    if ranks.size == 1:
        return
    pager.cache.planner.neighbours, pager.cache.planner.is_alone = ranks.neighbours, False
    pager.cache.planner.invalidate()
    layers = pager.cache.weights.layers.items()
    seeded = [index for index, layer in layers if layer.origin and isinstance(layer.origin(0), ComputedPage)]
    for pool, layers_made in ((pager.cache.weights, seeded), (pager.cache.adapters, [])):
        keys = {(layer, expert) for theirs in ranks.gather(list(pool.versions)) for layer, expert in theirs}
        keys |= {(layer, expert) for layer in layers_made for expert in range(pool.layers[layer].count)}
        if not keys:
            continue
        wanted = [key for key in sorted(keys) if ranks.leads or key[1] in ranks.will_hold(pool.layers[key[0]].count)]
        with pager.cache.in_use(), pool.stream(wanted, window=WINDOW) as pages:
            own = set(wanted)
            for key in sorted(keys):
                _copy_page(ranks, pool, key, next(pages).tensors if key in own else None)
                pager.layers[key[0]].version += 1


def _copy_page(ranks: Ranks, pool: Pool, key: Key, tensors: Tensors | None) -> None:
    for name, spec in pool.layers[key[0]].layout.specs.items():
        tensor = torch.empty(spec.shape, dtype=spec.dtype) if tensors is None else tensors[name]
        first = ranks.world.from_first(tensor)
        if tensors is not None and not ranks.leads and _take(tensor, first):
            pool.mark_changed(key)


def _take(tensor: Tensor, value: Tensor) -> bool:
    """Write only if it differs: what has been written is spilled and saved."""
    if differs := not torch.equal(tensor, value):
        tensor.copy_(value)
    return differs
