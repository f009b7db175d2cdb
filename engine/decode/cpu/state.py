"""What the mixers keep of a cache's sequences. It stays in transformers' cache, for stock modules to continue."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagemoe.checkpoint import cache_layers
from pagemoe.decode.blocks import Attention, DeltaNet, LatentAttention, Mamba2, Mixer, ShortConvolution
from pagemoe.memory.needs import lone_spare_positions

Fields = tuple[int, int, int, int]  # one layer's state for one sequence, as the kernels read it


class Sequences(NamedTuple):
    """Those of one cache."""

    cache: Any
    positions: list[int]
    padding: list[int]  # hidden positions at the start of each


class Unfit(Exception):
    """The cache does not hold what a mixer needs."""

    def __init__(self, mixer: Mixer) -> None:
        self.mixer = mixer


class KeyValues:
    """A layer's keys and values, with room after them. The cache is given views, and no row is ever overwritten."""

    def __init__(self, mixer: Attention | LatentAttention, dtype: torch.dtype) -> None:
        self.mixer, self._dtype, self._window = mixer, dtype, getattr(mixer, "window", None)
        if isinstance(mixer, Attention):
            self._heads, self._sizes = mixer.key_heads, (mixer.key_size, mixer.value_size)
        else:
            self._heads, self._sizes = 1, (mixer.latent_size, 2 * mixer.rotary.pairs)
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
            raise Unfit(self.mixer)
        length, old = layer.keys.shape[2], (layer.keys, layer.values)
        for tensor, size in zip(old, self._sizes, strict=True):
            if (
                tensor.shape != (sequences, self._heads, length, size)
                or tensor.dtype != self._dtype
                or not tensor.is_cpu
            ):
                raise Unfit(self.mixer)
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
        self._row_bytes = [size * self._dtype.itemsize for size in self._sizes]
        self._share(layer, 0)

    def _share(self, layer: Any, added: int) -> None:
        self._views = keys, values = [store.narrow(2, self._start, self._stop - self._start) for store in self._stores]
        cache_layers.set_keys(layer, keys, values, added)


class Recurrent:
    """A layer's convolution and recurrent state, which the kernels update in place, as stock modules do."""

    def __init__(
        self, mixer: DeltaNet | Mamba2 | ShortConvolution, dtype: torch.dtype, memory_dtype: torch.dtype
    ) -> None:
        self.mixer = mixer
        channels, _, taps = mixer.convolution.weight.shape
        self._expected: list[tuple[tuple[int, ...], torch.dtype]] = [((channels, taps), dtype)]
        if isinstance(mixer, DeltaNet):
            self._expected.append(((mixer.heads, mixer.key_size, mixer.value_size), memory_dtype))
        elif isinstance(mixer, Mamba2):
            self._expected.append(((mixer.heads, mixer.head_size, mixer.state_size), memory_dtype))

    def fields(self, layer: Any, padding: Sequence[int], spare: int) -> list[Fields]:
        places = [(0, 0), (0, 0)]
        for n, (state, (shape, dtype)) in enumerate(
            zip(cache_layers.recurrent_states(layer) or [None], self._expected, strict=False)
        ):
            if state is None or state.shape != (len(padding), *shape) or state.dtype != dtype or not state.is_cpu:
                raise Unfit(self.mixer)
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


def state_for(mixer: Mixer, dtype: torch.dtype, memory_dtype: torch.dtype) -> KeyValues | Recurrent:
    if isinstance(mixer, Attention | LatentAttention):
        return KeyValues(mixer, dtype)
    assert isinstance(mixer, DeltaNet | Mamba2 | ShortConvolution)
    return Recurrent(mixer, dtype, memory_dtype)
