"""Interleaving micro-batches, so that all go through a layer while its experts are in their slots.

A model's loop over its layers cannot be paused from outside, so each micro-batch has a thread. Only one runs at a
time, and in a fixed order. Each has its own autograd graph, so every gradient is summed in the order of the
micro-batches, and has the bits that running them one after another gives.
"""

import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from pagemoe.memory.heap import Heap
from pagemoe.pager import interrupts
from pagemoe.pager.openmp import release_team

Work = Callable[[], None]  # one micro-batch, forward and backward


def default_generators(device: torch.device) -> list[torch.Generator]:
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


@contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    states = [(generator, generator.get_state()) for generator in default_generators(device)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


class _AbandonedError(BaseException):
    """Unwinds a waiting micro-batch after another has failed."""


class _Runner:
    def __init__(self, target: Callable[["_Runner"], None]) -> None:
        self.go, self.done = threading.Semaphore(0), False
        context = contextvars.copy_context()
        self.thread = threading.Thread(target=context.run, args=(target, self), name="pagemoe-micro-batch", daemon=True)

    def resume(self) -> None:
        if self.thread.ident is None:
            self.thread.start()
        else:
            self.go.release()


class Interleaver:
    def __init__(self, device: torch.device) -> None:
        self.is_last = True  # no other micro-batch will follow the running one through its layer
        self._device = device
        self._back = threading.Semaphore(0)
        self._running: _Runner | None = None
        self._error: BaseException | None = None
        self._abandoned = False
        # glibc gives each thread a heap of its own, where a layer's freed activations are of no use to the next.
        self._heap = Heap() if device.type == "cpu" else None

    def run(self, works: Sequence[Work]) -> None:
        settings = _thread_settings(self._device)
        runners = [_Runner(partial(self._main, work, settings)) for work in works]
        release_team()
        try:
            while waiting := [runner for runner in runners if not runner.done]:
                for runner in waiting:
                    self._running, self.is_last = runner, runner is waiting[-1]
                    runner.resume()
                    self._back.acquire()
                    if self._error is not None:
                        raise self._error
                    interrupts.check()
                    if self._heap is not None:
                        self._heap.trim_above(0)
        finally:
            # After Ctrl-C one is still running, and it must stop before the next may unwind.
            self._abandoned = True
            for runner in sorted(runners, key=lambda runner: runner is not self._running):
                if runner.thread.ident:
                    self._running = runner
                    runner.go.release()
                    runner.thread.join()
            self._error = None

    def pause(self) -> None:
        """Called between layers: let each of the others go through this one."""
        runner = self._running
        if runner is None or runner.thread is not threading.current_thread():
            return
        release_team()
        with keeping_random_state(self._device):
            self._back.release()
            runner.go.acquire()
        if self._abandoned:
            raise _AbandonedError

    def _main(self, work: Work, settings: Callable[[], Any], runner: _Runner) -> None:
        try:
            with settings():
                work()
        except BaseException as error:
            self._error = error
        finally:
            runner.done = True
            self._back.release()


def _thread_settings(device: torch.device) -> Callable[[], Any]:
    """A context that gives another thread this one's settings of torch."""
    kind, threads, with_grad = device.type, torch.get_num_threads(), torch.is_grad_enabled()
    casting, dtype = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    stream = torch.cuda.current_stream(device) if kind == "cuda" else None

    @contextmanager
    def settings() -> Iterator[None]:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        with ExitStack() as stack:
            # A GPU's backward passes otherwise share one thread, in which a pause would stop them all.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(torch.set_grad_enabled(with_grad))
            if casting:
                stack.enter_context(torch.autocast(kind, dtype))
            if stream is not None:
                torch.cuda.set_device(device)
                stack.enter_context(torch.cuda.stream(stream))
            yield

    return settings
