"""Sampling for a trainer that learns from its own replies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from pagemoe.checkpoint import internals
from pagemoe.models.paged import PagedModel, paged_models_in


@contextmanager
def rolling_out(module: nn.Module) -> Iterator[None]:
    """TRL generates in training mode, which the fast decoders decline."""
    model, was_training = paged_models_in(module)[0], module.training
    generate = model.generate
    with patch.object(model, "generate", partial(_generate, model, generate) if model is module else generate):
        module.eval()
        try:
            yield
        finally:
            module.train(was_training)


def _generate(model: PagedModel, generate: Callable[..., Any], **arguments: Any) -> Any:
    if arguments.keys() == {"input_ids", "attention_mask", "generation_config"}:
        ids, mask, config = (arguments[name] for name in ("input_ids", "attention_mask", "generation_config"))
        one_row_each = (config.num_beams or 1) == (config.num_return_sequences or 1) == 1
        if one_row_each and config.use_cache is not False and not config.cache_implementation:
            arguments |= _shared_prompts(model, ids, mask)
    return generate(**arguments)


def _shared_prompts(model: PagedModel, ids: Tensor, mask: Tensor) -> dict[str, Any]:
    """A cache of all but each prompt's last token. A group has one prompt many times, which is computed once."""
    if mask.sum(1).min() < 2:
        return {}
    distinct, rows = torch.stack([ids, mask], 1)[..., :-1].unique(dim=0, return_inverse=True)
    if len(distinct) == len(ids) or not model.prefill.continues:
        return {}
    ids, mask = distinct.unbind(1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    output = model(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=True, logits_to_keep=1)
    cache = internals.cache_in(output)
    cache.reorder_cache(rows)
    return internals.cache_keyword(cache)
