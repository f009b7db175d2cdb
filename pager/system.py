"""The calls on files that differ between operating systems."""

import contextlib
import os
import sys


def bypass_cache(descriptor: int, bypass: bool) -> bool:
    """Keep a file out of the page cache, or stop doing so. Says whether its transfers must now be block-aligned."""
    if sys.platform == "win32":
        return False
    import fcntl

    with contextlib.suppress(OSError):
        if sys.platform == "darwin":
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, int(bypass))
        elif sys.platform == "linux":
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT if bypass else flags & ~os.O_DIRECT)
            return bypass
    return False


def sync(descriptor: int) -> None:
    """Make a file or a folder survive a power cut. On macOS, `fsync` leaves it in the drive's own cache."""
    if sys.platform == "darwin":
        import fcntl

        with contextlib.suppress(OSError):  # network filesystems lack it, and `fsync` reports a real fault
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def most_held_open() -> int:
    """How many files of weights may stay open: half of what `ulimit -n` allows."""
    if sys.platform == "win32":
        return 4096  # the C runtime has 8,192 descriptors
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit // 2
