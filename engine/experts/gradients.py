"""Gradient pages, and their norms."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from pagemoe.kernels.precision import at_least_fp32
from pagemoe.memory.needs import UPDATE_BLOCK_ELEMENTS
from pagemoe.pager.layout import Key, Tensors
from pagemoe.pager.pool import Page, Pool
from pagemoe.pager.reader import row_blocks
from pagemoe.pager.spill_file import Rows

# Takes a whole gradient page, the tensors it belongs to, and its squared norm.
Consume = Callable[[Page, Tensors, Tensor], None]


def squared_norm(*tensors: Rows, device: torch.device | None = None) -> Tensor:
    """In at least fp32 and in fixed blocks, so that the result does not depend on where a tensor lives."""
    squares = []
    for tensor in tensors:
        for block in row_blocks(tuple(tensor.shape), UPDATE_BLOCK_ELEMENTS):
            flat = tensor[block].reshape(-1).to(device, at_least_fp32(tensor.dtype))
            squares.append(torch.dot(flat, flat))
    return torch.stack(squares).sum()


class GradientPages:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.squares: dict[Key, Tensor] = {}  # taken while each page is in its slot, so clipping reads nothing
        self.watchers: list[Callable[[], None]] = []  # each clears its layer if the user has zeroed it
        self.on_clear: Callable[[], None] | None = None  # clears gradients that are kept elsewhere
        # When set, each gradient is handed over as soon as it is whole, and is not kept.
        self.consumer: Callable[[Sequence[Key]], AbstractContextManager[Consume]] | None = None

    def refresh(self) -> None:
        """Call before gradients are read."""
        for watcher in self.watchers:
            watcher()

    def clear(self, layer: int | None = None) -> None:
        for key in [key for key in self.pool.versions if layer in (None, key[0])]:
            self.pool.discard(key)
            self.squares.pop(key, None)
        if layer is None and self.on_clear is not None:
            self.on_clear()

    @contextmanager
    def collect(self, keys: Sequence[Key]) -> Iterator[tuple[Iterator[Page], Callable[[Page, Tensors], None]]]:
        """The pages to add to, in order, and the function to call when each has been added to."""
        with self.pool.stream(keys, write=True) as pages, self._finishing(keys) as finish:
            yield pages, lambda gradient, owner: finish(gradient, owner, squared_norm(*gradient.tensors.values()))

    @contextmanager
    def collect_groups(self, groups: Sequence[Sequence[Key]]) -> Iterator[tuple[Iterator[list[Page]], Consume]]:
        """As `collect`, a group at a time, for a caller that takes the norms itself."""
        keys = [key for group in groups for key in group]
        with self.pool.groups(groups, write=True) as pages, self._finishing(keys) as finish:
            yield pages, finish

    @contextmanager
    def _finishing(self, keys: Sequence[Key]) -> Iterator[Consume]:
        with self.consumer(keys) if self.consumer and keys else nullcontext() as consume:

            def finish(gradient: Page, owner: Tensors, square: Tensor) -> None:
                if consume is None:
                    self.squares[gradient.key] = square
                else:
                    consume(gradient, owner, square)
                    self.pool.discard(gradient.key)

            yield finish
