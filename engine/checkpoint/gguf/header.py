"""The header of one GGUF file: strict parsing within stated limits.

The `gguf` package maps the whole file, takes ten seconds over a large vocabulary and trusts every length.
"""

import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from pagemoe.pager.buffers import round_up
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.header import Spec
from pagemoe.quant.gguf import FORMATS, GgufFormat

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 64 << 20  # the largest vocabularies take 16 MiB
MAX_ENTRIES = 1 << 16  # of metadata, and of tensors
MAX_ARRAY = 1 << 22
MAX_NAME_BYTES = 1024
MAX_DIMENSIONS = 4
MAX_ALIGNMENT = 1 << 20

_VERSIONS = (2, 3)
_CHUNK = 1 << 20
_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_DENSE = {0: torch.float32, 1: torch.float16, 30: torch.bfloat16}
_LENGTH = struct.Struct("<Q").unpack_from


class Readable(Protocol):
    path: Path

    @property
    def size(self) -> int: ...

    def read(self, offset: int, size: int) -> bytes: ...


@dataclass(frozen=True)
class Strings:
    """An array of strings, left encoded: most uses of a file never need its vocabulary."""

    encoded: bytes
    count: int

    def __len__(self) -> int:
        return self.count

    def decode(self) -> list[str]:
        found, end = [], 0
        for _ in range(self.count):
            start = end + 8
            end = start + _LENGTH(self.encoded, end)[0]
            found.append(self.encoded[start:end].decode(errors="replace"))
        return found


@dataclass(frozen=True)
class Entry:
    shape: tuple[int, ...]  # in weights, and in torch's order
    format: GgufFormat | None
    stored: Spec  # rows of bytes, if it has a format
    offset: int  # from the start of the data


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]  # numbers, strings, numpy arrays and `Strings`
    tensors: dict[str, Entry]
    data_start: int
    checksum: str


def is_gguf(path: Path) -> bool:
    """By its first bytes, since Ollama's blobs have no extension."""
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise PagemoeError(f"cannot open {path}: {error.strerror}") from error


def read_header(file: Readable) -> Header:
    """Any fault is a `PagemoeError`. No length is trusted before it has been held to the file's size and the limits."""
    try:
        return _parse(_Cursor(file))
    except PagemoeError as error:
        raise PagemoeError(f"cannot read {file.path} as GGUF: {error}") from error


class _Cursor:
    def __init__(self, file: Readable) -> None:
        self.file, self.size, self.data, self.at = file, file.size, bytearray(), 0

    def reach(self, end: int) -> None:
        if end > self.size:
            raise PagemoeError("it is truncated inside its header")
        if end > MAX_HEADER_BYTES:
            raise PagemoeError(f"its header is larger than the limit of {MAX_HEADER_BYTES >> 20} MiB")
        if end > (held := len(self.data)):
            self.data += self.file.read(held, min(round_up(max(end, 2 * held), _CHUNK), self.size) - held)
        if end > len(self.data):
            raise PagemoeError("it ended before its stated size")

    def take(self, size: int) -> bytes:
        self.reach(self.at + size)
        self.at += size
        return bytes(self.data[self.at - size : self.at])

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, most: int, code: str = "Q") -> int:
        if (count := self.number(code)) > most:
            raise PagemoeError(f"it claims {count} {what}, and the limit is {most}")
        return count

    def name(self) -> str:
        name = self.take(self.count("bytes in a name", MAX_NAME_BYTES)).decode(errors="replace")
        if not name.isprintable():
            raise PagemoeError(f"the name {name[:40]!r} is not text")
        return name

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind == _STRING:
            return self.take(self.number("Q")).decode(errors="replace")
        if kind != _ARRAY:
            raise PagemoeError(f"{key} has the unknown type {kind}")
        kind, count = self.number("I"), self.count(f"values in {key}", MAX_ARRAY)
        if kind == _STRING:
            return self._strings(count)
        if kind not in _SCALARS:
            raise PagemoeError(f"{key} is an array of {'arrays' if kind == _ARRAY else f'the unknown type {kind}'}")
        dtype = np.dtype(f"<{_SCALARS[kind]}")
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def _strings(self, count: int) -> Strings:
        end, data = self.at, self.data
        for _ in range(count):
            if end + 8 > len(data):
                self.reach(end + 8)
            end += 8 + _LENGTH(data, end)[0]
        return Strings(self.take(end - self.at), count)


def _parse(cursor: _Cursor) -> Header:
    if cursor.size < len(MAGIC) or cursor.take(len(MAGIC)) != MAGIC:
        raise PagemoeError("it does not start with GGUF")
    if (version := cursor.number("I")) not in _VERSIONS:
        big_endian = version in (number << 24 for number in _VERSIONS)
        raise PagemoeError("it is big-endian" if big_endian else f"it has version {version}, and pagemoe reads 2 and 3")
    tensor_count, key_count = cursor.count("tensors", MAX_ENTRIES), cursor.count("metadata keys", MAX_ENTRIES)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = _new_name(cursor, metadata)
        metadata[key] = cursor.value(key)
    tensors: dict[str, Entry] = {}
    for _ in range(tensor_count):
        name = _new_name(cursor, tensors)
        tensors[name] = _entry(cursor, name)
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or not 0 < alignment <= MAX_ALIGNMENT or alignment & (alignment - 1):
        raise PagemoeError(f"general.alignment is not a power of two up to {MAX_ALIGNMENT}")
    data_start = round_up(cursor.at, alignment)
    _check_ranges(tensors, cursor.size - data_start)
    return Header(metadata, tensors, data_start, f"{zlib.crc32(cursor.data[: cursor.at]):08x}")


def _new_name(cursor: _Cursor, known: dict[str, Any]) -> str:
    if (name := cursor.name()) in known:
        raise PagemoeError(f"it names {name} twice")
    return name


def _entry(cursor: _Cursor, name: str) -> Entry:
    dimensions = cursor.count(f"dimensions in {name}", MAX_DIMENSIONS, "I")
    shape = tuple(reversed([cursor.number("Q") for _ in range(dimensions)])) or (1,)
    kind, offset = cursor.number("I"), cursor.number("Q")
    if not math.prod(shape):
        raise PagemoeError(f"{name} is empty")
    if kind in _DENSE:
        return Entry(shape, None, Spec(shape, _DENSE[kind]), offset)
    if kind not in FORMATS:
        raise PagemoeError(f"{name} has ggml type {kind}, which is not supported")
    format = FORMATS[kind]
    blocks, rest = divmod(shape[-1], format.unit.columns)
    if rest:
        raise PagemoeError(f"{name} has rows of {shape[-1]}, which do not fill whole {format.name} blocks")
    return Entry(shape, format, Spec((*shape[:-1], blocks * format.unit.nbytes), torch.uint8), offset)


def _check_ranges(tensors: dict[str, Entry], data_bytes: int) -> None:
    end = 0
    for start, size, name in sorted((entry.offset, entry.stored.nbytes, name) for name, entry in tensors.items()):
        if start < end:
            raise PagemoeError(f"{name} overlaps another tensor")
        end = start + size
    if tensors and end > data_bytes:
        raise PagemoeError(f"it is truncated: {end - data_bytes} bytes are missing")
