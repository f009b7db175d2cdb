"""Results go to stdout. Progress, tables of statistics and notes go to stderr."""

import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, TextIO, cast

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from pagemoe.units import MIB, format_size

_MOST_NAMES = 5
_LOG_SECONDS = 10  # between progress lines where stderr is not a terminal


@contextmanager
def _surviving_lost_stderr() -> Iterator[None]:
    """A closed terminal or a dead `tee` must not end the work. Whatever is said later goes nowhere."""
    try:
        yield
    except OSError:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)


class _Stderr:
    """For rich, which otherwise exits when nobody is reading."""

    def __init__(self) -> None:
        self._stream = sys.stderr

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        with _surviving_lost_stderr():
            self._stream.write(text)
            self._stream.flush()


def note(text: str) -> None:
    with _surviving_lost_stderr():
        click.echo(text, err=True)


def result(values: Mapping[str, Any], text: str | None, *, as_json: bool) -> None:
    if as_json:
        click.echo(
            json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()})
        )
    elif text is not None:
        click.echo(text)


def report_pager(pager: Any) -> dict[str, Any]:
    """Print the pager's statistics, and return them for `--json`."""
    from pagemoe.memory.machine import peak_rss

    stats, experts, peak = pager.stats(), pager.cache.experts, peak_rss()
    note(
        f"pager: {stats.slots} slots for {experts} experts, {stats.hit_rate:.0%} hits, "
        f"{format_size(stats.bytes_read)} read, {format_size(stats.bytes_written)} spilled, "
        f"{stats.stall_seconds:.1f} s stalled; peak RSS {format_size(peak)}"
    )
    return {key: stats[key] for key in ("slots", "hit_rate", "bytes_read", "stall_seconds")} | {
        "peak_rss_mib": peak // MIB
    }


class Bars:
    """Progress bars on a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=Console(file=cast(TextIO, _Stderr()), stderr=True),
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=3600,
            redirect_stdout=False,
        )
        self._live = self._progress.console.is_terminal
        self._logged = time.monotonic()

    def __enter__(self) -> Self:
        if self._live:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._progress.stop()

    def refresh(self) -> None:
        """Draw now, not at the next tick."""
        if self._live:
            self._progress.refresh()

    def note(self, text: str) -> None:
        self._progress.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def phase(self, label: str, done: int = 0) -> Callable[..., None]:
        """A bar, and the function that moves it: `(done, total, detail="")`."""
        identifier = self._progress.add_task(label, total=None, completed=done, detail="")
        task = self._progress.tasks[-1]

        def advance(done: int, total: int, detail: str = "") -> None:
            self._progress.update(identifier, completed=done, total=total, detail=detail, visible=done < total)
            if not self._live and done < total and time.monotonic() - self._logged > _LOG_SECONDS:
                left = "" if task.time_remaining is None else f", {timedelta(seconds=int(task.time_remaining))} left"
                note(f"{label} {done / total:.0%}{left}  {detail}".rstrip())
                self._logged = time.monotonic()

        return advance


def warn_of_cuts(data: Any, say: Callable[[str], None]) -> None:
    notes = data.notes
    if names := notes.left_out:
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        say(f"Not read as data: {', '.join(map(repr, names[:_MOST_NAMES]))}{more}")
    if notes.truncated or notes.dropped:
        say(
            f"warning: {notes.truncated} examples were cut to --seq-len {data.seq_len}, "
            f"and {notes.dropped} were dropped because no reply was left"
        )
    if count := notes.dropped_reasoning:
        say(
            f"warning: the chat template leaves out the reasoning of {count} replies, so it carries no loss; "
            "most templates keep only the last turn's, so give each turn a record of its own"
        )
