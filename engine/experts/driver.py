"""The paging driver: the one loop that streams a layer's pages in waves and feeds them to an executor."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from pagemoe.experts.cache import ExpertCache
from pagemoe.experts.gradients import squared_norm
from pagemoe.pager import interrupts
from pagemoe.pager.layout import Key, Tensors
from pagemoe.pager.pool import Page, Pool, Stream

Result = TypeVar("Result", covariant=True)
_SHORT_WAVE = 3  # experts, which take about half as long to compute as one takes to read


class Arrival(NamedTuple):
    """An expert in its slots, which are valid until its wave ends."""

    expert: int
    tensors: Tensors  # weights, then any adapters
    gradient: Page | None = None  # to add to, if it trains
    address: int = 0  # of the weights' slot


class Executor(Protocol[Result]):
    """Computes one pass over a layer. How experts fall into waves depends on the budget, so it must change no bit."""

    experts: Sequence[int]  # each once, in the order that suits it

    def divide(self, experts: list[int], slots: int) -> list[list[int]] | None:
        """Cut `experts`, in order, into waves of at most `slots`. None takes, each time, whichever have arrived."""

    def add_wave(self, wave: Sequence[Arrival]) -> Tensor | None:
        """May return the squared norms of the gradient pages that it has added to, by expert."""

    def finish(self) -> Result: ...


def drive(
    cache: ExpertCache, layer: int, executor: Executor[Result], *, ahead: Sequence[Key] = (), train: bool = False
) -> Result:
    """Resident experts go first, and compute while the rest load. `ahead` is read behind those. Hold the cache."""
    interrupts.check()
    inputs, keys = cache.inputs_of(layer), cache.weights.table.resident_first([(layer, e) for e in executor.experts])
    slots = min(len(pool.slots) for pool in ([*inputs, cache.gradients.pool] if train else inputs))
    groups = executor.divide([expert for _, expert in keys], slots)
    never_evicts = groups is None and len(inputs) == 1 and cache.holds_everything and cache.copy_engine is None
    if never_evicts and (ready := cache.weights.slots_if_ready(keys)):
        layout = cache.weights.layers[layer].layout
        executor.add_wave([Arrival(k[1], s.views(layout), None, s.address) for k, s in zip(keys, ready, strict=True)])
        return executor.finish()
    chosen = cache.chosen.get(layer)
    with ExitStack() as stack:
        streams = [stack.enter_context(Stream(pool, keys)) for pool in inputs]
        # A GPU has nothing to do until its first wave is launched, and can work while the host queues the guesses.
        early, late = (ahead, ()) if cache.copy_engine is None else ((), ahead)
        cache.read_ahead(early)
        trained = dict.fromkeys(key for key in keys if chosen is None or key[1] in chosen) if train else {}
        if trained:
            gradients, finish = stack.enter_context(cache.gradients.collect(list(trained)))
        planned = None if groups is None else ([(layer, e) for e in group] for group in groups)
        for wave in planned or _as_they_arrive(streams, cache.weights):
            arrivals = [_arrival(key, streams, gradients.open(key) if key in trained else None) for key in wave]
            squares = executor.add_wave(arrivals)
            if squares is not None and cache.gradients.consumer:
                squares = squares.cpu()  # whoever steps an expert now reads its norm, and one wait serves the wave
            if trained:
                finish(
                    [
                        (page, tensors, squared_norm(*page.tensors.values()) if squares is None else squares[expert])
                        for expert, tensors, page, _ in arrivals
                        if page is not None
                    ]
                )
            cache.read_ahead(late)
            late = ()
            for stream in streams:
                stream.release(wave)
            if trained:
                gradients.release([key for key in wave if key in trained])
    cache.read_ahead(ahead)  # again, now that this layer's slots are free
    return executor.finish()


def _as_they_arrive(streams: list[Stream], pool: Pool) -> Iterator[list[Key]]:
    """Every stream holds the earliest page that is left, so that is the one to wait for."""
    while held := streams[0].held:
        if not (arrived := _arrived(streams)):
            for stream in streams:
                stream.wait(next(iter(held)))
            arrived = _arrived(streams)
        # Nobody sees the disk fall idle during a wave, so waves are short while guesses wait for that.
        yield arrived[:_SHORT_WAVE] if pool.keep_reading() else arrived


def _arrived(streams: list[Stream]) -> list[Key]:
    keys = list(streams[0].held)
    for stream in streams:
        keys = stream.arrived(keys)
    return keys


def _arrival(key: Key, streams: list[Stream], gradient: Page | None) -> Arrival:
    tensors = streams[0].open(key).tensors
    tensors = tensors | streams[1].open(key).tensors if len(streams) > 1 else tensors
    return Arrival(key[1], tensors, gradient, streams[0].held[key].address)
