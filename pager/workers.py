"""Threads that move pages while the caller computes."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from pagemoe.pager.errors import PagemoeError

THREADS = 4
Transfer = Future[None]


class Workers:
    """Runs jobs in the order given. A job waits only for earlier ones, so the threads cannot deadlock."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(THREADS, thread_name_prefix="pagemoe-io")
        self._returning = self._executor
        self._lost: BaseException | None = None

    def duplex(self) -> None:
        """Give vital jobs, which carry pages away from the device, a queue of their own, so both directions move."""
        if self._returning is self._executor:
            self._returning = ThreadPoolExecutor(THREADS, thread_name_prefix="pagemoe-return")

    def submit(self, work: Callable[[], None], after: Iterable[Transfer | None], *, vital: bool = False) -> Transfer:
        """Run `work` once the jobs in `after` have ended, well or not.

        A `vital` job carries the only copy of a page. If one fails, every later job fails too,
        so that nobody reads the stale page in its place.
        """
        executor = self._returning if vital else self._executor
        return executor.submit(self._run, work, [job for job in after if job is not None], vital)

    def check(self) -> None:
        """Raise if a changed page was lost."""
        if self._lost is not None:
            raise PagemoeError(
                f"a changed page could not be written ({self._lost}); free some disk space or choose another "
                "workdir, then resume from the last save"
            ) from self._lost

    def close(self) -> None:
        self._executor.shutdown(wait=True)
        self._returning.shutdown(wait=True)

    def _run(self, work: Callable[[], None], after: list[Transfer], vital: bool) -> None:
        for job in after:
            job.exception()
        self.check()
        try:
            work()
        except BaseException as error:
            if vital:
                self._lost = error
                self.check()
            raise
