"""The memory plans that `build` and `plan` print. Each function returns its JSON keys."""

from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from pagemoe.options import Recipe
from pagemoe.pager.errors import PagemoeError, PlanError
from pagemoe.units import format_size

if TYPE_CHECKING:
    from pagemoe.decode.estimate import DecodeEstimate
    from pagemoe.loader.build import ModelLoader
    from pagemoe.memory.plan import Plan

Show = Callable[[Any], None]


def printer(*, as_json: bool) -> Show:
    return Console(markup=False, highlight=False, emoji=False, stderr=as_json).print


def show_model(loader: "ModelLoader", show: Show, remark: str) -> dict[str, Any]:
    pager, family, dtype = loader.pager, loader.skeleton.config.model_type, str(loader.dtype).removeprefix("torch.")
    stored = next((format.name for layer in pager.layers.values() if (format := layer.maths.quantised)), dtype)
    show(
        f"{family} in {dtype} on {loader.device}: {pager.cache.experts} {stored} experts of "
        f"{format_size(pager.cache.weights.slot_bytes)} in {len(pager.layers)} layers. {remark}"
    )
    return {"model_type": family, "device": str(loader.device), "experts": pager.cache.experts}


def show_generating(loader: "ModelLoader", estimate: "DecodeEstimate", show: Show) -> dict[str, Any]:
    planner = loader.planner
    show(_table(f"Generating, {planner.workload.context} tokens of context", planner.plan, loader.device))
    outlook = "Every expert fits in memory, so it does not limit decoding."
    if estimate.decode_tok_s is not None:
        outlook = (
            f"At {estimate.hit_rate:.0%} hits a token reads {format_size(estimate.bytes_per_token)}, "
            f"which allows about {estimate.decode_tok_s:.3g} tok/s."
        )
    show(f"The disk reads {format_size(estimate.disk_bytes_s)}/s. {outlook}")
    generating = _totals(planner.plan) | {"cache_bytes": planner.plan.cache_bytes}
    return {"generating": generating, "estimate": asdict(estimate)}


def show_training(loader: "ModelLoader", recipe: Recipe, show: Show) -> dict[str, Any]:
    from pagemoe.training.setup import cost_of, workload_for

    title = f"Training {recipe.trainable} with {recipe.optimizer}, {recipe.micro_batch_size} x {recipe.seq_len} tokens"
    try:
        plan, cost = loader.pager.cache.planner.solve(workload_for(loader, recipe)), cost_of(loader, recipe)
    except PagemoeError as error:
        show(f"\n{title}: {error.reason if isinstance(error, PlanError) else error}.")
        return {"training": None}
    show(_table(title, plan, loader.device))
    show(
        f"Training needs {format_size(cost.scratch)} of scratch space and {format_size(cost.save)} for each save, "
        f"and writes up to {format_size(cost.per_step)} a step."
    )
    return {"training": _totals(plan) | {f"{name}_bytes": size for name, size in asdict(cost).items()}}


def _totals(plan: "Plan") -> dict[str, int]:
    return {"slots": plan.slots["weights"]} | {f"{tier}_bytes": plan.total(tier) for tier in ("device", "host", "disk")}


def _table(title: str, plan: "Plan", device: Any) -> Table:
    tiers: dict[str, tuple[str, ...]]
    tiers = {"RAM": ("device", "host")} if device.type == "cpu" else {"GPU": ("device",), "RAM": ("host",)}
    tiers["Disk"] = ("disk",)
    table = Table(title=f"\n{title}", title_justify="left", box=box.SIMPLE_HEAD, show_edge=False, min_width=60)
    table.add_column()
    for name in tiers:
        table.add_column(name, justify="right")
    for label, rows in (*((row.label, [row]) for row in plan.rows), ("total", plan.rows)):
        sizes = [sum(getattr(row, tier) for row in rows for tier in parts) for parts in tiers.values()]
        slots = f" ({plan.slots['weights']} slots)" if label == "experts" else ""
        table.add_row(label + slots, *(format_size(size) if size else "" for size in sizes))
    return table
