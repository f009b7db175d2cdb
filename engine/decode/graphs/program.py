"""A decoding step as a list of calls that only queue work, cut into segments where the host may have to page."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagemoe.memory.needs import GRAPH_SEQUENCES


@dataclass(eq=False)
class Value:
    """A row for each sequence. Unless it is kept, it lives in scratch memory from its first use to its last."""

    width: int
    dtype: torch.dtype
    kept: Tensor | None = None  # for the largest batch, at an address that never changes
    segment: int | None = None  # of its first use
    last: object = None  # call


class _Call(NamedTuple):
    function: Callable[..., object]
    operands: tuple[Value | None, ...]
    guessing: bool


class Program:
    def __init__(self, device: torch.device) -> None:
        self._device, self._guessing = device, False
        self._segments: list[list[_Call]] = [[]]

    def keep(self, value: Value) -> Tensor:
        if value.kept is None:
            value.kept = torch.zeros((GRAPH_SEQUENCES, value.width), dtype=value.dtype, device=self._device)
        return value.kept

    def kept(self, width: int, dtype: torch.dtype) -> Value:
        self.keep(value := Value(width, dtype))
        return value

    def call(self, function: Callable[..., object], *operands: Value | None) -> None:
        """The function is given a tensor for each value, whether it reads or writes it."""
        self._segments[-1].append(call := _Call(function, operands, self._guessing))
        for value in filter(None, operands):
            value.last, value.segment = call, value.segment or len(self._segments)
            if value.segment != len(self._segments):
                self.keep(value)

    def cut(self) -> int:
        """Start a segment, and return its number."""
        self._segments.append([])
        return len(self._segments) - 1

    @contextmanager
    def guessing(self) -> Iterator[None]:
        """Calls that only a step which reads ahead makes."""
        self._guessing = True
        try:
            yield
        finally:
            self._guessing = False

    def __len__(self) -> int:
        return len(self._segments)

    def queue(self, segment: int, n: int, guess: bool = False) -> None:
        """For `n` sequences."""
        live: dict[Value, Tensor] = {}

        def tensor(value: Value | None) -> Any:
            if value is None or value.kept is not None:
                return value and value.kept[:n]  # type: ignore[index]
            if value not in live:
                live[value] = torch.empty((n, value.width), dtype=value.dtype, device=self._device)
            return live[value]

        for call in self._segments[segment]:
            if guess or not call.guessing:
                call.function(*map(tensor, call.operands))
            for value in filter(None, call.operands):
                if value.last is call:
                    live.pop(value, None)
