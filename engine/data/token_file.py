"""Tokens on disk, in anonymous files that vanish when they are closed or the process dies.

A packed token is two int32: its id, and the UTF-8 bytes of text that it stands for, or NO_LOSS.
"""

import contextlib
import hashlib
import tempfile
import threading
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pagemoe.pager.errors import PagemoeError

NO_LOSS = -1
SCAN_TOKENS = 1 << 17


def pack(ids: ArrayLike, sizes: ArrayLike) -> np.ndarray:
    return np.ascontiguousarray(np.array([ids, sizes], np.int32).T)


class PairFile:
    """An array [n, 2] that is appended to, then read. Not mapped: mapped pages would count as resident memory."""

    def __init__(self, folder: Path, dtype: DTypeLike) -> None:
        self._folder = folder
        self._dtype = np.dtype(dtype)
        self._length = 0
        self._lock = threading.Lock()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from None

    def __len__(self) -> int:
        return self._length

    def append(self, pairs: ArrayLike) -> None:
        array = np.asarray(pairs, self._dtype)
        try:
            self._file.write(array.tobytes())
        except OSError as error:
            raise self._failure(error) from None
        self._length += len(array)

    def read(self, start: int, stop: int) -> np.ndarray:
        assert 0 <= start <= stop <= self._length
        width = 2 * self._dtype.itemsize
        try:
            with self._lock:
                self._file.seek(start * width)
                data = self._file.read((stop - start) * width)
        except OSError as error:
            raise self._failure(error) from None
        return np.frombuffer(data, self._dtype).reshape(stop - start, 2)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # flushing to a full disk fails again, and the contents are not needed
            self._file.close()

    def _failure(self, error: OSError) -> PagemoeError:
        return PagemoeError(
            f"cannot keep the tokenised data in {self._folder}: {error.strerror}; free space or use another folder"
        )


class TokenFile:
    """The stream of documents, the examples end to end, and each example's [start, stop) among them."""

    def __init__(self, folder: Path) -> None:
        with contextlib.ExitStack() as stack:
            self.stream, self.examples, self.bounds = (
                stack.enter_context(contextlib.closing(PairFile(folder, dtype)))
                for dtype in (np.int32, np.int32, np.int64)
            )
            self._files = stack.pop_all()

    def add_example(self, tokens: np.ndarray) -> None:
        self.bounds.append([(len(self.examples), len(self.examples) + len(tokens))])
        self.examples.append(tokens)

    def example(self, index: int) -> np.ndarray:
        return self.examples.read(*self._bounds(index))

    def summarise(self, stream: range, examples: range) -> tuple[int, int, str]:
        """The loss tokens, their bytes and a digest, for a part of the stream and some consecutive examples."""
        packed = range(self._bounds(examples[0])[0], self._bounds(examples[-1])[1]) if examples else range(0)
        digest = hashlib.sha256(f"{len(stream)} {len(examples)}".encode())
        tokens = size = 0
        for file, part in ((self.stream, stream), (self.examples, packed)):
            for start in part[::SCAN_TOKENS]:
                ids, sizes = file.read(start, min(start + SCAN_TOKENS, part.stop)).T
                loss = sizes != NO_LOSS
                loss[0] &= start != part.start  # a part's first token is context only
                tokens, size = tokens + int(loss.sum()), size + int(sizes[loss].sum(dtype=np.int64))
                digest.update(ids.astype("<i4").tobytes() + loss.tobytes())
        return tokens, size, digest.hexdigest()[:16]

    def close(self) -> None:
        self._files.close()

    def _bounds(self, index: int) -> list[int]:
        return self.bounds.read(index, index + 1)[0].tolist()
