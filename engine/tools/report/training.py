"""The page of `pagemoe report`."""

import json
import math
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from pagemoe.checkpoint.manifest import MANIFEST_FILE, METRICS_FILE, Manifest, is_run, read_manifest
from pagemoe.pager.errors import PagemoeError
from pagemoe.tools.report.charts import Chart, HeatMap, chart, percent, plain, use_map
from pagemoe.tools.report.page import write_page
from pagemoe.units import format_size

REPORT_FILE = "report.html"
_STEP_FIELDS = ("step", "seconds", "tokens", "bytes_written", "stall_seconds", "hits", "misses")
_OTHER_FIELDS = ("loss", "val_loss", "saved_bytes")


class _Metrics:
    """The columns of a metrics file. Training may be adding to it, so half a line at its end is no fault."""

    def __init__(self, path: Path) -> None:
        self._columns: dict[str, array[float]] = defaultdict(lambda: array("d"))
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.strip():
                        self._add(json.loads(line))
                except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
                    if line.endswith(b"\n"):
                        raise PagemoeError(f"{path}, line {number}, is not a record of metrics") from error

    def __getitem__(self, name: str) -> np.ndarray:
        return np.array(self._columns[name])

    def series(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        return self[f"{name} step"], self[name]

    def _add(self, record: Any) -> None:
        values = {name: record[name] for name in _STEP_FIELDS} if "seconds" in record else {}
        if values:
            values["link_seconds"] = record.get("link_seconds", 0.0)
        for name in _OTHER_FIELDS:
            if name in record and record[name] is not None:
                values |= {name: record[name], f"{name} step": record["step"]}
        if not all(map(math.isfinite, values.values())):
            raise ValueError
        for name, value in values.items():
            self._columns[name].append(value)


def write_training_report(run: Path, path: Path) -> None:
    """A run may be reported while it trains, and before its first save."""
    if not is_run(run):
        raise PagemoeError(f"{run} is not a run folder; give the --out of `pagemoe train`")
    manifest = read_manifest(run) if (run / MANIFEST_FILE).exists() else None
    metrics = _Metrics(run / METRICS_FILE)
    figures: list[Chart | HeatMap] = [*_curves(metrics)] if len(metrics["step"]) else []
    for pager in manifest.training["pagers"] if manifest else ():
        figures.append(use_map({int(layer): record["uses"] for layer, record in pager.items()}))
    if not figures:
        raise PagemoeError(f"{run} has no steps to report yet")
    recipe = manifest.training["notes"].get("recipe", {}) if manifest else {}
    texts = {"Settings": "\n".join(f"{name}: {value}" for name, value in recipe.items())} if recipe else {}
    write_page(path, title=f"Training {run}", facts=_facts(manifest, metrics), figures=figures, texts=texts)


def _facts(manifest: Manifest | None, metrics: _Metrics) -> dict[str, str]:
    facts = {}
    if manifest is not None:
        if manifest.source is not None:
            facts["model"] = manifest.source.hub_id or Path(manifest.source.path).name
        facts["saved step"] = plain(manifest.training["steps"])
    for name, label in (("loss", "loss"), ("val_loss", "held-out loss")):
        if len(values := metrics[name]):
            facts[label] = f"{values[0]:.3f} → {values[-1]:.3f}"
    if seconds := metrics["seconds"].sum():
        facts["speed"] = f"{plain(metrics['tokens'].sum() / seconds)} tok/s"
        facts["hits"] = percent(metrics["hits"].sum() / max(1, (metrics["hits"] + metrics["misses"]).sum()))
        facts["written"] = format_size(metrics["bytes_written"].sum() + metrics["saved_bytes"].sum())
    return facts


def _curves(metrics: _Metrics) -> list[Chart]:
    steps, seconds, stall, link = (metrics[name] for name in ("step", "seconds", "stall_seconds", "link_seconds"))
    losses = {"training": metrics.series("loss"), "held-out": metrics.series("val_loss")}
    times = {"compute": (steps, seconds - stall), "disk": (steps, stall - link), "link": (steps, link)}
    save_steps, saves = metrics.series("saved_bytes")
    spilled, saved = metrics["bytes_written"].cumsum(), np.append(0, saves.cumsum())
    unit = 1 << (30 if spilled[-1] + saved[-1] >= 1 << 30 else 20)
    written = {
        "spilled pages": (steps, spilled / unit),
        "saves": (steps, saved[np.searchsorted(save_steps, steps, side="right")] / unit),
    }
    curves = [
        chart("Speed", "Tokens a second.", {"speed": (steps, metrics["tokens"] / np.maximum(seconds, 1e-9))}),
        chart("Where step time went", "Seconds. A transfer counts only while compute waited.", times, stacked=True),
        chart("Bytes written", f"{'GiB' if unit == 1 << 30 else 'MiB'} so far.", written, stacked=True),
    ]
    if len(metrics["loss"]) or len(metrics["val_loss"]):
        curves.insert(0, chart("Loss", "Nats per token.", losses, from_zero=False))
    return curves
