"""What a save holds besides pages."""

from typing import Any

import torch

from pagemoe.experts.layer import ExpertLayer
from pagemoe.pager.layout import Key
from pagemoe.pager.spill_file import Rows
from pagemoe.training.optimizer import PagedOptimizer


def random_state_name(data_rank: int, device: str) -> str:
    return f"random-state{f'-{data_rank}' if data_rank else ''}.{device}"


def trunk_state(optimizer: PagedOptimizer) -> dict[str, Rows]:
    """This rank's part. Lanes have one random state between them."""
    parallel, tensors = optimizer.parallel, dict[str, Rows]()
    if parallel.rank == parallel.data_rank * (parallel.size // parallel.data_size):
        tensors[random_state_name(parallel.data_rank, "cpu")] = torch.get_rng_state()
        if optimizer.device.type == "cuda":
            tensors[random_state_name(parallel.data_rank, "cuda")] = torch.cuda.get_rng_state(optimizer.device)
    for name, state in _owned_state(optimizer).items():
        tensors |= {f"{name}.{part}": value for part, value in state.items() if part != "step"}
    return tensors


def training_record(optimizer: PagedOptimizer) -> dict[str, Any]:
    """Of all ranks."""
    parallel, built = optimizer.parallel, optimizer.view.built

    def record(layer: ExpertLayer, steps: dict[Key, int]) -> dict[str, Any]:
        owned, chosen = parallel.owned(layer), layer.cache.chosen.get(layer.index)
        return {
            "steps": parallel.total([steps.get((layer.index, e), 0) * (e in owned) for e in range(layer.count)]),
            "uses": parallel.total(layer.uses),
            "chosen": None if chosen is None else sorted(chosen),
        }

    pagers = [
        {index: record(layer, steps) for index, layer in pager.layers.items()}
        for pager, steps in zip(optimizer.pagers, optimizer.expert_steps, strict=True)
    ]
    place = {"built_pager": optimizer.pagers.index(built.pager)} if built is not None and len(pagers) > 1 else {}
    own = {name: state["step"] for name, state in _owned_state(optimizer).items()}
    stepped = {name: count for theirs in parallel.gather(own) for name, count in theirs.items()}
    return {"optimizer": optimizer.rule.describe(), "pagers": pagers, "trunk_steps": stepped} | place


def _owned_state(optimizer: PagedOptimizer) -> dict[str, dict[str, Any]]:
    state = optimizer.state
    return {name: state[p] for name, p in optimizer.trunk().items() if p in state and optimizer.share.owns(p)}
