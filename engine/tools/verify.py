"""Reading a checkpoint or a run from end to end, to name what is damaged."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from pagemoe.checkpoint.hub import find_folder
from pagemoe.checkpoint.identity import check_identity, source_record
from pagemoe.checkpoint.manifest import commit_manifest, is_run, read_manifest
from pagemoe.checkpoint.run import open_saved
from pagemoe.checkpoint.source import adapter_of_run, find_original, open_checkpoint, open_source
from pagemoe.checkpoint.writing import Progress
from pagemoe.loader.build import ModelLoader
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.reader import StoredTensor
from pagemoe.training.run_writer import lock_run


@dataclass
class Findings:
    kind: str  # "run" or "checkpoint"
    tensors: int = 0
    bytes_checked: int = 0
    problems: list[str] = field(default_factory=list)

    def attempt(self, check: Callable[..., object], *args: object) -> None:
        try:
            check(*args)
        except (PagemoeError, OSError) as error:
            self.problems.append(str(error))


def verify(source: str | os.PathLike[str], progress: Progress | None = None, revision: str | None = None) -> Findings:
    folder = find_folder(source, revision)
    findings = Findings("run" if is_run(folder) else "checkpoint")
    tensors: list[StoredTensor] = []
    gather = _run_tensors if findings.kind == "run" else _checkpoint_tensors
    findings.attempt(lambda: tensors.extend(gather(folder, findings)))
    total = sum(tensor.nbytes for tensor in tensors)
    for tensor in tensors:
        findings.attempt(_read_whole, tensor)
        findings.tensors += 1
        findings.bytes_checked += tensor.nbytes
        if progress:
            progress(findings.bytes_checked, total)
    return findings


def point_to_source(run: Path, source: str | os.PathLike[str]) -> None:
    """Record a new place for a run's source, once its content has proved to be the same."""
    read_manifest(run)
    lock = lock_run(run)
    try:
        manifest = read_manifest(run)
        if manifest.source is None:
            raise PagemoeError(f"{run} was saved from a module of your own, and has no source")
        checkpoint = open_checkpoint(find_folder(source))
        files = check_identity(checkpoint, manifest.source.files, {})
        commit_manifest(run, replace(manifest, source=source_record(run, checkpoint, manifest.source.hub_id, files)))
    finally:
        lock.release()


def _checkpoint_tensors(folder: Path, findings: Findings) -> Iterable[StoredTensor]:
    source = open_source(folder)
    tensors = [
        *source.checkpoint.tensors.values(),
        *(source.adapter.weights.tensors.values() if source.adapter else ()),
    ]
    findings.attempt(lambda: ModelLoader(folder, "cpu").check_trunk())
    return tensors


def _run_tensors(folder: Path, findings: Findings) -> Iterable[StoredTensor]:
    """The files are opened first, since a trainer's next save removes them. If it did meanwhile, that save is taken."""
    while True:
        manifest, tensors, problems = read_manifest(folder), list[StoredTensor](), []
        for name, record in manifest.files.items():
            try:
                tensors += open_saved(folder, name, record).values()
            except PagemoeError as error:
                problems.append(str(error))
        if not problems or read_manifest(folder).save == manifest.save:
            break
    if (source := manifest.source) is not None:
        findings.attempt(lambda: check_identity(open_checkpoint(find_original(folder, source)), source.files, {}))
    findings.attempt(adapter_of_run, folder, manifest)
    findings.problems += problems
    return tensors


def _read_whole(tensor: StoredTensor) -> None:
    """A checkpoint has no checksums, so there a value that is not a number is the only sign of damage."""
    checksummed = tensor.checksum is not None
    for _, block in tensor.blocks():
        if not checksummed and block.is_floating_point() and block.isnan().any():
            raise PagemoeError(f"{tensor.file.path} is damaged: {tensor.name!r} holds NaN")
