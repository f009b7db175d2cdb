"""What moves pages while the caller computes: the kernel itself where it can, and otherwise threads."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from pagemoe.pager import interrupts
from pagemoe.pager.async_io import AsyncRead, ReadQueue
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.extents import ReadPlan
from pagemoe.pager.openmp import work_alone

THREADS = 4
Transfer = Future[None] | AsyncRead
_WAIT_SECONDS = 0.05


def wait_for(job: Transfer) -> BaseException | None:
    """The job's error, once it has ended. Ctrl-C ends the wait, and leaves the job running."""
    while not (job.wait() if isinstance(job, AsyncRead) else _ends_soon(job)):
        interrupts.check()
    return job.exception()


def _ends_soon(job: Future[None]) -> bool:
    try:
        job.exception(_WAIT_SECONDS)
    except TimeoutError:
        return False
    return True


class Workers:
    """Runs jobs in the order given. A job waits only for earlier ones, so the threads cannot deadlock."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(THREADS, "pagemoe-io", work_alone)
        self._returning = self._executor
        self.reads = ReadQueue()
        self._lost: BaseException | None = None

    def duplex(self) -> None:
        """Give vital jobs, which carry pages away from the device, a queue of their own, so both directions move."""
        if self._returning is self._executor:
            self._returning = ThreadPoolExecutor(THREADS, "pagemoe-return", work_alone)

    def submit(self, work: Callable[[], None], after: Iterable[Transfer | None], *, vital: bool = False) -> Transfer:
        """Run `work` once the jobs in `after` have ended, well or not.

        A `vital` job carries the only copy of a page. If one fails, every later job fails too,
        so that nobody reads the stale page in its place.
        """
        executor = self._returning if vital else self._executor
        earlier = [job for job in after if job is not None]
        for job in earlier:
            if isinstance(job, AsyncRead):  # no other thread can wait for it
                job.exception()
        return executor.submit(self._run, work, earlier, vital)

    def read(
        self, work: Callable[[], None], after: Iterable[Transfer | None], plan: ReadPlan, address: int, *, guess: bool
    ) -> Transfer:
        """As `submit`, for work that only fills the slot at `address` as `plan` says, and so may need no thread."""
        earlier = [job for job in after if job is not None]
        if all(isinstance(job, AsyncRead) or job.done() for job in earlier) and self._lost is None:
            for job in earlier:
                job.exception()
            if read := self.reads.start(plan, address, work, guess=guess):
                return read
        return self.submit(work, earlier)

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
