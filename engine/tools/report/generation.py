"""The page of `generate --report`."""

from pathlib import Path

import numpy as np

from pagemoe.serving.sequence import Sequence
from pagemoe.tools.report.charts import Chart, HeatMap, averaged, chart, heat_map, percent, plain, use_map
from pagemoe.tools.report.page import write_page
from pagemoe.tools.report.trace import Trace, replay
from pagemoe.units import format_size

_MOST_COLUMNS = 128
_MOST_REPLAYED = 512  # passes, which bounds the time that a report takes
_SHARES = (1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)


def write_generation_report(path: Path, trace: Trace, reply: Sequence, *, source: str, prompt: str) -> None:
    stats, (misses, residents) = trace.pager.stats(), trace.misses_and_residents()
    facts = {
        "tokens": f"{reply.prompt_length} + {reply.generated}",
        "prefill": f"{reply.prefill_tok_s:.1f} tok/s",
        "decode": f"{reply.decode_tok_s:.1f} tok/s" if reply.decode_tok_s else "one token",
        "slots": f"{stats.slots} for {trace.pager.cache.experts} experts",
        "hits": percent(stats.hit_rate),
        "read": format_size(stats.bytes_read),
        "stalled": f"{stats.stall_seconds:.1f} s",
    }
    needed = np.array([sum(len(visit.experts) for visit in visits) for visits in trace.passes])
    hits = {"hits": (np.arange(len(needed)), 1 - misses / needed)}
    columns = averaged(residents, _MOST_COLUMNS)
    figures: list[Chart | HeatMap] = [
        _what_memory_buys(trace, stats.slots),
        chart("Hits over time", "Token 0 is the prompt.", hits, x_name="token", y_label=percent),
        use_map(_uses(trace)),
        heat_map(
            "Residency over time",
            "How many of each layer's experts were in a slot after each token.",
            dict(zip(trace.counts, columns.T.tolist(), strict=True)),
            x_name="token",
            x_step=len(residents) / len(columns),
            label=lambda count: f"{plain(count)} experts",
        ),
    ]
    texts = {"Prompt": prompt, "Reply": reply.text}
    write_page(path, title=f"Generating with {source}", facts=facts, figures=figures, texts=texts)


def _uses(trace: Trace) -> dict[int, list[float]]:
    uses = {layer: np.zeros(count) for layer, count in trace.counts.items()}
    for visits in trace.passes:
        for visit in visits:
            uses[visit.layer][visit.experts] += visit.loads
    return {layer: row.tolist() for layer, row in uses.items()}


def _what_memory_buys(trace: Trace, slots: int) -> Chart:
    visits = [visit for each in trace.passes[:_MOST_REPLAYED] for visit in each]
    prompt = len(trace.passes[0]) if len(trace.passes) > 1 else 0
    uses = sum(len(visit.experts) for visit in visits[prompt:])
    sizes = sorted({slots, *(max(1, round(share * trace.pager.cache.experts)) for share in _SHARES)})
    rates = [sum(replay(visits, trace.counts, size, trace.warm)[prompt:]) / uses for size in sizes]
    slot = format_size(trace.pager.cache.weights.slot_bytes)
    note = f"The reply's hit rate, replayed without prefetch. A slot takes {slot}."
    series = {"other slot counts": (sizes, rates), "this slot count": ([slots], [rates[sizes.index(slots)]])}
    return chart("What more memory buys", note, series, x_name="slots", y_label=percent)
