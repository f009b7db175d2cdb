"""`pagemoe build`."""

import gc
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from rich import box
from rich.console import Console
from rich.table import Table

from pagemoe.cli.advice import with_fitting_command
from pagemoe.cli.options import PATH, json_option, model_options, sizing_options, take_given
from pagemoe.cli.output import Bars, note, report_pager, result
from pagemoe.cli.signals import unwinding_on_signals
from pagemoe.options import QUANTISATIONS, Recipe
from pagemoe.pager.errors import PagemoeError, PlanError
from pagemoe.units import format_size

if TYPE_CHECKING:
    from pagemoe.loader.build import ModelLoader
    from pagemoe.loader.model import PagedCausalLM
    from pagemoe.memory.plan import Plan

Show = Callable[[Any], None]
_BUDGETS = ("device", "resident", "device_memory", "host_memory", "max_context")


@click.command("build")
@click.option("--out", type=PATH, metavar="DIR", help="First write a packed store here, and plan for that.")
@click.option("--quant", type=click.Choice(QUANTISATIONS), help="Quantise the store's experts.")
@click.option("--int8-trunk", is_flag=True, help="Quantise the store's trunk too. Such a store cannot be trained.")
@model_options
@sizing_options
@json_option
def command(source: str, out: Path | None, quant: str | None, int8_trunk: bool, as_json: bool, **options: Any) -> None:
    """Load a model, check it with a forward pass, and print its memory plan.

    The training options describe the run to plan for.
    """
    from pagemoe.training.setup import loader_for, recipe_for

    if out is None and (quant or int8_trunk):
        raise PagemoeError("quantising writes a new store, so it needs --out DIR")
    recipe = recipe_for(source, take_given(Recipe, options), options)
    values = {} if out is None else _pack(source, out, quant, int8_trunk, options)
    loader = loader_for(out or source, recipe, options)
    try:
        model = loader.build()
    except PlanError as error:
        if out is None:
            raise
        # The command that fits must not be this one again, which would find its folder taken.
        given = {name: options[name] for name in _BUDGETS if options.get(name) not in (None, "auto")}
        advice = PlanError(f"the store is whole, but {error.reason}", error.fix and {**given, **error.fix})
        raise PagemoeError(with_fitting_command(advice, ["build", str(out)])) from error
    show = Console(markup=False, highlight=False, emoji=False, stderr=as_json).print
    values |= _check(model, show) | _plan_generating(model, show) | _plan_training(loader, recipe, show)
    result(values | report_pager(model.pager), None, as_json=as_json)


def _pack(source: str, out: Path, quant: str | None, int8_trunk: bool, options: dict[str, Any]) -> dict[str, Any]:
    from pagemoe.checkpoint.writing import check_unused
    from pagemoe.loader.build import build_for_one_pass
    from pagemoe.models.packing import pack

    check_unused(out)
    model = build_for_one_pass(source, **options)
    with unwinding_on_signals(), Bars() as bars:
        pack(model, out, quant=quant, int8_trunk=int8_trunk, progress=bars.phase("Packing"))
    model.pager.close()
    size = sum(path.stat().st_size for path in out.iterdir())
    note(f"Packed {out} ({format_size(size)})")
    del model
    gc.collect()  # the store's trunk must not be loaded beside this one
    return {"path": str(out), "bytes_written": size}


def _check(model: "PagedCausalLM", show: Show) -> dict[str, Any]:
    import torch

    pager = model.pager
    with torch.no_grad():
        probe = torch.arange(min(4, pager.cache.planner.max_context or 4), device=model.device)[None]
        if not model(probe).logits.isfinite().all():
            raise PagemoeError(
                "the model loads, but its logits are not finite; try `pagemoe verify` or another --dtype"
            )
    dtype = str(model.provenance.dtype).removeprefix("torch.")
    stored = next((format.name for layer in pager.layers.values() if (format := layer.maths.quantised)), dtype)
    show(
        f"{model.config.model_type} in {dtype} on {model.device}: {pager.cache.experts} {stored} experts of "
        f"{format_size(pager.cache.weights.slot_bytes)} in {len(pager.layers)} layers. The forward pass is sound."
    )
    return {"model_type": model.config.model_type, "device": str(model.device), "experts": pager.cache.experts}


def _plan_generating(model: "PagedCausalLM", show: Show) -> dict[str, Any]:
    from pagemoe.decode.estimate import estimate_decoding
    from pagemoe.decode.paths import path_of

    planner, estimate = model.pager.cache.planner, estimate_decoding(model)
    show(_table(f"Generating, {planner.workload.context} tokens of context", planner.plan, model.device))
    outlook = "Every expert fits in memory, so it does not limit decoding."
    if estimate.decode_tok_s is not None:
        outlook = (
            f"At {estimate.hit_rate:.0%} hits a token reads {format_size(estimate.bytes_per_token)}, "
            f"which allows about {estimate.decode_tok_s:.3g} tok/s."
        )
    show(f"The disk reads {format_size(estimate.disk_bytes_s)}/s. {outlook}")
    path = path_of(model)
    show(f"Decoding runs {path.words}.")
    blocks = {"fast": list(path.fast), "stock": list(path.stock)}
    generating = _totals(planner.plan) | {"cache_bytes": planner.plan.cache_bytes}
    return {"generating": generating, "estimate": asdict(estimate), "decoding": path.name, "blocks": blocks}


def _plan_training(loader: "ModelLoader", recipe: Recipe, show: Show) -> dict[str, Any]:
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
