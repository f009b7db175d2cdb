"""What the mixers keep of a cache's sequences. It stays in transformers' cache, for stock modules to continue."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagemoe.checkpoint import cache_layers
from pagemoe.decode.blocks import Attention, Block, DeltaNet, LatentAttention, Mamba2, Mixer, ShortConvolution
from pagemoe.memory.needs import lone_spare_positions
from pagemoe.pager.header import Spec

STATE_FIELDS = 4
Fields = tuple[int, int, int, int]  # one layer's state for one sequence, as the kernels read it


class Sequences(NamedTuple):
    """Those of one cache."""

    cache: Any
    positions: list[int]
    padding: list[int]  # hidden positions at the start of each


class Unfit(Exception):
    """The cache does not hold what a block needs."""

    def __init__(self, block: Block) -> None:
        self.block = block


@dataclass(frozen=True)
class Keeps:
    """What a block keeps of each sequence, in layer `index` of the cache."""

    block: Block
    index: int
    specs: tuple[Spec, ...]  # of one position's keys and values, `[heads, size]`; or of each recurrent state
    device: torch.device
    is_recurrent: bool = False
    window: int | None = None

    @classmethod
    def of(cls, mixer: Mixer, dtype: torch.dtype, memory_dtype: torch.dtype, device: torch.device) -> "Keeps":
        if isinstance(mixer, Attention):
            specs = tuple(Spec((mixer.key_heads, size), dtype) for size in (mixer.key_size, mixer.value_size))
            return cls(mixer, mixer.index, specs, device, window=mixer.window)
        if isinstance(mixer, LatentAttention):
            specs = tuple(Spec((1, size), dtype) for size in (mixer.latent_size, 2 * mixer.rotary.pairs))
            return cls(mixer, mixer.index, specs, device)
        assert isinstance(mixer, DeltaNet | Mamba2 | ShortConvolution)
        channels, _, taps = mixer.convolution.weight.shape
        specs = (Spec((channels, taps), dtype),)
        if isinstance(mixer, DeltaNet):
            specs += (Spec((mixer.heads, mixer.key_size, mixer.value_size), memory_dtype),)
        elif isinstance(mixer, Mamba2):
            specs += (Spec((mixer.heads, mixer.head_size, mixer.state_size), memory_dtype),)
        return cls(mixer, mixer.index, specs, device, is_recurrent=True)

    @classmethod
    def like(cls, block: Block, index: int, layer: Any) -> "Keeps | None":
        """For a stock module, by what it has left in a cache's layer."""
        if cache_layers.holds_keys(layer):
            specs = tuple(Spec((t.shape[1], t.shape[3]), t.dtype) for t in (layer.keys, layer.values))
            return cls(block, index, specs, layer.keys.device, window=cache_layers.window_of(layer))
        if states := [state for state in cache_layers.recurrent_states(layer) or () if state is not None]:
            specs = tuple(Spec(tuple(state.shape[1:]), state.dtype) for state in states)
            return cls(block, index, specs, states[0].device, is_recurrent=True)
        if cache_layers.bytes_of(layer):
            raise Unfit(block)
        return None


