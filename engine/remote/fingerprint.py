"""Telling whether two processes hold the same experts, however each has them stored."""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import torch

from pagemoe.checkpoint.source import Source
from pagemoe.checkpoint.writing import Progress
from pagemoe.experts.layer import ExpertLayer
from pagemoe.experts.maths import LORA_A, LORA_B
from pagemoe.memory.machine import cache_folder
from pagemoe.pager.buffers import bytes_of
from pagemoe.pager.files import replace_file
from pagemoe.pager.stats import Counters

_VERSION = 1  # of the recipe below, which clients and servers must share
_WORTH_KEEPING_BYTES = 16 << 20


def fingerprints(layers: list[ExpertLayer], source: Source, progress: Progress | None = None) -> dict[int, str]:
    """For layers that were just loaded from `source`. Large layers are read once, and remembered while files last."""
    found = {}
    for done, layer in enumerate(layers, 1):
        record = _record_path(layer, source)
        found[layer.index] = _recall(record) or fingerprint(layer)
        if layer.count * layer.cache.weights.slot_bytes >= _WORTH_KEEPING_BYTES:
            _remember(record, found[layer.index])
        if progress:
            progress(done, len(layers))
    for pool in layers[0].cache.pools.values() if layers else ():  # checking is not a use
        pool.evict_all()
        vars(pool.counters).update(vars(Counters()))
    return found


def fingerprint(layer: ExpertLayer) -> str:
    """SHA-256 of what the experts compute and of every byte of their pages, less adapters that add nothing."""
    digest, pool = hashlib.sha256(_recipe(layer)), layer.cache.weights
    with layer.cache.in_use(), layer.every_page() as pages:
        for expert, page in enumerate(pages):
            adapted = any(page[name].any() for name in page if name.endswith(LORA_B))
            digest.update(repr(float(layer.maths.lora_scale) * adapted).encode())
            for name in sorted(page):
                if adapted or not name.endswith((LORA_A, LORA_B)):
                    digest.update(bytes_of(page[name]).data)
            if (previous := (layer.index, expert - 1)) not in pool.table.dirty:
                pool.table.drop(previous)  # so that a few slots are reused, and the rest stay untouched
    return digest.hexdigest()


def describe(source: Source, layer: ExpertLayer) -> str:
    """For an error about fingerprints that differ."""
    spec = layer.layout.specs[layer.maths.last]
    stored = layer.maths.quantised.name if layer.maths.quantised else str(spec.dtype).removeprefix("torch.")
    return f"{'a run of ' if source.run else ''}{source.checkpoint.config.model_type} in {stored}"


def _recipe(layer: ExpertLayer) -> bytes:
    """The activation is code, so it is known by its values, rounded far enough for every machine to agree."""
    maths, specs = layer.maths, layer.layout.specs
    width = maths.shape(specs, maths.projections[0])[0]
    probe = 12 * torch.arange(width, dtype=torch.float64, device="cpu").sin()
    with torch.no_grad():
        values = (1e4 * maths.activation(probe[None])).round().long().tolist()
    shapes = sorted((name, spec.shape, str(spec.dtype)) for name, spec in specs.items())
    formats = [format and (format.name, tuple(format.block)) for format in dict.fromkeys(maths.formats or [None])]
    format = formats[0] if len(formats) == 1 else formats
    return repr((_VERSION, layer.count, shapes, maths.transposed, format, values)).encode()


def _record_path(layer: ExpertLayer, source: Source) -> Path:
    files = ((name, f.file.size, f.file.modified, f.header_checksum) for name, f in source.checkpoint.files.items())
    saved: Iterable[object] = (source.run.manifest.lora, source.run.manifest.files) if source.run else ()
    name = repr((str(source.checkpoint.folder.resolve()), layer.index, *files, *saved, *source.adapter_identity()))
    return cache_folder() / "fingerprints" / hashlib.sha256(_recipe(layer) + os.fsencode(name)).hexdigest()[:32]


def _recall(path: Path) -> str | None:
    try:
        digest = path.read_bytes()
    except OSError:
        return None
    return digest.hex() if len(digest) == hashlib.sha256().digest_size else None


def _remember(path: Path, digest: str) -> None:
    with contextlib.suppress(OSError):  # a read-only or full cache costs only the reading
        if _recall(path) != digest:
            replace_file(path, bytes.fromhex(digest))
