"""What a signal's handler raises waits for a safe point."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from pagemoe.pager import interrupts
from pagemoe.pager.interrupts import Deferred


@pytest.fixture(autouse=True)
def handlers():
    previous = {n: signal.signal(n, signal.default_int_handler) for n in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in previous.items():
        signal.signal(number, handler)


def reached(script, **options):
    """How far a block gets. `!` is Ctrl-C, `?` a safe point, and any other letter is noted."""
    done = []
    with pytest.raises(KeyboardInterrupt), Deferred(), Deferred(**options):
        for letter in script:
            {"!": lambda: signal.raise_signal(signal.SIGINT), "?": interrupts.check}.get(letter, lambda: None)()
            done += letter * letter.isalpha()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return "".join(done)


@pytest.mark.parametrize(
    ("script", "whole", "expected"),
    [
        ("a!b?c", False, "ab"),
        ("a?!b", False, "ab"),
        ("!a!b?c", False, "ab"),
        ("!a?b", True, "ab"),
        ("!?a!b?c", True, "ab"),
    ],
)
def test_ctrl_c_waits_for_a_safe_point(script, whole, expected):
    assert reached(script, whole=whole) == expected


def test_a_second_ctrl_c_ends_a_block_that_never_comes_to_one(monkeypatch):
    monkeypatch.setattr(interrupts, "_PATIENCE_SECONDS", -1)
    assert reached("!a!b") == "a"
    assert reached("!a!b!c", whole=True) == "ab"


def test_a_programs_own_handler_runs_at_once_and_its_exit_is_not_kept_for_a_whole_block():
    seen = []

    def handle(number, _):
        seen.append("handler")
        raise SystemExit(number)

    signal.signal(signal.SIGTERM, handle)
    with pytest.raises(SystemExit), Deferred(whole=True):
        signal.raise_signal(signal.SIGTERM)
        seen.append("after")
        interrupts.check()
        seen.append("too far")
    assert seen == ["handler", "after"] and signal.getsignal(signal.SIGTERM) is handle


def test_an_ignored_signal_stays_ignored_and_a_handler_set_meanwhile_stays():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with Deferred():
        signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGTERM, print)
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == (signal.SIG_IGN, print)


def test_other_threads_never_receive_it():
    with ThreadPoolExecutor(1) as thread, pytest.raises(KeyboardInterrupt), Deferred():
        signal.raise_signal(signal.SIGINT)
        error = thread.submit(Deferred()(interrupts.check)).exception()
    assert error is None
