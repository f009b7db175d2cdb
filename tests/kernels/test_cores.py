"""Quotas are read, busy neighbours are noticed, and a user's own settings stand."""

import os
import threading
from types import SimpleNamespace

import pytest
import torch

from pagemoe.kernels import cores as module
from pagemoe.kernels.cores import Cores, quota


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000", "cpu.max": "800000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/gone", {"cpu.max": "20000 100000\n"}, 1),
        ("2:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 3),
        ("1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ("nonsense", {}, None),
    ],
)
def test_the_quota_is_the_least_of_a_group_and_its_parents(tmp_path, groups, files, expected):
    for name, text in (files | {"groups": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert quota(tmp_path, tmp_path / "groups") == expected


@pytest.fixture
def machine(monkeypatch):
    """Eight cores, whose clock and neighbours the test sets."""
    machine = SimpleNamespace(now=0.0, others=0.0, quota=None)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(module, "own_cpus", lambda: list(range(8)))
    monkeypatch.setattr(module, "quota", lambda: machine.quota)
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: machine.now))
    monkeypatch.setattr(module.psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(Cores, "_others_seconds", lambda _: machine.others)

    def second(cores, busy, threads=8):
        machine.now, machine.others = machine.now + 1, machine.others + busy
        cores.look(threads)
        return cores.for_kernels(threads), cores._sleepers is None

    machine.second = second
    return machine


gnu = pytest.mark.skipif(module._gnu_openmp() is None, reason="torch uses another OpenMP here")


@gnu
def test_kernels_give_way_to_lasting_load_and_come_back_when_it_stays_calm(machine):
    cores, threads, before = Cores(), torch.get_num_threads(), set(threading.enumerate())
    assert {machine.second(cores, busy) for busy in (0.1, 6, 6, 0.2, 0.5, 3)} == {(8, True)}
    found = [machine.second(cores, busy) for busy in (20, 20, 20, 0, 0)]
    (keeper,) = set(threading.enumerate()) - before
    found.append(machine.second(cores, 0))
    assert found == [(7, False), (5, False), (1, False), (1, False), (1, False), (8, True)]
    keeper.join(60)
    assert not keeper.is_alive() and torch.get_num_threads() == threads
    assert {machine.second(cores, 3, threads=4) for _ in range(4)} == {(4, True)}


@pytest.mark.parametrize("name", ["OMP_WAIT_POLICY", "GOMP_SPINCOUNT"])
def test_a_users_own_settings_stand(machine, name):
    machine.quota = 2
    os.environ.clear()
    os.environ.update(settings := {"MKL_NUM_THREADS": "8", name: "1"})
    (cores := Cores()).keep_torch_to_quota()
    assert {machine.second(cores, 7) for _ in range(4)} == {(8, True)} and os.environ == settings


@pytest.mark.parametrize(("allowed", "environment"), [(2, {"OMP_NUM_THREADS": "2"}), (8, {}), (None, {})])
def test_threads_keep_to_a_quota(machine, allowed, environment):
    machine.quota = allowed
    os.environ.clear()
    (cores := Cores()).keep_torch_to_quota()
    assert (os.environ, cores.for_kernels(8)) == (environment, allowed or 8)
