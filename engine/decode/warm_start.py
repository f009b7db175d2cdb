"""Starting warm: each model's hot experts are remembered in the user's cache folder."""

import contextlib
import hashlib
import json
import os
from itertools import islice
from pathlib import Path

import numpy as np

from pagemoe.checkpoint.folder import Checkpoint, read_json
from pagemoe.checkpoint.writing import Progress
from pagemoe.experts.pager import ExpertPager
from pagemoe.memory import head_start
from pagemoe.memory.machine import cache_folder
from pagemoe.models.paged import PagedModel
from pagemoe.pager import early
from pagemoe.pager.errors import PagemoeError
from pagemoe.pager.files import replace_file
from pagemoe.pager.layout import Key
from pagemoe.pager.page_table import HALF_LIFE_TOKENS

_VERSION = 1
_MEMORY_TOKENS = 4096  # earlier use counts for at most this many tokens, so that the record follows new work


def record_path(checkpoint: Checkpoint) -> Path:
    name = repr((str(checkpoint.folder.resolve()), [file.header_checksum for file in checkpoint.files.values()]))
    return cache_folder() / "hot" / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:24]}.json"


def recall(checkpoint: Checkpoint, pager: ExpertPager) -> dict[int, np.ndarray]:
    """How often each expert was used. The record is only a hint, so one that is missing or damaged is ignored."""
    try:
        record = read_json(record_path(checkpoint))
        uses = {layer: np.array(record["uses"][str(layer)], np.float64) for layer in pager.layers}
    except (PagemoeError, KeyError, TypeError, ValueError, OverflowError):
        return {}
    sound = all(u.shape == (pager.layers[i].count,) and u.min() >= 0 and 0 < u.sum() < np.inf for i, u in uses.items())
    return uses if sound and record.get("version") == _VERSION else {}


def recall_local(checkpoint: Checkpoint, pager: ExpertPager) -> dict[int, np.ndarray]:
    return {layer: uses for layer, uses in recall(checkpoint, pager).items() if layer not in pager.cache.elsewhere}


def remember(checkpoint: Checkpoint, pager: ExpertPager) -> None:
    earlier, most, uses = recall(checkpoint, pager), _MEMORY_TOKENS * pager.cache.planner.trunk.top_k, {}
    for index, layer in pager.layers.items():
        kept = earlier[index] * min(1.0, most / earlier[index].sum()) if earlier else 0.0
        uses[index] = np.round(kept + np.array(layer.uses), 1).tolist()
    with contextlib.suppress(OSError):  # a read-only or full cache costs only the warm start
        replace_file(record_path(checkpoint), json.dumps({"version": _VERSION, "uses": uses}).encode())
        if early.current is not None and (path := head_start.path()) is not None:
            replace_file(path, head_start.encode(_manifest(early.current, checkpoint, pager)).encode())


def hottest(uses: dict[int, np.ndarray], count: int) -> dict[Key, float]:
    """Up to `count` of the most used experts, with each one's share of all uses."""
    shares = {(i, e): n / (u.sum() * len(uses)) for i, u in uses.items() for e, n in enumerate(u.tolist()) if n}
    return dict(sorted(shares.items(), key=lambda item: -item[1])[:count])


def warm_up(model: PagedModel, progress: Progress | None = None) -> None:
    """Fill a pool that has not been used yet: with every expert if all fit, and else with the remembered ones."""
    pager: ExpertPager = model.pager
    pool, arrived = pager.cache.weights, early.current.take_pages() if early.current else []
    with pager.cache.in_use():
        if pool.counters.peak_resident or not pager.cache.prefetch:
            return
        uses = {} if pager.cache.holds_everything else recall_local(model.provenance.checkpoint, pager)
        for index, counts in uses.items():
            loads = counts * (pager.cache.planner.trunk.top_k * HALF_LIFE_TOKENS / counts.sum())
            pool.visit(index, loads.tolist(), HALF_LIFE_TOKENS)
        _adopt(pager, arrived)
        missing = (key for key in _first_pages(pager, uses) if key not in pool.table.slot_of)
        keys = sorted(islice(missing, len(pool.slots) - len(pool.table.slot_of)))
        for done in pool.preload(keys):
            if progress:
                progress(done, len(keys))


def _first_pages(pager: ExpertPager, uses: dict[int, np.ndarray]) -> list[Key]:
    """What the slots should start with, the most used first."""
    if pager.cache.holds_everything:
        return [key for layer in pager.local_layers() for key in layer.keys(layer.held)]
    hot = (key for key in hottest(uses, sum(map(len, uses.values()))) if key[1] in pager.layers[key[0]].held)
    return list(islice(hot, len(pager.cache.weights.slots)))


def _adopt(pager: ExpertPager, groups: list[list[early.EarlyPage]]) -> None:
    """Give slots to the pages that were read early. The others are freed now, before anything needs their room."""
    pool, reads = pager.cache.weights, early.current
    local = {key for layer in pager.local_layers() for key in layer.keys(layer.held)} if groups else set()
    while groups and reads is not None and pager.cache.planner.device.type == "cpu":
        group = groups.pop(0)
        fits = len(pool.table.slot_of) + len(group) <= len(pool.slots) and len(group[0].buffer) == pool.slot_bytes
        new = {page.key for page in group} - pool.table.slot_of.keys()
        if fits and len(new & local) == len(group) and all(reads.holds(p, pool.store.extents(p.key)) for p in group):
            for page in group:
                pool.adopt(page.key, page.buffer)
                pool.counters.bytes_read += sum(nbytes for (_, _, nbytes), _ in page.ranges)
    groups.clear()


def _manifest(reads: early.EarlyReads, checkpoint: Checkpoint, pager: ExpertPager) -> early.Manifest:
    pool, planner = pager.cache.weights, pager.cache.planner
    keys = _first_pages(pager, recall_local(checkpoint, pager)) if planner.device.type == "cpu" else []
    pages = {key: extents for key in keys if (extents := pool.store.extents(key))}
    return reads.manifest(planner.trunk.nbytes, pool.slot_bytes, pages)
