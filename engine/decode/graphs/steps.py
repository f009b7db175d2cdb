"""The two ways to run a step: as one graph, or with the host paging between graphs. Both give the same bits."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from pagemoe.decode.graphs.device import Work
from pagemoe.decode.graphs.device_page_table import DevicePageTable
from pagemoe.decode.graphs.segments import Segments
from pagemoe.experts.driver import Arrival, drive
from pagemoe.experts.pager import ExpertPager


class FullGraph:
    """The device pages for itself from pinned memory, so a step of `n` sequences is one replay."""

    def __init__(self, segments: Segments, table: DevicePageTable, n: int, guess: bool) -> None:
        self._segments, self._table, self._n, self._guess = segments, table, n, guess
        table.borrow()
        self._replay = segments.device.capture(self._queue)

    def start(self) -> None:
        self._table.borrow()
        self._replay()

    def end(self) -> np.ndarray:
        """Waits, and returns each layer's choices."""
        self._table.count(guessed=self._guess)
        segments = self._segments
        choices = segments.device.read(segments.routes)[:, 0, : self._n * segments.top_k]
        for layer, experts in zip(segments.layers, choices.tolist(), strict=True):
            uses = layer.local.uses
            for expert in experts:
                uses[expert] += 1
        return choices

    def _queue(self) -> None:
        """Only the first stream touches the table. The second only pulls guesses, while the trunk computes."""
        segments, table, n = self._segments, self._table, self._n
        device, arriving = segments.device, None
        for number, (choices, guesses) in enumerate(segments.routes):
            guess = self._guess and number + 1 < len(segments.layers)
            segments.before_experts(number, n, guess)
            table.admit(number, choices[: n * segments.top_k], n, segments.addresses, guess=False)
            if guess:
                table.admit(number + 1, guesses[: n * segments.guessed], n, segments.addresses, guess=True)
            if arriving is not None:  # a right guess is about to be read, and a wrong one may be overwritten
                device.wait(arriving)
            table.pull(number, guess=False)
            if guess:
                pulled = device.mark()
                with device.second_stream():
                    device.wait(pulled)  # its slots were in use until now, and demands go over the link first
                    table.pull(number + 1, guess=True)
                    arriving = device.mark()
            segments.experts(number, n)
        segments.finish(n)


class PiecewiseGraph:
    """The host reads each layer's choices and pages as it does for a prompt, from the disk if need be.

    Experts that have arrived compute while the rest are read and copied, and guesses load behind those.
    """

    def __init__(self, segments: Segments, pager: ExpertPager, n: int, guess: bool) -> None:
        self._segments, self._pager, self._n = segments, pager, n
        count, capture = len(segments.layers), segments.device.capture
        self._guesses = [guess and number + 1 < count for number in range(count)]
        segments.device.write(segments.addresses, np.zeros(len(segments.addresses), np.int64))
        self._before = [capture(partial(segments.before_experts, i, n, self._guesses[i])) for i in range(count)]
        self._experts = [capture(partial(segments.experts, i, n)) for i in range(count)]
        self._finish = capture(partial(segments.finish, n))
        self._choices = np.zeros((count, n * segments.top_k), np.int32)

    def start(self) -> None:
        segments, n = self._segments, self._n
        for number, layer in enumerate(segments.layers):
            self._before[number]()
            choices, guesses = segments.device.read(segments.routes[number])
            self._choices[number] = choices = choices[: n * segments.top_k]
            best_first = guesses[: n * segments.guessed].reshape(n, -1).T.flatten().tolist()
            guess = best_first if self._guesses[number] else []
            ahead = layer.local.announce_choices(self._pager.step, choices.tolist(), n, guess)
            replay = _Replay(segments, self._experts[number], choices.tolist())
            drive(self._pager.cache, layer.local.index, replay, ahead=ahead)
        self._finish()

    def end(self) -> np.ndarray:
        """Waits, and returns each layer's choices."""
        self._segments.device.read(self._segments.addresses[:1])
        return self._choices


class _Replay:
    """The executor that replays a layer's graph of experts, for the choices whose experts have arrived."""

    def __init__(self, segments: Segments, replay: Work, choices: list[int]) -> None:
        self._segments, self._replay, self._choices = segments, replay, choices
        self.experts: Sequence[int] = list(dict.fromkeys(choices))

    def divide(self, experts: list[int], slots: int) -> None:
        return None

    def add_wave(self, wave: Sequence[Arrival]) -> None:
        arrived = {arrival.expert: arrival.address for arrival in wave}
        addresses = np.array([arrived.get(expert, 0) for expert in self._choices], np.int64)
        self._segments.device.write(self._segments.addresses[: len(addresses)], addresses)
        self._replay()

    def finish(self) -> None:
        """The rows are where the next segment reads them."""


Step = FullGraph | PiecewiseGraph
