"""What this machine has free."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from pagemoe.memory import heap
from pagemoe.pager import early
from pagemoe.pager.buffers import round_up
from pagemoe.pager.errors import PagemoeError
from pagemoe.units import GIB, MIB

_RAM_DISKS = ("tmpfs", "ramfs")
_CUDA_RUNTIME_BYTES = GIB  # of RAM, allowed for the driver and its libraries when planning for a card that is not here
_ABSENT_CARD_BYTES = 1 << 50  # only its budget limits such a card
_CGROUP_FILES = (  # hierarchy, limit, usage, and the statistics that count reclaimable cache
    ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    ("", "memory.high", "memory.current", ("active_file", "inactive_file")),  # past it, the process is throttled
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


@dataclass(frozen=True)
class Machine:
    """Memory that a model may take, measured before it takes any."""

    host: int  # includes `runtime`
    device: int | None  # None when the device is the CPU
    runtime: int  # Python, torch and transformers themselves
    foreign: int = 0  # the caller's own data

    @classmethod
    def measure(cls, device: torch.device, share: float = 1.0) -> "Machine":
        """`share` is the part of free memory to offer."""
        on_gpu = device.type == "cuda"
        on_card = _free_on(device) if on_gpu and is_present(device) else _ABSENT_CARD_BYTES
        on_device = int(_less_margin(on_card, 512 * MIB) * share) if on_gpu else None
        ahead = early.current.stop() if early.current else 0  # the trunk and slots to be
        held = psutil.Process().memory_info().rss - ahead
        held += 0 if is_present(device) else _CUDA_RUNTIME_BYTES
        runtime = round_up(held, 64 * MIB)
        if not heap.is_all_ours:  # whatever it holds beyond this ceiling is the caller's own data
            runtime = min(runtime, 2 * GIB if on_gpu else 768 * MIB)
        host = int(_less_margin(free_ram() + ahead, 192 * MIB) * share) + runtime
        return cls(host, on_device, runtime, max(0, held - runtime))


def is_present(device: torch.device) -> bool:
    return device.type == "cpu" or device.index < torch.cuda.device_count()


def resolve_device(device: str | torch.device, *, may_be_absent: bool = False) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise PagemoeError(f"device must be auto, cpu, cuda or cuda:N, not {str(device)!r}")
    if kind == "cpu":
        return torch.device("cpu")
    if not index and (rank := os.environ.get("LOCAL_RANK", "")).isdecimal() and torch.cuda.device_count() > 1:
        index = rank  # under torchrun, each rank has a GPU of its own
    if int(index or 0) >= torch.cuda.device_count():
        if may_be_absent:
            return torch.device("cuda", int(index or 0))
        raise PagemoeError(f"there is no device {device}: torch sees {torch.cuda.device_count()} GPUs; use cpu")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def free_ram() -> int:
    return min([psutil.virtual_memory().available, *container_headroom()])


def container_headroom(root: Path = Path("/sys/fs/cgroup"), groups: Path = Path("/proc/self/cgroup")) -> list[int]:
    """What is left under each memory limit on this process's control groups and their parents."""
    try:
        paths = dict(line.split(":", 2)[1:] for line in groups.read_text().splitlines())
    except (OSError, ValueError):
        return []
    found = []
    for hierarchy, limit, usage, caches in _CGROUP_FILES:
        group = Path(paths.get(hierarchy, "").lstrip("/"))
        for folder in (root / hierarchy / part for part in (group, *group.parents)):
            try:
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - sum(int(stats.get(name, 0)) for name in caches)
                found.append(int((folder / limit).read_text()) - used)
            except (OSError, ValueError):  # no such controller here, or a limit of "max"
                continue
    return found


def peak_rss() -> int:
    if sys.platform == "linux":  # unlike getrusage, this does not inherit the parent's peak
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def cache_folder() -> Path:
    return (
        Path(os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache") / "pagemoe"
    )


def resolve_workdir(workdir: str | os.PathLike[str] | None) -> Path:
    """The folder for scratch files. The default is never a RAM disk, where spilling would save nothing."""
    if workdir is not None:
        return Path(workdir).expanduser()
    for folder in (cache_folder(), Path("/var/tmp")):
        if _filesystem(folder) not in _RAM_DISKS:
            return folder
    raise PagemoeError(f"the cache folder {cache_folder()} is a RAM disk; choose a workdir on a real disk")


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path.resolve(), *path.resolve().parents) if folder.exists())


def free_disk(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def _filesystem(path: Path) -> str:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(mount.mountpoint)]
    return sorted(mounts, key=lambda mount: len(mount.mountpoint))[-1].fstype if mounts else ""


def _free_on(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _less_margin(free: int, least: int) -> int:
    return max(0, free - max(free // 10, least))
