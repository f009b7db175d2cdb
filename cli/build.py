"""`pagemoe build`."""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pagemoe.cli.advice import with_fitting_command
from pagemoe.cli.options import PATH, json_option, model_options, sizing_options, take_given
from pagemoe.cli.output import Bars, note, report_pager, result
from pagemoe.cli.plans import Show, printer, show_generating, show_model, show_training
from pagemoe.cli.signals import unwinding_on_signals
from pagemoe.options import QUANTISATIONS, Recipe
from pagemoe.pager.errors import PagemoeError, PlanError
from pagemoe.units import format_size

if TYPE_CHECKING:
    from pagemoe.loader.build import ModelLoader
    from pagemoe.loader.model import PagedCausalLM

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
    show = printer(as_json=as_json)
    _check(model)
    values |= show_model(loader, show, "The forward pass is sound.") | _show_generating(loader, model, show)
    values |= show_training(loader, recipe, show)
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


def _check(model: "PagedCausalLM") -> None:
    import torch

    pager = model.pager
    with torch.no_grad():
        probe = torch.arange(min(4, pager.cache.planner.max_context or 4), device=model.device)[None]
        if not model(probe).logits.isfinite().all():
            raise PagemoeError(
                "the model loads, but its logits are not finite; try `pagemoe verify` or another --dtype"
            )


def _show_generating(loader: "ModelLoader", model: "PagedCausalLM", show: Show) -> dict[str, Any]:
    from pagemoe.decode.estimate import estimate_decoding, measure_disk
    from pagemoe.decode.paths import path_of

    values = show_generating(loader, estimate_decoding(loader.checkpoint, model.pager, measure_disk(model.pager)), show)
    path = path_of(model)
    show(f"Decoding runs {path.words}.")
    return values | {"decoding": path.name, "blocks": {"fast": list(path.fast), "stock": list(path.stock)}}
