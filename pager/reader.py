"""Tensors addressed in place in a safetensors file."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType

import torch

from pagemoe.pager import early
from pagemoe.pager.buffers import HUGE_PAGE, Bytes, aligned_bytes, bytes_of
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.files import DataFile
from pagemoe.pager.header import MAX_HEADER_BYTES, Spec, parse_header

CHECKSUM_PREFIX = "crc32:"  # a metadata key is this, then the tensor's name
_BLOCK_ELEMENTS = 1 << 21


def row_blocks(shape: tuple[int, ...], elements: int = _BLOCK_ELEMENTS) -> list[slice | EllipsisType]:
    """Indices that cover a tensor in runs of whole rows, each of at most `elements` where a row allows."""
    numel = Spec(shape, torch.uint8).numel
    if numel <= elements:
        return [...]
    rows = max(1, elements // (numel // shape[0]))
    return [slice(start, min(start + rows, shape[0])) for start in range(0, shape[0], rows)]


@dataclass(slots=True, eq=False)
class StoredTensor:
    """A tensor in a file. Indexing it by `...` or a run of rows reads or writes them, as on a `torch.Tensor`."""

    file: DataFile
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int
    checksum: str | None = None  # checked by the first whole read, then forgotten

    @property
    def nbytes(self) -> int:
        return Spec(self.shape, self.dtype).nbytes

    def rows(self, index: slice | EllipsisType) -> "StoredTensor":
        if isinstance(index, EllipsisType):
            return self
        start, stop, _ = index.indices(self.shape[0])
        offset = self.offset + start * (self.nbytes // self.shape[0])
        return StoredTensor(self.file, self.name, (stop - start, *self.shape[1:]), self.dtype, offset)

    def item(self, index: int) -> "StoredTensor":
        """`self[index]`, unread."""
        row = self.rows(slice(index, index + 1))
        return StoredTensor(self.file, self.name, self.shape[1:], self.dtype, row.offset)

    def read_into(self, target: Bytes) -> None:
        self.file.read_into(target, self.offset)
        if self.checksum is not None:
            self._check(zlib.crc32(target.data))

    def blocks(self) -> Iterator[tuple[slice | EllipsisType, torch.Tensor]]:
        """Read the tensor piece by piece. Damage raises after the last piece."""
        crc = 0
        for index in row_blocks(self.shape):
            block = self[index]
            if self.checksum is not None:
                crc = zlib.crc32(bytes_of(block).data, crc)
            yield index, block
        self._check(crc)

    def __getitem__(self, index: slice | EllipsisType) -> torch.Tensor:
        part = self.rows(index)
        if part is self and (tensor := self._read_early()) is not None:
            return tensor
        if part is self and self.nbytes >= HUGE_PAGE:  # a trunk is read from end to end for every token
            tensor = torch.from_numpy(aligned_bytes(self.nbytes)).view(self.dtype).view(self.shape)
        else:
            tensor = torch.empty(part.shape, dtype=part.dtype, device="cpu")
        part.read_into(bytes_of(tensor))
        return tensor

    def __setitem__(self, index: slice | EllipsisType, value: torch.Tensor) -> None:
        part = self.rows(index)
        assert tuple(value.shape) == part.shape
        self.file.write(bytes_of(value.to(self.dtype)), part.offset)

    def _read_early(self) -> torch.Tensor | None:
        if early.current is None or self.checksum is not None:
            return None
        data = early.current.take_tensor(self.file, self.offset, self.nbytes)
        return None if data is None else data.view(self.dtype).view(self.shape)

    def _check(self, crc: int) -> None:
        if self.checksum not in (None, f"{crc:08x}"):
            raise PagemoeError(f"{self.file.path} is damaged: {self.name!r} does not match its checksum")
        self.checksum = None


class TensorFile:
    """An open safetensors file whose header has been checked. Nothing is mapped, so it may exceed RAM."""

    def __init__(self, path: Path | DataFile) -> None:
        self.file = path if isinstance(path, DataFile) else DataFile.open(path)
        try:
            text = _read_header(self.file)
            start = 8 + len(text)
            header = parse_header(text, self.file.size - start)
        except PagemoeError as error:
            raise PagemoeError(f"{self.file.path} is not a whole safetensors file: {error}") from error
        self.header_checksum = f"{zlib.crc32(text):08x}"
        self.tensors = {
            name: StoredTensor(
                self.file,
                name,
                spec.shape,
                spec.dtype,
                start + header.offsets[name],
                header.metadata.get(CHECKSUM_PREFIX + name),
            )
            for name, spec in header.specs.items()
        }


def _read_header(file: DataFile) -> bytes:
    if file.size < 8:
        raise PagemoeError("it is too short to hold a header")
    start = file.read(0, 8)
    if start == b"version ":
        raise PagemoeError("it is a Git LFS pointer; run `git lfs pull`")
    length = int.from_bytes(start, "little")
    if length > MAX_HEADER_BYTES:
        raise PagemoeError(f"its header claims {length} bytes, and the limit is {MAX_HEADER_BYTES}")
    if 8 + length > file.size:
        raise PagemoeError("it is truncated inside its header")
    return file.read(8, length)
