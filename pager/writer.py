"""Writing a safetensors file that is larger than memory."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from pagemoe.pager import interrupts
from pagemoe.pager.buffers import bytes_of
from pagemoe.pager.files import DataFile
from pagemoe.pager.header import Spec, encode_header
from pagemoe.pager.reader import CHECKSUM_PREFIX, StoredTensor, row_blocks


class TensorWriter:
    """Fills the tensors of one file in any order, each from its first row to its last.

    The header goes in last, so a file that was never finished is not valid safetensors.
    """

    def __init__(self, path: Path, specs: Mapping[str, Spec], *, checksums: bool, in_order: bool = False) -> None:
        # Unless the caller has aligned them, wider types go first, so that the file can be mapped.
        self._specs = dict(sorted(specs.items(), key=lambda item: 0 if in_order else -item[1].dtype.itemsize))
        self._crcs = dict.fromkeys(specs, 0) if checksums else {}
        self._cursors: dict[str, int] = {}
        self._ends: dict[str, int] = {}
        self.size = len(self._header())
        for name, spec in self._specs.items():
            self._cursors[name] = self.size
            self.size = self._ends[name] = self.size + spec.nbytes
        self._file = DataFile.create(path)

    @property
    def complete(self) -> bool:
        return self._cursors == self._ends

    def append(self, name: str, rows: torch.Tensor | StoredTensor) -> None:
        for index in row_blocks(tuple(rows.shape)):
            interrupts.check()
            data = bytes_of(rows[index].to(self._specs[name].dtype))
            assert self._cursors[name] + len(data) <= self._ends[name], name
            self._file.write(data, self._cursors[name])
            self._cursors[name] += len(data)
            if name in self._crcs:
                self._crcs[name] = zlib.crc32(data.data, self._crcs[name])

    def finish(self) -> str:
        """Write the header, sync and close. Returns the header's checksum, which covers those of the tensors."""
        assert self.complete
        header = self._header()
        self._file.write(np.frombuffer(header, np.uint8), 0)
        self._file.sync()
        self._file.close()
        return f"{zlib.crc32(header[8:]):08x}"

    def _header(self) -> bytes:
        checksums = {CHECKSUM_PREFIX + name: f"{crc:08x}" for name, crc in self._crcs.items()}
        return encode_header(self._specs, {"format": "pt", **checksums})
