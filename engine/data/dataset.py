"""Rows and batches over tokenised data."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pagemoe.data.notes import DataNotes
from pagemoe.data.shuffle import draw, permute
from pagemoe.data.token_file import NO_LOSS, TokenFile
from pagemoe.pager.errors import PagemoeError

IGNORE_INDEX = -100


class Dataset:
    """Windows of text, then examples, one to a row. Made by `load_dataset`.

    A batch holds int64 `input_ids`, `attention_mask` and `shift_labels`, each [rows, longest row] and padded on the
    right. `shift_labels` is the token that follows each position, or -100 where there is no loss.

    Attributes:
        tokens: Tokens that carry loss in one in-order pass.
        text_bytes: UTF-8 bytes of the text that those tokens stand for.
        fingerprint: A digest of the tokens and their loss marks.
        notes: What reading the data found.
    """

    def __init__(
        self,
        store: TokenFile,
        stream: range,
        examples: range,
        *,
        seq_len: int,
        pad_id: int,
        notes: DataNotes | None = None,
    ) -> None:
        self.seq_len = seq_len
        self.notes = notes or DataNotes()
        self.tokens, self.text_bytes, self.fingerprint = store.summarise(stream, examples)
        self._store = store
        self._stream = stream
        self._examples = examples
        self._pad_id = pad_id
        self._windows = len(stream[:-1:seq_len])

    def __len__(self) -> int:
        return self._windows + len(self._examples)

    def split(self, fraction: float) -> tuple["Dataset", "Dataset"]:
        """Hold out the last `fraction` of the text's tokens and of the examples: at least one, and never all.

        The parts share this dataset's files, so closing any of the three closes them all. The training part keeps
        `notes`.
        """
        if not 0 < fraction < 1:
            raise PagemoeError(f"the held-out fraction must be above 0 and below 1, not {fraction}")
        tokens = _kept(len(self._stream[1:]), fraction)
        examples = _kept(len(self._examples), fraction)
        # The last token that training predicts is the context of the first held-out one.
        held_out = self._part(self._stream[tokens:], self._examples[examples:])
        if not held_out.tokens:
            raise PagemoeError("there is too little data to hold any out; add more, or give separate validation data")
        train = self._part(self._stream[: tokens + 1], self._examples[:examples])
        train.notes = self.notes
        return train, held_out

    def batch(self, start: int, size: int, seed: int) -> dict[str, Tensor]:
        """Rows `start` to `start + size` of the endless sequence of shuffled epochs. Depends on nothing else."""
        if start < 0 or size < 1:
            raise PagemoeError(f"a batch needs a start of 0 or more and a size of 1 or more, not {start} and {size}")
        return self._collate([self._shuffled_row(position, seed) for position in range(start, start + size)])

    def in_order(self, batch_size: int) -> Iterator[dict[str, Tensor]]:
        """Batches in which each token that carries loss is a label exactly once."""
        if batch_size < 1:
            raise PagemoeError(f"the batch size must be 1 or more, not {batch_size}")
        rows = range(len(self))
        for start in rows[::batch_size]:
            yield self._collate([self._row(index) for index in rows[start : start + batch_size]])

    def first_row(self) -> dict[str, Tensor]:
        """A batch of the first example, or with none, of the first window."""
        return self._collate([self._row(self._windows if self._examples else 0)])

    def close(self) -> None:
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _part(self, stream: range, examples: range) -> "Dataset":
        return Dataset(self._store, stream, examples, seq_len=self.seq_len, pad_id=self._pad_id)

    def _row(self, index: int) -> np.ndarray:
        if index >= self._windows:
            return self._store.example(self._examples[index - self._windows])
        return self._read(index * self.seq_len, self.seq_len + 1)

    def _shuffled_row(self, position: int, seed: int) -> np.ndarray:
        epoch, place = divmod(position, len(self))
        index = permute(place, len(self), "order", seed, epoch)
        if index >= self._windows or self._windows == 1:
            return self._row(index)
        # The stream is read as a ring, so that every window is full and the shift loses neither end.
        start = (draw("offset", seed, epoch) + index * self.seq_len) % len(self._stream)
        head = self._read(start, self.seq_len + 1)
        row = np.concatenate([head, self._read(0, self.seq_len + 1 - len(head))])
        row[len(head) : len(head) + 1, 1] = NO_LOSS  # the first token does not follow from the last
        return row

    def _read(self, start: int, count: int) -> np.ndarray:
        part = self._stream[start : start + count]
        return self._store.stream.read(part.start, part.stop)

    def _collate(self, rows: list[np.ndarray]) -> dict[str, Tensor]:
        shape = (len(rows), max(map(len, rows)) - 1)
        inputs, mask, labels = (np.full(shape, fill, np.int64) for fill in (self._pad_id, 0, IGNORE_INDEX))
        for index, row in enumerate(rows):
            length = len(row) - 1
            inputs[index, :length] = row[:-1, 0]
            mask[index, :length] = 1
            labels[index, :length] = np.where(row[1:, 1] == NO_LOSS, IGNORE_INDEX, row[1:, 0])
        return {
            "input_ids": torch.from_numpy(inputs),
            "attention_mask": torch.from_numpy(mask),
            "shift_labels": torch.from_numpy(labels),
        }


def _kept(count: int, fraction: float) -> int:
    """How many of `count` items stay in training."""
    return count if count < 2 else count - min(max(round(count * fraction), 1), count - 1)
