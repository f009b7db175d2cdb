"""Gradient pages, and their norms."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from pagemoe.experts.zero_grad import GradientFlag
from pagemoe.kernels.norms import sum_of_squares
from pagemoe.memory.needs import UPDATE_BLOCK_ELEMENTS
from pagemoe.pager.interrupts import Deferred
from pagemoe.pager.layout import Key, Tensors
from pagemoe.pager.pool import Page, Pool, Stream
from pagemoe.pager.reader import row_blocks
from pagemoe.pager.spill_file import Rows
from pagemoe.torch_internals import after_backward, backward_id, in_backward

Finished = tuple[Page, Tensors, Tensor]  # a whole gradient page, the tensors it belongs to, and its squared norm
Consume = Callable[[Sequence[Finished]], None]


def squared_norm(*tensors: Rows, device: torch.device | None = None) -> Tensor:
    """In at least fp32 and in fixed blocks, so that the result does not depend on where a tensor lives."""
    squares = []
    for tensor in tensors:
        for block in row_blocks(tuple(tensor.shape), UPDATE_BLOCK_ELEMENTS):
            squares.append(sum_of_squares(tensor[block].reshape(-1).to(device).contiguous()))
    return torch.stack(squares).sum()


class GradientPages:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.squares: dict[Key, Tensor] = {}  # taken while each page is in its slot, so clipping reads nothing
        self.flags: dict[int, GradientFlag] = {}  # by layer
        self.spilled: set[Tensor] = set()  # trunk parameters whose gradients are on disk, and so are cleared from here
        # When set, each gradient is handed over as soon as it is whole, and is not kept.
        self.consumer: Callable[[Sequence[Key]], AbstractContextManager[Consume]] | None = None
        self._flagged: set[int] = set()
        self._unfinished: set[int] = set()  # backward passes that have added gradients, and have not ended well

    def begin_backward(self) -> None:
        """Call before any gradient of the model is added, be it the trunk's."""
        if in_backward() and (running := backward_id()) not in self._unfinished:
            with Deferred():
                self.expect(list(self.flags)[-1:])
                self._unfinished.add(running)
                after_backward(partial(self._unfinished.discard, running))

    def are_partial(self) -> bool:
        """Whether a backward pass has stopped half-way since the last `zero_grad`."""
        self.refresh()
        return bool(self._unfinished) and not in_backward()

    def expect(self, layers: Iterable[int]) -> None:
        """Call before gradients are added, so that a later `zero_grad` on any module around them is noticed."""
        with Deferred():
            self.refresh()
            for layer in set(layers) - self._flagged:
                self.flags[layer].set(True)
                self._flagged.add(layer)

    def refresh(self) -> None:
        """Call before gradients are read."""
        if zeroed := {layer for layer in self._flagged if not self.flags[layer].raised}:
            self.clear(zeroed)

    def clear(self, layers: Container[int] | None = None) -> None:
        with Deferred():
            for key in [key for key in self.pool.versions if layers is None or key[0] in layers]:
                self.pool.discard(key)
                self.squares.pop(key, None)
            for layer in [layer for layer in self._flagged if layers is None or layer in layers]:
                self.flags[layer].set(False)
                self._flagged.remove(layer)
            if not self._flagged:
                self.spilled.clear()
                self._unfinished.clear()

    @contextmanager
    def collect(self, keys: Sequence[Key]) -> Iterator[tuple[Stream, Consume]]:
        """The pages to add to, and the function to call, in their order, when a wave has been added to."""
        with (
            Stream(self.pool, keys, write=True) as pages,
            self.consumer(keys) if self.consumer else nullcontext() as consume,
        ):

            def finish(wave: Sequence[Finished]) -> None:
                if consume is None:
                    self.squares |= {gradient.key: square for gradient, _, square in wave}
                    return
                consume(wave)
                for gradient, _, _ in wave:
                    self.pool.discard(gradient.key)

            yield pages, finish
