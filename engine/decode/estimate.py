"""How fast the disk lets a model decode."""

import random
import time
from dataclasses import dataclass

from pagemoe.checkpoint.folder import Checkpoint
from pagemoe.decode.warm_start import hottest, recall_local
from pagemoe.experts.pager import ExpertPager
from pagemoe.units import MIB

_SAMPLE_BYTES = 512 * MIB


@dataclass(frozen=True, kw_only=True)
class DecodeEstimate:
    disk_bytes_s: float
    hit_rate: float
    bytes_per_token: float
    decode_tok_s: float | None  # None when no token needs the disk


def estimate_decoding(checkpoint: Checkpoint, pager: ExpertPager, speed: float) -> DecodeEstimate:
    """Without a record of hot experts, routing is taken as uniform. Real routing hits more often than that.

    `speed` is the disk's, in bytes a second.
    """
    plan = pager.cache.planner.plan
    pages, held = plan.pools["weights"], max(plan.slots["weights"], plan.frames.get("weights", 0))
    uses = recall_local(checkpoint, pager)
    uses = {layer: counts + 1 for layer, counts in uses.items()}  # a short record does not show that an expert is idle
    hit_rate = sum(hottest(uses, held).values()) if uses and held < pages.count else min(1.0, held / pages.count)
    per_token = (1 - hit_rate) * len(pager.local_layers()) * pager.cache.planner.trunk.top_k * pages.nbytes
    limit = speed / per_token if per_token > 0 else None
    return DecodeEstimate(disk_bytes_s=speed, hit_rate=hit_rate, bytes_per_token=per_token, decode_tok_s=limit)


def measure_disk(pager: ExpertPager) -> float:
    """Bytes a second, for random experts read the way that the pager reads them. It empties the slots."""
    pool, every = (
        pager.cache.weights,
        [key for layer in pager.layers.values() for key in layer.keys(range(layer.count))],
    )
    keys = random.Random(0).sample(every, min(len(every), max(2, _SAMPLE_BYTES // pool.slot_bytes)))
    with pager.cache.in_use():
        pool.evict_all()
        before, start = pool.counters.bytes_read, time.perf_counter()
        with pool.stream(keys, window=8) as pages:
            previous = None
            for page in pages:
                if previous is not None:  # reuse a few slots, so that touching new memory is not what is timed
                    pool.table.drop(previous)
                previous = page.key
        return (pool.counters.bytes_read - before) / (time.perf_counter() - start)
