"""The two ways to run a step: as one graph, or with the host paging between graphs. Both give the same bits."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from pagemoe.decode.graphs.device import Work
from pagemoe.decode.graphs.device_page_table import DevicePageTable
from pagemoe.decode.graphs.lowering import Lowering, Site
from pagemoe.experts.driver import Arrival, drive
from pagemoe.experts.pager import ExpertPager


class FullGraph:
    """The device pages for itself from pinned memory, so a step of `n` sequences is one replay.

    `tables` is that of the weights, then that of any adapters.
    """

    def __init__(self, lowering: Lowering, tables: Sequence[DevicePageTable], n: int, guess: bool) -> None:
        self._lowering, self._tables, self._n, self._guess = lowering, tables, n, guess
        self._borrow()
        self._replay = lowering.device.capture(self._queue)

    def start(self) -> None:
        self._borrow()
        self._replay()

    def end(self) -> np.ndarray:
        """Waits, and returns each layer's choices."""
        for table in self._tables:
            table.count(guessed=self._guess)
        lowering = self._lowering
        choices = lowering.device.read(lowering.routes)[: len(lowering.sites), 0, : self._n * lowering.top_k]
        for site, experts in zip(lowering.sites, choices.tolist(), strict=True):
            uses = site.paged.local.uses
            for expert in experts:
                uses[expert] += 1
        return choices

    def _borrow(self) -> None:
        for table in self._tables:
            table.borrow()

    def _queue(self) -> None:
        """Only the first stream touches a table. The second only pulls guesses, while the trunk computes."""
        lowering, weights, n = self._lowering, self._tables[0], self._n
        device, program, arriving = lowering.device, lowering.program, None
        for number, site in enumerate(lowering.sites):
            (choices, guesses), guess = lowering.routes[number], self._guess and site.guessed > 0
            program.queue(site.segment - 1, n, guess)
            for table, addresses in zip(self._tables, lowering.addresses, strict=False):
                table.admit(number, choices[: n * lowering.top_k], n, addresses, guess=False)
            if guess:
                weights.admit(number + 1, guesses[: n * site.guessed], n, lowering.addresses[0], guess=True)
            if arriving is not None:  # a right guess is about to be read, and a wrong one may be overwritten
                device.wait(arriving)
            for table in self._tables:
                table.pull(number, guess=False)
            arriving = None
            if guess:
                pulled = device.mark()
                with device.second_stream():
                    device.wait(pulled)  # its slots were in use until now, and demands go over the link first
                    weights.pull(number + 1, guess=True)
                    arriving = device.mark()
            program.queue(site.segment, n)
        program.queue(len(program) - 1, n)


class PiecewiseGraph:
    """The host reads each layer's choices and pages as it does for a prompt, from the disk if need be.

    Experts that have arrived compute while the rest are read and copied, and guesses load behind those.
    """

    def __init__(self, lowering: Lowering, pager: ExpertPager, n: int, guess: bool) -> None:
        self._lowering, self._pager, self._n, self._guess = lowering, pager, n, guess
        device, program = lowering.device, lowering.program
        device.write(lowering.addresses, np.zeros(lowering.addresses.shape, np.int64))
        self._graphs = [device.capture(partial(program.queue, segment, n, guess)) for segment in range(len(program))]
        self._choices = np.zeros((len(lowering.sites), n * lowering.top_k), np.int32)

    def start(self) -> None:
        lowering, n = self._lowering, self._n
        for number, site in enumerate(lowering.sites):
            self._graphs[site.segment - 1]()
            choices, guesses = lowering.device.read(lowering.routes[number])
            self._choices[number] = choices = choices[: n * lowering.top_k]
            best_first = guesses[: n * site.guessed].reshape(n, site.guessed).T.flatten().tolist()
            layer, guess = site.paged.local, best_first if self._guess else []
            ahead = layer.announce_choices(self._pager.step, choices.tolist(), n, guess)
            replay = _Replay(lowering, site, self._graphs[site.segment], choices.tolist())
            drive(self._pager.cache, layer.index, replay, ahead=ahead)
        self._graphs[-1]()

    def end(self) -> np.ndarray:
        """Waits, and returns each layer's choices."""
        self._lowering.device.read(self._lowering.addresses[0, :1])
        return self._choices


class _Replay:
    """The executor that replays a layer's graph of experts, for the choices whose experts have arrived."""

    def __init__(self, lowering: Lowering, site: Site, replay: Work, choices: list[int]) -> None:
        self._lowering, self._site, self._replay, self._choices = lowering, site, replay, choices
        self.experts: Sequence[int] = list(dict.fromkeys(choices))

    def divide(self, experts: list[int], slots: int) -> None:
        return None

    def add_wave(self, wave: Sequence[Arrival]) -> None:
        arrived = {arrival.expert: (arrival.address, self._site.slots.adapters_of(arrival)) for arrival in wave}
        addresses = np.zeros(self._lowering.addresses.shape, np.int64)
        addresses[:, : len(self._choices)] = np.transpose([arrived.get(expert, (0, 0)) for expert in self._choices])
        self._lowering.device.write(self._lowering.addresses, addresses)
        self._replay()

    def finish(self) -> None:
        """The rows are where the next segment reads them."""


Step = FullGraph | PiecewiseGraph
