"""The calls that wait for the one thread that computes."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from pagemoe.pager.layout import Tensors
from pagemoe.remote.wire import RemoteError
from pagemoe.tools.expert_server.calls import Call
from pagemoe.units import format_size


@dataclass(eq=False)
class Entry:
    call: Call
    nbytes: int
    wanted: Callable[[], bool]  # false once the client has cancelled, timed out or gone
    reply: Future[Tensors] = field(default_factory=Future)


class Backlog:
    def __init__(self, *, max_calls: int, max_bytes: int, max_tokens: int) -> None:
        self._max_calls, self._max_bytes, self._max_tokens = max_calls, max_bytes, max_tokens
        self._entries: list[Entry] = []
        self._changed = threading.Condition()
        self._closed = False

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, entry: Entry) -> None:
        with self._changed:
            if self._closed:
                raise RemoteError("UNAVAILABLE", "the server is stopping")
            self._drop_unwanted()
            if len(self) >= self._max_calls or sum(e.nbytes for e in (*self._entries, entry)) > self._max_bytes:
                limits = f"{self._max_calls} calls or {format_size(self._max_bytes)}"
                raise RemoteError("RESOURCE_EXHAUSTED", f"the server's queue is full: it holds {limits}")
            self._entries.append(entry)
            self._changed.notify()

    def take(self, timeout: float) -> list[Entry]:
        """The oldest call, with as many others for its layer as fit in one batch. Nothing waits for company."""
        with self._changed:
            self._changed.wait_for(lambda: self._entries, timeout)
            self._drop_unwanted()
            batch, room = [], self._max_tokens
            for entry in self._entries:
                if entry.call.layer is self._entries[0].call.layer and entry.call.size <= room:
                    batch.append(entry)
                    room -= entry.call.size
            self._entries = [entry for entry in self._entries if entry not in batch]
            return batch

    def close(self) -> None:
        with self._changed:
            self._closed = True
            while self._entries:
                self._entries.pop().reply.set_exception(RemoteError("UNAVAILABLE", "the server is stopping"))

    def _drop_unwanted(self) -> None:
        for entry in [entry for entry in self._entries if not entry.wanted()]:
            self._entries.remove(entry)
            entry.reply.set_exception(RemoteError("CANCELLED", "the client no longer waits for this call"))
