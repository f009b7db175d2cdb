"""Where a page's values come from when it is not in memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch

from pagemoe.pager.buffers import Bytes, aligned_bytes
from pagemoe.pager.extents import Extent
from pagemoe.pager.files import DataFile
from pagemoe.pager.layout import PageLayout, Tensors
from pagemoe.pager.reader import StoredTensor


class Origin(Protocol):
    @property
    def nbytes(self) -> int:
        """Bytes that a read takes from disk."""

    def read(self, layout: PageLayout, buffer: Bytes) -> None:
        """Fill `buffer` with the page. Runs on a worker thread."""

    def extents(self, layout: PageLayout) -> list[Extent] | None:
        """The ranges that `read` would copy, if copying is all that it would do."""


@dataclass(frozen=True, slots=True)
class Assembly:
    """One tensor of a page: its stored parts end to end, or whatever `convert` makes of them."""

    parts: tuple[StoredTensor, ...]
    convert: Callable[[list[torch.Tensor]], torch.Tensor] | None = None
    interleaved: bool = False  # the parts, which have one shape and the tensor's dtype, give a row each in turn


@dataclass(frozen=True, slots=True)
class StoredPage:
    """A page read in place from safetensors files."""

    tensors: Mapping[str, Assembly]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for assembly in self.tensors.values() for part in assembly.parts)

    def read(self, layout: PageLayout, buffer: Bytes) -> None:
        for name, spec in layout.specs.items():
            assembly, start = self.tensors[name], layout.offsets[name]
            if assembly.interleaved:
                rows = buffer[start : start + spec.nbytes].reshape(assembly.parts[0].shape[0], len(assembly.parts), -1)
                for number, part in enumerate(assembly.parts):
                    part.file.read_rows_into(rows[:, number], part.offset)
            elif assembly.convert is None and all(part.dtype == spec.dtype for part in assembly.parts):
                for part in assembly.parts:
                    part.read_into(buffer[start : start + part.nbytes])
                    start += part.nbytes
            else:
                parts = [part[...] for part in assembly.parts]
                value = assembly.convert(parts) if assembly.convert else torch.cat([p.reshape(-1) for p in parts])
                layout.views(torch.from_numpy(buffer))[name].copy_(value.reshape(spec.shape))

    def extents(self, layout: PageLayout) -> list[Extent] | None:
        found = []
        for name, spec in layout.specs.items():
            assembly, start = self.tensors[name], layout.offsets[name]
            rearranged = assembly.convert or assembly.interleaved
            if rearranged or any(part.dtype != spec.dtype or part.checksum for part in assembly.parts):
                return None
            for part in assembly.parts:
                found.append(Extent(part.file, part.offset, start, part.nbytes))
                start += part.nbytes
        return found


@dataclass(frozen=True, slots=True)
class ComputedPage:
    """A page whose first values come from a seeded function, so it costs no disk until it changes."""

    fill: Callable[[Tensors], None]
    nbytes: int = 0

    def read(self, layout: PageLayout, buffer: Bytes) -> None:
        self.fill(layout.views(torch.from_numpy(buffer)))

    def extents(self, layout: PageLayout) -> None:
        return None


@dataclass(frozen=True, slots=True)
class SpilledPage:
    """The image of a slot, in a scratch file or a packed store."""

    file: DataFile
    offset: int
    layout: PageLayout

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    def read(self, layout: PageLayout, buffer: Bytes) -> None:
        if layout is self.layout:
            self.file.read_into(buffer[: self.nbytes], self.offset)
            return
        image = aligned_bytes(self.nbytes)
        self.file.read_into(image, self.offset)
        stored = self.layout.views(torch.from_numpy(image))
        for name, target in layout.views(torch.from_numpy(buffer)).items():
            target.copy_(stored[name])

    def extents(self, layout: PageLayout) -> list[Extent] | None:
        return [Extent(self.file, self.offset, 0, self.nbytes)] if layout is self.layout else None
