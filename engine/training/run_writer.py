"""Saving: write new files, sync them, replace the manifest, and only then remove what was superseded."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import filelock

from pagemoe.checkpoint.identity import check_unchanged, identify, source_record
from pagemoe.checkpoint.manifest import (
    ADAPTER_FOLDER,
    LOCK_FILE,
    MANIFEST_FILE,
    MARKER_FILE,
    OWN_TOKENIZER,
    PAGES_FOLDER,
    REFERENCE_TRUNK,
    FileRecord,
    Manifest,
    commit_manifest,
    is_run,
    read_manifest,
)
from pagemoe.checkpoint.run import Run
from pagemoe.experts.module import experts_in
from pagemoe.experts.pager import ExpertPager
from pagemoe.experts.parallel import ParallelContext
from pagemoe.memory.plan import WINDOW
from pagemoe.models.paged import PagedModel
from pagemoe.models.restore import MODEL_PAGES, follow_save
from pagemoe.models.saved_view import SavedView
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.files import sync_folder, write_durably
from pagemoe.pager.header import Spec
from pagemoe.pager.layout import Key
from pagemoe.pager.pool import Pool
from pagemoe.pager.spill_file import Rows
from pagemoe.pager.writer import TensorWriter
from pagemoe.training.optimizer import PagedOptimizer
from pagemoe.training.run_contents import training_record, trunk_state

_PAGE_KINDS = ("weights", "adapters", "state")
NO_STATE = "no optimiser that it saved"  # in place of the state's layout
Versions = dict[tuple[int, str], dict[Key, int]]  # by pager and kind


def check_writable(folder: Path) -> None:
    """Raise what `lock_run` would, without making anything."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        lock_run(folder).release()


