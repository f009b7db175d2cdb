"""Only the thread that computes has a team of OpenMP threads."""

import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from pagemoe.pager.openmp import release_team
from pagemoe.pager.workers import Workers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torch uses GNU OpenMP only on Linux")


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def threads_started_by_a_sum():
    before = {thread.id for thread in psutil.Process().threads()}
    torch.ones(1 << 20).sum()
    return len({thread.id for thread in psutil.Process().threads()} - before)


def test_a_reader_starts_no_team_and_later_threads_still_do():
    workers, started = Workers(), []
    workers.submit(lambda: started.append(threads_started_by_a_sum()), []).result()
    workers.close()
    with ThreadPoolExecutor(1) as other:
        assert (started, other.submit(threads_started_by_a_sum).result()) == ([0], 2)


def test_a_released_team_is_made_again():
    threads_started_by_a_sum()
    assert threads_started_by_a_sum() == 0
    release_team()
    assert threads_started_by_a_sum() == 2
