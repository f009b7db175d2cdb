"""What a command does when it is told to stop."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pagemoe.training.loop import Loop


@contextmanager
def handling(handler: Callable[[int], None], *numbers: int) -> Iterator[None]:
    previous = {number: signal.signal(number, lambda caught, _: handler(caught)) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def _on_stop(handle: Callable[[int], None], *more: int) -> AbstractContextManager[None]:
    """Catch SIGTERM, `more`, and the hang-up of a terminal unless `nohup` has set that to be ignored."""
    numbers = [signal.SIGTERM, *more]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    return handling(handle, *numbers)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Exit by an exception, as Ctrl-C does, so that a hidden draft of many gigabytes is removed."""
    with _on_stop(lambda number: sys.exit(128 + number)):
        yield


@contextmanager
def stopping_on_signals(loop: "Loop") -> Iterator[list[int]]:
    """The first signal lets the step finish and saves. A second Ctrl-C gives that up."""
    caught: list[int] = []

    def handle(number: int) -> None:
        if caught and number == signal.SIGINT:
            raise KeyboardInterrupt
        caught.append(number)
        loop.stop_requested = True
        if loop.parallel.leads:  # not through a buffered stream, which the interrupted code may be holding
            with suppress(OSError):  # the same Ctrl-C ends a `tee` that was reading this
                os.write(2, b"\nStopping after this step, then saving. Ctrl-C again exits without saving.\n")

    with _on_stop(handle, signal.SIGINT):
        yield caught
