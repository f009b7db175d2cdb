"""Telling whether a checkpoint is still the one that a run was trained from."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

from pagemoe.checkpoint.folder import Checkpoint
from pagemoe.checkpoint.manifest import SourceRecord
from pagemoe.checkpoint.stored import OwnLayout
from pagemoe.pager.buffers import aligned_bytes
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.files import DataFile

_CHUNK = 8 << 20
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def identify(checkpoint: Checkpoint, known: dict[str, Any] | None = None) -> dict[str, Any]:
    """The size, time and checksum of each weights file, and the checksum of the config's values.

    Two fine-tunes of one model have the same headers and sizes, so only the whole content will do.
    A file is not read again while its size and time are those in `known`.
    """
    config = json.dumps(checkpoint.config_values, sort_keys=True)
    found: dict[str, Any] = {"config.json": {"checksum": f"{zlib.crc32(config.encode()):08x}"}}
    if isinstance(checkpoint, OwnLayout):  # its config is made from its files
        found.clear()
    for name, file in checkpoint.files.items():
        stamp, before = {"size": file.file.size, "modified": file.file.modified}, (known or {}).get(name, {})
        found[name] = before if stamp.items() <= before.items() else stamp | {"checksum": file_checksum(file.file)}
    return found


def check_identity(checkpoint: Checkpoint, expected: dict[str, Any], known: dict[str, Any]) -> dict[str, Any]:
    found = identify(checkpoint, known)
    for name in sorted(found.keys() | expected.keys()):
        if found.get(name, {}).get("checksum") != expected.get(name, {}).get("checksum"):
            path = checkpoint.folder if isinstance(checkpoint, OwnLayout) else checkpoint.folder / name
            raise PagemoeError(
                f"{path} has changed since the run was trained from it; restore it, "
                "or point to an unchanged copy with `pagemoe verify RUN --source FOLDER`"
            )
    return found


def check_unchanged(checkpoint: Checkpoint, *, at_path: bool = False) -> None:
    """Raise if a file of weights has been written since it was opened, or with `at_path`, replaced."""
    for file in checkpoint.files.values():
        file.file.check_unchanged(at_path=at_path)


def fingerprint(checkpoint: Checkpoint) -> list[str | int]:
    """Quick, for ranks to compare. Two fine-tunes of one model have the same headers, so some values count too."""
    tensors = [checkpoint.tensors[name] for name in sorted(checkpoint.tensors)]
    samples = (t.file.read(t.offset, min(t.nbytes, _SAMPLE_BYTES)) for t in tensors[:: 1 + len(tensors) // _SAMPLES])
    return [*sorted(file.header_checksum for file in checkpoint.files.values()), zlib.crc32(b"".join(samples))]


def resolved(path: Path) -> Path:
    """A file keeps its name: in the hub's cache it is a link to a blob, and its other parts lie beside the link."""
    return path.parent.resolve() / path.name if path.is_file() else path.resolve()


def source_record(run: Path, checkpoint: Checkpoint, hub_id: str | None, files: dict[str, Any]) -> SourceRecord:
    path = resolved(checkpoint.folder)
    try:
        relative = os.path.relpath(path, run.resolve())
    except ValueError:  # on another Windows drive
        relative = str(path)
    return SourceRecord(path=str(path), relative_path=relative, hub_id=hub_id, files=files)


def file_checksum(file: DataFile) -> str:
    buffer, crc = aligned_bytes(_CHUNK), 0
    for offset in range(0, file.size, _CHUNK):
        chunk = buffer[: min(_CHUNK, file.size - offset)]
        file.read_into(chunk, offset)
        crc = zlib.crc32(chunk.data, crc)
    return f"{crc:08x}"
