"""KV caches as the graphs see them: a table of addresses, so that one graph serves every cache at every length."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from pagemoe.memory.needs import SPARE_POSITIONS


class GrowingCache:
    """Gives the layers of one of transformers' caches views of tensors with room to grow. It can still use them.

    Only those views keep the memory alive, so it is freed when transformers replaces them.
    """

    def __init__(self, layers: list[Any]) -> None:
        self.sequences, heads, self.length, size = layers[0].keys.shape
        self._capacity = self.length + SPARE_POSITIONS
        views = []
        for layer in layers:  # one tensor at a time, so that the cache never exists twice
            for name in ("keys", "values"):
                room = layer.keys.new_empty((self.sequences, heads, self._capacity, size))
                views.append(room[:, :, : self.length].copy_(getattr(layer, name)))
                setattr(layer, name, views[-1])
        self._views = [weakref.ref(view) for view in views]
        starts = np.arange(self.sequences, dtype=np.int64)[:, None] * (views[0].stride(0) * views[0].itemsize)
        self._addresses = starts + np.array([view.data_ptr() for view in views], np.int64)

    def owns(self, layers: list[Any]) -> bool:
        """False once the room is used up, or transformers has altered the cache."""
        held = _tensors(layers)
        return self.length < self._capacity and all(a is b() for a, b in zip(held, self._views, strict=True))

    def rows(self, padding: Sequence[int] | None = None) -> np.ndarray:
        """For each sequence: its length, its first position that is not padding, its capacity and its addresses."""
        fields = [(self.length, first, self._capacity) for first in padding or [0] * self.sequences]
        return np.concatenate([np.array(fields, np.int64), self._addresses], axis=1)

    def longer(self, layers: list[Any]) -> list[Tensor]:
        """Views that take in the next position."""
        first = layers[0].keys
        shape, strides = (*first.shape[:2], self.length + 1, first.shape[3]), first.stride()
        return [view.as_strided(shape, strides) for view in _tensors(layers)]

    def extend(self, layers: list[Any], views: list[Tensor]) -> None:
        for layer, keys, values in zip(layers, views[::2], views[1::2], strict=True):
            layer.keys, layer.values = keys, values
        self._views = [weakref.ref(view) for view in views]
        self.length += 1


def is_uniform(layers: list[Any], like: Tensor, heads: int, size: int) -> bool:
    """Whether every tensor has the shape, dtype and device that the kernels will assume."""
    sequences, _, length, _ = layers[0].keys.shape
    wanted = (sequences, heads, length, size), like.dtype, like.device
    return all((tensor.shape, tensor.dtype, tensor.device) == wanted for tensor in _tensors(layers))


def _tensors(layers: list[Any]) -> list[Tensor]:
    return [tensor for layer in layers for tensor in (layer.keys, layer.values)]
