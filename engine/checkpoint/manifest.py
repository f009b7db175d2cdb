"""The manifest: the one file whose replacement commits a save. docs/run-format.md describes it."""

import json
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pagemoe.checkpoint.folder import read_json
from pagemoe.options import LoraConfig
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.files import sync_folder, write_durably

FORMAT_VERSION = 2  # for a run that holds an adapter or chose LoRA's targets; any other is written as version 1
MANIFEST_FILE, PAGES_FOLDER, METRICS_FILE = "pagemoe-run.json", "pages", "metrics.jsonl"
ADAPTER_FOLDER = "adapter"
MARKER_FILE, LOCK_FILE = ".pagemoe-run", ".lock"  # the marker claims a folder before its first save
MODEL_KINDS = ("weights", "adapters", "trunk")  # only resuming needs the other kinds
REFERENCE_TRUNK = "reference-trunk"
OWN_TOKENIZER = "own_tokenizer"  # in `training`: the run's tokenizer files replace the source's


@dataclass(frozen=True, kw_only=True)
class SourceRecord:
    path: str
    relative_path: str  # from the run folder
    hub_id: str | None
    files: dict[str, Any]  # see identity.py


@dataclass(frozen=True, kw_only=True)
class FileRecord:
    kind: str
    size: int
    checksum: str  # of the header, which holds a checksum for each tensor
    pager: int = 0
    layer: int = 0
    experts: list[int] = field(default_factory=list)  # those whose page in this file is current
    held: int = 0  # pages in the file, superseded ones included


@dataclass(frozen=True, kw_only=True)
class Manifest:
    save: int
    source: SourceRecord | None
    dtype: str | None
    lora: LoraConfig | None
    files: dict[str, FileRecord]
    training: dict[str, Any]
    adapter: str | None = None  # the checksum of the PEFT adapter that was trained on top of, which the run holds


def is_run(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).exists() or (folder / MARKER_FILE).exists()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    if not path.exists():
        raise PagemoeError(f"{folder} holds no save: it has no {MANIFEST_FILE}")
    values = read_json(path)
    version, checksum = values.get("pagemoe_run"), values.pop("checksum", None)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise PagemoeError(f"{path} has format version {version}, which needs a newer pagemoe")
    if checksum != _checksum(values):
        raise PagemoeError(f"{path} is damaged: it does not match its checksum")
    try:
        return Manifest(
            save=values["save"],
            source=values["source"] and SourceRecord(**values["source"]),
            dtype=values["dtype"],
            lora=values["lora"] and LoraConfig(**values["lora"]),
            files={name: FileRecord(**record) for name, record in values["files"].items()},
            training=values["training"],
            adapter=values.get("adapter"),
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise PagemoeError(f"{path} is not a run's manifest: {error}") from error


def commit_manifest(folder: Path, manifest: Manifest) -> None:
    """Replace the manifest in one step. The files it names must already be durable."""
    values = json.loads(json.dumps({"pagemoe_run": FORMAT_VERSION, **asdict(manifest)}))
    usual_targets = manifest.lora is None or manifest.lora.targets == LoraConfig.targets
    if manifest.lora is not None and usual_targets:
        del values["lora"]["targets"]
    if manifest.adapter is None and usual_targets:
        values["pagemoe_run"] = 1
        del values["adapter"]
    draft = folder / f"{MANIFEST_FILE}.new"
    write_durably(draft, json.dumps(values | {"checksum": _checksum(values)}).encode())
    draft.replace(folder / MANIFEST_FILE)
    sync_folder(folder)


def _checksum(values: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(values, sort_keys=True, separators=(',', ':')).encode()):08x}"
