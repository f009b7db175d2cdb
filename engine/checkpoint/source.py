"""What a `SOURCE` names: a checkpoint, or a run and the checkpoint under it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pagemoe.checkpoint import folder as folders
from pagemoe.checkpoint.folder import Checkpoint
from pagemoe.checkpoint.gguf.checkpoint import GgufCheckpoint
from pagemoe.checkpoint.hub import find_folder
from pagemoe.checkpoint.identity import check_identity, fingerprint, resolved
from pagemoe.checkpoint.manifest import SourceRecord, is_run
from pagemoe.checkpoint.run import Run
from pagemoe.pager.errors import PagemoeError


@dataclass(frozen=True)
class Source:
    checkpoint: Checkpoint
    hub_id: str | None = None
    run: Run | None = None
    identity: dict[str, Any] | None = None

    def fingerprint(self) -> list[Any]:
        return [fingerprint(self.checkpoint), self.run and [r.checksum for r in self.run.manifest.files.values()]]


def open_checkpoint(path: Path) -> Checkpoint:
    return GgufCheckpoint(path) if path.is_file() else Checkpoint(path)


def open_source(source: str | os.PathLike[str], revision: str | None = None) -> Source:
    folder = find_folder(source, revision)
    if not is_run(folder):
        return Source(open_checkpoint(folder), None if Path(source).expanduser().exists() else str(source))
    run = Run(folder)
    record = run.manifest.source
    if record is None:
        raise PagemoeError(f"{folder} was saved from a module of your own; open it with Trainer.load")
    checkpoint = open_checkpoint(find_original(folder, record))
    return Source(checkpoint, record.hub_id, run, check_identity(checkpoint, record.files, record.files))


def load_tokenizer(source: str | os.PathLike[str]) -> Any:
    """The transformers tokenizer of whatever `build_paged` takes, which for a GGUF is made from its metadata."""
    return folders.load_tokenizer(open_source(source).checkpoint.folder)


def find_original(run: Path, record: SourceRecord) -> Path:
    """Where the source was; else where it is if it moved together with the run; else the hub."""
    for folder in (Path(record.path), run / record.relative_path):
        if folder.is_file() or (folder / "config.json").exists():
            return resolved(folder)
    if record.hub_id is not None:
        places = (Path(record.path), *Path(record.path).parents)  # a GGUF lies inside its commit's folder
        commit = next((place for place in places if place.parent.name == "snapshots"), places[0]).name
        return find_folder(record.hub_id, revision=commit)
    raise PagemoeError(
        f"the run's source is no longer at {record.path}; point to it with `pagemoe verify {run} --source NEW_FOLDER`"
    )
