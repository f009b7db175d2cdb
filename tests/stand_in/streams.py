"""Streams and events. Queued work runs only when something has to wait for it."""

import random
import threading
import time
import weakref
from collections import deque
from contextlib import contextmanager

import torch

from stand_in.counts import count

_LOCK = threading.RLock()
_STREAMS = weakref.WeakSet()
_SELECTED = threading.local()
_DELAYS = random.Random(0)


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", 0)
        self.queued, self._work = 0, deque()
        _STREAMS.add(self)

    @property
    def done(self):
        return self.queued - len(self._work)

    def enqueue(self, work):
        with _LOCK:
            self._work.append(work)
            self.queued += 1

    def run(self, until=None):
        """Catch up without counting a sync, as when only the stand-in needs a result early."""
        with _LOCK, plain_cpu():
            while self._work and (until is None or self.done < until):
                self._work.popleft()()

    def synchronize(self):
        count("syncs")
        self.run()

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.enqueue(event.catch_up)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Event:
    def __init__(self, enable_timing=False):
        self._stream, self._place = None, 0

    def record(self, stream=None):
        self._stream = stream or current_stream()
        self._place = self._stream.queued

    def query(self):
        return self._stream is None or self._stream.done >= self._place

    def catch_up(self):
        if self._stream is not None:
            self._stream.run(self._place)

    def synchronize(self):
        if threading.current_thread() is threading.main_thread():
            count("syncs")
        elif self._stream is not default_stream():
            time.sleep(_DELAYS.choice([0, 0, 0.002]))  # so that compute which does not wait for a copy overtakes it
        self.catch_up()


_DEFAULT = []


def default_stream(device=None):
    if not _DEFAULT:
        _DEFAULT.append(Stream())
    return _DEFAULT[0]


def current_stream(device=None):
    return getattr(_SELECTED, "stream", None) or default_stream()


@contextmanager
def stream(chosen):
    previous, _SELECTED.stream = current_stream(), chosen
    try:
        yield
    finally:
        _SELECTED.stream = previous


def synchronize(device=None):
    count("syncs")
    for each in list(_STREAMS):
        each.run()


@contextmanager
def plain_cpu():
    """Work must not take on the modes of whichever code happens to wait for it."""
    with torch.inference_mode(), torch._C._DisableAutocast():
        yield
