"""Held-out loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from pagemoe.data import Dataset
from pagemoe.models.loss import IGNORED
from pagemoe.models.paged import PagedModel


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    loss: float  # nats per token
    perplexity: float
    bits_per_byte: float
    tokens: int


def on_device(batch: dict[str, torch.Tensor], model: PagedModel) -> dict[str, Any]:
    """The model's arguments for this rank's rows."""
    rows = {name: tensor.to(model.device) for name, tensor in model.pager.parallel.share(batch).items()}
    # Fine-tuned checkpoints often leave this on in their config, which adds the balance loss to the model's own.
    return rows | {"output_router_logits": False}


def _labels_in(batch: dict[str, torch.Tensor]) -> int:
    return int((batch["shift_labels"] != IGNORED).sum())


def evaluate(model: PagedModel, data: Dataset, batch_size: int, progress: Callable[[int, int], None]) -> Evaluation:
    was_training, nats, tokens = model.training, 0.0, 0
    model.eval()
    try:
        with torch.no_grad():
            for batch in data.in_order(batch_size):
                own = on_device(batch, model)
                nats += float(model(**own, use_cache=False).loss) * _labels_in(own)
                tokens += _labels_in(batch)
                progress(tokens, data.tokens)
    finally:
        model.train(was_training)
    parallel = model.pager.parallel
    nats = parallel.total([nats])[0] / (parallel.size // parallel.data_size)  # every lane has counted its rows
    loss = nats / max(tokens, 1)
    return Evaluation(
        loss=loss,
        perplexity=math.exp(min(loss, 700)),
        bits_per_byte=nats / math.log(2) / max(data.text_bytes, 1),
        tokens=tokens,
    )
