from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from pagemoe.memory import machine
from pagemoe.pager.errors import PagemoeError
from pagemoe.units import GIB, MIB


def headroom(root, groups, files):
    for name, text in {"groups": groups, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return machine.container_headroom(root, root / "groups")


def version_2(folder, limit, used):
    stat = "anon 1\nactive_file 10\ninactive_file 20\n"
    return {
        f"{folder}/memory.max": f"{limit}\n",
        f"{folder}/memory.current": f"{used}\n",
        f"{folder}/memory.stat": stat,
    }


def test_cgroup_v2_limits_of_every_ancestor_count_and_cache_is_reclaimable(tmp_path):
    files = version_2("a/b/c", 1000, 100) | version_2("a/b", "max", 200) | version_2("a", 500, 300)
    assert headroom(tmp_path, "0::/a/b/c\n", files) == [930, 230]


def test_cgroup_v1_limit_is_found_where_a_container_mounts_it(tmp_path):
    files = {
        "memory/memory.limit_in_bytes": "1000\n",
        "memory/memory.usage_in_bytes": "400\n",
        "memory/memory.stat": "active_file 1\ntotal_active_file 10\ntotal_inactive_file 20\n",
    }
    assert headroom(tmp_path, "5:cpu,cpuacct:/docker/x\n4:memory:/docker/x\n", files) == [630]


def test_a_system_without_cgroups_has_no_limit(tmp_path):
    assert machine.container_headroom(tmp_path, tmp_path / "absent") == []


def test_a_container_limit_caps_what_is_offered(monkeypatch):
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    monkeypatch.setattr(machine, "container_headroom", lambda: [8 * GIB, 4 * GIB])
    found = machine.Machine.measure(torch.device("cpu"))
    assert 3 * GIB < found.host - found.runtime < 4 * GIB
    assert found.device is None


def test_the_default_workdir_is_never_a_ram_disk(tmp_path, monkeypatch):
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4")]
    monkeypatch.setattr(machine.psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert machine.resolve_workdir(None) == tmp_path / "pagemoe"
    mounts.append(SimpleNamespace(mountpoint=str(tmp_path.resolve()), fstype="tmpfs"))
    assert machine.resolve_workdir(None) == Path("/var/tmp")
    mounts[0].fstype = "tmpfs"
    with pytest.raises(PagemoeError, match="RAM disk"):
        machine.resolve_workdir(None)


@pytest.mark.parametrize("device", ["gpu", "mps", "cuda:x", "cuda:99"])
def test_an_unknown_device_is_refused_by_name(device):
    with pytest.raises(PagemoeError, match=device):
        machine.resolve_device(device)


def test_a_soft_cgroup_limit_counts_too(tmp_path):
    files = version_2("a", 1000, 100) | {"a/memory.high": "600\n"} | version_2("b", "max", 0) | {"b/memory.high": "max"}
    assert headroom(tmp_path, "0::/a\n", files) == [930, 530]
    assert headroom(tmp_path, "0::/b\n", files) == []


@pytest.mark.parametrize(("is_command", "runtime"), [(False, 768 * MIB), (True, GIB)])
def test_a_command_counts_all_that_it_holds_and_a_library_leaves_out_its_callers_data(is_command, runtime, monkeypatch):
    process = SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=GIB))
    monkeypatch.setattr(machine.psutil, "Process", lambda: process)
    monkeypatch.setattr(machine.heap, "is_all_ours", is_command)
    found = machine.Machine.measure(torch.device("cpu"))
    assert (found.runtime, found.foreign) == (runtime, GIB - runtime)
