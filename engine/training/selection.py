"""Choosing the experts that the data uses most."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from pagemoe.experts.module import ExpertsModule, experts_in
from pagemoe.models.paged import PagedModel


def choose_experts(model: PagedModel, batches: Iterable[dict[str, Tensor]], top: int) -> None:
    """From now on, train only each layer's `top` most used experts. Padding has no vote; ties go to the lowest."""
    modules, was_training = experts_in(model), model.training
    counts = {module: torch.zeros(module.num_experts, dtype=torch.int64) for module in modules}

    def count(real: Tensor, module: ExpertsModule, inputs: tuple[Tensor, ...]) -> None:
        index = inputs[1].reshape(len(real), -1)[real]
        counts[module] += torch.bincount(index.flatten().cpu(), minlength=module.num_experts)

    model.eval()
    for batch in batches:
        with torch.no_grad(), ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(count, batch["attention_mask"].flatten().bool()))
                )
            model(batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False, logits_to_keep=1)
    model.train(was_training)
    for module in modules:
        votes = torch.tensor(model.pager.parallel.total(counts[module].tolist()))
        model.pager.cache.train_only(module.layer, votes.argsort(descending=True, stable=True)[:top].tolist())
