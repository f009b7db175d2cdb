"""The description of a packed store. docs/quantisation.md gives the format."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.files import write_durably
from pagemoe.quant.formats import BlockFp8, Format, format_named, is_block

STORE_VERSION = 1
STORE_FILE, TRUNK_FILE = "pagemoe-store.json", "trunk.safetensors"
EXTRAS_FILE = "extras.safetensors"  # the source's tensors that the model does not load, kept for exports
FILLER = "filler"  # the last part of the name of a tensor that only aligns the next


@dataclass(frozen=True, kw_only=True)
class StoreRecord:
    files: list[str]
    formats: dict[str, Format | None]  # by the name of the experts module
    int8_modules: list[str]
    source: dict[str, Any] | None  # as in a run's manifest: the dense checkpoint that the weights came from, if any

    @classmethod
    def parse(cls, values: dict[str, Any], path: Path) -> "StoreRecord":
        if isinstance(version := values.get("pagemoe_store"), int) and version > STORE_VERSION:
            raise PagemoeError(f"{path} has format version {version}, which needs a newer pagemoe")
        try:
            if version != STORE_VERSION:
                raise ValueError("no format version")
            return cls(
                files=_names(values["files"]),
                formats={name: _format(entry) for name, entry in values["formats"].items()},
                int8_modules=_names(values["int8_modules"]),
                source=None if values["source"] is None else _source(**values["source"]),
            )
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise PagemoeError(f"{path} is damaged ({error!r}); build the store again") from error

    def write(self, folder: Path) -> None:
        formats = {name: format and {"name": format.name, **asdict(format)} for name, format in self.formats.items()}
        values = {"pagemoe_store": STORE_VERSION, **vars(self), "formats": formats}
        write_durably(folder / STORE_FILE, json.dumps(values, indent=1).encode())


def _names(names: Any) -> list[str]:
    if not isinstance(names, list) or not all(name and Path(name).name == name for name in names):
        raise ValueError("not a list of plain names")
    return names


def _format(entry: Any) -> Format | None:
    if entry is None:
        return None
    format = format_named(entry["name"], tuple(entry["block"]))
    if not is_block(entry["block"]) or not (isinstance(format, BlockFp8) or format == format_named(format.name)):
        raise ValueError(f"{format.name} has no such block")
    return format


def _source(*, path: Any, relative_path: Any, hub_id: Any, files: Any) -> dict[str, Any]:
    if {*map(type, (path, relative_path, hub_id or ""))} != {str} or {*map(type, files.values())} != {dict}:
        raise ValueError("a malformed source")
    return {"path": path, "relative_path": relative_path, "hub_id": hub_id, "files": files}
