"""Sharing the CPU with other programs. Nothing here changes a result.

Threads that spin between operations are fastest on an idle machine. Beside a busy program they use up their turn on
a core by waiting for a thread that has none. So while cores are short, waiting threads sleep, and our own kernels,
whose sums do not depend on their number of threads, use fewer. torch's do depend on it, so its number stays.
"""

import ctypes
import functools
import math
import os
import sys
import threading
import time
from collections import deque
from pathlib import Path

import psutil

_LOOK_SECONDS = 0.2  # the system counts CPU time in ticks of 10 ms
_BUSY_SHARE = 0.35  # of a core. A busy program gets only half of one that it shares with a thread of ours
_LOOKS = 3  # in a row must agree before anything changes, so that a short burst costs nothing
_COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
_WAIT_VARIABLES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")


def quota(root: Path = Path("/sys/fs/cgroup"), groups: Path = Path("/proc/self/cgroup")) -> int | None:
    """The cores' worth of time that this process's control groups and their parents allow, rounded up."""
    try:
        paths = dict(line.split(":", 2)[1:] for line in groups.read_text().splitlines())
    except (OSError, ValueError):
        return None
    found = []
    for hierarchy, path in paths.items():
        if hierarchy and "cpu" not in hierarchy.split(","):
            continue
        names, group = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if hierarchy else ("cpu.max",), Path(path.lstrip("/"))
        for folder in (root / hierarchy / part for part in (group, *group.parents)):
            try:
                allowed, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            except (OSError, ValueError):  # no such controller here, or a limit of "max"
                continue
            found += [-(-allowed // period)] if allowed > 0 else []
    return min(found, default=None)


def own_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


class Cores:
    """How many cores other programs leave to this process. Any thread may ask."""

    def __init__(self) -> None:
        self._cpus = own_cpus()
        self.allowed = self.spare = min(len(self._cpus), quota() or len(self._cpus))
        self._user_counts = any(name in os.environ for name in _COUNT_VARIABLES)
        self._looked, self._others = time.monotonic(), self._others_seconds()
        self._seen = deque([self.spare], _LOOKS)
        self._looking = threading.Lock()
        self._sleepers: threading.Event | None = None  # set to let threads spin again

    def keep_torch_to_quota(self) -> None:
        """Call before torch is imported. It would start a thread for each of the machine's cores."""
        if not self._user_counts and self.allowed < min(len(self._cpus), psutil.cpu_count(logical=False) or math.inf):
            os.environ["OMP_NUM_THREADS"] = str(self.allowed)

    def for_kernels(self, threads: int) -> int:
        """How many of `threads` a kernel of ours should use now."""
        return threads if self._user_counts else min(threads, self.spare)

    def look(self, threads: int) -> bool:
        """Call often while computing on `threads` threads: it is cheap. Says whether they may wait by spinning."""
        now = time.monotonic()
        if now - self._looked < _LOOK_SECONDS or not self._looking.acquire(blocking=False):
            return threads <= self.spare
        try:
            others = self._others_seconds()
            taken = max(0, math.ceil((others - self._others) / (now - self._looked) - _BUSY_SHARE))
            self._looked, self._others = now, others
            self._seen.append(max(1, min(self.allowed, len(self._cpus) - taken)))
            self.spare = min(max(self.spare, min(self._seen)), max(self._seen))
            self._let_spin(threads <= self.spare or any(name in os.environ for name in _WAIT_VARIABLES))
        finally:
            self._looking.release()
        return threads <= self.spare

    def _others_seconds(self) -> float:
        """The time that other programs have had on our cores. Those that are `nice` give way, and do not count."""
        times, nice = psutil.cpu_times(percpu=True), sys.platform != "win32" and os.nice(0) > 0
        ours = (times[cpu] for cpu in self._cpus if cpu < len(times))
        return sum(t.user + t.system + (t.nice if nice else 0) for t in ours) - time.process_time()

    def _let_spin(self, spin: bool) -> None:
        """GNU OpenMP reads its settings only as it loads. But it is documented to spin 100 times, not 300,000, while
        it has more threads than there are CPUs. So a thread of ours keeps that many asleep for as long as is needed.
        """
        if spin and self._sleepers is not None:
            self._sleepers.set()
            self._sleepers = None
        elif not spin and self._sleepers is None and (openmp := _gnu_openmp()) is not None:
            self._sleepers = threading.Event()
            arguments = openmp, len(self._cpus) + 1, self._sleepers
            threading.Thread(target=_keep_team, args=arguments, name="pagemoe-yield", daemon=True).start()


@functools.cache
def cores() -> Cores:
    return Cores()


@functools.cache
def _gnu_openmp() -> ctypes.CDLL | None:
    """The copy that torch has loaded, if it uses that one."""
    if sys.platform != "linux":
        return None
    mapped = (line.split(maxsplit=5)[-1] for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines())
    paths = [path for path in mapped if Path(path).name.startswith("libgomp")]
    try:
        return ctypes.CDLL(max(paths, key=lambda path: "torch" in path), os.RTLD_NOLOAD) if paths else None
    except OSError:
        return None


def _keep_team(openmp: ctypes.CDLL, size: int, until: threading.Event) -> None:
    """OpenMP keeps a team's threads, asleep, until the thread that led it ends."""
    openmp.GOMP_parallel(openmp.omp_get_thread_num, None, size, 0)
    until.wait()