class KeyValues:
    """A layer's keys and values, with room after them. The cache is given views, and no row is ever overwritten."""

    def __init__(self, keeps: Keeps) -> None:
        self._keeps, self._window, self._heads = keeps, keeps.window, keeps.specs[0].shape[0]
        self._views: Sequence[Tensor | None] = None, None
        self._start = self._stop = self._capacity = 0

    def fields(self, layer: Any, padding: Sequence[int], spare: int) -> list[Fields]:
        """Make room for a token. `padding` is how many positions at the start of each sequence it must not see."""
        ours = getattr(layer, "keys", 0) is self._views[0] and layer.values is self._views[1]
        room = self._capacity - self._stop  # a sequence that joins a batch gives up what it had alone
        if not ours or not 0 < room <= (spare or room) or len(padding) != len(layer.keys):
            self._adopt(layer, len(padding), spare)
        seen, found = min(self._stop - self._start + 1, self._window or self._capacity), []
        (keys, values), (key_bytes, value_bytes) = self._addresses, self._row_bytes
        for sequence, hidden in enumerate(padding):
            length = min(seen, layer.get_seq_length() + 1 - hidden) if hidden else seen
            row = sequence * self._heads * self._capacity + self._stop + 1 - length
            found.append((keys + row * key_bytes, values + row * value_bytes, self._capacity, length))
        return found

    def advance(self, layer: Any) -> None:
        self._stop += 1
        if self._slides and self._window:
            self._start = max(self._start, self._stop - self._window + 1)
        self._share(layer, 1)

    def _adopt(self, layer: Any, sequences: int, spare: int) -> None:
        if not cache_layers.holds_keys(layer) or cache_layers.window_of(layer) not in (None, self._window):
            raise Unfit(self._keeps.block)
        length, old = layer.keys.shape[2], (layer.keys, layer.values)
        for tensor, spec in zip(old, self._keeps.specs, strict=True):
            expected = (sequences, self._heads, length, spec.shape[1]), spec.dtype, self._keeps.device
            if (tensor.shape, tensor.dtype, tensor.device) != expected:
                raise Unfit(self._keeps.block)
        self._slides = cache_layers.window_of(layer) is not None
        self._start, self._stop, self._capacity = (
            0,
            length,
            length + (spare or lone_spare_positions(0 if self._slides else length)),
        )
        self._stores = [tensor.new_empty((*tensor.shape[:2], self._capacity, tensor.shape[3])) for tensor in old]
        for store, tensor in zip(self._stores, old, strict=True):
            store[:, :, :length] = tensor
        self._addresses = [store.data_ptr() for store in self._stores]
        self._row_bytes = [spec.nbytes // self._heads for spec in self._keeps.specs]
        self._share(layer, 0)

    def _share(self, layer: Any, added: int) -> None:
        self._views = keys, values = [store.narrow(2, self._start, self._stop - self._start) for store in self._stores]
        cache_layers.set_keys(layer, keys, values, added)


class Recurrent:
    """A layer's convolution and recurrent state, which the kernels update in place, as stock modules do."""

    def __init__(self, keeps: Keeps) -> None:
        self._keeps = keeps

    def fields(self, layer: Any, padding: Sequence[int], spare: int) -> list[Fields]:
        places, states = [(0, 0), (0, 0)], cache_layers.recurrent_states(layer) or [None]
        for n, (state, spec) in enumerate(zip(states, self._keeps.specs, strict=False)):
            expected = (len(padding), *spec.shape), spec.dtype, self._keeps.device
            if state is None or (state.shape, state.dtype, state.device) != expected:
                raise Unfit(self._keeps.block)
            if not state.is_contiguous():  # a prefill's last state may be a transposed view, which the cache mimics
                state.data = state.contiguous()
            places[n] = state.data_ptr(), state.nbytes // len(padding)
        (history, history_bytes), (memory, memory_bytes) = places
        return [(history + n * history_bytes, memory + n * memory_bytes, 0, 0) for n in range(len(padding))]

    def advance(self, layer: Any) -> None:
        cache_layers.count_token(layer)


def memory_dtype_of(mixers: Sequence[Mixer], layers: Sequence[Any]) -> torch.dtype:
    """That of the recurrent states, which depends on the release of transformers."""
    recurrent = (mixer for mixer in mixers if isinstance(mixer, DeltaNet | Mamba2) and mixer.index < len(layers))
    states = next((cache_layers.recurrent_states(layers[mixer.index]) for mixer in recurrent), None)
    return states[1].dtype if states and states[1] is not None else torch.float32


class Bindings:
    """The states of each cache that a runner has met, for as long as that cache lives."""

    def __init__(self, keeps: Sequence[Keeps]) -> None:
        self._keeps = keeps
        self._states: weakref.WeakKeyDictionary[Any, list[KeyValues | Recurrent]] = weakref.WeakKeyDictionary()

    def table(self, batch: Sequence[Sequences], spare: int) -> np.ndarray:
        """Make room for a token, and give each sequence's fields. `Unfit` leaves what a cache holds unchanged."""
        rows = []
        for cache, _, padding in batch:
            fields = [state.fields(layer, padding, spare) for state, layer in self._of(cache)]
            rows.append(np.array(fields, np.int64).reshape(-1, len(padding), STATE_FIELDS).swapaxes(0, 1))
        return np.concatenate(rows).reshape(sum(map(len, rows)), len(self._keeps) * STATE_FIELDS)

    def advance(self, batch: Sequence[Sequences]) -> None:
        for sequences in batch:
            for state, layer in self._of(sequences.cache):
                state.advance(layer)

    def release(self, cache: Any) -> None:
        self._states.pop(cache, None)

    def _of(self, cache: Any) -> list[tuple[KeyValues | Recurrent, Any]]:
        if not self._keeps:
            return []
        if len(layers := cache.layers) <= self._keeps[-1].index:
            raise Unfit(self._keeps[-1].block)
        if cache not in self._states:
            self._states[cache] = [(Recurrent if keeps.is_recurrent else KeyValues)(keeps) for keeps in self._keeps]
        return [(state, layers[keeps.index]) for state, keeps in zip(self._states[cache], self._keeps, strict=True)]
