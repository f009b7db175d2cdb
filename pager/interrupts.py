"""Moving Ctrl-C to where it does no harm.

Python raises `KeyboardInterrupt` between any two instructions: with a lock held, between a read and the note of it,
or just before an `__exit__`. No `finally` can guard against that. So inside `Deferred` a signal's handler still runs
at once, but what it raises is kept until the next `check`, or the end of the block. Clean-up then runs undisturbed.
"""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import ContextDecorator
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_PATIENCE_SECONDS = 2.0  # if no `check` has come for this long, a further signal is raised where it lands
_BOOKKEEPERS = (__package__ or __name__, "contextlib", "threading", "concurrent.")  # but never in these modules


class _MainThread:
    """Only that thread receives signals."""

    def __init__(self) -> None:
        self.depth = self.whole = 0  # blocks that are open, and those of them that should run to their end
        self.handlers: dict[int, Handler] = {}
        self.raised: BaseException | None = None
        self.insisted = False
        self.since = 0.0


_main = _MainThread()


class Deferred(ContextDecorator):
    """A block, or a function, that a signal can end only at a `check`. Blocks nest.

    One that must be done `whole` lets the first Ctrl-C wait for its end, and gives way only to a second.
    """

    def __init__(self, *, whole: bool = False) -> None:
        self._whole = whole

    def __enter__(self) -> None:
        if not _on_main_thread():
            return
        if not _main.depth:
            _main.raised = None
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)) and handler is not _keep:
                    _main.handlers[number] = handler
                    signal.signal(number, _keep)
        _main.depth += 1
        _main.whole += self._whole

    def __exit__(self, *_: object) -> None:
        if not _on_main_thread():
            return
        _main.whole -= self._whole
        _main.depth -= 1
        if not _main.depth:
            for number in reversed(list(_main.handlers)):
                if signal.getsignal(number) is _keep:  # a debugger may have put its own there meanwhile
                    signal.signal(number, _main.handlers[number])
                    del _main.handlers[number]  # it may hold a model
            _raise_kept()


def check() -> None:
    """Raise what a signal has left. Call it often, and only where any other error could be raised too."""
    if _main.raised is None or (_main.whole and not _main.insisted):
        return
    if _main.depth and _on_main_thread():
        _raise_kept()


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _raise_kept() -> None:
    error, _main.raised = _main.raised, None
    if error is not None:
        raise error


def _keep(number: int, frame: FrameType | None) -> None:
    handler = _main.handlers[number]
    try:
        handler(number, frame)
    except BaseException as error:
        due = _main.raised is not None and (_main.insisted or not _main.whole)
        if not due:
            # A program's own handler raises only when it means to stop now.
            _main.insisted = _main.raised is not None or handler is not signal.default_int_handler
            _main.raised, _main.since = error.with_traceback(None), time.monotonic()
        elif time.monotonic() - _main.since > _PATIENCE_SECONDS and not _is_bookkeeping(frame):
            _main.raised = None
            raise


def _is_bookkeeping(frame: FrameType | None) -> bool:
    return frame is None or frame.f_globals.get("__name__", "").startswith(_BOOKKEEPERS)
