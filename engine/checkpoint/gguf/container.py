"""The files of one GGUF model, and where each of its tensors lies in them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from pagemoe.checkpoint.gguf.header import read_header
from pagemoe.checkpoint.gguf.metadata import Metadata
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.files import DataFile
from pagemoe.pager.reader import StoredTensor, TensorFile
from pagemoe.quant.gguf import GgufFormat

MAX_PARTS = 1024
PART_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")
Opener = Callable[[Path], DataFile]


@dataclass(frozen=True)
class GgufTensor:
    stored: StoredTensor  # rows of bytes, if it has a format
    format: GgufFormat | None
    shape: tuple[int, ...]  # in weights

    def rows(self, start: int, count: int) -> "GgufTensor":
        return replace(self, stored=self.stored.rows(slice(start, start + count)), shape=(count, *self.shape[1:]))

    def item(self, index: int) -> "GgufTensor":
        return replace(self, stored=self.stored.item(index), shape=self.shape[1:])

    def decode(self, stored: Tensor) -> Tensor:
        """The weights that its stored values stand for."""
        if self.format is None:
            return stored
        return self.format.dequantise(stored.view(-1, stored.shape[-1])).view(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.format else self.stored.dtype


class GgufFile(TensorFile):
    def __init__(self, file: DataFile) -> None:
        self.file, self.header = file, read_header(file)
        self.header_checksum, self.metadata = self.header.checksum, Metadata(self.header.metadata, str(file.path))
        self.tensors = {
            name: StoredTensor(file, name, e.stored.shape, e.stored.dtype, self.header.data_start + e.offset)
            for name, e in self.header.tensors.items()
        }


def first_part(path: Path) -> Path:
    """Any part of a split model stands for the whole."""
    match = PART_NAME.fullmatch(path.name)
    return _part(path, match, 1) if match else path


def open_parts(path: Path, opener: Opener = DataFile.open) -> list[GgufFile]:
    """The first has the model's metadata."""
    first = GgufFile(opener(first_part(path)))
    count = first.metadata.size("split.count", 1, least=0, most=MAX_PARTS)
    if count <= 1:
        return [first]
    match = PART_NAME.fullmatch(path.name)
    if match is None or int(match["count"]) != count:
        raise PagemoeError(
            f"{path} is one of {count} parts, which must be named NAME-00001-of-{count:05}.gguf and so on"
        )
    parts = [first, *(GgufFile(opener(_part(path, match, number))) for number in range(2, count + 1))]
    for number, part in enumerate(parts):
        if (part.metadata.size("split.no", least=0), part.metadata.size("split.count")) != (number, count):
            raise PagemoeError(f"{part.file.path} is not part {number + 1} of {count}")
    held = sum(len(part.tensors) for part in parts)
    if held != (listed := first.metadata.size("split.tensors.count", held, least=0)):
        raise PagemoeError(f"the parts of {path} hold {held} tensors, not {listed}: they are not of one model")
    return parts


def tensors_of(parts: list[GgufFile]) -> dict[str, GgufTensor]:
    found: dict[str, GgufTensor] = {}
    for part in parts:
        for name, entry in part.header.tensors.items():
            if name in found:
                raise PagemoeError(f"{name} is in both {found[name].stored.file.path} and {part.file.path}")
            found[name] = GgufTensor(part.tensors[name], entry.format, entry.shape)
    return found


def _part(path: Path, match: re.Match[str], number: int) -> Path:
    return path.with_name(f"{match['stem']}-{number:05}-of-{match['count']}.gguf")
