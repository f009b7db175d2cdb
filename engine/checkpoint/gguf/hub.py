"""`owner/name:Q4_K_M`: one quantisation out of a repository on the hub that holds many."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from pagemoe.checkpoint.gguf.checkpoint import GgufCheckpoint
from pagemoe.checkpoint.gguf.container import PART_NAME
from pagemoe.checkpoint.hub_file import HubFile, hub_errors
from pagemoe.checkpoint.stored import check_stored
from pagemoe.pager.errors import PagemoeError

_NOT_A_MODEL = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)
_QUANTISATION = re.compile(r"(?:UD-)?(?:[IT]?Q\d\w*|B?F16|F32|[MN][XV]FP4\w*)$", re.IGNORECASE)


def download(source: str, revision: str | None) -> Path:
    """The model's first file, in the hub's cache. One that would be refused is refused before it is fetched."""
    from huggingface_hub import hf_hub_download, snapshot_download

    repository, tag = source.split(":")
    if cached := _cached(repository, tag, revision):
        return cached
    with hub_errors(repository):
        commit, names = _listed(repository, tag, revision)
        check_stored(_from_headers(repository, commit, names[0]))
        paths = [hf_hub_download(repository, name, revision=commit) for name in names]
        snapshot_download(repository, revision=revision, allow_patterns=[])  # which records the branch, for use offline
    return Path(paths[0])


def open_headers(source: str, revision: str | None) -> GgufCheckpoint:
    """The model, with no weights fetched. Unless it is in the cache, its tensors cannot be read."""
    repository, tag = source.split(":")
    if cached := _cached(repository, tag, revision):
        return GgufCheckpoint(cached)
    with hub_errors(repository):
        commit, names = _listed(repository, tag, revision)
        return _from_headers(repository, commit, names[0])


def only_ggufs(files: Sequence[str]) -> str | None:
    """One of the GGUF models among these files, unless there are safetensors too."""
    models = [names[0] for names in _models(files).values()]
    return None if any(name.endswith(".safetensors") for name in files) else min(models, default=None)


def ask_for_quantisation(repository: str, revision: str | None) -> None:
    """Raise if the repository's only models are GGUFs."""
    if only_ggufs(files := _files(repository, revision)[1]):
        raise PagemoeError(f"{repository} holds GGUF files; choose one as {repository}:NAME, from {_choices(files)}")


def _choices(files: Iterable[str]) -> str:
    return ", ".join(sorted({_tag_of(stem) for stem in _models(files)}))


def _files(repository: str, revision: str | None) -> tuple[str, list[str]]:
    """With their commit, since a branch may move between two requests."""
    from huggingface_hub import HfApi

    found = HfApi().model_info(repository, revision=revision)
    return str(found.sha), [file.rfilename for file in found.siblings or ()]


def _from_headers(repository: str, commit: str, first: str) -> GgufCheckpoint:
    return GgufCheckpoint(
        Path(repository, first), lambda path: HubFile(repository, commit, path.relative_to(repository).as_posix())
    )


def _cached(repository: str, tag: str, revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(repository, revision=revision, allow_patterns=[], local_files_only=True))
    except (OSError, ValueError):
        return None
    models = _models(path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf") if path.exists())
    chosen = [names for stem, names in models.items() if _is_named(stem, tag)]
    if len(chosen) != 1:
        return None
    part = PART_NAME.fullmatch(chosen[0][0])
    return folder / chosen[0][0] if len(chosen[0]) == (int(part["count"]) if part else 1) else None


def _listed(repository: str, tag: str, revision: str | None) -> tuple[str, list[str]]:
    """The commit, and the model's files."""
    commit, files = _files(repository, revision)
    models = _models(files)
    chosen = [names for stem, names in models.items() if _is_named(stem, tag)]
    if len(chosen) > 1:
        names = ", ".join(names[0] for names in chosen)
        raise PagemoeError(f"{repository} has several files of {tag}; put the name of one after the colon: {names}")
    if not chosen:
        held = f"it has {_choices(files)}" if models else "it holds no GGUF model"
        raise PagemoeError(f"{repository} has no quantisation {tag}; {held}")
    return commit, chosen[0]


def _models(files: Iterable[str]) -> dict[str, list[str]]:
    """Each model's files in order, by their common stem."""
    models: dict[str, list[str]] = {}
    for name in sorted(files):
        if name.endswith(".gguf") and not _NOT_A_MODEL.search(PurePosixPath(name).name):
            part = PART_NAME.fullmatch(name)
            models.setdefault(part["stem"] if part else name.removesuffix(".gguf"), []).append(name)
    return models


def _tag_of(stem: str) -> str:
    match = _QUANTISATION.search(stem)
    return match[0] if match else stem


def _is_named(stem: str, tag: str) -> bool:
    """By its quantisation, or by a file's name. Q4_K_M never means UD-Q4_K_M, which holds other types."""
    return tag.lower() == _tag_of(stem).lower() or tag == stem or stem in _models([tag])
