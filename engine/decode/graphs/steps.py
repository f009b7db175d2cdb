"""The two ways to run a step: as one graph, or with the host paging between graphs. Both give the same bits."""

from functools import partial

import numpy as np

from pagemoe.decode.graphs.device_page_table import DevicePageTable
from pagemoe.decode.graphs.segments import Segments
from pagemoe.experts.layer import ExpertLayer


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
            uses = layer.bank.uses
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

    def __init__(self, segments: Segments, n: int, guess: bool) -> None:
        self._segments, self._n = segments, n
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
            layer.bank.announce(choices.tolist(), np.bincount(choices, minlength=layer.bank.count).tolist(), n, guess)
            self._run_experts(number, layer.bank, choices)
        self._finish()

    def end(self) -> np.ndarray:
        """Waits, and returns each layer's choices."""
        self._segments.device.read(self._segments.addresses[:1])
        return self._choices

    def _run_experts(self, number: int, bank: ExpertLayer, choices: np.ndarray) -> None:
        segments, pool = self._segments, bank.pager.weights
        with pool.waves(pool.table.resident_first(bank.keys(bank.last_routed))) as waves:
            bank.read_ahead()
            for wave in waves:
                addresses = [wave.get((bank.layer, expert), 0) for expert in choices.tolist()]
                segments.device.write(segments.addresses[: len(choices)], np.array(addresses, np.int64))
                self._experts[number]()
        bank.read_ahead()


Step = FullGraph | PiecewiseGraph
