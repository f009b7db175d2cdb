"""Generating on several ranks. Rank 0 runs the trunk and samples, and the others lend it their experts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pagemoe.distributed.group import Group
from pagemoe.experts.module import experts_in
from pagemoe.models.paged import PagedModel


@contextmanager
def leading(world: Group, model: PagedModel) -> Iterator[None]:
    """The others `follow` each forward pass of the block. After an error they lose contact, and so end too."""

    def announce(*_: Any) -> None:
        world.any([True])

    with experts_in(model)[0].register_forward_pre_hook(announce):  # a long prompt takes several passes in one call
        yield
    world.any([False])
    _pool_uses(world, model)


def follow(world: Group, model: PagedModel) -> None:
    """Go through the layers with no tokens of this rank's own, once for each of rank 0's passes."""
    modules, index = experts_in(model), torch.empty((0, 1), dtype=torch.int64, device=model.device)
    with torch.inference_mode():
        while world.any([False])[0]:
            for module in modules:
                hidden = module.anchor.new_empty((0, module.local.input_size))
                module.dispatcher.forward(model.pager.step, hidden, index, index.float())
    _pool_uses(world, model)


def _pool_uses(world: Group, model: PagedModel) -> None:
    """Rank 0 records the hot experts, for the next start."""
    for layer in model.pager.layers.values():
        uses = world.sum_(torch.tensor(layer.uses, device=world.device))
        layer.uses = (uses if world.rank == 0 else torch.zeros_like(uses)).tolist()
