"""Finding a `SOURCE` on disk or on the hub. What would be refused is refused before its weights are downloaded."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from pagemoe.checkpoint.adapter import is_adapter_folder, read_settings
from pagemoe.checkpoint.folder import (
    ADAPTER_WEIGHTS,
    DESCRIPTIONS,
    SMALL_FILES,
    Checkpoint,
    check_supported,
    listed_shards,
    read_config,
)
from pagemoe.checkpoint.gguf import hub as gguf_hub
from pagemoe.checkpoint.gguf.container import first_part
from pagemoe.checkpoint.gguf.header import is_gguf
from pagemoe.checkpoint.hub_file import HubFile, hub_errors
from pagemoe.checkpoint.manifest import is_run
from pagemoe.checkpoint.stored import check_stored
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.reader import TensorFile
from pagemoe.quant.schemes import SETTINGS_FILES

_HEADERS_AT_ONCE = 8
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:\w[\w./-]*)?")  # a GGUF's quantisation follows the colon


def is_hub_id(source: str | os.PathLike[str]) -> bool:
    path = Path(source).expanduser()
    if path.exists() or not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        return False
    return not (path.parent.is_dir() and path.parent.name == "weights")


def is_gguf_id(source: str | os.PathLike[str]) -> bool:
    return is_hub_id(source) and ":" in str(source)


def find_folder(source: str | os.PathLike[str], revision: str | None = None, *, weights: bool = True) -> Path:
    """A local folder, or the download of a hub id. Without `weights`, only its small files are sure to be there."""
    if is_gguf_id(source):
        return gguf_hub.download(str(source), revision)
    if is_hub_id(source):
        return _download(str(source), revision, weights=weights)
    path = Path(source).expanduser()
    if not path.exists():
        raise PagemoeError(
            f"there is no folder {path}; give a checkpoint folder, a run folder or a hub id (owner/name)"
        )
    if revision is not None:
        raise PagemoeError(f"a revision picks a version on the hub, but {path} is on this machine; leave it out")
    if path.is_dir():
        _refuse_folder_of_ggufs(path)
        return path.absolute()
    if path.is_file() and is_gguf(path):
        return first_part(path.absolute())
    raise PagemoeError(
        f"{path} is a file, but not a GGUF; give the folder that holds config.json and the safetensors files"
    )


def _refuse_folder_of_ggufs(folder: Path) -> None:
    names = [path.name for path in folder.iterdir()]
    if not is_run(folder) and (first := gguf_hub.only_ggufs(names)):
        raise PagemoeError(f"{folder} holds GGUF files; give the one to use, such as {folder / first}")


def open_header(repository: str, folder: Path, name: str) -> TensorFile:
    return TensorFile(folder / name if (folder / name).exists() else HubFile(repository, folder.name, name))


def open_headers(repository: str, folder: Path) -> Checkpoint:
    """The checkpoint whose small files are in the hub cache's `folder`. Shards that are not there cannot be read."""
    check_supported(read_config(folder / "config.json"))
    names = listed_shards(folder)
    with hub_errors(repository), ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
        return Checkpoint(
            folder, dict(zip(names, pool.map(partial(open_header, repository, folder), names), strict=True))
        )


def _download(repository: str, revision: str | None, *, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    def fetch(patterns: list[str], commit: str | None, *, offline: bool = False) -> Path:
        options: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": ["*/*"], "local_files_only": offline}
        return Path(snapshot_download(repository, revision=commit, **options))

    small = [*SMALL_FILES, *DESCRIPTIONS, *SETTINGS_FILES]
    try:
        folder = fetch(small, revision, offline=True)
        if not missing_weights(folder):
            return folder
    except (OSError, ValueError):  # not in the cache, or only in part
        pass
    with hub_errors(repository):
        folder = fetch(small, revision)
        if not any((folder / name).exists() for name in DESCRIPTIONS):
            gguf_hub.ask_for_quantisation(repository, revision)
        if weights and (missing := missing_weights(folder)):
            if is_adapter_folder(folder):
                read_settings(folder)
            if missing != [ADAPTER_WEIGHTS]:
                check_stored(open_headers(repository, folder))
            fetch(missing, folder.name)  # by its commit, since a branch may move between the two fetches
    return folder


def missing_weights(folder: Path) -> list[str]:
    has_adapter = is_adapter_folder(folder)
    shards = listed_shards(folder) if (folder / "config.json").exists() or not has_adapter else []
    return [name for name in (*shards, *[ADAPTER_WEIGHTS] * has_adapter) if not (folder / name).exists()]
