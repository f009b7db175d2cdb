"""What a `SOURCE` names: a checkpoint, and any run and any PEFT adapter on top of it."""

import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pagemoe.checkpoint import folder as folders
from pagemoe.checkpoint.adapter import Adapter, is_adapter_folder, lora_of, read_settings
from pagemoe.checkpoint.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint, holds_weights, listed_shards
from pagemoe.checkpoint.gguf import hub as gguf_hub
from pagemoe.checkpoint.gguf.checkpoint import GgufCheckpoint
from pagemoe.checkpoint.hub import find_folder, is_gguf_id, is_hub_id, missing_weights, open_header, open_headers
from pagemoe.checkpoint.hub_file import hub_errors
from pagemoe.checkpoint.identity import check_identity, fingerprint, resolved
from pagemoe.checkpoint.manifest import ADAPTER_FOLDER, MANIFEST_FILE, Manifest, SourceRecord, is_run, read_manifest
from pagemoe.checkpoint.run import Run
from pagemoe.checkpoint.unread import ConfigOnly
from pagemoe.options import LoraConfig
from pagemoe.pager.errors import PagemoeError

Name = str | os.PathLike[str]  # a path or a hub id


@dataclass(frozen=True)
class Source:
    checkpoint: Checkpoint
    hub_id: str | None = None
    run: Run | None = None
    identity: dict[str, Any] | None = None
    adapter: Adapter | None = None

    def fingerprint(self) -> list[Any]:
        saved = self.run and [record.checksum for record in self.run.manifest.files.values()]
        return [fingerprint(self.checkpoint), saved, *self.adapter_identity()]

    def adapter_identity(self) -> list[str]:
        return [self.adapter.checksum] if self.adapter else []

    def tokenizer(self) -> Any:
        """A run or an adapter that brings a tokenizer was trained with it."""
        if self.run is not None and self.run.tokenizer_files():
            return folders.load_tokenizer(self.run.folder, self.checkpoint.config)
        if self.adapter is not None and self.adapter.tokenizer_files:
            return folders.load_tokenizer(self.adapter.folder, self.checkpoint.config)
        return folders.load_tokenizer(self.checkpoint.folder)


def open_checkpoint(path: Path) -> Checkpoint:
    return GgufCheckpoint(path) if path.is_file() else Checkpoint(path)


def open_source(
    source: Name, revision: str | None = None, adapter: Name | None = None, *, weights: bool = True
) -> Source:
    """Without `weights`, what is on the hub is opened from its headers, and a folder may hold only its config."""
    given = None if adapter is None else _open_adapter(adapter, find_folder(adapter, weights=weights))
    folder = _find(source, revision, weights=weights)
    if folder is None or is_run(folder) or not is_adapter_folder(folder):
        return _with_adapter(_open_base(source, revision, folder, weights=weights), given)
    if holds_weights(folder) or (is_hub_id(source) and (folder / "config.json").exists()):
        own = given or _open_adapter(source, folder)
        return _with_adapter(_open_base(source, revision, folder, weights=weights), own)
    if given is not None:
        raise PagemoeError(f"{folder} is an adapter itself; export it merged, and apply the other adapter to that")
    own = _open_adapter(source, folder)
    base, revision = _base_of(own)
    return _with_adapter(_open_base(base, revision, _find(base, revision, weights=weights), weights=weights), own)


def lora_in(source: Name, revision: str | None, adapter: Name | None) -> LoraConfig | None:
    """The rank and alpha of the adapters that `open_source` would give, found without downloading weights."""
    folder = Path(source).expanduser()
    if (folder / MANIFEST_FILE).exists() and (saved := read_manifest(folder).lora) is not None:
        return saved
    if adapter is not None:
        folder = find_folder(adapter, weights=False)
    elif is_run(folder):
        folder /= ADAPTER_FOLDER
    elif is_hub_id(source) and not is_gguf_id(source):
        folder = find_folder(source, revision, weights=False)
    return lora_of(read_settings(folder)) if is_adapter_folder(folder) else None


def adapter_of_run(folder: Path, manifest: Manifest) -> Adapter | None:
    if manifest.adapter is None:
        return None
    adapter = Adapter(folder / ADAPTER_FOLDER)
    if adapter.checksum != manifest.adapter:
        raise PagemoeError(f"{adapter.folder} is damaged: it is not the adapter that the run was trained on top of")
    return adapter


def _find(name: Name, revision: str | None, *, weights: bool) -> Path | None:
    """None for a GGUF that stays on the hub."""
    return None if not weights and is_gguf_id(name) else find_folder(name, revision, weights=weights)


def _open_adapter(name: Name, folder: Path) -> Adapter:
    if not is_hub_id(name) or not is_adapter_folder(folder):
        return Adapter(folder)
    with hub_errors(str(name)):
        return Adapter(folder, open_header(str(name), folder, ADAPTER_WEIGHTS))


def _open_base(name: Name, revision: str | None, folder: Path | None, *, weights: bool) -> Source:
    hub_id = str(name) if is_hub_id(name) else None
    if folder is None:
        return Source(gguf_hub.open_headers(str(name), revision), hub_id)
    if not is_run(folder):
        if hub_id and not weights and missing_weights(folder):
            return Source(open_headers(hub_id, folder), hub_id)
        is_bare = not weights and folder.is_dir() and not any((folder / n).exists() for n in listed_shards(folder))
        return Source(ConfigOnly(folder) if is_bare else open_checkpoint(folder), hub_id)
    run = Run(folder)
    record = run.manifest.source
    if record is None:
        raise PagemoeError(f"{folder} was saved from a module of your own; open it with Trainer.load")
    checkpoint = open_checkpoint(find_original(folder, record))
    identity = check_identity(checkpoint, record.files, record.files)
    return Source(checkpoint, record.hub_id, run, identity, adapter_of_run(folder, run.manifest))


def _with_adapter(source: Source, adapter: Adapter | None) -> Source:
    if adapter is None or (source.adapter is not None and source.adapter.checksum == adapter.checksum):
        return source
    if source.run is not None and (source.adapter is not None or source.run.manifest.lora is not None):
        raise PagemoeError(
            f"{source.run.folder} has adapters of its own; export it merged, and apply the other adapter to that"
        )
    folder = source.checkpoint.folder
    if source.run is None and is_adapter_folder(folder) and not folder.samefile(adapter.folder):
        warnings.warn(f"{adapter.folder} is applied in place of the adapter in {folder}", stacklevel=5)
    return replace(source, adapter=adapter)


def _base_of(adapter: Adapter) -> tuple[Name, str | None]:
    """And its revision. A relative path is tried from here, then from the adapter's folder and from its parent."""
    name, revision = adapter.settings.get("base_model_name_or_path"), adapter.settings.get("revision")
    if isinstance(name, str) and name:
        places = (start / os.path.expanduser(name) for start in (Path(), adapter.folder, adapter.folder.parent))  # noqa: PTH111
        if (found := next(filter(os.path.exists, places), None)) is not None:
            return found, None
        if is_hub_id(name):
            return name, revision if isinstance(revision, str) else None
    raise PagemoeError(
        f"{adapter.folder / ADAPTER_CONFIG} names the base model {name!r:.200}, which is not here; "
        f"give the base as SOURCE, with --with-adapter {adapter.folder}"
    )


def load_tokenizer(source: str | os.PathLike[str]) -> Any:
    """The transformers tokenizer of whatever `build_paged` takes, which for a GGUF is made from its metadata."""
    return open_source(source).tokenizer()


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
