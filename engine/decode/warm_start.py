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
from pagemoe.memory.machine import cache_folder
from pagemoe.models.paged import PagedModel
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


def hottest(uses: dict[int, np.ndarray], count: int) -> dict[Key, float]:
    """Up to `count` of the most used experts, with each one's share of all uses."""
    shares = {(i, e): n / (u.sum() * len(uses)) for i, u in uses.items() for e, n in enumerate(u.tolist()) if n}
    return dict(sorted(shares.items(), key=lambda item: -item[1])[:count])


def warm_up(model: PagedModel, progress: Progress | None = None) -> None:
    """Fill a pool that has not been used yet: with every expert if all fit, and else with the remembered ones."""
    pager: ExpertPager = model.pager
    with pager.cache.in_use():
        if pager.cache.weights.counters.peak_resident or not pager.cache.prefetch:
            return
        if pager.cache.holds_everything:
            keys = [key for layer in pager.local_layers() for key in layer.keys(layer.held)]
        else:
            uses = recall_local(model.provenance.checkpoint, pager)
            hot = (key for key in hottest(uses, sum(map(len, uses.values()))) if key[1] in pager.layers[key[0]].held)
            keys = sorted(islice(hot, len(pager.cache.weights.slots)))
            for index, counts in uses.items():
                loads = counts * (pager.cache.planner.trunk.top_k * HALF_LIFE_TOKENS / counts.sum())
                pager.cache.weights.visit(index, loads.tolist(), HALF_LIFE_TOKENS)
        for done in pager.cache.weights.preload(keys):
            if progress:
                progress(done, len(keys))
