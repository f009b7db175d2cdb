"""Keeping the manifest from which a command reads its model early, and keeping those reads within the budget.

There is one for each SOURCE and set of memory options. It lists no more than the plan of that run had room for.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from pagemoe.memory.machine import cache_folder, free_ram
from pagemoe.pager import early
from pagemoe.pager.early import EarlyReads, Manifest
from pagemoe.units import MIB

_VERSION = 1
_LEFT_FREE = 768 * MIB  # for the libraries that are still to come
_SHARE_OF_FREE = 0.8
_path: Path | None = None


def begin(source: str, options: Sequence[object]) -> None:
    global _path
    local = Path(os.path.expanduser(source))  # noqa: PTH111  # Path's raises on `~unknown`
    name = repr((str(local.absolute()) if os.path.exists(local) else source, options))  # noqa: PTH110
    _path = cache_folder() / "hot" / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:24]}.start.json"
    early.current = EarlyReads(_load(_path), int((free_ram() - _LEFT_FREE) * _SHARE_OF_FREE))


def end() -> None:
    if early.current is not None:
        early.current.drop()
        early.current = None


def path() -> Path | None:
    """Where the running command's manifest is kept, if it reads early."""
    return None if early.current is None else _path


def encode(manifest: Manifest) -> str:
    return json.dumps({"version": _VERSION, **manifest._asdict()}, separators=(",", ":"))


def _load(path: Path) -> Manifest:
    """One that is missing or damaged lists nothing."""

    def count(value: int) -> int:
        return max(0, int(value))

    def range_of(values: list[int]) -> early.Range:
        name, offset, nbytes = values
        return str(name), count(offset), count(nbytes)

    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        found = json.loads(path.read_bytes())
        if found["version"] == _VERSION:
            return Manifest(
                files={name: (count(size), int(time)) for name, (size, time) in found["files"].items()},
                tensors=[range_of(values) for values in found["tensors"]],
                slot_bytes=count(found["slot_bytes"]),
                pages=[
                    (count(layer), count(expert), [(range_of(values), count(start)) for values, start in ranges])
                    for layer, expert, ranges in found["pages"]
                ],
            )
    return Manifest({}, [], 0, [])
