"""Reducing gradients in bounded memory, whether they are in RAM, in slots or on disk."""

from collections.abc import Iterable, Iterator

import torch

from pagemoe.distributed.group import Group
from pagemoe.experts.gradients import squared_norm
from pagemoe.experts.layer import ExpertLayer
from pagemoe.kernels.precision import at_least_fp32
from pagemoe.kernels.rounding import Index
from pagemoe.memory.needs import UPDATE_BLOCK_ELEMENTS
from pagemoe.memory.plan import WINDOW
from pagemoe.pager.reader import row_blocks
from pagemoe.pager.spill_file import Rows

_BUCKET_ELEMENTS = 2 * UPDATE_BLOCK_ELEMENTS


def reduce(group: Group, tensors: Iterable[Rows], *, on: int | None = None) -> None:
    """Replace tensors with their mean over the group, or with their sum `on` one rank. Sums are in at least fp32."""
    for bucket in _buckets(tensors):
        blocks = [tensor[index].to(group.device, at_least_fp32(tensor.dtype)) for tensor, index in bucket]
        flat = group.sum_(torch.cat([block.reshape(-1) for block in blocks]), on=on)
        if on is None:
            flat /= group.size
        if on in (None, group.rank):
            parts = flat.split([block.numel() for block in blocks])
            for (tensor, index), block, part in zip(bucket, blocks, parts, strict=True):
                tensor[index] = part.view(block.shape)


def reduce_pages(layer: ExpertLayer, replicas: Group) -> None:
    """Page by page, among the replicas of a layer. An expert that none of them used still has no gradient."""
    gradients, keys = layer.cache.gradients, layer.keys(layer.held)
    if replicas.size == 1:
        return
    used = replicas.any([key in gradients.squares for key in keys])
    keys = [key for key, anywhere in zip(keys, used, strict=True) if anywhere]
    with gradients.pool.stream(keys, write=True, window=WINDOW) as pages:
        for key, tensors, fresh in pages:
            for tensor in tensors.values() if fresh else ():
                tensor.zero_()
            reduce(replicas, tensors.values())
            gradients.squares[key] = squared_norm(*tensors.values())


def _buckets(tensors: Iterable[Rows]) -> Iterator[list[tuple[Rows, Index]]]:
    """Small tensors share a message, and a large one takes several."""
    bucket: list[tuple[Rows, Index]] = []
    size = 0
    for tensor in tensors:
        indices = row_blocks(tuple(tensor.shape), UPDATE_BLOCK_ELEMENTS)
        for index in indices:
            bucket.append((tensor, index))
            size += torch.Size(tensor.shape).numel() // len(indices)
            if size >= _BUCKET_ELEMENTS:
                yield bucket
                bucket, size = [], 0
    if bucket:
        yield bucket