def lock_run(folder: Path) -> filelock.BaseFileLock:
    """Take a run folder for writing, making it if need be. The system frees the lock if the process dies."""
    if folder.exists() and not is_run(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise PagemoeError(f"{folder} already exists and is not a run; choose a new or empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER_FILE).touch()
    (folder / PAGES_FOLDER).mkdir(exist_ok=True)
    lock = filelock.FileLock(folder / LOCK_FILE, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise PagemoeError(f"another trainer is writing to {folder}; stop it or choose another folder") from None
    return lock


class RunWriter:
    """Every rank has one, and writes the files of what it owns. Rank 0 holds the lock and commits."""

    def __init__(self, folder: Path, parallel: ParallelContext) -> None:
        self.folder, self._parallel = folder, parallel
        self._lock: filelock.BaseFileLock | None = None
        try:
            with parallel.together():
                self._lock = lock_run(folder) if parallel.leads else None
            self._ending = parallel.meet_in(folder) + ".safetensors"
        except BaseException:
            self.close()
            raise
        self._foreign = (folder / MANIFEST_FILE).exists()  # it holds a save that this writer did not make or load
        self._number = 0
        self._resumed = False  # so the pagers read from this folder's files
        self._files: dict[str, FileRecord] = {}
        self._versions: Versions = {}

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def continue_from(self, run: Run, view: SavedView) -> None:
        """The pagers now hold exactly what `run` does, so the next save need write only what changes."""
        self._foreign, self._number, self._files = False, run.manifest.save, run.manifest.files
        self._versions = _versions_of(view)
        self._resumed = True
        self._remove_unlisted()

    def take_over(self, *, follow: bool = False) -> None:
        """Let the next save replace any that is here. With `follow`, pagers then read from it, and no older one."""
        self._number = read_manifest(self.folder).save if self._foreign else self._number
        self._foreign, self._resumed = False, follow

    def save(
        self,
        optimizer: PagedOptimizer,
        progress: dict[str, Any],
        *,
        state: bool = True,
        reference: Mapping[str, Rows] | None = None,
    ) -> int:
        """`reference` is the trunk of a reference model, which is then saved with its pages."""
        if self._foreign:
            raise PagemoeError(f"{self.folder} already holds a run; load it to continue, or save to another folder")
        # Even a failed save uses up its number: its manifest may have been committed before the failure.
        self._number += 1
        kinds = (_PAGE_KINDS if state else MODEL_PAGES) + (() if reference is None else ("reference",))
        versions = _versions_of(optimizer.view, kinds)
        files, training = self._files_to_keep(versions), training_record(optimizer) | progress
        training |= {} if state else {"optimizer": NO_STATE}
        extras = {"trunk-state": trunk_state(optimizer) if state else {}, REFERENCE_TRUNK: reference or {}}
        with self._on_every_rank():
            own = self._write_own(optimizer, versions, files, extras)
        for theirs in self._parallel.gather({name: asdict(record) for name, record in own.items()}):
            files |= {name: FileRecord(**record) for name, record in theirs.items()}
        with self._on_every_rank():
            if self._parallel.leads:
                commit_manifest(self.folder, self._manifest(optimizer.view.built, files, training))
        written = sum(record.size for name, record in files.items() if name not in self._files)
        self._files, self._versions = files, versions
        if self._resumed:
            with self._parallel.together():  # on a network file system, removing a file takes it from its readers
                follow_save(Run(self.folder), dict(enumerate(optimizer.pagers)), kinds)
        self._remove_unlisted()
        return written

    @contextlib.contextmanager
    def _on_every_rank(self) -> Iterator[None]:
        """A stage of a save. If it fails anywhere, nothing of the save is left."""
        try:
            with self._parallel.together():
                try:
                    yield
                except OSError as error:
                    reason = f"cannot save to {self.folder}: {error.strerror}; the last save is intact"
                    raise PagemoeError(reason) from error
        except PagemoeError:
            self._remove_unlisted()
            raise

    def _write_own(
        self,
        optimizer: PagedOptimizer,
        versions: Versions,
        kept: dict[str, FileRecord],
        extras: Mapping[str, Mapping[str, Rows]],
    ) -> dict[str, FileRecord]:
        files = self._write_pages(optimizer.pagers, versions, kept)
        if self._parallel.leads:
            tensors, changed = optimizer.view.tensors(), optimizer.view.changed()
            files |= self._write_tensors("trunk", {n: t for n, t in tensors.items() if t.requires_grad or n in changed})
        for kind, contents in extras.items():
            files |= self._write_tensors(kind, contents) if contents else {}
        sync_folder(self.folder / PAGES_FOLDER)
        return files

    def _manifest(self, model: PagedModel | None, files: dict[str, FileRecord], training: dict[str, Any]) -> Manifest:
        manifest = Manifest(save=self._number, source=None, dtype=None, lora=None, files=files, training=training)
        if model is None:
            return manifest
        origin = model.provenance
        check_unchanged(origin.checkpoint, at_path=True)  # a run is of no use without the source that it names
        if not self._files:  # so that transformers finds the tokenizer in the run too
            for name, content in origin.small_files().items():
                write_durably(self.folder / name, content)
            if origin.adapter is not None:
                origin.adapter.source.copy_to(self.folder / ADAPTER_FOLDER)
                sync_folder(self.folder)
            sync_folder(self.folder.parent)
        origin.identity = origin.identity or identify(origin.checkpoint)
        source = source_record(self.folder, origin.checkpoint, origin.hub_id, origin.identity)
        dtype = str(experts_in(model)[0].anchor.dtype).removeprefix("torch.")
        manifest = replace(manifest, training=training | ({OWN_TOKENIZER: True} if origin.tokenizer_files else {}))
        return replace(manifest, source=source, dtype=dtype, lora=origin.lora, adapter=origin.adapter_checksum)

    def _write_pages(
        self, pagers: list[ExpertPager], versions: Versions, kept_files: dict[str, FileRecord]
    ) -> dict[str, FileRecord]:
        files = {}
        kept = {(r.pager, r.kind, r.layer, expert) for r in kept_files.values() for expert in r.experts}
        for (number, kind), pages in versions.items():
            by_layer: dict[int, list[int]] = {}
            for layer, expert in sorted(pages):
                if (number, kind, layer, expert) not in kept:
                    by_layer.setdefault(layer, []).append(expert)
            for layer, experts in by_layer.items():
                name = f"{self._number:06d}-{kind}-{number}-{layer}{self._ending}"
                with pagers[number].cache.in_use():
                    writer = self._write_layer(name, pagers[number].cache.pools[kind], layer, experts)
                record = FileRecord(kind=kind, size=writer.size, checksum=writer.finish(), pager=number, layer=layer)
                files[name] = replace(record, experts=experts, held=len(experts))
        return files

    def _files_to_keep(self, versions: Versions) -> dict[str, FileRecord]:
        """A file stays while over half of its pages are current, so a run is never twice its useful size."""
        own, kept = {}, {}
        for name, record in self._files.items():
            now, then = (each.get((record.pager, record.kind), {}) for each in (versions, self._versions))
            own[name] = [e for e in record.experts if now.get((record.layer, e), -1) == then.get((record.layer, e))]
        unchanged = self._parallel.gather(own)  # after a change of world size, a file holds pages of several ranks
        for name, record in self._files.items():
            current = sorted(expert for theirs in unchanged for expert in theirs[name])
            if 2 * len(current) > record.held:
                kept[name] = replace(record, experts=current)
        return kept

    def _write_layer(self, name: str, pool: Pool, layer: int, experts: list[int]) -> TensorWriter:
        specs = {f"{e}.{part}": spec for e in experts for part, spec in pool.layers[layer].layout.specs.items()}
        writer = TensorWriter(self.folder / PAGES_FOLDER / name, specs, checksums=True)
        with pool.stream(pool.table.resident_first((layer, e) for e in experts), window=WINDOW) as pages:
            for (_, expert), tensors, _ in pages:
                for part, tensor in tensors.items():
                    writer.append(f"{expert}.{part}", tensor)
        return writer

    def _write_tensors(self, kind: str, tensors: Mapping[str, Rows]) -> dict[str, FileRecord]:
        name = f"{self._number:06d}-{kind}{self._ending}"
        specs = {key: Spec.of(tensor) for key, tensor in tensors.items()}
        writer = TensorWriter(self.folder / PAGES_FOLDER / name, specs, checksums=True)
        for key, tensor in tensors.items():
            writer.append(key, tensor)
        return {name: FileRecord(kind=kind, size=writer.size, checksum=writer.finish())}

    def _remove_unlisted(self) -> None:
        """Keep what the manifest on disk names, and what the last save that ended well named."""
        if not self._parallel.leads:
            return
        with contextlib.suppress(OSError, PagemoeError):
            listed = read_manifest(self.folder).files if (self.folder / MANIFEST_FILE).exists() else {}
            for path in (self.folder / PAGES_FOLDER).glob("[0-9]*-*.safetensors"):
                if path.name not in listed and path.name not in self._files:
                    path.unlink()


def _versions_of(view: SavedView, kinds: tuple[str, ...] = _PAGE_KINDS) -> Versions:
    """The pages that this rank must save. With no checkpoint to fall back on, that is all of them."""
    found: Versions = {}
    for number, pager in enumerate(view.pagers):
        everything = all(pager is not model.pager for model in view.sourced)
        owned = [key for layer in pager.layers.values() for key in layer.keys(pager.parallel.owned(layer))]
        for kind in kinds:
            versions, whole = pager.cache.pools[kind].versions, everything and kind == "weights"
            found[number, kind] = {key: versions.get(key, 0) for key in owned if whole or key in versions}
    return found
