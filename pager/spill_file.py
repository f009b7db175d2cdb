"""Tensors kept on disk and used a few rows at a time."""

from collections.abc import Callable
from pathlib import Path

import torch

from pagemoe.pager.buffers import BLOCK, round_up
from pagemoe.pager.files import DataFile
from pagemoe.pager.header import Spec
from pagemoe.pager.reader import StoredTensor, row_blocks
from pagemoe.pager.stats import Counters

Rows = torch.Tensor | StoredTensor  # code that indexes only by `row_blocks` takes either


class SpillFile:
    """Holds tensors that are too large and too uneven for slots, such as an embedding's optimiser state.

    They are visited in order, so the kernel's read-ahead and write-behind give the overlap.
    """

    def __init__(self, workdir: Callable[[], Path], counters: Counters) -> None:
        self._workdir, self._counters = workdir, counters
        self._file: DataFile | None = None
        self._end = 0

    def put(self, name: str, value: Rows) -> StoredTensor:
        if self._file is None:
            self._file = DataFile.scratch(self._workdir(), direct=False)
            self._file.counters = self._counters
        spec = Spec.of(value)
        stored = StoredTensor(self._file, name, spec.shape, spec.dtype, self._end)
        self._end += round_up(spec.nbytes, BLOCK)
        copy_rows(stored, value)
        return stored


def copy_rows(target: Rows, source: Rows) -> None:
    """Copy in bounded memory, checking a stored source's checksum."""
    if isinstance(source, StoredTensor):
        for index, block in source.blocks():
            target[index] = block
    else:
        for index in row_blocks(tuple(source.shape)):
            target[index] = source[index]
