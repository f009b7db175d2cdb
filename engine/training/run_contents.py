"""What a save holds besides pages."""

from typing import TYPE_CHECKING, Any

import torch

from pagemoe.models.restore import random_state_name, trunk_tensors
from pagemoe.pager.spill_file import Rows

if TYPE_CHECKING:
    from pagemoe.training.optimizer import PagedOptimizer


def changed_trunk(model: Any) -> dict[str, torch.Tensor]:
    pristine = model.provenance.pristine if hasattr(model, "provenance") else {}
    return {n: t for n, t in trunk_tensors(model).items() if t.requires_grad or pristine.get(n) != t._version}


def trunk_state(optimizer: "PagedOptimizer") -> dict[str, Rows]:
    """This rank's part. Lanes have one random state between them."""
    parallel, tensors = optimizer.parallel, dict[str, Rows]()
    if parallel.rank == parallel.data_rank * (parallel.size // parallel.data_size):
        tensors[random_state_name(parallel.data_rank, "cpu")] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            tensors[random_state_name(parallel.data_rank, "cuda")] = torch.cuda.get_rng_state()
    for name, state in _owned_state(optimizer).items():
        tensors |= {f"{name}.{part}": value for part, value in state.items() if part != "step"}
    return tensors


def training_record(optimizer: "PagedOptimizer") -> dict[str, Any]:
    """Of all ranks."""
    parallel = optimizer.parallel
    pagers = [
        {
            layer: {
                "steps": parallel.total(
                    [steps.get((layer, e), 0) * (e in parallel.owned(bank)) for e in range(bank.count)]
                ),
                "uses": parallel.total(bank.uses),
                "chosen": None if bank.chosen is None else sorted(bank.chosen),
            }
            for layer, bank in pager.layers.items()
        }
        for pager, steps in zip(optimizer.pagers, optimizer.expert_steps, strict=True)
    ]
    own = {name: state["step"] for name, state in _owned_state(optimizer).items()}
    stepped = {name: count for theirs in parallel.gather(own) for name, count in theirs.items()}
    return {"optimizer": optimizer.rule.describe(), "pagers": pagers, "trunk_steps": stepped}


def _owned_state(optimizer: "PagedOptimizer") -> dict[str, dict[str, Any]]:
    state = optimizer.state
    return {name: state[p] for name, p in optimizer.trunk.items() if p in state and optimizer.share.owns(p)}
