"""What a `--data` entry names: a file, a folder, or a split of a data set on disk or on the hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pagemoe.data.files import Kind, kind_of, walk
from pagemoe.extras import require
from pagemoe.pager.errors import PagemoeError

_SPLIT = re.compile(r"(?P<place>.+?):(?P<name>\w[\w.-]*)(?P<rows>\[.*\])?")
_ROWS = re.compile(r"\[(\d{0,18}):(\d{0,18})\]")
_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(/(?P<subset>\w[\w.-]*))?")
_CARD, _SAVED, _SAVED_SPLITS = "README.md", "state.json", "dataset_dict.json"
_CARD_KEY = re.compile(rb"^(configs|dataset_info|task_categories|size_categories|pretty_name):", re.MULTILINE)
_ABOUT = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog)(\.(md|txt|rst|cff|bib))?|dataset_infos?\.json", re.IGNORECASE
)
_READABLE = ("arrow", "csv", "json", "parquet", "text")  # the builders of `datasets` whose files hold text


@dataclass(frozen=True)
class Source:
    files: list[Path]
    rows: slice = field(default_factory=lambda: slice(None))  # counted through all the files
    left_out: list[str] = field(default_factory=list)  # the names of a folder's other files


def find_source(path: Path) -> Source:
    try:
        if path.exists() or not (split := _SPLIT.fullmatch(path.as_posix())):
            return _local(path, None)
        place, rows = Path(split["place"]), _rows(split["rows"])
        if place.is_dir():
            return Source(_local(place, split["name"]).files, rows)
        if place.exists() or not (hub := _HUB_ID.fullmatch(split["place"])):
            raise PagemoeError(f"{path} does not exist, and only a folder or a hub id takes a split; check the path")
        return Source(_download(hub["repository"], hub["subset"], split["name"]), rows)
    except OSError as error:
        raise PagemoeError(f"cannot read {error.filename}: {error.strerror}; check the path") from None


def _rows(text: str | None) -> slice:
    if not (bounds := _ROWS.fullmatch(text or "[:]")):
        raise PagemoeError(f"choose a split's rows by their numbers, as in train[:1000] or train[100:200], not {text}")
    return slice(*(int(bound) if bound else None for bound in bounds.groups()))


def _local(path: Path, split: str | None) -> Source:
    if not path.exists() and _HUB_ID.fullmatch(path.as_posix()) and not path.parent.exists():
        raise PagemoeError(f"{path} does not exist; check the data path, or for the hub give a split: {path}:train")
    found = list(walk(path))
    if not path.is_dir():
        return Source(found)
    if (path / _SAVED_SPLITS).exists():
        saved = {folder.name: folder for folder in sorted(path.iterdir()) if (folder / _SAVED).exists()}
        files = sorted(_choose(path, saved, split).glob("*.arrow"))
        files = [file for file in files if not file.name.startswith("cache-")]
    elif (path / _SAVED).exists() and any(path.glob("*.arrow")):
        if split is not None:
            raise PagemoeError(f"{path} is a single split; leave out :{split}, or give the folder above it")
        files = [file for file in sorted(path.glob("*.arrow")) if not file.name.startswith("cache-")]
    elif split is not None or _has_card(path):
        files = [Path(name) for name in _choose(path, _splits(str(path.absolute()), None), split)]
    elif any(kind_of(file) is not Kind.TEXT for file in found):
        files = [file for file in found if not _ABOUT.fullmatch(file.name)]
    else:
        files = found
    kept = {file.absolute() for file in files}
    return Source(files, left_out=[file.relative_to(path).as_posix() for file in found if file.absolute() not in kept])


def _has_card(folder: Path) -> bool:
    """A README with the front matter of a data set on the hub, which may say what files make each split."""
    if not (folder / _CARD).is_file():
        return False
    with (folder / _CARD).open("rb") as file:
        head = file.read(1 << 16).lstrip(b"\xef\xbb\xbf \r\n")
    return head.startswith(b"---") and _CARD_KEY.search(head.split(b"\n---")[0]) is not None


def _choose(place: object, splits: dict[str, Any], split: str | None) -> Any:
    name = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if name not in splits:
        raise PagemoeError(f"{place} has no split {name!r}; write one of {', '.join(splits)} after a colon")
    return splits[name]


def _splits(place: str, subset: str | None) -> dict[str, list[str]]:
    """`datasets` finds each split's files. They are read as local ones are, since it would turn "007" into 7."""
    require("data", f"the data set {place}", "datasets")
    import datasets

    with _library_errors(place):
        builder = datasets.load_dataset_builder(place, subset)
    if builder.name not in _READABLE:
        raise PagemoeError(f"{place} is a data set of kind {builder.name}, but only text is supported")
    return {str(name): list(files) for name, files in (builder.config.data_files or {}).items()}


def _download(repository: str, subset: str | None, split: str) -> list[Path]:
    from huggingface_hub import hf_hub_download

    files = []
    for address in _choose(repository, _splits(repository, subset), split):
        if not (found := re.fullmatch(r"hf://datasets/([^@]+)@([^/]+)/(.+)", address)):
            raise PagemoeError(f"{repository} keeps its data elsewhere, at {address[:200]}; download that yourself")
        with _library_errors(repository):
            files.append(Path(hf_hub_download(found[1], found[3], revision=found[2], repo_type="dataset")))
    return files


@contextmanager
def _library_errors(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `datasets` passes on the errors of YAML, HTTP and Arrow, and raises plain ones too
        reason = str(error).strip().split("\nExample of usage")[0][:400]
        advice = f"; name one as {place}/SUBSET:SPLIT" if "config" in reason.lower() else ""
        raise PagemoeError(f"cannot open the data set {place}: {reason}{advice}") from None
